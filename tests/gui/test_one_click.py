import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from qtpy.QtCore import QPoint

import napari_noisyseg
from napari_noisyseg.gui.layers.overlays import PREVIEW_LAYER
from napari_noisyseg.simulation.samples import generate_panel_sample


def test_one_click_measures_and_exports_sample(user, tmp_path):
    user.session.controller.update_settings(steps=80)
    user.viewer.open_sample("napari-noisyseg", "muscle")
    user.wait_until_idle()
    assert user.panel.next_action_button.text() == "Measure fibrosis"
    user.click(user.panel.next_action_button, wait=False)
    user.qtbot.waitUntil(
        lambda: user.session.scene.is_visible(PREVIEW_LAYER) and "≈" in user.panel.headline_label.text(), timeout=60_000
    )
    assert user.panel.cancel_button.isVisible()
    assert "Provisional" in user.panel.detail_label.text()
    estimated_percent = user.session.state.estimate.fibrosis_percent
    user.session.run_action(user.session.file_controller.export_result, tmp_path / "early.csv")
    assert user.session.state.has_error
    assert not (tmp_path / "early.csv").exists()
    user.session.state.set_status("")
    user.wait_until_idle()

    user.click(user.panel.labels_step.source_checkboxes["otsu"])
    assert len(user.panel.train_step.loss_curve.points) > 10
    (row,) = user.export_rows(tmp_path / "table.csv")
    truth = generate_panel_sample()
    assert estimated_percent == pytest.approx(truth.fibrosis_percent, abs=1.5)
    assert float(row["fibrosis_percent"]) == pytest.approx(truth.fibrosis_percent, abs=1)
    assert float(row["fibrosis_mm2"]) == pytest.approx(int(row["fibrosis_px"]) * 0.25e-6, rel=1e-3)
    assert user.panel.headline_label.text() == f"{float(row['fibrosis_percent']):.1f}% fibrosis"
    assert "fibrosis + muscle" in user.panel.detail_label.text()
    assert np.mean(user.viewer.layers["Otsu"].data == truth.truth) > 0.8


def test_next_image_matches_api_results(user, image_directory, tmp_path):
    user.open_path(image_directory)
    user.click_next_action()
    user.click(user.panel.slide_step.next_button)
    rows = user.export_rows(tmp_path / "table.csv")
    expected_rows = napari_noisyseg.run(image_directory, tmp_path / "out", steps=20).rows
    assert [(row["image"], row["model_id"], int(row["fibrosis_px"])) for row in rows] == [
        (row["image"], row["model_id"], row["fibrosis_px"]) for row in expected_rows
    ]


def test_cancel_after_double_click_keeps_previous_result(user, image_directory):
    user.open_path(image_directory)
    user.click_next_action()
    previous_result = user.project.model, user.session.state.image.result
    user.session.controller.update_settings(steps=100_000)
    user.panel.next_action_button.click()
    user.panel.next_action_button.click()
    user.qtbot.waitUntil(lambda: "Learning" in user.panel.progress_bar.format(), timeout=60_000)
    user.session.run_action(user.session.controller.show_adjacent_image, 1)
    assert user.session.state.is_busy
    assert user.session.state.image.name == "a.ome.tif"
    user.click(user.panel.cancel_button, wait=False)
    assert not user.session.state.is_busy
    assert user.panel.next_action_button.isVisible()
    user.wait_until_idle()
    assert (user.project.model, user.session.state.image.result) == previous_result
    assert user.viewer.layers["prediction"].visible


def test_panel_recovers_from_out_of_memory(user, image_directory, monkeypatch):
    def raise_out_of_memory(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")

    user.open_path(image_directory)
    with monkeypatch.context() as patch:
        patch.setattr("napari_noisyseg.gui.controller.train_project", raise_out_of_memory)
        user.click(user.panel.next_action_button)
    assert user.panel.message_label.text().startswith("There was not enough memory")
    user.click_next_action()
    assert "% fibrosis" in user.panel.headline_label.text()


def test_invalid_images_show_errors(user, tmp_path, field):
    Image.fromarray(field.rgb).convert("L").save(tmp_path / "grey.png")
    (tmp_path / "truncated.png").write_bytes((tmp_path / "grey.png").read_bytes()[:3000])
    user.open_path(tmp_path / "truncated.png")
    assert user.session.state.has_error
    assert "truncated.png" in user.panel.message_label.text()
    user.open_path(tmp_path / "grey.png")
    user.click(user.panel.next_action_button)
    assert "greyscale" in user.panel.message_label.text()
    assert not user.panel.headline_label.text()
    (tmp_path / "lab/day").mkdir(parents=True)
    Image.fromarray(field.rgb[:256, :256]).save(tmp_path / "lab/day/good.png")
    user.mock_answer("Add to this study")
    user.open_path(tmp_path / "lab")
    user.click_next_action()
    assert "did not learn from 2 of the images. truncated.png cannot" in user.panel.message_label.text()
    assert user.panel.slide_step.image_combo.currentText() == "good.png (day)"


def test_job_survives_layer_edits_and_dock_removal(user, image_directory):
    user.open_path(image_directory)
    user.session.controller.update_settings(steps=100)
    user.click(user.panel.next_action_button, wait=False)
    user.qtbot.waitUntil(lambda: "Learning" in user.panel.progress_bar.format(), timeout=60_000)
    user.viewer.layers["prediction"].name = "mine"
    user.viewer.layers.remove("preview")
    user.viewer.layers.remove("a.ome.tif")
    session = user.session
    user.viewer.window.remove_dock_widget(user.dock)
    user.wait_until_idle()
    user.dock_panel()
    assert user.session is session
    assert not session.state.has_error
    assert "% fibrosis" in user.panel.headline_label.text()
    assert np.array_equal(user.viewer.layers["mine"].data, user.mask)


def test_steps_fit_1366_by_730_window(user, image_directory):
    user.open_path(image_directory)
    original_position = user.panel.slide_step.next_button.mapTo(user.panel, QPoint())
    user.click_next_action()
    user.session.state.set_status(30 * "A long message. ", is_error=True)
    user.qtbot.wait(50)
    assert user.panel.slide_step.next_button.mapTo(user.panel, QPoint()) == original_position
    assert "Measure all" in user.panel.next_action_button.text()
    for step in user.panel.steps:
        user.panel.expand_step(step)
        user.qtbot.wait(50)
        scroll = step.parentWidget().parentWidget().parentWidget()
        assert scroll.verticalScrollBar().maximum() == 0, step.title
        assert step.width() <= scroll.viewport().width(), step.title
    assert user.dock.window().height() <= 730
    assert user.panel.width() < 380


def test_switching_images_reuses_layers(user, tmp_path, make_flat_image):
    """With and without a pyramid, and with and without a pixel size."""
    images = {"a": ((300, 400), 0.5), "b": ((4500, 1200), 0.55), "c": ((500, 320), None), "d": ((1100, 2300), 0.5)}
    for name, (shape, size) in images.items():
        metadata = {"PhysicalSizeX": size, "PhysicalSizeY": size} if size else {}
        tifffile.imwrite(
            tmp_path / f"{name}.ome.tif", make_flat_image(1 + (np.indices(shape)[1] // 150) % 3), metadata=metadata
        )
    user.session.controller.update_settings(method="stain", stain="masson")
    user.open_path(tmp_path)
    user.click_next_action()
    original_layers = list(user.viewer.layers)
    user.viewer.layers["prediction"].opacity = 1
    for name, (shape, size) in list(images.items())[1:]:
        user.click(user.panel.slide_step.next_button)
        assert list(user.viewer.layers) == original_layers
        assert original_layers[0].name == f"{name}.ome.tif"
        extent = user.viewer.layers.extent
        assert extent.world[1] == pytest.approx(np.multiply(shape, size or 1), abs=1.1)
        assert str(extent.units[0]) == ("micrometer" if size else "pixel")
        for zoom in (0.15, 2):
            user.set_view(shape[0] - 50, 150, zoom)
            screen = user.viewer.screenshot(flash=False)
            left, right = (screen[*user.to_canvas_position(shape[0] - 50, x)[::-1].astype(int)][:3] for x in (110, 180))
            assert (left.tolist(), right.tolist()) == ([175, 55, 90], [0x7D, 0xFF, 0x3C])


def test_image_opened_after_sample_is_below_mask(user, image_directory):
    user.click(user.panel.slide_step.sample_button)
    user.mock_answer(None)
    user.session.run_action(user.session.file_controller.create_project)
    user.open_path(image_directory)
    layers, scene = user.viewer.layers, user.session.scene
    assert scene.frame.image_layer.name == "a.ome.tif"
    assert layers.index(scene.frame.image_layer) < layers.index(
        scene.get_layer("prediction") or scene.get_released_layer("prediction")
    )
