"""Target correction from strokes. Corrections propagate to similar tissue, and confirmed labels are preserved."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from napari_noisyseg.arrays import Labels
from napari_noisyseg.morphology import apply_opening, dilate_image, iter_connected_components
from napari_noisyseg.networks.features import compute_feature_planes, compute_multiscale_planes
from napari_noisyseg.training.dataset import BOX_SOURCE, TrainingDataset
from napari_noisyseg.training.density_ratio import DensityRatioEstimator
from napari_noisyseg.training.patches import Batch

_STROKE_WEIGHT = 10.0
"""The loss weight of a painted pixel. With less, a stroke does not override a confident reference network."""
_MAX_OUTLIER_FRACTION = 0.15
"""The fraction of a stroke that can cover another class by accident."""
_MIN_HALF_WIDTH = 3
"""Half the width, in pixels, of the thinnest structure that a brush can avoid."""


def remove_stroke_outliers(dataset: TrainingDataset, base_labels: Labels) -> TrainingDataset:
    """Return `dataset` without the stroke pixels on thin structures of another class that are a small part of a stroke.

    A muscle stroke always crosses some collagen strands, and training on those would erase all of them.
    `base_labels` is (tile, size, size): the class ids predicted without strokes.
    """
    strokes = dataset.strokes.copy()
    for tile in np.flatnonzero(strokes.any((1, 2))):
        painted, labels = strokes[tile], base_labels[tile]
        for class_id in np.unique(painted[painted > 0]):
            for box, component in iter_connected_components(painted == class_id, 1, margin=2 * _MIN_HALF_WIDTH + 1):
                local_labels, area = labels[box.slices], component.sum()
                for other_id in set(np.unique(local_labels[component]).tolist()) - {class_id}:
                    if (overlap := component & (local_labels == other_id)).sum() <= _MAX_OUTLIER_FRACTION * area:
                        outliers = overlap & ~dilate_image(apply_opening(local_labels == other_id, _MIN_HALF_WIDTH), 1)
                        painted[box.slices][component & dilate_image(outliers, 1)] = 0
    return replace(dataset, strokes=strokes)


class StrokeCorrector:
    """Overrides the target wherever the features' density in corrections is at least half that in all tiles."""

    def __init__(
        self,
        dataset: TrainingDataset,
        base_labels: Labels | None,
        class_count: int,
        rng: np.random.Generator,
        device: torch.device,
    ) -> None:
        """If `base_labels` is None, every painted pixel counts as a correction."""
        # Box labels would leak a stroke's position into its features.
        self._dense_sources = [index for index, name in enumerate(dataset.source_names) if name != BOX_SOURCE]
        self._class_count = class_count
        self._one_hot_ids = torch.arange(2, class_count + 1, device=device)[:, None, None]
        labels, label_count = dataset.strokes, class_count
        if base_labels is not None:
            is_confirmation = (labels > 0) & (labels == base_labels)
            labels, label_count = np.where(is_confirmation, labels + np.uint16(class_count), labels), 2 * class_count
        self._estimator = DensityRatioEstimator(dataset, labels, label_count, self._compute_planes, rng, device)

    def _compute_planes(self, image: Tensor, labels: Tensor) -> Tensor:
        if not self._dense_sources:
            return compute_feature_planes(image)
        one_hot = (labels[:, self._dense_sources, None] == self._one_hot_ids).flatten(1, 2).float()
        return torch.cat([0.3 * compute_multiscale_planes(one_hot), compute_feature_planes(image)], 1)

    def prepare_correction(self, batch: Batch) -> list[Tensor]:
        ratios, strokes = self._estimator(batch), batch.strokes[:, None]
        odds = (2 * ratios[:, : self._class_count].sum(1, keepdim=True)).pow(3)
        votes = (ratios * self._estimator.class_weights).square().unflatten(1, (-1, self._class_count)).sum(1)
        propagated = F.normalize(votes, p=1, dim=1)
        exact = torch.zeros_like(propagated).scatter_(1, (strokes - 1).clamp_min(0), _STROKE_WEIGHT)
        return [torch.where(strokes > 0, exact, propagated), torch.where(strokes > 0, 1, odds / (1 + odds))]

    def correct_target(self, target: Tensor, prepared: Sequence[Tensor]) -> Tensor:
        stroke_target, weight = prepared
        return torch.lerp(target, stroke_target, weight)
