"""Synthetic fields of any organ, magnification and microscope: the training data of the shipped networks."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.ndimage import gaussian_filter

from napari_noisyseg.arrays import Array, Rgb
from napari_noisyseg.classes import FIBROSIS, PARENCHYMA
from napari_noisyseg.simulation.anatomy import Anatomy, generate_muscle
from napari_noisyseg.simulation.organs import ORGANS, add_loose_interstitium, generate_organ
from napari_noisyseg.simulation.staining import add_jpeg_artefacts
from napari_noisyseg.simulation.textures import generate_smooth_noise, sample_log_uniform
from napari_noisyseg.stains.recipes import StainColours

_GAMMA = 2.2


@dataclass(frozen=True)
class Specimen:
    """Unstained tissue, supersampled relative to the image that is rendered from it."""

    uptake: Array
    """(8, height, width): the five `StainColours`; collagen's hue in cells, and the reverse; and thin collagen."""
    class_fractions: Array
    """(3, side, side): the fraction of each image pixel that each class covers."""


def sample_specimen(
    rng: np.random.Generator, side: int, *, severity: float | None = None, max_supersampling: int = 4
) -> Specimen:
    """Sample tissue for an image of `side`² pixels, at a scale from 5 pixels a fibre to 40 pixels a nucleus.

    `severity` is 0 for no collagen, and random by default. The supersampling factor is at most `max_supersampling`.
    """
    if severity is None:
        severity = max(rng.uniform(-0.15, 1), 0) ** 1.3 * 1.25
    factor = min(int(rng.choice([1, 2, 3, 4], p=[0.52, 0.34, 0.08, 0.06])), max_supersampling)
    shape, selector = (side * factor, side * factor), rng.random()
    if selector < 0.5:
        size = sample_log_uniform(rng, *((30, 170) if factor == 1 else (20, 90)))
        aspect = 1 if rng.random() < 0.65 else rng.uniform(1.5, 9)
        fat, glass = max(rng.uniform(-0.1, 0.15), 0), max(rng.uniform(-0.4, 0.4), 0)
        anatomy = generate_muscle(
            rng, shape, severity=severity, fibre_size=size, elongation=aspect, fat=fat, glass=glass
        )
        if selector < 0.32:
            anatomy = add_loose_interstitium(rng, anatomy, 26 * (size / 48) ** 0.7)
    else:
        size = sample_log_uniform(rng, *((20, 95) if factor == 1 else (16, 50)))
        if selector < 0.94:
            organ = ORGANS[rng.integers(len(ORGANS))]
        else:  # Almost all scar.
            organ, severity = "stroma", 3 * severity**0.3 / 2
        anatomy = generate_organ(rng, shape, organ, severity=severity, cell_size=size)
    classes = anatomy.truth == np.arange(1, 4)[:, None, None]
    return Specimen(_sample_uneven_uptake(rng, anatomy), _compute_block_means(classes.astype(np.float32), factor))


def _sample_uneven_uptake(rng: np.random.Generator, anatomy: Anatomy) -> Array:
    """Return `Specimen.uptake`, in which cells and collagen take up a spatially varying amount of each other's dye."""

    def sample_patches(max_value: float) -> Array:
        grain_sizes = (sample_log_uniform(rng, low, high) for low, high in ((2, 12), (12, 90)))
        noise = sum(generate_smooth_noise(rng, anatomy.truth.shape, size) for size in grain_sizes)
        return np.asarray(rng.uniform(0, max_value) * np.clip(0.4 * noise + rng.uniform(-0.3, 0.4), 0, 1))

    cells, collagen, nuclei = np.moveaxis(anatomy.uptake, -1, 0)
    in_cells, in_collagen = anatomy.truth == PARENCHYMA, anatomy.truth == FIBROSIS
    # Necrotic fibres and infiltrates are tinted throughout. Collagen dye at a cell's border is only overlap.
    tint = collagen * in_cells * (collagen.max() > 0) * (gaussian_filter(in_collagen * np.float32(1), 2) < 0.02)
    # Cells beside collagen take up more of its dye.
    halo = gaussian_filter(in_collagen * np.float32(1), sample_log_uniform(rng, 2, 10)) * max(rng.uniform(-0.6, 0.9), 0)
    pure = sample_patches(1.3).clip(0, 1)
    bluer, redder = np.minimum(sample_patches(0.45) + halo, 0.5), sample_patches(0.35)
    collagen = (collagen - tint) * np.exp(0.5 - sample_patches(1.4) - rng.uniform(0.2, 0.5))
    # A sheath does not fill the section's depth, so it is paler than a septum.
    local_fraction = gaussian_filter(in_collagen * np.float32(1), sample_log_uniform(rng, 3, 9))
    sheaths = np.clip(1.6 - 2.2 * local_fraction, 0, 1) * (1 - sample_patches(0.7))
    planes = [
        cells * (1 - pure) * (1 - bluer),
        collagen * (1 - redder),
        nuclei,
        cells * pure * (1 - bluer),
        in_collagen * np.minimum(3 * collagen, 1),
        cells * bluer + 0.7 * tint,
        collagen * redder,
        collagen * (1 - redder) * sheaths,
    ]
    return np.stack(planes).astype(np.float32)


def _compute_block_means(planes: Array, factor: int) -> Array:
    if factor == 1:
        return planes
    rows: Any = sum(planes[:, start::factor] for start in range(factor))
    return np.asarray(sum(rows[:, :, start::factor] for start in range(factor)) / factor**2)


@dataclass(frozen=True)
class Camera:
    white_point: Array
    saturation: float
    flare: float
    """Stray light, as a fraction of the white point. A negative value is a raised black level."""
    blur_sigmas: Array
    """In pixels, per channel: chromatic aberration puts coloured fringes on edges."""
    sharpening: float
    noise_sigma: float
    smudge_density: float
    refraction: float
    """Amplitude of the dye-independent brightness ripple that a closed condenser causes in tissue."""
    jpeg_quality: int
    is_chroma_subsampled: bool
    gamut_gain: float = 1
    tone_exponent: float = 1
    """With `gamut_gain`, a scanner's export colour profile: the gain scales chroma, and the exponent densities."""

    def compute_pixel_values(self, transmittance: Array) -> Array:
        """Convert `transmittance` of shape (3, ...), where glass is 1, to unclipped pixel values."""
        grey = transmittance.mean(0)
        light = (grey + self.saturation * (transmittance - grey)) * (1 - self.flare) + self.flare
        if self.gamut_gain != 1:
            linear = light.clip(0) ** (_GAMMA * self.tone_exponent)
            grey = linear.mean(0)
            light = (grey + self.gamut_gain * (linear - grey)).clip(0) ** (1 / _GAMMA)
        return np.asarray(light * self.white_point.reshape(3, *[1] * grey.ndim))


def sample_camera(rng: np.random.Generator) -> Camera:
    """Sample the optics and compression of a microscope camera."""
    blur = rng.triangular(0.3, 0.7, 1.4) if rng.random() < 0.8 else rng.uniform(1.2, 2.4)
    return Camera(
        white_point=(rng.triangular(140, 250, 268) * rng.normal(1, rng.uniform(0, 0.04), 3)).astype(np.float32),
        saturation=rng.triangular(0.4, 1, 1.4),
        flare=rng.triangular(-0.06, 0, 0.1),
        blur_sigmas=blur * np.exp(rng.normal(0, rng.uniform(0, 0.2), 3)),
        sharpening=max(rng.uniform(-1.5, 1.2), 0),
        noise_sigma=sample_log_uniform(rng, 0.6, 6),
        smudge_density=max(rng.uniform(-0.15, 0.12), 0),
        refraction=max(rng.uniform(-0.15, 0.22), 0),
        jpeg_quality=int(rng.triangular(60, 95, 100)),
        is_chroma_subsampled=rng.random() < 0.55,
    )


def render_specimen(rng: np.random.Generator, specimen: Specimen, colours: StainColours, camera: Camera) -> Rgb:
    """Stain `specimen` with `colours`, and return its (side, side, 3) uint8 image through `camera`."""
    cell_norm, collagen_norm = np.linalg.norm(colours.cells), np.linalg.norm(colours.collagen)
    # A tint is scaled to the density of the tinted tissue, or strong collagen dye would dominate pale cells.
    cell_tint = colours.hue_variation * colours.collagen * min(float(cell_norm / collagen_norm), 1.5)
    cell_tint = cell_tint + (1 - colours.hue_variation) * colours.cells
    collagen_tint = colours.cells * min(float(collagen_norm / cell_norm), 1)
    dyes = np.array([*colours[:5], cell_tint, collagen_tint, -colours.sheath_fading * colours.collagen], np.float32)
    densities = np.einsum("dc,dhw->chw", dyes, specimen.uptake)
    shape = specimen.class_fractions.shape[1:]
    light = _compute_block_means(np.exp(-densities), densities.shape[1] // shape[0])
    if camera.smudge_density:
        # Smudges and uneven light dim the glass, and tint it a little, without making it tissue.
        smudge = np.maximum(generate_smooth_noise(rng, shape, rng.uniform(15, 200)) + 0.3, 0) * min(float(cell_norm), 1)
        light *= np.exp(-camera.smudge_density * smudge * rng.uniform(0.85, 1.15, (3, 1, 1)).astype(np.float32))
    if camera.refraction:
        ripples = generate_smooth_noise(rng, shape, sample_log_uniform(rng, 1, 3.5)) * (1 - specimen.class_fractions[2])
        light *= np.exp(camera.refraction * ripples)
    for plane, sigma in zip(light, camera.blur_sigmas, strict=True):
        plane[:] = gaussian_filter(plane, sigma, truncate=3)
    noise = camera.noise_sigma * rng.standard_normal(light.shape, dtype=np.float32)
    values = camera.compute_pixel_values(light) + noise
    if rng.random() < 0.35:
        # Demosaicing a dim exposure leaves blotches of colour, most of all in blue.
        chroma = np.stack([generate_smooth_noise(rng, shape, sample_log_uniform(rng, 1.5, 5)) for _ in range(3)])
        values += sample_log_uniform(rng, 1, 7) * (chroma - chroma.mean(0)) * np.array([0.8, 0.5, 1.3])[:, None, None]
    if camera.sharpening:
        values += camera.sharpening * (values - gaussian_filter(values, (0, 1.3, 1.3), truncate=3))
    rgb = np.moveaxis(values.clip(0, 255) + 0.5, 0, -1).astype(np.uint8)
    return add_jpeg_artefacts(rgb, camera.jpeg_quality, subsample_chroma=camera.is_chroma_subsampled)
