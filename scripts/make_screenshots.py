"""Regenerate the screenshots in docs/pictures by driving the panel on sample tissue.

python scripts/make_screenshots.py [OUTPUT_DIRECTORY]      (under xvfb-run where there is no display)
"""

import os
import sys
import tempfile
from pathlib import Path

import shapely
from PIL import Image
from qtpy.QtTest import QTest

from napari_noisyseg.gui.launch import open_window
from napari_noisyseg.labels.annotations import EXCLUDE_LABEL
from napari_noisyseg.pipeline.source_errors import rank_source_errors
from napari_noisyseg.progress import run_to_completion
from napari_noisyseg.project.storage.report_files import write_example_figures
from napari_noisyseg.report.figures import write_group_plot
from napari_noisyseg.shapes.shape import Shape
from napari_noisyseg.simulation.boxes import rough_boxes
from napari_noisyseg.simulation.samples import generate_panel_sample
from napari_noisyseg.simulation.study import write_example_study


def main(output_directory: Path) -> None:
    viewer, panel = open_window()
    viewer.window.resize(1366, 730)
    session, truth = panel.session, generate_panel_sample().truth

    def wait_until_idle() -> None:
        idle_poll_count = 0
        while idle_poll_count < 6:
            QTest.qWait(100)
            idle_poll_count = idle_poll_count + 1 if session.is_idle else 0
        if session.state.has_error:
            raise SystemExit(session.state.status_message)

    def save_screenshot(name: str) -> None:
        wait_until_idle()
        screenshot = Image.fromarray(viewer.screenshot(canvas_only=False, flash=False)).convert("RGB")
        screenshot.save(output_directory / f"{name}.jpg", quality=85, subsampling=0)

    def set_shapes(**shapes: object) -> None:
        session.run_action(lambda: session.state.project.set_shapes(session.state.image, **shapes))
        session.drawing_presenter.show_annotations()

    panel.slide_step.sample_button.click()
    save_screenshot("slide")
    panel.next_action_button.click()
    wait_until_idle()
    panel.expand_step(panel.review_step)
    panel.review_step.swipe_slider.setValue(50)
    save_screenshot("result")
    panel.review_step.swipe_slider.setValue(0)

    panel.expand_step(panel.labels_step)
    set_shapes(boxes=tuple(rough_boxes(truth, session.state.project.settings.classes, boxes_per_class=2, side=50)))
    save_screenshot("boxes")
    set_shapes(boxes=())

    panel.expand_step(panel.measure_step)
    set_shapes(
        regions=(
            Shape(shapely.Point(330, 330).buffer(240), "", "core"),
            Shape(shapely.box(900, 620, 1150, 850), EXCLUDE_LABEL),
        )
    )
    save_screenshot("regions")

    panel.expand_step(panel.review_step)
    top_error = next(iter(rank_source_errors(session.state.project.model.card)))
    session.run_action(lambda: session.review_presenter.select_map(kind="transition", **top_error._asdict()))
    wait_until_idle()
    panel.review_step.next_uncertain_button.click()
    save_screenshot("review")

    panel.expand_step(panel.measure_step)
    panel.measure_step.count_button.click()
    window = session.count_window
    for _ in range(60):
        _, _, row, column = window.point_count.get_question()
        window.class_buttons[truth[row, column] - 1].click()
    window.grab().save(str(output_directory / "count.jpg"), quality=85)
    window.finish_button.click()
    wait_until_idle()

    study_directory = Path(os.environ["NOISYSEG_AUTOSAVE"], "example")
    write_example_study(study_directory)
    session.state.project.set_model(None, None)
    session.run_action(session.file_controller.create_project)
    session.run_action(session.file_controller.open_paths, [study_directory / "slides"])
    wait_until_idle()
    panel.labels_step.built_in_class_checkboxes["fat"].click()
    panel.next_action_button.click()
    wait_until_idle()
    panel.measure_step.trim_slider.setValue(12)
    wait_until_idle()
    session.run_action(session.file_controller.load_sample_sheet, study_directory / "animals.csv")
    session.run_action(session.file_controller.save_project, study_directory / "results")
    wait_until_idle()
    panel.next_action_button.click()
    save_screenshot("study")
    project = session.state.project
    write_group_plot([output_directory / "groups.png"], project.build_tables(), project.schema)
    run_to_completion(write_example_figures(project, project.build_tables(), [output_directory / "examples.jpg"]))
    viewer.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["NOISYSEG_AUTOSAVE"]:
        main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1] / "docs" / "pictures")
