"""Lookup tables over 64 × 64 × 64 colour bins, for functions that depend only on a pixel's colour."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from threading import Lock

import numpy as np

from napari_noisyseg.arrays import Array, Labels, Rgb

COLOUR_BIN_COUNT = 64**3
type BinClassifier = Callable[[Array], Labels]
"""Maps (n,) bin indices to (n,) class ids."""
_COLOUR_COUNT = 256**3
_CHUNK_PIXEL_COUNT = 1 << 17
"""Pixels looked up at once, so that their indices stay in the CPU's cache."""


@cache
def get_bin_centres() -> Array:
    """Return the (3, COLOUR_BIN_COUNT) red, green and blue at the centre of each bin."""
    return np.indices((64, 64, 64), np.float32).reshape(3, -1) * 4 + 1.5


def get_bin_colours(indices: Array) -> Array:
    """Return the (3, n) centres of the bins with these (n,) `indices`."""
    # Fancy indexing would return Fortran order, which slows every sum over the channels tenfold.
    return get_bin_centres().take(indices, axis=1)


def compute_bin_indices(rgb: Rgb) -> Array:
    """Return the uint32 bin index of each pixel of `rgb`."""
    red, green, blue = (rgb[..., channel].astype(np.uint32) >> 2 for channel in range(3))
    return np.asarray(red << 12 | green << 6 | blue)


def create_packed_table(table: Array) -> Array:
    """Return the (COLOUR_BIN_COUNT,) `table` laid out for `apply_packed_table`: 16 MB, of which 1 MB is read."""
    packed_table = np.zeros((256, 256, 256), table.dtype)
    packed_table[::4, ::4, ::4] = table.reshape(64, 64, 64).T
    return packed_table.ravel()


def apply_packed_table(packed_table: Array, rgb: Rgb, bit_mask: int = 0xFCFCFC) -> Array:
    """Return the entry of `packed_table` for each pixel of `rgb`.

    The index is the pixel's three bytes as one integer, and `bit_mask`: three times as fast as `compute_bin_indices`.
    """
    data = np.ascontiguousarray(rgb).ravel()
    values = np.empty(len(data) // 3, packed_table.dtype)
    packed = np.ndarray(len(values) - 1, "<u4", data, strides=(3,))
    for start in range(0, len(packed), _CHUNK_PIXEL_COUNT):
        indices = packed[start : start + _CHUNK_PIXEL_COUNT].astype(np.intp)
        indices &= bit_mask
        # No index is out of range, and mode="wrap" is the fastest way to skip the bounds check.
        packed_table.take(indices, mode="wrap", out=values[start : start + len(indices)])
    # The last pixel has no fourth byte to read.
    values[-1] = packed_table[int.from_bytes(data[-3:].tobytes(), "little") & bit_mask]
    return values.reshape(rgb.shape[:-1])


class CachedColourClassifier:
    """Wraps a slow per-pixel `classify`, and tabulates it once it has labelled as many pixels as there are colours."""

    def __init__(self, classify: Callable[[Rgb], Labels]) -> None:
        self._classify, self._pixel_count, self._lock = classify, 0, Lock()
        self._table: Labels | None = None

    def __call__(self, rgb: Rgb) -> Labels:
        if self._table is not None:
            return apply_packed_table(self._table, rgb, _COLOUR_COUNT - 1)
        self._pixel_count += rgb.size // 3
        # Never released: one thread builds the table, while the others continue without it.
        if self._pixel_count > _COLOUR_COUNT and self._lock.acquire(blocking=False):
            chunks = (_enumerate_colours(range(blue, blue + 16)) for blue in range(0, 256, 16))
            self._table = np.concatenate([self._classify(chunk) for chunk in chunks], None)
        return self._classify(rgb)


def _enumerate_colours(blues: range) -> Rgb:
    """Return every colour whose blue value is in `blues`, in packed order."""
    colours = np.empty((len(blues), 256, 256, 3), np.uint8)
    colours[..., 2], colours[..., 1], colours[..., 0] = np.ix_(blues, range(256), range(256))
    return colours.reshape(-1, 1024, 3)


@dataclass(frozen=True)
class ColourHistogram:
    """The pixel count of each non-empty colour bin."""

    bin_indices: Array
    counts: Array

    @classmethod
    def from_pixels(cls, pixels: Iterable[Rgb]) -> "ColourHistogram":
        """Count the colours in `pixels`, which are (..., 3) uint8 arrays."""
        indices = np.concatenate([np.empty(0, np.uint32), *(compute_bin_indices(rgb).ravel() for rgb in pixels)])
        counts = np.bincount(indices, minlength=COLOUR_BIN_COUNT)
        bin_indices = np.flatnonzero(counts > 0)
        return cls(bin_indices, counts[bin_indices].astype(np.float64))

    @cached_property
    def colours(self) -> Array:
        return get_bin_colours(self.bin_indices)
