"""SVS, AVS, OME-TIFF, ImageJ and plain TIFF."""

import re
import struct
from collections.abc import Sequence
from math import isclose
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, RESUNIT, TiffFile, TiffPage, TiffPageSeries

from napari_noisyseg.arrays import Array
from napari_noisyseg.slides.axes import check_axes, count_channels
from napari_noisyseg.slides.channels import concatenate_channels, order_channels
from napari_noisyseg.slides.colour import convert_rasters_to_rgb
from napari_noisyseg.slides.formats import read_file_mode
from napari_noisyseg.slides.level import Raster, Scan, is_scan_sized
from napari_noisyseg.slides.ome_fileset import Fileset, read_fileset
from napari_noisyseg.slides.orientation import apply_orientation
from napari_noisyseg.slides.pixel_size import parse_pixel_size
from napari_noisyseg.slides.tiff_page import TRUNCATION_MESSAGE, create_page_rasters
from napari_noisyseg.tiling import Window

_NON_SCAN_NAME = re.compile(r"(label|macro|overview|thumbnail)( image)?", re.IGNORECASE)
_UNITS: dict[int, str] = {
    RESUNIT.INCH: "inch",
    RESUNIT.CENTIMETER: "cm",
    RESUNIT.MILLIMETER: "mm",
    RESUNIT.MICROMETER: "um",
}


def list_scans(path: Path) -> dict[int, str]:
    """Return the name of each scan in `path` by its series index."""
    fileset = read_fileset(path)
    with _open_tiff(path, fileset) as tiff:
        scans = {} if _needs_openslide(tiff) else _find_scans(tiff, fileset)
        return {index: series.name for index, series in scans.items()}


def _open_tiff(path: Path, fileset: Fileset | None) -> TiffFile:
    if fileset is None:
        return TiffFile(path)
    if missing_names := sorted(file.name for file in fileset.pixel_paths if not read_file_mode(file)):
        raise ValueError(f"it is stored in several files, and these are missing: {', '.join(missing_names)}")
    return TiffFile(fileset.entry_path, omexml=fileset.xml)


def _needs_openslide(tiff: TiffFile) -> bool:
    return bool(tiff.is_philips or tiff.is_scn or tiff.is_bif or tiff.is_ndpi)


def _find_scans(tiff: TiffFile, fileset: Fileset | None) -> dict[int, TiffPageSeries]:
    """Return the series by index, except labels, overviews, downsampled copies and those outside `fileset`."""
    candidates = {
        index: series
        for index, series in enumerate(tiff.series[:1] if tiff.is_avs else tiff.series)
        if not _NON_SCAN_NAME.fullmatch(series.name)
        and (fileset is None or Path(series.keyframe.parent.filehandle.path).resolve() in fileset.pixel_paths)
    }
    max_area = max(map(_get_area, candidates.values()), default=0)

    def is_scan(series: TiffPageSeries) -> bool:
        if not tiff.is_ome:
            # Other formats often leave the label unnamed.
            return is_scan_sized(_get_area(series), max_area)
        larger = [other for other in candidates.values() if not is_scan_sized(_get_area(series), _get_area(other))]
        ratio, *larger_ratios = (item.keyframe.imagelength / item.keyframe.imagewidth for item in (series, *larger))
        is_copy = any(isclose(ratio, larger_ratio, rel_tol=0.02) for larger_ratio in larger_ratios)
        return _get_area(series) >= 0.02 * max_area and not is_copy

    return {index: series for index, series in candidates.items() if is_scan(series)}


def read_scan(path: Path, scan_index: int | None) -> Scan:
    """Read the metadata of series `scan_index` of `path`, or of the largest scan if None."""
    fileset = read_fileset(path)
    with _open_tiff(path, fileset) as tiff:
        _check_complete(tiff)
        if _needs_openslide(tiff):
            from napari_noisyseg.slides import scanner

            return scanner.read_scan(path, scan_index)
        if not (scans := _find_scans(tiff, fileset)):
            raise ValueError("it contains only a label or overview image")
        unread_count = len(scans) - 1 if scan_index is None else 0
        scan_index = max(scans, key=lambda index: _get_area(scans[index])) if scan_index is None else scan_index
        series = tiff.series[scan_index] if fileset else scans[scan_index]
        page = series.keyframe
        # tifffile closes the other files of a fileset, but reads some tags on demand. Closing `tiff` closes them all.
        for plane in series if fileset else ():
            if plane is not None:
                plane.parent.filehandle.open()
        ome_pixels = _find_ome_pixels(tiff, scan_index)
        # The overview of an AVS file is in strips, and tifffile takes it for a level if its size fits.
        levels = [series, *(level for level in series.levels[1:] if level.keyframe.is_tiled or not tiff.is_avs)]
        channel_count = count_channels(_get_axes(series), series.shape) if page.samplesperpixel == 1 else 1
        rasters = [_create_raster(level) for level in levels]
        rasters = order_channels(rasters, channel_count, *_read_channel_labels(tiff, ome_pixels))
        rasters = [apply_orientation(raster, page.tags.valueof("Orientation", 1)) for raster in rasters]
        rasters = convert_rasters_to_rgb(rasters, premultiplied=EXTRASAMPLE.ASSOCALPHA in page.extrasamples)
        return Scan(rasters, _read_pixel_size(tiff, page, ome_pixels), unread_count, page.iccprofile)


def _find_ome_pixels(tiff: TiffFile, series_index: int) -> ElementTree.Element | None:
    if not tiff.ome_metadata:
        return None
    elements = ElementTree.fromstring(tiff.ome_metadata).findall(".//{*}Pixels")
    width = str(tiff.series[series_index].keyframe.imagewidth)
    candidates = (*elements[series_index : series_index + 1], *elements)
    return next((element for element in candidates if element.get("SizeX") == width), None)


def _read_channel_labels(
    tiff: TiffFile, ome_pixels: ElementTree.Element | None
) -> tuple[Sequence[str | None], Sequence[Sequence[float]]]:
    """Return the names and the RGB display colours of the channels, in stored order."""
    if ome_pixels is not None:
        channels = ome_pixels.findall("{*}Channel")
        colours = [(int(channel.get("Color", -1)) & 0xFFFFFFFF).to_bytes(4)[:3] for channel in channels]
        return [channel.get("Name") for channel in channels], colours
    imagej = tiff.imagej_metadata or {}
    lut_colours = [table[:, -1].tolist() for table in imagej.get("LUTs", ()) if table.ndim == 2]
    return imagej.get("Labels", ()), lut_colours


def _get_area(series: TiffPageSeries) -> int:
    return series.keyframe.imagelength * series.keyframe.imagewidth


def _check_complete(tiff: TiffFile) -> None:
    """Raise if the page chain points past the end of the file. tifffile only logs this, and drops the pages."""
    if not tiff.pages:
        raise ValueError(TRUNCATION_MESSAGE)
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    next_offset = tiff.filehandle.read(tiff.tiff.offsetsize)
    if (
        len(next_offset) < tiff.tiff.offsetsize
        or struct.unpack(tiff.tiff.offsetformat, next_offset)[0] >= tiff.filehandle.size
    ):
        raise ValueError(TRUNCATION_MESSAGE)


def _get_axes(level: TiffPageSeries) -> str:
    # Three grey pages without axis metadata are interpreted as red, green and blue.
    is_unlabelled_rgb = level.ndim == 3 and level.axes[0] in "IQ" and level.shape[0] == 3
    return "C" + level.axes[1:] if is_unlabelled_rgb else level.axes


def _create_raster(level: TiffPageSeries) -> Raster:
    check_axes(_get_axes(level), level.shape, allow_alpha=level.keyframe.samplesperpixel == 1)
    planes: list[Raster] = []
    for page in level:
        if page is None:
            raise ValueError("one of its channels is missing or unreadable")
        # The channels of an OME-TIFF may be in separate files.
        planes += create_page_rasters(Path(page.parent.filehandle.path), page)
    keyframe = level.keyframe
    if len(level) * keyframe.size != level.size:
        raise ValueError("some of its channels are missing or unreadable")
    palette = keyframe.colormap if keyframe.photometric == PHOTOMETRIC.PALETTE and len(planes) == 1 else None
    if palette is not None:
        palette = (palette >> 8 if palette.max() > 255 else palette).T.astype(np.uint8)
    _check_photometric(keyframe)
    is_cmyk, is_inverted = keyframe.photometric == PHOTOMETRIC.SEPARATED, keyframe.photometric == PHOTOMETRIC.MINISWHITE
    is_padded = keyframe.photometric == PHOTOMETRIC.RGB and keyframe.extrasamples == (EXTRASAMPLE.UNSPECIFIED,)

    stacked = concatenate_channels(planes)

    def read_window(window: Window) -> Array:
        samples = stacked.read(window)
        if palette is not None:
            return np.take(palette, samples[..., 0], axis=0)
        if is_cmyk:
            white = np.iinfo(samples.dtype).max
            inverted = (white - samples).astype(np.uint32)
            return np.asarray((inverted[..., :3] * inverted[..., 3:] + white // 2) // white, samples.dtype)
        return ~samples if is_inverted else samples[..., :3] if is_padded else samples

    return Raster(planes[0].shape, read_window)


def _check_photometric(page: TiffPage) -> None:
    supported = [PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE]
    if page.samplesperpixel == 4:
        supported.append(PHOTOMETRIC.SEPARATED)
    # These decoders convert to RGB themselves.
    if page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.APERIO_JP2000_YCBC):
        supported.append(PHOTOMETRIC.YCBCR)
    if page.photometric not in supported:
        raise ValueError(f"its colours are stored as {PHOTOMETRIC(page.photometric).name}. Save it as RGB")


def _read_pixel_size(tiff: TiffFile, page: TiffPage, ome_pixels: ElementTree.Element | None) -> float | None:
    # tifffile returns a description that is not text as bytes, or not at all.
    description = page.tags.valueof("ImageDescription", "")
    text = description.decode("latin-1") if isinstance(description, bytes) else description
    if text.startswith("Aperio") and (match := re.search(r"\|\s*MPP\s*=\s*(\d*[.,]?\d+)", text)):
        return parse_pixel_size(match[1].replace(",", "."), None, "um")
    if ome_pixels is not None and ome_pixels.get("PhysicalSizeX"):
        width, height = ome_pixels.get("PhysicalSizeX"), ome_pixels.get("PhysicalSizeY")
        x_unit, y_unit = ome_pixels.get("PhysicalSizeXUnit", "um"), ome_pixels.get("PhysicalSizeYUnit")
        # The schema's default unit is µm, but some writers give a unit only for X.
        return parse_pixel_size(width, height, x_unit, y_unit or "um") or parse_pixel_size(
            width, height, x_unit, y_unit
        )
    olympus = tiff.sis_metadata or {}
    if size := parse_pixel_size(olympus.get("pixelsizex"), olympus.get("pixelsizey"), "m"):
        return size
    x, y = (page.tags.valueof(name, (0, 0)) for name in ("XResolution", "YResolution"))
    if not (x[0] and y[0]):
        return None
    unit = (tiff.imagej_metadata or {}).get("unit", _UNITS.get(page.resolutionunit))
    return parse_pixel_size(x[1] / x[0], y[1] / y[0], unit)
