"""A synthetic whole slide of any size: one field, repeated by reflection inside an elliptical section."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from PIL import Image

from napari_noisyseg.arrays import Array, Labels
from napari_noisyseg.classes import OTHER
from napari_noisyseg.simulation.samples import SAMPLE_PIXEL_SIZE, Tissue, sample_tissue
from napari_noisyseg.tiling import Window

_TILE_SIZE, _FIELD_SIZE = 512, 1024


@dataclass(frozen=True)
class WholeSlide:
    field: Tissue
    shape: tuple[int, int]
    radius: float
    """The section's radius, where 1 touches the slide's edges and 1.5 leaves no glass."""

    def compute_truth(self, window: Window) -> Labels:
        """Return the true class ids in `window`."""
        inside = self.compute_section_mask(window, 1)
        return np.where(inside, _read_mirrored(self.field.truth, window), OTHER).astype(np.uint8)

    def compute_section_mask(self, window: Window, step: int) -> Array:
        """Return True where `window`, at a downsampling factor of `step`, is inside the section."""
        rows, columns = (
            (2 * step * (np.arange(start, stop, dtype=np.float32) + 0.5) / size - 1) ** 2
            for start, stop, size in zip(window[:2], window[2:], self.shape, strict=True)
        )
        return np.asarray(rows[:, None] < self.radius**2 - columns)


def write_whole_slide(
    path: Path, shape: tuple[int, int], *, radius: float = 0.9, severity: float = 0.45, seed: int = 0
) -> WholeSlide:
    """Write a JPEG OME-TIFF pyramid of `shape` at 0.5 µm to `path`. Most tiles repeat, so gigapixels take seconds."""
    slide = WholeSlide(sample_tissue((_FIELD_SIZE, _FIELD_SIZE), severity=severity, glass=0, seed=seed), shape, radius)
    steps = [4**level for level in range(6) if level == 0 or max(shape) // 4**level >= _TILE_SIZE]
    metadata = {"PhysicalSizeX": SAMPLE_PIXEL_SIZE, "PhysicalSizeY": SAMPLE_PIXEL_SIZE}
    with tifffile.TiffWriter(path, bigtiff=True, ome=True) as tiff:
        for step in steps:
            tiff.write(
                _iter_jpeg_tiles(slide, step),
                shape=(shape[0] // step, shape[1] // step, 3),
                dtype="uint8",
                tile=(_TILE_SIZE, _TILE_SIZE),
                compression="jpeg",
                photometric="ycbcr",
                subsampling=(2, 2),
                metadata=metadata if step == 1 else None,
                subifds=len(steps) - 1 if step == 1 else None,
                subfiletype=int(step > 1),
            )
    return slide


def _iter_jpeg_tiles(slide: WholeSlide, step: int) -> Iterator[bytes]:
    field = np.asarray(Image.fromarray(slide.field.rgb).reduce(step))
    glass = np.median(slide.field.rgb[slide.field.truth == OTHER], axis=0).clip(238).astype(np.uint8)

    def encode_tile(window: Window, inside: Array) -> bytes:
        pixels = np.where(inside[..., None], _read_mirrored(field, window), glass)
        return bytes(imagecodecs.jpeg8_encode(pixels, level=90, subsampling=(2, 2)))

    @cache
    def encode_repeated_tile(top: int, left: int, inside: bool) -> bytes:
        return encode_tile(Window(top, left, top + _TILE_SIZE, left + _TILE_SIZE), np.array(inside))

    bounds = Window(0, 0, slide.shape[0] // step, slide.shape[1] // step)
    for tile in bounds.align_to(_TILE_SIZE).iter_tiles(_TILE_SIZE):
        inside = slide.compute_section_mask(tile, step)
        if inside.all():
            yield encode_repeated_tile(tile.top % (2 * len(field)), tile.left % (2 * len(field)), True)
        else:
            yield encode_tile(tile, inside) if inside.any() else encode_repeated_tile(0, 0, False)


def _read_mirrored(field: Array, window: Window) -> Array:
    period = 2 * len(field)
    rows, columns = np.arange(window.top, window.bottom) % period, np.arange(window.left, window.right) % period
    return field.take(np.minimum(rows, period - 1 - rows), 0).take(np.minimum(columns, period - 1 - columns), 1)
