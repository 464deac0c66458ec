"""Imprecise training boxes, positioned from the ground truth."""

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import uniform_filter
from shapely import box

from napari_noisyseg.arrays import Labels
from napari_noisyseg.shapes.shape import Shape


def rough_boxes(
    truth: Labels,
    classes: Sequence[str],
    *,
    boxes_per_class: int = 4,
    side: int = 64,
    purity: float = 0.65,
    seed: int = 0,
) -> list[Shape]:
    """Return `boxes_per_class` squares of `side` pixels for every name in `classes` except "".

    The fraction of a square that has its class in `truth` is as near to `purity` as the image allows.
    """
    rng, boxes, margin = np.random.default_rng(seed), [], side // 2
    for class_id, name in enumerate(classes, 1):
        fraction = uniform_filter((truth == class_id).astype(np.float32), side)[margin:-margin, margin:-margin]
        cost = abs(fraction - purity) + 0.03 * rng.random(fraction.shape)
        for _ in range(boxes_per_class if name else 0):
            top, left = np.unravel_index(cost.argmin(), cost.shape)
            boxes.append(Shape(box(left, top, left + side, top + side), name))
            cost[max(top - margin, 0) : top + margin, max(left - margin, 0) : left + margin] += 0.2
    return boxes
