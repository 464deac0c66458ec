"""The checks that flag a result as possibly wrong, for the panel, the command and the API."""

from collections.abc import Sequence

from napari_noisyseg.flags import Flag, FlagCode
from napari_noisyseg.labels.annotations import Annotations, compute_bounding_window
from napari_noisyseg.models.metadata import ModelMetadata
from napari_noisyseg.models.model import Model
from napari_noisyseg.preprocessing.reader import SlideReader
from napari_noisyseg.registry import SOURCES
from napari_noisyseg.settings import Settings
from napari_noisyseg.shapes.shape import Shape
from napari_noisyseg.stains.statistics import StainStatistics
from napari_noisyseg.stains.validation import (
    compute_class_transmittance,
    compute_collagen_fraction,
    is_staining_outlier,
)
from napari_noisyseg.tiling import Window
from napari_noisyseg.training.dataset import BOX_SOURCE

_MAX_BLURRED_FRACTION = 0.2
"""Of the tissue. Sharp fields measure up to 0.1."""
_MAX_STAIN_UNCERTAINTY = 15
"""In percentage points of fibrosis."""
_MAX_FIXED_DYE_ERROR = 0.1
"""The difference in collagen fraction between a model's fixed dyes and those fitted to the slide."""


def get_prediction_flags(model: Model, reader: SlideReader) -> list[Flag]:
    """Return the flags for the scan, image quality and staining of the slide of `reader`, as `model` sees it."""
    metadata, analysis, flags = model.card, reader.analysis, []
    if unread_count := reader.slide.unread_scan_count:
        flags.append(Flag(FlagCode.UNREAD_SCANS, (unread_count + 1,)))
    calibration_differs = (reader.slide.microns_per_pixel is None) != (metadata.microns_per_pixel is None)
    if model.network is not None and (metadata.has_mixed_calibration or calibration_differs):
        flags.append(Flag(FlagCode.MIXED_CALIBRATION))
    if reader.scale < 0.6:
        flags.append(Flag(FlagCode.COARSE_SCAN))
    if analysis.quality.blurred_fraction > _MAX_BLURRED_FRACTION:
        flags.append(Flag(FlagCode.BLURRED, (round(100 * analysis.quality.blurred_fraction),)))
    if analysis.quality.has_folds:
        flags.append(Flag(FlagCode.FOLD))
    if analysis.quality.is_faded:
        flags.append(Flag(FlagCode.FADED))
    if analysis.colour_transform.is_trichrome:
        flags += _get_staining_flags(metadata, analysis.stain_statistics)
    return flags


def _get_staining_flags(metadata: ModelMetadata, statistics: StainStatistics) -> list[Flag]:
    stain, colours = metadata.settings.stain, (statistics.histogram, statistics.white_point)
    if stain is None or not statistics.has_tissue:
        return []
    dyes = metadata.get_dyes(statistics)
    slide_fraction = compute_collagen_fraction(*colours, statistics.get_dyes(stain))
    if abs(compute_collagen_fraction(*colours, dyes) - slide_fraction) > _MAX_FIXED_DYE_ERROR:
        return [Flag(FlagCode.FIXED_DYES_DIFFER)]
    if not metadata.is_adaptive and is_staining_outlier(
        compute_class_transmittance(*colours, dyes), metadata.dye_colours
    ):
        return [Flag(FlagCode.UNFAMILIAR_STAINING)]
    has_user_labels = bool(metadata.stroke_pixel_count or set(metadata.source_names) - set(SOURCES))
    if statistics.prediction.uncertainties[stain] > _MAX_STAIN_UNCERTAINTY and not has_user_labels:
        return [Flag(FlagCode.INSEPARABLE_DYES)]
    return []


def get_out_of_bounds_flags(annotations: Annotations, image_shape: tuple[int, int]) -> list[Flag]:
    """Flag `annotations` outside `image_shape`, as from wrong units. Named regions are flagged in their own rows."""
    shapes_by_kind = {"exclusions": annotations.exclusions, "boxes": annotations.boxes, "strokes": annotations.strokes}
    return [
        Flag(FlagCode.SHAPES_OUT_OF_BOUNDS, (count, kind))
        for kind, shapes in shapes_by_kind.items()
        if (count := count_out_of_bounds(shapes, image_shape))
    ]


def count_out_of_bounds(shapes: Sequence[Shape], image_shape: tuple[int, int]) -> int:
    """Return how many of `shapes` have a bounding box entirely outside an image of `image_shape`."""
    return sum(not compute_bounding_window(shape).clip_to(Window.from_shape(image_shape)).area for shape in shapes)


def get_unused_label_flags(metadata: ModelMetadata, annotations: Annotations, call_settings: Settings) -> list[Flag]:
    """Flag the `annotations` that do not affect the mask of the model with `metadata` under `call_settings`."""
    is_learned = {"boxes": BOX_SOURCE in metadata.source_names, "strokes": metadata.stroke_pixel_count > 0}
    # With `outside`, boxes clip the mask, whatever the model was trained on.
    shapes_by_kind = {"boxes": () if call_settings.outside else annotations.boxes, "strokes": annotations.strokes}
    if (digests := metadata.labelled_shape_digests) is None:
        unused = [kind for kind, shapes in shapes_by_kind.items() if shapes and not is_learned[kind]]
    else:
        unused = [kind for kind, shapes in shapes_by_kind.items() if {shape.digest for shape in shapes} - set(digests)]
    if annotations.stroke_image is not None and not is_learned["strokes"] and "strokes" not in unused:
        unused.append("strokes")
    unused += [f"{name} labels" for name in annotations.label_images if name not in metadata.source_names]
    return [Flag(FlagCode.UNUSED_LABELS, (tuple(unused),))] if unused else []
