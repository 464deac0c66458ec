"""Decompression of an annotation file, and the choice of its parser and coordinate system."""

__lazy_modules__ = ["napari_noisyseg.shapes.imagej", "napari_noisyseg.shapes.overlay", "napari_noisyseg.slides.scanner"]

import gzip
from collections.abc import Iterable, Iterator
from io import BytesIO
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree
from zipfile import ZipFile

from napari_noisyseg.shapes import limits
from napari_noisyseg.shapes.coordinates import (
    read_canvas_transform,
    read_orientation_transform,
    read_stored_pixel_size,
    transform_item,
)
from napari_noisyseg.shapes.geojson import parse_geojson
from napari_noisyseg.shapes.imagej import parse_roi
from napari_noisyseg.shapes.imagescope import parse_imagescope
from napari_noisyseg.shapes.notes import ParsedItem, create_skip_note
from napari_noisyseg.shapes.overlay import read_tiff_rois
from napari_noisyseg.shapes.viewers import parse_asap, parse_ndpa
from napari_noisyseg.slides.scanner import read_ndpi_transform


def parse_file(path: Path, image: Path | None, pixel_size: float | None) -> Iterable[ParsedItem]:
    """Return the items in `path`, in finest-level pixels of `image`. `pixel_size`, in µm, applies if it has none."""
    suffix = path.suffix.lower()
    if suffix in (".tif", ".tiff"):
        return _apply_orientation(map(parse_roi, read_tiff_rois(path)), image or path)
    limits.check_file_size(path.stat().st_size)
    data = path.read_bytes()
    if data.startswith(b"PK"):
        return _parse_archive(data, image)
    if data.startswith(b"\x1f\x8b"):
        with gzip.open(BytesIO(data)) as stream:
            data = stream.read(limits.MAX_FILE_BYTES + 1)
        limits.check_file_size(len(data))
    if suffix in (".roi", ".zip"):
        return _apply_orientation([parse_roi(data)], image)
    if suffix not in (".xml", ".ndpa"):
        return parse_geojson(data)
    root = _parse_xml(data)
    if suffix == ".ndpa":
        return parse_ndpa(root, *read_ndpi_transform(image))
    if root.tag == "ASAP_Annotations":
        transform = read_canvas_transform(image)
        return (transform_item(item, transform) for item in parse_asap(root))
    # The file's own size comes first: a user's correction of it does not move the pixels.
    return parse_imagescope(root, read_stored_pixel_size(image) or pixel_size)


def _apply_orientation(items: Iterable[ParsedItem], image: Path | None) -> Iterator[ParsedItem]:
    """ImageJ shows `image` as stored, whatever its Orientation tag."""
    transform = read_orientation_transform(image)
    return (transform_item(item, transform) for item in items)


def _parse_archive(data: bytes, image: Path | None) -> Iterator[ParsedItem]:
    """Yield the items of a ZIP archive of ImageJ ROIs or of GeoJSON."""
    rois = []
    with ZipFile(BytesIO(data)) as archive:
        limits.check_file_size(sum(entry.file_size for entry in archive.infolist()))
        for entry in archive.infolist():
            path = PurePosixPath(entry.filename)
            if entry.is_dir() or path.name.startswith("."):
                continue
            if path.suffix.lower() not in (".roi", ".geojson", ".json"):
                yield create_skip_note(f"{path.name}, which is neither an ImageJ outline nor GeoJSON")
                continue
            with archive.open(entry) as stream:
                content = stream.read(entry.file_size)  # A bounded read, since the header may understate the size.
            if path.suffix.lower() == ".roi":
                rois.append(parse_roi(content, path.stem))
            else:
                yield from parse_geojson(content)
    if rois:
        yield from _apply_orientation(rois, image)


def _parse_xml(data: bytes) -> ElementTree.Element:
    depth = 0
    for event, element in ElementTree.iterparse(BytesIO(data), ("start", "end")):
        depth += 1 if event == "start" else -1
        limits.check_nesting_depth(depth)
        last_element: ElementTree.Element = element
    return last_element  # The root ends last.
