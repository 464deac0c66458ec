"""The public Python API. An invalid argument or input file raises `NoisysegError`."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, TypedDict, Unpack

import numpy as np

from napari_noisyseg.arrays import Sliceable
from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.labels.annotations import Annotations
from napari_noisyseg.masks.ids import to_class_ids
from napari_noisyseg.masks.label_images import read_label_image
from napari_noisyseg.measurements.compartments import NO_PIXEL_SIZE_MESSAGE, Compartments
from napari_noisyseg.measurements.design import ComparisonDesign
from napari_noisyseg.measurements.points import SKIPPED
from napari_noisyseg.models.model import Model, load_model
from napari_noisyseg.networks.devices import restore_thread_count
from napari_noisyseg.pipeline import segmentation, training
from napari_noisyseg.pipeline.analysis import AnnotatedImage, ImageSource
from napari_noisyseg.pipeline.call_settings import resolve_settings
from napari_noisyseg.pipeline.estimation import Estimate, create_reference_model, sample_slide
from napari_noisyseg.pipeline.flagging import get_unused_label_flags
from napari_noisyseg.progress import run_to_completion
from napari_noisyseg.project.counting import Question, open_count_session
from napari_noisyseg.project.image import LazyImage, ProjectImage
from napari_noisyseg.project.relinking import relink_images
from napari_noisyseg.project.request import RunRequest, run_request
from napari_noisyseg.project.storage.loading import open_project
from napari_noisyseg.project.storage.run_directory import RunDirectory
from napari_noisyseg.project.storage.saving import save_project
from napari_noisyseg.project.study import Study
from napari_noisyseg.segmentation import FilePath, ProgressCallback, Segmentation
from napari_noisyseg.settings import RUNTIME_SETTINGS, Settings
from napari_noisyseg.shapes.files import SHAPE_SUFFIXES, read_overlay_exclusions, read_shapes
from napari_noisyseg.shapes.shape import Shape
from napari_noisyseg.slides.opening import create_slide_from_arrays, open_slide
from napari_noisyseg.slides.slide import Slide

type ImageLike = FilePath | Sliceable | Slide | AnnotatedImage
type ShapesLike = FilePath | Sequence[Shape]


class Choices(TypedDict, total=False):
    """The keyword options that affect a result. `Settings` defines their defaults."""

    method: str
    """antn, ntn, unet, rlr, rslr, lr or slr; or a source alone: kmeans, otsu or stain."""
    stain: str | None
    """masson or sirius-red; None detects it from the images."""
    classes: Sequence[str]
    """Numbered from 1. In a list that begins `NAME, fibrosis, other`, the first is the organ's own tissue."""
    roles: bool
    """False disables those roles, even for such a list."""
    sources: Sequence[str] | None
    """The built-in sources to learn from."""
    outside: str | None
    """The class of everything outside the boxes, where they enclose their class."""
    pixel_size: float | None
    """In µm; overrides the file's."""
    resolution: float | None
    """The pixel size to train at, in µm."""
    seed: int
    device: str
    """auto, cpu, cuda or mps."""
    recipe: str
    """default, or thesis for the published network and schedule."""
    steps: int | None
    """Training steps of a network."""
    reference: bool
    """Whether ANTN starts from the stain's reference network."""
    features: str
    """The input features of a regression: auto, colour, context or hsv."""
    reinhard: bool
    """Whether colours are first normalised by Reinhard's method."""
    check_stain: bool
    """Whether an image of another stain is refused."""


def annotate(
    image: ImageLike,
    *,
    boxes: ShapesLike = (),
    strokes: ShapesLike | Sliceable = (),
    regions: ShapesLike = (),
    labels: Mapping[str, FilePath | Sliceable] | None = None,
    pixel_size: float | None = None,
) -> AnnotatedImage:
    """Attach annotations to an image, for `train` and `segment`.

    Args:
        image: A path, a (height, width, 3) array, a list of arrays that are a pyramid, or an opened slide.
        boxes: Outlines that are mostly of their class, as `Shape` objects or a file of outlines.
        strokes: Outlines that are surely of their class, or a sparse label image.
        regions: Outlines to measure by name. Those whose class is `exclude` are left out.
        labels: Noisy label images by name, of the image's size. Values are class numbers, and 0 is unlabelled.
        pixel_size: In µm; overrides the file's.
    """
    slide, load_warnings = _open_image(image, pixel_size).slide, list[str]()

    def load_shapes(kind: str, shapes: Any) -> tuple[Shape, ...]:
        if isinstance(shapes, str | PathLike):
            shapes, messages = read_shapes(Path(shapes), slide.path, slide.header)
            load_warnings.extend(f"{kind}: {message}" for message in messages)
        if not all(isinstance(shape, Shape) and shape.geometry.area for shape in shapes):
            raise NoisysegError(f'Each of {kind} must be a Shape with an area, such as Shape(polygon, "fibrosis").')
        return tuple(shapes)

    is_file = isinstance(strokes, str | PathLike)
    has_shapes = Path(strokes).suffix.lower() in SHAPE_SUFFIXES if is_file else isinstance(strokes, Sequence)  # type: ignore[arg-type]
    box_shapes, region_shapes = load_shapes("boxes", boxes), load_shapes("regions", regions)
    stroke_shapes = load_shapes("strokes", strokes) if has_shapes else ()
    overlay = _read_overlay(slide, {*region_shapes, *box_shapes})
    annotations = Annotations(
        boxes=box_shapes,
        strokes=stroke_shapes,
        regions=(*region_shapes, *overlay.regions),
        stroke_image=None if has_shapes else _load_labels(strokes, "strokes"),  # type: ignore[arg-type]
        label_images={name: _load_labels(source, name) for name, source in (labels or {}).items()},
        load_warnings=(*load_warnings, *overlay.load_warnings),
    )
    return AnnotatedImage(slide, annotations)


@restore_thread_count()
def train(
    images: ImageLike | Sequence[ImageLike],
    *,
    update: Model | FilePath | None = None,
    progress: ProgressCallback = None,
    **choices: Unpack[Choices],
) -> Model:
    """Train one model on `images`. Warn of each excluded image, such as one of another stain.

    Args:
        images: Paths, arrays, opened slides, or what `annotate` returns.
        update: A model to fine-tune, for example after adding strokes.
        progress: Called with each step's `stage`, `done` and `total`.
        **choices: The keys of `Choices`.
    """
    initial_model = _resolve_model(update)
    settings = resolve_settings(choices, initial_model=initial_model)
    image_list: Sequence[Any] = images if isinstance(images, list | tuple) else [images]
    if not image_list:
        raise NoisysegError(f"There are no images to train on: images={images!r}.")
    sources = [_create_image_source(image, settings.pixel_size) for image in image_list]
    model = run_to_completion(training.train_model(sources, settings, initial_model=initial_model), progress)
    for name, reason in model.card.excluded_images.items():
        warnings.warn(f"{name} was left out of training. {reason}", stacklevel=3)
    return model


@restore_thread_count()
def estimate(image: ImageLike, model: Model | FilePath | None = None, **choices: Unpack[Choices]) -> Estimate:
    """Estimate the fibrosis percentage from a sample of small tiles, in a second or two and without training.

    Args:
        image: A path, an array, an opened slide, or what `annotate` returns.
        model: A model or its file. By default, the shipped network for the image's stain.
        **choices: The keys of `Choices`. Without a model, only the stain, its check and the sizes apply.
    """
    annotated, model = _open_image(image, choices.get("pixel_size")), _resolve_model(model)
    if model is None and (unused := set(choices) - {"stain", "check_stain", "pixel_size", "resolution"}):
        raise NoisysegError(f"estimate() does not train, so it cannot use {', '.join(sorted(unused))}.")
    settings = resolve_settings(choices, model=model, has_boxes=bool(annotated.annotations.boxes))
    model = model or run_to_completion(create_reference_model(annotated, settings))
    result = run_to_completion(sample_slide(annotated, model, settings)).compute_estimate()
    flags = get_unused_label_flags(model.card, annotated.annotations, settings)
    return replace(result, flags=(*result.flags, *(flag.format_message() for flag in flags)))


@restore_thread_count()
def segment(
    image: ImageLike,
    model: Model | FilePath | None = None,
    *,
    trim: float = 0,
    progress: ProgressCallback = None,
    **choices: Unpack[Choices],
) -> Segmentation:
    """Segment and measure one image.

    Args:
        image: A path, an array, an opened slide, or what `annotate` returns.
        model: A model or its file. Without one, a model is trained on this image first.
        trim: The outer µm of each section to leave out of every row, and to measure as the row `rim`.
        progress: Called with each step's `stage`, `done` and `total`.
        **choices: The keys of `Choices`. One that contradicts `model` is an error.
    """
    annotated, compartments = _open_image(image, choices.get("pixel_size")), Compartments(trim)
    if trim and not annotated.slide.microns_per_pixel:
        raise NoisysegError(NO_PIXEL_SIZE_MESSAGE)
    fitted_model = _resolve_model(model) or train(annotated, progress=progress, **choices)
    options = choices if model else {name: value for name, value in choices.items() if name in RUNTIME_SETTINGS}
    settings = resolve_settings(options, model=fitted_model, has_boxes=bool(annotated.annotations.boxes))
    prediction = run_to_completion(segmentation.segment_image(annotated, fitted_model, settings), progress)
    return Segmentation(prediction, fitted_model, [], compartments).measured(progress)


@restore_thread_count()
def run(
    images: FilePath | Sequence[FilePath],
    out: FilePath,
    *,
    model: Model | FilePath | None = None,
    update: Model | FilePath | None = None,
    retrain: bool = False,
    labels: Mapping[str, FilePath] | None = None,
    boxes: FilePath | None = None,
    strokes: FilePath | None = None,
    regions: FilePath | None = None,
    drawn: FilePath | None = None,
    truth: FilePath | None = None,
    sheet: FilePath | None = None,
    versus: str | None = None,
    compare: Sequence[tuple[str, str]] = (),
    rank_test: bool = False,
    primary: str | None = None,
    primary_region: str | None = None,
    trim: float | None = None,
    vessels: bool = False,
    sections: bool = False,
    overlays: bool = False,
    masks: str | Sequence[str] = (),
    scheduler: str | None = None,
    score: bool = False,
    progress: ProgressCallback = None,
    **choices: Unpack[Choices],
) -> Study:
    """Train one model, segment and measure each image, and write a run directory, as `noisyseg run` does.

    Args:
        images: Files, or directories to search.
        out: The run directory. The same call again resumes it, and results that are replaced go into its history.
        model: A model to apply, instead of training one.
        update: A model to fine-tune.
        retrain: Whether to train even if the model in `out` is still valid, as it is when images were only added.
        labels: Directories of noisy label images, by name. In every input directory, a file has its image's stem.
        boxes: A directory of rough boxes.
        strokes: A directory of trusted strokes.
        regions: A directory of regions to measure or to exclude.
        drawn: Another run directory, whose annotations and settings to use.
        truth: A directory of reference masks to score against.
        sheet: A CSV or xlsx file with each image's subject and group.
        versus: The group that the others are compared with. By default, the sheet's first.
        compare: The (reference, group) pairs to compare, instead of every group with `versus`.
        rank_test: Whether to report rank tests as well.
        primary: The column that has its own family in Holm's correction. By default, the headline result.
        primary_region: The region of that family. By default, the whole tissue.
        trim: The outer µm of each section to leave out of every row, and to measure as the row `rim`.
        vessels: Whether to find vessels, and measure them as a region.
        sections: Whether to measure each separate section on a slide as a region.
        overlays: Whether to draw each image with its mask and a scale bar.
        masks: png, ome-zarr, ome-tiff, geojson or none.
        scheduler: The address of a running dask scheduler.
        score: Whether to add the thesis's unsupervised score.
        progress: Called with each step's `stage`, `done` and `total`.
        **choices: The keys of `Choices`.
    """
    if not all(isinstance(pair, tuple | list) and [type(name) for name in pair] == [str, str] for pair in compare):
        raise NoisysegError(f'compare={compare!r} must be a list of pairs of groups, such as [("wt", "mdx")].')
    design = ComparisonDesign(
        pairs=tuple(compare), uses_rank_test=rank_test, primary_measure=primary, primary_region=primary_region
    )
    request = RunRequest(
        images=[Path(path) for path in ([images] if isinstance(images, str | PathLike) else images)],
        output_directory=Path(out),
        choices=choices,
        model=_resolve_model(model),
        initial_model=_resolve_model(update),
        should_retrain=retrain,
        labels={name: Path(directory) for name, directory in (labels or {}).items()},
        boxes=_to_path(boxes),
        strokes=_to_path(strokes),
        regions=_to_path(regions),
        source_run_directory=_to_path(drawn),
        truth=_to_path(truth),
        sheet=_to_path(sheet),
        mask_formats=[masks] if isinstance(masks, str) else masks,
        scheduler=scheduler,
        score=score,
        trim=trim,
        vessels=vessels,
        sections=sections,
        reference_group=versus,
        comparison_design=design,
        overlays=overlays,
    )
    return run_to_completion(run_request(request), progress)


@restore_thread_count()
def count_points(
    folder: FilePath,
    answer: Callable[[Question], str | None],
    *,
    points: int | None = None,
    progress: ProgressCallback = None,
) -> Study:
    """Run one blind point count for a study, and add each group's corrected mean to the run's tables.

    If `answer` raises, the answers so far are saved, and the same call resumes the count.

    Args:
        folder: A run directory that has a sample sheet.
        answer: Given a `Question`, returns the class at the middle pixel of its `picture`, or None to skip it.
        points: How many points to draw, or how many more. By default 150 a group, and at least 400, if there are none.
        progress: Called with each step's `stage`, `done` and `total`.
    """
    with open_count_session(Path(folder), points, progress) as session:
        while (question := session.get_question()) is not None:
            class_name = answer(question)
            session.record_answer(SKIPPED if class_name is None else session.project.settings.get_class_id(class_name))
    return Study.from_project(session.project, Path(folder).absolute())


def history(folder: FilePath) -> list[str]:
    """Return the earlier versions of the run in `folder`, newest first, each named by the time of its replacement."""
    return RunDirectory(Path(folder)).list_versions()


def go_back(folder: FilePath, version: str) -> None:
    """Restore `version`, one of `history(folder)`. The current version is added to the history."""
    RunDirectory(Path(folder)).restore_version(version)


def relink(folder: FilePath, image: str, path: FilePath) -> list[str]:
    """Update the paths of a run's moved images, and return the names of those that were found.

    Args:
        folder: The run directory.
        image: The name of one of its images, as in summary.csv.
        path: The new path of that image. The others are searched for at the same paths relative to it.
    """
    project, _ = run_to_completion(open_project(Path(folder)))
    if (match := next((item for item in project.images if item.name == image), None)) is None:
        raise NoisysegError(f"The run has no image named {image!r}.")
    relinked = relink_images(project, match, Path(path))
    run_to_completion(save_project(project, Path(folder)))
    return [item.name for item in relinked]


def _to_path(path: FilePath | None) -> Path | None:
    return None if path is None else Path(path)


def _resolve_model(model: Model | FilePath | None) -> Model | None:
    return load_model(model) if isinstance(model, str | PathLike) else model


def _open_image(image: ImageLike, pixel_size: float | None) -> AnnotatedImage:
    pixel_size = Settings(pixel_size=pixel_size).pixel_size
    if isinstance(image, str | PathLike):
        image = open_slide(image)
    elif not isinstance(image, AnnotatedImage | Slide):
        image = create_slide_from_arrays(image)
    if not isinstance(image, AnnotatedImage):
        image = AnnotatedImage(image, _read_overlay(image))
    if pixel_size:
        return replace(image, slide=replace(image.slide, microns_per_pixel=pixel_size), analysis_cache={})
    return image


def _read_overlay(slide: Slide, used_shapes: Collection[Shape] = ()) -> Annotations:
    """Return the exclusions in the file of `slide`, and a warning of its other outlines but for `used_shapes`."""
    shapes, messages = read_overlay_exclusions(slide.path, used_shapes) if slide.path else ([], [])
    return Annotations(regions=tuple(shapes), load_warnings=tuple(messages))


def _create_image_source(image: ImageLike, pixel_size: float | None) -> ImageSource:
    """Validate `image`. An open bitmap holds its pixels in memory, so a file is reopened only when it is needed."""
    annotated = _open_image(image, pixel_size)
    if not isinstance(image, str | PathLike):
        return annotated
    name = annotated.slide.name
    return LazyImage(ProjectImage(name, name, Path(image), annotations=annotated.annotations), pixel_size)


def _load_labels(labels: FilePath | Sliceable, name: str) -> Sliceable:
    if isinstance(labels, str | PathLike):
        return read_label_image(Path(labels))
    return to_class_ids(labels, Path(name)) if isinstance(labels, np.ndarray) else labels
