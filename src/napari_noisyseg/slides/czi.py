"""Zeiss CZI. Each scene is a scan, with its own corner as the origin, as in QuPath."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from czifile import CziDirectoryEntryDV, CziFile, CziSegment, CziSegmentNotFoundError, CziSubBlockSegmentData

from napari_noisyseg.arrays import Array
from napari_noisyseg.slides.axes import check_axes
from napari_noisyseg.slides.channels import infer_channel_order, reorder_channels
from napari_noisyseg.slides.colour import convert_rasters_to_rgb, get_white_value
from napari_noisyseg.slides.level import Raster, Scan
from napari_noisyseg.slides.mosaic import create_tiled_raster
from napari_noisyseg.slides.pixel_size import parse_pixel_size
from napari_noisyseg.slides.truncation import check_row_truncation
from napari_noisyseg.tiling import Window

type _Entries = Sequence[CziDirectoryEntryDV]

_TILE_SIDE = 1024
_PIXEL_TYPES = {"Gray8", "Gray16", "Bgr24", "Bgr48"}


def list_scans(path: Path) -> dict[int, str]:
    """Return the name of each scene in `path` by its index."""
    with CziFile(path) as czi:
        scenes = {entry.scene_index for entry in _read_directory(czi) if not entry.is_pyramid}
    return {scene: f"Scene {scene + 1}" for scene in sorted(scenes) if scene >= 0}


def read_scan(path: Path, scan_index: int | None) -> Scan:
    """Read the scene `scan_index` of `path`; if None, all scenes as one image, at their positions on the slide."""
    with CziFile(path) as czi:
        entries = [entry for entry in _read_directory(czi) if scan_index in (None, entry.scene_index)]
        metadata = ElementTree.fromstring(czi.metadata() if czi.header.metadata_position else "<none/>")
    base_entries = [entry for entry in entries if not entry.is_pyramid]
    if not base_entries:
        raise ValueError("it has no pixels" if scan_index is None else f"it has no scene with index {scan_index}")
    pixel_types = {entry.pixel_type.name.capitalize() for entry in base_entries}
    if len(pixel_types) > 1 or not pixel_types <= _PIXEL_TYPES:
        raise ValueError(f"its pixels are {' and '.join(sorted(pixel_types))}. Export it as 8-bit or 16-bit RGB")
    extents = {axis: _get_extent(base_entries, axis) for axis in dict.fromkeys((*base_entries[0].dims, "C"))}
    check_axes("".join(extents), [len(extent) for extent in extents.values()])
    rasters = [
        _build_raster(path, level_entries, step, extents)
        for step, level_entries in _split_levels(entries).items()
        if step <= min(len(extents["Y"]), len(extents["X"]))
    ]
    width, height = (metadata.findtext(f"Metadata/Scaling/Items/Distance[@Id='{axis}']/Value") for axis in "XY")
    channels = metadata.findall("Metadata/Information/Image/Dimensions/Channels/Channel")
    order = infer_channel_order([channel.get("Name") for channel in channels]) if len(extents["C"]) == 3 else None
    rasters = [reorder_channels(raster, order) for raster in rasters]
    return Scan(convert_rasters_to_rgb(rasters), parse_pixel_size(width, height, "m"))


def _read_segment(czi: CziFile, offset: int, segment_id: str) -> Any:
    try:
        segment = CziSegment(czi, offset)
        if segment.sid == segment_id and segment.data_offset + segment.used_size <= czi.filesize:
            return segment.data()
    except CziSegmentNotFoundError:
        pass
    raise ValueError(f"its {segment_id} segment at byte {offset} is missing or truncated. Copy the file again")


def _read_directory(czi: CziFile) -> _Entries:
    """Raise on an incomplete file, for which `czi.subblock_directory` would list only the intact subblocks."""
    header = czi.header
    entries: _Entries = _read_segment(czi, header.directory_position, "ZISRAWDIRECTORY").entries
    if any(entry.file_part not in (0, header.file_part) for entry in entries):
        raise ValueError("it is split across several files. Save it as one CZI file")
    if header.metadata_position:
        _read_segment(czi, header.metadata_position, "ZISRAWMETADATA")
    last_offset = max((entry.file_position for entry in entries), default=0)
    if last_offset > max(header.directory_position, header.metadata_position):
        subblock = _read_segment(czi, last_offset, "ZISRAWSUBBLOCK")
        if subblock.directory_entry.compression == 0:
            row_count = _get_yx(subblock.directory_entry, subblock.directory_entry.stored_shape)[0]
            check_row_truncation(subblock.data().reshape(row_count, -1))
        elif subblock.data(raw=True).endswith(bytes(64)):
            raise ValueError(f"its compressed subblock at byte {last_offset} ends in zeros. Copy the file again")
    return entries


def _get_yx(entry: CziDirectoryEntryDV, values: Sequence[int]) -> tuple[int, int]:
    return values[entry.dims.index("Y")], values[entry.dims.index("X")]


def _get_extent(entries: _Entries, axis: str) -> range:
    indexed = [(entry, entry.dims.index(axis)) for entry in entries if axis in entry.dims]
    start = min((entry.start[index] for entry, index in indexed), default=0)
    return range(start, max((entry.stop[index] for entry, index in indexed), default=1))


def _split_levels(entries: _Entries) -> dict[int, _Entries]:
    """Map each downsampling step to its subblocks in drawing order. A scene without that step uses its next finer."""
    sizes = [(max(_get_yx(entry, entry.shape)), max(_get_yx(entry, entry.stored_shape))) for entry in entries]
    # Stored sizes are rounded, so the ratio of a small subblock is too imprecise to define a level.
    steps = sorted({1} | {max(round(size / stored_size), 1) for size, stored_size in sizes if stored_size >= 256})
    scenes = defaultdict[int, dict[int, list[CziDirectoryEntryDV]]](dict)
    for entry, (size, stored_size) in zip(entries, sizes, strict=True):
        error, step = min((abs(size / step - stored_size), step) for step in steps)
        if error <= 1 + stored_size / 100 and (step > 1) == entry.is_pyramid:
            scenes[entry.scene_index].setdefault(step, []).append(entry)
    levels: dict[int, _Entries] = {}
    for step in steps:
        selected = []
        for scene_levels in scenes.values():
            selected += scene_levels.get(max((finer for finer in scene_levels if finer <= step), default=1), [])
        levels[step] = sorted(selected, key=lambda entry: (entry.scene_index, entry.mosaic_index))
    return levels


def _build_raster(path: Path, entries: _Entries, step: int, extents: dict[str, range]) -> Raster:
    dtype, sample_count = entries[0].dtype, len(extents["S"])
    tile_shape = _TILE_SIDE, _TILE_SIDE, len(extents["C"]) * sample_count
    # One row per edge: top, left, bottom, right.
    bounds = np.array([(*_get_yx(entry, entry.start), *_get_yx(entry, entry.stop)) for entry in entries]).T.copy()

    def decode_tile(window: Window) -> Array:
        tile = np.full((*window.shape, tile_shape[2]), get_white_value(dtype), dtype)
        # The slide coordinates of the pixel centres.
        y = extents["Y"].start + np.arange(window.top, window.bottom) * step + step // 2
        x = extents["X"].start + np.arange(window.left, window.right) * step + step // 2
        overlaps = (bounds[0] <= y[-1]) & (bounds[1] <= x[-1]) & (bounds[2] > y[0]) & (bounds[3] > x[0])
        # Opening parses only the file header, and a handle per tile needs no lock.
        with CziFile(path) as czi:
            for index in np.flatnonzero(overlaps).tolist():
                entry, (top, left, bottom, right) = entries[index], bounds[:, index]
                pixels, mask = _decode_subblock(czi, entry)
                rows, source_rows = _map_coordinates(y, top, bottom, pixels.shape[0])
                columns, source_columns = _map_coordinates(x, left, right, pixels.shape[1])
                channel = _get_extent([entry], "C").start - extents["C"].start
                np.copyto(
                    tile[rows, columns, channel : channel + sample_count],
                    pixels[source_rows][:, source_columns],
                    where=True if mask is None else mask[source_rows][:, source_columns, None],
                )
        return tile

    return create_tiled_raster((len(extents["Y"]) // step, len(extents["X"]) // step), tile_shape, dtype, decode_tile)


def _decode_subblock(czi: CziFile, entry: CziDirectoryEntryDV) -> tuple[Array, Array | None]:
    """Return (height, width, samples) pixels and an optional mask that is False where nothing was scanned."""
    subblock: CziSubBlockSegmentData = _read_segment(czi, entry.file_position, "ZISRAWSUBBLOCK")
    shape = _get_yx(entry, entry.stored_shape)
    pixels = np.moveaxis(subblock.data(), _get_yx(entry, range(entry.ndim)), (0, 1))
    return pixels.reshape(*shape, entry.pixel_type.samples), subblock.mask()


def _map_coordinates(coordinates: Array, start: int, stop: int, stored_size: int) -> tuple[slice, slice | Array]:
    """Return the slice of `coordinates` within [start, stop) and the stored pixel index of each."""
    target = slice(*np.searchsorted(coordinates, (start, stop)))
    indices = (coordinates[target] - start) * stored_size // (stop - start)
    is_contiguous = len(indices) > 0 and (np.diff(indices) == 1).all()
    return target, slice(indices[0], indices[-1] + 1) if is_contiguous else indices
