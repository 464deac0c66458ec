"""A mask's compressed chunks, in a `ChunkBuffer` or as the files of a Zarr version 2 hierarchy.

They bypass the zarr library: at its fastest settings, 3.5 adds 1.5 ms of CPU time per tissue tile, twice that per
glass tile, and a 0.2 s import. That is 13% of a whole run on a slide that is three quarters glass.
"""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from uuid import uuid4

import imagecodecs
import numpy as np

from napari_noisyseg.arrays import Labels
from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.masks.chunk_buffer import ChunkBuffer
from napari_noisyseg.masks.pyramid import COARSE_FACTOR, MASK_TILE_SIZE, PYRAMID_FACTOR, sample_block_centres
from napari_noisyseg.tiling import Window

# Small ids leave most bit planes empty, so bit shuffling makes LZ4 both faster and more compact.
COMPRESSOR = {"id": "blosc", "cname": "lz4", "clevel": 1, "shuffle": 2, "blocksize": 0}


def get_chunk_size(level: int) -> int:
    """Return the chunk side at `level`. Tiles never share a chunk in levels 0 and 1, so writers need no lock."""
    return MASK_TILE_SIZE if level == 0 else MASK_TILE_SIZE // PYRAMID_FACTOR


def pad_to_square(labels: Labels, side: int) -> Labels:
    """Zero-pad `labels` to a contiguous square of `side` pixels, as Zarr and TIFF store edge tiles."""
    if labels.shape == (side, side):
        return np.ascontiguousarray(labels)
    square = np.zeros((side, side), np.uint8)
    square[: labels.shape[0], : labels.shape[1]] = labels
    return square


def get_uniform_value(labels: Labels) -> int | None:
    """Return the only value in `labels`, or None. Uniform tiles, such as glass, are encoded only once."""
    value = int(labels[0, 0])
    return value if (labels[0] == value).all() and labels.min() == labels.max() else None


def _encode(square: Labels) -> bytes:
    data = square.tobytes()
    return bytes(imagecodecs.blosc_encode(data, 1, compressor="lz4", shuffle=2, typesize=1, numthreads=1))


@cache
def _encode_uniform(value: int, side: int) -> bytes:
    return _encode(np.full((side, side), value, np.uint8))


class ChunkStore:
    """Picklable if it has a directory, so that other processes can write tiles to it."""

    def __init__(self, shape: Sequence[int], directory: Path | None) -> None:
        self.shape, self.storage = (int(shape[0]), int(shape[1])), directory or ChunkBuffer()

    def write_tile(self, window: Window, labels: Labels) -> Labels:
        """Store `labels`, the grid tile at `window`, in levels 0 and 1. Return its 1/16 sample."""
        row, column = window.top // MASK_TILE_SIZE, window.left // MASK_TILE_SIZE
        cell = Window(row, column, row + 1, column + 1).rescale(MASK_TILE_SIZE).clip_to(Window.from_shape(self.shape))
        if window != cell or labels.shape != window.shape or not window.area:
            raise ValueError(f"labels of shape {labels.shape} at {window} are not a tile of {self.shape}")
        labels = labels.astype(np.uint8, copy=False)
        self.write_chunk(0, row, column, labels)
        if max(self.shape) > MASK_TILE_SIZE:
            self.write_chunk(1, row, column, sample_block_centres(labels, PYRAMID_FACTOR))
        return sample_block_centres(labels, COARSE_FACTOR)

    def write_chunk(self, level: int, row: int, column: int, labels: Labels) -> None:
        """Store `labels` as the chunk at (`row`, `column`) of `level`."""
        side, value = get_chunk_size(level), get_uniform_value(labels)
        data = _encode(pad_to_square(labels, side)) if value is None else _encode_uniform(value, side)
        self._write_encoded(f"{level}/{row}/{column}", data, is_empty=value == 0)

    def copy_tile(self, source: "ChunkStore", window: Window) -> None:
        """Copy the tile at `window` from `source`, which has the same shape, without decoding it."""
        for level in range(1 + (max(self.shape) > MASK_TILE_SIZE)):
            key = f"{level}/{window.top // MASK_TILE_SIZE}/{window.left // MASK_TILE_SIZE}"
            if (data := source._read_encoded(key)) is not None:
                self._write_encoded(key, data, is_empty=False)

    def _write_encoded(self, key: str, data: bytes, *, is_empty: bool) -> None:
        if isinstance(self.storage, ChunkBuffer):
            self.storage[key] = data
        elif is_empty:
            (self.storage / key).unlink(missing_ok=True)
        else:
            # An atomic rename, so that a viewer never reads a partial chunk.
            path = self.storage / key
            temporary_path = path.with_name(f".{uuid4().hex}")
            temporary_path.write_bytes(data)
            temporary_path.replace(path)

    def read_window(self, level: int, window: Window) -> Labels:
        """Return the class ids in `window` of `level`. A missing chunk reads as 0."""
        side, labels = get_chunk_size(level), np.zeros(window.shape, np.uint8)
        for chunk in window.align_to(side).iter_tiles(side):
            if (decoded := self._read_chunk(level, chunk.top // side, chunk.left // side)) is not None:
                overlap = chunk.clip_to(window)
                labels[overlap.to_relative(window).slices] = decoded[overlap.to_relative(chunk).slices]
        return labels

    def _read_chunk(self, level: int, row: int, column: int) -> Labels | None:
        if (data := self._read_encoded(f"{level}/{row}/{column}")) is None:
            return None
        decoded = imagecodecs.blosc_decode(data, numthreads=1)
        return np.frombuffer(decoded, np.uint8).reshape(get_chunk_size(level), get_chunk_size(level))

    def _read_encoded(self, key: str) -> bytes | None:
        try:
            data = self.storage[key] if isinstance(self.storage, ChunkBuffer) else (self.storage / key).read_bytes()
        except (KeyError, FileNotFoundError):
            return None
        # Blosc trusts the length in its header, and would read past the end of a truncated file.
        if len(data) < 16 or int.from_bytes(data[12:16], "little") != len(data):
            raise NoisysegError(f"{self.storage} is damaged at chunk {key}. Write the mask again.")
        return data
