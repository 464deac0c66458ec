"""The schema of noisyseg.json, the manifest of a run directory."""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from napari_noisyseg.atomic import write_atomically
from napari_noisyseg.digests import compute_digest
from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.measurements.compartments import Compartments
from napari_noisyseg.measurements.design import DEFAULT_DESIGN, ComparisonDesign
from napari_noisyseg.measurements.groups import Sample
from napari_noisyseg.records import StoredRecord, declare_stored_keys
from napari_noisyseg.settings import Settings

RUN_FORMAT_VERSION = 3


class ImageRecord(StoredRecord):
    model_config = declare_stored_keys(
        *("name", "output_stem", "key", "path", "fingerprint", "version", "files", "notes", "error"),
        absolute_path="absolute",
        is_listed="listed",
        scan_index="scan",
    )

    name: str
    output_stem: str
    key: str
    path: str
    """Relative to the run directory if possible, so that images and results can move together."""
    absolute_path: str
    fingerprint: str = ""
    version: str = ""
    files: dict[str, str] = {}
    """`truth` and each `labels:NAME`, stored like `path`. Format 1 listed shapes and points here too."""
    notes: tuple[str, ...] = ()
    error: str = ""
    is_listed: bool = True
    scan_index: int | None = None


class Manifest(StoredRecord):
    model_config = declare_stored_keys(
        *("format", "settings", "colours", "images", "samples", "notes", "compartments"),
        *("trim", "vessels", "sections", "subject", "group", "columns"),
        *("model_id", "model_fingerprint", "comparison_design"),
        *("sheet_path", "absolute_sheet_path", "sheet_notes"),
        written_files="written",
        model_file="model",
        reference_group="versus",
        writes_overlays="overlays",
        writes_geojson="outlines",
        needs_retraining="retrain",
    )

    format: int = RUN_FORMAT_VERSION
    written_files: list[str] = []
    """Every file that a run wrote. No other is ever replaced."""
    settings: Settings | None = None
    colours: list[Annotated[str, Field(pattern="^#[0-9a-fA-F]{6}$")]] = []
    images: list[ImageRecord] = []
    model_file: str | None = None
    """The name of the model file that produced the results."""
    model_id: str = ""
    model_fingerprint: str = ""
    """The id that the results were made with, which holds while `model_file` has this fingerprint."""
    samples: dict[str, Sample] = {}
    notes: list[str] = []
    sheet_path: str | None = None
    absolute_sheet_path: str | None = None
    """Stored like the paths of an image."""
    sheet_notes: list[str] = []
    compartments: Compartments = Compartments()
    reference_group: str | None = None
    comparison_design: ComparisonDesign = DEFAULT_DESIGN
    writes_overlays: bool = False
    writes_geojson: bool = False
    needs_retraining: bool = Field(default=False, exclude=True)
    """In format 1: whether it was saved with annotations or settings that its model was not trained on."""

    def write(self, path: Path) -> None:
        """Write the manifest to `path` atomically."""
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(self.model_dump_json(indent=1), "utf-8")


def read_manifest(path: Path) -> Manifest:
    """Return the manifest at `path`, or raise if it is corrupt or has a newer format."""
    try:
        fields: dict[str, Any] = json.loads(path.read_bytes())
        if fields["format"] > RUN_FORMAT_VERSION:
            raise NoisysegError(f"{path.parent} was written by a newer release. Upgrade to use it.")
        fields["settings"] = fields["settings"] and Settings.from_stored_fields(fields["settings"])
        fields["images"] = [{"key": compute_digest(image["output_stem"])} | image for image in fields["images"]]
        manifest = Manifest(**fields)
    except (ValueError, KeyError, TypeError):
        raise NoisysegError(f"{path} is damaged. Use another folder for the results.") from None
    # A commit moves and deletes these names, so none may point outside the run directory.
    safe_names = [name for name in manifest.written_files if not Path(name).anchor and ".." not in Path(name).parts]
    return manifest.replace_fields(written_files=safe_names)
