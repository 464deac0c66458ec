"""Per-pixel features for logistic regression and for stroke correction."""

import torch
from torch import Tensor
from torch.nn import functional as F

from napari_noisyseg.networks.inputs import to_transmittance

CONTEXT_MARGIN = 16


def blur_fine(planes: Tensor) -> Tensor:
    """Return (batch, plane, height, width) `planes` filtered with a 3×3 binomial kernel."""
    padded = F.pad(planes, (1, 1, 1, 1), mode="replicate")
    rows = (padded[..., :-2, :] + padded[..., 2:, :]).add_(padded[..., 1:-1, :], alpha=2)
    return (rows[..., :-2] + rows[..., 2:]).add_(rows[..., 1:-1], alpha=2).div_(16)


def blur_coarse(planes: Tensor) -> Tensor:
    """Return (batch, plane, height, width) `planes` pooled 4×4, blurred twice and upsampled bilinearly."""
    # torch's pooling and interpolation are not vectorised, so they run along the width only, on a quarter of the rows.
    rows = F.avg_pool2d(planes.unflatten(2, (-1, 4)).sum(3), (1, 4), divisor_override=16)
    rows = F.interpolate(blur_fine(blur_fine(rows)), scale_factor=(1, 4), mode="bilinear")
    rows = F.pad(rows, (0, 0, 1, 1), mode="replicate")[..., None, :]
    lerp_weights = (torch.arange(4, device=planes.device)[:, None] + 0.5) / 4
    return torch.lerp(rows[:, :, :-1], rows[:, :, 1:], lerp_weights).flatten(2, 3)[:, :, 2:-2]


def compute_multiscale_planes(planes: Tensor) -> Tensor:
    """Return `planes`, their fine blur and their coarse blur, concatenated along axis 1."""
    return torch.cat([planes, blur_fine(planes), blur_coarse(planes)], 1)


def compute_feature_planes(image: Tensor, kind: str = "context") -> Tensor:
    """Return standardised `image` as transmittance planes. If `kind` is "context", the colours are at three scales."""
    transmittance = to_transmittance(image.contiguous())
    if kind != "context":
        return transmittance
    return torch.cat([compute_multiscale_planes(transmittance[:, :3]), transmittance[:, 3:]], 1)


def expand_features(planes: Tensor, kind: str) -> Tensor:
    """Return the features of `kind` along axis 1, from the `planes` of `compute_feature_planes` along axis 1."""
    colour_count = 9 if kind == "context" else 3
    parts = [planes[:, :colour_count]]
    if kind == "hsv":
        red, green, blue = parts[0].unbind(1)
        value, minimum = parts[0].amax(1), parts[0].amin(1)
        hue = torch.atan2(3**0.5 * (green - blue), 2 * red - green - blue)
        # Hue is an angle, and wraps around at the red of muscle.
        parts = [torch.stack([hue.sin(), hue.cos(), (value - minimum) / (value + 1e-3), value], 1)]
    if planes.shape[1] == colour_count:
        return parts[0]
    # Hat functions, because a class such as fat may lie in the middle of a clear-space channel's range.
    hats = [(1 - (planes[:, colour_count:] - centre).abs() * 4).clamp_min(0) for centre in (0.25, 0.5, 0.75, 1)]
    # The clear-space channels are coarser than a pixel, so they are masked out on adjacent tissue.
    clear_weight = ((planes[:, 1:2] - 0.6) * 4).clamp(0, 1)
    return torch.cat([*parts, *(hat * clear_weight for hat in hats)], 1)
