"""Whether a study keeps its model, so that adding images does not change the numbers of the others."""

from collections.abc import Collection
from pathlib import Path

from napari_noisyseg.digests import compute_digest
from napari_noisyseg.models.model import Model
from napari_noisyseg.project.image import ProjectImage
from napari_noisyseg.project.project import Project
from napari_noisyseg.project.provenance import TrainingDigests, compute_content_fingerprint, get_shape_keys
from napari_noisyseg.project.storage.run_directory import MODEL_FILE


def describe_training(project: Project, initial_model: Model | None) -> TrainingDigests:
    """Return every digest of a model that is trained on `project` now, starting from `initial_model`."""
    inputs = [
        (image.domain_digest, get_shape_keys(image.annotations.override_regions), image.annotations.load_warnings)
        for image in project.images
    ]
    label_files = {
        f"{image.version}/{source}": compute_content_fingerprint(path)
        for image in project.images
        for source, path in image.label_images.items()
        if isinstance(path, Path)
    }
    return project.compute_training_digests()._replace(
        files=compute_digest(inputs),
        image_versions={image.name: image.version for image in project.images},
        label_files=label_files,
        # The id under a fixed algorithm version depends on the model alone.
        initial_model=initial_model.compute_id(1) if initial_model else "",
    )


def try_keep_model(project: Project, current: TrainingDigests, readable_images: Collection[ProjectImage]) -> bool:
    """Return whether the model of `project` is still valid for the `current` digests, and update its own if so.

    It is valid if its settings and labels are unchanged, at least one of its training images is among
    `readable_images`, and no training image has been replaced by other content.
    """
    model, trained, saved_images = project.model, project.training_digests, project.get_saved_images()
    if model is None or trained is None or current.initial_model not in ("", trained.initial_model):
        return False
    saved_names = {key: image.name for key, image in saved_images.items()}
    if trained[:3] not in (current[:3], project.compute_training_digests(saved_names)[:3]):
        return False
    if (versions := trained.image_versions) is None:
        # Release 0.3.0 listed neither its images nor its label files, and a model that was applied has none.
        if project.model_file != MODEL_FILE or current.label_files:
            return False
        versions = {image.name: image.version for image in saved_images.values()}
    label_files = trained.label_files or {}
    if any(label_files.get(key, digest) != digest for key, digest in (current.label_files or {}).items()):
        return False
    versions = {name: version for name, version in versions.items() if name not in model.card.excluded_images}
    names_by_version = {image.version: image.name for image in readable_images}
    absent_names = {name for name, version in versions.items() if version not in names_by_version}
    known_versions = set(versions.values())
    is_replaced = any(image.name in absent_names and image.version not in known_versions for image in readable_images)
    if is_replaced or len(absent_names) == len(versions):
        return False
    renamed_versions = {name: versions[name] for name in absent_names}
    renamed_versions |= {name: version for version, name in names_by_version.items() if version in known_versions}
    project.training_digests = trained._replace(
        labels=current.labels, strokes=current.strokes, image_versions=renamed_versions
    )
    return True
