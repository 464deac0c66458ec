"""The base training objective, and the two without an E-step: the plain U-Net's and NTN's."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from napari_noisyseg.networks.transitions import Transitions, gather_log_likelihood
from napari_noisyseg.settings import Settings
from napari_noisyseg.training.dataset import TrainingDataset
from napari_noisyseg.training.patches import Batch


def compute_vote_fractions(labels: Tensor, class_count: int) -> Tensor:
    """Return each class's fraction of the nonzero (batch, source, height, width) `labels`, along axis 1."""
    counts = torch.zeros(len(labels), class_count + 1, *labels.shape[2:], device=labels.device)
    counts.scatter_add_(1, labels, (labels > 0).float())
    return counts[:, 1:] / (labels > 0).sum(1, keepdim=True).clamp_min(1)


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of `values` where `mask` is true, or 0 if it is empty."""
    return (values * mask).sum() / mask.sum().clamp_min(1)


type TargetCorrection = Callable[[Tensor], Tensor]
"""Changes (batch, class, height, width) targets as the user's boxes and strokes require."""


class ObjectiveConfig(NamedTuple):
    """The arguments of a method's objective factory."""

    settings: Settings
    dataset: TrainingDataset
    noise: Transitions | None
    device: torch.device
    is_anchored: bool
    """Whether batches carry the reference network's prediction."""
    is_warm_start: bool
    """Whether a trained model is being updated."""


class Objective:
    """The plain U-Net's objective: the target is the sources' vote fractions."""

    def __init__(self, noise: Transitions | None = None, *, warmup_fraction: float = 0) -> None:
        """`warmup_fraction` is the fraction of training that is stage 0."""
        self.noise, self._warmup_fraction = noise, warmup_fraction

    def get_stage(self, fraction: float) -> int:
        """Return the stage index once `fraction` of the steps are done."""
        return int(fraction >= self._warmup_fraction)

    def __call__(
        self, batch: Batch, log_clean: Tensor, features: Tensor | None, stage: int, correct: TargetCorrection
    ) -> tuple[Tensor, Tensor]:
        """Return the target for `log_clean`, all 0 where unknown and passed through `correct`, and the noise loss."""
        return correct(compute_vote_fractions(batch.labels, log_clean.shape[1])), log_clean.new_zeros(())


class NtnObjective(Objective):
    """Thesis section 2.3: train as a U-Net, then let weight decay diffuse Q away from the identity."""

    noise: Transitions

    def __init__(self, noise: Transitions, *, warmup_fraction: float, weight_decay: float) -> None:
        super().__init__(noise, warmup_fraction=warmup_fraction)
        self._weight_decay = weight_decay

    def __call__(
        self, batch: Batch, log_clean: Tensor, features: Tensor | None, stage: int, correct: TargetCorrection
    ) -> tuple[Tensor, Tensor]:
        if stage == 0:
            return super().__call__(batch, log_clean, features, stage, correct)
        log_q = self.noise.compute_log_probabilities(self.noise.compute_residual(batch.image[:1], None))
        source_log_likelihood = gather_log_likelihood(log_q.expand(len(log_clean), *log_q.shape[1:]), batch.labels)
        is_labelled = (batch.labels > 0).any(1)
        # Fitting this posterior has the same gradient as equation 2.2.
        posterior = correct(F.softmax(log_clean + source_log_likelihood.sum(1), 1).detach() * is_labelled[:, None])
        noise_loss = -compute_masked_mean((posterior * source_log_likelihood.sum(1)).sum(1), is_labelled)
        return posterior, noise_loss + self._weight_decay * log_q.exp().square().sum()


def create_plain_objective(config: ObjectiveConfig) -> Objective:
    """Return the plain U-Net's objective, which ignores `config`."""
    return Objective()


def create_ntn_objective(config: ObjectiveConfig) -> Objective:
    """Return the NTN objective for `config`, or the plain one if it has no noise model."""
    if config.noise is None:
        return Objective()
    is_thesis, warmup_fraction = config.settings.recipe == "thesis", 0.0
    if not config.is_warm_start:
        config.noise.matrix.data *= 1.5
        warmup_fraction = 0.57 if is_thesis else 0.2
    return NtnObjective(config.noise, warmup_fraction=warmup_fraction, weight_decay=1e-4 if is_thesis else 0.02)
