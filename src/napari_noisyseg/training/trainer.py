"""The one trainer behind ANTN, NTN and the plain U-Net."""

from contextlib import closing
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from napari_noisyseg.classes import OTHER
from napari_noisyseg.models.model import Model
from napari_noisyseg.networks.adaptive_unet import AdaptiveUNet, predict_log_probabilities
from napari_noisyseg.networks.devices import (
    get_memory_format,
    increase_mmap_threshold,
    set_thread_count,
    use_mixed_precision,
)
from napari_noisyseg.networks.reference import load_reference_network
from napari_noisyseg.networks.transitions import gather_log_likelihood
from napari_noisyseg.parallel import get_core_count
from napari_noisyseg.progress import Job, Progress
from napari_noisyseg.settings import Settings
from napari_noisyseg.training.bias_calibration import calibrate_class_bias
from napari_noisyseg.training.dataset import BOX_SOURCE, TrainingDataset
from napari_noisyseg.training.loader import BATCH_SIZE, PATCH_SIZE, StepInputs, TrainingLoader
from napari_noisyseg.training.objectives import Objective, ObjectiveConfig, compute_masked_mean
from napari_noisyseg.training.optimiser import Adam, compute_one_cycle_factor

_PREVIEW_COUNT = 8
_UPDATE_STEP_COUNT = 100
_REHEARSAL_WEIGHT = 0.25
_FILM_RATE_FACTOR = 0.1
"""The FiLM learning rate relative to the network's. It is low because each FiLM weight affects a whole layer."""


@dataclass(frozen=True)
class _Schedule:
    steps: int
    rate: float
    noise_rate: float = 8e-3
    matrix_rate: float = 6 * noise_rate


def _get_schedule(settings: Settings, *, has_user_labels: bool, warm_start: bool) -> _Schedule:
    """Return the step count and rates. `has_user_labels` raises both, so that labels can override the reference."""
    if settings.recipe == "thesis":
        return _Schedule(_UPDATE_STEP_COUNT if warm_start else settings.algorithm.thesis_step_count, 1e-4, 1e-4, 1e-3)
    if not settings.starts_from_reference:
        return _Schedule(_UPDATE_STEP_COUNT if warm_start else 700, 4e-3)
    if warm_start:
        return _Schedule(_UPDATE_STEP_COUNT, 3e-3)
    return _Schedule(350, 2e-3) if has_user_labels else _Schedule(200, 1e-4)


def train_network(model: Model, dataset: TrainingDataset, device: torch.device, *, warm_start: bool) -> Job[None]:
    """Train `model` in place on `dataset`. `warm_start` continues briefly from its current weights."""
    settings, network = model.card.network_settings, model.network
    assert network is not None
    is_thesis = settings.recipe == "thesis"
    # Label images alone may define the classes differently, which the reference must not override.
    has_only_label_images = not dataset.built_in_source_count and bool(set(dataset.source_names) - {BOX_SOURCE})
    anchored = settings.starts_from_reference and not has_only_label_images
    if settings.starts_from_reference and not warm_start:
        assert settings.stain is not None
        reference = load_reference_network(settings.stain, len(settings.classes), settings.channel_count)
        network.load_state_dict(reference.state_dict())
    if model.noise is not None and not warm_start:
        # No built-in source ever outputs an added class.
        model.noise.matrix.data[: dataset.built_in_source_count, :, OTHER:] = -20
    for module in model.get_modules():
        module.to(device, memory_format=get_memory_format(device))  # type: ignore[call-overload]
    has_user_labels = len(dataset.source_names) > dataset.built_in_source_count or bool(dataset.strokes.any())
    schedule = _get_schedule(settings, has_user_labels=has_user_labels, warm_start=warm_start)
    step_count = settings.steps or schedule.steps
    config = ObjectiveConfig(settings, dataset, model.noise, device, anchored, warm_start)
    objective: Objective = settings.algorithm.function(config)
    yield Progress("Training", 0, step_count)
    set_thread_count(1)
    increase_mmap_threshold()
    loader = TrainingLoader(network, dataset, settings, device, anchored=anchored)
    optimiser = _create_optimiser(model, schedule, frozen_noise=warm_start and anchored)

    def correct_target(step: StepInputs, target: Tensor) -> Tensor:
        for corrector, prepared in zip(loader.correctors, step.correction_inputs, strict=True):
            target = corrector.correct_target(target, prepared)
        return target

    def compute_loss(step: StepInputs, stage: int) -> Tensor:
        with use_mixed_precision(device):
            log_all, features = predict_log_probabilities(network, step.image, step.context)
        log_clean, features = log_all[:BATCH_SIZE], None if features is None else features[:BATCH_SIZE]
        target, loss = objective(step.batch, log_clean, features, stage, partial(correct_target, step))
        if target.numel():
            has_target = step.batch.usable_mask & (target.sum(1) > 0.01)
            loss = loss - compute_masked_mean((target * log_clean).sum(1), has_target)
        if step.rehearsal_targets is not None:
            loss = loss + _REHEARSAL_WEIGHT * F.cross_entropy(log_all[BATCH_SIZE:, :3], step.rehearsal_targets)
        return loss

    with closing(loader.iter_steps(step_count)) as step_inputs:
        for step_number, step in enumerate(step_inputs, 1):
            set_thread_count(get_core_count() if is_thesis else 1)
            fraction = (step_number - 1) / step_count
            loss = compute_loss(step, objective.get_stage(fraction))
            optimiser.update_parameters(
                loss, (1 if fraction < 0.9 else 0.1) if is_thesis else compute_one_cycle_factor(fraction)
            )
            if step_number % 5 == 0 or is_thesis:
                is_preview_step = step_number % (5 * max(step_count // _PREVIEW_COUNT // 5, 1)) == 0
                preview = model.copy_to_cpu() if is_preview_step else None
                yield Progress("Training", step_number, step_count, loss.item(), preview)
    calibrate_class_bias(model, dataset)
    _record_transitions(model, loader)


def _create_optimiser(model: Model, schedule: _Schedule, *, frozen_noise: bool) -> Adam:
    """`frozen_noise` halves the cost of an update's step. Strokes add no information about the sources."""
    assert model.network is not None
    rates = dict.fromkeys(model.network.parameters(), schedule.rate)
    if isinstance(model.network, AdaptiveUNet):
        rates |= dict.fromkeys(model.network.film.parameters(), _FILM_RATE_FACTOR * schedule.rate)
    if model.noise is not None:
        model.noise.requires_grad_(not frozen_noise)
        if not frozen_noise:
            rates |= dict.fromkeys(model.noise.parameters(), schedule.noise_rate)
            rates[model.noise.matrix] = schedule.matrix_rate
    return Adam(rates, rates.values())


@torch.no_grad()
def _record_transitions(model: Model, loader: TrainingLoader) -> None:
    """Record each source's transition matrix, averaged over the pixels of each true class."""
    if model.noise is None or model.network is None:
        return
    sums = []
    for _ in range(4):
        batch = loader.patch_sampler.sample_batch(2 * BATCH_SIZE, PATCH_SIZE)
        contexts = loader.contexts[batch.slide_indices]
        log_clean, features = predict_log_probabilities(model.network, batch.image, contexts)
        log_transitions = model.noise.compute_log_probabilities(model.noise.compute_residual(batch.image, features))
        is_labelled = batch.labels > 0
        weight = (log_clean.exp() + 1e-6)[:, None] * is_labelled.add(1e-6)[:, :, None]
        log_posterior = log_clean + gather_log_likelihood(log_transitions, batch.labels).sum(1)
        clean = log_posterior.max(1, keepdim=True).indices + 1
        matrices = (log_transitions.exp() * weight[:, :, :, None]).sum((0, 4, 5))
        if model.card.settings.is_trichrome:
            # An added class is too rare for its rows to be learned well, so they are counted.
            ids = torch.arange(1, log_clean.shape[1] + 1, device=weight.device)[:, None, None]
            true, observed = log_clean.argmax(1, keepdim=True) + 1 == ids, batch.labels[:, :, None] == ids
            counts = (true[:, None, OTHER:, None] & observed[:, :, None]).sum((0, 4, 5))
            matrices[:, OTHER:] = counts + 1e-6 * F.normalize(matrices[:, OTHER:], p=1, dim=2)
        sums.append((matrices, (clean == batch.labels).sum((0, 2, 3)), is_labelled.sum((0, 2, 3))))
    matrices, agreement_counts, label_counts = (torch.stack(column).sum(0) for column in zip(*sums, strict=True))
    model.record_noise_statistics(F.normalize(matrices, p=1, dim=2), agreement_counts, label_counts)
