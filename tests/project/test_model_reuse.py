"""A command keeps the model of a finished run unless its training inputs changed."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import shapely

import napari_noisyseg as ns
from napari_noisyseg.progress import run_to_completion
from napari_noisyseg.project.storage.loading import open_project
from napari_noisyseg.shapes.files import write_shapes

BOX = ns.Shape(shapely.box(10, 10, 50, 50), "fibrosis")


@pytest.fixture
def run_regression(small_images, tmp_path):
    """A function that returns a study of `small_images`, and whether it trained a model."""

    def run(**options):
        stages, options = [], {"method": "lr", "sources": ["stain"], "stain": "masson"} | options
        study = ns.run(small_images, tmp_path / "run", progress=lambda step: stages.append(step.stage), **options)
        return study, "Fitting" in stages

    return run


@pytest.mark.parametrize("change", ["added", "removed", "mtime", "upgrade", "renamed"])
def test_model_and_numbers_stay(change, run_regression, small_images, healthy, save_image, tmp_path, monkeypatch):
    write_shapes(tmp_path / "run/annotations/boxes/a.geojson", [BOX])
    before, _ = run_regression()
    if change == "added":
        save_image(small_images / "e.png", healthy.rgb[:96, :96])
    elif change == "removed":
        (small_images / "d.png").unlink()
    elif change == "mtime":
        os.utime(small_images / "a.png", (0, 0))
    elif change == "upgrade":
        monkeypatch.setattr("napari_noisyseg.project.study.version", lambda _: "99.0")
    else:
        (small_images / "a.png").rename(small_images / "0.png")
    for _ in range(2):
        after, has_trained = run_regression()
        assert not has_trained
        for column in ("fibrosis_px", "model_id"):
            assert [row[column] for row in after.rows[:3]] == [row[column] for row in before.rows[:3]]


@pytest.mark.parametrize("change", ["retrain", "settings", "boxes", "label image", "content", "other images"])
def test_model_is_trained_again(change, run_regression, small_images, tissue, healthy, save_image, tmp_path):
    options = {"labels": {"mine": save_image(tmp_path / "labels/a.png", tissue.truth[:96, :96]).parent}}
    options = options if change == "label image" else {}
    run_regression(**options)
    if change in ("retrain", "settings"):
        options = {"retrain": True} if change == "retrain" else {"seed": 1}
    elif change == "boxes":
        write_shapes(tmp_path / "run/annotations/boxes/a.geojson", [BOX])
    elif change == "label image":
        save_image(tmp_path / "labels/a.png", np.ones((96, 96), np.uint8))
    elif change == "content":
        save_image(small_images / "a.png", healthy.rgb[:96, :96])
    else:
        shutil.rmtree(small_images)
        save_image(small_images / "z.png", healthy.rgb[:96, :96])
    assert run_regression(**options)[1]


def test_rule_does_not_keep_an_applied_model_of_an_earlier_release(run_stain, small_images, tmp_path):
    expected = run_stain().rows
    model = Path(__file__).parents[1] / "data/format-1-methods/masson.stain.safetensors"
    assert ns.run(small_images, tmp_path / "run", model=model).rows != expected
    assert run_stain().rows == expected


def test_released_run_keeps_its_model(tmp_path, healthy, save_image):
    root = shutil.copytree(Path(__file__).parents[1] / "data/format-2", tmp_path / "released")
    expected = (root / "command-run/model.safetensors").read_bytes()
    project = run_to_completion(open_project(root / "command-run"))[0]
    paths = [*(image.path for image in project.images), save_image(root / "images/z.png", healthy.rgb[:96, :96])]
    choices = project.settings.model_dump(exclude_defaults=True)
    assert len({row["image"] for row in ns.run(paths, root / "command-run", **choices).rows}) == len(paths)
    assert (root / "command-run/model.safetensors").read_bytes() == expected


def test_comparison_design_is_checked_first_and_stored(run_stain, open_run, tmp_path):
    with pytest.raises(ns.NoisysegError, match="nobody"):
        run_stain(sheet=tmp_path / "sheet.csv", compare=[("wt", "nobody")])
    assert not (tmp_path / "run").exists()
    study = run_stain(sheet=tmp_path / "sheet.csv", compare=[("mdx", "wt")], rank_test=True)
    assert {(row["versus"], row["group"]) for row in study.comparisons} == {("mdx", "wt")}
    assert open_run().build_tables().comparisons == study.comparisons
