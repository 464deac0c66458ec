"""Synthetic slides: the shipped networks' only training data, and rehearsal data for models that start from them."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from enum import IntEnum

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from napari_noisyseg.arrays import Array, Rgb
from napari_noisyseg.networks.inputs import standardise_pixels
from napari_noisyseg.preprocessing.white_point import estimate_white_point
from napari_noisyseg.simulation.fields import Specimen, render_specimen, sample_camera
from napari_noisyseg.stains.colour_profile import ColourProfile
from napari_noisyseg.stains.colours import ColourHistogram
from napari_noisyseg.stains.dyes import compute_optical_density
from napari_noisyseg.stains.recipes import ColourSampler

_PROFILE_POINT_COUNT = 192


class ProfileVariant(IntEnum):
    """The profiles that are stored for each slide. A network must give the same classes under each."""

    ORIGINAL = 0
    HALVED = 1
    """At half the resolution."""
    RECOMPOSED = 2
    """With the same dyes, and another ratio of collagen to cells."""


@dataclass(frozen=True, eq=False)
class SyntheticFields:
    """Each array has a row for each field. The fields of one slide share a profile."""

    pixels: Array
    """(field, size, size, 5) uint8: red, green and blue, then the fractions of cells and of collagen out of 255."""
    points: Array
    mean_density: Array
    """Both are (field, variant, ...), for each `ProfileVariant`."""
    white_point: Array
    dyes: Array
    """(field, 2, 3): the densities of pure cells and pure collagen."""
    collagen_fraction: Array
    """Collagen's fraction of the slide's tissue."""

    @classmethod
    def concatenate_fields(cls, parts: Iterable["SyntheticFields"]) -> "SyntheticFields":
        """Concatenate `parts` along the field axis."""
        columns = zip(*([getattr(part, field.name) for field in fields(cls)] for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))

    def get_profile_tensors(
        self, indices: Array, variant: ProfileVariant = ProfileVariant.ORIGINAL
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the profile points, mean densities and white points of the fields at `indices`."""
        points, mean_density = self.points[indices, variant], self.mean_density[indices, variant]
        return torch.from_numpy(points), torch.from_numpy(mean_density), torch.from_numpy(self.white_point[indices])

    def sample_patches(self, indices: Array, size: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Return a standardised patch of each field at `indices`, and its (field, 3, size, size) class fractions."""
        corners = rng.integers(0, self.pixels.shape[1] - size + 1, (len(indices), 2))
        crops = [self.pixels[i, y : y + size, x : x + size] for i, (y, x) in zip(indices, corners, strict=True)]
        planes = np.ascontiguousarray(np.stack(crops).transpose((0, 3, 1, 2) if rng.random() < 0.5 else (0, 3, 2, 1)))
        pixels, fractions = torch.from_numpy(planes).split([3, 2], 1)
        fractions = fractions / 255
        image = standardise_pixels(pixels.permute(0, 2, 3, 1), torch.from_numpy(self.white_point[indices]))
        return image, torch.cat([fractions, (1 - fractions.sum(1, keepdim=True)).clamp_min(0)], 1)


def simulate_slide(
    rng: np.random.Generator, specimens: list[Specimen], sample_colours: ColourSampler, vivid_probability: float = 0
) -> SyntheticFields:
    """Render `specimens` as fields of one slide, with one camera and one result of `sample_colours`.

    `vivid_probability` is the probability that a scanner's colour profile has saturated the slide.
    """
    colours, camera = sample_colours(rng), sample_camera(rng)
    if vivid_probability and rng.random() < vivid_probability:
        # An Aperio AT2's profile is close to a tone of 0.45 and a gamut of 1.8.
        tone = rng.triangular(0.4, 0.45, 1)
        camera = replace(camera, tone_exponent=tone, gamut_gain=1 + rng.uniform(0.15, 0.5) / tone)
    images = [render_specimen(rng, specimen, colours, camera) for specimen in specimens]
    # A small field may have no glass, and its white point is then unreliable. A whole slide's is nearly exact.
    measured = np.minimum(camera.white_point * rng.triangular(0.96, 1, 1.06) * rng.normal(1, 0.008, 3), 255)
    white_point = (estimate_white_point(images) if rng.random() < 0.6 else measured).astype(np.float32)
    odds = np.exp(rng.uniform(-3, 3))
    probabilities = np.where([specimen.class_fractions[1] > 0.15 for specimen in specimens], odds, 1 / odds)
    samples = (
        [image[::2, ::2] for image in images],
        [np.asarray(Image.fromarray(image).reduce(2)) for image in images],
        [np.stack(images)[rng.random(probabilities.shape) < probabilities]],
    )
    contaminants = _sample_contaminants(rng, images[0].size // 12)
    histograms = [ColourHistogram.from_pixels([*sample, contaminants]) for sample in samples]
    profiles = [ColourProfile.from_histogram(histogram, white_point, _PROFILE_POINT_COUNT) for histogram in histograms]
    pure_colours = camera.compute_pixel_values(np.exp(-np.array(colours[:2]).T)).clip(0, 255)
    fractions = np.stack([specimen.class_fractions[:2].transpose(1, 2, 0) for specimen in specimens])
    cells, collagen = fractions.sum((0, 1, 2))
    slide_values = (
        [profile.points for profile in profiles],
        [profile.mean_density for profile in profiles],
        white_point,
        compute_optical_density(pure_colours, white_point).T,
        collagen / max(cells + collagen, 1),
    )
    return SyntheticFields(
        np.concatenate([images, (255 * fractions + 0.5).astype(np.uint8)], -1),
        *(np.repeat(np.array([value], np.float32), len(specimens), 0) for value in slide_values),
    )


def _sample_contaminants(rng: np.random.Generator, pixel_count: int) -> Rgb:
    """Return, for 12% of slides, pixels of ink or dirt of any colour, to which the profile must be robust."""
    count = int(pixel_count * rng.uniform(0, 0.06)) if rng.random() < 0.12 else 0
    transmittance = np.exp(-rng.uniform(0.1, 2.5, 3) * rng.normal(1, 0.1, (count, 1)))
    return np.asarray((240 * transmittance + rng.normal(0, 2, (count, 3))).clip(0, 255), np.uint8)
