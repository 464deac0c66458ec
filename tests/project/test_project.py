import gc
import json
import weakref

import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from napari_noisyseg.classes import TRICHROME_CLASSES
from napari_noisyseg.digests import compute_digest
from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.labels.annotations import Annotations
from napari_noisyseg.labels.strokes import update_strokes
from napari_noisyseg.measurements.points import Point, PointCount
from napari_noisyseg.models.metadata import ModelMetadata
from napari_noisyseg.progress import run_to_completion
from napari_noisyseg.project.execution.background import run_on_snapshot
from napari_noisyseg.project.operations import measure_image
from napari_noisyseg.project.project import Project, TrainingStatus
from napari_noisyseg.settings import Settings
from napari_noisyseg.shapes.files import write_shapes
from napari_noisyseg.shapes.shape import Shape
from napari_noisyseg.tiling import Window

SQUARE = shapely.box(10, 10, 50, 50)


def test_training_status_depends_on_kind_of_change(project):
    first, second, _ = project.images
    assert project.get_training_status() is None
    assert project.is_result_current(first)
    assert not project.is_result_current(second)
    project.set_shapes(first, regions=(Shape(SQUARE, "exclude"),))
    assert project.get_training_status() is None
    assert project.needs_only_remeasuring(first)
    project.set_shapes(second, strokes=(Shape(SQUARE, "muscle"),))
    assert project.get_training_status() is TrainingStatus.NEEDS_UPDATE
    project.set_shapes(second, boxes=(Shape(SQUARE, "muscle"),))
    assert project.get_training_status() is TrainingStatus.NEEDS_RETRAINING


def test_edit_during_background_job_makes_result_stale(project):
    image = project.images[1]
    job = run_on_snapshot(project, lambda snapshot: measure_image(snapshot, snapshot.get_matching_image(image)))
    project.set_shapes(image, regions=(Shape(SQUARE, "exclude"),))
    run_to_completion(job).apply_changes()
    assert image.annotations.regions
    assert "stale" in project.get_image_rows(image)[0]["status"]


def test_autosave_restores_classes(project, fields):
    project.add_class("fat", "#123456")
    project.set_shapes(project.images[2], boxes=(Shape(SQUARE, "fat"),))
    reopened = Project()
    reopened.add_files([fields])
    assert reopened.palette["fat"] == "#123456"
    assert reopened.images[2].annotations.boxes[0].label == "fat"


def test_point_counts_on_different_masks_coexist(project, fields):
    counts = PointCount((1, 2, 3), (Point(0, 0, 1, 2),)), PointCount((3, 2, 1), (Point(5, 5, 1, 1),))
    for count in counts:
        project.set_point_count(project.images[0], count)
    assert Project().add_files([fields])[0].point_counts == counts


def test_autosave_follows_moved_image(project, fields):
    moved = Project().add_files([fields.rename(fields.with_name("moved"))])
    assert [image.annotations.regions for image in moved] == [image.annotations.regions for image in project.images]


def test_release_0_2_autosave_restores_earlier_counts(fields, tmp_path):
    status = (path := fields / "a.png").stat()
    file_key = (str(path.resolve()), (status.st_size, status.st_mtime_ns))
    directory = tmp_path / "autosave" / compute_digest(file_key, None)
    write_shapes(directory / "boxes/image.geojson", [Shape(SQUARE, "fibrosis")])
    palette = dict.fromkeys(TRICHROME_CLASSES, "#112233")
    (directory / "classes.json").write_text(json.dumps({"format": 1, "classes": palette}))
    for name, pixels in (("points/image.json", [1, 2, 3]), ("earlier/0.json", [3, 2, 1])):
        (directory / name).parent.mkdir()
        point = {"row": 1, "column": 2, "predicted": 1, "named": 2}
        (directory / name).write_text(json.dumps({"format": 1, "model_id": "x", "pixels": pixels, "points": [point]}))
    (image,) = Project().add_files([path])
    assert len(image.annotations.boxes) == 1
    assert [count.pixels for count in image.point_counts] == [(1, 2, 3), (3, 2, 1)]


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(arrays(np.uint8, (7, 9), elements=st.integers(0, 3)), min_size=1, max_size=3))
def test_strokes_match_last_painted_labels(label_arrays):
    window, strokes, before = Window(100, 200, 107, 209), (), np.zeros((7, 9), np.uint8)
    for after in label_arrays:
        strokes, before = update_strokes(strokes, before, after, window, TRICHROME_CLASSES), after
    assert np.array_equal(Annotations(strokes=strokes).rasterise_strokes(window, 1, Settings()), label_arrays[-1])


def test_autosave_preserves_other_settings(project, fields):
    project.set_shapes(project.images[2], boxes=(Shape(SQUARE, "fibrosis"),))
    reopened = Project(Settings(method="rlr", sources=["otsu"], outside="muscle"))
    reopened.add_files([fields])
    assert reopened.settings == Settings(method="rlr", sources=["otsu"], outside="muscle")


def test_replacing_classes_resets_only_incompatible_settings():
    original = Settings(method="otsu", sources=["otsu"], outside="Muscle", seed=3)
    assert original.replace_classes(["skin", "lesion"]) == Settings(classes=["skin", "lesion"], seed=3)
    assert original.replace_class_name(0, "skin").outside == "skin"


def test_class_in_use_is_not_removed_whatever_its_case(project):
    project.add_class("fat")
    project.set_shapes(project.images[0], boxes=(Shape(SQUARE, "Fat "),))
    with pytest.raises(NoisysegError, match="Delete them first"):
        project.remove_class(3)


def test_class_names_match_despite_whitespace(project):
    project.set_shapes(project.images[0], boxes=(Shape(SQUARE, " Muscle"), Shape(SQUARE, "Fat ")))
    project.add_missing_classes({"fat": "#aabbcc"}, project.images[0])
    assert project.settings.classes[3:] == ("fat",)
    assert project.list_unannotated_classes() == ["fibrosis", "other"]


def test_analysis_does_not_retain_slide(project):
    slide = weakref.ref(
        run_to_completion(project.images[1].open(None).analyse_unadapted(ModelMetadata(settings=Settings()))).slide
    )
    gc.collect()
    assert slide() is None
