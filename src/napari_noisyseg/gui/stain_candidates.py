"""One image segmented as each stain, from which the user chooses when its colours do not settle the stain."""

__lazy_modules__ = ["scipy.ndimage"]

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import ImageColor
from scipy.ndimage import uniform_filter

from napari_noisyseg.arrays import Rgb
from napari_noisyseg.classes import FIBROSIS
from napari_noisyseg.errors import NoisysegError, SlideError
from napari_noisyseg.pipeline.analysis import AnnotatedImage
from napari_noisyseg.pipeline.estimation import create_reference_model, sample_slide
from napari_noisyseg.pipeline.preview import infer_next_metadata, preview_labels
from napari_noisyseg.preprocessing.reader import SlideReader
from napari_noisyseg.progress import Job, wrap_subjob
from napari_noisyseg.project.image import ProjectImage
from napari_noisyseg.project.project import Project
from napari_noisyseg.registry import STAINS
from napari_noisyseg.settings import Settings
from napari_noisyseg.tiling import Window

_THUMBNAIL_RADIUS = 320
"""In model pixels."""
_MASK_OPACITY = 0.65


class StainCandidate(NamedTuple):
    """The result of the reference network of `stain`."""

    stain: str
    thumbnail: Rgb
    """A window of tissue, with the pixels that are labelled fibrosis tinted."""
    fibrosis_percent: float | None
    """Provisional, and of the whole image. None if no tissue was found."""


class StainQuestion(NamedTuple):
    candidates: Sequence[StainCandidate]
    resume_action: Callable[[], object]
    """Repeats the action that raised `UnknownStainError`."""


def compute_stain_candidates(project: Project, images: Sequence[ProjectImage]) -> Job[tuple[str, list[StainCandidate]]]:
    """Return the name of the first of `images` that has readable tissue, and its candidate for each stain."""
    # The stain check would refuse the less probable candidate.
    settings = project.settings.replace_fields(check_stain=False)
    tint = ImageColor.getrgb(project.colours[FIBROSIS - 1])[:3]
    for image in images:
        try:
            annotated = image.open(settings.pixel_size)
            reader = yield from annotated.analyse_unadapted(infer_next_metadata(annotated, None, settings))
        except SlideError:
            continue  # The same error is reported when the image is measured.
        if reader.analysis.stain_statistics.has_tissue:
            view, candidates = _find_tissue_window(reader), []
            for index, stain in enumerate(STAINS):
                job = _compute_candidate(annotated, reader, view, settings.replace_fields(stain=stain), tint)
                candidates.append((yield from wrap_subjob(job, "Comparing the stains", index, len(STAINS))))
            return image.name, candidates
    raise NoisysegError("The stain is in doubt, and no image has tissue to show. Choose the stain in the Slide step.")


def _find_tissue_window(reader: SlideReader) -> Window:
    """Return the level-0 window of the thumbnail's size whose tissue varies most in colour, and so shows both dyes."""
    tissue_map, radius = reader.analysis.tissue_map, round(_THUMBNAIL_RADIUS * reader.scale)
    size = max(round(2 * radius / tissue_map.overview_scale), 1)
    redness = reader.overview[..., 0].astype(np.float32) - reader.overview[..., 1]
    coverage, first_moment, second_moment = (
        uniform_filter(tissue_map.stained_mask * redness**power, size, mode="constant") for power in range(3)
    )
    # This is the variance within the tissue, times the square of its coverage.
    scores = coverage * second_moment - first_moment**2
    row, column = (int(index * tissue_map.overview_scale) for index in np.unravel_index(scores.argmax(), scores.shape))
    (height, width), side = reader.slide.shape, 2 * radius
    top, left = max(min(row - radius, height - side), 0), max(min(column - radius, width - side), 0)
    return Window(top, left, min(top + side, height), min(left + side, width))


def _compute_candidate(
    image: AnnotatedImage, reader: SlideReader, view: Window, settings: Settings, tint: Sequence[int]
) -> Job[StainCandidate]:
    assert settings.stain is not None
    model = yield from create_reference_model(image, settings)
    patch = yield from preview_labels(image, model, settings, view)
    thumbnail, is_fibrosis = reader.read_window(patch.window).copy(), patch.values == FIBROSIS
    thumbnail[is_fibrosis] = (1 - _MASK_OPACITY) * thumbnail[is_fibrosis] + np.multiply(_MASK_OPACITY, tint)
    sample = yield from sample_slide(image, model, settings)
    return StainCandidate(settings.stain, thumbnail, sample.compute_estimate().fibrosis_percent)
