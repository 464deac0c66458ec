"""Where a slide has tissue and artefacts, at the resolution of its overview."""

from dataclasses import dataclass

import numpy as np

from napari_noisyseg.arrays import Array
from napari_noisyseg.tiling import Window

SAMPLE_TILE_SIZE = 256
_MAX_SAMPLE_COUNT = 48


@dataclass(frozen=True, eq=False)
class TissueMap:
    overview_scale: int
    """Finest pixels a side in one pixel of the masks."""
    stained_mask: Array
    """(height, width) booleans: pixels that may be more than glass."""
    artefact_mask: Array | None = None
    """(height, width) booleans: pixels that are neither tissue nor glass. None if there are none."""
    sample_tiles: tuple[Window, ...] = ()
    """Tiles of the working grid, spread over the tissue that is not excluded. Any prefix is spread over it too."""
    section_map: Array | None = None
    """(height, width) uint8: the index of the nearest section. None if there is only one."""

    def rasterise_artefacts(self, window: Window, scale: float) -> Array | None:
        """Return the artefact mask of `window`, on a grid of `scale` finest pixels a side; None if it is empty."""
        if self.artefact_mask is None:
            return None
        crop, rows, columns = self._crop_mask(self.artefact_mask, window, scale)
        return crop[rows][:, columns] if crop.any() else None

    def rasterise_sections(self, window: Window, scale: float) -> Array | None:
        """Like `rasterise_artefacts`, for `section_map`. A (1, 1) array stands for a window in one section."""
        if self.section_map is None:
            return None
        crop, rows, columns = self._crop_mask(self.section_map, window, scale)
        return crop[rows][:, columns] if np.ptp(crop) else crop[:1, :1]

    def _crop_mask(self, mask: Array, window: Window, scale: float) -> tuple[Array, Array, Array]:
        """Return the part of `mask` under `window`, and the row and column in it of each of the window's."""
        rows, columns = (
            ((np.arange(start, stop) + 0.5) * scale / self.overview_scale).astype(int).clip(0, size - 1)
            for start, stop, size in zip(window[:2], window[2:], mask.shape, strict=True)
        )
        return mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1], rows - rows[0], columns - columns[0]

    def is_glass(self, window: Window) -> bool:
        """Return whether `window`, on the finest level, is certain to hold no tissue."""
        crop = window.rescale(1 / self.overview_scale).expand(1).clip_to(Window.from_shape(self.stained_mask.shape))
        return not self.stained_mask[crop.slices].any()


def select_sample_tiles(grid: Window, tissue_mask: Array, mask_scale: float) -> tuple[Window, ...]:
    """Return every tile of `grid` with tissue if there are few, else a systematic sample by tissue area.

    `tissue_mask` is (height, width) booleans, each `mask_scale` pixels of `grid` a side.
    """
    column_count, areas, tile_lines = grid.right // SAMPLE_TILE_SIZE + 1, tissue_mask, []
    offset = SAMPLE_TILE_SIZE / 2 if mask_scale > SAMPLE_TILE_SIZE else 0
    for axis, size in enumerate(grid.shape):
        centres = (np.arange(tissue_mask.shape[axis]) + 0.5) * mask_scale - offset
        lines, starts = np.unique((centres.clip(0, size - 1) // SAMPLE_TILE_SIZE).astype(int), return_index=True)
        areas = np.add.reduceat(areas, starts, axis, dtype=np.int32)
        tile_lines.append(lines)
    tile_indices, areas = (tile_lines[0][:, None] * column_count + tile_lines[1])[areas > 0], areas[areas > 0]
    if not len(tile_indices):
        tile_indices, areas = np.array([0]), np.array([1])
    # Multiples of the golden ratio cover an interval evenly however many are taken.
    indices = np.searchsorted(areas.cumsum(), (0.5 + 0.618034 * np.arange(4 * _MAX_SAMPLE_COUNT)) % 1 * areas.sum())
    order = list(dict.fromkeys([*indices.tolist(), *range(min(len(tile_indices), _MAX_SAMPLE_COUNT))]))
    corners = (divmod(int(tile_indices[index]), column_count) for index in order[:_MAX_SAMPLE_COUNT])
    return tuple(Window(y, x, y + 1, x + 1).rescale(SAMPLE_TILE_SIZE).clip_to(grid) for y, x in corners)
