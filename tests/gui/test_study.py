import csv
from contextlib import ExitStack
from threading import Event

import numpy as np
import pytest
import shapely
import tifffile
from PIL import Image
from qtpy.QtCore import Qt, QTimer
from qtpy.QtWidgets import QApplication, QLabel, QPushButton
from scipy.ndimage import distance_transform_edt

import napari_noisyseg as ns
from napari_noisyseg.gui import count_window
from napari_noisyseg.gui.controller import Controller
from napari_noisyseg.gui.count_window import run_count_window
from napari_noisyseg.gui.layers.changes import CHANGES_LAYER
from napari_noisyseg.gui.layers.overlays import PREDICTION_LAYER, PREVIEW_LAYER
from napari_noisyseg.gui.state import PanelState
from napari_noisyseg.measurements.design import ComparisonDesign
from napari_noisyseg.progress import Progress
from napari_noisyseg.project.project import Project, TrainingStatus
from napari_noisyseg.project.storage.run_directory import RunDirectory
from napari_noisyseg.shapes.shape import Shape


def test_image_count_is_blind_and_flagged_as_unfinished(user, image_directory, field):
    user.open_path(image_directory)
    user.click_next_action()
    user.panel.expand_step(user.panel.measure_step)
    user.click(user.panel.measure_step.count_button)
    window = user.session.count_window
    assert not user.session.scene.is_visible(PREDICTION_LAYER)
    assert not user.panel.headline_label.text()
    window.activateWindow()
    user.qtbot.waitUntil(window.isActiveWindow)
    for _ in range(40):
        rgb, _, row, column = window.point_count.get_question()
        user.qtbot.keyClick(window, str(field.truth[row, column]))
    # The crosshair must not cover the sampled pixel.
    rgb, _, row, column = window.point_count.get_question()
    zoomed_view = window.point_views[1].grab().toImage()
    assert zoomed_view.pixelColor(zoomed_view.width() // 2, zoomed_view.height() // 2).getRgb()[:3] == tuple(
        field.rgb[row, column]
    )
    assert np.array_equal(rgb[len(rgb) // 2, len(rgb) // 2], field.rgb[row, column])
    window.undo_button.click()
    window.skip_button.click()
    user.click(window.finish_button)
    summary_row = user.session.state.image.result.rows[0]
    assert summary_row["corrected_low_percent"] < field.fibrosis_percent < summary_row["corrected_high_percent"]
    assert "unfinished: 39 of" in user.panel.message_label.text()
    assert "point count" not in user.panel.detail_label.text()
    assert user.session.scene.is_visible(PREDICTION_LAYER)


def test_study_writes_report_and_point_count(user, image_directory, tmp_path):
    user.open_path(image_directory)
    user.panel.expand_step(user.panel.labels_step)
    user.click(user.panel.labels_step.built_in_class_checkboxes["fat"])
    user.click_next_action()
    assert "% fat of the section" in user.panel.detail_label.text()
    (tmp_path / "sheet.csv").write_text("image,animal,group\nb,2,control\nc,3,control\n")
    step = user.panel.study_step
    user.panel.expand_step(step)
    assert step.gallery.entries[0].text == "b.ome.tif\nnot measured yet"
    user.mock_file_dialogs(tmp_path / "sheet.csv")
    user.click(step.sheet_button)
    assert "1 of the 2 images" in user.panel.message_label.text()
    (tmp_path / "sheet.csv").write_text("image,animal,group\na,1,mdx\nb,2,control\n")
    user.click(step.sheet_button)
    user.select_item(step.reference_group_combo, "control")
    for checkbox in (step.overlays_checkbox, step.outlines_checkbox):
        user.click(checkbox)
    user.mock_file_dialogs(run_directory := tmp_path / "study")
    user.click(user.panel.next_action_button)
    assert user.panel.next_action_button.text() == "Open the report"
    assert "in mdx" in user.panel.message_label.text()
    expected_files = ["figures/groups.pdf", "figures/examples.svg", "results.xlsx", "overlays/a.jpg", "masks/a.geojson"]
    assert [
        name for name in [*expected_files, "overlays/b.jpg", "masks/b.geojson"] if not (run_directory / name).exists()
    ] == []
    index = step.gallery.model().index([entry.image.name for entry in step.gallery.entries].index("b.ome.tif"))
    assert "control" in index.data()
    assert not index.data(Qt.ItemDataRole.DecorationRole).isNull()
    step.gallery.clicked.emit(index)
    user.wait_until_idle()
    assert np.array_equal(user.viewer.layers["prediction"].data, Image.open(run_directory / "masks/b.png"))

    user.session.run_action(user.session.count_controller.start_study_count, 12)
    user.wait_until_idle()
    window = user.session.count_window
    window_text = (
        " ".join(widget.text() for widget in window.findChildren((QLabel, QPushButton))) + window.windowTitle()
    )
    assert not any(word in window_text for word in ("mdx", "control", ".tif"))
    while window.class_buttons[0].isEnabled():
        window.class_buttons[0].click()
    user.click(window.finish_button)
    with (run_directory / "comparisons.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    measures = ["fibrosis_percent", "fat_percent_of_section", "corrected_fibrosis_percent"]
    assert [(row["measure"], row["versus"]) for row in rows] == [(measure, "control") for measure in measures]


def test_rim_vessels_and_sections_become_regions(user, tmp_path, make_flat_image):
    distance = np.hypot(*np.mgrid[-350:350, -350:350])
    labels = np.select([distance < edge for edge in (18, 38, 50, 212, 220)], [3, 1, 2, 1, 2], 3)
    tifffile.imwrite(tmp_path / "a.ome.tif", make_flat_image(labels), metadata={"PhysicalSizeX": 1, "PhysicalSizeY": 1})
    user.session.controller.update_settings(method="stain")
    user.open_path(tmp_path / "a.ome.tif")
    user.click_next_action()
    step = user.panel.measure_step
    user.panel.expand_step(step)
    for depth in (30, 12):
        step.trim_slider.setValue(depth)
        user.wait_until_idle()
        assert user.viewer.layers["rim"].data.sum() == pytest.approx(2 * np.pi * 220 * (depth + 0.5), rel=0.08)
    assert step.trim_spinbox.value() == 12
    assert "outer 12 µm" in user.panel.detail_label.text()
    user.click(step.pick_vessel_button)
    user.drag((350, 375))
    user.wait_until_idle()
    for button in (step.find_vessels_button, step.find_sections_button, step.find_sections_button):
        user.click(button)
    assert [region.name for region in user.annotations.regions] == ["vessels", "section 1"]
    rows = {row["region"]: row["fibrosis_px"] for row in user.session.state.image.result.rows}
    assert rows["all"] == rows["vessels"] == np.sum((labels == 2) & (distance < 100))
    assert rows["rim"] > 10_000


def test_stroke_preview_update_and_undo(user, image_directory, monkeypatch):
    user.open_path(image_directory)
    user.click_next_action()
    step, scene = user.panel.review_step, user.session.scene
    user.panel.expand_step(step)
    original_model, mask = user.project.model, user.mask
    colours = scene.get_layer(PREDICTION_LAYER).colormap.map(np.array([1, 2, 3]))
    assert colours[:, 3].tolist() == [0, 1, 0]
    step.swipe_slider.setValue(50)
    user.wait_until_idle()
    displayed_mask = scene.get_layer(PREDICTION_LAYER).data
    assert not displayed_mask[:, :310].any()
    assert np.array_equal(displayed_mask[:, 330:], mask[:, 330:])
    step.swipe_slider.setValue(0)

    # Paint a fibrosis stroke on muscle.
    row, column = np.unravel_index(distance_transform_edt(np.pad(mask == 1, 1))[1:-1, 1:-1].argmax(), mask.shape)
    user.click(step.brush_buttons.buttons[1])
    busy_states = []
    with monkeypatch.context() as patch:
        # The mask already has the network's labels, and remeasuring is deferred while the brush is active.
        patch.delattr("napari_noisyseg.gui.layers.masks.preview_labels")
        user.session.changed.connect(lambda: busy_states.append(user.session.state.is_busy))
        user.drag((row - 10, column), (row + 10, column))
        user.wait_until_idle()
    assert not any(busy_states)
    user.panel.expand_step(step)
    user.wait_until_idle()
    assert user.project.is_result_current(user.session.state.image)
    assert scene.is_visible(PREVIEW_LAYER)
    assert np.sum((scene.get_layer(PREVIEW_LAYER).data == 2) & (mask == 1)) > 2000
    assert user.project.model is original_model
    assert "not in this yet" in user.panel.detail_label.text()
    assert "train it again" not in user.panel.message_label.text()

    user.click(step.update_model_button)
    assert scene.is_visible(CHANGES_LAYER)
    assert np.mean(scene.get_layer(CHANGES_LAYER).data == (user.mask != mask)) > 0.999
    change_by_image = {
        step.changes_table.item(i, 0).text(): float(step.changes_table.item(i, 3).text()) for i in range(2)
    }
    old_percent, new_percent = (100 * np.sum(labels == 2) / np.sum(labels < 3) for labels in (mask, user.mask))
    assert change_by_image["a.ome.tif"] == pytest.approx(new_percent - old_percent, abs=0.1)
    assert new_percent - old_percent > 2
    assert "b.ome.tif" in change_by_image
    for name in ("b.ome.tif", "a.ome.tif"):
        step.changes_table.cellClicked.emit(list(change_by_image).index(name), 0)
        user.wait_until_idle()
        assert scene.is_visible(CHANGES_LAYER)
        assert scene.get_layer(CHANGES_LAYER).data.shape == user.mask.shape
        assert user.session.state.image.name == name
    user.click(step.undo_button)
    assert user.project.model is original_model
    assert np.array_equal(user.mask, mask)
    assert user.annotations.strokes
    assert not scene.is_visible(CHANGES_LAYER)
    assert not step.undo_button.isEnabled()


def test_count_window_runs_standalone(qtbot, fields, tmp_path):
    (tmp_path / "sheet.csv").write_text("image,animal\na,1\nb,2\nc,3\n")
    ns.run(fields, tmp_path / "run", method="stain", sheet=tmp_path / "sheet.csv")

    def record_three_answers():
        window = QApplication.activeModalWidget()
        for button in (*window.class_buttons, window.finish_button):
            button.click()

    QTimer.singleShot(0, record_three_answers)
    assert "unfinished, at 3 of 10" in run_count_window(tmp_path / "run", 10)
    assert "at 3 of 10" in (tmp_path / "run/report.html").read_text("utf-8")


def test_job_waits_for_cancelled_thread(qtbot):
    controller, started, release, events = Controller(PanelState()), Event(), Event(), []

    def run_blocking_job():
        started.set()
        release.wait(20)
        events.append("first ended")
        yield Progress("", 0, 1)

    def run_short_job():
        events.append("second began")
        yield Progress("", 0, 1)

    controller.start_job(run_blocking_job(), events.append, is_user_requested=False)
    started.wait(20)
    controller.start_job(run_short_job(), events.append)
    qtbot.wait(100)
    release.set()
    qtbot.waitUntil(lambda: not controller.state.is_busy)
    assert events == ["first ended", "second began", None]


def test_refresh_caches_digests_and_snapshots_one_image(qtbot, image_directory, monkeypatch):
    state, calls = PanelState(), []
    first, second = state.project.add_files([image_directory])
    state.project.update_settings(method="stain")
    state.project.set_model(ns.train([first.path], method="stain"), state.project.compute_training_digests())
    for name in ("compute_training_digests", "create_snapshot"):
        original = getattr(Project, name)
        monkeypatch.setattr(
            Project, name, lambda project, original=original: calls.append(len(project.images)) or original(project)
        )
    assert [state.training_status for _ in range(2)] == [None, None]
    assert calls == [2]
    controller = Controller(state)
    controller.show_image(first)
    controller.close()
    assert calls == [2, 1, 1]
    state.project.update_settings(method="antn")
    state.project.training_digests = state.project.compute_training_digests()
    assert state.training_status is None
    state.project.set_shapes(second, strokes=(Shape(shapely.box(0, 0, 9, 9), "muscle"),))
    assert state.training_status is TrainingStatus.NEEDS_UPDATE


def test_comparison_design_is_set_and_saved(user, fields, tmp_path):
    (tmp_path / "sheet.csv").write_text("image,animal,group\na,1,wild type\nb,2,untreated\nc,3,treated\n")
    ns.run(fields, tmp_path / "run", method="stain", sheet=tmp_path / "sheet.csv")
    user.open_path(tmp_path / "run")
    user.project.set_shapes(user.project.images[0], regions=(Shape(shapely.box(0, 0, 99, 99), name="LV"),))
    user.panel.expand_step(step := user.panel.study_step)
    user.wait_until_idle()
    controls, menu = step.comparison_controls, step.comparison_controls.pairs_button.menu()
    toggled_pairs = ["wild type versus untreated", "untreated versus wild type", "treated versus untreated"]
    for text in (*toggled_pairs, "treated versus wild type", "treated versus wild type"):
        menu.aboutToShow.emit()
        next(action for action in menu.actions() if action.text() == text).trigger()
    user.click(controls.rank_test_checkbox)
    user.select_item(controls.measure_combo, "corrected_fibrosis_percent")
    user.select_item(controls.region_combo, "LV")
    user.click_menu_item("Save")
    user.open_path(tmp_path / "run")
    assert user.project.comparison_design == ComparisonDesign(
        pairs=(("wild type", "untreated"), ("untreated", "treated")),
        uses_rank_test=True,
        primary_measure="corrected_fibrosis_percent",
        primary_region="LV",
    )
    assert controls.pairs_button.text() == "Compare 2 chosen pairs"
    assert controls.region_combo.currentText() == "LV"
    assert not step.reference_group_combo.isEnabled()


def test_reopened_project_reads_added_sheet_rows(user, fields, tmp_path):
    (sheet_path := tmp_path / "sheet.csv").write_text("image,animal,group\na,1,control\nb,2,mdx\n")
    user.session.controller.update_settings(method="stain")
    user.open_path(fields)
    user.panel.expand_step(step := user.panel.study_step)
    user.mock_file_dialogs(sheet_path)
    user.click(step.sheet_button)
    user.mock_file_dialogs(tmp_path / "run")
    user.click(step.run_button)
    user.click_menu_item("New")
    assert step.sheet_button.text() == "Sample sheet…"
    sheet_path.write_text(sheet_path.read_text() + "c,3,mdx\n")
    user.open_path(tmp_path / "run")
    assert step.sheet_button.text() == "sheet.csv"
    assert not any("sample sheet" in entry.text for entry in step.gallery.entries)
    assert user.panel.next_action_button.text() == "Measure all the images…"
    sheet_path.unlink()
    user.click_next_action()
    assert "sheet.csv is missing" in user.panel.message_label.text()
    with (tmp_path / "run/groups.csv").open(encoding="utf-8-sig") as file:
        assert [(row["group"], row["subjects"]) for row in csv.DictReader(file)] == [("control", "1"), ("mdx", "2")]


def test_count_window_offers_save_as_when_refused(qtbot, fields, tmp_path, monkeypatch):
    (tmp_path / "sheet.csv").write_text("image,animal\na,1\nb,2\nc,3\n")
    ns.run(fields, tmp_path / "run", method="stain", sheet=tmp_path / "sheet.csv")
    questions, paths = [], [tmp_path / "copy", tmp_path / "sheet.csv"]
    monkeypatch.setattr(count_window, "ask_option", lambda _, text, options: questions.append(text) or options[0])
    monkeypatch.setattr(count_window, "ask_run_directory", lambda _: paths.pop())

    def record_answers_and_lock():
        window = QApplication.activeModalWidget()
        for button in (*window.class_buttons, window.finish_button):
            button.click()
        stack.enter_context(RunDirectory(tmp_path / "run").lock_for_writing())

    with ExitStack() as stack:
        QTimer.singleShot(0, record_answers_and_lock)
        message = run_count_window(tmp_path / "run", 10)
    assert "Another run is writing" in questions[0]
    assert "sheet.csv is a file" in questions[1]
    assert message.startswith(f"Saved to {tmp_path / 'copy'}")
    assert "at 3 of 10" in (tmp_path / "copy/report.html").read_text("utf-8")
