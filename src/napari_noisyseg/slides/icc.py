"""Conversion of 8-bit RGB from an embedded ICC profile to sRGB."""

from collections.abc import Callable
from functools import lru_cache, partial
from io import BytesIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

from napari_noisyseg.arrays import Rgb

_COLOUR_SPACE_FIELD = slice(16, 20)
_SRGB_TOLERANCE = 2  # Grey levels. Vendors' sRGB profiles approximate the transfer curve differently.
_BLOCK_PIXELS = 1 << 16  # The temporary arrays of one block fit in the processor's cache.


def create_srgb_converter(profile: bytes | None) -> Callable[[Rgb], Rgb] | None:
    """Return a picklable, thread-safe function that converts uint8 (..., 3) pixels from `profile` to sRGB.

    Returns None if `profile` is missing, equivalent to sRGB, or describes grey or CMYK samples.
    """
    if not profile or profile[_COLOUR_SPACE_FIELD] in (b"GRAY", b"CMYK") or _is_srgb(profile):
        return None
    return partial(_convert_to_srgb, profile)


@lru_cache(maxsize=8)
def _build_transform(profile: bytes) -> ImageCms.ImageCmsTransform:
    try:
        source = ImageCms.ImageCmsProfile(BytesIO(profile))
        # The profile names its intent, but the absolute one would tint the glass.
        intent = ImageCms.Intent(min(source.profile.rendering_intent, ImageCms.Intent.RELATIVE_COLORIMETRIC))
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), "RGB", "RGB", intent)
    except (OSError, ImageCms.PyCMSError) as error:
        raise ValueError(f"its ICC profile is invalid ({error}). Export it as sRGB, or without a profile") from error


def _transform_colours(profile: bytes, colours: Rgb) -> Rgb:
    """Convert (count, 3) `colours` with LittleCMS."""
    return np.asarray(_build_transform(profile).point(Image.fromarray(colours[None])), np.uint8).reshape(-1, 3)


def _is_srgb(profile: bytes) -> bool:
    colours = np.mgrid[:256:17, :256:17, :256:17].reshape(3, -1).T
    return bool(np.abs(_transform_colours(profile, colours.astype(np.uint8)) - colours).max() <= _SRGB_TOLERANCE)


@lru_cache(maxsize=2)
def _get_lookup_table(profile: bytes) -> NDArray[np.uint32]:
    """Return the 67 MB table of the colours converted so far, as RGBA. An entry of 0 is not yet converted."""
    return np.zeros(1 << 24, "<u4")


def _convert_to_srgb(profile: bytes, rgb: Rgb) -> Rgb:
    # A slide repeats its colours, and a lookup is several times faster than LittleCMS's interpolation.
    table, pixels = _get_lookup_table(profile), rgb.reshape(-1, 3)
    converted = np.empty(pixels.shape, np.uint8)
    for start in range(0, len(pixels), _BLOCK_PIXELS):
        block = pixels[start : start + _BLOCK_PIXELS]
        keys = _pack_colours(block)
        values = table.take(keys)
        if len(missing := np.flatnonzero(values == 0)):
            table[keys[missing]] = values[missing] = (
                _pack_colours(_transform_colours(profile, block[missing])) | 1 << 24
            )
        for channel in range(3):
            converted[start : start + _BLOCK_PIXELS, channel] = values.view(np.uint8)[channel::4]
    return converted.reshape(rgb.shape)


def _pack_colours(colours: Rgb) -> NDArray[np.uint32]:
    """Return each of the (count, 3) `colours` as a 24-bit integer, with red in the lowest byte."""
    return np.ndarray(len(colours), "<u4", colours.tobytes() + b"\0", strides=3) & np.uint32(0xFFFFFF)
