"""Recognises the layers that are the colour channels of one image."""

import re
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import numpy as np

_COLOURS = ("red", "green", "blue")
_NAME_PATTERN = re.compile(r"(?:^|[\W_])(red|green|blue|[rgb])(?:[\s_]channel)?[)\]]?(?: \[\d+\])?$", re.IGNORECASE)


def is_single_plane(layer: Any) -> bool:
    """Return whether every axis of the image `layer` before its rows and columns has length 1."""
    return bool(prod(layer.level_shapes[0][: layer.ndim - 2]) == 1)


def is_colour_channel(layer: Any) -> bool:
    """Return whether the colormap or the name of `layer` marks it as a red, green or blue channel."""
    return not layer.rgb and (layer.colormap.name in _COLOURS or bool(_NAME_PATTERN.search(layer.name)))


def get_image_name(red_layer: Any) -> str:
    """Return the name of `red_layer` without the part that names its channel."""
    return _NAME_PATTERN.sub("", red_layer.name).removesuffix(" layer 0").rstrip(" :-") or "image"


def group_channel_layers(layers: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    """Yield the (red, green, blue) layers of each run of three among the image `layers` that forms an RGB image."""
    remaining = [layer for layer in layers if not layer.rgb]
    while len(remaining) >= 3:
        if channels := _order_channels(remaining[:3]):
            yield channels
        del remaining[: 3 if channels else 1]


def _order_channels(layers: Sequence[Any]) -> tuple[Any, ...]:
    if len({tuple(layer.level_shapes[0]) for layer in layers}) > 1:
        return ()
    # Names come first: napari's default colormaps depend only on a channel's position.
    initials = [match[1][0].lower() if (match := _NAME_PATTERN.search(layer.name)) else "" for layer in layers]
    colormaps = [layer.colormap.name for layer in layers]
    for keys, expected_keys in ((initials, "rgb"), (colormaps, _COLOURS)):
        if set(keys) == set(expected_keys):
            return tuple(layers[keys.index(key)] for key in expected_keys)
    # `add_image(channel_axis=...)` and Split Stack blend every channel after the first additively. Floats that are
    # split in this way are more likely probabilities than colours.
    is_split = [str(layer.blending) == "additive" for layer in layers] == [False, True, True]
    return tuple(layers) if is_split and np.issubdtype(layers[0].dtype, np.integer) else ()
