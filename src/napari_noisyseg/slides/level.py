"""The types that format readers return, and the pyramid level that wraps them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from napari_noisyseg.arrays import Array, Rgb
from napari_noisyseg.errors import SlideError
from napari_noisyseg.lazy_array import LazyArray
from napari_noisyseg.tiling import Window


class Raster(NamedTuple):
    """One level of (height, width) `shape`. `read` takes a non-empty window within `shape`."""

    shape: tuple[int, int]
    read: Callable[[Window], Array]


class Scan(NamedTuple):
    rasters: list[Raster]
    microns_per_pixel: float | None
    unread_scan_count: int = 0
    """The number of other scans in the file, which are not read."""
    icc_profile: bytes | None = None


def is_scan_sized(area: int, main_area: int) -> bool:
    """Return whether `area` pixels are too many for a label or half-size copy of a scan of `main_area` pixels."""
    return area > 0.3 * main_area


@contextmanager
def wrap_read_errors(name: str) -> Iterator[None]:
    """Convert any exception to a SlideError that includes `name`; each decoder has its own exception types."""
    try:
        yield
    except SlideError:
        raise
    except Exception as error:
        raise SlideError(f"{name} cannot be read: {str(error) or type(error).__name__}") from error


class Level(LazyArray):
    """A lazy uint8 (height, width, 3) array of `raster`, whose read errors include `name`. See `Slide.to_srgb`."""

    def __init__(self, raster: Raster, name: str, to_srgb: Callable[[Rgb], Rgb] | None = None) -> None:
        super().__init__((*raster.shape, 3), wrap_read_errors(name)(raster.read))
        self._name, self.to_srgb = name, to_srgb

    def __repr__(self) -> str:
        return f"Level({self._name!r}, shape={self.shape})"
