"""ANTN's E-step and M-step: the default recipe's and the thesis's.

Unconstrained per-pixel transitions can explain any label, so the thesis's likelihood does not identify the clean
network. The default shrinks them toward one matrix per source, and adds a prior independent of the sources: an anchor.
"""

from typing import Protocol

import torch
from torch import Tensor, nn

from napari_noisyseg.networks.transitions import Transitions
from napari_noisyseg.training.dataset import BOX_SOURCE
from napari_noisyseg.training.objectives import (
    Objective,
    ObjectiveConfig,
    TargetCorrection,
    compute_masked_mean,
    compute_vote_fractions,
)
from napari_noisyseg.training.patches import Batch


class Anchor(Protocol):
    shrinkage: float
    """The weight of the penalty on per-pixel transitions. A weaker anchor needs a larger one."""

    def compute_log_prior(self, batch: Batch, log_clean: Tensor, is_warmup: bool) -> Tensor:
        """Return (batch, class, height, width) prior logits for `batch`, given the network's output `log_clean`."""

    def update_statistics(self, batch: Batch, posterior: Tensor) -> None:
        """Update running statistics from the (batch, class, height, width) `posterior` of `batch`."""


class ReferenceAnchor:
    """The stain's reference network, frozen. Its confidence is capped, so that the sources still count."""

    shrinkage = 0.02

    def compute_log_prior(self, batch: Batch, log_clean: Tensor, is_warmup: bool) -> Tensor:
        assert batch.reference_log_probabilities is not None
        prior = (batch.reference_log_probabilities * 1.3).softmax(1).add_(0.005).log_()
        # Only boxes and strokes can label an added class.
        return nn.functional.pad(prior, (0, 0, 0, 0, 0, log_clean.shape[1] - 3), value=-8)

    def update_statistics(self, batch: Batch, posterior: Tensor) -> None:
        """Do nothing: the reference is frozen."""


class ColourAnchor:
    """A Gaussian over each class's colour, refitted from the running posterior."""

    shrinkage = 0.3

    def __init__(self, class_count: int, dense_sources: list[int], device: torch.device) -> None:
        """`dense_sources` are the indices of the sources that label individual pixels, which boxes do not."""
        self._dense_sources = dense_sources
        self._moments = torch.zeros(class_count, 4, 4, device=device)

    def compute_log_prior(self, batch: Batch, log_clean: Tensor, is_warmup: bool) -> Tensor:
        if is_warmup:
            vote_fractions = compute_vote_fractions(batch.labels, log_clean.shape[1])
            return vote_fractions.add(0.01).log() * 4
        mass = self._moments[:, 3, 3]
        moments = self._moments / mass.clamp_min(1e-6)[:, None, None]
        mean = moments[:, :3, 3]
        covariance = moments[:, :3, :3] - mean[:, :, None] * mean[:, None] + 0.01 * torch.eye(3, device=mass.device)
        # MPS lacks these two, and the matrices are tiny.
        whitening = torch.linalg.cholesky(covariance.cpu()).inverse().to(mass.device)
        colours = batch.image[:, :3].transpose(0, 1).flatten(1)
        distance = (whitening @ colours - whitening @ mean[..., None]).square_().sum(1)
        likelihood: Tensor = whitening.diagonal(dim1=1, dim2=2).log().sum(1, keepdim=True) - distance / 2
        likelihood = likelihood.masked_fill((mass < 1)[:, None], -1e4).log_softmax(0).clamp_min(-10)
        likelihood = likelihood.view(-1, *batch.usable_mask.shape).transpose(0, 1)
        # Only classes that a source votes for are allowed. Otherwise a rare class's Gaussian widens to cover the
        # mixed colours at edges, and yields false positives there.
        vote_prior = compute_vote_fractions(batch.labels[:, self._dense_sources], len(mass)).sign()
        vote_prior = (vote_prior - vote_prior.amax(1, keepdim=True)) * 12
        return log_clean.clamp_min(-5) + likelihood + vote_prior

    def update_statistics(self, batch: Batch, posterior: Tensor) -> None:
        colours = nn.functional.pad(batch.image[:, :3, ::2, ::2].transpose(0, 1).flatten(1), (0, 0, 0, 1), value=1)
        weights = posterior[..., ::2, ::2].transpose(0, 1).flatten(1)
        self._moments.mul_(0.97).add_((weights[:, None] * colours) @ colours.T)


class AntnObjective(Objective):
    noise: Transitions

    def __init__(self, noise: Transitions, anchor: Anchor, source_weights: Tensor, *, warmup_fraction: float) -> None:
        """`source_weights` is (source,). It discounts sources whose errors are correlated."""
        super().__init__(noise, warmup_fraction=warmup_fraction)
        self._anchor, self._source_weights = anchor, source_weights[:, None, None, None]

    def __call__(
        self, batch: Batch, log_clean: Tensor, features: Tensor | None, stage: int, correct: TargetCorrection
    ) -> tuple[Tensor, Tensor]:
        log_observed, residual_penalty = self.noise.compute_log_likelihood(batch.image, features, batch.labels)
        is_labelled = (batch.labels > 0).any(1)
        with torch.no_grad():
            is_warmup = stage == 0
            prior = self._anchor.compute_log_prior(batch, log_clean, is_warmup)
            # Until the transitions have converged they would only repeat the sources' biases.
            log_likelihood = 0 if is_warmup else (log_observed * self._source_weights).sum(1)
            has_target = is_labelled if batch.reference_log_probabilities is None else batch.usable_mask
            target = correct((prior + log_likelihood).softmax(1) * has_target[:, None])  # equation 2.11
            # The transitions are fitted after the correction, so the user's annotations determine each source's errors.
            posterior = target / target.sum(1, keepdim=True).clamp_min(1)
            self._anchor.update_statistics(batch, posterior)
        noise_loss = -compute_masked_mean((posterior * log_observed.mean(1)).sum(1), is_labelled)
        return target, noise_loss + self._anchor.shrinkage * residual_penalty


class ThesisAntnObjective(Objective):
    """Section 3.2's schedule: the clean network alone, the transitions alone, then both alternately."""

    noise: Transitions

    def get_stage(self, fraction: float) -> int:
        epoch = 500 * fraction
        return 0 if epoch < 100 else 2 if epoch >= 300 and epoch // 10 % 2 == 0 else 1

    def __call__(
        self, batch: Batch, log_clean: Tensor, features: Tensor | None, stage: int, correct: TargetCorrection
    ) -> tuple[Tensor, Tensor]:
        if stage == 0:
            return super().__call__(batch, log_clean, features, stage, correct)
        is_clean_stage = stage == 2
        with torch.set_grad_enabled(not is_clean_stage):
            log_observed, _ = self.noise.compute_log_likelihood(batch.image, None, batch.labels)
        if is_clean_stage:  # equations 2.11 and 2.13
            posterior = (log_clean.detach() + log_observed.sum(1)).softmax(1)
            return correct(posterior * (batch.labels > 0).any(1, keepdim=True)), log_clean.new_zeros(())
        posteriors = (log_clean[:, None] + log_observed).detach().softmax(2)  # equations 2.10 and 2.12
        return log_clean.new_zeros(0), -compute_masked_mean((posteriors * log_observed).sum(2), batch.labels > 0)


def create_antn_objective(config: ObjectiveConfig) -> Objective:
    """Return the ANTN objective for `config`, or the plain one if it has no noise model."""
    noise, sources, built_in_count = config.noise, config.dataset.source_names, config.dataset.built_in_source_count
    if noise is None:
        return Objective()
    if config.settings.recipe == "thesis":
        return ThesisAntnObjective(noise)
    weights = torch.ones(len(sources), device=config.device)
    weights[:built_in_count] /= max(built_in_count, 1)
    if BOX_SOURCE in sources:
        # Boxes count through the dense labels that rLR makes of them, and not a second time here.
        weights[sources.index(BOX_SOURCE)] = 0
        if not config.is_warm_start:
            noise.matrix.data[sources.index(BOX_SOURCE)] *= 0.4
    if config.is_anchored:
        return AntnObjective(noise, ReferenceAnchor(), weights, warmup_fraction=0 if config.is_warm_start else 0.3)
    dense_sources = [index for index, name in enumerate(sources) if name != BOX_SOURCE]
    anchor = ColourAnchor(len(config.settings.classes), dense_sources, config.device)
    return AntnObjective(noise, anchor, weights, warmup_fraction=0.03 if config.is_warm_start else 0.2)
