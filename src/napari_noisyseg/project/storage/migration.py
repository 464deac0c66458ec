"""Results in run directories of formats 1 and 2. A result that was current then is current after migration."""

import json
from dataclasses import astuple, replace
from functools import lru_cache
from typing import Any

from napari_noisyseg.digests import compute_digest
from napari_noisyseg.flags import Flag, FlagCode
from napari_noisyseg.labels.annotations import SHAPE_KINDS
from napari_noisyseg.measurements.areas import group_regions_by_name
from napari_noisyseg.measurements.points import PointCount
from napari_noisyseg.models.model import Model
from napari_noisyseg.models.serialisation import compute_checksum
from napari_noisyseg.project.image import ProjectImage
from napari_noisyseg.project.inputs.supplied_files import load_supplied_file
from napari_noisyseg.project.paths import is_present, read_if_present
from napari_noisyseg.project.project import Project
from napari_noisyseg.project.provenance import ImageResult, Provenance, get_shape_keys
from napari_noisyseg.project.storage.autosave import POINTS_KIND
from napari_noisyseg.project.storage.manifest import ImageRecord
from napari_noisyseg.project.storage.run_directory import RunDirectory, get_result_file_name


@lru_cache(1)
def compute_format_2_model_id(model: Model) -> str:
    """Return the id that formats 1 and 2 stored for `model`."""
    settings = model.card.settings
    inputs = (settings.method, settings.classes, settings.stain, settings.reinhard, model.card.microns_per_pixel)
    return compute_checksum(json.dumps(inputs), model.get_tensors())[:12]


def migrate_image(project: Project, image: ProjectImage, record: ImageRecord, run_directory: RunDirectory) -> None:
    """Give `image`, which was loaded from `record` in `run_directory`, its result in the current format."""
    is_format_1 = run_directory.manifest.format == 1
    measured_image = _load_format_1_annotations(project, image, record, run_directory) if is_format_1 else image
    try:
        fields = json.loads(read_if_present(run_directory.root / get_result_file_name(image.stem)) or b"")
        if is_format_1:
            stored_id, is_current = fields["model_id"], _migrate_format_1_fields(fields, image, measured_image)
        else:
            stored_id, *digests = fields["provenance"]
            is_current = digests == _compute_format_2_digests(project, image, stored_id)
        provenance = Provenance(stored_id, "", "")
        if is_current and project.model and stored_id == compute_format_2_model_id(project.model):
            provenance = project.compute_provenance(measured_image)
            fields["rows"] = [row | {"model_id": project.model_id} for row in fields["rows"]]
        fields["flags"] = [Flag(FlagCode.TEXT, (text,)) for text in fields.get("flags", ())]
        fields["region_flags"] = {
            row["region"]: [Flag(FlagCode.TEXT, (row["flags"],))] if row["flags"] else [] for row in fields["rows"]
        }
        image.result = ImageResult(**fields | {"provenance": provenance, "directory": run_directory.root})
    except (ValueError, KeyError, TypeError):
        image.result = None


def _load_format_1_annotations(
    project: Project, image: ProjectImage, record: ImageRecord, run_directory: RunDirectory
) -> ProjectImage:
    """Load the files that format 1 referred to, and return a copy of `image` that has only those."""
    measured_image = ProjectImage(image.name, image.stem, image.path, label_images=image.label_images)
    for kind in (*SHAPE_KINDS, POINTS_KIND):
        if kind in record.files and is_present(path := run_directory.resolve_stored_path(record.files[kind])):
            for target in (image, measured_image):
                load_supplied_file(target, kind, path, project.settings.classes)
    return measured_image


def _migrate_format_1_fields(fields: dict[str, Any], image: ProjectImage, measured_image: ProjectImage) -> bool:
    """Copy what the result record `fields` held to the images, and return whether its regions still match."""
    image.fingerprint = image.version = measured_image.version = fields["image_fingerprint"]
    pixel_counts, domain = tuple(map(sum, zip(*fields["counts"], strict=True)))[:-2], measured_image.domain_digest
    for target in (image, measured_image):
        target.point_counts = tuple(
            replace(count, domain=domain) if count.pixels == pixel_counts else count for count in target.point_counts
        )
    # A shape that was then a region may now be an exclusion.
    region_names = [row["region"] for row in fields["rows"][1:]]
    return region_names == list(group_regions_by_name(measured_image.annotations.regions))


def _compute_format_2_digests(project: Project, image: ProjectImage, model_id: str) -> list[str]:
    """Return the mask and measurement digests of format 2, which hashed these reprs and this sentence."""
    annotations, compartments = image.annotations, project.compartments
    mask_digest = project.compute_mask_digest(image, model_id)
    measurement_digest = compute_digest(
        mask_digest,
        image.name,
        get_shape_keys(annotations.regions),
        f"Compartments(trim={compartments.trim}, vessels={compartments.vessels}, sections={compartments.sections})",
        (
            [_format_point_count(count) for count in image.point_counts if not count.study],
            [point.order for point in image.study_points],
        ),
        annotations.load_warnings,
        [
            f"the model has not learned from its {' and '.join(flag.values[0])}: train it again"  # type: ignore[arg-type]
            for flag in project.get_unused_label_flags(image)
        ],
    )
    return [mask_digest, measurement_digest]


def _format_point_count(count: PointCount) -> str:
    template = "Point(row={}, column={}, predicted={}, named={}, chance={}, order={})"
    points = ", ".join(template.format(*astuple(point)) for point in count.points) + "," * (len(count.points) == 1)
    return f"PointCount(pixels={count.pixels}, points=({points}), domain={count.domain!r}, study={count.study!r})"
