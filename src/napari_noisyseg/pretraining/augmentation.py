"""Views of generated patches, on which a reference network must give the same class areas."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from napari_noisyseg.networks.features import blur_fine
from napari_noisyseg.networks.inputs import INPUT_CENTRE, INPUT_GAIN, to_transmittance
from napari_noisyseg.stains.colour_profile import DARK_OFFSET, MIN_MEAN_DENSITY
from napari_noisyseg.training.synthetic_fields import ProfileVariant

_LUMA = torch.tensor([0.299, 0.587, 0.114])
_PROBABILITIES = {"halve": 0.22, "double": 0.05, "blur": 0.05, "chroma": 0.08, "recompose": 0.15, "restain": 0.45}


class AugmentedView(NamedTuple):
    """(batch, 3, size, size) standardised patches, each with the fields of its slide's `ColourProfile`."""

    image: Tensor
    points: Tensor
    mean_density: Tensor
    white_point: Tensor


def mix_patches(
    patches: tuple[Tensor, Tensor], others: tuple[Tensor, Tensor], rng: np.random.Generator
) -> list[Tensor]:
    """Return the images and targets of `patches`, the first few blended with `others` through a random mask.

    Real tissue is far less regular than generated tissue, so the network must not depend on its shapes.
    """
    count, size = len(others[0]), patches[0].shape[-1]
    noise = torch.from_numpy(rng.standard_normal((count, 1, *rng.integers(4, 28, 2)), np.float32))
    mask = (3 * (F.interpolate(noise, size, mode="bicubic") - rng.uniform(0, 0.8))).clamp(0, 1)
    return [torch.cat([a[:count].lerp(b, mask), a[count:]]) for a, b in zip(patches, others, strict=True)]


def sample_augmented_view(
    views: Mapping[ProfileVariant, AugmentedView], rng: np.random.Generator
) -> tuple[AugmentedView, slice]:
    """Return a changed view, and the rows and columns of the original that it shows.

    `views` are the same patches with each variant of their profiles.
    """
    view, halved_view, whole = views[ProfileVariant.ORIGINAL], views[ProfileVariant.HALVED], slice(None)
    image, size = view.image, view.image.shape[-1]
    match rng.choice(list(_PROBABILITIES), p=list(_PROBABILITIES.values())):
        case "halve":
            return halved_view._replace(image=F.avg_pool2d(image, 2)), whole
        case "double":
            centre = slice(size // 4, -size // 4)
            return view._replace(image=F.interpolate(image[..., centre, centre], size, mode="bicubic")), centre
        case "blur":
            return halved_view._replace(image=blur_fine(blur_fine(image))), whole
        case "chroma":
            luma = torch.einsum("bchw,c->bhw", image, _LUMA)[:, None]
            chroma = F.interpolate(F.avg_pool2d(image - luma, 2), size, mode="bilinear")
            return view._replace(image=luma + chroma), whole
        case "recompose":
            return views[ProfileVariant.RECOMPOSED], whole
        case _:
            return _restain_view(view, rng), whole


def _restain_view(view: AugmentedView, rng: np.random.Generator) -> AugmentedView:
    """Return `view` with another amount of dye, another saturation, and another estimate of the white point."""
    shape = (len(view.image), 1, 1)
    gamma, saturation, gain = (
        torch.from_numpy(values).float()
        for values in (
            np.exp(rng.triangular(-0.6, 0, 0.45, shape)),
            rng.uniform(0.45, 1.15, shape),
            rng.normal(1, 0.015, shape) * rng.normal(1, 0.008, (len(view.image), 3, 1)),
        )
    )
    grey_weights = _LUMA.lerp(torch.full((3,), 1 / 3), rng.random())

    # Without glass in view, the white point may be anything from the brightest tissue to well above the true glass.
    brightest = to_transmittance(view.image).flatten(2).quantile(0.997, 2, keepdim=True).clamp(0.2, 1)
    exponent = torch.from_numpy(rng.uniform(-0.9, 0.5, shape) * (rng.random(shape) < 0.6)).float()
    gain = gain * brightest ** (exponent * gamma)

    def transform_colours(transmittance: Tensor) -> Tensor:
        transmittance = transmittance.clamp_min(0.004).pow(gamma)
        return (grey_weights @ transmittance)[:, None].lerp(transmittance, saturation).clamp_min(0) * gain

    image = (
        transform_colours(to_transmittance(view.image).flatten(2)).view(view.image.shape) - INPUT_CENTRE
    ) * INPUT_GAIN
    offset, weights = DARK_OFFSET / view.white_point[..., None], view.points[..., 3:]
    transmittance = (-view.points[..., :3].mT * view.mean_density[:, None, None]).exp() * (1 + offset) - offset
    densities = ((1 + offset) / (transform_colours(transmittance) + offset)).log().mT
    mean_density = (densities.mean(2, keepdim=True) * weights).sum((1, 2)).clamp_min(MIN_MEAN_DENSITY)
    points = torch.cat([densities / mean_density[:, None, None], weights], 2)
    return AugmentedView(image, points, mean_density, view.white_point)
