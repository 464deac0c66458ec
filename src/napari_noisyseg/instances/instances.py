"""Objects on a pixel grid, as a label image and a table."""

__lazy_modules__ = ["skimage.measure"]

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from skimage.measure import regionprops_table

from napari_noisyseg.arrays import Array
from napari_noisyseg.tiling import Window

if TYPE_CHECKING:
    from shapely import Polygon

_MEASURED_COLUMNS = ("centroid_row", "centroid_column", "top", "left", "bottom", "right", "area")


@dataclass(frozen=True, eq=False)
class Instance:
    """One whole object, even where it extends past the tile in which it was detected."""

    class_name: str
    box: Window
    mask: Array
    """Booleans with the shape of `box`, and at least one true pixel."""
    outline: "Polygon | None" = None
    """The region to measure, in finest pixels, where that is not `mask`: a vessel's cuff around its lumen."""

    @cached_property
    def measurements(self) -> dict[str, float]:
        """The centroid, bounding box and area on the grid, in pixels. A pixel's centre is at its index plus 0.5."""
        columns = regionprops_table(self.mask.astype(np.uint8), properties=("centroid", "bbox", "area"))
        top, left = self.box[:2]
        values = np.concatenate(list(columns.values())) + np.array([top + 0.5, left + 0.5, top, left, top, left, 0])
        return dict(zip(_MEASURED_COLUMNS, values.tolist(), strict=True))

    def is_owned_by(self, tile: Window) -> bool:
        """Return whether `tile` holds the centroid. Of tiles that partition the grid, exactly one does."""
        # Most objects lie wholly inside or outside, and need no measuring.
        if (overlap := self.box.clip_to(tile)).area in (0, self.box.area):
            return overlap.area > 0
        row, column = self.measurements["centroid_row"], self.measurements["centroid_column"]
        return tile.top <= row < tile.bottom and tile.left <= column < tile.right


@dataclass(frozen=True, eq=False)
class Instances:
    """Objects whose ids count from 1. Only their cropped masks are held, so a whole slide's fit in memory."""

    objects: tuple[Instance, ...]
    provenance: str
    """A digest of the detector and the parameters that produced them."""

    @cached_property
    def table(self) -> dict[str, Array]:
        """Columns with one row an object. `parent_id` is 0 for an object that is part of no other."""
        count = len(self.objects)
        return {
            "id": np.arange(1, count + 1, dtype=np.uint32),
            "class_name": np.array([instance.class_name for instance in self.objects], str),
            "parent_id": np.zeros(count, np.uint32),
        } | {name: np.array([instance.measurements[name] for instance in self.objects]) for name in _MEASURED_COLUMNS}

    def rasterise_labels(self, window: Window) -> NDArray[np.uint32]:
        """Return the label image of `window`: 0 outside every object, and the higher id where objects overlap."""
        labels = np.zeros(window.shape, np.uint32)
        for instance_id, instance in enumerate(self.objects, 1):
            if (overlap := instance.box.clip_to(window)).area:
                mask = instance.mask[overlap.to_relative(instance.box).slices]
                labels[overlap.to_relative(window).slices][mask] = instance_id
        return labels
