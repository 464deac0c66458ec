"""Writers for the benchmark's input formats. NDPI, MRXS, SCN, BIF, CZI and DICOM come only from scanners."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import tifffile
import zarr
from PIL import Image

from napari_noisyseg.arrays import Rgb


def _write_bitmap(path: Path, rgb: Rgb) -> None:
    Image.fromarray(rgb).save(path, compress_level=1, quality=90)


def _write_striped_tiff(path: Path, rgb: Rgb) -> None:
    tifffile.imwrite(path, rgb, compression="lzw", rowsperstrip=16)


def _write_ome_tiff(path: Path, rgb: Rgb) -> None:
    tifffile.imwrite(path, rgb, compression="jpeg", tile=(512, 512), ome=True)


def _write_svs(path: Path, rgb: Rgb) -> None:
    tifffile.imwrite(path, rgb, compression="jpeg", tile=(240, 240), description="Aperio \n|MPP = 0.5", metadata=None)


def _write_ome_zarr(path: Path, rgb: Rgb) -> None:
    axes: Any = [{"name": "c", "type": "channel"}, *({"name": name, "type": "space"} for name in "yx")]
    level: Any = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1, 1, 1]}]}
    group = zarr.open_group(path, mode="w", zarr_format=2)
    group.create_array("0", data=rgb.transpose(2, 0, 1), chunks=(1, 1024, 1024))
    group.attrs["multiscales"] = [{"version": "0.4", "axes": axes, "datasets": [level]}]


WRITERS: dict[str, tuple[str, Callable[[Path, Rgb], None]]] = {
    "OME-TIFF, JPEG tiles": (".ome.tif", _write_ome_tiff),
    "SVS": (".svs", _write_svs),
    "TIFF, LZW strips": (".tif", _write_striped_tiff),
    "OME-Zarr": (".ome.zarr", _write_ome_zarr),
    "PNG": (".png", _write_bitmap),
    "JPEG": (".jpg", _write_bitmap),
    "BMP": (".bmp", _write_bitmap),
}
