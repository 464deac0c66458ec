"""An image's illumination: the colour of its glass, and the falloff toward the corners.

A lamp multiplies each channel by a factor. Every step here divides each channel by its own peak, so the result does
not depend on the lamp or the exposure.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from napari_noisyseg.arrays import Array, Rgb
from napari_noisyseg.morphology import dilate_image, erode_image
from napari_noisyseg.preprocessing.white_point import sample_pixel_blocks
from napari_noisyseg.tiling import Window

CORRECTED_GLASS_LEVEL = 240
"""The pixel value of glass after correction."""
_MIN_GLASS_LEVEL = 150
"""The networks were not trained on darker glass, so a dimmer image is brightened."""
_MIN_BLOCK_COUNT = 12
_WARM_TINT_RAMP, _GREEN_TINT_RAMP = (0.45, 0.75), (0.08, 0.16)
"""Log ratios of red over blue, and of green over their mean. Lamps reach the first value, and only dyes the second."""
_TYPICAL_DENSITY, _PALE_DENSITY = 0.7, 0.45
"""Tissue densities above which glass may be less uniform (the first) and more tinted (the second)."""
_MAX_GAMMA = 2.5
"""Slightly above the gamma of linear encoding."""
_RING_COUNT = 10
_FALLOFF_RAMP = (0.08, 0.14)
"""Below the first value, narrower clefts at the corners would look the same. From the second, correction is full."""


def estimate_glass_colour(images: Sequence[Rgb], valid_masks: Sequence[Array]) -> Array:
    """Return the (3,) colour of the glass in `images`, which are parts of one slide, within their `valid_masks`.

    Wide, flat glass is preferred. Without any, the brightest pixels are used, which lie in clefts.
    """
    masked = (image if mask.all() else image * mask[..., None] for image, mask in zip(images, valid_masks, strict=True))
    blocks = np.concatenate([sample_pixel_blocks(image) for image in masked], axis=-1)
    # Pure white is padding or an erased background more often than it is glass.
    blocks = blocks.compress((blocks.max(1).min(0) > 0) & (blocks.min((0, 1)) < 255), -1)
    if blocks.shape[-1] < _MIN_BLOCK_COUNT:
        return np.full(3, 255, np.float32)
    # Blocks on the padding's edge hold some of it too.
    unpadded = blocks[::3] * (blocks[::3].min(1, keepdims=True) < 255)
    peak = np.array([max(_compute_byte_quantile(unpadded[:, channel], 0.997), 1) for channel in range(3)], np.float32)
    light = reduce(np.minimum, (blocks[:, channel] * (1 / peak[channel]) for channel in range(3)))
    level, colour = light.mean(0), blocks.sum(0, np.uint16) / np.float32(len(blocks))
    ratios = colour / peak[:, None]
    # A steeper tone curve multiplies the glass's tint and noise as it does the tissue's density.
    density = -np.log(ratios.clip(0.02)).mean(0)
    mean_density = np.average(density, weights=np.interp(density, (0.15, 0.35), (1e-4, 1)))
    gamma = float(np.clip(mean_density / _TYPICAL_DENSITY, 1, _MAX_GAMMA))
    tolerance = float(np.clip(mean_density / _PALE_DENSITY, 1, _MAX_GAMMA))
    # Glass has the tint of the highest values, and pale tissue has more.
    is_neutral = (ratios.max(0) <= 1.3**gamma * level) & (ratios.mean(0) >= 0.78**gamma)
    is_flat = (np.ptp(light, axis=0) <= 0.1 * gamma * level + 2 / peak.min()) & is_neutral
    if is_flat.sum() >= max(_MIN_BLOCK_COUNT, 0.001 * is_flat.size):
        median = np.median(colour[:, is_flat & (level >= 0.96 * np.quantile(level[is_flat], 0.9))], axis=1)
        if (lamp_score := _score_lamp_tint(median, tolerance)) > 0.2:
            return _blend_with_grey(median, min(2.5 * (lamp_score - 0.2), 1))
    brightest = np.median(blocks.transpose(1, 0, 2)[:, light >= np.quantile(light, 0.997)], axis=1)
    if (lamp_score := _score_lamp_tint(brightest, gamma)) < 1:
        return _blend_with_grey(brightest, lamp_score)
    # A thin cleft holds a little of the tissue beside it, which shows most in green.
    brightest[1] = max(brightest[1], min(np.sqrt(brightest[1] * np.sqrt(brightest[0] * brightest[2])), 255))
    return np.asarray(brightest, np.float32)


def _compute_byte_quantile(values: Array, fraction: float) -> int:
    """Return a quantile of uint8 `values` by counting, which is several times as fast as sorting."""
    return int(np.searchsorted(np.bincount(values.ravel()).cumsum(), fraction * values.size))


def _score_lamp_tint(colour: Array, tolerance: float) -> float:
    """Return 1 if a lamp can have the tint of `colour`, falling to 0 if only a dye can."""
    red, green, blue = np.log(colour + 1) / tolerance
    warm = np.interp(abs(red - blue), _WARM_TINT_RAMP, (1, 0))
    return float(warm * np.interp(abs(green - (red + blue) / 2), _GREEN_TINT_RAMP, (1, 0)))


def _blend_with_grey(colour: Array, lamp_score: float) -> Array:
    """Desaturate `colour` as `lamp_score` falls: glass is at least as bright as any channel, and usually near white."""
    grey = colour.max() + (1 - lamp_score) * max(235 - colour.max(), 0)
    return np.asarray(lamp_score * colour + (1 - lamp_score) * grey, np.float32)


@dataclass(frozen=True, eq=False)
class IlluminationCorrection:
    """Makes an image's glass uniform, at `CORRECTED_GLASS_LEVEL`."""

    centre_colour: Array
    """(3,): the glass's colour at the image's centre."""
    falloff: Array
    """(3,): the fraction of `centre_colour` that is lost at the corners."""

    @classmethod
    def create_if_needed(cls, white_point: Array, falloff: Array) -> "IlluminationCorrection | None":
        """Return a correction, or None if `falloff` is 0 and `white_point` is bright enough."""
        return cls(white_point, falloff) if falloff.any() or white_point.min() < _MIN_GLASS_LEVEL else None

    def correct_image(self, rgb: Rgb, window: Window, shape: tuple[float, float]) -> Rgb:
        """Return `rgb` corrected. It is `window` of an image whose height and width are `shape`."""
        radii = compute_squared_radii(window, shape) if self.falloff.any() else np.float32(0)
        corrected = np.empty_like(rgb)
        for channel, (centre, loss) in enumerate(zip(self.centre_colour.tolist(), self.falloff.tolist(), strict=True)):
            gain = CORRECTED_GLASS_LEVEL / centre / (1 - radii * loss)
            corrected[..., channel] = (rgb[..., channel] * gain + 0.5).clip(0, 255)
        return corrected


def compute_squared_radii(window: Window, shape: tuple[float, float]) -> Array:
    """Return each squared radius in `window` of an image of `shape`: 0 at the centre, and 1 at the corners."""
    rows, columns = (
        (np.arange(start, stop, dtype=np.float32).clip(0, size) + 0.5 - size / 2) ** 2
        for start, stop, size in zip(window[:2], window[2:], shape, strict=True)
    )
    return np.asarray((rows[:, None] + columns) / np.float32((shape[0] ** 2 + shape[1] ** 2) / 4))


def estimate_falloff(rgb: Rgb, valid_mask: Array) -> Array:
    """Return the (3,) fraction of light lost at the corners of `rgb`, from `valid_mask`; 0 without clear evidence.

    The brightest pixels of each concentric ring are glass, or darker. Under a falloff, most lie on one line.
    """
    no_falloff, step = np.zeros(3, np.float32), max(max(rgb.shape) // 200, 1)
    planes = np.moveaxis(rgb[::step, ::step], 2, 0).astype(np.float32, order="C")
    valid_mask = valid_mask[::step, ::step]
    if valid_mask.sum() < 400 * _RING_COUNT:
        return no_falloff
    radii = compute_squared_radii(Window.from_shape(valid_mask.shape), valid_mask.shape)
    light, order = planes.prod(0).ravel(), np.flatnonzero(valid_mask)[radii[valid_mask].argsort()]
    rings = np.split(order, (np.linspace(0, 1, _RING_COUNT + 1)[1:-1] ** 0.8 * len(order)).astype(int))
    brightest = [ring[light[ring].argpartition(-len(ring) // 100)[-len(ring) // 100 :]] for ring in rings]
    radius = np.array([np.median(radii.ravel()[ring]) for ring in brightest])
    glass = np.array([np.median(planes.reshape(3, -1)[:, ring], axis=1) for ring in brightest])
    level, (first, second) = glass.mean(1), np.array(np.triu_indices(_RING_COUNT, 1))[..., None]
    slopes = (level[second] - level[first]) / (radius[second] - radius[first]).clip(1e-3)
    residuals = level / (level[first] + slopes * (radius - radius[first])).clip(1) - 1
    is_inlier = (residuals > -0.025) & (residuals.max(1, keepdims=True) < 0.025)
    inliers = is_inlier[is_inlier.sum(1).argmax()]
    if inliers.sum() < _RING_COUNT / 2 or np.ptp(radius[inliers]) < 0.35:
        return no_falloff
    slope, centre = np.polyfit(radius[inliers], glass[inliers], 1)
    falloff = -slope / centre.clip(1)
    # Glass well past 255 was clipped, and shows no falloff there.
    # A lens dims every channel alike, or nearly. Tissue mistaken for glass darkens green most.
    if centre.max() > 262 or falloff.max() > 0.7 or falloff[1] > 1.25 * max(falloff[0], falloff[2]):
        return no_falloff
    confidence = np.interp(falloff.min(), _FALLOFF_RAMP, (0, 1))
    if not confidence or _is_glass_uniform(planes[1] * valid_mask / centre[1], radii, falloff[1]):
        return no_falloff
    return np.asarray(confidence * falloff, np.float32)


def _is_glass_uniform(light: Array, radii: Array, falloff: float) -> bool:
    """Return whether wide glass contradicts `falloff`. Sharpening makes clefts brighter than the surrounding glass."""
    lowest = erode_image(light, 1)
    is_glass = (lowest > 0.93 * dilate_image(light, 1)) & (lowest > 0.8 * (1 - falloff * radii))
    if is_glass.mean() < 0.03 or radii[is_glass].std() < 0.05:
        return False
    slope, centre = np.polyfit(radii[is_glass], light[is_glass], 1)
    return bool(-slope < 0.4 * falloff * centre)
