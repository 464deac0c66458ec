"""Runs on realistic input directories: no file is skipped silently, and none affects another's result."""

import errno
import os
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tifffile
from imagecodecs import cms_profile, cms_transform
from roifile import ImagejRoi, roiwrite
from shapely import box

import napari_noisyseg as ns
from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.shapes.files import write_shapes
from napari_noisyseg.shapes.shape import Shape
from napari_noisyseg.slides.discovery import find_images

TOP_QUARTER = box(0, 0, 200, 50)
TRAINING_OPTIONS = {"method": "lr", "sources": ["stain"]}


@pytest.fixture
def rgb(make_flat_image):
    """A quarter is collagen, and it is all in `TOP_QUARTER`."""
    return make_flat_image(np.repeat([2, 1], [50 * 200, 150 * 200]).reshape(200, 200))


@pytest.fixture
def images(tmp_path, rgb, save_image):
    for name in "ab":
        save_image(tmp_path / "images" / f"{name}.png", rgb)
    return tmp_path / "images"


@pytest.fixture
def run_study(tmp_path):
    return lambda images, **options: ns.run(images, tmp_path / "out", **{"method": "stain"} | options)


@pytest.fixture
def regions(tmp_path):
    """A directory with an exclusion for image a."""
    write_shapes(tmp_path / "regions" / "a.geojson", [Shape(TOP_QUARTER, "exclude")])
    return tmp_path / "regions"


@pytest.fixture
def deny_access(monkeypatch):
    """A function that creates an unreadable directory. It patches `os`, because root ignores permissions."""

    def create_unreadable(directory):
        def wrap_call(function, is_denied):
            def call_or_raise(path, *arguments, **options):
                if isinstance(path, str | Path) and is_denied(Path(path)):
                    raise PermissionError(errno.EACCES, "Permission denied", str(path))
                return function(path, *arguments, **options)

            return call_or_raise

        directory.mkdir()
        for name in ("listdir", "scandir"):
            monkeypatch.setattr(os, name, wrap_call(getattr(os, name), lambda path: path == directory))
        monkeypatch.setattr(os, "stat", wrap_call(os.stat, lambda path: directory in path.parents))

    return create_unreadable


def write_tiff(path, rgb, pixel_size):
    tifffile.imwrite(path, rgb, resolution=(1e4 / pixel_size,) * 2, resolutionunit="centimeter")


def test_every_microscope_file_gets_row(images, run_study, rgb, save_image):
    for name in ("c.vsi", "d.nd2", "e.lif", "f.qptiff"):
        (images / name).write_bytes(bytes(300))
    save_image(images / "_c_" / "stack1" / "frame_t.tif", rgb)
    study = run_study(images)
    assert [row["image"] for row in study.rows] == ["a.png", "b.png", "c.vsi", "d.nd2", "e.lif", "f.qptiff"]
    assert [row["status"] == "ok" for row in study.rows] == [True] * 2 + [False] * 4


@pytest.mark.parametrize("name", ["private", "private.zarr"])
def test_unreadable_directory_gets_error_row(images, run_study, deny_access, name):
    deny_access(images / name)
    first, _, denied_row = run_study(images).rows
    assert (first["status"], denied_row["image"]) == ("ok", name)
    assert "Permission denied" in str(denied_row)


def test_copied_masks_are_not_treated_as_images(images, run_study):
    masks = run_study(images, masks=["png", "ome-tiff", "ome-zarr"]).folder / "masks"
    assert len(list(shutil.copytree(masks, images / "old masks").iterdir())) == 6
    assert [image.name for image in find_images([images])] == ["a.png", "b.png"]


def test_scenes_have_separate_rows_and_local_coordinates(tmp_path, run_study, rgb, write_czi):
    write_czi(tmp_path / "a.czi", [{"pixels": rgb, "X": 900 * scene, "Y": 700 * scene, "S": scene} for scene in (0, 1)])
    write_shapes(tmp_path / "regions" / "a - Scene 2.geojson", [Shape(TOP_QUARTER, "exclude")])
    rows = run_study(tmp_path / "a.czi", regions=tmp_path / "regions").rows
    assert {row["image"]: row["fibrosis_percent"] for row in rows} == {"a.czi - Scene 1": 25, "a.czi - Scene 2": 0}


@pytest.mark.parametrize("image_count", [1, 2])
def test_outlier_pixel_size_does_not_affect_other_images(tmp_path, run_study, tissue, image_count):
    (directory := tmp_path / "study").mkdir()
    for index in range(image_count):
        write_tiff(directory / f"{index}.tif", tissue.rgb[:200, :200], 0.5)
    expected_row = run_study(directory, **TRAINING_OPTIONS).rows[0]
    write_tiff(directory / "overview.tif", tissue.rgb[:32, :32], 6.45)
    study = run_study(directory, **TRAINING_OPTIONS)
    assert study.model.card.microns_per_pixel == 0.5
    assert study.rows[0]["fibrosis_percent"] == pytest.approx(expected_row["fibrosis_percent"], abs=1)
    assert "more coarsely" in study.rows[-1]["flags"]


@pytest.mark.parametrize(
    "shape", [Shape(TOP_QUARTER, name="exclude"), Shape(TOP_QUARTER, "Excluded"), Shape(TOP_QUARTER, "Ignore*"), None]
)
def test_exclusion_applies_for_any_name_or_format(images, run_study, regions, shape):
    if shape:
        write_shapes(regions / "b.geojson", [shape])
    else:
        roiwrite(regions / "b.zip", [ImagejRoi.frompoints([(0, 0), (200, 0), (200, 50), (0, 50)], name="exclude")])
    study = run_study(images, regions=regions)
    assert [(row["fibrosis_px"], row["muscle_px"], row["flags"]) for row in study.rows] == [(0, 30_000, "")] * 2
    assert not study.notes


@pytest.mark.parametrize("option", ["regions", "strokes"])
@pytest.mark.parametrize("name", ["b_annotations.geojson", "b.qpdata", "RoiSet.zip"])
def test_unused_shape_file_is_reported(images, run_study, tmp_path, option, name):
    directory = tmp_path / "outlines"
    for file in ("a.geojson", name, "@eaDir/a.geojson"):
        write_shapes(directory / file, [Shape(TOP_QUARTER, "fibrosis")])
    study = run_study(images, **{option: directory}, **(TRAINING_OPTIONS if option == "strokes" else {}))
    (note,) = study.notes
    assert name in note
    assert name in (study.folder / "report.html").read_text("utf-8")
    assert (name in study.rows[-1]["flags"]) == name.startswith("b")


def test_unreadable_shape_directory_raises(images, run_study, regions, deny_access):
    deny_access(regions / "private")
    with pytest.raises(NoisysegError, match="private cannot be searched"):
        run_study(images, regions=regions)


def test_shapes_outside_image_are_flagged(images, run_study, regions, tmp_path):
    outside_box = box(9000, 0, 9200, 50)
    write_shapes(regions / "b.geojson", [Shape(outside_box, "exclude"), Shape(outside_box, name="apex")])
    write_shapes(tmp_path / "strokes" / "b.geojson", [Shape(TOP_QUARTER, "fibrosis"), Shape(outside_box, "muscle")])
    first, _, second, apex, _ = run_study(
        images, regions=regions, strokes=tmp_path / "strokes", **TRAINING_OPTIONS
    ).rows
    assert "off the image" not in first["flags"]
    assert "nothing to measure" in apex["flags"]
    assert all(f"1 of its {kind} lie off the image" in second["flags"] for kind in ("exclusions", "strokes"))


def test_region_names_are_case_insensitive(images, run_study, regions, tmp_path):
    write_shapes(regions / "a.geojson", [Shape(TOP_QUARTER, name="LV"), Shape(box(0, 50, 200, 100), name="lv")])
    write_shapes(regions / "b.geojson", [Shape(TOP_QUARTER, name="lv")])
    (tmp_path / "sheet.csv").write_text("image,subject,group\na,1,mdx\nb,2,mdx")
    groups = run_study(images, regions=regions, sheet=tmp_path / "sheet.csv").groups
    summaries = [(row["region"], row["subjects"], row["mean_percent"]) for row in groups]
    assert summaries == [("all", 2, 25), ("LV", 2, 75), ("rest", 2, 0)]


def test_subject_with_partly_unknown_pixel_size_is_flagged(images, run_study, rgb, tmp_path):
    write_tiff(images / "c.tif", rgb, 0.5)
    (tmp_path / "sheet.csv").write_text("image,subject\na,1\nb,2\nc,2")
    uniform, mixed = run_study(images, sheet=tmp_path / "sheet.csv").subjects
    assert "pixel size" not in uniform["flags"]
    assert "some of its images have no pixel size" in mixed["flags"]


def test_slide_matches_export_with_icc_profile_applied(tmp_path, tissue, antn):
    # Like a scanner's profile, it declares a linear transfer function.
    primaries = [0.64, 0.33, 0.30, 0.60, 0.15, 0.06]
    profile = cms_profile("rgb", whitepoint=[0.3127, 0.329, 1], primaries=primaries, gamma=1.0)
    convert = partial(cms_transform, colorspace="rgb", outcolorspace="rgb")
    stored = convert(tissue.rgb, cms_profile("srgb"), profile)
    tifffile.imwrite(tmp_path / "a.svs", stored, tile=(128, 128), iccprofile=profile, metadata=None)
    assert np.array_equal(ns.open_slide(tmp_path / "a.svs").levels[0], stored)
    export = convert(stored, profile, cms_profile("srgb"))
    assert export.mean() > stored.mean() + 30
    slide, exported = (ns.segment(image, antn).fibrosis_percent for image in (tmp_path / "a.svs", export))
    assert slide == pytest.approx(exported, abs=1)
