"""A user's annotations of one image. A `window` lies on a grid whose pixel is `scale` finest pixels a side."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from napari_noisyseg.arrays import Array, Labels, Sliceable
from napari_noisyseg.classes import is_same_name
from napari_noisyseg.errors import SlideError
from napari_noisyseg.preprocessing.analysis import AnalysisOverrides
from napari_noisyseg.settings import Settings
from napari_noisyseg.shapes.exclusions import EXCLUDE_LABEL as EXCLUDE_LABEL
from napari_noisyseg.shapes.exclusions import GLASS_LABEL as GLASS_LABEL
from napari_noisyseg.shapes.exclusions import TISSUE_LABEL as TISSUE_LABEL
from napari_noisyseg.shapes.exclusions import is_exclusion_label, is_exclusion_name
from napari_noisyseg.shapes.raster import rasterise_geometry
from napari_noisyseg.shapes.shape import Shape
from napari_noisyseg.tiling import Window

SHAPE_KINDS = ("boxes", "strokes", "regions", "tiles")
LOAD_ERROR_PREFIX = "not measured, since its exclusions are unknown: "
"""Marks the load warning that stops an image. It is stored in run directories."""


def is_exclusion(region: Shape) -> bool:
    """Return whether the label or the name of `region` marks it as an exclusion."""
    return is_exclusion_label(region.label) or is_exclusion_name(region.name)


def is_override_region(region: Shape) -> bool:
    """Return whether `region` is labelled `GLASS_LABEL` or `TISSUE_LABEL`."""
    return region.label.strip().casefold() in (GLASS_LABEL, TISSUE_LABEL)


@dataclass(frozen=True, eq=False)
class Annotations:
    boxes: tuple[Shape, ...] = ()
    """Noisy labels: most pixels are of the box's class."""
    strokes: tuple[Shape, ...] = ()
    """Trusted labels: every pixel is of the stroke's class."""
    regions: tuple[Shape, ...] = ()
    """Measured by name, excluded, or used as overrides."""
    tiles: tuple[Shape, ...] = ()
    """The training areas. If empty, tiles are sampled across the tissue."""
    stroke_image: Sliceable | None = None
    """Strokes as a sparse label image, the size of the finest level."""
    label_images: Mapping[str, Sliceable] = field(default_factory=dict)
    """Further noisy sources, by name."""
    load_warnings: tuple[str, ...] = ()
    """Messages about file contents that could not be used."""

    @property
    def labelled_shapes(self) -> tuple[Shape, ...]:
        """The shapes that have a class."""
        return *self.boxes, *self.strokes

    def get_clipping_boxes(self, settings: Settings) -> tuple[str | None, tuple[Shape, ...]]:
        """Return `settings.outside` and the boxes if they clip the mask, else None and no boxes."""
        return (settings.outside, self.boxes) if settings.outside and self.boxes else (None, ())

    @cached_property
    def exclusions(self) -> tuple[Shape, ...]:
        return tuple(filter(is_exclusion, self.regions))

    @cached_property
    def override_regions(self) -> tuple[Shape, ...]:
        return tuple(filter(is_override_region, self.regions))

    @property
    def load_error(self) -> str | None:
        """Why a file that may hold exclusions could not be read, if one could not."""
        return next((warning for warning in self.load_warnings if warning.startswith(LOAD_ERROR_PREFIX)), None)

    @property
    def analysis_overrides(self) -> AnalysisOverrides:
        """Every analysis of the image needs these. Raises SlideError if there is a `load_error`."""
        if self.load_error:
            raise SlideError(self.load_error)
        glass, tissue = (
            [region for region in self.override_regions if is_same_name(region.label, label)]
            for label in (GLASS_LABEL, TISSUE_LABEL)
        )
        glass_window = compute_bounding_window(glass[-1]) if glass else None
        return AnalysisOverrides(self.rasterise_exclusions, partial(rasterise_shapes, tissue), glass_window)

    def rasterise_exclusions(self, window: Window, scale: float = 1) -> Array:
        """Return the boolean mask of the exclusions in `window`."""
        return rasterise_shapes(self.exclusions, window, scale)

    def rasterise_boxes(self, window: Window, scale: float, settings: Settings) -> Labels:
        """Return the boxes' class ids in `window`; elsewhere, the id of `settings.outside` or 0."""
        # Where boxes overlap, the smaller is the more specific, so it is painted last.
        labels = _rasterise_class_ids(sorted(self.boxes, key=lambda box: -box.geometry.area), window, scale, settings)
        if outside := self.get_clipping_boxes(settings)[0]:
            labels[labels == 0] = settings.get_class_id(outside)
        return labels

    def rasterise_strokes(self, window: Window, scale: float, settings: Settings) -> Labels:
        """Return the strokes' class ids in `window`, numbered by `settings`; 0 elsewhere."""
        labels = _rasterise_class_ids(self.strokes, window, scale, settings)
        if self.stroke_image is None:
            return labels
        return np.where(labels > 0, labels, sample_labels(self.stroke_image, window, scale))


def rasterise_shapes(shapes: Sequence[Shape], window: Window, scale: float = 1) -> Array:
    """Return the boolean mask of the union of `shapes` in `window`."""
    mask = np.zeros(window.shape, bool)
    for _, slices, shape_mask in _iter_shape_masks(shapes, window, scale):
        mask[slices] |= shape_mask
    return mask


def _iter_shape_masks(
    shapes: Sequence[Shape], window: Window, scale: float
) -> Iterator[tuple[Shape, tuple[slice, slice], Array]]:
    """Yield each of `shapes` that touches `window`, the slices of its crop in `window`, and its mask there."""
    top, left, bottom, right = (edge * scale for edge in window.expand(1))
    for shape in shapes:
        # This runs for every tile and shape, so the bounds test comes first.
        min_x, min_y, max_x, max_y = shape.bounds
        if min_x < right and max_x > left and min_y < bottom and max_y > top:
            crop = compute_bounding_window(shape, scale).clip_to(window)
            if crop.area:
                yield shape, crop.to_relative(window).slices, rasterise_geometry(shape.geometry, crop, scale)


def compute_bounding_window(shape: Shape, scale: float = 1) -> Window:
    """Return the smallest window that covers `shape` on the grid of `scale`."""
    left, top, right, bottom = shape.bounds
    return Window(top, left, bottom, right).rescale(1 / scale)  # type: ignore[arg-type]


def sample_labels(labels: Sliceable, window: Window, scale: float) -> Labels:
    """Return the value of the finest-level `labels` at the centre of each pixel of `window`."""
    rows, columns = (
        np.minimum(((np.arange(start, stop) + 0.5) * scale).astype(int), size - 1)
        for start, stop, size in zip(window[:2], window[2:], labels.shape, strict=True)
    )
    crop = np.asarray(labels[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1])
    return crop if scale == 1 else crop[rows - rows[0]][:, columns - columns[0]]


def _rasterise_class_ids(shapes: Sequence[Shape], window: Window, scale: float, settings: Settings) -> Labels:
    labels = np.zeros(window.shape, np.uint8)
    for shape, slices, mask in _iter_shape_masks(shapes, window, scale):
        labels[slices][mask] = settings.get_class_id(shape.label)
    return labels
