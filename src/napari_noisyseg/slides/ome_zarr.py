"""OME-Zarr 0.4 to 0.6."""

from dataclasses import replace
from itertools import count, takewhile
from math import prod
from pathlib import Path
from typing import Any

import zarr

from napari_noisyseg.slides.axes import count_channels, create_array_raster
from napari_noisyseg.slides.channels import order_channels
from napari_noisyseg.slides.colour import convert_rasters_to_rgb, get_white_value
from napari_noisyseg.slides.formats import read_file_mode
from napari_noisyseg.slides.level import Scan, is_scan_sized
from napari_noisyseg.slides.pixel_size import parse_pixel_size

_AXIS_BY_TYPE = {"channel": "C", "time": "T"}


def list_scans(path: Path) -> dict[int, str]:
    """Return the scan indices of a bioformats2raw layout at `path`, without the label and overview that follow."""
    image_paths = takewhile(read_file_mode, (path / str(index) for index in count()))
    areas = [_read_area(image_path) for image_path in image_paths]
    return {index: "" for index, area in enumerate(areas) if is_scan_sized(area, areas[0])}


def read_scan(path: Path, scan_index: int | None) -> Scan:
    """Read the metadata of scan `scan_index` of `path`, or of the first if None."""
    root = zarr.open_group(path, mode="r")
    if "bioformats2raw.layout" not in _get_ome_attributes(root):
        return _read_image(root)
    scan = _read_image(zarr.open_group(path / str(scan_index or 0), mode="r"))
    return scan._replace(unread_scan_count=len(list_scans(path)) - 1 if scan_index is None else 0)


def _read_area(image_path: Path) -> int:
    pyramid = _get_ome_attributes(zarr.open_group(image_path, mode="r"))["multiscales"][0]
    return prod(zarr.open_array(image_path / pyramid["datasets"][0]["path"], mode="r").shape[-2:])


def _read_image(group: zarr.Group) -> Scan:
    if "multiscales" not in _get_ome_attributes(group):
        raise ValueError("it has no OME-Zarr `multiscales` metadata")
    pyramid = _get_ome_attributes(group)["multiscales"][0]
    axis_metadata, transforms = _find_coordinate_system(pyramid)
    axes = _label_axes(axis_metadata)
    arrays = [zarr.open_array(group.store_path / level["path"], mode="r") for level in pyramid["datasets"]]
    rasters = [create_array_raster(_fill_missing_chunks(array), axes) for array in arrays]
    channels = _get_ome_attributes(group).get("omero", {}).get("channels", [])
    colours = [bytes.fromhex(channel.get("color", "")) for channel in channels]
    names = [channel.get("label") for channel in channels]
    rasters = order_channels(rasters, count_channels(axes, arrays[0].shape), names, colours)
    x_axis, y_axis = axes.index("X"), axes.index("Y")
    width, height = (_compute_scale(transforms, axis) for axis in (x_axis, y_axis))
    pixel_size = parse_pixel_size(width, height, axis_metadata[x_axis].get("unit"), axis_metadata[y_axis].get("unit"))
    return Scan(convert_rasters_to_rgb(rasters), pixel_size)


def _find_coordinate_system(pyramid: Any) -> tuple[list[Any], list[Any]]:
    """Return the axes of the physical coordinate system of `pyramid`, and the finest level's transforms to it."""
    level_transforms = pyramid["datasets"][0].get("coordinateTransformations", [])
    shared_transforms = pyramid.get("coordinateTransformations", [])
    if "coordinateSystems" not in pyramid:
        return pyramid["axes"], level_transforms + shared_transforms
    # From version 0.6, levels map to an intrinsic system, and each shared transform leads to another.
    systems = {system["name"]: system["axes"] for system in pyramid["coordinateSystems"]}
    name = _get_system_name(level_transforms[0]["output"])
    if not any("unit" in axis for axis in systems[name]):
        for transform in shared_transforms:
            source, target = (_get_system_name(transform[key]) for key in ("input", "output"))
            if source == name and target in systems and transform["type"] == "scale":
                return systems[target], [*level_transforms, transform]
    return systems[name], level_transforms


def _get_system_name(reference: Any) -> Any:
    """Drafts of version 0.6 refer to a coordinate system by a string, and the release by an object."""
    return reference if isinstance(reference, str) else reference.get("name")


def _label_axes(axis_metadata: list[Any]) -> str:
    """Return a letter of `check_axes` for each axis. Unless space axes are named x and y, the last two are Y and X."""
    labels = [_AXIS_BY_TYPE.get(axis.get("type"), axis["name"][:1].upper()) for axis in axis_metadata]
    if labels.count("X") != 1 or labels.count("Y") != 1:
        space_indices = [index for index, axis in enumerate(axis_metadata) if axis.get("type") == "space"]
        if len(space_indices) < 2:
            raise ValueError(f"it has {len(space_indices)} axes of type `space`, but an image has 2")
        for index, label in zip(reversed(space_indices), "XYZ", strict=False):
            labels[index] = label
    return "".join(labels)


def _compute_scale(transforms: list[Any], axis: int) -> float:
    """Multiply the scales of `axis` in `transforms`, including those nested in a sequence."""
    return float(
        prod(
            transform["scale"][axis]
            if "scale" in transform
            else _compute_scale(transform.get("transformations", []), axis)
            for transform in transforms
        )
    )


def _get_ome_attributes(group: zarr.Group) -> Any:
    attributes = group.attrs.asdict()
    return attributes.get("ome", attributes)


def _fill_missing_chunks(array: "zarr.Array[Any]") -> "zarr.Array[Any]":
    """Make missing chunks white. Writers omit unscanned chunks, and nearly all keep the default black fill."""
    if array.fill_value:
        return array
    metadata = replace(array.metadata, fill_value=array.dtype.type(get_white_value(array.dtype)))
    return zarr.Array(zarr.AsyncArray(metadata, array.store_path))
