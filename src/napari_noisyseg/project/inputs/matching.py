"""Matching the files in a directory to images by name."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.masks.label_images import LABEL_SUFFIXES
from napari_noisyseg.shapes.files import SHAPE_SUFFIXES, has_overlay
from napari_noisyseg.slides.discovery import ImageFile, is_ignored_path
from napari_noisyseg.slides.formats import strip_suffix

LABEL_FILE_SUFFIXES = (*LABEL_SUFFIXES, ".jpg", ".jpeg")
"""JPEG is included so that it is rejected with a reason rather than ignored."""


def require_matching_files(directory: Path, images: Sequence[ImageFile], suffixes: tuple[str, ...]) -> dict[int, Path]:
    """Return the result of `match_files`, or raise if no file in `directory` matches."""
    if not (matches := match_files(directory, images, suffixes)):
        raise NoisysegError(
            f"No file in {directory} belongs to any of the images. Each needs its image's subfolder and stem, "
            f"such as {images[0].stem}{'.png' if suffixes == LABEL_FILE_SUFFIXES else suffixes[0]}."
        )
    return matches


def match_files(directory: Path, images: Sequence[ImageFile], suffixes: tuple[str, ...]) -> dict[int, Path]:
    """Map indices in `images` to the files in `directory` that have the same name or stem and one of `suffixes`.

    If `suffixes` is `SHAPE_SUFFIXES`, an image that has no such file matches a TIFF with an ImageJ overlay.
    """
    if not directory.is_dir():
        raise NoisysegError(f"{directory} is not a folder. Give the folder that holds one file for each image.")
    indices_by_name = defaultdict(set)
    for index, image in enumerate(images):
        for name in (image.stem, image.name):
            indices_by_name[_normalise_name(name)].add(index)
    matches: dict[int, Path] = {}
    overlays: dict[int, Path] = {}
    for path in _iter_files(directory):
        name = _normalise_name(_strip_suffixes(path.relative_to(directory).as_posix()))
        indices = sorted(indices_by_name.get(name, ()))
        if not path.name.lower().endswith(suffixes):
            if len(indices) == 1 and suffixes == SHAPE_SUFFIXES and has_overlay(path):
                overlays[indices[0]] = path
            continue
        if len(indices) > 1:
            first, second = (images[index].name for index in indices[:2])
            raise NoisysegError(
                f"{path} could belong to {first} or to {second}. Rename it, for example to {first}{path.suffix}."
            )
        if indices and (other_path := matches.setdefault(indices[0], path)) != path:
            raise NoisysegError(f"{other_path} and {path} both belong to {images[indices[0]].name}. Remove one.")
    return {index: path.absolute() for index, path in (overlays | matches).items()}


def find_unused_files(directory: Path, images: Sequence[ImageFile], used: Collection[Path]) -> dict[str, int | None]:
    """Map each file in `directory` but not in `used` to the index of an unmatched image whose stem starts its name."""
    known_paths = {*used, *(image.path.absolute() for image in images)}
    matched_stems = {_normalise_name(_strip_suffixes(path.name)) for path in used}
    indices = {_normalise_name(image.stem.rpartition("/")[2]): index for index, image in enumerate(images)}
    unused = {}
    for path in _iter_files(directory):
        if path.absolute() not in known_paths and path.name.casefold() not in ("thumbs.db", "desktop.ini"):
            name = _normalise_name(path.name)
            prefixes = [name[: separator.start()] for separator in re.finditer(r"[\W_]", name)]
            stem = next((prefix for prefix in reversed(prefixes) if prefix in indices), None)
            index = None if stem is None or stem in matched_stems else indices[stem]
            unused[path.relative_to(directory).as_posix()] = index
    return unused


def _strip_suffixes(name: str) -> str:
    """Like `strip_suffix`, but `a.geojson.gz` and `a.geojson.zip` also give `a`."""
    return strip_suffix(re.sub(r"(\.(?:geo)?json)\.(?:gz|zip)$", r"\1", name, flags=re.IGNORECASE))


def _normalise_name(name: str) -> str:
    """Return `name` in NFC and case-folded, because macOS decomposes accents and Windows ignores case."""
    return unicodedata.normalize("NFC", name).casefold()


def _iter_files(directory: Path) -> Iterator[Path]:
    def raise_error(error: OSError) -> None:
        raise NoisysegError(f"{error.filename} cannot be searched, so its files would be missed: {error.strerror}.")

    for parent, subdirectories, file_names in os.walk(directory, onerror=raise_error):
        stores = [name for name in subdirectories if name.lower().endswith(".zarr")]
        subdirectories[:] = sorted(name for name in subdirectories if not is_ignored_path(name) and name not in stores)
        yield from (Path(parent, name) for name in sorted([*file_names, *stores]) if not is_ignored_path(name))
