"""Adam, and its learning-rate schedule."""

from collections.abc import Iterable
from math import cos, pi

import torch
from torch import Tensor

_BETA1, _BETA2, _EPSILON = 0.9, 0.98, 1e-8


class Adam:
    """Replaces `torch.optim.Adam`, which imports torch's compiler.

    That import adds over 5% to the CPU time of a short run, and crashes a process that has loaded Mesa's LLVM.
    """

    def __init__(self, parameters: Iterable[Tensor], rates: Iterable[float] | None = None) -> None:
        """`rates` has a learning-rate multiplier for each of `parameters`."""
        self._parameters = list(parameters)
        self._rates = list(rates or [1.0] * len(self._parameters))
        self._moments = [(torch.zeros_like(parameter), torch.zeros_like(parameter)) for parameter in self._parameters]
        self._step_counts = [0] * len(self._parameters)

    @torch.no_grad()
    def update_parameters(self, loss: Tensor, rate: float, *, max_gradient_norm: float | None = None) -> None:
        """Take one step on `loss` at `rate`, clipped to `max_gradient_norm`. Unused parameters are unchanged."""
        all_gradients = torch.autograd.grad(loss, self._parameters, allow_unused=True)
        gradients = {index: gradient for index, gradient in enumerate(all_gradients) if gradient is not None}
        if max_gradient_norm is not None:
            norm = torch.stack([gradient.norm() for gradient in gradients.values()]).norm()
            factor = max_gradient_norm / norm.clamp_min(max_gradient_norm)
            gradients = {index: gradient * factor for index, gradient in gradients.items()}
        for index, gradient in gradients.items():
            step = self._step_counts[index] = self._step_counts[index] + 1
            step_size = rate * self._rates[index] * (1 - _BETA2**step) ** 0.5 / (1 - _BETA1**step)
            mean, mean_square = self._moments[index]
            mean.lerp_(gradient, 1 - _BETA1)
            mean_square.lerp_(gradient * gradient, 1 - _BETA2)
            self._parameters[index].addcdiv_(mean, mean_square.sqrt().add_(_EPSILON), value=-step_size)


def compute_one_cycle_factor(fraction: float) -> float:
    """Return the learning-rate factor after `fraction` of training: a linear warm-up over 10%, and cosine decay."""
    return min(0.05 + fraction * 10, 1) * (1 + cos(pi * fraction)) / 2
