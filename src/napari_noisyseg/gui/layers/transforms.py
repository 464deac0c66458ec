"""A layer's transform in the image plane, and its effect on pixel sizes and shapes."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import shapely
from napari.utils.transforms import Affine

from napari_noisyseg.arrays import Array
from napari_noisyseg.shapes.repair import repair_geometry
from napari_noisyseg.shapes.shape import Shape

TRANSFORM_PROPERTIES = ("rotate", "shear", "scale", "translate", "affine", "units")
"""The properties that position a layer. Each has an event of the same name."""
_SQUARE_TOLERANCE = 0.05


def get_layer_transform(layer: Any) -> dict[str, Any]:
    """Return the `TRANSFORM_PROPERTIES` of `layer`, as keyword arguments."""
    transform = {name: np.array(getattr(layer, name)) for name in ("rotate", "shear", "scale", "translate")}
    return transform | {"affine": np.array(layer.affine.affine_matrix), "units": tuple(map(str, layer.units))}


def compute_world_matrix(transform: Mapping[str, Any]) -> Array:
    """Return the (3, 3) matrix from the last two data axes to world coordinates, for a layer with `transform`."""
    physical = Affine(**{name: transform[name] for name in ("scale", "translate", "rotate", "shear")})
    return np.array((transform["affine"] @ physical.affine_matrix)[-3:, -3:], float)


def get_world_matrix(layer: Any) -> Array:
    """Return the (3, 3) matrix from the (row, column) of `layer` to world coordinates."""
    return compute_world_matrix(get_layer_transform(layer))


def get_pixel_sides(layer: Any) -> tuple[float, float] | None:
    """Return the (height, width) in µm of a pixel of `layer` as it is shown, or None if its unit is not a length."""
    if not all(unit.is_compatible_with("um") for unit in layer.units[-2:]):
        return None
    microns_per_unit = np.array([[(1 * unit).m_as("um")] for unit in layer.units[-2:]])
    # Rounded, so that a rotation does not change them.
    sides = np.linalg.norm(microns_per_unit * get_world_matrix(layer)[:2, :2], axis=0)
    height, width = (float(f"{side:.12g}") for side in sides)
    return height, width


def get_pixel_size(layer: Any) -> float | None:
    """Return the width in µm of a pixel of `layer` as it is shown, or None if it is unknown or not square."""
    sides = get_pixel_sides(layer)
    return sides[1] if sides and np.isclose(*sides, rtol=_SQUARE_TOLERANCE, atol=0) else None


def transform_shapes(shapes: Iterable[Shape], matrix: Array) -> tuple[Shape, ...]:
    """Apply the (3, 3) `matrix`, which acts on (row, column), to `shapes`. Those left with no area are dropped."""

    def transform_points(points: Array) -> Array:
        return np.asarray((points[:, ::-1] @ matrix[:2, :2].T + matrix[:2, 2])[:, ::-1])

    moved = (replace(s, geometry=repair_geometry(shapely.transform(s.geometry, transform_points))) for s in shapes)
    return tuple(shape for shape in moved if shape.geometry.area)
