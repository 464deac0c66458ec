"""Small networks that embed a slide as a vector, from its colour profile or from pixel neighbourhoods."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from napari_noisyseg.arrays import Array, Rgb
from napari_noisyseg.stains.colour_profile import MIN_MEAN_DENSITY, compute_network_densities, compute_tissue_weights

EMBEDDING_SIZE = 64
_BIN_COUNT = 24
_MIN_BIN_FRACTION = 0.002
"""Rarer colours, such as dust, have almost no effect."""
_OPPONENT_MATRIX = torch.tensor([[0.33, 0.33, 0.33], [1, -1, 0], [0.6, 0.6, -1.2]]).T
"""Brightness, then two hue differences, which are small but the most informative."""
_ANGLES = np.arange(8) * np.pi / 4
_OFFSETS = (
    np.multiply.outer((3, 9), [np.cos(_ANGLES), np.sin(_ANGLES)]).round().astype(int).swapaxes(0, 1).reshape(2, 16)
)
"""(2, 16): the row and column offsets of a pixel's eight near neighbours, then of its eight far ones."""
_R2_INCREMENTS = np.array([[0.7548777], [0.5698403]])
"""The R2 low-discrepancy sequence: any prefix of their multiples covers the unit square evenly."""


class ProfileEncoder(nn.Module):
    """A histogram with learned bins. Each outputs its fraction of the tissue and its mean colour."""

    opponent: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.bins = nn.Sequential(nn.Linear(12, 48), nn.ReLU(), nn.Linear(48, _BIN_COUNT), nn.Sigmoid())
        self.summary = nn.Sequential(
            nn.Linear(7 * _BIN_COUNT + 7, 128), nn.ReLU(), nn.Linear(128, EMBEDDING_SIZE), nn.Tanh()
        )
        self.register_buffer("opponent", _OPPONENT_MATRIX.clone(), persistent=False)

    def forward(self, points: Tensor, mean_density: Tensor) -> Tensor:
        """Map (slide, point, 4) `ColourProfile.points` and (slide,) `mean_density` to (slide, EMBEDDING_SIZE)."""
        colours, weights = points[..., :3] @ self.opponent, points[..., 3:]
        hues = colours / (points[..., :3].abs().mean(-1, keepdim=True) + 0.15)
        features = torch.cat([colours, hues], -1)
        mean = (features * weights).sum(1, keepdim=True)
        mass = self.bins(torch.cat([features, 3 * (features - mean)], -1)) * weights
        fractions = mass.sum(1)[..., None] + _MIN_BIN_FRACTION
        centres = mass.transpose(1, 2) @ (features - mean) / fractions
        parts = [centres.flatten(1), fractions.log().flatten(1) / 2 + 1, mean[:, 0], mean_density.log()[:, None] + 0.5]
        return cast(Tensor, self.summary(torch.cat(parts, 1)))


class NeighbourhoodEncoder(nn.Module):
    """Encodes which colours form strands, dots or wide areas. Unlike hue, that is robust to a change of saturation."""

    def __init__(self) -> None:
        super().__init__()
        self.spot = nn.Sequential(nn.Linear(24, 64), nn.ReLU(), nn.Linear(64, 48), nn.ReLU())
        self.summary = nn.Sequential(nn.Linear(48 + 7, 96), nn.ReLU(), nn.Linear(96, EMBEDDING_SIZE), nn.ReLU())

    def forward(self, neighbourhoods: Tensor) -> Tensor:
        """Map (slide, sample, 5, 3) transmittances to (slide, EMBEDDING_SIZE)."""
        densities = (1.04 / (neighbourhoods + 0.04)).log() @ _OPPONENT_MATRIX
        mean_density = densities[:, :, 0, :1].mean(1).clamp_min(MIN_MEAN_DENSITY)
        colours = densities / mean_density[:, None, None]
        centres = colours[:, :, 0]
        features = torch.cat([centres, centres / (centres[..., :1].abs() + 0.15)], -1)
        mean, neighbours = features.mean(1, keepdim=True), (colours[:, :, 1:] - centres[:, :, None]).flatten(2)
        pooled = self.spot(torch.cat([features, 3 * (features - mean), 3 * neighbours], -1)).mean(1)
        parts = [(pooled + 0.02).log() / 2 + 0.5, mean[:, 0], mean_density.log() + 0.5]
        return cast(Tensor, self.summary(torch.cat(parts, 1)))


def sample_neighbourhoods(
    images: Sequence[Rgb], white_point: Array, exclusion_masks: Sequence[Array] = (), sample_count: int = 512
) -> Array:
    """Return (sample_count, 5, 3) transmittances relative to `white_point`, spread evenly over one slide's `images`.

    A sample is a tissue pixel outside `exclusion_masks` (none, or one an image), then the near and the far colours
    along and across the tissue's local orientation.
    """
    sizes = np.array([image.shape[:2] for image in images]).T
    ends = sizes.prod(0).cumsum()
    trials = np.arange(4 * sample_count) + 0.5
    image_indices = np.searchsorted(ends, trials / len(trials) * ends[-1])
    positions = (np.modf(trials * _R2_INCREMENTS)[0] * sizes.take(image_indices, 1)).astype(int)
    colours = _gather_pixels(images, image_indices, *positions).T.astype(np.float32, "C")
    mass = compute_tissue_weights(compute_network_densities(colours, white_point), np.ones(len(trials)))
    if exclusion_masks:
        mass *= 1 + 1e-9 - _gather_pixels(exclusion_masks, image_indices, *positions)
    indices = np.searchsorted(mass.cumsum(), (np.arange(sample_count) + 0.5) / sample_count * mass.sum())
    image_indices, positions = image_indices[indices], positions.take(indices, 1)
    ring_positions = np.minimum(abs(positions[..., None] + _OFFSETS[:, None]), sizes.T[image_indices].T[..., None] - 1)
    centres = _gather_pixels(images, image_indices, *positions).astype(np.float32)[:, None]
    rings = _gather_pixels(images, image_indices, *ring_positions).astype(np.float32)
    differences = np.einsum("srtdc->srd", abs(rings - np.tile(centres, (1, 16, 1))).reshape(sample_count, 2, 2, 4, 3))
    # Each direction has a neighbour on either side, four indices apart in its ring.
    directions = (differences.argmin(2)[..., None] + (0, 2)).reshape(sample_count, 4) % 4
    sides = directions + np.array([0, 0, 8, 8]) + 16 * np.arange(sample_count)[:, None]
    neighbours = (rings.reshape(-1, 3).take(sides, 0) + rings.reshape(-1, 3).take(sides + 4, 0)) / 2
    return np.asarray(np.concatenate([centres, neighbours], 1) / white_point, np.float32)


def _gather_pixels(images: Sequence[Array], image_indices: Array, rows: Array, columns: Array) -> Array:
    """Return `images[image_index][row, column]` for each position. `image_indices` must be sorted."""
    starts = np.searchsorted(image_indices, np.arange(len(images) + 1))
    spans = map(slice, starts, starts[1:])
    return np.concatenate([image[rows[span], columns[span]] for image, span in zip(images, spans, strict=True)])
