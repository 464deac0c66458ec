"""An image or a mask as an array that reads only what is indexed."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from napari_noisyseg.arrays import Array
from napari_noisyseg.tiling import Window

_TILE_SIDE = 2048


class LazyArray:
    """A thread-safe uint8 array for napari, with rows and columns first. It is indexed by integers and slices."""

    dtype = np.dtype(np.uint8)

    def __init__(self, shape: Sequence[int], read_window: Callable[[Window], Array]) -> None:
        """Wrap `read_window`, which is called only with a non-empty window inside `shape`."""
        self.shape = tuple(map(int, shape))
        self.ndim, self.size = len(shape), prod(self.shape)
        self._read_window = read_window

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self[:], dtype=dtype, copy=copy or None)

    def __getitem__(self, key: Any, /) -> Any:
        row_key, column_key, *other_keys = _expand_key(key, self.ndim)
        rows, columns = _to_range(row_key, self.shape[0]), _to_range(column_key, self.shape[1])
        if rows and columns and rows.step == columns.step == 1:
            values = self._read_window(Window(rows.start, columns.start, rows.stop, columns.stop))
        else:
            values = self._read_strided(rows, columns)
        return values[*(slice(None) if isinstance(part, slice) else 0 for part in (row_key, column_key)), *other_keys]

    def _read_strided(self, rows: range, columns: range) -> Array:
        """Read tile by tile, so that `level[::64, ::64]` does not hold the whole level in memory."""
        values = np.empty((len(rows), len(columns), *self.shape[2:]), np.uint8)
        side = max(_TILE_SIDE // max(abs(rows.step), abs(columns.step)), 1)
        for tile in Window.from_shape(values.shape).iter_tiles(side):
            tile_rows, tile_columns = rows[tile.slices[0]], columns[tile.slices[1]]
            bounds = Window(min(tile_rows), min(tile_columns), max(tile_rows) + 1, max(tile_columns) + 1)
            values[tile.slices] = self._read_window(bounds)[:: tile_rows.step, :: tile_columns.step]
        return values


def _expand_key(key: Any, axis_count: int) -> list[Any]:
    keys = list(key) if isinstance(key, tuple) else [key]
    ellipsis_index = next((index for index, part in enumerate(keys) if part is Ellipsis), len(keys))
    before, after = keys[:ellipsis_index], keys[ellipsis_index + 1 :]
    if (key_count := len(before) + len(after)) > axis_count:
        raise IndexError(f"the array has {axis_count} axes, but {key_count} were indexed")
    return [*before, *[slice(None)] * (axis_count - key_count), *after]


def _to_range(key: Any, length: int) -> range:
    indices = range(length)[key]
    return indices if isinstance(indices, range) else range(indices, indices + 1)
