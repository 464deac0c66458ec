"""Enumeration of the scans in a file, and detection of masks that this package wrote."""

import re
from pathlib import Path

from napari_noisyseg.slides.formats import detect_format, import_reader

_MULTI_SCAN_SUFFIXES = (".tif", ".tiff", ".btf", ".ome", ".czi", ".lif", ".nd2", ".zarr")
_MULTI_SCAN_FORMATS = ("tiff", "czi", "lif", "nd2", "zarr")


def list_scans(path: Path) -> dict[int, str]:
    """Return the scan names of `path` by index; empty for one scan, or for a failure, which opening reports."""
    if path.suffix.lower() not in _MULTI_SCAN_SUFFIXES:
        return {}
    try:
        file_format = detect_format(path)
        names = import_reader(file_format).list_scans(path) if file_format in _MULTI_SCAN_FORMATS else {}
    except Exception:
        return {}
    if len(names) < 2:
        return {}
    # Scan names become part of output file names.
    safe_names = {index: re.sub(r"[^\w +#()-]", "_", name).strip() for index, name in names.items()}
    if all(safe_names.values()) and len({name.casefold() for name in safe_names.values()}) == len(names):
        return safe_names
    return {index: f"scan {number}" for number, index in enumerate(names, 1)}


def is_noisyseg_mask(path: Path) -> bool:
    """Return whether `path` is a mask that this package wrote, even outside its run directory."""
    name = path.name.lower()
    try:
        if name.endswith(".png"):
            from PIL.PngImagePlugin import PngImageFile

            with PngImageFile(path) as image:
                # Masks have a 256-entry palette in which only the class ids, 1 to 16, can be non-black.
                palette = bytes(image.palette.palette) if image.mode == "P" and image.palette else b""
            return len(palette) == 768 and not any(palette[:3] + palette[3 * 17 :]) and any(palette)
        if name.endswith(".zarr"):
            return b'"image-label"' in (path / ".zattrs").read_bytes()
        if name.endswith(".ome.tif"):
            from tifffile import tiffcomment

            return "<Description>0 not measured, " in (tiffcomment(path) or "")
    except Exception:
        return False
    return False
