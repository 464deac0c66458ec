"""Discovery of the images in files and directories, and their unique names."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from stat import S_ISDIR, S_ISREG

from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.slides.dicom_series import read_series_uid
from napari_noisyseg.slides.formats import is_image, read_file_mode, strip_suffix
from napari_noisyseg.slides.ome_fileset import find_redundant_files
from napari_noisyseg.slides.scans import is_noisyseg_mask, list_scans

MANIFEST_FILE_NAME = "noisyseg.json"
"""The file that identifies a run directory."""
_SYSTEM_DIRECTORIES = {
    *("$recycle.bin", "recycler", "#recycle", "#snapshot", "@eadir"),
    *("__macosx", "lost+found", "system volume information"),
}


@dataclass(frozen=True)
class ImageFile:
    path: Path
    name: str
    """The path relative to the directory that was searched."""
    stem: str
    """The name without its suffix."""
    output_stem: str
    """`stem`, or `name` if two images have the same stem."""
    scan_index: int | None = None
    """The index of the scan, if the file contains several."""


def is_run_directory(path: Path) -> bool:
    """Return whether `path` contains a manifest. Raise NoisysegError if it cannot be read."""
    try:
        return S_ISREG(read_file_mode(path / MANIFEST_FILE_NAME))
    except OSError as error:
        raise NoisysegError(f"{path} cannot be read: {error.strerror}") from error


def is_ignored_path(name: str) -> bool:
    """Return whether `name` is that of a hidden file or of an operating system's directory."""
    return name.startswith(".") or name.casefold() in _SYSTEM_DIRECTORIES


def find_images(paths: Iterable[str | os.PathLike[str]]) -> list[ImageFile]:
    """List the files in `paths` and the images below its directories, once each, in natural order of their names.

    An unreadable entry of a directory is listed too, so that opening it reports the error.
    """
    roots = [Path(path) for path in paths]
    path_depths: dict[object, tuple[Path, int]] = {}
    for root in roots:
        try:
            if not (mode := read_file_mode(root)):
                raise NoisysegError(f"{root} does not exist")
            is_searched = S_ISDIR(mode) and not is_image(root)
        except OSError as error:
            raise NoisysegError(f"{root} cannot be read: {error.strerror}") from error
        for path in _search_directory(root, set()) if is_searched else [root]:
            depth = len(path.relative_to(root).parts) if is_searched else 1
            path_depths.setdefault(_get_identity(path), (path, depth))
    if not path_depths:
        raise NoisysegError(f"No images were found in {', '.join(map(str, roots)) or 'an empty list'}")
    depths = dict(path_depths.values())
    redundant_paths = find_redundant_files(depths)
    names = _build_unique_names({path: depth for path, depth in depths.items() if path not in redundant_paths})
    stems = {path: strip_suffix(name) for path, name in names.items()}
    output_stems = dict(stems)
    # Repeated, because the name `a.png` that resolves one collision may be the stem of `a.png.tif`.
    while collisions := [path for path in _find_collisions(output_stems) if output_stems[path] != names[path]]:
        output_stems.update({path: names[path] for path in collisions})
    images = []
    for path, name in names.items():
        stem, output_stem = stems[path], output_stems[path]
        scans = [
            ImageFile(path, f"{name} - {title}", f"{stem} - {title}", f"{output_stem} - {title}", scan_index)
            for scan_index, title in list_scans(path).items()
        ]
        images += scans or [ImageFile(path, name, stem, output_stem)]
    return sorted(images, key=lambda image: _get_natural_key(image.name))


def _search_directory(directory: Path, visited: set[Path]) -> Iterator[Path]:
    # Symbolic links are followed, and may form a cycle.
    if directory.resolve() in visited:
        return
    visited.add(directory.resolve())
    try:
        entries = sorted(directory.iterdir(), key=lambda path: _get_natural_key(path.name))
    except OSError as error:
        if len(visited) == 1:
            raise NoisysegError(f"{directory} cannot be searched: {error.strerror}") from error
        yield directory
        return
    if directory / MANIFEST_FILE_NAME in entries:
        return
    sidecars = {path.with_suffix("") for path in entries if path.suffix.lower() == ".mrxs"}
    sidecars |= {path.with_name(f"_{path.stem}_") for path in entries if path.suffix.lower() == ".vsi"}
    for path in entries:
        if is_ignored_path(path.name) or path in sidecars:
            continue
        try:
            if is_image(path):
                if not is_noisyseg_mask(path):
                    yield path
            elif S_ISDIR(read_file_mode(path)) and path.suffix.lower() != ".zarr":
                yield from _search_directory(path, visited)
        except OSError:
            yield path


def _get_identity(path: Path) -> object:
    series_uid = read_series_uid(path) if path.suffix.lower() == ".dcm" else None
    return (path.resolve().parent, series_uid) if series_uid else path.resolve()


def _build_unique_names(depths: dict[Path, int]) -> dict[Path, str]:
    """Name each path by its last `depths[path]` components, or more where names collide."""
    parts = {path: Path(os.path.normpath(path.absolute())).parts[1:] for path in depths}
    while True:
        names = {path: "/".join(parts[path][-depth:]) for path, depth in depths.items()}
        # Names that differ only in case collide on some file systems. A longer path helps only if the parents differ.
        collisions = _find_collisions(names)
        name_parents = {(names[path].casefold(), parts[path][: -depths[path]]) for path in collisions}
        parent_counts = Counter(name for name, _ in name_parents)
        ambiguous = [path for path in collisions if parent_counts[names[path].casefold()] > 1]
        if not (deeper := {path: depths[path] + 1 for path in ambiguous if depths[path] < len(parts[path])}):
            break
        depths = depths | deeper
    # Any remaining duplicates are the same path on different drives.
    occurrences: Counter[str] = Counter()
    for path, name in names.items():
        occurrences[name] += 1
        if occurrences[name] > 1:
            names[path] = f"{occurrences[name]}/{name}"
    return names


def _find_collisions(names: dict[Path, str]) -> list[Path]:
    counts = Counter(name.casefold() for name in names.values())
    return [path for path, name in names.items() if counts[name.casefold()] > 1]


def _get_natural_key(name: str) -> tuple[list[str | int], str]:
    tokens = re.split(r"(\d+)", name.casefold())
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)], name
