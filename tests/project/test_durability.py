"""Common user errors and interruptions must lose no finished work and leave no invalid state."""

import gc
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import shapely
import torch

import napari_noisyseg as ns
from napari_noisyseg.measurements.points import PointCount, sample_next_point
from napari_noisyseg.progress import run_to_completion
from napari_noisyseg.project.operations import measure_image, train_project
from napari_noisyseg.project.project import TrainingStatus
from napari_noisyseg.project.storage.loading import open_project
from napari_noisyseg.project.storage.run_directory import RunDirectory, get_result_file_name
from napari_noisyseg.project.storage.saving import save_project
from napari_noisyseg.project.study import StudyPlan, run_study

SQUARE = shapely.box(10, 10, 50, 50)
FAST_SETTINGS = {"method": "lr", "sources": ["stain"]}


@pytest.fixture
def run_directory(fields, tmp_path):
    """The run directory of a finished study."""
    (tmp_path / "sheet.csv").write_text("image,subject,group\na,1,x\nb,2,x\nc,3,y\n")
    ns.run(fields, tmp_path / "out", sheet=tmp_path / "sheet.csv", **FAST_SETTINGS)
    return tmp_path / "out"


def load_project(root):
    return run_to_completion(open_project(root))[0]


def measure_project(project, root, **plan):
    return run_to_completion(run_study(project, root, StudyPlan(**{"should_train": False} | plan)))


def count_points(project, image, truth):
    mask, pixels, points = image.prediction.mask, image.prediction.class_pixel_counts, []
    for _ in range(30):
        point = sample_next_point(mask.levels[0], mask.coarse_labels, pixels, points, 0)
        points.append(replace(point, named=int(truth[point.row, point.column])))
    project.set_point_count(image, PointCount(pixels, tuple(points), image.domain_digest))
    run_to_completion(measure_image(project, image))
    return image.result.rows[0]["corrected_fibrosis_percent"]


def test_moved_images_keep_results_and_relink_together(run_directory, fields, contents, tmp_path):
    before = contents(run_directory)
    moved = fields.rename(tmp_path / "moved")
    project = load_project(run_directory)
    assert all(image.is_missing for image in project.images)
    assert not measure_project(project, run_directory).failed
    assert contents(run_directory) == before
    with pytest.raises(ns.NoisysegError, match="not the file"):
        ns.relink(run_directory, "a.png", moved / "b.png")
    assert ns.relink(run_directory, "a.png", moved / "a.png") == ["a.png", "b.png", "c.png"]
    project = load_project(run_directory)
    assert all(project.is_result_current(image) and not image.is_missing for image in project.images)


@pytest.mark.parametrize("change", ["another batch", "another method", "edits in place"])
def test_replaced_version_is_archived_and_restorable(change, run_directory, fields, contents, healthy, save_image):
    images, options = fields, FAST_SETTINGS
    if change == "another batch":
        images = save_image(fields.with_name("second") / "a.png", healthy.rgb).parent
    elif change == "another method":
        options = {"method": "otsu"}
    else:
        save_image(run_directory / "masks/a.png", np.ones((200, 200), np.uint8))
        (run_directory / "summary.csv").write_text("my own column")
    before = contents(run_directory)
    assert not ns.run(images, run_directory, **options).failed
    after, (version,) = contents(run_directory), ns.history(run_directory)
    assert after != before == contents(run_directory / "history" / version)
    ns.go_back(run_directory, version)
    assert contents(run_directory) == before
    assert contents(run_directory / "history" / ns.history(run_directory)[0]) == after


@pytest.mark.parametrize("options", [FAST_SETTINGS, {"method": "otsu"}])
def test_wrong_stain_preserves_existing_results(options, run_directory, fields, contents):
    before = contents(run_directory)
    study = ns.run(fields, run_directory, stain="sirius-red", **options)
    assert (len(study.failed), study.written) == (3, False)
    assert contents(run_directory) == before


@pytest.mark.parametrize("stage", ["Fitting", "Segmenting", "Writing the report"])
def test_cancelled_run_preserves_results_and_resumes(stage, run_directory, fields, contents):
    def interrupt(progress):
        if progress.stage == stage:
            raise KeyboardInterrupt

    before, stages = contents(run_directory), []
    with pytest.raises(KeyboardInterrupt):
        ns.run(fields, run_directory, seed=1, progress=interrupt, **FAST_SETTINGS)
    assert contents(run_directory) == before
    assert not ns.run(
        fields, run_directory, seed=1, progress=lambda progress: stages.append(progress.stage), **FAST_SETTINGS
    ).failed
    assert ("Fitting" in stages) == (stage == "Fitting")
    assert stage != "Writing the report" or "Segmenting" not in stages


def test_saved_annotations_apply_to_later_runs(project, fields, tissue, healthy, save_image, tmp_path):
    corrected = count_points(project, project.images[0], tissue.truth)
    run_to_completion(save_project(project, tmp_path / "run"))
    # Another animal's image of the same name gets no annotations, but they are retained for the original.
    other = ns.run(save_image(tmp_path / "second/a.png", healthy.rgb), tmp_path / "run", method="stain").rows
    assert [row["region"] for row in other] == ["all"]
    assert "points_counted" not in other[0]
    whole, corner, *_ = ns.run(fields.rename(tmp_path / "moved"), tmp_path / "run", method="otsu").rows
    assert (whole["corrected_fibrosis_percent"], corner["region"]) == (corrected, "corner")


@pytest.mark.parametrize("change", ["stroke", "stain", "method"])
def test_study_without_training_preserves_training_status(change, project, tmp_path):
    if change == "stroke":
        project.set_shapes(project.images[1], strokes=(ns.Shape(SQUARE, "muscle"),))
    else:
        project.update_settings(**{"stain": {"stain": "sirius-red"}, "method": {"method": "ntn"}}[change])
    rows = measure_project(project, tmp_path / "run").rows
    expected = TrainingStatus.NEEDS_UPDATE if change == "stroke" else TrainingStatus.NEEDS_RETRAINING
    assert project.get_training_status() is expected
    assert load_project(tmp_path / "run").get_training_status() is expected
    flags = next(row["flags"] for row in rows if row["image"] == "b.png")
    assert ("has not learned from its strokes" in flags) == (change == "stroke")
    report = (tmp_path / "run/report.html").read_text("utf-8")
    assert "trichrome sections" in report
    assert "ANTN model" in report


def test_study_reuses_current_predictions(project, tmp_path, monkeypatch):
    for image in project.images[1:]:
        run_to_completion(measure_image(project, image))
    monkeypatch.setattr("napari_noisyseg.project.operations.segment_image", None)
    assert not measure_project(project, tmp_path / "run").failed
    assert len(list((tmp_path / "run/masks").iterdir())) == 3


@pytest.mark.parametrize("change", ["rename", "pixel size", "retrain", "exclusion"])
def test_point_count_is_valid_until_its_domain_changes(change, project, tissue):
    image = project.images[0]
    corrected = count_points(project, image, tissue.truth)
    if change == "rename":
        project.rename_class(0, "heart")
    elif change == "exclusion":
        project.set_shapes(image, regions=(ns.Shape(SQUARE, "exclude"),))
    else:
        project.update_settings(**{"pixel_size": 0.25} if change == "pixel size" else {"method": "otsu"})
        run_to_completion(train_project(project))
    run_to_completion(measure_image(project, image))
    row = project.get_image_rows(image)[0]
    assert row.get("corrected_fibrosis_percent") == (None if change == "exclusion" else corrected)
    assert ("left out" in row["flags"]) == (change == "exclusion")


def test_save_tolerates_removed_class_and_empty_record(project, tmp_path):
    project.remove_class(2)
    run_to_completion(save_project(project, tmp_path / "run"))
    record = tmp_path / "run" / get_result_file_name("a")
    record.write_text(json.dumps(json.loads(record.read_bytes()) | {"rows": []}))
    reopened = load_project(tmp_path / "run")
    run_to_completion(save_project(reopened, tmp_path / "run"))
    assert [row["status"] for row in reopened.build_tables().rows] == ["not measured yet"] * 3


def test_api_reports_skipped_inputs(tissue, antn, tmp_path):
    line_feature = {
        "type": "Feature",
        "properties": {"name": "x"},
        "geometry": {"type": "LineString", "coordinates": [[0, 0], [9, 9]]},
    }
    (tmp_path / "line.geojson").write_text(json.dumps(line_feature))
    image = ns.annotate(tissue.rgb[:128, :128], regions=tmp_path / "line.geojson", strokes=[ns.Shape(SQUARE, "muscle")])
    flags = ns.segment(image, antn).rows[0]["flags"]
    assert "line.geojson: left out" in flags
    assert "has not learned from its strokes" in flags
    with pytest.warns(UserWarning, match="left out of training.*Sirius red"):
        ns.train([tissue.rgb, ns.sample_tissue((128, 128), stain="sirius-red").rgb], stain="masson", **FAST_SETTINGS)


def test_training_thread_preserves_process_state(project):
    def get_process_state():
        with ThreadPoolExecutor(1) as executor:
            new_thread_count = executor.submit(torch.get_num_threads).result()
        rng_state = torch.get_rng_state().tolist(), torch.initial_seed()
        return new_thread_count, torch.get_num_threads(), gc.get_freeze_count(), rng_state

    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(3)
    before, job = get_process_state(), threading.Thread(target=run_to_completion, args=(train_project(project),))
    job.start()
    job.join()
    after = get_process_state()
    torch.set_num_threads(original_thread_count)
    assert after == before


@pytest.mark.parametrize("released", [False, True])
def test_half_zeroed_model_is_rejected(released, antn, tmp_path):
    antn.save(path := tmp_path / "model.safetensors")
    data = (Path(__file__).parents[1] / "data/format-1/model.safetensors" if released else path).read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    with pytest.raises(ns.NoisysegError, match="damaged"):
        ns.load_model(path)


def test_run_with_corrupt_model_opens(run_directory):
    (run_directory / "model.safetensors").write_bytes(b"")
    project, (problem,) = run_to_completion(open_project(run_directory))
    assert "damaged" in problem
    assert len(project.images) == 3
    assert not any(map(project.is_result_current, project.images))


def test_reports_contain_no_absolute_paths(project, contents, tmp_path):
    project.images[1].path.unlink()
    project.images[2].path.write_bytes(b"not an image")
    assert len(measure_project(project, tmp_path / "run", should_train=True).failed) == 2
    reports = {name: data for name, data in contents(tmp_path / "run").items() if name != "noisyseg.json"}
    assert [name for name, data in reports.items() if tmp_path.name.encode() in data] == []


def test_summary_has_all_columns_if_every_image_fails(fields, tmp_path):
    valid, rejected = (
        ns.run(fields, tmp_path / stain, stain=stain, **FAST_SETTINGS) for stain in ("masson", "sirius-red")
    )
    headings = [(study.folder / "summary.csv").read_text("utf-8").splitlines()[0] for study in (valid, rejected)]
    assert len(rejected.failed) == 3
    assert headings[0] == headings[1]


def test_run_is_rejected_while_another_starts(fields, tmp_path):
    second_run, first_run = RunDirectory(tmp_path / "out"), RunDirectory(tmp_path / "out")
    with (
        first_run.lock_for_writing(),
        pytest.raises(ns.NoisysegError, match="Another run"),
        second_run.lock_for_writing(),
    ):
        pass
    shutil.rmtree(tmp_path / "out")
    with first_run._acquire_lock(), pytest.raises(ns.NoisysegError, match="Another run"):
        ns.run(fields, tmp_path / "out", method="stain")
