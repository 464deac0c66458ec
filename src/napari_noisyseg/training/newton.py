"""The solver for logistic regression. The problems are small, so Newton's method is fastest."""

import torch
from torch import Tensor
from torch.nn import functional as F

_RIDGE = 2e-3
_LASSO = 6e-3


class NewtonSolver:
    """Weighted softmax regression on soft targets. `sparse` adds a group lasso, as a reweighted ridge."""

    def __init__(self, features: Tensor, class_count: int, *, sparse: bool) -> None:
        self._mean, self._std = features.mean(0), features.std(0).clamp_min(1e-3)
        self._inputs = F.pad((features - self._mean) / self._std, (0, 1), value=1)
        self._weights = features.new_zeros(class_count, self._inputs.shape[1])
        self._sparse = sparse

    def compute_logits(self) -> Tensor:
        """Return the (sample, class) logits of the training features."""
        return self._inputs @ self._weights.T

    def _compute_loss(self, targets: Tensor, penalty: Tensor) -> Tensor:
        log_likelihood = (targets * self.compute_logits().log_softmax(1)).sum() / targets.sum()
        return (penalty * self._weights**2).sum() / 2 - log_likelihood

    def fit_weights(self, targets: Tensor, step_count: int) -> None:
        """Take `step_count` steps, tripled if sparse. Each row of (sample, class) `targets` sums to its weight."""
        inputs, (class_count, width) = self._inputs, self._weights.shape
        mass = targets.sum(1, keepdim=True) / targets.sum()
        for _ in range(step_count * (3 if self._sparse else 1)):
            penalty = torch.full_like(self._weights[0], _RIDGE)
            if self._sparse and self._weights.any():
                penalty = penalty / 4 + _LASSO / (self._weights.norm(dim=0) + 1e-5)
            penalty[-1] = 1e-6
            probabilities = self.compute_logits().softmax(1)
            gradient = (probabilities * mass - targets / targets.sum()).T @ inputs + penalty * self._weights
            weighted_inputs = (probabilities[:, :, None] * inputs[:, None]).flatten(1)
            blocks = ((weighted_inputs * mass).T @ inputs).view(class_count, width, width)
            hessian = torch.block_diag(*blocks) - (weighted_inputs * mass).T @ weighted_inputs
            hessian += penalty.repeat(class_count).diag()
            # MPS has no float64, and the system is tiny.
            step = torch.linalg.solve(hessian.cpu().double(), gradient.flatten().cpu().double())
            initial_loss, initial_weights = self._compute_loss(targets, penalty), self._weights
            for step_size in (1, 0.3, 0.1, 0.01, 0):
                self._weights = initial_weights - step_size * step.float().view_as(gradient).to(gradient.device)
                if self._compute_loss(targets, penalty) <= initial_loss:
                    break

    def get_coefficients(self) -> tuple[Tensor, Tensor]:
        """Return the (class, feature) weights and the (class,) bias for unstandardised features."""
        weight = self._weights[:, :-1]
        if self._sparse:
            weight = weight * (weight.norm(dim=0) > 0.02)
        weight = weight / self._std
        return weight, self._weights[:, -1] - weight @ self._mean
