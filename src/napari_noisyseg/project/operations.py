"""Pipeline jobs on a project's images. They modify the project and the image that they are given."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from napari_noisyseg.arrays import Sliceable
from napari_noisyseg.atomic import write_atomically
from napari_noisyseg.inference.prediction import Prediction
from napari_noisyseg.masks.label_images import read_label_image
from napari_noisyseg.masks.store import MaskStore, open_mask
from napari_noisyseg.masks.writing import MASK_SUFFIXES, write_mask
from napari_noisyseg.models.model import Model
from napari_noisyseg.pipeline.analysis import AnnotatedImage
from napari_noisyseg.pipeline.call_settings import merge_call_settings
from napari_noisyseg.pipeline.measurement import get_classes_at_points, measure_prediction
from napari_noisyseg.pipeline.segmentation import TileRunner, segment_image
from napari_noisyseg.pipeline.training import train_model
from napari_noisyseg.progress import Job, Progress, run_to_completion
from napari_noisyseg.project.image import LazyImage, ProjectImage, cache_images
from napari_noisyseg.project.model_reuse import describe_training
from napari_noisyseg.project.paths import is_present
from napari_noisyseg.project.project import Project
from napari_noisyseg.project.provenance import ImageResult, compute_content_fingerprint
from napari_noisyseg.project.relinking import follow_renamed_images
from napari_noisyseg.project.storage.run_directory import get_result_file_name
from napari_noisyseg.report.overlays import create_thumbnails, write_overlay
from napari_noisyseg.slides.opening import open_slide
from napari_noisyseg.slides.overview import build_display_levels
from napari_noisyseg.slides.slide import Slide

MAX_PNG_PIXELS = 64_000_000
"""Up to this size a mask is held in memory, and is written as a PNG by default."""


def is_large_slide(slide: Slide) -> bool:
    """Return whether segmenting all of `slide` takes long enough to be a separate step."""
    return slide.pixel_count > MAX_PNG_PIXELS


def train_project(
    project: Project,
    *,
    initial_model: Model | None = None,
    device: str | None = None,
    use_configured_steps: bool = True,
) -> Job[None]:
    """Train a model on the images of `project`, and make it the project's model.

    Args:
        initial_model: A model to update, instead of training from scratch.
        device: Overrides `settings.device`.
        use_configured_steps: If false, ignore `settings.steps` and use the default step count.
    """
    for image in project.images:
        if not image.fingerprint:
            image.refresh_fingerprint()
    settings, digests = project.settings, describe_training(project, initial_model)
    images = [LazyImage(image, settings.pixel_size) for image in project.images]
    step_count = settings.steps if use_configured_steps else None
    settings = settings.replace_fields(device=device or settings.device, steps=step_count)
    with cache_images([image for image in project.images if image.slide_cache is None]):
        project.set_model((yield from train_model(images, settings, initial_model=initial_model)), digests)


def open_for_display(project: Project, image: ProjectImage) -> Job[list[Sliceable]]:
    """Open `image` and any current saved mask. Return its pyramid levels, or [] if its file is missing."""
    yield Progress(f"Opening {image.name}", 0, 1)
    run_to_completion(follow_renamed_images(project, [image]))
    if image.is_missing and image.slide is None:
        return []
    if image.slide is None and image.path:
        image.slide, image.analyses = open_slide(image.path, scan=image.scan_index), {}
    assert image.slide is not None
    levels = yield from build_display_levels(image.slide)
    if image.prediction is None and project.is_mask_current(image):
        image.prediction = yield from _load_prediction(project, image, image.open(project.settings.pixel_size))
    return levels


def open_saved_mask(project: Project, result: ImageResult, microns_per_pixel: float | None) -> MaskStore | None:
    """Open the first intact raster mask of `result`, or return None if it has none."""
    paths = [path for name, path in result.find_intact_masks().items() if not name.endswith(".geojson")]
    return open_mask(paths[0], project.schema.names, project.mask_colours, microns_per_pixel) if paths else None


def _load_prediction(project: Project, image: ProjectImage, annotated: AnnotatedImage) -> Job[Prediction | None]:
    model, result = project.model, image.result
    assert model is not None and result is not None
    if (mask := open_saved_mask(project, result, annotated.slide.microns_per_pixel)) is None:
        return None
    reader, settings = (yield from annotated.analyse(model.card)), merge_call_settings(model, project.settings)
    counts, flags = np.array(result.counts), tuple(result.flags)
    return Prediction(project.model_id, settings, image.annotations, reader, mask, counts, flags)


def measure_image(
    project: Project,
    image: ProjectImage,
    *,
    include_score: bool = False,
    scratch_directory: Path | None = None,
    tile_runner: TileRunner | None = None,
) -> Job[None]:
    """Give `image` a current result and prediction, segmenting it only if it has no current mask.

    Args:
        include_score: Whether to compute the unsupervised score.
        scratch_directory: Where to store a new mask; None holds it in memory.
        tile_runner: Segments the tiles elsewhere, such as on a cluster.
    """
    assert project.model is not None
    if not image.fingerprint:
        image.refresh_fingerprint()
    annotated, prediction, mask_fields = image.open(project.settings.pixel_size), None, {}
    if project.is_mask_current(image):
        prediction = image.prediction or (yield from _load_prediction(project, image, annotated))
    if prediction and image.result:
        mask_fields = image.result.model_dump(include={"mask_fingerprints", "thumbnail", "overlay_thumbnail"})
        mask_fields["directory"] = image.result.directory
    if prediction is None:
        prediction = yield from segment_image(
            annotated,
            project.model,
            project.settings,
            mask_directory=scratch_directory,
            colours=project.mask_colours,
            previous_prediction=image.prediction,
            tile_runner=tile_runner,
        )
        project.refresh_model_id()
    reader = replace(prediction.reader, slide=annotated.slide)
    prediction = replace(prediction, annotations=annotated.annotations, reader=reader)
    rows, region_flags = yield from measure_prediction(
        prediction,
        project.model,
        annotated.annotations,
        compartments=project.compartments,
        point_counts=image.point_counts,
        domain_digest=image.domain_digest,
        truth=read_label_image(image.truth_path) if image.truth_path and is_present(image.truth_path) else None,
        include_score=include_score,
    )
    image.result = ImageResult(
        provenance=project.compute_provenance(image),
        rows=rows,
        point_class_ids=get_classes_at_points(image.study_points, prediction, project.compartments),
        region_flags=region_flags,
        flags=list(prediction.flags),
        counts=prediction.tile_counts.tolist(),
        **mask_fields,
    )
    image.prediction, image.error = prediction, ""


def get_mask_file_names(
    stem: str, formats: Sequence[str], pixel_count: int, *, include_geojson: bool = False
) -> dict[str, str]:
    """Return each mask's format by file name. Empty `formats` means PNG, or OME-Zarr for a large `pixel_count`."""
    formats = formats or ["png" if pixel_count <= MAX_PNG_PIXELS else "ome-zarr"]
    formats = [*formats, "geojson"] if include_geojson else formats
    return {f"masks/{stem}{MASK_SUFFIXES[name]}": name for name in formats if name != "none"}


def write_masks(
    image: ProjectImage, directory: Path, formats: dict[str, str], colours: Sequence[str], *, move: bool = False
) -> Job[None]:
    """Write the mask of `image` to each file name in `formats`. With `move`, an on-disk mask is moved, not copied."""
    assert image.prediction is not None and image.result is not None
    mask = image.prediction.mask
    mask.colours = tuple(colours)
    thumbnail, overlay = create_thumbnails(image.prediction)
    for name, mask_format in sorted(formats.items(), key=lambda item: item[1] == "ome-zarr"):
        if mask_format == "ome-zarr" and move and mask.directory:
            mask.move_directory(directory / name)
        else:
            yield from write_mask(mask, directory / name, mask_format)
    fingerprints = {name: compute_content_fingerprint(directory / name) for name in formats}
    image.result = image.result.replace_fields(
        mask_fingerprints=fingerprints, thumbnail=thumbnail, overlay_thumbnail=overlay, directory=directory
    )


def get_overlay_file_name(stem: str) -> str:
    """Return the overlay's path in a run directory, for the image with `stem`."""
    return f"overlays/{stem}.jpg"


def find_overlay(image: ProjectImage, directories: Iterable[Path | None]) -> Path | None:
    """Return the first overlay in `directories` whose fingerprint matches the result of `image`."""
    expected = image.result.overlay_fingerprint if image.result else ""
    paths = (directory / get_overlay_file_name(image.stem) for directory in directories if directory and expected)
    return next((path for path in paths if path.exists() and compute_content_fingerprint(path) == expected), None)


def write_image_overlay(project: Project, image: ProjectImage, directory: Path) -> Job[Path]:
    """Write the overlay of `image` under `directory`, record its fingerprint, and return its path."""
    assert image.prediction is not None and image.result is not None
    path, slide = directory / get_overlay_file_name(image.stem), image.open(project.settings.pixel_size).slide
    prediction = replace(image.prediction, reader=replace(image.prediction.reader, slide=slide))
    yield from write_overlay(path, prediction, project.compartments, project.mask_colours)
    image.result = image.result.replace_fields(overlay_fingerprint=compute_content_fingerprint(path))
    return path


def write_result(result: ImageResult, directory: Path, stem: str) -> Path:
    """Write `result` under `directory` for the image with `stem`, and return its path."""
    with write_atomically(path := directory / get_result_file_name(stem)) as temporary_path:
        temporary_path.write_text(result.model_dump_json(), "utf-8")
    return path
