"""The separate sections on a slide. Each has its own colour profile, so that none changes another's mask."""

__lazy_modules__ = ["scipy"]

import numpy as np
from PIL import Image
from scipy import ndimage

from napari_noisyseg.arrays import Array
from napari_noisyseg.morphology import dilate_image

_CELL_SIZE, _GAP_RADIUS = 16, 32
"""In pixels of the working grid. Tissue within twice the radius of other tissue is the same section."""
_MIN_AREA, _MIN_RELATIVE_AREA = 100_000, 0.05
"""In pixels of the working grid, and as a fraction of the largest. A smaller piece may lack one of the two dyes."""
_MAX_SECTION_COUNT = 128


def find_section_map(tissue_mask: Array, mask_scale: float) -> Array | None:
    """Return the uint8 index of the nearest section at each pixel of `tissue_mask`, or None for a single section.

    `tissue_mask` is (height, width) booleans, each `mask_scale` pixels of the working grid a side.
    """
    step = max(round(_CELL_SIZE / mask_scale), 1)
    cell_size = step * mask_scale
    fractions = np.asarray(Image.fromarray(tissue_mask * np.float32(1)).reduce(step))
    is_tissue = fractions > 0.25
    components, count = ndimage.label(dilate_image(is_tissue, max(round(_GAP_RADIUS / cell_size), 1)))
    areas = np.bincount(components[is_tissue], fractions[is_tissue], count + 1) * cell_size**2
    largest = np.argsort(-areas, kind="stable")[:_MAX_SECTION_COUNT]
    section_ids = np.sort(largest[areas[largest] >= max(_MIN_AREA, _MIN_RELATIVE_AREA * areas.max())])
    if len(section_ids) < 2:
        return None
    is_outside = ~np.isin(components, section_ids)
    nearest = ndimage.distance_transform_edt(is_outside, return_distances=False, return_indices=True)
    indices: Array = np.searchsorted(section_ids, components[*nearest]).astype(np.uint8)
    return indices.repeat(step, 0).repeat(step, 1)[: tissue_mask.shape[0], : tissue_mask.shape[1]]
