"""Rendering of sample images: Beer-Lambert absorption, then a microscope's shading, blur, noise and JPEG."""

from dataclasses import dataclass
from io import BytesIO

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

from napari_noisyseg.arrays import Array, Rgb
from napari_noisyseg.simulation.anatomy import Anatomy
from napari_noisyseg.simulation.textures import generate_smooth_noise

_TYPICAL_DYES = {
    "masson": ((0.33, 1.45, 0.95), (1.05, 0.8, 0.3), (1.0, 1.2, 0.8)),
    "masson-green": ((0.33, 1.45, 0.95), (1.05, 0.42, 0.5), (1.0, 1.2, 0.8)),
    "sirius-red": ((0.1, 0.33, 0.7), (0.25, 2.2, 1.1), (0.4, 0.45, 0.45)),
    "gomori": ((1.2, 0.55, 0.55), (0.55, 0.25, 0.27), (0.5, 1.2, 0.7)),
    "h&e": ((0.12, 0.75, 0.33), (0.06, 0.4, 0.16), (1.0, 1.2, 0.5)),
}


@dataclass(frozen=True)
class RenderConfig:
    dye_densities: Array
    """(3, 3): red, green and blue optical density of the muscle, collagen and nuclear dye."""
    white_point: Array
    blur_sigma: float = 0.8
    noise_sigma: float = 2.5
    shading_amplitude: float = 0.01
    jpeg_quality: int = 90


def sample_render_config(rng: np.random.Generator, stain: str = "masson") -> RenderConfig:
    """Sample a typical scan of `stain`, with the variation between slides of one laboratory."""
    dyes = np.array(_TYPICAL_DYES[stain]) * rng.uniform(0.8, 1.25, (3, 1)) * rng.uniform(0.92, 1.08, (3, 3))
    return RenderConfig(dyes, rng.uniform(232, 248) + rng.uniform(-3, 3, 3), blur_sigma=rng.uniform(0.65, 0.95))


def render_anatomy(rng: np.random.Generator, anatomy: Anatomy, config: RenderConfig) -> Rgb:
    """Return the (height, width, 3) uint8 image of `anatomy`, stained and scanned as `config` specifies."""
    shape = anatomy.truth.shape
    thickness = np.exp(0.08 * generate_smooth_noise(rng, shape, 250))[..., None]
    light = np.exp(-(anatomy.uptake * thickness) @ config.dye_densities.astype(np.float32))
    light *= (1 + config.shading_amplitude * generate_smooth_noise(rng, shape, 400))[..., None]
    light = gaussian_filter(light, (config.blur_sigma, config.blur_sigma, 0))
    light = light * config.white_point + config.noise_sigma * rng.standard_normal(light.shape, dtype=np.float32)
    return add_jpeg_artefacts(light.clip(0, 255).round().astype(np.uint8), config.jpeg_quality)


def add_jpeg_artefacts(rgb: Rgb, quality: int, *, subsample_chroma: bool = False) -> Rgb:
    """Encode `rgb` as JPEG at `quality`, as 4:2:0 if `subsample_chroma`, and decode it."""
    Image.fromarray(rgb).save(buffer := BytesIO(), "JPEG", quality=quality, subsampling=2 * subsample_chroma)
    return np.array(Image.open(buffer))
