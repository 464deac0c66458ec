"""The stain network, which classifies a slide's stain from pixel neighbourhoods and estimates its dyes."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from napari_noisyseg.arrays import Array
from napari_noisyseg.registry import STAINS, UNSUPPORTED_STAINS
from napari_noisyseg.seeding import SeededInitialisation
from napari_noisyseg.stains.colour_profile import MIN_MEAN_DENSITY, ColourProfile
from napari_noisyseg.stains.dyes import Dyes, compute_unmixing_axis
from napari_noisyseg.stains.stain_encoders import EMBEDDING_SIZE, NeighbourhoodEncoder, ProfileEncoder

STAIN_WEIGHTS_PATH = Path(__file__).with_name("stain-network.safetensors")
_MIN_COLLAGEN_FRACTION = 0.005
"""Of the tissue. Any less counts as no collagen."""
_GLASS_NOISE_DENSITY = 0.025
"""No lower optical density counts as tissue."""
_MIN_GLASS_CHROMA_SCALE = 0.5
"""With a lower scale, noise makes unevenly lit glass count as coloured."""
_OTSU_RELATIVE_TOLERANCE = 0.3
"""The maximum relative difference between Otsu's thresholds and unmixing's."""


class DyeEstimates(NamedTuple):
    """The dyes of each slide given each stain. Every tensor's first two axes are (slide, stain)."""

    cell_density: Tensor
    collagen_density: Tensor
    min_densities: Tensor
    collagen_threshold: Tensor
    glass_chroma_scale: Tensor
    collagen_fraction: Tensor
    expected_error: Tensor
    """The expected mean error of `collagen_fraction`, which is a fraction of the tissue."""


class StainNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = ProfileEncoder()
        self.kind = nn.Sequential(
            NeighbourhoodEncoder(), nn.Linear(EMBEDDING_SIZE, len(STAINS) + len(UNSUPPORTED_STAINS))
        )
        """Outputs the logits of `STAINS`, then of `UNSUPPORTED_STAINS`."""
        self.dyes = nn.Sequential(nn.Linear(EMBEDDING_SIZE, 96), nn.ReLU(), nn.Linear(96, 12 * len(STAINS)))

    def forward(self, points: Tensor, mean_density: Tensor) -> DyeEstimates:
        embedding, scale = self.encoder(points, mean_density), mean_density[:, None, None]
        outputs = self.dyes(embedding).unflatten(1, (-1, 12))
        cells, collagen, min_densities, *rest = outputs.split([3, 3, 2, 1, 1, 1, 1], -1)
        threshold, chroma, fraction, error = (output[..., 0] for output in rest)
        return DyeEstimates(
            F.normalize(cells + 0.5, dim=-1),
            F.normalize(collagen + 0.5, dim=-1),
            F.softplus(min_densities - 1) * scale + _GLASS_NOISE_DENSITY,
            threshold * scale[..., 0],
            0.25 + 1.5 * chroma.sigmoid(),
            fraction.sigmoid(),
            F.softplus(error - 2) + 0.003,
        )


@dataclass(frozen=True)
class StainPrediction:
    """The stain network's output for one slide."""

    probabilities: dict[str, float]
    """Keyed by a stain's name, or an unsupported stain's title. The other dictionaries are keyed by name."""
    dyes: dict[str, Dyes]
    collagen_fractions: dict[str, float]
    """Of the tissue, given each stain."""
    uncertainties: dict[str, float]
    """The expected error in percentage points of fibrosis, given each stain."""
    is_stained: bool
    """False for bare glass, whose noise is coloured but has a mean density near 0."""

    def compute_posteriors(self) -> dict[str, float]:
        """Return `probabilities` reweighted, since all-collagen fields are rarer in labs than in the simulation."""
        priors, max_fraction = {}, max(self.collagen_fractions.values())
        for name, fraction in self.collagen_fractions.items():
            # A scar in one stain is also unlikely to be a collagen-free section in another.
            scar_fraction = max_fraction if fraction < _MIN_COLLAGEN_FRACTION else fraction
            priors[name] = np.interp(scar_fraction, (0.7, 0.86), (1, STAINS[name].all_collagen_prior))
        weights = {name: float(value * priors.get(name, 1)) for name, value in self.probabilities.items()}
        return {name: value / sum(weights.values()) for name, value in weights.items()}


@cache
def compute_stain_weights_digest() -> str:
    """Return the SHA-256 of the shipped stain network, on which the numbers of most models depend."""
    return hashlib.sha256(STAIN_WEIGHTS_PATH.read_bytes()).hexdigest()


@cache
def load_stain_network() -> StainNetwork:
    """Load the shipped stain network, with gradients disabled."""
    with SeededInitialisation(0):
        network = StainNetwork().requires_grad_(False)
    network.load_state_dict(load_file(STAIN_WEIGHTS_PATH))
    return network


def predict_stain(profile: ColourProfile, neighbourhoods: Array) -> StainPrediction:
    """Run the stain network on a slide's `profile` and its (sample, 5, 3) `neighbourhoods`."""
    network = load_stain_network()
    outputs = network(torch.from_numpy(profile.points)[None], torch.tensor([profile.mean_density]))
    probabilities = network.kind(torch.from_numpy(neighbourhoods)[None])[0].softmax(0)
    estimates = {name: DyeEstimates(*(output[0, index] for output in outputs)) for index, name in enumerate(STAINS)}
    names = [*STAINS, *(stain.title for stain in UNSUPPORTED_STAINS)]
    return StainPrediction(
        dict(zip(names, probabilities.tolist(), strict=True)),
        {name: _to_dyes(estimate, profile.mean_density) for name, estimate in estimates.items()},
        {name: estimate.collagen_fraction.item() for name, estimate in estimates.items()},
        {name: 100 * estimate.expected_error.item() for name, estimate in estimates.items()},
        profile.mean_density > MIN_MEAN_DENSITY,
    )


def select_stain(predictions: Sequence[StainPrediction]) -> str:
    """Return the name of the stain with most votes. Each of `predictions` divides one vote by its posteriors."""
    posteriors = [prediction.compute_posteriors() for prediction in predictions]
    return max(STAINS, key=lambda name: sum(row[name] / (sum(row[key] for key in STAINS) + 1e-3) for row in posteriors))


def _to_dyes(estimates: DyeEstimates, mean_density: float) -> Dyes:
    cells, collagen, min_densities = (tuple(tensor.tolist()) for tensor in estimates[:3])
    threshold, tolerance = estimates.collagen_threshold.item(), _OTSU_RELATIVE_TOLERANCE * mean_density
    return Dyes(
        cells,
        collagen,
        min_densities,
        tuple(compute_unmixing_axis(np.array(cells), np.array(collagen)).tolist()),
        (threshold - tolerance, threshold + tolerance),
        (float(np.exp(-min(min_densities) * (1 + _OTSU_RELATIVE_TOLERANCE))), float(np.exp(-min(min_densities)))),
        threshold,
        max(estimates.glass_chroma_scale.item(), _MIN_GLASS_CHROMA_SCALE),
    )
