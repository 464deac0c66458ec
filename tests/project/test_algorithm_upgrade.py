"""Results that an earlier algorithm made stay current until something must be segmented again."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

import napari_noisyseg as ns
from napari_noisyseg.models import model as model_module
from napari_noisyseg.progress import run_to_completion
from napari_noisyseg.project.operations import measure_image
from napari_noisyseg.project.storage.loading import open_project
from napari_noisyseg.project.storage.saving import save_project
from napari_noisyseg.project.study import StudyPlan, run_study

FAST_SETTINGS = {"method": "lr", "sources": ["stain"], "stain": "masson"}


@pytest.fixture
def earlier_study(request, tmp_path, monkeypatch):
    (tmp_path / "images").mkdir()
    for seed, name in enumerate("ab"):
        Image.fromarray(ns.sample_tissue((96, 96), seed=seed).rgb).save(tmp_path / "images" / f"{name}.png")
    (sheet := tmp_path / "sheet.csv").write_text("image,subject,group\na,1,wt\nb,2,mdx\n")
    masks = getattr(request, "param", ())
    study = ns.run(tmp_path / "images", tmp_path / "run", sheet=sheet, masks=masks, **FAST_SETTINGS)
    monkeypatch.setattr(model_module, "ALGORITHM_VERSION", model_module.ALGORITHM_VERSION + 1)
    return study


def load_project(run_directory):
    return run_to_completion(open_project(run_directory))[0]


def test_counting_remeasuring_and_saving_keep_the_earlier_id(earlier_study):
    assert ns.count_points(earlier_study.folder, lambda _: "muscle", points=5).rows == earlier_study.rows
    project = load_project(earlier_study.folder)
    assert project.get_training_status() is None and project.model_id != project.model.id
    run_to_completion(measure_image(project, project.images[0]))
    run_to_completion(save_project(project, earlier_study.folder))
    study = run_to_completion(run_study(project, earlier_study.folder, StudyPlan(should_train=False)))
    assert study.rows == load_project(earlier_study.folder).build_tables().rows == earlier_study.rows


def test_segmenting_one_image_makes_the_others_stale(earlier_study):
    (earlier_study.folder / "masks" / "a.png").unlink()
    project = load_project(earlier_study.folder)
    run_to_completion(measure_image(project, project.images[0]))
    assert [project.is_result_current(image) for image in project.images] == [True, False]


def test_study_segments_every_image_if_one_must_be(earlier_study):
    (earlier_study.folder / "masks" / "b.png").unlink()
    project = load_project(earlier_study.folder)
    study = run_to_completion(run_study(project, earlier_study.folder, StudyPlan(should_train=False)))
    assert [row["model_id"] for row in study.rows] == [project.model.id] * 2


@pytest.mark.parametrize("earlier_study", ["none"], indirect=True)
def test_point_count_without_masks_is_refused(earlier_study):
    with pytest.raises(ns.NoisysegError, match="An earlier release measured a"):
        ns.count_points(earlier_study.folder, lambda _: "muscle", points=5)


def test_replaced_model_file_does_not_take_the_stored_id(earlier_study, tmp_path):
    ns.train(tmp_path / "images" / "a.png", **FAST_SETTINGS).save(earlier_study.folder / "model.safetensors")
    project = load_project(earlier_study.folder)
    assert not any(map(project.is_result_current, project.images))


def test_released_run_keeps_the_id_of_algorithm_1(tmp_path, monkeypatch):
    monkeypatch.setattr(model_module, "ALGORITHM_VERSION", model_module.ALGORITHM_VERSION + 1)
    run_directory = shutil.copytree(Path(__file__).parents[1] / "data" / "format-2", tmp_path / "old") / "command-run"
    run_to_completion(save_project(load_project(run_directory), run_directory))
    project = load_project(run_directory)
    assert {row["model_id"] for row in project.build_tables().rows} == {project.model.compute_id(1)}
