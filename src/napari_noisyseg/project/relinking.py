"""Updating the paths of images that have moved or been renamed."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.parallel import map_threaded
from napari_noisyseg.progress import Job, Progress
from napari_noisyseg.project.identity import AMBIGUOUS_COPY_WARNING, find_ambiguous_matches, match_images
from napari_noisyseg.project.image import ProjectImage
from napari_noisyseg.project.paths import list_directory
from napari_noisyseg.project.project import Project
from napari_noisyseg.project.provenance import compute_content_fingerprint
from napari_noisyseg.slides.formats import strip_suffix


def relink_images(project: Project, image: ProjectImage, path: Path) -> list[ProjectImage]:
    """Point `image` at `path`, do the same for missing images that moved with it, and return all of them."""
    assert image.path is not None

    def matches_file(candidate: ProjectImage, file: Path) -> bool:
        return file.exists() and candidate.fingerprint in ("", compute_content_fingerprint(file))

    if not matches_file(image, path):
        raise NoisysegError(f"{path.name} is not the file that {image.name} was. Choose the same image.")
    old_parent, new_parent = image.path.parent, path.absolute().parent
    new_paths = {image: path.absolute()}
    for other in project.all_images:
        if other is not image and other.path and not other.path.exists() and other.path.drive == old_parent.drive:
            new_path = Path(os.path.normpath(new_parent / os.path.relpath(other.path, old_parent)))
            if matches_file(other, new_path):
                new_paths[other] = new_path
    for relinked, new_path in new_paths.items():
        relinked.path, relinked.is_missing, relinked.error = new_path, False, ""
    project.changed.emit()
    return list(new_paths)


def follow_renamed_images(project: Project, images: Sequence[ProjectImage]) -> Job[list[str]]:
    """Refresh the fingerprints of `images`, and return a message for each one that was renamed within its directory.

    A renamed image takes its new name and keeps its annotations. It must then be measured again.
    """
    paths, fingerprints = [image.path for image in images if image.path], {}
    for path, fingerprint in zip(paths, map_threaded(compute_content_fingerprint, paths), strict=True):
        fingerprints[path] = fingerprint
        yield Progress("Checking the images", len(fingerprints), len(paths))
    changed = [image for image in images if image.path and image.fingerprint != (fingerprints[image.path] or None)]
    matches = _find_renamed_files(project, [image for image in changed if image.fingerprint], fingerprints)
    previous_names, trained = {image.key: image.name for image in project.images}, project.training_digests
    messages = [f"{image.name} is now {incoming.name}: measure it again." for incoming, image in matches.items()]
    for image in find_ambiguous_matches(matches):
        image.add_load_warnings(AMBIGUOUS_COPY_WARNING)
    if matches:
        moved, new_paths = set(matches.values()), {incoming.path for incoming in matches}
        listed = [image for image in project.images if image in moved or image.path not in new_paths]
        taken_stems = {image.stem.casefold() for image in listed if image not in moved}
        for incoming, image in matches.items():
            while incoming.stem.casefold() in taken_stems:
                incoming.name, incoming.stem = f"2/{incoming.name}", f"2/{incoming.stem}"
            taken_stems.add(incoming.stem.casefold())
            image.move_to(incoming)
        project.set_images(listed, project.all_images)
        if trained and trained[:3] == project.compute_training_digests(previous_names)[:3]:
            current = project.compute_training_digests()
            project.training_digests = trained._replace(labels=current.labels, strokes=current.strokes)
        project.refresh_sheet()
    for image in images:
        image.is_missing = False
    for image in set(changed) & set(project.images):
        image.refresh_fingerprint()
    return messages


def _find_renamed_files(
    project: Project, displaced: Sequence[ProjectImage], fingerprints: dict[Path, str]
) -> dict[ProjectImage, ProjectImage]:
    """Map a renamed copy of each image to that image, searching the directories of the `displaced` images."""
    locations = {(image.path.parent, image.path.suffix.lower()) for image in displaced if image.path}
    candidates = []
    for directory, suffix in sorted(locations):
        with suppress(NoisysegError):  # Its images are reported as missing.
            candidates += [path for path in list_directory(directory) if path.suffix.lower() == suffix]
    unread = [path for path in candidates if path not in fingerprints]
    fingerprints = fingerprints | dict(zip(unread, map_threaded(compute_content_fingerprint, unread), strict=True))
    known = [
        image
        for image in project.images
        if image.path and image.fingerprint and (image.path.parent, image.path.suffix.lower()) in locations
    ]
    unchanged = {image.path for image in known if image.path and fingerprints.get(image.path) == image.fingerprint}
    known = [image for image in known if image.path not in unchanged]
    scans = {(image.fingerprint, image.scan_index): None for image in known}
    incoming = [
        ProjectImage(path.name, "", path, fingerprint=fingerprint, scan_index=scan_index)
        for path in candidates
        for fingerprint, scan_index in scans
        if path not in unchanged and fingerprints[path] == fingerprint
    ]
    matches = {}
    for file, image in match_images(incoming, known).items():
        assert file.path and image.path
        if file.fingerprint == image.fingerprint:
            old_name, new_name = image.path.name, file.path.name
            name = new_name.join(image.name.rsplit(old_name, 1))
            stem = strip_suffix(new_name).join(image.stem.rsplit(strip_suffix(old_name), 1))
            matches[replace(file, name=name, stem=stem)] = image
    return matches
