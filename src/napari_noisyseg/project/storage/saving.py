"""Saving a project to a run directory, and exporting single files from it."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tifffile

from napari_noisyseg.arrays import Rgb
from napari_noisyseg.atomic import write_atomically
from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.labels.annotations import SHAPE_KINDS
from napari_noisyseg.masks.store import MaskStore
from napari_noisyseg.masks.writing import infer_mask_format, write_mask
from napari_noisyseg.models.model import load_model
from napari_noisyseg.progress import Job, Progress, wrap_subjob
from napari_noisyseg.project.image import ProjectImage
from napari_noisyseg.project.operations import (
    find_overlay,
    get_mask_file_names,
    get_overlay_file_name,
    write_image_overlay,
    write_masks,
    write_result,
)
from napari_noisyseg.project.paths import is_present
from napari_noisyseg.project.project import Project, sanitise_stem
from napari_noisyseg.project.provenance import compute_content_fingerprint
from napari_noisyseg.project.storage.autosave import (
    POINTS_KIND,
    clear_autosave,
    get_annotation_file_name,
    read_shapes_by_kind,
    write_point_counts,
)
from napari_noisyseg.project.storage.loading import LABELS_KEY_PREFIX, TRUTH_KEY
from napari_noisyseg.project.storage.manifest import ImageRecord, Manifest
from napari_noisyseg.project.storage.merging import merge_saved_changes
from napari_noisyseg.project.storage.report_files import write_report_files
from napari_noisyseg.project.storage.run_directory import (
    ANNOTATIONS_DIRECTORY,
    SAMPLES_DIRECTORY,
    STATE_DIRECTORY,
    SUMMARY_FILE,
    SUPPLIED_DIRECTORY,
    TRAINING_DIGESTS_FILE,
    RunDirectory,
    get_result_file_name,
)
from napari_noisyseg.report.overlays import write_overlay
from napari_noisyseg.report.tables import write_table
from napari_noisyseg.shapes.files import write_shapes
from napari_noisyseg.slides.discovery import MANIFEST_FILE_NAME
from napari_noisyseg.slides.slide import Slide
from napari_noisyseg.tiling import Window

TABLE_SUFFIX, OVERLAY_SUFFIX = ".csv", ".jpg"


def open_run_directory(project: Project, root: Path) -> RunDirectory:
    """Open `root` for saving `project`, or raise if it holds another run or the project's images."""
    run_directory = RunDirectory(root)
    _check_same_run(project, run_directory)
    if any(image.path and image.path.parent == run_directory.root for image in project.images):
        raise NoisysegError(f"{run_directory.root} holds the images. Give the run a folder of its own.")
    return run_directory


def _check_same_run(project: Project, run_directory: RunDirectory) -> None:
    if not run_directory.is_new and project.run_path != run_directory.root:
        raise NoisysegError(f"{run_directory.root} holds another run. Open it to add to it, or choose another folder.")


def save_project(project: Project, root: Path) -> Job[None]:
    """Save `project` to `root`. A stale result gets only a status row, and its saved masks move to the history."""
    run_directory = open_run_directory(project, root)
    with run_directory.lock_for_writing([SUMMARY_FILE]):
        yield from commit_project(project, run_directory)
    clear_autosaves(project)


def clear_autosaves(project: Project) -> None:
    """Delete the autosaves of `project`, which must just have been saved."""
    assert project.run_path is not None
    for image in project.all_images:
        clear_autosave(image, project.run_path)


def commit_project(project: Project, run_directory: RunDirectory) -> Job[None]:
    """Merge `run_directory` into `project`, and write it. The caller holds the lock. Cancelling changes no file."""
    _check_same_run(project, run_directory)
    yield from merge_saved_changes(project, run_directory)
    files: dict[str, Path] = {}
    images, pending = project.all_images, run_directory.pending_directory
    for index, image in enumerate(images):
        yield Progress("Saving", index, len(images))
        if not image.fingerprint:
            image.refresh_fingerprint()  # It identifies the image after a rename.
        files |= yield from _write_embedded_images(project, image, run_directory)
        files |= _write_annotations(project, image, run_directory)
        if index < len(project.images) and project.is_result_current(image):
            job = _write_result_files(project, image, run_directory)
            files |= yield from wrap_subjob(job, "Saving", index, len(images))
    yield Progress("Writing the report", 0, 1)
    files |= write_model(project, run_directory, pending)
    files |= yield from write_report_files(project, run_directory)
    _build_manifest(project, run_directory, files).write(pending / MANIFEST_FILE_NAME)
    files[MANIFEST_FILE_NAME] = pending / MANIFEST_FILE_NAME
    # An annotation file that the user added has been loaded, so it is removed if its image or shapes were.
    annotation_names = [
        f"{ANNOTATIONS_DIRECTORY}/{get_annotation_file_name(kind, record.output_stem)}"
        for record in run_directory.manifest.images
        for kind in (*SHAPE_KINDS, POINTS_KIND)
    ]
    run_directory.commit_files(files, removed_names=annotation_names)
    for image in images:
        if image.result and get_result_file_name(image.stem) in files:
            image.result = image.result.replace_fields(directory=run_directory.root)
        elif image.result and image.result.directory:
            # The commit has removed the file that backs its mask.
            image.prediction, image.result = None, image.result.replace_fields(directory=None, mask_fingerprints={})
    project.run_path, project.saved_digest = run_directory.root, project.compute_state_digest()
    project.record_saved_state(run_directory.revision)


def write_model(project: Project, run_directory: RunDirectory, directory: Path) -> dict[str, Path]:
    """Write the training digests to `directory`, and the model unless `run_directory` has it. Return paths by name."""
    if project.model is None:
        return {}
    path = run_directory.root / project.model_file
    try:
        saved_model = load_model(path)
        is_saved = (saved_model.id, saved_model.card) == (project.model.id, project.model.card)
    except NoisysegError:
        is_saved = False
    if not is_saved:
        project.model.save(path := directory / project.model_file)
    with write_atomically(directory / TRAINING_DIGESTS_FILE) as temporary_path:
        temporary_path.write_text(json.dumps({project.model_id: project.training_digests}), "utf-8")
    return {project.model_file: path, TRAINING_DIGESTS_FILE: directory / TRAINING_DIGESTS_FILE}


def _write_embedded_images(project: Project, image: ProjectImage, run_directory: RunDirectory) -> Job[dict[str, Path]]:
    """Add to `run_directory` the slide and label images of `image` that exist only in memory or inside a run."""
    files, label_images = {}, dict(image.label_images)
    root, pending = run_directory.root, run_directory.pending_directory

    def include_if_embedded(path: Path) -> Path:
        for run_path in filter(None, (root, project.run_path)):
            name = path.relative_to(run_path).as_posix() if path.is_relative_to(run_path) else ""
            if name.startswith(("images/", f"{ANNOTATIONS_DIRECTORY}/")) and is_present(path):
                if run_path != root or name in run_directory.manifest.written_files:
                    files[name] = path
                return root / name
        return path

    if image.path is None:
        assert image.slide is not None
        name = f"images/{image.stem}.ome.tif"
        _write_slide(image.slide, pending / name)
        files[name], image.path = pending / name, root / name
        image.fingerprint, image.is_standalone = compute_content_fingerprint(files[name]), False
    else:
        image.path = include_if_embedded(image.path)
    for source, labels in image.label_images.items():
        if isinstance(labels, Path):
            label_images[source] = include_if_embedded(labels)
            continue
        name = f"{ANNOTATIONS_DIRECTORY}/labels/{sanitise_stem(source)}/{image.stem}.ome.tif"
        store = MaskStore.from_labels(labels, None, project.settings.classes, project.colours)
        yield from write_mask(store, pending / name, "ome-tiff")
        files[name], label_images[source] = pending / name, root / name
    if label_images:
        image.label_images = label_images
    return files


def _write_annotations(project: Project, image: ProjectImage, run_directory: RunDirectory) -> dict[str, Path]:
    files, root, pending = {}, run_directory.root, run_directory.pending_directory
    for parent, supplied in ((ANNOTATIONS_DIRECTORY, False), (SUPPLIED_DIRECTORY, True)):
        current = {kind: shapes for kind, shapes in image.get_shapes_by_kind(supplied=supplied).items() if shapes}
        saved = read_shapes_by_kind(root / parent, image.stem) if current else {}
        for kind, shapes in current.items():
            name = f"{parent}/{get_annotation_file_name(kind, image.stem)}"
            files[name] = (root if shapes == saved[kind] else pending) / name
            if shapes != saved[kind]:
                write_shapes(files[name], shapes, project.palette)
    if image.point_counts:
        name = f"{ANNOTATIONS_DIRECTORY}/{get_annotation_file_name(POINTS_KIND, image.stem)}"
        files[name] = pending / name
        write_point_counts(files[name], image.point_counts)
    return files


def _write_result_files(project: Project, image: ProjectImage, run_directory: RunDirectory) -> Job[dict[str, Path]]:
    assert image.result is not None
    files, pending = image.result.find_intact_masks(), run_directory.pending_directory
    if not files and image.prediction is not None:
        formats = get_mask_file_names(image.stem, (), int(np.prod(image.prediction.mask.shape)))
        yield from write_masks(image, pending, formats, project.mask_colours)
        files = {name: pending / name for name in formats}
    fingerprints = {name: image.result.mask_fingerprints[name] for name in files}
    image.result = image.result.replace_fields(mask_fingerprints=fingerprints)
    if project.writes_overlays:
        overlay = find_overlay(image, (pending, run_directory.root, project.run_path))
        if overlay is None and image.prediction is not None and not image.is_missing:
            overlay = yield from write_image_overlay(project, image, pending)
        files |= {get_overlay_file_name(image.stem): overlay} if overlay else {}
    return files | {get_result_file_name(image.stem): write_result(image.result, pending, image.stem)}


def _build_manifest(project: Project, run_directory: RunDirectory, files: dict[str, Path]) -> Manifest:
    def build_record(image: ProjectImage, *, is_listed: bool) -> ImageRecord:
        assert image.path is not None
        paths = {TRUTH_KEY: image.truth_path, **{LABELS_KEY_PREFIX + name: p for name, p in image.label_images.items()}}
        return ImageRecord(
            name=image.name,
            output_stem=image.stem,
            key=image.key,
            path=run_directory.to_stored_path(image.path),
            absolute_path=str(image.path),
            fingerprint=image.fingerprint,
            version=image.version,
            files={key: run_directory.to_stored_path(path) for key, path in paths.items() if isinstance(path, Path)},
            notes=image.annotations.load_warnings,
            error=image.error,
            is_listed=is_listed,
            scan_index=image.scan_index,
        )

    retained_names = {SAMPLES_DIRECTORY} & set(run_directory.manifest.written_files)
    return Manifest(
        written_files=sorted({STATE_DIRECTORY, *files, *retained_names}),
        settings=project.settings,
        colours=list(project.colours),
        images=[build_record(image, is_listed=i < len(project.images)) for i, image in enumerate(project.all_images)],
        model_file=project.model_file if project.model else None,
        model_id=project.model_id,
        model_fingerprint=compute_content_fingerprint(files[project.model_file]) if project.model else "",
        samples=dict(project.samples or {}),
        notes=list(project.notes),
        sheet_path=run_directory.to_stored_path(project.sheet_path) if project.sheet_path else None,
        absolute_sheet_path=str(project.sheet_path) if project.sheet_path else None,
        sheet_notes=list(project.sheet_notes),
        compartments=project.compartments,
        reference_group=project.reference_group,
        comparison_design=project.comparison_design,
        writes_overlays=project.writes_overlays,
        writes_geojson=project.writes_geojson,
    )


def _write_slide(slide: Slide, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    pixel_size, windows = slide.microns_per_pixel, Window.from_shape(slide.shape).iter_tiles(512)
    tiles: Iterator[Rgb] = (np.asarray(slide.levels[0][window.slices]) for window in windows)
    metadata = {"PhysicalSizeX": pixel_size, "PhysicalSizeY": pixel_size} if pixel_size else {}
    tifffile.imwrite(
        path, tiles, shape=(*slide.shape, 3), dtype="uint8", tile=(512, 512), photometric="rgb", compression="zlib",
        metadata=metadata, ome=True, bigtiff=True,
    )  # fmt: skip


def export_result(project: Project, image: ProjectImage, path: Path) -> Job[None]:
    """Return a job that writes the table of `project`, or the mask or overlay of `image`, by the suffix of `path`."""
    if image.prediction is None or not project.is_result_current(image):
        reason = "is stale: the model or the regions have changed" if image.result else "is not there yet"
        raise NoisysegError(f"The result for {image.name} {reason}. Measure it, then export.")
    if any(other.path and other.path.resolve() == path.resolve() for other in project.images):
        raise NoisysegError(f"{path.name} is one of the images. Choose another name.")
    if path.suffix.lower() == TABLE_SUFFIX:
        rows = project.build_tables().rows

        def write_rows() -> Job[None]:
            yield Progress(f"Writing {path.name}", 0, 1)
            write_table(path, rows)

        return write_rows()
    if path.suffix.lower() == OVERLAY_SUFFIX:
        return write_overlay(path, image.prediction, project.compartments, project.mask_colours)
    image.prediction.mask.colours = tuple(project.mask_colours)
    return write_mask(image.prediction.mask, path, infer_mask_format(path, [TABLE_SUFFIX, OVERLAY_SUFFIX]))
