import numpy as np
import pytest
import zarr

from napari_noisyseg.errors import SlideError
from napari_noisyseg.slides.opening import open_slide
from napari_noisyseg.slides.resampling import read_scaled_window
from napari_noisyseg.tiling import Window


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_paths_come_from_the_metadata_and_scales_from_the_shapes(tmp_path, gradient, write_ome_zarr, version):
    planes = np.moveaxis(gradient, -1, 0)
    levels = {"full/image": planes, "small/image": planes[:, ::4, ::4]}
    slide = open_slide(write_ome_zarr(tmp_path / "a.ome.zarr", levels, version=version, size=250, unit="nanometer"))
    assert slide.microns_per_pixel == 0.25
    assert np.array_equal(slide.levels[0], gradient)
    assert np.array_equal(read_scaled_window(slide, Window(0, 0, 48, 64), 4), gradient[::4, ::4])


def test_bioformats2raw_layout(tmp_path, rgb, write_ome_zarr, read_pixels):
    root = tmp_path / "a.zarr"
    zarr.open_group(root, mode="w", zarr_format=2).attrs["bioformats2raw.layout"] = 3
    write_ome_zarr(root / "0", {"0": np.moveaxis(rgb, -1, 0)[None, :, None]}, axes="tczyx", version="0.4")
    for name, pixels in (("1", rgb[1:]), ("2", rgb[::4, ::4])):
        write_ome_zarr(root / name, {"0": np.moveaxis(pixels, -1, 0)}, version="0.4")
    assert np.array_equal(read_pixels(root), rgb)
    assert open_slide(root).unread_scan_count == 1


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_missing_chunks_are_white(tmp_path, rgb, write_ome_zarr, read_pixels, version):
    planes = np.moveaxis(rgb, -1, 0).astype(np.uint16) * 16
    planes[:, :32, :32], rgb[:32, :32] = 0, 255
    assert np.array_equal(read_pixels(write_ome_zarr(tmp_path / "a.zarr", {"0": planes}, version=version)), rgb)


def test_z_stack_is_rejected(tmp_path, write_ome_zarr):
    path = write_ome_zarr(tmp_path / "a.ome.zarr", {"0": np.ones((3, 8, 8), np.uint8)}, axes="zyx")
    with pytest.raises(SlideError, match="Z-stack"):
        open_slide(path)


def test_truncated_chunk_raises(tmp_path, rgb, write_ome_zarr, read_pixels):
    path = write_ome_zarr(tmp_path / "a.ome.zarr", {"0": np.moveaxis(rgb, -1, 0)})
    chunk = path / "0/c/0/0/0"
    chunk.write_bytes(chunk.read_bytes()[:100])
    with pytest.raises(SlideError, match=r"a\.ome\.zarr"):
        read_pixels(path)


def write_multiscale(path, planes, transform, **multiscale):
    multiscale["datasets"] = [{"path": "s0", "coordinateTransformations": [transform]}]
    zarr.create_group(path, attributes={"ome": {"multiscales": [multiscale]}}).create_array("s0", data=planes)
    return path


def make_axes(names="yx", units=("micrometer",) * 2):
    space_axes = [{"name": name, "type": "space"} for name in names]
    for axis, unit in zip(reversed(space_axes), reversed(units), strict=False):
        axis["unit"] = unit
    return [{"name": "c", "type": "channel"}, *space_axes]


SCALE = {"type": "scale", "scale": [1, 0.5, 0.5]}
SEQUENCE = {"type": "sequence", "transformations": [SCALE, {"type": "translation", "translation": [0, 9, 9]}]}


@pytest.mark.parametrize("output", ["intrinsic", {"name": "intrinsic"}])
@pytest.mark.parametrize("transform", [SCALE, SEQUENCE])
def test_version_0_6_uses_the_intrinsic_coordinate_system(tmp_path, rgb, transform, output):
    systems = [{"name": "atlas", "axes": make_axes(units=["meter"] * 2)}, {"name": "intrinsic", "axes": make_axes()}]
    shared = [SCALE | {"input": output, "output": {"name": "atlas"}}]
    metadata = {"coordinateSystems": systems, "coordinateTransformations": shared}
    slide = open_slide(
        write_multiscale(tmp_path / "a.zarr", np.moveaxis(rgb, -1, 0), transform | {"output": output}, **metadata)
    )
    assert slide.microns_per_pixel == 0.5
    assert np.array_equal(slide.levels[0], rgb)


def test_version_0_6_follows_a_scale_to_a_system_with_units(tmp_path, rgb):
    systems = [{"name": "intrinsic", "axes": make_axes(units=())}, {"name": "physical", "axes": make_axes()}]
    shared = [SCALE | {"input": {"name": "intrinsic"}, "output": {"name": "physical"}}]
    metadata = {"coordinateSystems": systems, "coordinateTransformations": shared}
    path = write_multiscale(tmp_path / "a.zarr", np.moveaxis(rgb, -1, 0), SCALE | {"output": "intrinsic"}, **metadata)
    assert open_slide(path).microns_per_pixel == 0.25


@pytest.mark.parametrize("names", [("row", "column"), ("dim_0", "dim_1"), ("x0", "x1"), ("Y", "X")])
def test_space_axes_have_any_name_and_separate_units(tmp_path, rgb, names):
    axes, transform = make_axes(names, ("nanometer", "micrometer")), {"type": "scale", "scale": [1, 500, 0.5]}
    slide = open_slide(write_multiscale(tmp_path / "a.zarr", np.moveaxis(rgb, -1, 0), transform, axes=axes))
    assert slide.microns_per_pixel == 0.5
    assert np.array_equal(slide.levels[0], rgb)


def test_third_space_axis_is_a_z_stack(tmp_path):
    axes = make_axes(("coronal", "row", "column"))
    with pytest.raises(SlideError, match="Z-stack"):
        open_slide(write_multiscale(tmp_path / "a.zarr", np.ones((1, 3, 8, 8), np.uint8), SCALE, axes=axes))
