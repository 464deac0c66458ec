"""Parsing and plausibility checks of pixel sizes."""

import re
from math import isclose

_MICRONS_PER_UNIT = {
    **dict.fromkeys(("pm", "picometer", "picometre"), 1e-6),
    **dict.fromkeys(("å", "angstrom"), 1e-4),
    **dict.fromkeys(("nm", "nanometer", "nanometre"), 1e-3),
    **dict.fromkeys(("\\u00b5m", "um", "micron", "micrometer", "micrometre"), 1.0),
    **dict.fromkeys(("mm", "millimeter", "millimetre"), 1e3),
    **dict.fromkeys(("cm", "centimeter", "centimetre"), 1e4),
    **dict.fromkeys(("in", "inch"), 25_400.0),
    **dict.fromkeys(("m", "meter", "metre"), 1e6),
}
# The maximum excludes every screen and print default up to 1200 dpi, which is 21 µm.
_MIN_MICRONS, _MAX_MICRONS = 0.02, 20.0


def parse_pixel_size(
    width: float | str | None, height: float | str | None, unit: str | None, height_unit: str | None = None
) -> float | None:
    """Convert a pixel's `width` and `height` in `unit` to µm; None if missing, implausible or far from square.

    `height_unit` is the unit of `height`, if it has its own.
    """
    x_factor, y_factor = _parse_unit(unit), _parse_unit(height_unit or unit)
    if not (width and x_factor and y_factor):
        return None
    x = float(width) * x_factor
    y = float(height) * y_factor if height else x
    if not (_MIN_MICRONS <= x <= _MAX_MICRONS and isclose(x, y, rel_tol=0.05)):
        return None
    # The geometric mean preserves areas where `width` and `height` differ slightly.
    return round(float((x * y) ** 0.5), 9)


def _parse_unit(unit: str | None) -> float | None:
    """Return the length of `unit` in µm; None if it is unknown."""
    # In the wrong encoding, µ becomes up to three non-ASCII characters or question marks.
    unit = re.sub(r"^([^\x00-\x7f]|\?){1,3}m$", "um", (unit or "").strip().lower())
    singulars = unit, unit.removesuffix("s"), unit.removesuffix("es")
    return next((_MICRONS_PER_UNIT[name] for name in singulars if name in _MICRONS_PER_UNIT), None)
