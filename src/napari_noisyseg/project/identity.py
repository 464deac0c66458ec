"""Matching known images to files by content, so that annotations follow an image that is renamed or moved."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path

from napari_noisyseg.parallel import map_threaded
from napari_noisyseg.project.annotation_merge import get_annotation_keys
from napari_noisyseg.project.image import ProjectImage
from napari_noisyseg.project.provenance import compute_content_fingerprint
from napari_noisyseg.slides.discovery import ImageFile

AMBIGUOUS_COPY_WARNING = "identical images with different drawings were renamed: check that it has the right ones"


def describe_files(files: Sequence[ImageFile]) -> list[ProjectImage]:
    """Return a new image, with its fingerprint, for each of `files`."""
    fingerprints = map_threaded(compute_content_fingerprint, [file.path for file in files])
    return [
        ProjectImage(
            file.name, file.output_stem, file.path.absolute(), fingerprint=fingerprint, version=fingerprint,
            scan_index=file.scan_index,
        )
        for file, fingerprint in zip(files, fingerprints, strict=True)
    ]  # fmt: skip


def get_content_id(image: ProjectImage) -> tuple[str, int | None] | None:
    """Return what identical images have in common, or None if `image` has no fingerprint."""
    return (image.fingerprint, image.scan_index) if image.fingerprint else None


def match_images(incoming: Sequence[ProjectImage], known: Sequence[ProjectImage]) -> dict[ProjectImage, ProjectImage]:
    """Map images in `incoming` one-to-one to images in `known`: by content, and else by path, as after an edit."""
    paths = {image: image.path.resolve() for image in (*incoming, *known) if image.path}
    matches: dict[ProjectImage, ProjectImage] = {}

    def match_by(get_key: Callable[[ProjectImage], Hashable], candidates: Iterable[ProjectImage] = known) -> None:
        matched, candidates_by_key = set(matches.values()), defaultdict(list)
        for image in sorted(candidates, key=lambda image: not image.has_annotations):
            if image not in matched and image in paths and (key := get_key(image)):
                candidates_by_key[key].append(image)
        for image in incoming:
            if image not in matches and (remaining := candidates_by_key.get(get_key(image))):
                matches[image] = remaining.pop(0)

    match_by(lambda image: image.fingerprint and (get_content_id(image), paths[image]))
    match_by(lambda image: image.fingerprint and (get_content_id(image), image.name.casefold()))
    match_by(lambda image: image.fingerprint and (get_content_id(image), paths[image].name.casefold()))
    match_by(get_content_id)
    match_by(lambda image: (paths[image], image.scan_index))
    never_read = (image for image in known if not image.fingerprint and image.path and not image.path.exists())
    match_by(lambda image: image.name, never_read)
    return matches


def find_ambiguous_matches(matches: dict[ProjectImage, ProjectImage]) -> list[ProjectImage]:
    """Return the known images in `matches` that were renamed together with a copy that has other annotations."""
    renamed = defaultdict(list)
    for incoming, known in matches.items():
        if Path(incoming.name).name.casefold() != Path(known.name).name.casefold():
            renamed[get_content_id(known)].append(known)
    return [image for copies in renamed.values() if len(set(map(get_annotation_keys, copies))) > 1 for image in copies]
