import shutil
from dataclasses import asdict

import numpy as np
import pytest
import shapely
from PIL import Image
from qtpy.QtCore import QTimer

import napari_noisyseg
from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.gui.reader import get_reader
from napari_noisyseg.project.project import Project
from napari_noisyseg.shapes.files import read_shapes
from napari_noisyseg.shapes.shape import Shape


def draw_annotations(user):
    user.panel.expand_step(user.panel.labels_step)
    user.click(user.panel.labels_step.class_buttons.buttons[1])
    user.drag((100, 100), (160, 180))
    user.session.run_action(user.session.drawing_presenter.start_painting, 1)
    user.drag((300, 300), (300, 340))
    user.click(user.panel.measure_step.exclude_button)
    user.drag((400, 20), (400, 120), (490, 120), (490, 30))
    user.wait_until_idle()
    assert user.annotations.boxes
    assert user.annotations.strokes
    assert user.annotations.regions
    return asdict(user.annotations)


def test_annotations_survive_image_switch_and_crash(user, image_directory, tmp_path):
    user.open_path(image_directory)
    expected_annotations = draw_annotations(user)
    # Nothing was closed or saved: this is all that a crash would leave.
    assert asdict(Project().add_files([image_directory])[0].annotations) == expected_annotations
    user.viewer.layers["boxes"].save(str(tmp_path / "boxes.geojson"), plugin="napari-noisyseg")
    assert tuple(read_shapes(tmp_path / "boxes.geojson")[0]) == user.annotations.boxes
    user.click(user.panel.labels_step.source_checkboxes["otsu"])
    user.panel.expand_step(user.panel.slide_step)
    layers, layer_states = list(user.viewer.layers), []
    boxes, regions, strokes, otsu = (user.viewer.layers[name] for name in ("boxes", "regions", "strokes", "Otsu"))
    layers[0].events.name.connect(
        lambda _: layer_states.append((boxes.data, regions.data, strokes.data.any(), otsu.visible))
    )
    user.click(user.panel.slide_step.next_button)
    assert layer_states == [([], [], False, False)]
    assert not (otsu.data.any() or boxes.editable or strokes.editable)

    # The strokes layer is reused, and its undo history must not carry over to another image.
    user.session.run_action(user.session.drawing_presenter.start_painting, 2)
    user.drag((300, 290), (300, 350))
    user.wait_until_idle()
    other_image = user.session.state.image
    user.click(user.panel.slide_step.previous_button)
    strokes.undo()
    user.wait_until_idle()
    assert asdict(user.annotations) == expected_annotations
    assert len(boxes.data) == 1
    assert strokes.data[300, 320] == 1
    assert [stroke.label for stroke in other_image.annotations.strokes] == ["fibrosis"]
    assert not other_image.annotations.boxes
    assert list(user.viewer.layers) == layers
    assert boxes.editable


def test_edit_during_batched_loading_keeps_other_outlines(user, image_directory):
    rings = tuple(Shape(shapely.Point(30 * index, 50).buffer(12), name="vessels") for index in range(1, 9))
    user.project.set_shapes(user.project.add_files([image_directory])[1], regions=rings)
    user.open_path(image_directory / "a.ome.tif")
    layers, regions, timer = list(user.viewer.layers), user.viewer.layers["regions"], QTimer(interval=1)

    def delete_halfway():
        if 0 < len(regions.data) < len(rings) - 1:
            user.session.run_action(
                user.session.drawing_presenter.delete_shapes, user.session.drawing_presenter.regions
            )

    timer.timeout.connect(delete_halfway)
    timer.start()
    user.click(user.panel.slide_step.next_button)
    timer.stop()
    assert user.annotations.regions == rings[:-1]
    assert regions.visible
    assert regions.editable
    assert list(user.viewer.layers) == layers


def test_saved_run_reopens_from_copy_and_works_with_api(user, image_directory, tmp_path):
    user.open_path(image_directory)
    expected_annotations = draw_annotations(user)
    user.click_next_action()
    mask, rows = user.mask, user.session.state.image.result.rows
    user.mock_file_dialogs(tmp_path / "run")
    user.click(user.panel.measure_step.save_button)
    shutil.copytree(tmp_path / "run", tmp_path / "copy", copy_function=shutil.copyfile)

    user.open_path(tmp_path / "copy")
    assert user.project.run_path == tmp_path / "copy"
    assert asdict(user.annotations) == expected_annotations
    assert np.array_equal(user.mask, mask)
    assert user.session.state.image.result.rows == rows
    assert user.panel.next_action_button.text() == "Measure all the images…"
    assert napari_noisyseg.run(image_directory, tmp_path / "api-run", drawn=tmp_path / "run").rows[0] == rows[0]


def test_stale_result_is_labelled_and_blocks_export(user, image_directory, field, tmp_path):
    user.open_path(image_directory)
    user.click_next_action()
    user.viewer.layers["prediction"].save(str(tmp_path / "mask.png"), plugin="napari-noisyseg")
    assert np.array_equal(Image.open(tmp_path / "mask.png"), user.mask)
    user.viewer.layers["prediction"].save(str(tmp_path / "mask.geojson"), plugin="napari-noisyseg")
    outlines = {shape.label: shape.geometry.area for shape in read_shapes(tmp_path / "mask.geojson")[0]}
    assert outlines["fibrosis"] == np.sum(user.mask == 2)

    napari_noisyseg.train(field.rgb, steps=2).save(tmp_path / "other.safetensors")
    user.mock_file_dialogs(tmp_path / "other.safetensors")
    user.click(user.panel.train_step.load_button, wait=False)
    user.click(user.panel.cancel_button)
    assert "(stale)" in user.panel.headline_label.text()
    assert "prediction (stale)" in user.viewer.layers
    user.session.run_action(user.session.file_controller.export_result, tmp_path / "table.csv")
    with pytest.raises(NoisysegError, match="stale"):
        user.viewer.layers["prediction (stale)"].save(str(tmp_path / "table.csv"), plugin="napari-noisyseg")
    assert "stale" in user.panel.message_label.text()
    assert not (tmp_path / "table.csv").exists()
    user.click_next_action()
    rows = user.export_rows(tmp_path / "table.csv")
    assert rows[0]["model_id"] == napari_noisyseg.load_model(tmp_path / "other.safetensors").id
    assert (rows[1]["status"], rows[1]["fibrosis_percent"]) == ("not measured yet", "")


def test_reader_accepts_only_slides_and_image_directories(user, pyramid, image_directory, tmp_path):
    (tmp_path / "empty").mkdir()
    assert get_reader(str(tmp_path / "empty")) is None
    user.viewer.open(str(pyramid), plugin="napari-noisyseg")
    user.wait_until_idle()
    assert user.session.state.image.path == pyramid
    assert user.viewer.layers["slide.ome.tif"].multiscale
    user.mock_answer("Add to this study")
    user.viewer.open(str(image_directory), plugin="napari-noisyseg")
    user.wait_until_idle()
    assert [item.name for item in user.project.images] == ["slide.ome.tif", "a.ome.tif", "b.ome.tif"]
    assert user.session.state.image.name == "a.ome.tif"
