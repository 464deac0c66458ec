"""The mask of one slide, during and after prediction."""

import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from threading import Lock

import numpy as np

from napari_noisyseg.arrays import Labels, Sliceable
from napari_noisyseg.atomic import remove_path
from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.lazy_array import LazyArray
from napari_noisyseg.masks import ome_zarr
from napari_noisyseg.masks.chunks import ChunkStore, get_chunk_size
from napari_noisyseg.masks.label_images import read_label_image
from napari_noisyseg.masks.pyramid import (
    COARSE_FACTOR,
    MASK_TILE_SIZE,
    PYRAMID_FACTOR,
    compute_level_shapes,
    compute_reduced_shape,
    sample_block_centres,
)
from napari_noisyseg.masks.tiff import open_tiff_levels
from napari_noisyseg.tiling import Window

_TILED_LEVEL_COUNT = 2  # Written tile by tile. The others are samples of `coarse_labels`.


class MaskStore:
    """Class ids at the slide's finest level, with a pyramid. Unwritten pixels are 0."""

    def __init__(
        self, chunks: ChunkStore, microns_per_pixel: float | None, classes: Sequence[str], colours: Sequence[str]
    ) -> None:
        self.shape = chunks.shape
        self.microns_per_pixel = microns_per_pixel
        self.classes = tuple(classes)
        self.colours = tuple(colours)
        self.coarse_labels: Labels = np.zeros(compute_reduced_shape(self.shape, COARSE_FACTOR), np.uint8)
        # napari caches the coarsest level: to show new tiles, set `layer.data` again; `refresh` is not enough.
        self.levels = [
            LazyArray(shape, partial(chunks.read_window if level < _TILED_LEVEL_COUNT else self._read_coarse, level))
            for level, shape in enumerate(compute_level_shapes(self.shape))
        ]
        self._chunks, self._is_tiff = chunks, False
        self._lock = Lock()

    @classmethod
    def create_empty(
        cls,
        shape: Sequence[int],
        directory: Path | None,
        microns_per_pixel: float | None,
        classes: Sequence[str],
        colours: Sequence[str],
    ) -> "MaskStore":
        """Create a mask of `shape` as OME-Zarr in `directory`, replacing it, or in a `ChunkBuffer` if that is None."""
        if directory is not None:
            directory = directory.absolute()  # A worker may have another working directory.
            remove_path(directory)
            ome_zarr.create_zarr_arrays(directory, shape)
        return cls(ChunkStore(shape, directory), microns_per_pixel, classes, colours)

    @classmethod
    def from_labels(
        cls, labels: Sliceable, microns_per_pixel: float | None, classes: Sequence[str], colours: Sequence[str]
    ) -> "MaskStore":
        """Create a buffered mask from (height, width) `labels`."""
        store = cls.create_empty(labels.shape, None, microns_per_pixel, classes, colours)
        for tile in Window.from_shape(store.shape).iter_tiles(MASK_TILE_SIZE):
            store.write_tile(tile, np.asarray(labels[tile.slices], np.uint8))
        return store

    @property
    def directory(self) -> Path | None:
        return self._chunks.storage if isinstance(self._chunks.storage, Path) else None

    @property
    def writer(self) -> ChunkStore:
        """For another process. Pass the result of its `write_tile` to `paste_coarse_tile`."""
        if self.directory is None:
            raise ValueError("a mask with directory=None cannot be written by another process")
        return self._chunks

    def write_tile(self, window: Window, labels: Labels) -> Labels:
        """Store `labels`, the grid tile at `window`, from any thread. Return its 1/16 sample."""
        coarse = self._chunks.write_tile(window, labels)
        self.paste_coarse_tile(window, coarse)
        return coarse

    def copy_tile(self, source: "MaskStore", window: Window) -> None:
        """Copy the tile at `window`, which must be unwritten, from `source`, a complete mask of the same shape."""
        if source._is_tiff:
            self.write_tile(window, source.levels[0][window.slices])
        else:
            self._chunks.copy_tile(source._chunks, window)
            self.paste_coarse_tile(window, source.coarse_labels[window.rescale(1 / COARSE_FACTOR).slices])

    def paste_coarse_tile(self, window: Window, sample: Labels) -> None:
        """Record the 1/16 `sample` of the tile at `window`, which is in level 0 pixels."""
        with self._lock:
            self.coarse_labels[window.rescale(1 / COARSE_FACTOR).slices] = sample

    def finalise_pyramid(self) -> None:
        """Write the remaining levels and the metadata, after the last tile."""
        if self.directory is None:
            return
        for level in range(_TILED_LEVEL_COUNT, len(self.levels)):
            labels, side = self.levels[level][:], get_chunk_size(level)
            for window in Window.from_shape(labels.shape).iter_tiles(side):
                self._chunks.write_chunk(level, window.top // side, window.left // side, labels[window.slices])
        ome_zarr.write_ome_metadata(self.directory, self.shape, self.microns_per_pixel, self.classes, self.colours)

    def move_directory(self, path: Path) -> None:
        """Move the complete directory to `path`, replacing it. `levels` remain valid."""
        if self.directory is None:
            raise ValueError("a mask with directory=None cannot be moved")
        if path.resolve() == self.directory.resolve():
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            remove_path(path / ".zattrs")  # First, so that a partly deleted mask cannot be opened.
        remove_path(path)
        shutil.move(self.directory, path)
        self._chunks.storage = path.absolute()

    def _read_coarse(self, level: int, window: Window) -> Labels:
        factor = PYRAMID_FACTOR**level // COARSE_FACTOR
        with self._lock:
            return sample_block_centres(self.coarse_labels[window.rescale(factor).slices], factor)


def open_mask(path: Path, classes: Sequence[str], colours: Sequence[str], microns_per_pixel: float | None) -> MaskStore:
    """Open the mask that `write_mask` wrote to `path`. OME-Zarr and OME-TIFF are read on demand."""
    if path.suffix.lower() == ".png":
        return MaskStore.from_labels(read_label_image(path), microns_per_pixel, classes, colours)
    try:
        if path.is_dir():
            chunks = ChunkStore(ome_zarr.read_mask_shape(path), path.absolute())
            shapes = compute_level_shapes(chunks.shape)
            stored_levels = [LazyArray(shape, partial(chunks.read_window, level)) for level, shape in enumerate(shapes)]
        else:
            stored_levels = open_tiff_levels(path)
            chunks = ChunkStore(stored_levels[0].shape, None)
            if [level.shape for level in stored_levels] != compute_level_shapes(chunks.shape):
                raise ValueError("another program wrote it")
    except (OSError, ValueError) as error:
        raise NoisysegError(f"{path} cannot be opened as a mask: {error}. Write it again.") from error
    store = MaskStore(chunks, microns_per_pixel, classes, colours)
    store.levels[:_TILED_LEVEL_COUNT], store._is_tiff = stored_levels[:_TILED_LEVEL_COUNT], not path.is_dir()
    coarse = stored_levels[_TILED_LEVEL_COUNT:]
    store.coarse_labels[:] = coarse[0][:] if coarse else sample_block_centres(stored_levels[0][:], COARSE_FACTOR)
    return store
