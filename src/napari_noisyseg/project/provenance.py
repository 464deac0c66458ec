"""Digests of the inputs of a model and a result. Either is stale if a digest differs from the current one."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from pydantic import Field

from napari_noisyseg.errors import SlideError
from napari_noisyseg.flags import Flag
from napari_noisyseg.measurements.columns import Row
from napari_noisyseg.records import StoredRecord, declare_stored_keys
from napari_noisyseg.shapes.shape import Shape
from napari_noisyseg.slides.fingerprinting import compute_fingerprint


class TrainingDigests(NamedTuple):
    """Digests of a model's training inputs. They are separate because each kind of change has its own remedy."""

    settings: str
    labels: str
    strokes: str
    files: str = ""
    """Covers every image with its exclusions. An interrupted training is reused only if this matches too."""
    image_versions: Mapping[str, str] | None = None
    """The version of each training image, by name. None if they were not recorded."""
    label_files: Mapping[str, str] | None = None
    """The fingerprint of each label image, by `IMAGE_VERSION/SOURCE`."""
    initial_model: str = ""
    """The id of the model that was updated, if any."""


class Provenance(NamedTuple):
    model_id: str
    mask_digest: str
    """Covers `model_id`, the image, and every other input of the mask."""
    measurement_digest: str
    """Covers `mask_digest`, the regions, the compartments and the point counts."""


class ImageResult(StoredRecord):
    """One image's measurements, and the names of its masks in a run directory."""

    model_config = declare_stored_keys(
        *("provenance", "rows", "flags", "counts", "directory", "region_flags"),
        *Provenance._fields,
        *Flag._fields,
        files_digest="files",
        mask_fingerprints="masks",
        thumbnail="picture",
        overlay_thumbnail="overlay",
        overlay_fingerprint="figure",
        point_class_ids="at_points",
    )

    provenance: Provenance
    files_digest: str = ""
    """Covers the package version and every input file with its mtime. Only a command sets and compares it."""
    rows: list[Row] = Field(min_length=1)
    region_flags: dict[str, list[Flag]] = {}
    """By region: the flags that its row shows as text."""
    flags: list[Flag] = []
    counts: list[list[int]] = []
    """The prediction's `flags` and `tile_counts`, so that it can be rebuilt from a saved mask."""
    mask_fingerprints: dict[str, str] = {}
    """By path relative to `directory`."""
    thumbnail: str = ""
    overlay_thumbnail: str = ""
    """Thumbnails for the report."""
    overlay_fingerprint: str = ""
    """The fingerprint of the file in `overlays/`, if one was written for this result."""
    point_class_ids: list[int] = []
    """The mask's class at each of the study's points, or 0 at a point that is not measured."""
    directory: Path | None = Field(default=None, exclude=True)
    """The directory that it was written to; None until then."""

    def find_intact_masks(self) -> dict[str, Path]:
        """Return the paths, by name, of the mask files that have been neither edited nor removed."""
        fingerprints = self.mask_fingerprints
        paths = {name: self.directory / name for name in fingerprints} if self.directory else {}
        return {name: path for name, path in paths.items() if compute_content_fingerprint(path) == fingerprints[name]}


def compute_content_fingerprint(path: Path, *, include_mtime: bool = False) -> str:
    """Return the fingerprint of `path`, optionally with its mtime, or "" if it cannot be read."""
    try:
        return compute_fingerprint(path, include_mtimes=include_mtime)
    except SlideError:
        return ""


def get_shape_keys(shapes: Iterable[Shape]) -> list[tuple[str, str, str]]:
    """Return JSON values that identify `shapes` in a digest."""
    return [(shape.label, shape.name, shape.digest) for shape in shapes]
