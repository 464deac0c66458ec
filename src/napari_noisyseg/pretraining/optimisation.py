"""The training loop of every shipped network."""

from collections.abc import Callable, Iterator
from statistics import fmean

import torch
from torch import Tensor, nn

from napari_noisyseg.networks.devices import increase_mmap_threshold, set_thread_count

_REPORT_COUNT = 20


def fit_network(
    network: nn.Module, compute_loss: Callable[[], Tensor], step_count: int, rate: float
) -> Iterator[float]:
    """Minimise `compute_loss` for `step_count` steps, whose peak learning rate is `rate`.

    Yields the mean loss of each twentieth of the steps.
    """
    set_thread_count(1)
    increase_mmap_threshold()
    optimiser, losses = torch.optim.Adam(network.parameters(), rate, fused=True), []
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, step_count, pct_start=0.1, cycle_momentum=False)
    for _ in range(step_count):
        optimiser.zero_grad()
        (loss := compute_loss()).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimiser.step()
        schedule.step()
        losses.append(loss.item())
        if len(losses) >= step_count / _REPORT_COUNT:
            yield fmean(losses)
            losses.clear()
