"""Renderings of an image with its mask: thumbnails for the report, and overlays with a scale bar."""

__lazy_modules__ = ["matplotlib", "shapely"]

import base64
import logging
from collections.abc import Sequence
from io import BytesIO
from itertools import chain
from math import ceil, floor, log10
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely
from imagecodecs import jpeg8_encode
from matplotlib import get_data_path
from PIL import Image, ImageColor, ImageDraw, ImageFont

from napari_noisyseg.atomic import write_atomically
from napari_noisyseg.classes import OTHER, PARENCHYMA, ClassSchema
from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.inference.prediction import Prediction
from napari_noisyseg.masks.store import MaskStore
from napari_noisyseg.measurements.areas import group_regions_by_name
from napari_noisyseg.measurements.compartments import RIM_REGION, Compartments, find_rim
from napari_noisyseg.measurements.section import read_mask_sample
from napari_noisyseg.progress import Job
from napari_noisyseg.slides.overview import read_overview
from napari_noisyseg.slides.slide import Slide

UNMEASURED_COLOUR, _REGION_COLOUR, _RIM_COLOUR = "#808080", "#00e5ff", "#ff00ff"
_THUMBNAIL_SIDE, _MIN_OVERLAY_SIDE, _MAX_OVERLAY_SIDE = 480, 640, 2048
_TINT_OPACITY = 0.8
_MIN_THUMBNAIL_SIDE = 8  # One JPEG block. The encoder rejects an image that is one pixel high.

logger = logging.getLogger(__name__)


class ImageMaskPair(NamedTuple):
    scan: Image.Image
    mask: Image.Image  # In the class colours, and of the same size as `scan`.
    width_microns: float | None


def get_untinted_classes(schema: ClassSchema) -> tuple[int, ...]:
    """Return the class ids of `schema` that an overlay leaves transparent, so that the tissue stays visible."""
    return (PARENCHYMA, OTHER) if schema.has_roles else ()


def _render_mask(
    mask: MaskStore, colours: Sequence[str], size: tuple[int, int], transparent_ids: Sequence[int] = ()
) -> Image.Image:
    """Return `mask` as RGBA of `size`, averaged from a finer sample so that thin collagen stays visible."""
    palette = np.array([(*ImageColor.getrgb(colour)[:3], 255) for colour in (UNMEASURED_COLOUR, *colours)], np.uint8)
    palette[list(transparent_ids), 3] = 0
    labels = Image.fromarray(read_mask_sample(mask, max(size))[0])
    labels.putpalette(palette.tobytes(), "RGBA")
    return labels.convert("RGBA").resize(size, Image.Resampling.BOX)


def _blend_mask(scan: Image.Image, prediction: Prediction, colours: Sequence[str]) -> Image.Image:
    tint = _render_mask(prediction.mask, colours, scan.size, get_untinted_classes(prediction.schema))
    return Image.blend(scan, Image.composite(tint.convert("RGB"), scan, tint), _TINT_OPACITY)


def create_thumbnails(prediction: Prediction) -> tuple[str, str]:
    """Return base64 JPEGs of the scan of `prediction` (never the label or macro image), without and with its mask.

    Both are empty if they cannot be drawn.
    """
    try:
        scan = Image.fromarray(prediction.reader.overview)
        scan.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), Image.Resampling.BOX)
        scan = scan.resize((max(scan.width, _MIN_THUMBNAIL_SIDE), max(scan.height, _MIN_THUMBNAIL_SIDE)))
        return _encode_jpeg(scan), _encode_jpeg(_blend_mask(scan, prediction, prediction.mask.colours))
    except Exception as error:  # The image is measured, and its numbers do not depend on a thumbnail.
        logger.warning("The thumbnail of %s could not be drawn: %r", prediction.reader.slide.name, error)
        return "", ""


def _encode_jpeg(image: Image.Image) -> str:
    return base64.b64encode(jpeg8_encode(np.asarray(image), 78)).decode()  # Pillow's encoder would hold the GIL.


def decode_thumbnails(scan_jpeg: str, overlay_jpeg: str) -> ImageMaskPair:
    """Decode the base64 `scan_jpeg` and `overlay_jpeg` from `create_thumbnails`."""
    scan, mask = (Image.open(BytesIO(base64.b64decode(jpeg))) for jpeg in (scan_jpeg, overlay_jpeg))
    return ImageMaskPair(scan, mask, None)


def _read_scan(slide: Slide, max_side: int) -> Job[Image.Image]:
    scale = 2 ** max(ceil(np.log2(max(slide.shape) / max_side)), 0)
    return Image.fromarray((yield from read_overview(slide, scale)))


def read_image_mask_pair(slide: Slide, mask: MaskStore, colours: Sequence[str], max_side: int) -> Job[ImageMaskPair]:
    """Render `slide`, and `mask` in its class `colours`, at most `max_side` pixels long."""
    scan = yield from _read_scan(slide, max_side)
    width_microns = slide.microns_per_pixel and slide.microns_per_pixel * slide.shape[1]
    return ImageMaskPair(scan, _render_mask(mask, colours, scan.size).convert("RGB"), width_microns)


def compute_scale_bar(width: float, unit: str = "µm") -> tuple[float, str]:
    """Return a scale bar of round length for an image of `width` in `unit`: its fraction of the width, and a label."""
    power = 10.0 ** floor(log10(width / 4))
    length = max(step * power for step in (1, 2, 5) if step * power <= width / 4)
    return length / width, f"{length / 1000:g} mm" if unit == "µm" and length >= 1000 else f"{length:g} {unit}"


def write_overlay(path: Path, prediction: Prediction, compartments: Compartments, colours: Sequence[str]) -> Job[None]:
    """Write `prediction` over its scan in the class `colours` to `path`, with regions and `compartments` outlined."""
    if path.suffix.lower() not in (".jpg", ".jpeg", ".png"):
        raise NoisysegError(f"{path.name} must end in .jpg or .png.")
    slide, schema = prediction.reader.slide, prediction.schema
    image = _blend_mask((yield from _read_scan(slide, _MAX_OVERLAY_SIDE)), prediction, colours)
    if (factor := ceil(_MIN_OVERLAY_SIDE / max(image.size))) > 1:
        image = image.resize((factor * image.width, factor * image.height), Image.Resampling.NEAREST)
    entries = enumerate(zip(schema.names, colours, strict=True), 1)
    legend = [entry for class_id, entry in entries if class_id not in get_untinted_classes(schema)]
    if sum(prediction.class_pixel_counts) < slide.pixel_count:
        legend.append(("not measured", UNMEASURED_COLOUR))
    detected_regions = yield from compartments.find_regions(prediction)
    regions = group_regions_by_name([*prediction.annotations.regions, *detected_regions])
    rim = find_rim(prediction, compartments.trim) if compartments.trim else []
    draw, outlines = ImageDraw.Draw(image), list(chain(*regions.values()))
    for name, shapes, colour in ((RIM_REGION, rim, _RIM_COLOUR), (", ".join(regions)[:40], outlines, _REGION_COLOUR)):
        legend += [(name, colour)] if shapes else []
        for ring in shapely.get_rings(shapely.get_parts([shape.geometry for shape in shapes])) if shapes else ():
            vertices = np.multiply(ring.coords, image.width / slide.shape[1])
            draw.line(vertices.ravel().tolist(), colour, 1 + max(image.size) // 1000)
    pixel_size, width = slide.microns_per_pixel, slide.shape[1]
    scale_bar = compute_scale_bar(pixel_size * width) if pixel_size else compute_scale_bar(width, "pixels")
    with write_atomically(path) as temporary_path:
        _add_footer(image, legend, *scale_bar).save(temporary_path, quality=90, subsampling=0)


def _add_footer(image: Image.Image, legend: list[tuple[str, str]], bar_fraction: float, bar_label: str) -> Image.Image:
    """Return `image` with the (name, colour) `legend` and the scale bar in a strip below, where they hide no tissue."""
    width = max(image.width, _MIN_OVERLAY_SIDE)
    em = width // 45
    font = ImageFont.truetype(Path(get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), em)  # Pillow's font has no µ.
    bar_length, positions, x, line_index = round(bar_fraction * image.width), [], em, 0
    max_x = width - max(bar_length, font.getlength(bar_label)) - 2 * em
    for name, _ in legend:
        entry_width = font.getlength(name) + 2.5 * em
        x, line_index = (em, line_index + 1) if x > em and x + entry_width > max_x else (x, line_index)
        positions.append((x, image.height + em + 3 * em * line_index // 2))
        x += round(entry_width)
    canvas = Image.new("RGB", (width, image.height + 3 * em + 3 * em * line_index // 2), "white")
    canvas.paste(image)
    draw = ImageDraw.Draw(canvas)
    for (name, colour), (x, y) in zip(legend, positions, strict=True):
        draw.rectangle((x, y, x + em, y + em), colour, "#555555")
        draw.text((x + 1.4 * em, y + em / 2), name, "black", font, "lm")
    right, top = width - em, image.height + 3 * em // 4
    draw.rectangle((right - bar_length + 1, top, right, top + em // 3), "black")
    draw.text((right, top + 0.6 * em), bar_label, "black", font, "ra")
    return canvas
