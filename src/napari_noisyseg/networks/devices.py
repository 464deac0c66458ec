"""Selection of the device, the precision and the thread count."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from threading import Lock

import numpy as np
import torch

from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.networks.onednn import supports_bfloat16
from napari_noisyseg.networks.unet import SmallUNet
from napari_noisyseg.parallel import get_core_count
from napari_noisyseg.seeding import SeededInitialisation

_MAX_SELF_TEST_ERROR = 0.05
"""Relative RMS error: well above the rounding of a GPU's reduced precision, and well below that of a wrong result."""
_thread_count_lock = Lock()


def choose_device(name: str = "auto") -> torch.device:
    """Return the device `name`. "auto" selects the first of CUDA, MPS and the CPU that passes `diagnose_gpu`."""
    gpus = [gpu for gpu, backend in (("cuda", torch.cuda), ("mps", torch.backends.mps)) if backend.is_available()]
    if name == "auto":
        name = next((gpu for gpu in gpus if diagnose_gpu(gpu) is None), "cpu")
    elif name not in (*gpus, "cpu"):
        raise NoisysegError(f"device={name!r}, but PyTorch finds no such device on this computer. Use 'auto' or 'cpu'.")
    return torch.device(name)


@cache
def diagnose_gpu(device_type: str) -> str | None:
    """Log and return a message if a small network's output or gradients on `device_type` differ from the CPU's."""
    try:
        pairs = zip(_compute_self_test_outputs("cpu"), _compute_self_test_outputs(device_type), strict=True)
        errors = torch.stack([(actual - expected).norm() / expected.norm() for expected, actual in pairs])
        if errors.square().mean().sqrt() <= _MAX_SELF_TEST_ERROR:
            return None
        cause = "its results differ from the CPU's"
    except (RuntimeError, AssertionError) as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
    message = f"The {device_type} GPU failed a self-test ({cause}), so the CPU is used instead."
    logging.getLogger(__name__).warning(message)
    return message


@torch.inference_mode(False)
@torch.enable_grad()
def _compute_self_test_outputs(device: str) -> list[torch.Tensor]:
    with SeededInitialisation(0):
        network = SmallUNet(3).to(device)
    image = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0)).to(device)
    output = network(image)
    gradients = torch.autograd.grad(output.square().mean(), list(network.parameters()))
    return [tensor.detach().cpu() for tensor in (output, *gradients)]


def get_memory_format(device: torch.device) -> torch.memory_format:
    """Return the fastest layout on `device`: channels last, except on MPS, where it trains about 30 times slower."""
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


def is_cpu(device: torch.device) -> bool:
    return device.type == "cpu"


def _has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has bfloat16 in hardware. Emulation is slower than float32."""
    if device.type == "cpu":
        return supports_bfloat16()
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def get_prediction_dtype(device: torch.device) -> torch.dtype:
    """Return the inference dtype on `device`. On a GPU, float16 is as fast as bfloat16 and 8 times as precise."""
    if not _has_bfloat16(device):
        return torch.float32
    return torch.bfloat16 if is_cpu(device) else torch.float16


def use_mixed_precision(device: torch.device) -> torch.autocast:
    """Return a context manager that autocasts to bfloat16 if `device` has it in hardware."""
    # No weight is used twice in a step, so there is nothing to cache.
    return torch.autocast(device.type, torch.bfloat16, enabled=_has_bfloat16(device), cache_enabled=False)


def increase_mmap_threshold() -> None:
    """Free a 31 MiB block, which raises glibc's dynamic mmap threshold so that smaller blocks are reused.

    Otherwise every tensor's memory is unmapped and page-faulted in again, which takes a third of the time.
    """
    np.empty(31 << 20, np.uint8)


def set_thread_count(max_count: int) -> None:
    """Limit torch to `max_count` intra-op threads, in the calling thread only.

    Those threads synchronise after every operation, so on a loaded computer two are tens of times slower than one.
    Small networks therefore use one, and are parallelised over tiles instead.
    """
    if torch.get_num_threads() != min(max_count, get_core_count()):
        _set_local_thread_count(min(max_count, get_core_count()))


def _set_local_thread_count(count: int) -> None:
    """Call `torch.set_num_threads`, then restore from another thread the default that it also sets for new threads."""
    with _thread_count_lock, ThreadPoolExecutor(1) as executor:
        default_count = executor.submit(torch.get_num_threads).result()
        torch.set_num_threads(count)
        executor.submit(torch.set_num_threads, default_count).result()


@contextmanager
def restore_thread_count() -> Iterator[None]:
    """Restore the calling thread's torch thread count on exit, so that API calls do not affect a script's own code."""
    original_count = torch.get_num_threads()
    try:
        yield
    finally:
        if torch.get_num_threads() != original_count:
            _set_local_thread_count(original_count)
