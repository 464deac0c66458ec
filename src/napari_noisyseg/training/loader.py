"""The part of a training step that does not depend on the weights, prefetched on a second thread."""

from collections.abc import Generator
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from napari_noisyseg.networks.adaptive_unet import AdaptiveUNet, compute_contexts, predict_log_probabilities
from napari_noisyseg.networks.devices import get_memory_format, is_cpu, set_thread_count, use_mixed_precision
from napari_noisyseg.networks.inputs import INPUT_CENTRE, INPUT_GAIN, augment_staining
from napari_noisyseg.networks.reference import load_reference_network
from napari_noisyseg.parallel import map_threaded
from napari_noisyseg.registry import STAINS
from napari_noisyseg.settings import Settings
from napari_noisyseg.simulation.fields import sample_specimen
from napari_noisyseg.training.box_correction import BasePredictor
from napari_noisyseg.training.dataset import BOX_SOURCE, TrainingDataset
from napari_noisyseg.training.objectives import compute_vote_fractions
from napari_noisyseg.training.patches import Batch, PatchSampler
from napari_noisyseg.training.synthetic_fields import SyntheticFields, simulate_slide
from napari_noisyseg.training.target_correction import create_target_correctors

PATCH_SIZE, BATCH_SIZE = 64, 8
_REHEARSAL_COUNT = 2
"""Synthetic patches per batch. Without them, training on healthy tissue causes catastrophic forgetting of fibrosis."""


class StepInputs(NamedTuple):
    batch: Batch
    image: Tensor
    """The network's input: the batch, then any synthetic patches."""
    context: Tensor
    rehearsal_targets: Tensor | None
    """The reference network's probabilities on the synthetic patches."""
    correction_inputs: list[list[Tensor]]
    """The result of each corrector's `prepare_correction`."""


@cache
def _simulate_rehearsal_fields(stain: str) -> SyntheticFields:
    rng = np.random.default_rng(0)
    specimens = [sample_specimen(rng, 72, severity=rng.uniform(0.2, 1), max_supersampling=1) for _ in range(10)]
    slides = [simulate_slide(rng, [specimen], STAINS[stain].colour_sampler) for specimen in 4 * specimens]
    return SyntheticFields.concatenate_fields(slides)


class TrainingLoader:
    def __init__(
        self, network: nn.Module, dataset: TrainingDataset, settings: Settings, device: torch.device, *, anchored: bool
    ) -> None:
        self._rng, self._generator = np.random.default_rng(settings.seed), torch.Generator().manual_seed(settings.seed)
        self.contexts = compute_contexts(network, dataset.profiles)
        self._device, self._reference = device, None
        # An adaptive network needs no stain augmentation.
        is_adaptive = settings.starts_from_reference
        self._augments_staining = settings.is_trichrome and settings.recipe == "default" and not is_adaptive
        if anchored:
            assert settings.stain is not None and isinstance(network, AdaptiveUNet)
            self._reference = load_reference_network(settings.stain).requires_grad_(False)
            self._reference.to(device, memory_format=get_memory_format(device))  # type: ignore[call-overload]
            self._synthetic_fields = _simulate_rehearsal_fields(settings.stain)
            profiles = self._synthetic_fields.get_profile_tensors(np.arange(len(self._synthetic_fields.pixels)))
            with torch.no_grad():
                synthetic = self._reference.encode_context(*(tensor.to(device) for tensor in profiles))
            self._all_contexts = torch.cat([self._reference.encode_profiles(dataset.profiles), synthetic])
        base_predictor = self._create_base_predictor(dataset, settings)
        self.correctors, dataset = create_target_correctors(
            dataset, settings, base_predictor, self._rng, device, anchored=anchored
        )
        self.patch_sampler = PatchSampler(dataset, self._rng, device)

    def _create_base_predictor(self, dataset: TrainingDataset, settings: Settings) -> BasePredictor | None:
        """Return the predictor that ignores boxes: the reference network, or else the other sources' votes."""
        other_sources = [index for index, name in enumerate(dataset.source_names) if name != BOX_SOURCE]
        if self._reference is not None:
            return lambda image, labels, slide_indices: self._predict_reference(image, slide_indices).exp()
        if other_sources:
            return lambda image, labels, _: compute_vote_fractions(labels[:, other_sources], len(settings.classes))
        return None

    def _predict_reference(self, image: Tensor, slide_indices: Tensor) -> Tensor:
        assert self._reference is not None
        with use_mixed_precision(self._device):
            return predict_log_probabilities(self._reference, image[:, :3], self._all_contexts[slide_indices])[0]

    def iter_steps(self, step_count: int) -> Generator[StepInputs, None, None]:
        """Yield the inputs of `step_count` training steps."""
        if is_cpu(self._device):
            # One thread, so that the batches are drawn in the same order every time.
            return map_threaded(self._load_step, range(step_count), thread_count=1)
        # A GPU runs asynchronously already, and must be called from one thread at a time.
        return (self._load_step(step) for step in range(step_count))

    @torch.no_grad()
    def _load_step(self, step: int) -> StepInputs:
        set_thread_count(1)
        batch, rehearsal_targets = self.patch_sampler.sample_batch(BATCH_SIZE, PATCH_SIZE), None
        image, context = batch.image, self.contexts[batch.slide_indices]
        if self._augments_staining:
            image = augment_staining(image, self._generator)
        if self._reference is not None:
            field_indices = self._rng.integers(len(self._synthetic_fields.pixels), size=_REHEARSAL_COUNT)
            synthetic = self._synthetic_fields.sample_patches(field_indices, PATCH_SIZE, self._rng)[0].to(self._device)
            synthetic = F.pad(synthetic, (0, 0, 0, 0, 0, image.shape[1] - 3), value=-INPUT_GAIN * INPUT_CENTRE)
            image = torch.cat([image, synthetic])
            synthetic_indices = torch.from_numpy(field_indices + len(self.contexts)).to(self._device)
            context = torch.cat([context, self._all_contexts[synthetic_indices]])
            reference = self._predict_reference(image, torch.cat([batch.slide_indices, synthetic_indices]))
            batch = batch._replace(reference_log_probabilities=reference[:BATCH_SIZE])
            rehearsal_targets = reference[BATCH_SIZE:].exp()
        image = image.contiguous(memory_format=get_memory_format(self._device))
        correction_inputs = [corrector.prepare_correction(batch) for corrector in self.correctors]
        return StepInputs(batch, image, context, rehearsal_targets, correction_inputs)
