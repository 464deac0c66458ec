"""Conversion of a label image's pixels to class ids."""

from pathlib import Path

import numpy as np

from napari_noisyseg.arrays import Array, Labels
from napari_noisyseg.errors import NoisysegError

LABEL_FORMAT_MESSAGE = (
    "Save it as a one-channel PNG or TIFF whose values are class numbers: 1, 2, 3, and 0 for unlabelled."
)


def create_label_error(path: Path, cause: str) -> NoisysegError:
    """Return the error for the label image at `path`, with `cause` and the remedy."""
    return NoisysegError(f"{path} {cause}. {LABEL_FORMAT_MESSAGE}")


def to_class_ids(pixels: Array, path: Path) -> Labels:
    """Convert grey `pixels`, (height, width) or (height, width, channels), to uint8. `path` is for errors."""
    if pixels.ndim == 3:
        channel_count = pixels.shape[2]
        if channel_count > 4 or (channel_count > 2 and (pixels[..., 1:3] != pixels[..., :1]).any()):
            raise create_label_error(path, "holds colours, not class numbers")
        # Transparent pixels were not painted.
        pixels = pixels[..., 0] * (pixels[..., -1] != 0) if channel_count in (2, 4) else pixels[..., 0]
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype != bool:
        invalid = (pixels < 0) | (pixels > 255) | (pixels != np.round(pixels))
        if invalid.any():
            raise create_label_error(path, f"holds the value {pixels[invalid][0]}, not a whole number from 0 to 255")
    return pixels.astype(np.uint8)
