"""Replacing a layer's contents, which is many times faster than removing it and adding another."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
from napari.layers import Shapes

from napari_noisyseg.gui.layers.transforms import TRANSFORM_PROPERTIES, get_layer_transform

IDENTITY_TRANSFORM = {"scale": (1, 1), "translate": (0, 0), "rotate": np.eye(2), "shear": (0,), "affine": np.eye(3)}


def set_layer_data(layer: Any, data: Any) -> None:
    """Set the `data` of `layer`. A list holds the levels of a pyramid."""
    layer.multiscale = isinstance(data, list)
    # napari would otherwise crop the previous view from the new coarsest level.
    layer.corner_pixels = np.array([(0, 0), np.subtract((data[-1] if layer.multiscale else data).shape[:2], 1)])
    layer.data = data


def set_layer_transform(layer: Any, transform: Mapping[str, Any]) -> None:
    """Set the `TRANSFORM_PROPERTIES` of `layer` to their values in `transform`, which has all of them."""
    current = get_layer_transform(layer)
    changed = [name for name in IDENTITY_TRANSFORM if not np.array_equal(current[name], transform[name])]
    if "rotate" in changed or "shear" in changed:
        # napari derives these and `scale` from one matrix, so setting one can alter another.
        changed = [name for name in TRANSFORM_PROPERTIES if name in IDENTITY_TRANSFORM]
    with ExitStack() as blockers:
        # Each event makes napari recompute the whole transform, so only the last is emitted.
        for name in changed[:-1]:
            blockers.enter_context(getattr(layer.events, name).blocker())
        for name in changed:
            setattr(layer, name, transform[name])
    if current["units"] != transform["units"]:
        layer.units = transform["units"]


def clear_layer(layer: Any) -> None:
    """Make `layer` empty and read-only, with no extent that would widen napari's overall view."""
    if isinstance(layer, Shapes):
        layer.data = []
    else:
        set_layer_data(layer, np.zeros((8, 8, 3) if getattr(layer, "rgb", False) else (8, 8), layer.dtype))
    # Set even if unchanged: napari otherwise keeps the cached extent of a hidden layer.
    layer.translate = (0, 0)
    layer.thumbnail = np.zeros_like(layer.thumbnail)
    layer.editable = False
