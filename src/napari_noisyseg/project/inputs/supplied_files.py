"""Annotations that come with an image: the files that a command's options name, and its own ImageJ overlay."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from napari_noisyseg.errors import SlideError
from napari_noisyseg.labels.annotations import LOAD_ERROR_PREFIX
from napari_noisyseg.labels.strokes import trace_strokes
from napari_noisyseg.masks.label_images import read_label_image
from napari_noisyseg.project.image import ProjectImage
from napari_noisyseg.project.storage.autosave import POINTS_KIND, read_point_counts
from napari_noisyseg.shapes.files import SHAPE_SUFFIXES, read_overlay_exclusions, read_shapes
from napari_noisyseg.shapes.shape import Shape
from napari_noisyseg.slides.opening import open_slide
from napari_noisyseg.slides.slide import SlideHeader


def load_supplied_file(
    image: ProjectImage, kind: str, path: Path, classes: tuple[str, ...], pixel_size: float | None = None
) -> None:
    """Add the shapes or point counts of `kind` in `path` to `image`.

    Unreadable regions stop `image` alone, when it is analysed. Any other kind raises, since images share a model.

    Args:
        classes: The names of a label image's values, from 1.
        pixel_size: The user's pixel size in µm, if any.
    """
    if kind == POINTS_KIND:
        image.add_point_counts(read_point_counts(path))
    elif kind == "strokes" and path.suffix.lower() not in SHAPE_SUFFIXES:
        image.add_supplied_shapes(kind, trace_strokes(read_label_image(path), classes))
    elif kind == "regions":
        with _record_load_error(image, path):
            _add_shapes(image, kind, *read_shapes(path, image.path, _read_header(image, pixel_size)))
    else:
        _add_shapes(image, kind, *read_shapes(path, image.path, _read_header(image, pixel_size)))


def load_overlay_exclusions(image: ProjectImage) -> None:
    """Add the exclusions that ImageJ saved inside the file of `image`. Call it after `load_supplied_file`."""
    if image.path:
        used_shapes = {*image.annotations.regions, *image.annotations.labelled_shapes}
        with _record_load_error(image, image.path):
            _add_shapes(image, "regions", *read_overlay_exclusions(image.path, used_shapes))


def _add_shapes(image: ProjectImage, kind: str, shapes: Sequence[Shape], warnings: Sequence[str]) -> None:
    image.add_supplied_shapes(kind, tuple(shapes))
    image.add_load_warnings(*(f"{kind}: {warning}" for warning in warnings))


def _read_header(image: ProjectImage, pixel_size: float | None) -> SlideHeader | None:
    with suppress(SlideError):  # The image's task reports the error in its row.
        if image.path:
            return open_slide(image.path, microns_per_pixel=pixel_size, scan=image.scan_index).header
    return None


@contextmanager
def _record_load_error(image: ProjectImage, path: Path) -> Iterator[None]:
    try:
        yield
    except SlideError as error:
        # Tables are shared, so the message names the file without its directory.
        image.add_load_warnings(LOAD_ERROR_PREFIX + str(error).replace(str(path), path.name))
