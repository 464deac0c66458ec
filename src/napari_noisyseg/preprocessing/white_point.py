"""The white point for models without corrections. Synthetic training fields use it as an imperfect estimate."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from napari_noisyseg.arrays import Array, Rgb

_BLOCK_SIZE = 4
_MAX_TINT_RATIO = 1.25
"""The brightest channel divided by the darkest. Anything more coloured is pale tissue, not glass."""
_MIN_GLASS_LEVEL = 110
_MIN_BLOCK_COUNT = 12


def estimate_white_point(images: Sequence[Rgb]) -> Array:
    """Return the (3,) colour of the glass in `images`, which are parts of one slide.

    Wide, flat glass is preferred, since sharpening makes thin clefts brighter than glass.
    Without any, the brightest pixels are used, with their tint reduced.
    """
    blocks = np.concatenate([sample_pixel_blocks(image) for image in images], axis=-1)
    # Pure white is padding or an erased background more often than it is glass.
    is_padding = blocks.min((0, 1)) == 255
    scanned = blocks.compress(~is_padding, -1) if is_padding.any() else blocks
    if scanned.shape[-1] < _MIN_BLOCK_COUNT:
        return np.full(3, 255, np.float32)
    darkest = scanned.min(1)
    # Blocks on the padding's edge hold some of it too.
    peak = np.quantile(darkest[::3] * (darkest[::3] < 255), 0.997)
    colour = scanned.sum(0, np.uint16) / np.float32(_BLOCK_SIZE**2)
    level = colour.min(0)
    is_flat = darkest.max(0) - darkest.min(0) <= 0.1 * level
    is_glass = is_flat & (colour.max(0) <= _MAX_TINT_RATIO * level) & (level >= max(0.76 * peak, _MIN_GLASS_LEVEL))
    if is_glass.sum() >= max(_MIN_BLOCK_COUNT, 0.001 * is_glass.size):
        colour, level = colour[:, is_glass], level[is_glass]
        return np.asarray(np.median(colour[:, level >= 0.96 * np.quantile(level, 0.9)], axis=1))
    brightest = np.median(scanned.transpose(1, 0, 2)[:, darkest >= peak], axis=1).astype(np.float32)
    if brightest.max() > _MAX_TINT_RATIO * brightest.min() or brightest.min() < _MIN_GLASS_LEVEL:
        return np.full(3, max(brightest.max(), 235), np.float32)
    return np.asarray((brightest + brightest.max()) / 2)


def sample_pixel_blocks(image: Rgb) -> Array:
    """Return (pixel, channel, block) values of at most about 25,000 blocks of 4 × 4 pixels in `image`."""
    step = max(_BLOCK_SIZE, int((image.shape[0] * image.shape[1] / 25_000) ** 0.5))
    if min(image.shape[:2]) < _BLOCK_SIZE:
        return np.empty((_BLOCK_SIZE**2, 3, 0), np.uint8)
    squares: Array = sliding_window_view(image, (_BLOCK_SIZE, _BLOCK_SIZE, 3))[::step, ::step, 0]
    return np.ascontiguousarray(squares.transpose(2, 3, 4, 0, 1)).reshape(_BLOCK_SIZE**2, 3, -1)
