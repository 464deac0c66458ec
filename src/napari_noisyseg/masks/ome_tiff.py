"""A tiled, pyramidal OME-TIFF."""

from contextlib import closing
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import imagecodecs
import numpy as np

from napari_noisyseg.arrays import Labels
from napari_noisyseg.lazy_array import LazyArray
from napari_noisyseg.masks.chunks import get_uniform_value, pad_to_square
from napari_noisyseg.masks.pyramid import MASK_TILE_SIZE, PYRAMID_FACTOR
from napari_noisyseg.masks.store import MaskStore
from napari_noisyseg.parallel import map_threaded
from napari_noisyseg.progress import Job, Progress
from napari_noisyseg.tiling import Window


def _compress_tile(level: LazyArray, window: Window) -> bytes:
    labels = level[window.slices]
    return _encode(labels) if (value := get_uniform_value(labels)) is None else _encode_uniform(value)


def _encode(labels: Labels) -> bytes:
    return bytes(imagecodecs.deflate_encode(pad_to_square(labels, MASK_TILE_SIZE).tobytes(), level=1))


@cache
def _encode_uniform(value: int) -> bytes:
    return _encode(np.full((MASK_TILE_SIZE, MASK_TILE_SIZE), value, np.uint8))


def write_ome_tiff(store: MaskStore, path: Path, stage: str) -> Job[None]:
    """Write `store` to `path`, and report progress as `stage`."""
    import tifffile

    grids = [list(Window.from_shape(level.shape).iter_tiles(MASK_TILE_SIZE)) for level in store.levels]
    done, total = 0, sum(map(len, grids))
    pixel_size = store.microns_per_pixel
    names = ", ".join(f"{value} {name}" for value, name in enumerate(store.classes, 1))
    metadata: dict[str, Any] = {"axes": "YX", "Name": "mask", "Description": f"0 not measured, {names}"}
    if pixel_size:
        metadata |= {"PhysicalSizeX": float(pixel_size), "PhysicalSizeY": float(pixel_size)}

    with tifffile.TiffWriter(path, bigtiff=True, ome=True) as tiff:
        for index, (level, grid) in enumerate(zip(store.levels, grids, strict=True)):
            options: dict[str, Any] = (
                {"subfiletype": 1, "metadata": None} if index else {"subifds": len(grids) - 1, "metadata": metadata}
            )
            if pixel_size:
                options["resolution"] = (1e4 / pixel_size / PYRAMID_FACTOR**index,) * 2
                options["resolutionunit"] = "CENTIMETER"
            # tifffile writes a level in one call, which has no progress or cancellation. So tiles are
            # compressed into a temporary file first, and that call only copies them.
            with (
                TemporaryFile(dir=path.parent, prefix=".") as buffer,
                closing(map_threaded(partial(_compress_tile, level), grid)) as tiles,
            ):
                sizes = []
                for tile in tiles:
                    sizes.append(buffer.write(tile))
                    done += 1
                    yield Progress(stage, done, total)
                buffer.seek(0)
                tiff.write(
                    (buffer.read(size) for size in sizes),
                    shape=level.shape,
                    dtype="uint8",
                    tile=(MASK_TILE_SIZE, MASK_TILE_SIZE),
                    compression="zlib",
                    photometric="minisblack",
                    **options,
                )
