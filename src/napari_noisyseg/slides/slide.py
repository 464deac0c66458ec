"""The slide type, independent of the source file or array."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from napari_noisyseg.arrays import Rgb, Sliceable


class SlideHeader(NamedTuple):
    """The fields of a slide that remain valid without an open file."""

    name: str
    shape: tuple[int, int]
    microns_per_pixel: float | None


@dataclass(frozen=True, eq=False)
class Slide:
    levels: Sequence[Sliceable]
    """Finest first. `level[y0:y1, x0:x1]` is a uint8 (height, width, 3) array, read on demand."""
    microns_per_pixel: float | None = None
    """The pixel size of the finest level; None if unknown."""
    name: str = "image"
    path: Path | None = None
    unread_scan_count: int = 0
    """The number of other scans in the file, which are not read."""
    overviews: dict[float, Rgb] = field(default_factory=dict, repr=False)
    """The results of `read_overview`, by scale. Without a pyramid, each decodes the whole slide."""
    to_srgb: Callable[[Rgb], Rgb] | None = field(default=None, repr=False)
    """Applies the file's ICC profile to pixels of `levels`, which are as stored; None if they are sRGB. It pickles."""

    @property
    def shape(self) -> tuple[int, int]:
        """(height, width) of the finest level."""
        return self.levels[0].shape[0], self.levels[0].shape[1]

    @property
    def header(self) -> SlideHeader:
        return SlideHeader(self.name, self.shape, self.microns_per_pixel)

    @property
    def pixel_count(self) -> int:
        return self.shape[0] * self.shape[1]
