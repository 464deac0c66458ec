"""Mask quality: scores against a reference, and the thesis's unsupervised score."""

__lazy_modules__ = ["skimage.color", "skimage.measure"]

from collections.abc import Sequence

import numpy as np
from skimage.color import rgb2lab
from skimage.measure import label

from napari_noisyseg.arrays import Array, Labels, Rgb, Sliceable
from napari_noisyseg.classes import FIBROSIS, PARENCHYMA
from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.tiling import Window

MAX_SCORED_PIXELS = 25_000_000


def compute_confusion_matrix(mask: Sliceable, reference: Sliceable, class_count: int) -> Array:
    """Count pixels by (`reference` class, `mask` class), for ids 1 to `class_count`. A 0 in either is ignored."""
    if tuple(mask.shape) != tuple(reference.shape):
        raise NoisysegError(f"The reference is {tuple(reference.shape)} pixels, but the mask is {tuple(mask.shape)}.")
    counts = np.zeros((class_count + 1) ** 2, np.int64)
    for tile in Window.from_shape(mask.shape).iter_tiles(1024):
        predicted, expected = (np.asarray(labels[tile.slices], np.uint16) for labels in (mask, reference))
        if (max_id := max(predicted.max(), expected.max())) > class_count:
            raise NoisysegError(f"A mask holds the value {max_id}, but the classes are 1 to {class_count}.")
        counts += np.bincount((expected * (class_count + 1) + predicted).ravel(), minlength=len(counts))
    return counts.reshape(class_count + 1, -1)[1:, 1:]


def compare(mask: Sliceable, reference: Sliceable, classes: Sequence[str]) -> dict[str, float | None]:
    """Score `mask` against `reference`: (height, width) arrays of ids from 1 for `classes`, with 0 ignored.

    Returns `accuracy`, `CLASS_dice`, `CLASS_sensitivity` and `CLASS_specificity`: each 0 to 1, or None if undefined.
    """
    counts = compute_confusion_matrix(mask, reference, len(classes))
    total = counts.sum()
    ratios = {"accuracy": (counts.trace(), total)}
    for name, hits, expected, predicted in zip(classes, counts.diagonal(), counts.sum(1), counts.sum(0), strict=True):
        ratios[f"{name}_dice"] = 2 * hits, expected + predicted
        ratios[f"{name}_sensitivity"] = hits, expected
        ratios[f"{name}_specificity"] = total - expected - predicted + hits, total - expected
    return {name: float(part / whole) if whole else None for name, (part, whole) in ratios.items()}


def unsupervised_score(rgb: Rgb, mask: Labels) -> float | None:
    """Return E = H / D (the thesis's equations 3.2 to 3.5) for the class ids in `mask` over the uint8 image `rgb`.

    Lower is better. H is the colour entropy within connected regions, times a penalty G for their number. D is
    muscle's area fraction times its mean a*, minus fibrosis's times its mean b*. E is None unless D is positive.
    """
    is_measured = mask > 0
    region_ids, colours, class_ids = label(mask)[is_measured].astype(np.int64), rgb[is_measured], mask[is_measured]
    if not (pixel_count := len(region_ids)):
        return None
    areas = np.bincount(region_ids)
    entropy = 0.0
    for channel in range(3):
        pairs, counts = np.unique(region_ids * 256 + colours[:, channel], return_counts=True)
        entropy -= (counts * np.log(counts / areas[pairs // 256])).sum() / 3 / pixel_count
    sizes, region_counts = np.unique(areas[areas > 0], return_counts=True)
    penalty = np.sqrt((region_counts ** (1 + 1 / sizes)).sum())
    lab = rgb2lab(colours.astype(np.float32) / 255)
    disparity = (lab[class_ids == PARENCHYMA, 1].sum() - lab[class_ids == FIBROSIS, 2].sum()) / pixel_count
    return float(penalty * entropy / disparity) if disparity > 0 else None
