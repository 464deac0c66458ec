"""Target correction from boxes: rLR converts them to dense labels, and they also determine those labels' weight.

Boxes are independent of the reference network and of every source. Where rLR and the base prediction disagree, the
class of the boxes that contain such pixels shows which is right.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from napari_noisyseg.arrays import Array, Labels
from napari_noisyseg.classes import OTHER
from napari_noisyseg.networks.logistic import LogisticRegression
from napari_noisyseg.settings import Settings
from napari_noisyseg.training.dataset import BOX_SOURCE, TrainingDataset
from napari_noisyseg.training.patches import Batch, load_tile_batch
from napari_noisyseg.training.regression import fit_regression, get_default_feature_kind

type BasePredictor = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Maps images, source labels and slide indices to the class probabilities predicted without boxes."""

_MAX_TILE_COUNT = 48
_SIMILAR_DISTANCE, _DISSIMILAR_DISTANCE = 0.35, 0.6
"""Staining distances. Boxes have weight 1 on a slide within the first, and 0 beyond the second."""
_MAX_GROUP_COUNT = 8
_MARGIN_RANGE = (0.2, 0.4)
"""Margins between the fraction of its own boxes and of any other boxes that rLR gives a class, for weights 0 and 1.
A class that is too thin to box, or carelessly boxed, has a low margin."""
_DECISIVE_GAIN = 0.12
"""The net fraction of a class's boxes on which rLR must correct the base prediction to get weight 1."""
_MIN_PROBABILITY = 0.003


class BoxClassifier(NamedTuple):
    regression: LogisticRegression
    class_pair_weights: Tensor
    """(base class, rLR's class): rLR's weight, from 0 to 1."""
    slide_weights: Tensor
    """(slide,): the classifier's weight on each slide, from 0 to 1."""


class BoxCorrector:
    """Fits a classifier per group of similarly stained slides with boxes, as a colour's class depends on staining."""

    def __init__(
        self,
        dataset: TrainingDataset,
        settings: Settings,
        base_predictor: BasePredictor | None,
        rng: np.random.Generator,
        device: torch.device,
    ) -> None:
        boxes = dataset.box_label_maps
        assert boxes is not None
        self._box_source_index = dataset.source_names.index(BOX_SOURCE)
        self._outside_class_id = settings.outside and settings.get_class_id(settings.outside)
        self._settings = settings.replace_fields(method="rlr")
        if settings.is_trichrome and base_predictor is not None:
            # Added classes have a separate corrector.
            boxes = boxes * (boxes <= OTHER)
            self._settings = self._settings.replace_classes(settings.classes[:OTHER])
            dataset = replace(dataset, pixels=dataset.pixels[..., :3])
        boxed_tiles = np.flatnonzero(boxes.any((1, 2)))
        distances = _compute_staining_distances(dataset) * (settings.is_trichrome and base_predictor is not None)
        groups = _group_slides(np.unique(dataset.slide_indices[boxed_tiles]), distances)
        group_distances = np.array([distances[group].min(0) for group in groups]).reshape(len(groups), len(distances))
        self._classifiers = []
        for group, distance in zip(groups, group_distances, strict=True):
            group_tiles = boxed_tiles[np.isin(dataset.slide_indices[boxed_tiles], group)]
            tiles = np.sort(rng.permutation(group_tiles)[:_MAX_TILE_COUNT])
            similarity = np.interp(distance, (_SIMILAR_DISTANCE, _DISSIMILAR_DISTANCE), (1, 0))
            slide_weights = torch.from_numpy(similarity * (distance == group_distances.min(0))).float().to(device)
            regression, pair_weights = self._fit_classifier(dataset, boxes, tiles, base_predictor, device)
            self._classifiers.append(BoxClassifier(regression, pair_weights, slide_weights))

    @torch.no_grad()
    def _fit_classifier(
        self,
        dataset: TrainingDataset,
        boxes: Labels,
        tiles: Array,
        base_predictor: BasePredictor | None,
        device: torch.device,
    ) -> tuple[LogisticRegression, Tensor]:
        class_count, kind = len(self._settings.classes), get_default_feature_kind(self._settings, [BOX_SOURCE])
        names = ("pixels", "slide_indices", "labels", "strokes", "valid_mask")
        subset, boxes = replace(dataset, **{name: getattr(dataset, name)[tiles] for name in names}), boxes[tiles]

        def predict_labels(predictor: BasePredictor) -> Labels:
            predictions = []
            for tile in range(len(tiles)):
                batch = load_tile_batch(subset, tile, device)
                best, index = predictor(batch.image, batch.labels, batch.slide_indices)[0, :class_count].max(0)
                predictions.append(((index + 1) * (best > 0)).byte().cpu().numpy())
            return np.asarray(np.stack(predictions) * subset.valid_mask)

        base_labels = predict_labels(base_predictor) if base_predictor else np.zeros_like(boxes)
        box_targets = boxes.copy()
        for class_id in range(1, class_count + 1):
            if not (boxes == class_id).any():
                # A class without boxes keeps its base labels outside the boxes.
                box_targets[(boxes == 0) & (base_labels == class_id)] = class_id
        strokes = subset.strokes * (subset.strokes <= class_count)
        box_dataset = replace(
            subset, labels=box_targets[:, None], strokes=strokes, source_names=(BOX_SOURCE,), built_in_source_count=0
        )
        fit = fit_regression(box_dataset, self._settings, kind, device)[0]
        regression = LogisticRegression(class_count, subset.pixels.shape[-1], kind).to(device).requires_grad_(False)
        regression.load_state_dict({"weight": fit.weight, "bias": fit.bias})
        regression_labels = predict_labels(lambda image, labels, slide_index: regression(image).softmax(1))
        pair_weights = np.ones((class_count, class_count))
        if base_predictor:
            pair_weights = compute_class_pair_weights(boxes, box_targets, base_labels, regression_labels, class_count)
        return regression, torch.from_numpy(pair_weights).float().to(device)

    def prepare_correction(self, batch: Batch) -> list[Tensor]:
        """Return rLR's log-probabilities on `batch`, and its weight against each base class."""
        class_count = len(self._settings.classes)
        log_probabilities, weights = batch.image.new_zeros(2, len(batch.image), class_count, *batch.image.shape[2:])
        for regression, pair_weights, slide_weights in self._classifiers:
            logits = regression(batch.image[:, : self._settings.channel_count])
            if self._outside_class_id and self._outside_class_id <= class_count:
                is_outside = batch.labels[:, self._box_source_index] == self._outside_class_id
                logits[:, self._outside_class_id - 1] += 100 * is_outside
            patch_weights = slide_weights[batch.slide_indices][:, None, None, None]
            predicted = logits.softmax(1).add(_MIN_PROBABILITY).log()
            log_probabilities = torch.where(patch_weights > 0, predicted, log_probabilities)
            weights = torch.maximum(weights, patch_weights * pair_weights.T[logits.max(1).indices].permute(0, 3, 1, 2))
        return [log_probabilities, weights]

    def correct_target(self, target: Tensor, prepared: Sequence[Tensor]) -> Tensor:
        """Return the weighted geometric mean of `target` and rLR's output. At equal weights the more confident wins."""
        log_probabilities, weights = prepared
        base, added = target.tensor_split([log_probabilities.shape[1]], 1)
        weight = weights.gather(1, base.max(1, keepdim=True).indices)
        blended = base.add(_MIN_PROBABILITY).log().lerp(log_probabilities, weight).softmax(1)
        mass = torch.where(target.sum(1, keepdim=True) > 0, base.sum(1, keepdim=True), weight.sign())
        return torch.cat([blended * mass, added], 1)


def compute_class_pair_weights(
    boxes: Labels, box_targets: Labels, base_labels: Labels, regression_labels: Labels, class_count: int
) -> Array:
    """Return rLR's weight for each (base class, rLR's class) pair. All arrays are (tile, height, width) class ids.

    `box_targets` is `boxes`, with `base_labels` substituted for the classes that have no box.
    """
    size = class_count + 1
    flat_indices = (box_targets.astype(int) * size + base_labels) * size + regression_labels
    counts = np.bincount(flat_indices.ravel(), minlength=size**3).reshape(size, size, size)[1:, :, 1:]
    # (box's class, base class, rLR's class), each box class summing to 1.
    fractions = counts / np.maximum(counts.sum((1, 2), keepdims=True), 1)
    confusion, fractions, indices = fractions.sum(1), fractions[:, 1:], np.arange(class_count)
    margin = confusion.diagonal() - (confusion * (1 - np.eye(class_count))).max(0)
    reliability = np.interp(margin, _MARGIN_RANGE, (0, 1)) * np.isin(indices + 1, boxes)
    gain = fractions[indices, indices[:, None], indices] - fractions[indices[:, None], indices[:, None], indices]
    return np.asarray(reliability * np.interp(gain, (-_DECISIVE_GAIN, _DECISIVE_GAIN), (0, 1)))


def _compute_staining_distances(dataset: TrainingDataset) -> Array:
    """Return (slide, slide) distances between the hues of the two dyes and the mean densities."""
    stainings = np.array([(*dyes.cell_density, *dyes.collagen_density) for dyes in dataset.dyes])
    stainings = np.column_stack([stainings, [0.3 * np.log(profile.mean_density) for profile in dataset.profiles]])
    return np.asarray(np.linalg.norm(stainings[:, None] - stainings, axis=-1))


def _group_slides(slides: Array, distances: Array) -> list[list[int]]:
    groups: list[list[int]] = []
    for slide_index in slides.tolist():
        nearest = min(groups, key=lambda group: distances[group[0], slide_index], default=None)
        if nearest and (distances[nearest[0], slide_index] <= _SIMILAR_DISTANCE or len(groups) == _MAX_GROUP_COUNT):
            nearest.append(slide_index)
        else:
            groups.append([slide_index])
    return groups
