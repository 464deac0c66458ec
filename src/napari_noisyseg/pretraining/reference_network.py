"""Training of a stain's reference network."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from napari_noisyseg.networks.adaptive_unet import AdaptiveUNet
from napari_noisyseg.networks.devices import use_mixed_precision
from napari_noisyseg.pretraining.augmentation import AugmentedView, mix_patches, sample_augmented_view
from napari_noisyseg.pretraining.optimisation import fit_network
from napari_noisyseg.training.synthetic_fields import ProfileVariant, SyntheticFields

_PATCH_SIZE, _BATCH_SIZE, _MIXED_PATCH_COUNT = 64, 12, 3
_AREA_WEIGHT, _CONSISTENCY_WEIGHT = 0.5, 1.6
_LOGIT_GAIN = 4
"""With it, a sum of probabilities is close to a count of pixels, and still has a gradient."""


def train_reference_network(
    network: AdaptiveUNet, fields: SyntheticFields, step_count: int, rate: float = 3e-3
) -> Iterator[float]:
    """Train `network` on `fields` of one stain, as `fit_network` does.

    Targets are class fractions, so that blends at a border are split fairly. Class areas must be right too, and
    must be equal in an augmented view of the same patch.
    """
    rng = np.random.default_rng(0)
    network.to(memory_format=torch.channels_last)

    def compute_logits(view: AugmentedView) -> Tensor:
        context = network.encode_context(view.points, view.mean_density, view.white_point)
        with use_mixed_precision(context.device):
            logits = network.head(network.compute_adapted_features(view.image, context))
        return F.pixel_shuffle(logits.float().contiguous(), 2)

    def compute_loss() -> Tensor:
        indices = rng.integers(len(fields.collagen_fraction), size=_BATCH_SIZE)
        patches = [
            fields.sample_patches(subset, _PATCH_SIZE, rng) for subset in (indices, indices[:_MIXED_PATCH_COUNT])
        ]
        image, targets = mix_patches(patches[0], patches[1], rng)
        views = {
            variant: AugmentedView(image, *fields.get_profile_tensors(indices, variant)) for variant in ProfileVariant
        }
        augmented_view, crop = sample_augmented_view(views, rng)
        logits = compute_logits(views[ProfileVariant.ORIGINAL])
        areas, augmented_areas = ((_LOGIT_GAIN * x).softmax(1) for x in (logits, compute_logits(augmented_view)))
        area_error = (areas - targets).mean((2, 3)).abs().sum(1).mean()
        differences = F.adaptive_avg_pool2d(areas[..., crop, crop], 2) - F.adaptive_avg_pool2d(augmented_areas, 2)
        cross_entropy = F.cross_entropy(logits, targets)
        return cross_entropy + _AREA_WEIGHT * area_error + _CONSISTENCY_WEIGHT * differences.abs().sum(1).mean()

    return fit_network(network, compute_loss, step_count, rate)
