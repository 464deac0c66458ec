"""Standardisation and augmentation of network inputs."""

import torch
from torch import Tensor
from torch.nn import functional as F

INPUT_GAIN, INPUT_CENTRE = 4.0, 0.6


def compute_channel_gains(white_point: Tensor, channel_count: int) -> Tensor:
    """Return (..., `channel_count`) gains. Only the three colour channels depend on the (..., 3) `white_point`."""
    return INPUT_GAIN / F.pad(white_point, (0, channel_count - 3), value=255)


def standardise_pixels(pixels: Tensor, white_point: Tensor) -> Tensor:
    """Convert (batch, height, width, channel) uint8 `pixels` to channels-first floats relative to `white_point`."""
    gains = compute_channel_gains(white_point, pixels.shape[-1])
    return pixels.permute(0, 3, 1, 2) * gains[..., None, None] - INPUT_GAIN * INPUT_CENTRE


def to_transmittance(image: Tensor) -> Tensor:
    """Convert a standardised `image` to the fraction of light transmitted."""
    return image / INPUT_GAIN + INPUT_CENTRE


def augment_staining(image: Tensor, rng: torch.Generator) -> Tensor:
    """Return a standardised `image` with its dye density and white point perturbed by `rng`."""
    noise = torch.randn(len(image), 5, 1, 1, generator=rng).to(image.device)
    transmittance = to_transmittance(image[:, :3]).contiguous().clamp_min(1e-3)
    transmittance.log_().mul_((0.1 * noise[:, :1]).exp()).exp_()
    augmented = (transmittance * (1 + 0.025 * noise[:, 1:2] + 0.008 * noise[:, 2:]) - INPUT_CENTRE) * INPUT_GAIN
    return torch.cat([augmented, image[:, 3:]], 1).contiguous(memory_format=torch.channels_last)
