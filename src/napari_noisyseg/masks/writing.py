"""Export of masks in each file format."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from napari_noisyseg.atomic import write_atomically
from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.masks.ome_tiff import write_ome_tiff
from napari_noisyseg.masks.png import write_png
from napari_noisyseg.masks.pyramid import MASK_TILE_SIZE
from napari_noisyseg.masks.store import MaskStore
from napari_noisyseg.parallel import map_threaded
from napari_noisyseg.progress import Job, Progress
from napari_noisyseg.shapes.shape import Shape
from napari_noisyseg.shapes.tracing import trace_outlines
from napari_noisyseg.tiling import Window

MASK_SUFFIXES = {"png": ".png", "ome-zarr": ".ome.zarr", "ome-tiff": ".ome.tif", "geojson": ".geojson"}
# Both are read whole. Pillow refuses a PNG over 179 megapixels, and outlines run to hundreds of megabytes.
MAX_MEGAPIXELS = {"png": 175, "geojson": 100}


def infer_mask_format(path: Path, other_suffixes: Sequence[str] = ()) -> str:
    """Return the format for the suffix of `path`. The error also lists the caller's `other_suffixes`."""
    for name, suffix in MASK_SUFFIXES.items():
        if path.name.lower().endswith(suffix):
            return name
    raise NoisysegError(f"{path.name} must end in one of {', '.join([*other_suffixes, *MASK_SUFFIXES.values()])}.")


def check_mask_size(format: str, shape: Sequence[int]) -> None:
    """Raise if a mask of `shape` cannot be written as `format`. Call it before prediction."""
    if format not in MASK_SUFFIXES:
        raise NoisysegError(f'"{format}" is not a mask format. Choose from {", ".join(MASK_SUFFIXES)}.')
    megapixels = int(shape[0]) * int(shape[1]) / 1e6
    if format in MAX_MEGAPIXELS and megapixels > MAX_MEGAPIXELS[format]:
        raise NoisysegError(
            f"A {format} mask is limited to {MAX_MEGAPIXELS[format]} megapixels, and this image has "
            f"{megapixels:,.1f}. Write it as ome-zarr or ome-tiff."
        )


def write_mask(store: MaskStore, path: Path, format: str) -> Job[None]:
    """Write the complete mask `store` as `format`. If the job fails or is cancelled, `path` is unchanged."""
    check_mask_size(format, store.shape)
    stage = f"Writing {path.name}"
    try:
        if format == "geojson":
            yield from _write_geojson(store, path, stage)
        else:
            write = {"png": write_png, "ome-tiff": write_ome_tiff, "ome-zarr": _write_ome_zarr}[format]
            with write_atomically(path) as temporary_path:
                yield from write(store, temporary_path, stage)
    except OSError as error:
        raise NoisysegError(f"{path} cannot be written: {error.strerror or error}.") from error


def _write_ome_zarr(store: MaskStore, path: Path, stage: str) -> Job[None]:
    copy = MaskStore.create_empty(store.shape, path, store.microns_per_pixel, store.classes, store.colours)
    grid = list(Window.from_shape(store.shape).iter_tiles(MASK_TILE_SIZE))
    with closing(map_threaded(partial(copy.copy_tile, store), grid)) as written:
        for done, _ in enumerate(written, 1):
            yield Progress(stage, done, len(grid))
    copy.finalise_pyramid()


def _write_geojson(store: MaskStore, path: Path, stage: str) -> Job[None]:
    from napari_noisyseg.shapes.geojson import open_feature_writer

    grid = list(Window.from_shape(store.shape).iter_tiles(MASK_TILE_SIZE))
    with open_feature_writer(path, dict(zip(store.classes, store.colours, strict=False))) as write:
        for done, tile in enumerate(grid, 1):
            for value, outline in trace_outlines(store.levels[0][tile.slices], tile.top, tile.left).items():
                write(Shape(outline, store.classes[value - 1]))
            yield Progress(stage, done, len(grid))
