"""Files of an image's shapes and point counts, in a run directory and in the autosave that survives a crash."""

import json
import os
from collections.abc import Mapping, Sequence, Set
from copy import copy
from dataclasses import astuple, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from platformdirs import user_data_path

from napari_noisyseg.atomic import remove_path, write_atomically
from napari_noisyseg.digests import compute_digest
from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.labels.annotations import SHAPE_KINDS
from napari_noisyseg.measurements.points import Point, PointCount
from napari_noisyseg.project.annotation_merge import get_annotation_keys, merge_annotations
from napari_noisyseg.project.image import ProjectImage
from napari_noisyseg.project.paths import is_present, list_directory, read_if_present
from napari_noisyseg.shapes.files import read_shapes, write_shapes
from napari_noisyseg.shapes.shape import Shape

POINTS_KIND = "points"
_POINTS_FORMAT, _AUTOSAVE_FORMAT = 2, 1
_AUTOSAVE_STEM, _CLASSES_FILE = "image", "classes.json"
_POINT_KEYS = ("row", "column", "predicted", "named", "chance", "order")
_POINT_COUNT_KEYS = ("pixels", "points", "domain", "study")
"""The stored keys of `Point` and `PointCount`, in field order. They stay the same when a field is renamed."""


def get_annotation_file_name(kind: str, stem: str) -> str:
    """Return the relative path for `kind` and `stem`. `--boxes`, `--strokes` and `--regions` accept its directory."""
    return f"{kind}/{stem}{'.json' if kind == POINTS_KIND else '.geojson'}"


def read_shapes_by_kind(directory: Path, stem: str) -> dict[str, tuple[Shape, ...]]:
    """Return the shapes under `directory` of the image with `stem`. A kind that has no file is empty."""
    paths = {kind: directory / get_annotation_file_name(kind, stem) for kind in SHAPE_KINDS}
    return {kind: tuple(read_shapes(path)[0]) if is_present(path) else () for kind, path in paths.items()}


def load_annotations(image: ProjectImage, directory: Path, stem: str) -> None:
    """Replace the shapes and point counts of `image` with those stored for `stem` under `directory`."""
    image.annotations = replace(image.annotations, **read_shapes_by_kind(directory, stem))  # type: ignore[arg-type]
    path = directory / get_annotation_file_name(POINTS_KIND, stem)
    image.point_counts = read_point_counts(path) if is_present(path) else ()


def write_point_counts(path: Path, counts: Sequence[PointCount]) -> None:
    """Write `counts` to the JSON file `path`."""
    records = [dict(zip(_POINT_COUNT_KEYS, astuple(count), strict=True)) for count in counts]
    for record in records:
        record["points"] = [dict(zip(_POINT_KEYS, values, strict=True)) for values in record["points"]]
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps({"format": _POINTS_FORMAT, "counts": records}), "utf-8")


def read_point_counts(path: Path) -> tuple[PointCount, ...]:
    """Return the point counts in the JSON file `path`."""
    try:
        document = json.loads(read_if_present(path) or b"")
        if document["format"] > _POINTS_FORMAT:
            raise NoisysegError(f"{path} was written by a newer release. Upgrade to use it.")
        if document["format"] == 1:
            document["counts"] = [{key: document[key] for key in ("pixels", "points")}]
        for record in document["counts"]:
            record["pixels"] = tuple(record["pixels"])
            record["points"] = tuple(_deserialise(Point, _POINT_KEYS, point) for point in record["points"])
        return tuple(_deserialise(PointCount, _POINT_COUNT_KEYS, record) for record in document["counts"])
    except (ValueError, KeyError, TypeError) as error:
        raise NoisysegError(f"{path} is damaged, or is not a point count ({error}).") from None


def _deserialise[T: (Point, PointCount)](record_type: type[T], keys: Sequence[str], record: Mapping[str, Any]) -> T:
    field_names = {key: field.name for key, field in zip(keys, fields(record_type), strict=True)}
    return record_type(**{field_names[key]: record[key] for key in record})


def _get_autosave_root() -> Path:
    return Path(os.environ.get("NOISYSEG_AUTOSAVE") or user_data_path("napari-noisyseg", appauthor=False) / "autosave")


def _get_standalone_parent(path: Path) -> Path:
    return _get_autosave_root() / compute_digest(path.name, path.stat().st_size if path.is_file() else None)


def _get_autosave_directory(image: ProjectImage, run_path: Path | None) -> Path:
    """Return a directory that is separate for each `run_path`, and independent of the location of `image`."""
    if run_path is not None:
        return _get_autosave_root() / compute_digest(image.key, str(run_path.resolve()))
    if image.path is None:
        return _get_autosave_root() / image.version
    return _get_standalone_parent(image.path) / compute_digest(image.fingerprint, image.scan_index)


def _get_legacy_directory(image: ProjectImage, run_path: Path | None) -> Path:
    """Return the autosave directory of release 0.2, which was keyed by the file's path, size and mtime."""
    if image.path is None or image.scan_index is not None:
        return _get_autosave_directory(image, run_path)
    status = image.path.stat() if image.path.exists() else None
    file_key = (str(image.path.resolve()), status and (status.st_size, status.st_mtime_ns))
    return _get_autosave_root() / compute_digest(file_key, run_path and str(run_path.resolve()))


def _get_content_link(image: ProjectImage, path: Path) -> Path:
    """Return the file that names the last standalone autosave of the content of `image`, under any file name."""
    size = path.stat().st_size if path.is_file() else 0
    return _get_autosave_root() / "by-content" / str(size) / compute_digest(image.fingerprint, image.scan_index)


class _Autosave(NamedTuple):
    image: ProjectImage
    """With the autosaved changes."""
    palette: dict[str, str]
    removed_keys: set[str]
    """The annotations that were deleted since the save."""


def _read_autosave(directory: Path, image: ProjectImage) -> _Autosave | None:
    """Return the autosave in `directory`, merged with `image`, or None if there is none."""
    if (content := read_if_present(directory / _CLASSES_FILE)) is None:
        return None
    try:
        document = json.loads(content)
        if document["format"] > _AUTOSAVE_FORMAT:
            raise NoisysegError(f"The drawings on {image.name} were made with a newer release. Upgrade to use them.")
        palette, base_keys = dict(document["classes"]), set(document.get("base", get_annotation_keys(image)))
    except (ValueError, KeyError, TypeError):
        raise NoisysegError(f"The autosave of {image.name} is damaged. Move {directory} away to go on.") from None
    load_annotations(merged := copy(image), directory, _AUTOSAVE_STEM)
    # Release 0.2.0 stored the counts that were sampled on other masks in `earlier/`.
    paths = (path for path in list_directory(directory / "earlier") if path.suffix == ".json")
    merged.add_point_counts(count for path in paths for count in read_point_counts(path))
    removed_keys = base_keys - get_annotation_keys(merged)
    merge_annotations(merged, base_keys, image)
    return _Autosave(merged, palette, removed_keys)


def _write_autosave_files(
    directory: Path, image: ProjectImage, palette: Mapping[str, str], base_keys: Set[str]
) -> None:
    for kind in SHAPE_KINDS:
        path = directory / get_annotation_file_name(kind, _AUTOSAVE_STEM)
        if shapes := getattr(image.annotations, kind):
            write_shapes(path, shapes, palette)
        else:
            path.unlink(missing_ok=True)
    write_point_counts(directory / get_annotation_file_name(POINTS_KIND, _AUTOSAVE_STEM), image.point_counts)
    document = {"format": _AUTOSAVE_FORMAT, "classes": dict(palette), "base": sorted(base_keys)}
    with write_atomically(directory / _CLASSES_FILE) as temporary_path:
        temporary_path.write_text(json.dumps(document), "utf-8")


def write_autosave(
    image: ProjectImage, run_path: Path | None, palette: Mapping[str, str], previous: ProjectImage, saved_keys: Set[str]
) -> None:
    """Autosave `image` for `run_path`, and for no run too if it is standalone.

    Args:
        palette: The colour of every class, in order.
        previous: `image` before the edit. Another window's unsaved edits, which it lacks, stay in the autosave.
        saved_keys: The annotation keys of `image` in the run directory, which are the base of a later merge.
    """
    if image.is_standalone and not image.fingerprint:
        image.refresh_fingerprint()
    if run_path is not None:
        directory, merged = _get_autosave_directory(image, run_path), copy(image)
        if stored := _read_autosave(directory, previous):
            merge_annotations(merged, get_annotation_keys(previous), stored.image)
            saved_keys = saved_keys | (stored.removed_keys - get_annotation_keys(merged))
            labels = {shape.label for shape in merged.annotations.labelled_shapes} - palette.keys()
            palette = {**palette, **{name: colour for name, colour in stored.palette.items() if name in labels}}
        _write_autosave_files(directory, merged, palette, saved_keys)
    if run_path is None or image.is_standalone:
        _write_autosave_files(directory := _get_autosave_directory(image, None), image, palette, frozenset())
        if image.path is not None:
            with write_atomically(_get_content_link(image, image.path)) as temporary_path:
                temporary_path.write_text(directory.parent.name, "utf-8")


def restore_autosave(image: ProjectImage, run_path: Path | None) -> dict[str, str]:
    """Merge the autosave of `image` for `run_path` into it, and return its palette, or {} if there is no autosave."""
    path = image.path if run_path is None else None
    # Fingerprinting is slow, so it is done only if a file of this size has an autosave.
    if path and (is_present(_get_standalone_parent(path)) or is_present(_get_content_link(image, path).parent)):
        image.refresh_fingerprint()
    directories = [_get_autosave_directory(image, run_path), _get_legacy_directory(image, run_path)]
    if path and (parent_name := read_if_present(_get_content_link(image, path))):
        directories.append(_get_autosave_root() / parent_name.decode() / directories[0].name)
    for directory in directories:
        if stored := _read_autosave(directory, image):
            image.annotations, image.point_counts = stored.image.annotations, stored.image.point_counts
            return stored.palette
    return {}


def clear_autosave(image: ProjectImage, run_path: Path) -> None:
    """Delete the autosave of `image`, which was just saved to `run_path`, but for another window's unsaved edits."""
    directory, saved_keys = _get_autosave_directory(image, run_path), get_annotation_keys(image)
    if (legacy_directory := _get_legacy_directory(image, run_path)) != directory:
        remove_path(legacy_directory)
    if (stored := _read_autosave(directory, image)) and get_annotation_keys(stored.image) != saved_keys:
        _write_autosave_files(directory, stored.image, stored.palette, saved_keys)
    else:
        remove_path(directory)
