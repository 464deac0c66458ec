"""NDPI, MRXS, SCN, BIF, Philips and DICOM, through OpenSlide."""

from functools import partial
from pathlib import Path

import numpy as np
from openslide import OpenSlide, OpenSlideError
from PIL import Image

from napari_noisyseg.arrays import Rgb
from napari_noisyseg.slides.level import Scan
from napari_noisyseg.slides.mosaic import create_tiled_raster
from napari_noisyseg.slides.pixel_size import parse_pixel_size
from napari_noisyseg.tiling import Window

# OpenSlide interpolates a coarse level depending on the read's origin. A fixed tile grid makes pixels repeatable.
_TILE_SHAPE = (512, 512, 3)


def read_scan(path: Path, scan_index: int | None) -> Scan:
    """Open `path`, cropped to its scanned bounds. OpenSlide exposes one scan, whatever `scan_index`."""
    if path.suffix.lower() == ".mrxs":
        # OpenSlide would report an unreadable data directory as "unsupported or missing".
        (path.with_suffix("") / "Slidedat.ini").read_bytes()
    slide = OpenSlide(path)
    properties = slide.properties
    # The canvas may be larger than the scan, whose corner is the origin in QuPath too.
    left, top = (int(properties.get(f"openslide.bounds-{axis}", 0)) for axis in "xy")
    width = int(properties.get("openslide.bounds-width", slide.dimensions[0]))
    height = int(properties.get("openslide.bounds-height", slide.dimensions[1]))

    def decode_tile(level: int, downsample: float, bounds: Window) -> Rgb:
        origin = left + round(bounds.left * downsample), top + round(bounds.top * downsample)
        region = slide.read_region(origin, level, bounds.shape[::-1])
        background = Image.new("RGB", region.size, "white")
        background.paste(region, mask=region)
        return np.asarray(background)

    rasters = []
    for level, downsample in enumerate(slide.level_downsamples):
        shape = max(round(height / downsample), 1), max(round(width / downsample), 1)
        decode = partial(decode_tile, level, downsample)
        rasters.append(create_tiled_raster(shape, _TILE_SHAPE, np.dtype(np.uint8), decode))
    pixel_size = parse_pixel_size(properties.get("openslide.mpp-x"), properties.get("openslide.mpp-y"), "um")
    profile = slide.color_profile
    return Scan(rasters, pixel_size, icc_profile=profile.tobytes() if profile else None)


def read_ndpi_transform(path: Path | None) -> tuple[tuple[float, float], tuple[float, float]]:
    """Return the (x, y) origin of the NDPI scan `path` from the glass slide's centre, and its pixel size, in nm."""
    if path is None or path.suffix.lower() != ".ndpi":
        raise ValueError("its coordinates refer to the glass slide, so it needs the NDPI file that it was drawn on")
    try:
        # `open` raises OSError for an unreadable file, which OpenSlide would report as missing.
        with path.open("rb"), OpenSlide(path) as slide:
            centre = np.array([float(slide.properties[f"hamamatsu.{axis}OffsetFromSlideCentre"]) for axis in "XY"])
            pixel_size = 1000 * np.array([float(slide.properties[f"openslide.mpp-{axis}"]) for axis in "xy"])
            x, y = centre - pixel_size * slide.dimensions / 2
    except (OpenSlideError, KeyError):
        raise ValueError(f"{path.name} does not say where it lies on the glass slide") from None
    return (x, y), (pixel_size[0], pixel_size[1])
