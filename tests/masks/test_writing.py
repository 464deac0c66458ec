import json
import subprocess
import sys

import numpy as np
import pytest
import tifffile
import yaozarrs
import zarr
from PIL import Image

from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.masks.label_images import read_label_image
from napari_noisyseg.masks.pyramid import MASK_TILE_SIZE
from napari_noisyseg.masks.store import MaskStore, open_mask
from napari_noisyseg.masks.writing import MASK_SUFFIXES, check_mask_size, write_mask
from napari_noisyseg.progress import run_to_completion
from napari_noisyseg.shapes.files import read_shapes
from napari_noisyseg.tiling import Window

CLASSES, COLOURS = ("muscle", "fibrosis", "fat & µ"), ("#e69f00", "#0072b2", "#f2f2f2")


def make_store(shape, microns=0.5):
    blocks = np.random.default_rng(0).integers(0, 4, (shape[0] // 37 + 1, shape[1] // 41 + 1), np.uint8)
    labels = blocks.repeat(37, 0).repeat(41, 1)[: shape[0], : shape[1]]
    store = MaskStore.create_empty(shape, None, microns, CLASSES, COLOURS)
    for window in Window.from_shape(shape).iter_tiles(MASK_TILE_SIZE):
        store.write_tile(window, labels[window.slices])
    return store, labels


def export_mask(store, directory, format):
    path = directory / f"a{MASK_SUFFIXES[format]}"
    run_to_completion(write_mask(store, path, format))
    return path


@pytest.mark.parametrize("shape", [(1, 1), (1030, 90), (50, 17001)])
@pytest.mark.parametrize("format", ["png", "ome-zarr", "ome-tiff"])
def test_mask_round_trips_and_overwrites_itself(tmp_path, format, shape):
    store, labels = make_store(shape, None)
    path = export_mask(store, tmp_path, format)
    reopened = open_mask(path, CLASSES, COLOURS, None)
    export_mask(reopened, tmp_path, format)
    assert np.array_equal(read_label_image(path), labels)
    assert np.array_equal(reopened.coarse_labels, store.coarse_labels)
    assert all(np.array_equal(*pair) for pair in zip(reopened.levels, store.levels, strict=True))


def test_png_is_one_band_with_the_class_colours(tmp_path):
    store, labels = make_store((1100, 300))
    with Image.open(export_mask(store, tmp_path, "png")) as image:
        assert np.array_equal(image, labels)
        assert image.getpalette()[6:9] == [0, 0x72, 0xB2]


@pytest.mark.parametrize("microns", [0.5, None])
def test_ome_zarr_is_valid_with_aligned_levels(tmp_path, microns):
    store, _ = make_store((60, 4200), microns)
    path = export_mask(store, tmp_path, "ome-zarr")
    yaozarrs.validate_zarr_store(str(path))
    group = zarr.open_group(path, mode="r")
    (image,) = group.attrs["multiscales"]
    for dataset, level in zip(image["datasets"], store.levels, strict=True):
        assert np.array_equal(group[dataset["path"]][:], level)
    scale, translation = image["datasets"][1]["coordinateTransformations"]
    assert scale["scale"] == [4 * (microns or 1)] * 2
    assert translation["translation"] == [1.5 * (microns or 1)] * 2
    assert ("unit" in image["axes"][0]) == bool(microns)
    assert group.attrs["image-label"]["properties"][1] == {"label-value": 2, "name": "fibrosis"}


def test_ome_tiff_is_a_tiled_pyramid_with_its_pixel_size(tmp_path):
    store, _ = make_store((60, 4200))
    with tifffile.TiffFile(export_mask(store, tmp_path, "ome-tiff")) as tiff:
        assert tiff.pages[0].is_tiled
        assert 'PhysicalSizeX="0.5"' in tiff.ome_metadata
        for saved, level in zip(tiff.series[0].levels, store.levels, strict=True):
            assert np.array_equal(saved.asarray(), level)


def test_geojson_preserves_classes_colours_and_areas(tmp_path):
    store, labels = make_store((200, 1100))
    path = export_mask(store, tmp_path, "geojson")
    shapes, notes = read_shapes(path)
    areas = [sum(shape.geometry.area for shape in shapes if shape.label == name) for name in CLASSES]
    assert (areas, notes) == (np.bincount(labels.ravel())[1:].tolist(), [])
    first = json.loads(path.read_bytes())["features"][0]
    assert first["properties"]["classification"] == {"name": "muscle", "color": [0xE6, 0x9F, 0]}


@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize("format", MASK_SUFFIXES)
def test_cancelled_export_leaves_directory_unchanged(tmp_path, format, steps):
    path = export_mask(make_store((5, 5))[0], tmp_path, format)
    before = path.stat().st_mtime_ns
    job = write_mask(make_store((4000, 20))[0], path, format)
    assert [next(job).done for _ in range(steps)][-1] >= steps
    job.close()
    assert (list(tmp_path.iterdir()), path.stat().st_mtime_ns) == ([path], before)


@pytest.mark.parametrize("format", ["png", "geojson"])
def test_untiled_formats_have_size_limit(format):
    check_mask_size("ome-zarr", (70_000, 70_000))
    with pytest.raises(NoisysegError, match=r"limited to .* ome-zarr"):
        check_mask_size(format, (70_000, 70_000))


def test_incomplete_or_corrupt_mask_raises(tmp_path):
    MaskStore.create_empty((5, 5), tmp_path / "b.ome.zarr", None, CLASSES, COLOURS)
    with pytest.raises(NoisysegError, match="unfinished"):
        open_mask(tmp_path / "b.ome.zarr", CLASSES, COLOURS, None)
    path = export_mask(make_store((90, 90))[0], tmp_path, "ome-zarr")
    (path / "0/0/0").write_bytes((path / "0/0/0").read_bytes()[:40])
    with pytest.raises(NoisysegError, match="damaged"):
        open_mask(path, CLASSES, COLOURS, None)


def test_png_and_ome_zarr_need_no_slow_import(tmp_path):
    script = """
import pathlib, sys
from napari_noisyseg.masks.writing import MaskStore, write_mask
import napari_noisyseg.shapes.files, napari_noisyseg.shapes.raster
store = MaskStore.create_empty((5, 5), None, None, ["a"], ["#000000"])
for format in ("png", "ome-zarr"):
    list(write_mask(store, pathlib.Path(format), format))
print(*{"zarr", "pandas", "scipy", "shapely", "tifffile"} & set(sys.modules), end="")
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path) == b""
