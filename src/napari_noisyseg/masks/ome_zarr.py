"""The directories and metadata of an OME-Zarr 0.4 label image, the version that most viewers open."""

import json
from collections.abc import Sequence
from pathlib import Path

from napari_noisyseg.masks.chunks import COMPRESSOR, get_chunk_size
from napari_noisyseg.masks.pyramid import PYRAMID_FACTOR, compute_level_shapes


def create_zarr_arrays(directory: Path, shape: Sequence[int]) -> None:
    """Create an empty pyramid of `shape` in `directory`. No viewer opens it before `write_ome_metadata`."""
    for level, (height, width) in enumerate(compute_level_shapes(shape)):
        side = get_chunk_size(level)
        for row in range(-(-height // side)):
            (directory / str(level) / str(row)).mkdir(parents=True)
        array = {
            "zarr_format": 2,
            "shape": [height, width],
            "chunks": [side, side],
            "dtype": "|u1",
            "compressor": COMPRESSOR,
            "fill_value": 0,
            "order": "C",
            "filters": None,
            "dimension_separator": "/",
        }
        _write_json(directory / str(level) / ".zarray", array)


def write_ome_metadata(
    directory: Path,
    shape: Sequence[int],
    microns_per_pixel: float | None,
    classes: Sequence[str],
    colours: Sequence[str],
) -> None:
    """Write the attributes that mark `directory` as complete. `colours` has one #rrggbb per name in `classes`."""
    pixel_size, unit = (microns_per_pixel, {"unit": "micrometer"}) if microns_per_pixel else (1.0, {})
    datasets = [
        {
            "path": str(level),
            "coordinateTransformations": [
                {"type": "scale", "scale": [pixel_size * PYRAMID_FACTOR**level] * 2},
                # Coordinates are those of pixel centres, and a block's centre is not its first pixel's.
                {"type": "translation", "translation": [pixel_size * (PYRAMID_FACTOR**level - 1) / 2] * 2},
            ],
        }
        for level in range(len(compute_level_shapes(shape)))
    ]
    axes = [{"name": name, "type": "space", **unit} for name in "yx"]
    image = {"version": "0.4", "name": "mask", "type": "nearest", "axes": axes, "datasets": datasets}
    label = {
        "version": "0.4",
        "colors": [
            {"label-value": value, "rgba": [*bytes.fromhex(colour[1:7]), 255]}
            for value, colour in enumerate(colours, 1)
        ],
        "properties": [{"label-value": value, "name": name} for value, name in enumerate(classes, 1)],
    }
    _write_json(directory / ".zgroup", {"zarr_format": 2})
    _write_json(directory / ".zattrs", {"multiscales": [image], "image-label": label})


def read_mask_shape(directory: Path) -> tuple[int, int]:
    """Return the (height, width) of a complete mask that this module wrote to `directory`."""
    array = json.loads((directory / "0" / ".zarray").read_bytes())
    if not (directory / ".zattrs").exists() or array["chunks"] != [get_chunk_size(0)] * 2:
        raise ValueError("it is unfinished, or another program wrote it")
    height, width = array["shape"]
    return height, width


def _write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=1), encoding="utf-8")
