"""Merging what another writer saved to a run directory into a project that was read earlier."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from operator import attrgetter
from typing import Any, NoReturn

from napari_noisyseg.errors import NoisysegError, SlideError
from napari_noisyseg.progress import Job
from napari_noisyseg.project.annotation_merge import get_annotation_keys, merge_annotations
from napari_noisyseg.project.image import ProjectImage
from napari_noisyseg.project.operations import measure_image, write_image_overlay
from napari_noisyseg.project.project import Project
from napari_noisyseg.project.storage.loading import read_project
from napari_noisyseg.project.storage.run_directory import RunDirectory

_PROJECT_FIELDS: dict[str, tuple[Callable[[Project], object], tuple[str, ...]]] = {
    "model": (
        lambda project: (project.model_id, project.model and project.model.card),
        ("model", "model_id", "model_file", "training_digests"),
    ),
    "settings": (
        lambda project: (project.settings.model_dump(exclude={"device"}), list(project.colours)),
        ("settings", "colours"),
    ),
    "sample sheet": (attrgetter("sheet_path"), ("sheet_path",)),
    "compartments": (attrgetter("compartments"), ("compartments",)),
    "reference group": (attrgetter("reference_group"), ("reference_group",)),
    "comparisons": (attrgetter("comparison_design"), ("comparison_design",)),
    "overlay option": (attrgetter("writes_overlays"), ("writes_overlays",)),
    "GeoJSON option": (attrgetter("writes_geojson"), ("writes_geojson",)),
}
"""By the name that a conflict is reported under: the value to compare, and the fields that change together."""
_SHEET_FIELDS = ("samples", "notes", "sheet_notes")
_IMAGE_FIELDS = (("name", "stem", "path", "scan_index"), ("fingerprint", "version"), ("label_images",), ("truth_path",))


def merge_saved_changes(project: Project, run_directory: RunDirectory) -> Job[None]:
    """Apply to `project` every change to `run_directory` since `project` was read. The caller holds the lock.

    Raise `NoisysegError`, before changing `project`, if both changed the model or the same option.
    """
    run_directory.reload()
    if run_directory.is_new or run_directory.revision == project.saved_revision:
        return
    theirs, _ = yield from read_project(run_directory)
    base, ours = project.saved_state or Project(), project.create_snapshot()
    changed_fields = _find_changed_fields(base, ours, theirs)
    base_images = {image.key: image for image in base.all_images}
    pairs = _match_image_pairs(project, theirs)
    _check_names(project, theirs, pairs, base_images)
    measured_keys = [
        (side.model_id, {image.key for image in side.images if side.is_result_current(image)})
        for side in (ours, theirs)
    ]
    device = project.settings.device
    for name in changed_fields:
        setattr(project, name, getattr(theirs, name))
    if "settings" in changed_fields:
        project.settings = project.settings.replace_fields(device=device)
    _merge_images(project, base, theirs, pairs)
    project.saved_state, project.saved_revision = theirs.saved_state, theirs.saved_revision
    project.refresh_sheet()
    expected_keys = {key for model_id, keys in measured_keys if model_id == project.model_id for key in keys}
    for image in project.images:
        if image.key in expected_keys and not project.is_result_current(image):
            with suppress(SlideError):  # The image's row reports a stale result.
                yield from _update_result(project, image, run_directory)


def _raise_conflict(project: Project, subject: str) -> NoReturn:
    raise NoisysegError(
        f"Another window or command has changed the {subject} in {project.run_path}, and so has this one. Nothing was "
        "written. Save to another folder, or open the run again: what you drew or counted is kept either way."
    )


def _find_changed_fields(base: Project, ours: Project, theirs: Project) -> list[str]:
    """Return the fields that only `theirs` changed, or raise if `ours` changed one to another value."""
    changed_fields: list[str] = []
    for subject, (get_value, names) in _PROJECT_FIELDS.items():
        if get_value(theirs) not in (get_value(base), get_value(ours)):
            if get_value(ours) != get_value(base):
                _raise_conflict(ours, subject)
            changed_fields += names
    get_sheet = attrgetter(*_SHEET_FIELDS)
    if get_sheet(theirs) != get_sheet(base) and ours.sheet_path in (base.sheet_path, theirs.sheet_path):
        changed_fields += _SHEET_FIELDS
    return changed_fields


def _match_image_pairs(project: Project, theirs: Project) -> dict[ProjectImage, ProjectImage | None]:
    """Map each image of `theirs` to the image of `project` with its key, or to one that both added from its file."""
    their_keys = {image.key for image in theirs.all_images}
    by_key = {image.key: image for image in project.all_images}
    by_scan = {(image.path, image.scan_index): image for image in project.all_images if image.key not in their_keys}
    return {
        other: by_key.get(other.key) or by_scan.pop((other.path, other.scan_index), None) for other in theirs.all_images
    }


def _check_names(
    project: Project,
    theirs: Project,
    pairs: dict[ProjectImage, ProjectImage | None],
    base_images: dict[str, ProjectImage],
) -> None:
    """Raise if an image that `project` added or renamed has the stem of one that `theirs` added or renamed."""

    def has_new_stem(image: ProjectImage) -> bool:
        return image.key not in base_images or base_images[image.key].stem != image.stem

    their_images = {other.stem.casefold(): other for other in theirs.images if has_new_stem(other)}
    for image in filter(has_new_stem, project.images):
        if (other := their_images.get(image.stem.casefold())) and pairs[other] is not image:
            _raise_conflict(project, f"image named {image.name}")


def _merge_images(
    project: Project, base: Project, theirs: Project, pairs: dict[ProjectImage, ProjectImage | None]
) -> None:
    base_images, base_listed_keys = {image.key: image for image in base.all_images}, {i.key for i in base.images}
    our_listed, their_listed, merged = set(project.images), set(theirs.images), dict[ProjectImage, bool]()
    for other, image in pairs.items():
        was_listed = other.key in base_listed_keys
        is_listed = other in their_listed if (image in our_listed) == was_listed else image in our_listed
        if image is not None:
            _merge_image(project, image, base_images.get(other.key), other)
        merged[image or other] = is_listed
    for image in project.all_images:
        merged.setdefault(image, image in our_listed and image.key not in base_listed_keys)
    project.set_images([image for image, is_listed in merged.items() if is_listed], list(merged))


def _merge_image(project: Project, image: ProjectImage, base: ProjectImage | None, other: ProjectImage) -> None:
    before = copy(image)
    for names in _IMAGE_FIELDS:
        if base and _get_fields(image, names) == _get_fields(base, names) != _get_fields(other, names):
            for name in names:
                setattr(image, name, getattr(other, name))
    if base and image.annotations.load_warnings == base.annotations.load_warnings:
        image.set_load_warnings(other.annotations.load_warnings)
    merge_annotations(image, get_annotation_keys(base) if base else frozenset(), other)
    image.key, image.supplied_shapes = other.key, image.supplied_shapes | other.supplied_shapes
    if image.path != before.path:
        image.is_missing = image.path is not None and not image.path.exists()
    if image.version != before.version:
        image.slide, image.analyses = None, {}

    def rank_result(side: ProjectImage) -> tuple[bool, bool, bool]:
        candidate = copy(image)
        candidate.result = side.result
        is_new = base is None or (side.result is not base.result and side.result != base.result)
        is_usable = side.stem == image.stem and project.is_mask_current(candidate)
        return is_usable, is_usable and project.is_result_current(candidate), is_new

    if max((before, other), key=rank_result) is other:
        image.result, image.error, image.prediction = other.result, other.error, None
    elif image.stem != before.stem:
        image.result, image.prediction = None, None
    elif image.result and image.result.mask_fingerprints and not image.result.find_intact_masks():
        image.prediction = None  # It may read from a mask file that has been replaced.


def _get_fields(image: ProjectImage, names: Sequence[str]) -> list[Any]:
    return [getattr(image, name) for name in names]


def _update_result(project: Project, image: ProjectImage, run_directory: RunDirectory) -> Job[None]:
    """Measure `image`, whose result was current for one writer but does not cover the other's annotations."""
    previous = image.result
    has_score = previous is not None and previous.rows[0].get("unsupervised_score") is not None
    yield from measure_image(project, image, include_score=has_score)
    assert image.result is not None
    image.result = image.result.replace_fields(files_digest=previous.files_digest if previous else "")
    if project.writes_overlays:
        yield from write_image_overlay(project, image, run_directory.pending_directory)
    if image.slide is None and image.result.mask_fingerprints:
        image.prediction = None
