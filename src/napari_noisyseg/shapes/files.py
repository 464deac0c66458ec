"""Annotation files. Importing this module does not load shapely; reading or writing one does."""

import struct
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from gzip import BadGzipFile
from pathlib import Path
from zipfile import BadZipFile

from napari_noisyseg.errors import SlideError
from napari_noisyseg.shapes.exclusions import is_exclusion_label
from napari_noisyseg.shapes.limits import UnusableContentError
from napari_noisyseg.shapes.notes import Note
from napari_noisyseg.shapes.shape import Shape
from napari_noisyseg.slides.slide import SlideHeader

SHAPE_SUFFIXES = (".geojson", ".json", ".xml", ".roi", ".zip", ".ndpa", ".gz")
OVERLAY_SUFFIXES = (".tif", ".tiff")
"""Images in which ImageJ can save ROIs."""
_FORMAT_NAMES = {
    ".xml": "ImageScope XML or ASAP XML",
    ".ndpa": "NDPA",
    ".zip": "zipped ImageJ ROIs or GeoJSON",
    **dict.fromkeys((".roi", *OVERLAY_SUFFIXES), "ImageJ ROIs"),
}
_PARSE_ERRORS = (
    *(ValueError, TypeError, LookupError, OverflowError, SyntaxError, struct.error),
    *(BadZipFile, BadGzipFile, zlib.error, EOFError, RuntimeError),  # zipfile raises the last for an encrypted entry.
)
_MAX_OUTSIDE_FRACTION = 0.25


def read_shapes(
    path: Path, image: Path | None = None, header: SlideHeader | None = None
) -> tuple[list[Shape], list[str]]:
    """Return the shapes in `path`, in finest-level pixels, and notes on what was skipped or is in doubt.

    Args:
        path: An annotation file, or a TIFF with an ImageJ overlay.
        image: The file that was annotated. Every format but GeoJSON takes its coordinate system from it.
        header: The image as it is measured. Shapes that extend far beyond it are named in a note, and its pixel
            size applies if `image` states none.

    Raises:
        SlideError: `path` is unreadable, exceeds a limit, or has an exclusion that cannot be applied.
    """
    from napari_noisyseg.shapes.parsing import parse_file

    if path.suffix.lower() not in SHAPE_SUFFIXES + OVERLAY_SUFFIXES:
        raise SlideError(f"{path} is not an annotation file. Export it as GeoJSON, ImageJ ROIs or XML.")
    try:
        items = list(parse_file(path, image, header.microns_per_pixel if header else None))
    except UnusableContentError as error:
        raise SlideError(f"{path} cannot be used: {error}.") from error
    except _PARSE_ERRORS as error:
        format_name = _FORMAT_NAMES.get(path.suffix.lower(), "GeoJSON")
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise SlideError(f"{path} cannot be read as {format_name}: {cause}. Export it again.") from error
    except OSError as error:
        raise SlideError(f"{error.filename or path} cannot be read: {error.strerror}.") from error
    shapes = [item for item in items if isinstance(item, Shape)]
    texts = Counter(item.text for item in items if isinstance(item, Note))
    texts.update(_describe_overhanging_shapes(shapes, header.shape) if header else ())
    if not items and path.suffix.lower() in OVERLAY_SUFFIXES:
        raise SlideError(f"{path} has no ImageJ overlay. Give a file of outlines.")
    return shapes, [f"{path.name}: {text}{f' ({count} times)' if count > 1 else ''}" for text, count in texts.items()]


def _describe_overhanging_shapes(shapes: Sequence[Shape], image_shape: tuple[int, int]) -> Iterator[str]:
    """Describe each of `shapes` that is partly on the image and largely off it. Flags cover those wholly off it."""
    import shapely

    height, width = image_shape
    frame = shapely.box(0, 0, width, height)
    for shape in shapes:
        left, top, right, bottom = shape.bounds
        if min(left, top, width - right, height - bottom) < 0 and frame.intersects(shape.geometry.envelope):
            outside_fraction = 1 - shape.geometry.intersection(frame).area / shape.geometry.area
            if outside_fraction > _MAX_OUTSIDE_FRACTION:
                subject = f'"{shape.name or shape.label}"' if shape.name or shape.label else "an outline"
                yield (
                    f"over {_MAX_OUTSIDE_FRACTION:.0%} of {subject} lies off the image, which is {width:,} × "
                    f"{height:,} pixels: check that it was drawn on this image, at full resolution"
                )


def has_overlay(path: Path) -> bool:
    """Return whether `path` is a readable TIFF in which ImageJ saved ROIs."""
    if path.suffix.lower() not in OVERLAY_SUFFIXES:
        return False
    from napari_noisyseg.shapes.overlay import read_tiff_rois

    try:
        return bool(read_tiff_rois(path))
    except (OSError, *_PARSE_ERRORS):
        return False  # Opening it as an image reports the cause.


def read_overlay_exclusions(image: Path, used_shapes: Collection[Shape] = ()) -> tuple[list[Shape], list[str]]:
    """Return the exclusions that ImageJ saved inside the file `image`, and a note that names its other outlines.

    Those in `used_shapes` are not named. Raises SlideError as `read_shapes` does.
    """
    shapes = read_shapes(image, image)[0] if has_overlay(image) else []
    unused_shapes = [shape for shape in shapes if not (is_exclusion_label(shape.label) or shape in used_shapes)]
    other_names = sorted({f'"{shape.name or "unnamed"}"' for shape in unused_shapes})
    names_text = ", ".join(other_names[:5]) + (f" and {len(other_names) - 5} more" if len(other_names) > 5 else "")
    note = f"{image.name}: left out {names_text} in its ImageJ overlay: to measure them, give the image as regions too"
    return [shape for shape in shapes if is_exclusion_label(shape.label)], [note] if other_names else []


def write_shapes(path: Path, shapes: Iterable[Shape], colours: Mapping[str, str] | None = None) -> None:
    """Write `shapes` to `path` as QuPath GeoJSON. `colours` maps class names to `#rrggbb`."""
    from napari_noisyseg.shapes.geojson import open_feature_writer

    with open_feature_writer(path, colours or {}) as write_shape:
        for shape in shapes:
            write_shape(shape)
