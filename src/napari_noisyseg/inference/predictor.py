"""Thread-safe prediction of tiles, in strips that fit in memory."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from napari_noisyseg.arrays import Array, Labels
from napari_noisyseg.errors import is_out_of_memory
from napari_noisyseg.inference.batching import GpuBatcher, call_on_gpu_thread
from napari_noisyseg.inference.frozen import Network, freeze_network
from napari_noisyseg.networks.devices import increase_mmap_threshold, is_cpu, set_thread_count
from napari_noisyseg.networks.logistic import LogisticRegression
from napari_noisyseg.stains.colour_profile import ColourProfile

_MIN_STRIP_HEIGHT = 32
_REGRESSION_STRIP_HEIGHT = 256
"""A regression is memory-bound unless its strip fits the CPU cache."""


class Predictor:
    """Runs `network` on `device`, for a slide with `profile` and `pixel_count` pixels. It is thread-safe."""

    def __init__(self, network: Network, profile: ColourProfile, device: torch.device, pixel_count: int = 0) -> None:
        self._margin, self._device = network.margin, device
        increase_mmap_threshold()
        set_thread_count(1)
        on_cpu, freeze = is_cpu(device), partial(freeze_network, network, profile, device, pixel_count)
        self._frozen = freeze() if on_cpu else call_on_gpu_thread(freeze)
        self._predict_strip = self._predict_on_cpu if on_cpu else GpuBatcher(self._predict_on_gpu)
        # Halved whenever a single strip runs out of memory.
        self._strip_height = _REGRESSION_STRIP_HEIGHT if on_cpu and isinstance(network, LogisticRegression) else 2048

    def __call__(self, pixels: Array) -> Labels:
        """Return class ids of (height, width, channel) uint8 `pixels`, less the margin. Sides are multiples of 8."""
        # One tile per thread is faster than several threads per tile.
        set_thread_count(1)
        margin = self._margin
        labels = np.empty((pixels.shape[0] - 2 * margin, pixels.shape[1] - 2 * margin), np.uint8)
        top = 0
        while top < len(labels):
            strip_height = self._strip_height
            strip = labels[top : top + strip_height]
            try:
                padded = np.require(pixels[top : top + len(strip) + 2 * margin], requirements=["C", "W"])
                predicted = self._predict_strip(padded)
            except RuntimeError as error:
                if not is_out_of_memory(error) or strip_height <= _MIN_STRIP_HEIGHT:
                    raise
                self._strip_height = strip_height // 2
                continue
            row_offset, column_offset = np.subtract(predicted.shape, strip.shape) // 2
            strip[:] = predicted[row_offset : row_offset + len(strip), column_offset : column_offset + labels.shape[1]]
            top += len(strip)
        return labels

    @torch.inference_mode()
    def _predict_on_cpu(self, pixels: Array) -> Labels:
        return np.asarray(self._frozen(torch.from_numpy(pixels)[None])[0])

    @torch.no_grad()
    def _predict_on_gpu(self, strips: Sequence[Array]) -> Labels:
        """Transfer only uint8 data, in both directions."""
        return self._frozen(torch.stack([torch.from_numpy(strip).to(self._device) for strip in strips]))
