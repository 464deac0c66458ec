"""Propagation of a user's annotations to similar tissue everywhere.

A higher loss weight is not enough: a network memorises the annotated pixels and follows its sources elsewhere. A
classifier too small to memorise them finds similar tissue instead, and the network's targets are changed there too.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from napari_noisyseg.arrays import Array, Labels
from napari_noisyseg.classes import OTHER, TRICHROME_CLASSES
from napari_noisyseg.networks.features import compute_feature_planes
from napari_noisyseg.settings import Settings
from napari_noisyseg.stains.dyes import classify_colours
from napari_noisyseg.training.bias_calibration import compute_min_density_ratio
from napari_noisyseg.training.box_correction import BasePredictor, BoxCorrector
from napari_noisyseg.training.dataset import TrainingDataset
from napari_noisyseg.training.density_ratio import DensityRatioEstimator
from napari_noisyseg.training.patches import Batch, load_tile_batch
from napari_noisyseg.training.pixel_sampling import sample_pixel_indices
from napari_noisyseg.training.stroke_correction import StrokeCorrector, remove_stroke_outliers

_BASE_CLASS_COUNT = len(TRICHROME_CLASSES)


class TargetCorrector(Protocol):
    def prepare_correction(self, batch: Batch) -> list[Tensor]:
        """Return the tensors that can be computed from `batch` before the network's forward pass."""

    def correct_target(self, target: Tensor, prepared: Sequence[Tensor]) -> Tensor:
        """Return the (batch, class, height, width) `target`, corrected using the result of `prepare_correction`."""


def create_target_correctors(
    dataset: TrainingDataset,
    settings: Settings,
    base_predictor: BasePredictor | None,
    rng: np.random.Generator,
    device: torch.device,
    *,
    anchored: bool,
) -> tuple[list[TargetCorrector], TrainingDataset]:
    """Return the correctors in order of application, strokes last, and `dataset` without stroke outliers.

    `anchored` means that `base_predictor` is a trained network, and so is accurate enough to detect those outliers.
    """
    correctors: list[TargetCorrector] = []
    class_count, base_labels = len(settings.classes), None
    if (boxes := dataset.box_label_maps) is not None and boxes.any():
        if settings.recipe == "default":
            correctors.append(BoxCorrector(dataset, settings, base_predictor, rng, device))
        if settings.is_trichrome and boxes.max() > _BASE_CLASS_COUNT:
            correctors.append(_AddedClassCorrector(dataset, boxes, class_count, rng, device))
    if dataset.strokes.any():
        if anchored and base_predictor:
            base_labels = _predict_without_strokes(dataset, class_count, base_predictor, correctors, device)
            dataset = remove_stroke_outliers(dataset, base_labels)
        if dataset.strokes.any():
            correctors.append(StrokeCorrector(dataset, base_labels, class_count, rng, device))
    return correctors, dataset


@torch.no_grad()
def _predict_without_strokes(
    dataset: TrainingDataset,
    class_count: int,
    base_predictor: BasePredictor,
    correctors: Sequence[TargetCorrector],
    device: torch.device,
) -> Labels:
    """Return the target class ids that the tiles with strokes would have without them."""
    base_labels = np.zeros_like(dataset.strokes)
    for tile in np.flatnonzero(dataset.strokes.any((1, 2))):
        batch = load_tile_batch(dataset, int(tile), device)
        target = base_predictor(batch.image, batch.labels, batch.slide_indices)
        target = F.pad(target, (0, 0, 0, 0, 0, class_count - _BASE_CLASS_COUNT))
        for corrector in correctors:
            target = corrector.correct_target(target, corrector.prepare_correction(batch))
        base_labels[tile] = target[0].max(0).indices.cpu().numpy() + 1
    return base_labels


def _sample_unmixed_labels(dataset: TrainingDataset, mask: Array, rng: np.random.Generator) -> Labels:
    """Return the class ids that unmixing gives to a sample of the pixels in `mask`."""
    indices = sample_pixel_indices(mask, 2000, rng)
    colours = dataset.pixels.reshape(mask.size, -1)[indices, :3].astype(np.float32)
    slide_indices = dataset.slide_indices[indices // mask[0].size]
    labels = [
        classify_colours(colours[slide_indices == index].T, dataset.profiles[index].white_point, dataset.dyes[index])
        for index in np.unique(slide_indices)
    ]
    return np.concatenate(labels)


class _AddedClassCorrector:
    """Splits each box-only class from its parent, the built-in class that fills its boxes: `other` for fat.

    Other classes inside its boxes are unchanged, so fat cannot replace muscle or collagen. It takes only the features
    that are far denser in its boxes than in the rest of the tissue.
    """

    def __init__(
        self, dataset: TrainingDataset, boxes: Labels, class_count: int, rng: np.random.Generator, device: torch.device
    ) -> None:
        self._parents: dict[int, int] = {}
        self._min_ratios: dict[int, float] = {}
        # Glass is excluded, or the more of it an image has, the higher every tissue feature's ratio would be.
        tissue_fraction = max(float(np.mean(_sample_unmixed_labels(dataset, dataset.valid_mask, rng) != OTHER)), 0.01)
        for index in range(_BASE_CLASS_COUNT, class_count):
            if (box_mask := boxes == index + 1).any():
                self._parents[index] = int(np.bincount(_sample_unmixed_labels(dataset, box_mask, rng)).argmax()) - 1
                self._min_ratios[index] = compute_min_density_ratio(int(box_mask.sum())) / tissue_fraction
        # A few boxes hold few cell sizes. Noise on the clear-space planes generalises to similar sizes.
        self._estimator = DensityRatioEstimator(
            dataset, boxes, class_count, lambda image, _: compute_feature_planes(image), rng, device, (0.25, 0.14)
        )

    def prepare_correction(self, batch: Batch) -> list[Tensor]:
        """Return the fraction of its parent's probability that each added class takes in `batch`."""
        estimator, parents, fractions = self._estimator, self._parents, []
        density = estimator(batch) * estimator.class_weights
        for index, parent in parents.items():
            competitors = [parent, *(other for other in parents if other != index and parents[other] == parent)]
            median_density = estimator.median_ratios[index] * estimator.class_weights[index, 0, 0]
            min_density = (0.25 * median_density).clamp_min(self._min_ratios[index])
            odds = (density[:, index] / density[:, competitors].amax(1).clamp_min(min_density)).clamp_max(1e3).pow(4)
            fractions.append(odds / (1 + odds))
        return fractions

    def correct_target(self, target: Tensor, prepared: Sequence[Tensor]) -> Tensor:
        target = target.clone()
        for (index, parent), fraction in zip(self._parents.items(), prepared, strict=True):
            moved = target[:, parent] * fraction
            target[:, parent] -= moved
            target[:, index] += moved
        return target
