"""Training of the stain network's two halves: the dye estimator and the stain classifier."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from napari_noisyseg.arrays import Array
from napari_noisyseg.pretraining.optimisation import fit_network
from napari_noisyseg.registry import STAINS, UNSUPPORTED_STAINS
from napari_noisyseg.stains.classifier import DyeEstimates, StainNetwork
from napari_noisyseg.stains.stain_encoders import sample_neighbourhoods
from napari_noisyseg.training.synthetic_fields import SyntheticFields

_NEIGHBOURHOOD_COUNT = 96


def train_dye_estimator(network: StainNetwork, dataset: Sequence[SyntheticFields], step_count: int) -> Iterator[float]:
    """Train the half of `network` that estimates dyes on a result of `generate_dataset`, as `fit_network` does."""
    rng = np.random.default_rng(0)

    def compute_stain_loss(stain_index: int) -> Tensor:
        fields = dataset[stain_index]
        indices = rng.integers(len(fields.collagen_fraction), size=48)
        estimates = network(*fields.get_profile_tensors(indices)[:2])
        return _compute_dye_loss(DyeEstimates(*(values[:, stain_index] for values in estimates)), fields, indices, rng)

    return fit_network(
        network, lambda: torch.stack([*map(compute_stain_loss, range(len(STAINS)))]).sum(), step_count, 3e-3
    )


def train_stain_classifier(
    network: StainNetwork, dataset: Sequence[SyntheticFields], step_count: int
) -> Iterator[float]:
    """Like `train_dye_estimator`, for the classifier. It sees far duller and more vivid images than the others do."""
    rng, neighbourhoods = np.random.default_rng(0), list(map(_sample_at_two_scales, dataset))
    # H&E is the hardest to tell apart, so it is oversampled, and its logit is offset to match.
    counts = [40] * len(STAINS) + [20 if stain.title == "H&E" else 6 for stain in UNSUPPORTED_STAINS]
    logit_offsets = (torch.tensor(counts) / torch.tensor([40] * len(STAINS) + [6] * len(UNSUPPORTED_STAINS))).log()
    targets = torch.arange(len(dataset)).repeat_interleave(torch.tensor(counts))

    def compute_loss() -> Tensor:
        pairs = zip(neighbourhoods, counts, strict=True)
        batch = np.concatenate([samples[rng.integers(len(samples), size=count)] for samples, count in pairs])
        logits = network.kind(_augment_colours(_resample_neighbourhoods(batch, rng), rng))
        # Label smoothing keeps it from being more confident than a generator can justify.
        return F.cross_entropy(logits + logit_offsets, targets, label_smoothing=0.01)

    return fit_network(network.kind, compute_loss, step_count, 4e-3)


def _sample_at_two_scales(fields: SyntheticFields) -> Array:
    sample = partial(sample_neighbourhoods, sample_count=2 * _NEIGHBOURHOOD_COUNT)
    images = zip((Image.fromarray(pixels[..., :3]) for pixels in fields.pixels), fields.white_point, strict=True)
    return np.stack([sample([np.asarray(image.reduce(step))], white) for image, white in images for step in (1, 2)])


def _resample_neighbourhoods(batch: Array, rng: np.random.Generator) -> Array:
    """Return `batch` with some colours oversampled, as in a field crowded with nuclei, and sometimes with ink."""
    slides = np.arange(len(batch))[:, None]
    scores = np.einsum("spc,sc->sp", batch[:, :, 0], rng.normal(0, 1, (len(batch), 3)))
    scores = (scores - scores.mean(1, keepdims=True)) / (scores.std(1, keepdims=True) + 1e-3)
    cumulative = np.exp(scores.clip(-2, 2) * rng.normal(0, 0.5, slides.shape)).cumsum(1)
    quantiles = (np.arange(_NEIGHBOURHOOD_COUNT) + rng.uniform(0.01, 0.99)) / _NEIGHBOURHOOD_COUNT
    indices = np.searchsorted((cumulative / cumulative[:, -1:] + slides).ravel(), quantiles + slides)
    samples = batch.reshape(-1, 5, 3)[indices]
    is_ink = rng.random(samples.shape[:2]) < rng.uniform(0, 0.08, slides.shape) * (rng.random(slides.shape) < 0.2)
    ink = np.exp(-rng.uniform(0.1, 2.5, (len(batch), 3)))[is_ink.nonzero()[0], None]
    # A neighbourhood at the ink's edge has tissue on one side.
    tissue_weights = rng.choice([0, 0.5], (len(ink), 5, 1)) * (np.arange(5) > 0)[:, None]
    samples[is_ink] = ink + (samples[is_ink] - ink) * tissue_weights
    # Colour alone must suffice where no texture is visible.
    is_flat = rng.random(len(batch)) < 0.08
    samples[is_flat] = samples[is_flat, :, :1]
    return np.asarray(samples)


def _augment_colours(batch: Array, rng: np.random.Generator) -> Tensor:
    """Return `batch` with other saturations, hues, gammas and white points; some as a scanner's raw, linear values."""
    shape = (len(batch), 1, 1)
    mode, sample_uniform = rng.random(shape), partial(rng.uniform, size=shape)
    is_raw, is_changed = mode < 0.25, mode < 0.6
    saturation = np.where(is_raw, sample_uniform(0.4, 0.75), np.exp(is_changed * sample_uniform(-0.7, 0.5)))
    mixing = saturation * (np.eye(3) + is_changed * rng.normal(0, 0.07, (len(batch), 3, 3)))
    tint, input_gamma, matrix, output_gamma = (
        torch.from_numpy(values).float()
        for values in (
            np.exp(is_changed * rng.normal(0, 0.02, (len(batch), 1, 3))),
            np.where(is_raw, sample_uniform(1.6, 2.4), 1),
            # Grey stays grey.
            mixing + (1 - mixing.sum(1, keepdims=True)) / 3,
            np.where(is_raw, sample_uniform(0.7, 1.1), np.exp(is_changed * sample_uniform(-0.6, 0.7))),
        )
    )
    mixed = ((torch.from_numpy(batch).flatten(1, 2).clamp_min(0.002) * tint).log() * input_gamma).exp() @ matrix
    return (mixed.clamp_min(1e-5).log() * output_gamma).exp().view(batch.shape)


def _compute_dye_loss(
    estimates: DyeEstimates, fields: SyntheticFields, indices: Array, rng: np.random.Generator
) -> Tensor:
    """The dyes must be the true ones, and a differentiable `classify_colours` with them must label pixels correctly."""
    cell_density, collagen_density = estimates.cell_density, estimates.collagen_density
    true_dyes = F.normalize(torch.from_numpy(fields.dyes[indices]), dim=-1)
    dye_error = (torch.stack([cell_density, collagen_density], 1) - true_dyes).abs().mean()
    fraction_errors = (estimates.collagen_fraction - torch.from_numpy(fields.collagen_fraction[indices])).abs()
    laplace_loss = (fraction_errors.detach() / estimates.expected_error + estimates.expected_error.log()).mean()

    rows, columns = rng.integers(fields.pixels.shape[1], size=(2, 128))
    pixels = torch.from_numpy(fields.pixels[indices[:, None], rows, columns]).float()
    _, slide_densities, white_points = fields.get_profile_tensors(indices)
    densities = ((white_points[:, None] + 4) / (pixels[..., :3] + 4)).log()
    # For two dyes of unit length, this is `compute_unmixing_axis`.
    axis = (collagen_density - cell_density) / (1.002 - (collagen_density * cell_density).sum(-1, keepdim=True))
    scale, mean = slide_densities[:, None], densities.mean(-1)
    collagen = (3 * ((densities * axis[:, None]).sum(-1) - estimates.collagen_threshold[:, None]) / scale).sigmoid()
    dense = (12 * (mean[..., None] - estimates.min_densities[:, None]) / scale[..., None]).sigmoid()
    chroma = densities.amax(-1) - densities.amin(-1) - estimates.glass_chroma_scale[:, None] * (0.07 + 0.1 * mean)
    tissue = 1 - (-40 * chroma).sigmoid() * (mean < 0.5)
    errors = torch.stack([1 - collagen, collagen], -1) * dense * tissue[..., None] - pixels[..., 3:] / 255
    pixel_error, area_error = (errors.square().sum(-1) + errors.sum(-1).square()).mean(), errors.mean(1).abs().mean()
    return 2 * dye_error + 3 * pixel_error + 2 * area_error + 2 * fraction_errors.mean() + 0.05 * laplace_loss
