"""The thesis's synthetic images (section 3.1): coloured circles, with eroded and dilated labels."""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import maximum_filter, minimum_filter

from napari_noisyseg.arrays import Labels, Rgb

CIRCLE_CLASSES = ("white", "red", "green", "blue")
WHITE_CLASS_ID = 1
# The thesis gives no count. With 55 and the 11-pixel square, the labels' error rate is near that of its U-Nets.
_CIRCLES_PER_PIXEL = 55 / 472**2


class CircleImage(NamedTuple):
    rgb: Rgb
    truth: Labels

    def erode_labels(self, width: int) -> Labels:
        """Erode each class with a square of `width` pixels. Eroded pixels become white."""
        is_interior = minimum_filter(self.truth, width) == maximum_filter(self.truth, width)
        return np.where(is_interior, self.truth, WHITE_CLASS_ID).astype(np.uint8)

    def dilate_labels(self, width: int) -> Labels:
        """Dilate each class into white with a square of `width` pixels. In overlaps, the higher id applies."""
        return np.where(self.truth == WHITE_CLASS_ID, maximum_filter(self.truth, width), self.truth).astype(np.uint8)


def generate_circle_image(rng: np.random.Generator, side: int = 472) -> CircleImage:
    """Generate `side`² pixels of circles of radius 15 to 40. A class's channels are N(200, 50²); the others are 0."""
    count = max(round(_CIRCLES_PER_PIXEL * side**2), 3)
    centres, radii = rng.uniform(0, side, (count, 2)), rng.uniform(15, 40, count)
    # Round-robin, so that even a small image has every colour.
    colours = rng.permutation(count) % 3 + 2
    rows, columns = np.ogrid[:side, :side]
    truth = np.full((side, side), WHITE_CLASS_ID, np.uint8)
    for (row, column), radius, colour in zip(centres, radii, colours, strict=True):
        truth[(rows - row) ** 2 + (columns - column) ** 2 < radius**2] = colour
    is_active = (truth[..., None] == WHITE_CLASS_ID) | (truth[..., None] == (2, 3, 4))
    rgb = np.where(is_active, rng.normal(200, 50, is_active.shape), 0)
    return CircleImage(rgb.clip(0, 255).round().astype(np.uint8), truth)
