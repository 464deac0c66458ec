"""Logistic regression for any number of classes: plain or robust (Gao et al. 2012), dense or sparse."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from napari_noisyseg.training.newton import NewtonSolver


@dataclass(frozen=True)
class LogisticFit:
    weight: Tensor
    """(class, feature)."""
    bias: Tensor
    flip_probabilities: Tensor
    """(source, true class, observed class): γ. The identity where the fit is not robust."""

    def compute_logits(self, features: Tensor) -> Tensor:
        """Return (sample, class) logits for (sample, feature) `features`."""
        return features @ self.weight.T + self.bias


def fit_logistic(
    features: Tensor,
    labels: Tensor,
    class_count: int,
    *,
    robust: bool,
    sparse: bool = False,
    box_mode: Literal["examples", "enclosing"] | None = None,
    source_indices: Tensor | None = None,
    trusted_mask: Tensor | None = None,
    allowed_flips: Tensor | None = None,
) -> LogisticFit:
    """Fit (sample, feature) `features` to (sample,) `labels`, which are class indices from 0.

    Args:
        robust: Maximise equation 5 by EM. The true label is latent, and γ is re-estimated as in equation 8.
        box_mode: Set if the labels are boxes. Their errors concentrate at edges, which plain EM would shift.
        source_indices: (sample,): the γ that applies to each sample.
        trusted_mask: (sample,): True where a label is never flipped.
        allowed_flips: (true class, observed class): 1 where a flip is possible, else 0.
    """
    source_indices = torch.zeros_like(labels) if source_indices is None else source_indices
    is_noisy = torch.ones_like(labels, dtype=torch.bool) if trusted_mask is None else ~trusted_mask
    solver, observed = NewtonSolver(features, class_count, sparse=sparse), F.one_hot(labels, class_count).float()
    identity = torch.eye(class_count, device=features.device)
    flips = identity.repeat(int(source_indices.max()) + 1, 1, 1)
    solver.fit_weights(observed, 5)
    if not robust:
        return LogisticFit(*solver.get_coefficients(), flips)
    if box_mode == "examples":
        for _ in range(3):
            is_confident = _select_confident(solver.compute_logits(), labels, is_noisy)
            solver.fit_weights(observed * (is_confident | ~is_noisy)[:, None], 2)
    allowed = torch.ones_like(identity) if allowed_flips is None else allowed_flips.to(features.device).clamp_min(1e-6)
    flips = F.normalize((flips + 0.3) * allowed, p=1, dim=2)
    sharpness, iteration_count = {"examples": (5, 4), "enclosing": (2, 6), None: (1, 20)}[box_mode]
    for _ in range(iteration_count):
        logits = sharpness * solver.compute_logits() + flips[source_indices, :, labels].log()
        posterior = logits.softmax(1) * is_noisy[:, None]
        cells = F.one_hot(source_indices * class_count + labels, len(flips) * class_count).float()
        counts = (cells.T @ posterior).view_as(flips).transpose(1, 2)
        flips = F.normalize((counts + 1) * allowed, p=1, dim=2)
        if box_mode == "examples":
            # Balance the classes: a class's boxed area does not indicate its prevalence.
            posterior *= is_noisy.sum() / class_count / posterior.sum(0).clamp_min(len(labels) / 100)
        solver.fit_weights(posterior + observed * ~is_noisy[:, None], 1)
    return LogisticFit(*solver.get_coefficients(), flips)


fit_sparse_logistic = partial(fit_logistic, sparse=True)


def _select_confident(logits: Tensor, labels: Tensor, candidates: Tensor) -> Tensor:
    """Return a mask of the most probable 20% of each class's `candidates`. Even a box on thin strands has that much."""
    log_probability = logits.log_softmax(1).gather(1, labels[:, None])[:, 0]
    selected = torch.zeros_like(labels, dtype=torch.bool)
    for label in labels[candidates].unique():
        class_mask = candidates & (labels == label)
        # torch ranks in float64, which MPS lacks.
        selected |= class_mask & (log_probability >= log_probability[class_mask].cpu().quantile(0.8))
    return selected
