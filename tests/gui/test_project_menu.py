import gc
from time import sleep

import pytest
import shapely
from qtpy.QtCore import Qt, QTimer
from qtpy.QtWidgets import QApplication, QLineEdit, QPushButton

import napari_noisyseg as ns
from napari_noisyseg.gui.dialogs import QtDialogs
from napari_noisyseg.progress import Progress, run_to_completion
from napari_noisyseg.project.storage.loading import open_project
from napari_noisyseg.project.storage.saving import save_project
from napari_noisyseg.shapes.shape import Shape


def open_finished_run(user, image_directory, tmp_path):
    rows = ns.run(image_directory, tmp_path / "run", method="stain").rows
    user.open_path(tmp_path / "run")
    return rows


def test_new_study_from_directory_preserves_previous_run(user, image_directory, fields, tmp_path):
    open_finished_run(user, image_directory, tmp_path)
    original_summary = (tmp_path / "run/summary.csv").read_bytes()
    questions = user.mock_answer(None)
    user.open_path(fields)
    assert len(questions) == 1
    assert len(user.project.images) == 2
    user.mock_answer("Start another")
    user.open_path(fields)
    assert (user.project.run_path, user.project.model, len(user.project.images)) == (None, None, 3)
    user.session.controller.update_settings(method="otsu")
    user.mock_file_dialogs(tmp_path / "second")
    user.click(user.panel.study_step.run_button)
    assert len(list((tmp_path / "second/masks").iterdir())) == 3
    assert (tmp_path / "run/summary.csv").read_bytes() == original_summary


def test_new_project_saves_to_save_as_directory(user, image_directory, tmp_path):
    user.open_path(image_directory)
    user.session.controller.update_settings(method="stain")
    user.click_next_action()
    user.mock_answer(None)
    user.click_menu_item("New")
    assert user.project.model is not None
    user.mock_file_dialogs(tmp_path / "copy")
    user.click_menu_item("Save as")
    user.session.run_action(user.session.controller.show_adjacent_image, 1)
    user.wait_until_idle()
    user.mock_answer("Save")
    user.click_menu_item("New")
    assert not user.project.images
    assert not user.viewer.layers
    assert user.panel.next_action_button.text() == "Open a slide…"
    assert sorted(path.name for path in (tmp_path / "copy/masks").iterdir()) == ["a.png", "b.png"]


def test_restore_version_recovers_replaced_results(user, image_directory, tmp_path):
    rows = open_finished_run(user, image_directory, tmp_path)
    user.panel.expand_step(user.panel.train_step)
    user.select_item(user.panel.train_step.method_combo, "otsu")
    user.mock_answer("Keep the present model")
    user.click(user.panel.study_step.run_button)
    assert user.project.build_tables().rows == rows
    user.mock_answer("Learn, then measure")
    user.click(user.panel.study_step.run_button)
    assert user.project.build_tables().rows != rows
    assert user.viewer.layers["prediction"].visible
    user.click_menu_item("Go back", "")
    assert user.project.build_tables().rows == rows
    assert user.project.model.card.settings.method == "stain"


def test_missing_images_keep_results_until_relinked(user, image_directory, tmp_path):
    rows = ns.run(image_directory, tmp_path / "run", method="stain").rows
    moved_directory = image_directory.rename(tmp_path / "moved")
    user.open_path(tmp_path / "run")
    assert "2 of 2 images are missing" in user.panel.message_label.text()
    assert user.panel.slide_step.image_combo.itemText(1) == "(missing) b.ome.tif"
    assert user.panel.headline_label.text() == f"{rows[0]['fibrosis_percent']:.1f}% fibrosis"
    user.mock_file_dialogs(moved_directory / "a.ome.tif")
    user.click_next_action()
    assert "Found 2 of 2" in user.panel.message_label.text()
    assert user.viewer.layers["prediction"].visible


def test_detected_stain_can_be_overridden(user, tmp_path, save_image):
    user.open_path(save_image(tmp_path / "red.png", ns.sample_tissue((256, 256), stain="sirius-red").rgb))
    assert user.panel.slide_step.stain_combo.currentText() == "Sirius red (found)"
    user.select_item(user.panel.slide_step.stain_combo, "masson")
    user.click(user.panel.next_action_button)
    assert "looks like Sirius red" in user.panel.message_label.text()


def test_idle_panel_has_no_timer_and_does_not_freeze_gc(user, image_directory):
    freeze_count = gc.get_freeze_count()
    user.open_path(image_directory)
    user.click_next_action()
    changes = []
    user.session.state.changed.connect(lambda: changes.append(1))
    user.qtbot.wait(300)
    assert not changes
    assert not any(timer.isActive() for timer in user.session.findChildren(QTimer))
    assert gc.get_freeze_count() == freeze_count


def open_unsaved_project(user, image_directory):
    user.open_path(image_directory / "b.ome.tif")
    user.project.set_shapes(user.project.images[0], regions=(Shape(shapely.box(0, 0, 99, 99), name="LV"),))
    user.wait_until_idle()


def test_save_accepts_new_directory_name(user, image_directory, tmp_path):
    open_unsaved_project(user, image_directory)

    def submit_name():
        dialog = QApplication.activeModalWidget()
        (name_edit := dialog.findChild(QLineEdit, "fileNameEdit")).setText(str(tmp_path / "new run"))
        user.qtbot.keyClick(name_edit, Qt.Key.Key_Return)
        dialog.close()

    QTimer.singleShot(0, submit_name)
    user.click_menu_item("Save")
    assert user.project.run_path == tmp_path / "new run"
    user.mock_file_dialogs(image_directory / "a.ome.tif")
    user.click_menu_item("Save as")
    assert user.session.state.has_error
    assert "a.ome.tif" in user.panel.message_label.text()


@pytest.mark.parametrize("quit_app", [True, False], ids=["exit", "close window"])
def test_closing_window_offers_to_save(user, image_directory, tmp_path, monkeypatch, quit_app):
    quit_calls = []
    monkeypatch.setattr("napari._qt.qt_main_window.quit_app_", lambda: quit_calls.append(1))
    open_unsaved_project(user, image_directory)
    window, questions = user.dock.window(), user.mock_answer(None)
    window.close(quit_app=quit_app)
    user.wait_until_idle()
    assert (len(questions), window.isVisible(), quit_calls) == (1, True, [])

    user.mock_answer("Save")
    user.mock_file_dialogs(tmp_path / "run")
    # The viewer's fixture closes the window again.
    window.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose, False)
    window.close(quit_app=quit_app)
    user.qtbot.waitUntil(window.isHidden, timeout=60_000)
    assert list((tmp_path / "run/annotations").rglob("b*.geojson"))
    assert len(quit_calls) == quit_app


def test_closing_dock_offers_to_save(user, image_directory):
    open_unsaved_project(user, image_directory)
    window, close_button = user.dock.window(), user.dock.findChild(QPushButton, "QTitleBarCloseButton")
    questions = user.mock_answer(None)
    user.click(close_button)
    assert (len(questions), user.panel.isVisible()) == (1, True)
    user.mock_answer("Don't save")
    user.click(close_button)
    assert not user.panel.isVisible()

    # The work outlives the dock, so the window still asks, even while a job is running.
    user.session.controller.start_job((Progress("Waiting", 0, 1) for _ in iter(lambda: sleep(0.05), 1)), print)
    questions = user.mock_answer(None)
    window.close()
    assert "until the current job ends" in questions[0]
    assert window.isVisible()
    user.session.controller.cancel_job()
    user.viewer.close()
    assert len(questions) == 1


def test_conflicting_save_is_refused_and_offers_save_as(user, image_directory, tmp_path, monkeypatch):
    open_finished_run(user, image_directory, tmp_path)
    user.session.controller.update_settings(method="otsu")
    user.project.set_shapes(user.project.images[0], regions=(Shape(shapely.box(0, 0, 99, 99), name="LV"),))
    user.wait_until_idle()
    ns.run(image_directory, tmp_path / "run", method="kmeans")
    expected_summary, questions = (tmp_path / "run/summary.csv").read_bytes(), user.mock_answer(None)
    user.click_menu_item("Save")
    assert "Another window or command has changed" in questions[0]
    assert user.panel.message_label.text().startswith(questions[0])

    answers = iter(["Keep the present model", "Save as…"])
    monkeypatch.setattr(QtDialogs, "choose_option", lambda *_: next(answers))
    user.mock_file_dialogs(tmp_path / "copy")
    user.click(user.panel.study_step.run_button)
    assert (tmp_path / "run/summary.csv").read_bytes() == expected_summary
    user.open_path(tmp_path / "copy")
    assert (user.project.run_path, user.project.settings.method) == (tmp_path / "copy", "otsu")
    assert [shape.name for shape in user.annotations.regions] == ["LV"]


def test_save_merges_removal_of_current_image(user, image_directory, tmp_path):
    open_finished_run(user, image_directory, tmp_path)
    ns.run(image_directory / "b.ome.tif", tmp_path / "run", method="stain")
    user.click_menu_item("Save")
    assert [image.name for image in user.project.images] == ["b.ome.tif"]
    assert user.session.state.current_image.name == "b.ome.tif"


def test_save_shows_shapes_merged_from_another_writer(user, image_directory, tmp_path):
    open_finished_run(user, image_directory, tmp_path)
    other_project, _ = run_to_completion(open_project(tmp_path / "run"))
    other_project.set_shapes(other_project.images[0], regions=(Shape(shapely.box(0, 0, 99, 99), name="LV"),))
    run_to_completion(save_project(other_project, tmp_path / "run"))
    user.click_menu_item("Save")
    assert [shape.name for shape in user.annotations.regions] == ["LV"]
    assert len(user.viewer.layers["regions"].data) == 1
