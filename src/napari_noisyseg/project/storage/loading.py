"""Loading a project from a run directory."""

import json
from pathlib import Path

from napari_noisyseg.classes import get_default_colours
from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.labels.annotations import Annotations
from napari_noisyseg.models.model import load_model
from napari_noisyseg.progress import Job, Progress
from napari_noisyseg.project.image import ProjectImage
from napari_noisyseg.project.paths import read_if_present
from napari_noisyseg.project.project import Project
from napari_noisyseg.project.provenance import ImageResult, TrainingDigests, compute_content_fingerprint
from napari_noisyseg.project.relinking import follow_renamed_images
from napari_noisyseg.project.storage.autosave import load_annotations, read_shapes_by_kind, restore_autosave
from napari_noisyseg.project.storage.manifest import ImageRecord
from napari_noisyseg.project.storage.migration import compute_format_2_model_id, migrate_image
from napari_noisyseg.project.storage.run_directory import (
    ANNOTATIONS_DIRECTORY,
    SUPPLIED_DIRECTORY,
    TRAINING_DIGESTS_FILE,
    RunDirectory,
    get_result_file_name,
)
from napari_noisyseg.settings import Settings

LABELS_KEY_PREFIX, TRUTH_KEY = "labels:", "truth"


def open_project(root: Path) -> Job[tuple[Project, list[str]]]:
    """Return the result of `read_project` for `root`, updated from its images, autosaves and sample sheet."""
    project, problems = yield from read_project(RunDirectory(root))
    if not project.images:
        raise NoisysegError(f"The first run in {root.name} did not finish. Run the same command again.")
    project.saved_digest = project.compute_state_digest()
    for image in project.all_images:
        project.add_missing_classes(restore_autosave(image, project.run_path), image)
    problems += yield from follow_renamed_images(project, project.images)
    return project, problems + project.refresh_sheet()


def read_project(run_directory: RunDirectory) -> Job[tuple[Project, list[str]]]:
    """Return the project as it was saved in `run_directory`, and a message for each part that could not be read."""
    manifest, root, problems = run_directory.manifest, run_directory.root, []
    settings = (manifest.settings or Settings()).replace_fields(device="auto")
    colours = get_default_colours(len(settings.classes), manifest.colours)
    project = Project(settings, colours, samples=manifest.samples or None, notes=manifest.notes, run_path=root)
    project.compartments, project.reference_group = manifest.compartments, manifest.reference_group
    project.writes_overlays, project.writes_geojson = manifest.writes_overlays, manifest.writes_geojson
    project.comparison_design, project.sheet_notes = manifest.comparison_design, manifest.sheet_notes
    if manifest.sheet_path:
        project.sheet_path = run_directory.resolve_stored_path(manifest.sheet_path, manifest.absolute_sheet_path)
    if manifest.model_file:
        try:
            model = load_model(path := root / manifest.model_file)
            if manifest.format <= 2:
                model_id, stored_id = model.compute_id(1), compute_format_2_model_id(model)
            else:
                is_unchanged = compute_content_fingerprint(path) == manifest.model_fingerprint
                model_id = stored_id = manifest.model_id if is_unchanged else model.id
            project.set_model(model, read_training_digests(root, stored_id), manifest.model_file)
            project.model_id = model_id
        except NoisysegError as error:
            problems.append(f"{error} Its results are stale until a model is trained or loaded.")
    listed: list[ProjectImage] = []
    unlisted: list[ProjectImage] = []
    for index, record in enumerate(manifest.images):
        yield Progress("Opening the run", index, len(manifest.images))
        image = _load_image(run_directory, record)
        if manifest.format <= 2:
            migrate_image(project, image, record, run_directory)
        (listed if record.is_listed else unlisted).append(image)
    project.images, project.unlisted_images = listed, unlisted
    if manifest.format == 1 and not manifest.needs_retraining:
        project.training_digests = project.compute_training_digests()
    project.record_saved_state(run_directory.revision)
    return project, problems


def read_training_digests(directory: Path, model_id: str) -> TrainingDigests | None:
    """Return the digests stored under `directory` for `model_id`, or None if they are missing or corrupt."""
    try:
        return TrainingDigests(*json.loads(read_if_present(directory / TRAINING_DIGESTS_FILE) or b"")[model_id])
    except (ValueError, KeyError, TypeError):
        return None


def read_result(directory: Path, stem: str) -> ImageResult | None:
    """Return the result stored under `directory` for `stem`, or None if it is missing or corrupt."""
    try:
        result = ImageResult.model_validate_json(read_if_present(directory / get_result_file_name(stem)) or b"")
        return result.replace_fields(directory=directory)
    except ValueError:
        return None


def _load_image(run_directory: RunDirectory, record: ImageRecord) -> ProjectImage:
    path, stem = run_directory.resolve_stored_path(record.path, record.absolute_path), record.output_stem
    image = ProjectImage(record.name, stem, path, record.key, record.fingerprint, record.version, error=record.error)
    image.scan_index, image.annotations = record.scan_index, Annotations(load_warnings=record.notes)
    load_annotations(image, run_directory.root / ANNOTATIONS_DIRECTORY, stem)
    for kind, shapes in read_shapes_by_kind(run_directory.root / SUPPLIED_DIRECTORY, stem).items():
        image.add_supplied_shapes(kind, shapes)
    paths = {key: run_directory.resolve_stored_path(stored_path) for key, stored_path in record.files.items()}
    label_keys = [key for key in paths if key.startswith(LABELS_KEY_PREFIX)]
    image.label_images = {key.removeprefix(LABELS_KEY_PREFIX): paths[key] for key in label_keys}
    image.truth_path, image.result = paths.get(TRUTH_KEY), read_result(run_directory.root, stem)
    return image
