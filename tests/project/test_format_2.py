"""Files that release 0.3.0 wrote. They are never regenerated."""

import csv
import json
import shutil
from dataclasses import astuple, fields, make_dataclass
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import napari_noisyseg as ns
from napari_noisyseg.progress import run_to_completion
from napari_noisyseg.project.operations import measure_image
from napari_noisyseg.project.project import Project, TrainingStatus
from napari_noisyseg.project.storage import autosave
from napari_noisyseg.project.storage.loading import open_project
from napari_noisyseg.project.storage.saving import save_project

FORMAT_2 = Path(__file__).parents[1] / "data" / "format-2"
EXPECTED_PERCENTS = json.loads((FORMAT_2 / "fibrosis-percent.json").read_text())
REVISED_COLUMNS = {"model_id", "p_holm", "corrected_low_percent", "corrected_high_percent"}
"""They are computed by another method than in that release."""


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(FORMAT_2, tmp_path / "released")


def select_columns(rows, names):
    return [{name: row[name] for name in names if name not in REVISED_COLUMNS} for row in rows]


def read_table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def load_project(run_directory):
    project, problems = run_to_completion(open_project(run_directory))
    assert problems == []
    return project


@pytest.mark.parametrize("name", EXPECTED_PERCENTS)
def test_model_gives_its_released_percentage(name):
    result = ns.segment(FORMAT_2 / "images" / "d.ome.tif", FORMAT_2 / name)
    # Processors with and without bfloat16 round differently.
    assert result.fibrosis_percent == pytest.approx(EXPECTED_PERCENTS[name], abs=0.2)


@pytest.mark.parametrize(("name", "status"), [("command-run", None), ("panel-run", TrainingStatus.NEEDS_UPDATE)])
def test_run_directory_opens_with_current_results(released, name, status):
    project = load_project(released / name)
    assert project.get_training_status() is status
    assert all(project.is_result_current(image) for image in project.images)
    assert {row["model_id"] for row in project.build_tables().rows} == {project.model.compute_id(1)}
    assert not project.is_modified


@pytest.mark.parametrize("name", ["command-run", "panel-run"])
def test_saving_preserves_tables_and_masks(released, name):
    run_to_completion(save_project(load_project(released / name), released / name))
    for path in (FORMAT_2 / name).glob("*.csv"):
        actual, expected = read_table(released / name / path.name), read_table(path)
        assert select_columns(actual, expected[0]) == select_columns(expected, expected[0])
    for path in (FORMAT_2 / name).glob("masks/*"):
        assert np.array_equal(Image.open(released / name / "masks" / path.name), Image.open(path))
    project = load_project(released / name)
    assert all(project.is_result_current(image) for image in project.images)


def test_remeasuring_a_saved_mask_preserves_its_rows(released):
    project = load_project(released / "panel-run")
    for image in project.images:
        expected = image.result.rows
        run_to_completion(measure_image(project, image))
        for actual_row, row in zip(image.result.rows, expected, strict=True):
            assert select_columns([actual_row], row) == select_columns([row], row)


def test_point_counts_open_with_their_answers(released):
    (point_count,) = load_project(released / "panel-run").images[0].point_counts
    assert [point.named for point in point_count.points] == [1, 2, 1, 0, 3, 1, 2, 1]
    study_points = load_project(released / "command-run").collect_study_points()
    assert study_points.has_same_images
    assert sum(len(points) for points in study_points.points_by_image.values()) == study_points.answered_count > 30


@pytest.mark.parametrize("name", ["command-run", "panel-run"])
def test_point_count_files_do_not_depend_on_field_names(name, tmp_path, monkeypatch):
    path = min((FORMAT_2 / name).glob("annotations/points/*.json"))
    expected = list(map(astuple, autosave.read_point_counts(path)))
    for class_name in ("Point", "PointCount"):
        field_names = [f"renamed_{field.name}" for field in fields(getattr(autosave, class_name))]
        monkeypatch.setattr(autosave, class_name, make_dataclass(class_name, field_names))
    counts = autosave.read_point_counts(path)
    assert list(map(astuple, counts)) == expected
    autosave.write_point_counts(tmp_path / "points.json", counts)
    assert (tmp_path / "points.json").read_bytes() == path.read_bytes()


def test_autosave_restores_shapes_classes_and_answers(released, monkeypatch):
    monkeypatch.setenv("NOISYSEG_AUTOSAVE", str(released / "autosave"))
    project = Project()
    (image,) = project.add_files([released / "images" / "c.ome.tif"])
    assert project.palette["necrosis"] == "#123456"
    assert [(shape.label, shape.bounds) for shape in image.annotations.labelled_shapes] == [
        ("necrosis", (5, 5, 50, 50)),
        ("fibrosis", (20, 60, 30, 70)),
    ]
    assert [shape.name for shape in image.annotations.regions] == ["lower left"]
    assert [shape.bounds for shape in image.annotations.tiles] == [(0, 0, 128, 128)]
    assert [point.named for point in image.point_counts[0].points] == [2, 1, 1]
    assert image.point_counts[0].domain == image.domain_digest
