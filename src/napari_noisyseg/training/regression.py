"""Training rLR, rSLR, LR and SLR on a sample of the labelled pixels."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from napari_noisyseg.arrays import Array
from napari_noisyseg.models.model import Model
from napari_noisyseg.networks.devices import set_thread_count
from napari_noisyseg.networks.features import compute_feature_planes, expand_features
from napari_noisyseg.networks.logistic import LogisticRegression
from napari_noisyseg.progress import Job, Progress
from napari_noisyseg.settings import Settings
from napari_noisyseg.training.bias_calibration import calibrate_class_bias, find_box_only_class_ids
from napari_noisyseg.training.dataset import BOX_SOURCE, TrainingDataset
from napari_noisyseg.training.logistic_fit import LogisticFit
from napari_noisyseg.training.pixel_sampling import gather_pixel_features, sample_pixel_indices

_SAMPLE_COUNT = 3000
"""Pixels sampled per class of each source."""


def train_regression(model: Model, dataset: TrainingDataset, device: torch.device) -> Job[None]:
    """Fit the regression and the noise matrices of `model` to `dataset`, in place."""
    assert isinstance(model.network, LogisticRegression)
    yield Progress("Fitting", 0, 1)
    set_thread_count(1)
    settings = model.card.network_settings
    fit, agreement_counts, sample_counts = fit_regression(dataset, settings, model.network.feature_kind, device)
    if added_ids := find_box_only_class_ids(dataset, settings):
        fit = _fit_base_classes(fit, added_ids, dataset, settings, model.network.feature_kind)
    model.network.load_state_dict({"weight": fit.weight, "bias": fit.bias})
    calibrate_class_bias(model, dataset)
    if model.noise is not None:
        source_count = len(dataset.source_names)
        identities = torch.eye(len(settings.classes)).repeat(source_count, 1, 1)
        flips = torch.cat([fit.flip_probabilities.cpu(), identities])[:source_count]
        model.noise.load_state_dict({"matrix": flips.clamp_min(1e-9).log()})
        model.record_noise_statistics(flips, agreement_counts, sample_counts)
    yield Progress("Fitting", 1, 1)


def _fit_base_classes(
    fit: LogisticFit, added_ids: list[int], dataset: TrainingDataset, settings: Settings, kind: str
) -> LogisticFit:
    """Refit the base classes without `added_ids`, whose boxes would shift the decision boundaries between them.

    Each added class keeps its boundary with the base class that it is most often confused with.
    """
    base_ids = [class_id for class_id in range(1, len(settings.classes) + 1) if class_id not in added_ids]
    base_settings = settings.replace_classes([settings.classes[class_id - 1] for class_id in base_ids])
    base_dataset, device = dataset.select_classes(base_ids, base_settings.channel_count), fit.weight.device
    base_fit = fit_regression(base_dataset, base_settings, kind, device)[0]
    coefficients, base_rows = torch.column_stack([fit.weight, fit.bias]), [class_id - 1 for class_id in base_ids]
    base_fit = replace(base_fit, weight=F.pad(base_fit.weight, (0, fit.weight.shape[1] - base_fit.weight.shape[1])))
    change = torch.column_stack([base_fit.weight, base_fit.bias]) - coefficients[base_rows]
    coefficients[base_rows] += change
    for class_id in added_ids:
        box_mask, rng = np.asarray(dataset.box_label_maps == class_id), np.random.default_rng(settings.seed)
        features = _gather_features(dataset, sample_pixel_indices(box_mask, _SAMPLE_COUNT, rng), kind, device)
        coefficients[class_id - 1] += change[int(base_fit.compute_logits(features).argmax(1).cpu().mode().values)]
    return LogisticFit(coefficients[:, :-1], coefficients[:, -1], fit.flip_probabilities)


def _gather_features(dataset: TrainingDataset, indices: Array, kind: str, device: torch.device) -> Tensor:
    planes = gather_pixel_features(dataset, indices, lambda image, _: compute_feature_planes(image, kind), device)
    return expand_features(planes, kind)


def get_default_feature_kind(settings: Settings, sources: Sequence[str]) -> str:
    """Return "colour" if `sources` has example boxes, as context would overfit to each box's errors; else "context"."""
    return "colour" if BOX_SOURCE in sources and not settings.outside else "context"


def fit_regression(
    dataset: TrainingDataset, settings: Settings, kind: str, device: torch.device
) -> tuple[LogisticFit, Tensor, Tensor]:
    """Fit features of `kind`. Also return, per source, the count of samples that agree with the fit, and the total."""
    rng, class_count = np.random.default_rng(settings.seed), len(settings.classes)
    # Apple's M1 and M2 get long matrix products silently wrong, and the fit is too small to gain from a GPU.
    device = torch.device("cpu") if device.type == "mps" else device
    planes = [*dataset.labels.swapaxes(0, 1), dataset.strokes]
    indices: list[Array] = []
    for name, plane in zip([*dataset.source_names, None], planes, strict=True):
        parts = [plane == class_id for class_id in range(1, class_count + 1)] if name == BOX_SOURCE else [plane > 0]
        count = _SAMPLE_COUNT * class_count // len(parts)
        if name is None:
            # Strokes weigh as much as a sixth of all the noisy labels, however few pixels they have.
            count = max(sum(map(len, indices)) // 6, _SAMPLE_COUNT // 2)
        indices.append(np.concatenate([sample_pixel_indices(part, count if part.any() else 0, rng) for part in parts]))
    sampled = np.concatenate([plane.ravel()[sample] for plane, sample in zip(planes, indices, strict=True)])
    labels = torch.from_numpy(sampled).long().to(device) - 1
    source_indices = torch.arange(len(planes)).repeat_interleave(torch.tensor(list(map(len, indices)))).to(device)
    features = _gather_features(dataset, np.concatenate(indices), kind, device)

    allowed_flips = None
    if settings.outside is not None and dataset.source_names == (BOX_SOURCE,):
        # A pixel of an enclosed class is never labelled as the outside class.
        outside = settings.get_class_id(settings.outside) - 1
        allowed_flips = torch.ones(class_count, class_count)
        allowed_flips[:, outside] = torch.eye(class_count)[outside]
    fit = settings.algorithm.function(
        features,
        labels,
        class_count,
        robust=settings.algorithm.noise_kind is not None and bool(dataset.source_names),
        box_mode=None if BOX_SOURCE not in dataset.source_names else "enclosing" if settings.outside else "examples",
        source_indices=source_indices,
        trusted_mask=source_indices == len(dataset.source_names),
        allowed_flips=allowed_flips,
    )
    source_masks = source_indices == torch.arange(len(dataset.source_names), device=device)[:, None]
    return fit, (source_masks & (fit.compute_logits(features).argmax(1) == labels)).sum(1), source_masks.sum(1)
