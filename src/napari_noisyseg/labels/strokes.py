"""Strokes as outlines along pixel edges, which are exact and stay small on a gigapixel slide."""

from collections.abc import Sequence

import numpy as np
import shapely

from napari_noisyseg.arrays import Labels, Sliceable
from napari_noisyseg.classes import is_same_name
from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.shapes.repair import repair_geometry
from napari_noisyseg.shapes.shape import Shape
from napari_noisyseg.shapes.tracing import trace_outlines
from napari_noisyseg.tiling import Window


def update_strokes(
    strokes: Sequence[Shape], before: Labels, after: Labels, window: Window, classes: Sequence[str]
) -> tuple[Shape, ...]:
    """Return `strokes` after `window` of the finest level changed from `before` to `after`: ids into `classes`."""
    changed = before != after
    rows, columns = np.flatnonzero(changed.any(1)), np.flatnonzero(changed.any(0))
    if not len(rows):
        return tuple(strokes)
    crop = np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    corner = window.top + int(rows[0]), window.left + int(columns[0])
    changed_outline = trace_outlines(changed[crop].view(np.uint8), *corner)[1]
    # napari's brush accepts any value. One that is not a class id erases.
    new_outlines = trace_outlines(after[crop] * (changed[crop] & (after[crop] <= len(classes))), *corner)
    updated_strokes = []
    for class_id, name in enumerate(classes, 1):
        old_outline = shapely.union_all([stroke.geometry for stroke in strokes if is_same_name(stroke.label, name)])
        outline = shapely.union_all([old_outline.difference(changed_outline), new_outlines.get(class_id)])
        if outline.area:
            updated_strokes.append(Shape(repair_geometry(outline), name))
    return tuple(updated_strokes)


def trace_strokes(image: Sliceable, classes: Sequence[str]) -> tuple[Shape, ...]:
    """Return the strokes in the sparse label `image`, whose values number `classes` from 1."""
    strokes, class_count = [], len(classes)
    for tile in Window.from_shape(image.shape).iter_tiles(2048):
        for class_id, outline in trace_outlines(np.asarray(image[tile.slices]), tile.top, tile.left).items():
            if class_id > class_count:
                raise NoisysegError(f"A stroke has the value {class_id}, but there are only {class_count} classes.")
            strokes.append(Shape(outline, classes[class_id - 1]))
    return tuple(strokes)
