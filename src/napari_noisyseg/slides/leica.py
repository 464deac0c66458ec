"""Leica LIF. Each image in the file is a scan, and is decoded in full."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np
from liffile import LifFile

from napari_noisyseg.arrays import Array
from napari_noisyseg.slides.axes import check_axes, create_array_raster
from napari_noisyseg.slides.channels import infer_channel_order, reorder_channels
from napari_noisyseg.slides.colour import convert_rasters_to_rgb
from napari_noisyseg.slides.level import Scan
from napari_noisyseg.slides.mosaic import create_tiled_raster
from napari_noisyseg.slides.pixel_size import parse_pixel_size
from napari_noisyseg.slides.truncation import check_row_truncation
from napari_noisyseg.tiling import Window

_COLOUR_BY_TAG = {"1": "red", "2": "green", "3": "blue"}


def list_scans(path: Path) -> dict[int, str]:
    """Return the name of each image in `path` by its index."""
    with LifFile(path) as file:
        return {index: image.name for index, image in enumerate(file.images)}


def read_scan(path: Path, scan_index: int | None) -> Scan:
    """Read the metadata of image `scan_index` of `path`, or of the first if None."""
    with LifFile(path) as file:
        image, unread_count = file.images[scan_index or 0], len(file.images) - 1 if scan_index is None else 0
        sizes, dtype, coords = dict(image.sizes), np.dtype(image.dtype), image.coords
        channels = image.xml_element.findall("Data/Image/ImageDescription/Channels/ChannelDescription")
    channels.sort(key=lambda channel: int(channel.attrib["BytesInc"]))
    if sizes.get("M", 1) > 1:
        raise ValueError("its tiles are not stitched. Merge them in LAS X, or export the merged image")
    axes, shape = "".join(axis[0] for axis in sizes), (sizes["Y"], sizes["X"])
    check_axes(axes, list(sizes.values()))
    order = _get_channel_order(channels, is_interleaved="S" in sizes) if len(channels) > 1 else None

    def decode_image(window: Window) -> Array:
        with LifFile(path) as file:
            samples = file.images[scan_index or 0].asarray()
        check_row_truncation(samples.reshape(-1, shape[1] * sizes.get("S", 1)))
        return create_array_raster(samples, axes).read(window)

    raster = create_tiled_raster(shape, (*shape, sizes.get("S", sizes.get("C", 1))), dtype, decode_image)
    width, height = (abs(float(coords[axis][1] - coords[axis][0])) if axis in coords else None for axis in "XY")
    rasters = convert_rasters_to_rgb([reorder_channels(raster, order)])
    return Scan(rasters, parse_pixel_size(width, height, "m"), unread_count)


def _get_channel_order(channels: Sequence[Element], *, is_interleaved: bool) -> list[int]:
    """Identify `channels`, in stored order, by a colour camera's tags or else by their display colour names."""
    tags = [_COLOUR_BY_TAG.get(channel.attrib["ChannelTag"]) for channel in channels]
    if is_interleaved and tags[:2] == ["blue", "green"]:
        return [0, 1, 2]  # liffile has already reversed these.
    order = infer_channel_order(tags) or infer_channel_order([channel.get("LUTName") for channel in channels])
    if order is None:
        raise ValueError("its channels are not named red, green and blue. Export it as an RGB TIFF")
    return order
