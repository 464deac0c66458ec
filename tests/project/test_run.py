import errno
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from shapely import box

import napari_noisyseg as ns
from napari_noisyseg import Shape
from napari_noisyseg.project.storage.run_directory import RunDirectory
from napari_noisyseg.shapes.files import write_shapes
from napari_noisyseg.slides.discovery import MANIFEST_FILE_NAME


@pytest.fixture
def run_directory(tmp_path):
    return tmp_path / "out"


def get_mtimes(run_directory):
    return {
        path.name: path.stat().st_mtime_ns
        for path in [*run_directory.glob("masks/*"), *run_directory.glob("*.safetensors")]
    }


def test_interrupted_run_resumes_with_same_rows(fields, run_directory, tmp_path):
    def interrupt(progress):
        if progress.stage == "Segmenting":
            raise KeyboardInterrupt

    options = {"method": "lr", "sources": ["stain"]}
    with pytest.raises(KeyboardInterrupt):
        ns.run(fields, run_directory, progress=interrupt, **options)
    before = get_mtimes(run_directory)
    assert {"a.png", "model.safetensors"} <= set(before)
    assert not (run_directory / "summary.csv").exists()
    assert ns.run(fields, run_directory, **options).rows == ns.run(fields, tmp_path / "whole", **options).rows
    assert before.items() <= get_mtimes(run_directory).items()


def test_full_disk_leaves_no_partial_mask_and_run_resumes(fields, run_directory, monkeypatch):
    def write_to_full_disk(store, path, stage):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("napari_noisyseg.masks.writing.write_png", write_to_full_disk)
        rows = ns.run(fields, run_directory, method="otsu").rows
    assert ["No space" in row["status"] for row in rows] == [True] * 3
    assert not get_mtimes(run_directory)
    assert not ns.run(fields, run_directory, method="otsu").failed


def test_changed_inputs_invalidate_results(fields, run_directory, healthy, save_image, antn):
    ns.run(fields, run_directory, method="stain")
    before = get_mtimes(run_directory)
    save_image(fields / "a.png", healthy.rgb)
    (run_directory / "masks" / "c.png").unlink()
    assert ns.run(fields, run_directory, method="stain").rows[0]["fibrosis_percent"] < 1
    assert [name for name, mtime in get_mtimes(run_directory).items() if before[name] == mtime] == ["b.png"]
    rows = [ns.run(fields, run_directory, model=antn, pixel_size=size).rows[1] for size in (0.5, 0.25)]
    assert [(row["model_id"], row["microns_per_pixel"]) for row in rows] == [(antn.id, 0.5), (antn.id, 0.25)]


def test_masks_of_removed_images_are_archived(fields, run_directory):
    ns.run(fields, run_directory, method="stain")
    before = get_mtimes(run_directory)
    ns.run(fields / "a.png", run_directory, method="stain")
    assert get_mtimes(run_directory) == {"a.png": before["a.png"]}
    assert get_mtimes(run_directory / "history" / ns.history(run_directory)[0]) == before


@pytest.mark.parametrize("name", ["summary.csv", "masks/b.png", "state", "report.html"])
def test_foreign_file_is_never_overwritten(fields, run_directory, name):
    (run_directory / name).parent.mkdir(parents=True)
    (run_directory / name).write_text("mine")
    with pytest.raises(ns.NoisysegError, match="not written by a run"):
        ns.run(fields, run_directory, method="stain")
    assert [path.read_text() for path in run_directory.rglob("*") if path.is_file()] == ["mine"]


def test_inputs_are_never_overwritten_or_hidden(fields, run_directory):
    ns.run(fields, run_directory, method="stain")
    with pytest.raises(ns.NoisysegError, match="is an input"):
        ns.run(fields, run_directory, labels={"old": run_directory / "masks"})
    for images in (fields, fields / "a.png"):
        with pytest.raises(ns.NoisysegError, match="folder of their own"):
            ns.run(images, fields)


def test_concurrent_run_is_rejected_without_changes(fields, run_directory):
    with RunDirectory(run_directory).lock_for_writing(["summary.csv"]):
        before = (run_directory / MANIFEST_FILE_NAME).read_bytes()
        with pytest.raises(ns.NoisysegError, match="Another run"):
            ns.run(fields, run_directory, method="stain")
        assert (run_directory / MANIFEST_FILE_NAME).read_bytes() == before


def test_every_image_has_row_if_only_boxed_image_is_rejected(fields, run_directory, tissue, save_image, tmp_path):
    save_image(fields / "a.png", tissue.rgb[..., 1])
    write_shapes(tmp_path / "boxes" / "a.geojson", [Shape(box(0, 0, 50, 50), "muscle")])
    assert len(ns.run(fields, run_directory, method="rlr", boxes=tmp_path / "boxes").failed) == 3


def test_truth_and_regions_apply_to_rows_and_masks(fields, run_directory, tissue, save_image, tmp_path):
    save_image(tmp_path / "truth" / "a.png", tissue.truth[:200, :200])
    regions = [Shape(box(0, 0, 200, 50), "exclude"), Shape(box(0, 0, 100, 200), name="left")]
    write_shapes(tmp_path / "regions" / "a.geojson", regions)
    options = {name: tmp_path / name for name in ("truth", "regions")}
    masks = ["png", "geojson", "ome-tiff", "ome-zarr"]
    whole_row, left_row, *_ = ns.run(fields, run_directory, method="stain", masks=masks, score=True, **options).rows
    mask = np.array(Image.open(run_directory / "masks" / "a.png"))
    assert not mask[:50].any()
    assert (left_row["region"], left_row["fibrosis_px"]) == ("left", np.sum(mask[:, :100] == 2))
    assert whole_row["accuracy"] == np.mean(mask[50:] == tissue.truth[50:200, :200])
    assert whole_row["unsupervised_score"] > 0
    assert len(get_mtimes(run_directory)) == 12


def test_annotations_and_settings_load_from_saved_run(fields, run_directory, tmp_path):
    ns.run(fields, run_directory, method="otsu")
    write_shapes(run_directory / "annotations" / "regions" / "b.geojson", [Shape(box(0, 0, 99, 99), name="corner")])
    study = ns.run(fields, tmp_path / "again", drawn=run_directory)
    assert study.model.card.settings.method == "otsu"
    assert [row["region"] for row in study.rows] == ["all", "rest", "all", "corner", "rest", "all", "rest"]


def test_format_1_run_directory_opens(fields, run_directory):
    shutil.copytree(Path(__file__).parents[1] / "data" / "format-1", run_directory)
    manifest = RunDirectory(run_directory).manifest
    assert (manifest.format, manifest.settings.method, manifest.images[0].name) == (1, "antn", "sample.png")
    assert not ns.run(fields, run_directory, model=run_directory / manifest.model_file).failed


def test_mixed_known_and_unknown_pixel_sizes_are_flagged(fields, run_directory, tissue):
    metadata = {"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.25}
    tifffile.imwrite(fields / "d.ome.tif", tissue.rgb, photometric="rgb", metadata=metadata)
    rows = ns.run(fields, run_directory, method="lr", sources=["stain"]).rows
    assert all("pixel size known for some" in row["flags"] for row in rows)
    assert [row["muscle_mm2"] is None for row in rows] == [True, True, True, False]
