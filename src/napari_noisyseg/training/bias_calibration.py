"""Bias calibration for classes that only boxes label, with the rest of the study's tissue as negative evidence.

Boxes on a few red cells also contain ordinary muscle. A feature therefore belongs to such a class only if its density
in the class's boxes is several times its density in all tissue.
"""

from math import ceil

import numpy as np
import torch
from torch import nn

from napari_noisyseg.arrays import Array
from napari_noisyseg.classes import OTHER
from napari_noisyseg.models.model import Model
from napari_noisyseg.networks.adaptive_unet import compute_contexts, predict_log_probabilities
from napari_noisyseg.networks.logistic import LogisticRegression
from napari_noisyseg.settings import Settings
from napari_noisyseg.training.dataset import BOX_SOURCE, TrainingDataset
from napari_noisyseg.training.patches import load_tile_batch

_MIN_DENSITY_RATIO = 2.0
_SUFFICIENT_PIXEL_COUNT = 20_000
"""With fewer box pixels, the minimum ratio grows with the sampling error, as 1 / sqrt(pixel count)."""
_MAX_TILE_COUNT = 48
_MIN_RECALL = 0.1
"""The fraction of its boxes that a class must cover to count as learned."""


def compute_min_density_ratio(box_pixel_count: int) -> float:
    """Return the minimum ratio of a feature's density in `box_pixel_count` box pixels to its density in all tissue."""
    return _MIN_DENSITY_RATIO * max(float(np.sqrt(_SUFFICIENT_PIXEL_COUNT / box_pixel_count)), 1)


def find_box_only_class_ids(dataset: TrainingDataset, settings: Settings) -> list[int]:
    """Return the ids of the added classes in `settings` that only example boxes label in `dataset`."""
    boxes = dataset.box_label_maps
    if boxes is None or not settings.is_trichrome or settings.outside or settings.recipe == "thesis":
        return []
    other_labels = np.delete(dataset.labels, dataset.source_names.index(BOX_SOURCE), 1)
    class_ids = [class_id for class_id in range(OTHER + 1, len(settings.classes) + 1) if (boxes == class_id).any()]
    return [class_id for class_id in class_ids if class_id not in other_labels and class_id not in dataset.strokes]


@torch.no_grad()
def calibrate_class_bias(model: Model, dataset: TrainingDataset) -> None:
    """Lower the bias of each box-only class of `model`, to trade recall in its boxes against area outside them.

    Classes whose recall on `dataset` is then below `_MIN_RECALL` are recorded in the model's metadata.
    """
    network, low_recall_ids = model.network, []
    for class_id in find_box_only_class_ids(dataset, model.card.network_settings):
        assert network is not None
        box_mask = np.asarray(dataset.box_label_maps == class_id)
        inside, outside, tissue_count = compute_logit_margins(network, dataset, class_id, box_mask)
        shifts = np.linspace(0, max(inside[-1], outside.max(initial=0)) + 0.1, 200)
        recall = 1 - np.searchsorted(inside, shifts) / len(inside)
        outside_rate = (len(outside) - np.searchsorted(outside, shifts)) / max(tissue_count, 1)
        best = np.argmax(recall - compute_min_density_ratio(int(box_mask.sum())) * outside_rate)
        bias = network.bias if isinstance(network, LogisticRegression) else network.head.bias
        assert bias is not None
        bias.view(len(model.card.trained_class_ids), -1)[class_id - 1] -= float(shifts[best])
        if recall[best] < _MIN_RECALL:
            low_recall_ids.append(model.card.trained_class_ids[class_id - 1])
    model.card = model.card.replace_fields(low_recall_class_ids=tuple(low_recall_ids))


def compute_logit_margins(
    network: nn.Module, dataset: TrainingDataset, class_id: int, box_mask: Array
) -> tuple[Array, Array, int]:
    """Return the sorted margins of `class_id` over the best other class, inside and outside `box_mask`.

    Both come from a sample of the tiles. The third value is the count of tissue pixels in the second sample.
    """
    contexts, tiles = compute_contexts(network, dataset.profiles), np.flatnonzero(box_mask.any((1, 2)))
    box_sample = tiles[:: ceil(len(tiles) / _MAX_TILE_COUNT)]
    uniform_sample = np.arange(0, len(box_mask), ceil(len(box_mask) / _MAX_TILE_COUNT))
    inside, outside, tissue_count = [], [], 0
    for tile in np.union1d(box_sample, uniform_sample).tolist():
        batch = load_tile_batch(dataset, tile, contexts.device)
        logits = predict_log_probabilities(network, batch.image, contexts[batch.slide_indices])[0][0].cpu().numpy()
        margins = logits[class_id - 1] - np.delete(logits, class_id - 1, 0).max(0)
        inside.append(margins[box_mask[tile]])
        if tile in uniform_sample:
            outside.append(margins[dataset.valid_mask[tile] & ~box_mask[tile]])
            tissue_count += int(np.count_nonzero(dataset.valid_mask[tile] & (logits.argmax(0) != OTHER - 1)))
    return np.sort(np.concatenate(inside)), np.sort(np.concatenate(outside)), tissue_count
