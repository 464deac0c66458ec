import shutil
from dataclasses import asdict
from pathlib import Path
from unittest.mock import ANY

import numpy as np
import pytest
import shapely

import napari_noisyseg as ns
from napari_noisyseg.progress import run_to_completion
from napari_noisyseg.project.execution.background import run_on_snapshot
from napari_noisyseg.project.operations import measure_image, open_for_display, train_project
from napari_noisyseg.project.project import Project, TrainingStatus
from napari_noisyseg.project.storage.loading import open_project
from napari_noisyseg.project.storage.saving import save_project
from napari_noisyseg.shapes.files import write_shapes
from napari_noisyseg.slides.opening import create_slide_from_arrays

BOX = ns.Shape(shapely.box(10, 10, 50, 50), "fibrosis")


def save_in_background(project, root):
    run_to_completion(run_on_snapshot(project, lambda snapshot: save_project(snapshot, root))).apply_changes()


def load_project(root):
    return run_to_completion(open_project(root))[0]


def test_cancelled_save_changes_nothing(project, tmp_path, contents):
    save_in_background(project, tmp_path / "run")
    before = contents(tmp_path / "run")
    project.set_shapes(project.images[0], boxes=(BOX,), regions=())
    job = save_project(project.create_snapshot(), tmp_path / "run")
    next(job), next(job)
    job.close()
    assert contents(tmp_path / "run") == before


def test_repeated_save_changes_nothing(project, tmp_path, contents):
    assert project.is_modified
    save_in_background(project, tmp_path / "run")
    before = contents(tmp_path / "run") | {"noisyseg.json": ANY}
    for candidate in (project, load_project(tmp_path / "run")):
        assert not candidate.is_modified
        save_in_background(candidate, tmp_path / "run")
    assert contents(tmp_path / "run") == before
    assert not ns.history(tmp_path / "run")


@pytest.mark.parametrize("move_count", [0, 1, 3])
def test_interrupted_commit_completes_on_open(project, tmp_path, monkeypatch, move_count):
    root, first = tmp_path / "run", project.images[0]
    save_in_background(project, root)
    project.set_shapes(first, boxes=(BOX,), regions=())
    run_to_completion(train_project(project))
    run_to_completion(measure_image(project, first))
    original_replace, remaining_moves = Path.replace, iter(range(move_count))

    def replace_or_crash(source, target):
        if "complete" in source.parts and next(remaining_moves, None) is None:
            raise KeyboardInterrupt
        return original_replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", replace_or_crash)
        save_in_background(project, root)
    monkeypatch.setenv("NOISYSEG_AUTOSAVE", str(tmp_path / "elsewhere"))
    reopened = load_project(root)
    assert reopened.model_id == project.model_id
    assert asdict(reopened.images[0].annotations) == asdict(first.annotations)
    assert reopened.get_image_rows(reopened.images[0]) == project.get_image_rows(first)


def test_unsaved_annotations_are_restored_with_run(project, tmp_path):
    save_in_background(project, tmp_path / "run")
    project.set_shapes(project.images[1], boxes=(BOX,))
    reopened = load_project(tmp_path / "run")
    assert reopened.images[1].annotations.boxes == (BOX,)
    assert reopened.get_training_status() is TrainingStatus.NEEDS_RETRAINING
    assert reopened.is_modified


def test_save_preserves_results_of_unopened_images(fields, tmp_path, contents):
    rows = ns.run(fields, tmp_path / "run", method="stain", masks="ome-tiff").rows
    masks = contents(tmp_path / "run/masks")
    project = load_project(tmp_path / "run")
    project.set_shapes(project.images[0], regions=(ns.Shape(shapely.box(0, 0, 9, 9), "exclude"),))
    for root in (tmp_path / "run", tmp_path / "copy"):
        save_in_background(project, root)
        assert contents(root / "masks") == {name: data for name, data in masks.items() if name != "a.ome.tif"}
        pixel_counts = [row["fibrosis_px"] for row in load_project(root).build_tables().rows]
        assert pixel_counts == [None, *(row["fibrosis_px"] for row in rows[1:])]
    assert "stale" in (tmp_path / "run/summary.csv").read_text("utf-8")


def test_supplied_shapes_persist_until_next_command(fields, tmp_path):
    write_shapes(tmp_path / "given/a.geojson", [ns.Shape(BOX.geometry, name="given")])
    rows = ns.run(fields, tmp_path / "run", method="stain", regions=tmp_path / "given").rows
    shutil.rmtree(tmp_path / "given")
    project = load_project(tmp_path / "run")
    assert project.build_tables().rows == rows
    image = project.images[0]
    project.set_shapes(image, regions=(*image.annotations.regions, ns.Shape(BOX.geometry, name="own")))
    save_in_background(project, tmp_path / "run")
    assert [row["region"] for row in ns.run(fields, tmp_path / "run", method="stain").rows[:2]] == ["all", "own"]


def test_changed_image_invalidates_saved_result(project, tmp_path, save_image, healthy):
    save_in_background(project, tmp_path / "run")
    save_image(project.images[0].path, healthy.rgb[:200, :200])
    reopened = load_project(tmp_path / "run")
    run_to_completion(open_for_display(reopened, reopened.images[0]))
    assert "fibrosis_percent" not in reopened.get_image_rows(reopened.images[0])[0]
    assert reopened.images[0].prediction is None


def test_in_memory_image_and_labels_are_embedded_in_run(tissue, tmp_path):
    project = Project(ns.Settings(steps=1))
    image = project.add_slide(create_slide_from_arrays(tissue.rgb[:300, :201], microns_per_pixel=0.5, name="../a: b"))
    project.set_label_images(image, {"mine": tissue.truth[:300, :201]})
    run_to_completion(train_project(project))
    run_to_completion(measure_image(project, image))
    for name in ("first", "run"):
        save_in_background(project, tmp_path / name)
    shutil.rmtree(tmp_path / "first")
    reopened = load_project(tmp_path / "run")
    annotated = reopened.images[0].open(None)
    assert reopened.is_result_current(reopened.images[0])
    assert reopened.get_training_status() is None
    assert annotated.slide.microns_per_pixel == 0.5
    assert np.array_equal(annotated.slide.levels[0][:, :], tissue.rgb[:300, :201])
    assert np.array_equal(annotated.annotations.label_images["mine"][:, :], tissue.truth[:300, :201])


def test_save_never_overwrites_foreign_files(project, fields, tmp_path):
    ns.run(fields, tmp_path / "theirs", method="stain")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/summary.csv").write_text("my notes")
    for root, message in ((tmp_path / "theirs", "another run"), (tmp_path / "mine", "not written"), (fields, "images")):
        with pytest.raises(ns.NoisysegError, match=message):
            save_in_background(project, root)
    assert (tmp_path / "mine/summary.csv").read_text() == "my notes"


def test_format_1_run_survives_save_and_restore(tmp_path):
    root = shutil.copytree(Path(__file__).parents[1] / "data/format-1-panel", tmp_path / "run")
    for step in ("original", "saved", "restored"):
        project = load_project(root)
        (image,) = project.images
        annotations = image.annotations
        assert [len(getattr(annotations, kind)) for kind in ("boxes", "strokes", "regions", "tiles")] == [3, 1, 2, 1]
        assert project.colours[0] == "#aa3366"
        assert len(image.point_counts[0].points) == 40
        assert project.is_result_current(image)
        assert project.get_training_status() is None
        run_to_completion(open_for_display(project, image))
        stored_mask, row = image.prediction.mask.levels[0][:, :], image.result.rows[0]
        if step == "original":
            save_in_background(project, root)
        elif step == "saved":
            ns.go_back(root, ns.history(root)[0])
    image.result = image.prediction = None
    run_to_completion(measure_image(project, image))
    assert np.mean(image.prediction.mask.levels[0][:, :] == stored_mask) > 0.999
    assert image.result.rows[0]["corrected_fibrosis_percent"] == pytest.approx(row["corrected_fibrosis_percent"])
