"""Applying the images, files and settings of a call of `run` to the project in its run directory."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from napari_noisyseg.classes import get_default_colours
from napari_noisyseg.errors import NoisysegError, SlideError
from napari_noisyseg.labels.annotations import SHAPE_KINDS, Annotations
from napari_noisyseg.masks.label_images import read_label_image
from napari_noisyseg.masks.writing import check_mask_size
from napari_noisyseg.measurements.compartments import Compartments
from napari_noisyseg.measurements.design import DEFAULT_DESIGN, ComparisonDesign
from napari_noisyseg.models.model import Model
from napari_noisyseg.pipeline.analysis import AnnotatedImage
from napari_noisyseg.pipeline.call_settings import resolve_settings
from napari_noisyseg.progress import Job
from napari_noisyseg.project.annotation_merge import merge_annotations
from napari_noisyseg.project.identity import (
    AMBIGUOUS_COPY_WARNING,
    describe_files,
    find_ambiguous_matches,
    get_content_id,
    match_images,
)
from napari_noisyseg.project.image import ProjectImage
from napari_noisyseg.project.inputs.matching import (
    LABEL_FILE_SUFFIXES,
    find_unused_files,
    match_files,
    require_matching_files,
)
from napari_noisyseg.project.inputs.supplied_files import load_overlay_exclusions, load_supplied_file
from napari_noisyseg.project.paths import list_directory
from napari_noisyseg.project.project import IDENTITY_WARNINGS, Project
from napari_noisyseg.project.storage.autosave import POINTS_KIND, load_annotations
from napari_noisyseg.project.storage.loading import read_project
from napari_noisyseg.project.storage.run_directory import (
    ANNOTATIONS_DIRECTORY,
    APPLIED_MODEL_FILE,
    SUPPLIED_DIRECTORY,
    RunDirectory,
)
from napari_noisyseg.project.study import Study, StudyPlan, run_study
from napari_noisyseg.settings import Settings
from napari_noisyseg.shapes.files import SHAPE_SUFFIXES
from napari_noisyseg.slides.discovery import ImageFile, find_images, is_run_directory

_ANNOTATION_SETTINGS = {"classes", "roles", "outside", "pixel_size"}
"""The settings that determine what a run directory's annotations mean."""


@dataclass(frozen=True)
class RunRequest:
    """The options of `run`. `choices` are the settings that the caller gave."""

    images: Sequence[Path]
    output_directory: Path
    choices: Mapping[str, Any] = field(default_factory=dict)
    model: Model | None = None
    initial_model: Model | None = None
    should_retrain: bool = False
    labels: Mapping[str, Path] = field(default_factory=dict)
    boxes: Path | None = None
    strokes: Path | None = None
    regions: Path | None = None
    source_run_directory: Path | None = None
    truth: Path | None = None
    sheet: Path | None = None
    mask_formats: Sequence[str] = ()
    scheduler: str | None = None
    score: bool = False
    trim: float | None = None
    """In µm. None takes the value that was saved with the run's annotations, if there are any."""
    vessels: bool = False
    sections: bool = False
    reference_group: str | None = None
    comparison_design: ComparisonDesign = DEFAULT_DESIGN
    overlays: bool = False


def run_request(request: RunRequest) -> Job[Study]:
    """Load the project in `request.output_directory`, apply `request` to it, and run the study."""
    files = _find_and_check_images(request)
    run_directory = RunDirectory(request.output_directory)
    project, _ = yield from read_project(run_directory)
    project.notes, project.reference_group = [], request.reference_group
    project.writes_overlays, project.writes_geojson = request.overlays, False
    project.comparison_design = request.comparison_design
    _replace_images(project, files, run_directory)
    project.settings = _resolve_request_settings(request, project)
    project.compartments = Compartments(_resolve_trim(request, project), request.vessels, request.sections)
    project.colours = get_default_colours(len(project.settings.classes), project.colours)
    _load_supplied_files(request, project, files)
    project.samples, project.sheet_path, project.sheet_notes = None, None, []
    if request.sheet:
        project.load_sheet(request.sheet)
    if request.model and project.model and request.model.id == project.model.id:
        project.model = request.model
    elif request.model:
        project.set_model(request.model, project.compute_training_digests(), APPLIED_MODEL_FILE)
    plan = StudyPlan(
        should_train=not request.model,
        initial_model=request.initial_model,
        should_retrain=request.should_retrain,
        mask_formats=request.mask_formats,
        include_score=request.score,
        scheduler=request.scheduler,
        is_strict=True,
    )
    return (yield from run_study(project, request.output_directory, plan))


def _find_and_check_images(request: RunRequest) -> list[ImageFile]:
    for mask_format in (file_formats := set(request.mask_formats) - {"none"}):
        check_mask_size(mask_format, (0, 0))
    if "none" in request.mask_formats and file_formats:
        raise NoisysegError(f"The mask format 'none' cannot go with {min(file_formats)!r}. Choose one or the other.")
    if request.should_retrain and request.model:
        raise NoisysegError("retrain cannot go with model, which is applied as it is. Leave one of them out.")
    output_directory = request.output_directory
    files, root = find_images(request.images), output_directory.resolve()
    for path in (root, *(file.path.absolute() for file in files)):
        # Python decodes the bytes of another encoding as lone surrogates, which cannot be written to a table.
        if any("\ud800" <= character <= "\udfff" for character in str(path)):
            raise NoisysegError(f"The name {str(path)!a} is not in UTF-8. Rename it.")
    # `find_images` skips run directories, so a later search would miss any image inside this one.
    is_searched = any(root.is_relative_to(path.resolve()) for path in request.images)
    parents = [file.path.absolute().parent.resolve() for file in files]
    if root in parents or (is_searched and any(parent.is_relative_to(root) for parent in parents)):
        raise NoisysegError(f"{output_directory} holds images of this run. Give the results a folder of their own.")
    return files


def _replace_images(project: Project, files: Sequence[ImageFile], run_directory: RunDirectory) -> None:
    """Make `files` the images of `project`. Annotations follow an image's content, whatever its name or path."""
    known_images, annotations_directory = project.all_images, run_directory.root / ANNOTATIONS_DIRECTORY
    known_stems = {image.stem.casefold() for image in known_images}
    originals = {get_content_id(image): copy(image) for image in reversed(known_images) if image.has_annotations}
    matches = match_images(incoming_images := describe_files(files), known_images)
    for image in find_ambiguous_matches(matches):
        image.add_load_warnings(AMBIGUOUS_COPY_WARNING)
    images = []
    for incoming in incoming_images:
        image = matches.get(incoming, incoming)
        # Files from an earlier command's options apply to that command only. A new copy gets its original's shapes.
        source = (
            originals.get(get_content_id(incoming), incoming) if image is incoming and incoming.fingerprint else image
        )
        shapes = source.get_shapes_by_kind(supplied=False)
        warnings = [text for text in image.annotations.load_warnings if text in IDENTITY_WARNINGS]
        image.annotations = Annotations(**shapes)  # type: ignore[arg-type]
        image.set_load_warnings(dict.fromkeys(warnings) if any(shapes.values()) else ())
        if incoming.stem.casefold() not in known_stems:
            # The user may have put a file there under the new name.
            load_annotations(added := copy(incoming), annotations_directory, incoming.stem)
            merge_annotations(image, frozenset(), added)
        image.move_to(incoming)
        image.supplied_shapes, image.truth_path = frozenset(), None
        paths = {name: path for name, path in image.label_images.items() if isinstance(path, Path)}
        image.label_images = {name: path for name, path in paths.items() if path.is_relative_to(annotations_directory)}
        images.append(image)
    project.set_images(images, known_images)


def _resolve_request_settings(request: RunRequest, project: Project) -> Settings:
    saved_settings, model, initial_model = None, request.model, request.initial_model
    if source_run := request.source_run_directory:
        if not is_run_directory(source_run):
            raise NoisysegError(f"{source_run} is not a run folder. Give the folder that the panel saved to.")
        saved_settings = RunDirectory(source_run).manifest.settings
    elif any(image.has_annotations or image.label_images for image in project.images):
        source_fields = {"sources"} if any(image.label_images for image in project.images) else set()
        saved_settings = Settings(**project.settings.model_dump(include=_ANNOTATION_SETTINGS | source_fields))
    has_boxes = bool(request.boxes or source_run) or any(image.annotations.boxes for image in project.images)
    settings = resolve_settings(
        request.choices, model=model, initial_model=initial_model, saved_settings=saved_settings, has_boxes=has_boxes
    )
    if model and (initial_model or request.labels or request.strokes or (request.boxes and not settings.outside)):
        raise NoisysegError(
            "A saved model is applied as it is, so labels, strokes and example boxes would be ignored. "
            "Leave them out, or use --update to go on training it."
        )
    return settings


def _resolve_trim(request: RunRequest, project: Project) -> float:
    if request.trim is not None:
        return request.trim
    if request.source_run_directory:
        return RunDirectory(request.source_run_directory).manifest.compartments.trim
    return project.compartments.trim if any(image.has_annotations for image in project.images) else 0


def _load_supplied_files(request: RunRequest, project: Project, files: Sequence[ImageFile]) -> None:
    """Give each image of `project` its files from the directories that `request` names."""
    images, matches = project.images, []
    shape_directories = {"boxes": request.boxes, "strokes": request.strokes, "regions": request.regions}
    if source_run := request.source_run_directory:
        source_files = _rename_as_in_run(files, RunDirectory(source_run))
        for parent, kind in product((ANNOTATIONS_DIRECTORY, SUPPLIED_DIRECTORY), (*SHAPE_KINDS, POINTS_KIND)):
            if not shape_directories.get(kind) and list_directory(source_run / parent / kind):
                matches.append((kind, match_files(source_run / parent / kind, source_files, SHAPE_SUFFIXES)))
        if matches and not any(paths for _, paths in matches):
            raise NoisysegError(
                f"Nothing drawn in {source_run} belongs to these images. Give the same images, or their folder."
            )

    def match_option_files(option: str, directory: Path, suffixes: tuple[str, ...]) -> dict[int, Path]:
        paths = require_matching_files(directory, files, suffixes)
        for name, index in find_unused_files(directory, files, paths.values()).items():
            note = f"{option}: {name}, whose name or format matches no image"
            project.notes = [*project.notes, note]
            if index is not None:
                images[index].add_load_warnings(f"left out {note}")
        return paths

    for kind, directory in shape_directories.items():
        if directory:
            suffixes = SHAPE_SUFFIXES + (LABEL_FILE_SUFFIXES if kind == "strokes" else ())
            matches.append((kind, match_option_files(kind, directory, suffixes)))
    for kind, paths in matches:
        for index, path in paths.items():
            if kind == "strokes" and path.suffix.lower() not in SHAPE_SUFFIXES:
                _check_stroke_image_size(images[index], path)
            load_supplied_file(images[index], kind, path, project.settings.classes, project.settings.pixel_size)
    for image in images:
        load_overlay_exclusions(image)
    for name, directory in request.labels.items():
        for index, path in match_option_files(f"labels {name}", directory, LABEL_FILE_SUFFIXES).items():
            images[index].label_images = {**images[index].label_images, name: path}
    if request.truth:
        for index, path in match_option_files("truth", request.truth, LABEL_FILE_SUFFIXES).items():
            images[index].truth_path = path


def _rename_as_in_run(files: Sequence[ImageFile], run_directory: RunDirectory) -> list[ImageFile]:
    """Return `files`, each under the name that its content has in `run_directory`."""
    known = [
        ProjectImage(r.name, r.output_stem, Path(r.absolute_path), fingerprint=r.fingerprint, scan_index=r.scan_index)
        for r in run_directory.manifest.images
    ]
    matches = match_images(incoming := describe_files(files), known)
    matched_stems = {image.stem.casefold() for image in matches.values()}
    # No file matches a key, so an image whose name belongs to other content gets nothing.
    names = [
        matches[image].stem if image in matches else image.key if image.stem.casefold() in matched_stems else None
        for image in incoming
    ]
    return [replace(file, name=name, stem=name) if name else file for file, name in zip(files, names, strict=True)]


def _check_stroke_image_size(image: ProjectImage, path: Path) -> None:
    try:
        slide = image.open(None).slide
    except SlideError:
        return  # The image's task reports the error in its row.
    AnnotatedImage(slide, Annotations(stroke_image=read_label_image(path)))
