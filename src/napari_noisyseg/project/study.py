"""Measuring every image of a project into its run directory. An interrupted study resumes where it stopped."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from itertools import compress
from pathlib import Path

from napari_noisyseg.digests import compute_digest
from napari_noisyseg.errors import NoisysegError, SlideError
from napari_noisyseg.flags import Flag
from napari_noisyseg.masks.writing import check_mask_size
from napari_noisyseg.measurements.areas import group_regions_by_name
from napari_noisyseg.measurements.columns import Row
from napari_noisyseg.measurements.compartments import NO_PIXEL_SIZE_MESSAGE, require_class_roles
from napari_noisyseg.measurements.design import check_design
from napari_noisyseg.measurements.groups import get_reference_group
from napari_noisyseg.models.model import Model, load_model
from napari_noisyseg.networks.devices import choose_device
from napari_noisyseg.parallel import map_threaded
from napari_noisyseg.pipeline.training import NoUsableImagesError
from napari_noisyseg.progress import Job, Progress
from napari_noisyseg.project.execution.local import run_tasks_locally
from napari_noisyseg.project.execution.task import ImageTask
from napari_noisyseg.project.image import ProjectImage, cache_images
from napari_noisyseg.project.model_reuse import describe_training, try_keep_model
from napari_noisyseg.project.operations import find_overlay, get_mask_file_names, get_overlay_file_name, train_project
from napari_noisyseg.project.project import Project
from napari_noisyseg.project.provenance import compute_content_fingerprint
from napari_noisyseg.project.relinking import follow_renamed_images
from napari_noisyseg.project.storage.loading import read_result, read_training_digests
from napari_noisyseg.project.storage.merging import merge_saved_changes
from napari_noisyseg.project.storage.report_files import list_report_files
from napari_noisyseg.project.storage.run_directory import APPLIED_MODEL_FILE, MODEL_FILE, RunDirectory
from napari_noisyseg.project.storage.saving import commit_project, open_run_directory, write_model
from napari_noisyseg.registry import SOURCES


@dataclass(frozen=True)
class StudyPlan:
    should_train: bool
    """Whether to train a model, rather than apply the project's."""
    initial_model: Model | None = None
    """A model to update."""
    should_retrain: bool = False
    """Whether to train even if the project's model is valid for its images."""
    mask_formats: Sequence[str] = ()
    include_score: bool = False
    scheduler: str | None = None
    is_strict: bool = False
    """Whether earlier work is reused only if the package version and every file's mtime also match."""
    input_paths: Sequence[Path] = ()
    """Other files that were read, and so must not be overwritten."""

    def needs_every_mask(self, project: Project) -> bool:
        """Return whether every requested format is required, even of an image that has a mask in another."""
        return self.is_strict or project.writes_geojson


@dataclass(frozen=True, eq=False)
class Study:
    """The result of `run`."""

    folder: Path
    model: Model | None
    """None if no image could be trained on."""
    rows: list[Row]
    """The rows of summary.csv."""
    subjects: list[Row]
    groups: list[Row]
    comparisons: list[Row]
    notes: Sequence[str]
    """The files and sheet rows that were not used."""
    region_flags: Mapping[str, Mapping[str, Sequence[Flag]]]
    """By image and region: the codes and values behind a row's `flags`."""
    written: bool = True
    """False if every image failed, so that the earlier results in `folder` were left unchanged."""

    @classmethod
    def from_project(cls, project: Project, run_path: Path, *, written: bool = True) -> "Study":
        """Return the current results of `project`, whose run directory is `run_path`."""
        flags = {image.name: image.result.region_flags for image in project.images if image.result}
        return cls(run_path, project.model, *project.build_tables(), project.notes, flags, written)

    @property
    def failed(self) -> list[Row]:
        return [row for row in self.rows if row["status"] != "ok"]


def run_study(project: Project, run_path: Path, plan: StudyPlan) -> Job[Study]:
    """Train if `plan` says so, measure each image that has no reusable result, and commit `project` to `run_path`."""
    run_directory = open_run_directory(project, run_path)
    if not run_directory.is_new and run_directory.revision != project.saved_revision:
        with run_directory.lock_for_writing():
            yield from merge_saved_changes(project, run_directory)
    if not plan.is_strict:
        yield from follow_renamed_images(project, project.images)
    with cache_images(project.images):
        return (yield from _run_study(project, run_directory, plan))


def _run_study(project: Project, run_directory: RunDirectory, plan: StudyPlan) -> Job[Study]:
    images = project.images
    if not plan.scheduler:
        choose_device(project.settings.device)
    pixel_counts, source_digests = yield from _check_inputs(project, plan)
    mask_formats = [
        get_mask_file_names(image.stem, plan.mask_formats, pixel_count, include_geojson=project.writes_geojson)
        for image, pixel_count in zip(images, pixel_counts, strict=True)
    ]
    output_names = [*list_report_files(project), *(name for formats in mask_formats for name in formats)]
    if project.writes_overlays:
        output_names += [get_overlay_file_name(image.stem) for image in images]
    if plan.should_train and project.settings.method not in SOURCES:
        output_names.append(MODEL_FILE)
    input_paths = [path for image in images for path in (*image.source_paths, image.truth_path) if path]
    input_paths += [project.sheet_path] if project.sheet_path else []

    def create_tasks() -> dict[ProjectImage, ImageTask]:
        task_project, tasks = replace(project, images=(), unlisted_images=(), saved_state=None), {}
        image_inputs = zip(images, pixel_counts, mask_formats, source_digests, strict=True)
        for image, pixel_count, formats, source_digest in image_inputs:
            truth_fingerprint = image.truth_path and compute_content_fingerprint(image.truth_path)
            files_digest = compute_digest(source_digest, truth_fingerprint, plan.include_score, project.colours)
            if not _try_reuse_result(project, image, run_directory, plan, formats, files_digest):
                tasks[image] = ImageTask(
                    project=task_project,
                    image=copy(image),
                    output_directory=run_directory.get_output_directory(formats),
                    pending_directory=run_directory.pending_directory,
                    pixel_count=pixel_count,
                    mask_formats=formats,
                    needs_every_mask=plan.needs_every_mask(project),
                    include_score=plan.include_score,
                    files_digest=files_digest if plan.is_strict else "",
                )
        return tasks

    with ExitStack() as stack:
        run_tasks = run_tasks_locally
        if plan.scheduler:
            from napari_noisyseg.project.execution.cluster import connect_to_scheduler, run_on_cluster

            run_tasks = partial(run_on_cluster, stack.enter_context(connect_to_scheduler(plan.scheduler)))
        stack.enter_context(run_directory.lock_for_writing(output_names, [*plan.input_paths, *input_paths]))
        try:
            if plan.should_train:
                readable_images = list(compress(images, pixel_counts))
                yield from _load_or_train_model(project, run_directory, plan, readable_images)
        except NoUsableImagesError as error:
            project.set_model(None, None)
            for index, reason in error.reasons.items():
                images[index].set_error(reason)
        else:
            tasks = create_tasks()
            if any(task.pixel_count and not project.has_current_stored_mask(image) for image, task in tasks.items()):
                previous_model_id = project.model_id
                project.refresh_model_id()
                tasks = tasks if project.model_id == previous_model_id else create_tasks()
            for image, (result, reason) in zip(tasks, (yield from run_tasks(list(tasks.values()))), strict=True):
                image.result, image.error, image.prediction = result, reason, None
        if written := run_directory.is_new or any(map(project.is_result_current, images)):
            yield from commit_project(project, run_directory)
    return Study.from_project(project, run_directory.root, written=written)


def _check_inputs(project: Project, plan: StudyPlan) -> Job[tuple[Sequence[int], Sequence[str]]]:
    """Raise for invalid options before any work is done. Return each image's pixel count and source file digest."""

    def check_image(image: ProjectImage) -> tuple[int, str, float | None]:
        if plan.is_strict:
            image.refresh_fingerprint()
        group_regions_by_name(image.annotations.regions)
        paths = image.source_paths if plan.is_strict else []
        digest = compute_digest(release, [compute_content_fingerprint(path, include_mtime=True) for path in paths])
        try:
            slide = image.open(project.settings.pixel_size).slide
        except Exception as error:
            if isinstance(error, NoisysegError) and not isinstance(error, SlideError):
                raise
            return 0, digest, None  # The image's task reports the error in its row.
        for mask_format in {*plan.mask_formats, *(["geojson"] if project.writes_geojson else [])} - {"none"}:
            check_mask_size(mask_format, slide.shape)
        return slide.pixel_count, digest, slide.microns_per_pixel

    if project.reference_group is not None:
        get_reference_group(project.samples, project.reference_group)
    check_design(project.comparison_design, project.samples, project.settings.class_schema)
    if project.compartments:
        require_class_roles(project.settings.class_schema)
    summaries, release = [], version("napari-noisyseg")
    for summary in map_threaded(check_image, project.images):
        summaries.append(summary)
        yield Progress("Opening the images", len(summaries), len(project.images))
    pixel_counts, source_digests, pixel_sizes = zip(*summaries, strict=True)
    if project.compartments.trim and any(pixel_counts) and not any(pixel_sizes):
        raise NoisysegError(NO_PIXEL_SIZE_MESSAGE)
    return pixel_counts, source_digests


def _load_or_train_model(
    project: Project, run_directory: RunDirectory, plan: StudyPlan, readable_images: Sequence[ProjectImage]
) -> Job[None]:
    """Keep the model of `project` if it is valid, or else load an interrupted run's, or else train one."""
    digests = describe_training(project, plan.initial_model)
    if not plan.should_retrain and try_keep_model(project, digests, readable_images):
        return
    for directory in (run_directory.pending_directory, *([run_directory.root] if run_directory.is_new else [])):
        with suppress(NoisysegError):
            if read_training_digests(directory, (model := load_model(directory / MODEL_FILE)).id) == digests:
                project.set_model(model, digests)
                return
    device = project.settings.device
    if plan.scheduler:
        # `device` is meant for the workers. This process may run on a login node that lacks it.
        try:
            choose_device(device)
        except NoisysegError:
            device = "auto"
    yield from train_project(project, initial_model=plan.initial_model, device=device)
    project.set_model(project.model, digests, APPLIED_MODEL_FILE if project.settings.method in SOURCES else MODEL_FILE)
    write_model(project, run_directory, run_directory.get_output_directory([project.model_file]))


def _try_reuse_result(
    project: Project, image: ProjectImage, run: RunDirectory, plan: StudyPlan, mask_names: Iterable[str], digest: str
) -> bool:
    """Return whether `image` has a complete, current result, loading one that an interrupted run left if need be."""

    def is_reusable() -> bool:
        result = image.result
        if result is None or not project.is_result_current(image) or (plan.is_strict and result.files_digest != digest):
            return False
        if image.is_missing:
            return True
        if project.writes_overlays and not find_overlay(image, (run.pending_directory, run.root)):
            return False
        intact = result.find_intact_masks()
        return set(mask_names) <= set(intact) if plan.needs_every_mask(project) else bool(intact or image.prediction)

    if is_reusable():
        return True
    result, prediction = image.result, image.prediction
    for directory in (run.pending_directory, run.root):
        image.result, image.prediction = read_result(directory, image.stem), None
        if is_reusable():
            image.error = ""
            return True
    # A fingerprint only samples a file, so a changed mtime may be an edit that it missed: discard the mask too.
    is_suspect = plan.is_strict and result and result.files_digest != digest
    image.result, image.prediction = (None, None) if is_suspect else (result, prediction)
    return False
