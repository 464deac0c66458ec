"""OME-TIFF images whose planes or metadata are in several files."""

__lazy_modules__ = ["tifffile"]

from collections.abc import Collection
from pathlib import Path
from stat import S_ISREG
from typing import NamedTuple
from xml.etree import ElementTree

import tifffile

from napari_noisyseg.slides.formats import TIFF_SIGNATURES, read_file_mode

_FILESET_SUFFIXES = (".tif", ".tiff", ".btf", ".ome")


class Fileset(NamedTuple):
    """The files of the images that one TIFF or companion file belongs to. All paths are resolved."""

    xml: str
    """The OME-XML, as tifffile needs it to open `entry_path`."""
    metadata_path: Path
    entry_path: Path
    """The TIFF to open: the file itself, or the first that a companion file lists."""
    pixel_paths: frozenset[Path]


def read_fileset(path: Path) -> Fileset | None:
    """Return the fileset of the TIFF or companion file `path`; None if it is a TIFF that needs no other file.

    Raises ValueError if a companion file is invalid, or is missing and the TIFF has only one channel.
    """
    directory, path = path.parent, path.resolve()
    if (root := _parse_ome_xml(path)) is None:
        return None
    metadata_path, uuid, is_companion = path, root.get("UUID"), not _is_tiff(path)
    if (reference := root.find("{*}BinaryOnly")) is not None:
        metadata_path = (directory / reference.get("MetadataFile", "")).resolve()
        if not _is_file(metadata_path) or (root := _parse_ome_xml(metadata_path)) is None:
            with tifffile.TiffFile(path) as tiff:
                if tiff.pages.first.samplesperpixel >= 3:
                    return None
            raise ValueError(f"its metadata file {reference.get('MetadataFile')} is missing")

    def locate_file(element: ElementTree.Element) -> Path:
        # The UUID identifies the file itself even after it is renamed.
        is_self = not is_companion and uuid is not None and (element.text or "").strip().lower() == uuid.lower()
        return path if is_self else (directory / element.get("FileName", "")).resolve()

    image_paths = {
        image: {locate_file(element) for element in image.iterfind(".//{*}TiffData/{*}UUID")} or {path}
        for image in root.findall("{*}Image")
    }
    if is_companion:
        pixel_paths = set().union(*image_paths.values()) - {path}
        if not pixel_paths:
            raise ValueError("it is OME-XML that lists no TIFF file. Export the image as OME-TIFF")
    else:
        pixel_paths = _find_connected_paths(path, image_paths.values())
        if metadata_path == path and set().union(*image_paths.values()) <= {path}:
            return None
        if not any(path in paths for paths in image_paths.values()):
            return None
    # tifffile skips these images, so without them an image's index is its series index.
    for image, paths in image_paths.items():
        if not any(map(_is_file, paths)):
            root.remove(image)
    # tifffile takes the root's UUID for that of the open file.
    root.attrib = {"UUID": uuid} if uuid else {}
    xml = ElementTree.tostring(root, encoding="unicode")
    return Fileset(xml, metadata_path, min(pixel_paths) if is_companion else path, frozenset(pixel_paths))


def list_fileset_files(path: Path) -> list[Path]:
    """List the existing files that the images of `path` are read from, in sorted order."""
    if (fileset := _try_read_fileset(path)) is None:
        return [path]
    return sorted(filter(_is_file, {fileset.metadata_path, *fileset.pixel_paths}))


def find_redundant_files(paths: Collection[Path]) -> set[Path]:
    """Return those of `paths` whose images are read through another: the first TIFF, or else the companion file."""
    filesets = {path: fileset for path in paths if (fileset := _try_read_fileset(path))}
    paths_by_target = {path.resolve(): path for path in paths}
    redundant_paths: set[Path] = set()
    visited: set[frozenset[Path]] = set()
    for path, fileset in filesets.items():
        if fileset.entry_path != path.resolve():
            # Plain TIFFs do not refer to their companion file, so only it has their metadata.
            members = [paths_by_target.get(pixel_path) for pixel_path in filter(_is_file, fileset.pixel_paths)]
            is_referenced = members and all(member in filesets for member in members)
            redundant_paths |= {path} if is_referenced else set(filter(None, members))
        elif fileset.pixel_paths in visited:
            redundant_paths.add(path)
        else:
            visited.add(fileset.pixel_paths)
    return redundant_paths


def _try_read_fileset(path: Path) -> Fileset | None:
    """Call `read_fileset` on any image; None for a failure, which opening it reports."""
    try:
        return read_fileset(path) if path.suffix.lower() in _FILESET_SUFFIXES else None
    except Exception:
        return None


def _find_connected_paths(path: Path, image_paths: Collection[set[Path]]) -> set[Path]:
    """Return `path` and the files that share an image with it, directly or through other files."""
    connected = {path}
    while added := set().union(*(paths for paths in image_paths if paths & connected)) - connected:
        connected |= added
    return connected


def _parse_ome_xml(path: Path) -> ElementTree.Element | None:
    """Return the root of a companion file, or of a TIFF's OME-XML; None if it has none."""
    if not _is_tiff(path):
        try:
            return ElementTree.parse(path).getroot()
        except ElementTree.ParseError as error:
            raise ValueError(f"{path.name} is not valid OME-XML ({error})") from error
    with tifffile.TiffFile(path) as tiff:
        xml = tiff.ome_metadata if tiff.pages else None
    return ElementTree.fromstring(xml) if xml else None


def _is_tiff(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in TIFF_SIGNATURES


def _is_file(path: Path) -> bool:
    return S_ISREG(read_file_mode(path))
