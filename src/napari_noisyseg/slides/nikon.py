"""Nikon ND2. Each stage position is a scan, and is decoded in full."""

from pathlib import Path

import numpy as np
from nd2 import ND2File

from napari_noisyseg.arrays import Array
from napari_noisyseg.slides.axes import check_axes, create_array_raster
from napari_noisyseg.slides.channels import infer_channel_order, reorder_channels
from napari_noisyseg.slides.colour import convert_rasters_to_rgb
from napari_noisyseg.slides.level import Scan
from napari_noisyseg.slides.mosaic import create_tiled_raster
from napari_noisyseg.slides.pixel_size import parse_pixel_size
from napari_noisyseg.tiling import Window

_BGR_ORDER = [2, 1, 0]
"""A colour camera's sample order. nd2 returns samples as stored; Nikon's limnd2 and Bio-Formats both reverse them."""


def list_scans(path: Path) -> dict[int, str]:
    """Return the index of each stage position in `path`, with an empty name."""
    with ND2File(path) as file:
        return dict.fromkeys(range(file.sizes.get("P", 1)), "")


def read_scan(path: Path, scan_index: int | None) -> Scan:
    """Read the metadata of stage position `scan_index` of `path`, or of the first if None."""
    with ND2File(path) as file:
        sizes, dtype, channels = dict(file.sizes), file.dtype, file.metadata.channels or []
    position_count = sizes.pop("P", 1)
    axes, shape = "".join(sizes), (sizes["Y"], sizes["X"])
    check_axes(axes, list(sizes.values()))
    order = _BGR_ORDER if "S" in sizes else infer_channel_order([entry.channel.name for entry in channels])
    if "C" in sizes and order is None:
        # Swapping red and blue would classify muscle as collagen.
        raise ValueError("it does not say which of its channels is red and which blue. Export it as an RGB TIFF")

    def decode_frame(window: Window) -> Array:
        with ND2File(path) as file:
            frame = np.array(file.read_frame(scan_index or 0))
        # nd2 returns zeros for a missing frame.
        if not frame.any():
            raise ValueError("it contains no image, as when an acquisition was stopped")
        return create_array_raster(frame, axes).read(window)

    volume = channels[0].volume
    pixel_size = parse_pixel_size(*volume.axesCalibration[:2], "um") if volume.axesCalibrated[0] else None
    raster = create_tiled_raster(shape, (*shape, sizes.get("S", sizes.get("C", 1))), dtype, decode_frame)
    unread_count = position_count - 1 if scan_index is None else 0
    return Scan(convert_rasters_to_rgb([reorder_channels(raster, order)]), pixel_size, unread_count)
