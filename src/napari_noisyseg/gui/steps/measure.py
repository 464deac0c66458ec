"""Step 5: regions, the rim, the results table, the point count, and export."""

from functools import partial
from pathlib import Path

import numpy as np
from qtpy.QtWidgets import QLabel, QLineEdit, QSpinBox

from napari_noisyseg.gui.dialogs import ask_save_path
from napari_noisyseg.gui.session import Session
from napari_noisyseg.gui.steps.history_buttons import HistoryButtons
from napari_noisyseg.gui.widgets import NumberTable, StepWidget, create_row
from napari_noisyseg.measurements.areas import WHOLE_REGION
from napari_noisyseg.measurements.columns import Row, get_compared_columns
from napari_noisyseg.measurements.compartments import MAX_TRIM_MICRONS

_EXPORT_FORMATS = {
    ".csv": "Table of all images",
    ".jpg": "Picture of this image with its mask",
    ".png": "Mask of this image, PNG",
    ".ome.tif": "Mask of this image, OME-TIFF",
    ".ome.zarr": "Mask of this image, OME-Zarr",
    ".geojson": "Outlines of this image, for QuPath",
}
_MAX_SLIDER_MICRONS = 200


def _format_area(row: Row, column_names: list[str]) -> str | None:
    areas = [area for name in column_names if isinstance(area := row.get(name), float)]
    return np.format_float_positional(sum(areas), 3, fractional=False, trim="-") if areas else None


class MeasureStep(StepWidget):
    title = "Measure"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        drawing, compartments = session.drawing_presenter, session.compartment_presenter
        self.region_name_edit = QLineEdit(placeholderText="Region's name")
        self.draw_region_button = self.create_button(
            "Draw it", lambda: drawing.start_drawing_region(self.region_name_edit.text()), "To measure by itself"
        )
        self.exclude_button = self.create_button(
            "Exclude", partial(drawing.start_drawing_region, None), "Folds, tendon, ink"
        )
        self.delete_button = self.create_button(
            "Delete", partial(drawing.delete_shapes, drawing.regions), "The selected, or the latest"
        )
        self.history_buttons = HistoryButtons(self)
        self.pick_vessel_button = self.create_button(
            "Click a vessel", compartments.start_picking_vessel, "Outlines it with its cuff of collagen"
        )
        self.find_vessels_button = self.create_button(
            "Find vessels", compartments.find_vessels, "Proposes them all, to keep or delete"
        )
        self.find_sections_button = self.create_button(
            "Sections", compartments.find_sections, "Makes each piece of tissue a region"
        )
        self.trim_slider = self.create_slider(_MAX_SLIDER_MICRONS, compartments.set_trim_depth)
        self.trim_slider.setToolTip("Parts the capsule or epimysium from the rest, in every image")
        self.trim_spinbox = QSpinBox(maximum=MAX_TRIM_MICRONS, suffix=" µm", keyboardTracking=False)
        self.trim_spinbox.valueChanged.connect(lambda depth: session.run_action(compartments.set_trim_depth, depth))
        self.results_table = NumberTable()
        self.count_button = self.create_button(
            "Count points", session.count_controller.start_image_count, "A blind count gives this image an error bar"
        )
        self.export_button = self.create_button(
            "Export…", self.ask_export_path, "The table, a picture, a mask or outlines"
        )
        self.save_button = self.create_button(
            "Save…", session.file_controller.save_project, "Everything, as a folder that opens again as it is"
        )
        self.add_widgets(
            create_row(self.region_name_edit, self.draw_region_button, self.exclude_button),
            create_row(self.pick_vessel_button, self.find_vessels_button, self.find_sections_button),
            create_row(self.delete_button, *self.history_buttons.buttons),
            create_row(QLabel("Trim the rim"), self.trim_slider, self.trim_spinbox),
            create_row(self.count_button, self.export_button, self.save_button),
        )
        self.add_expanding_widget(self.results_table)

    def ask_export_path(self) -> None:
        if path := ask_save_path(self, "Export", Path(self.session.state.current_image.stem).name, _EXPORT_FORMATS):
            self.session.file_controller.export_result(path)

    def refresh_widgets(self) -> None:
        state = self.session.state
        project, image = state.project, state.image
        is_current = image is not None and project.is_result_current(image)
        has_mask = image is not None and image.prediction is not None
        for widget in (self.count_button, self.export_button):
            widget.setEnabled(is_current and has_mask and not state.is_busy)
        finder_buttons = self.pick_vessel_button, self.find_vessels_button, self.find_sections_button
        for widget in (*finder_buttons, self.trim_slider, self.trim_spinbox):
            widget.setEnabled(state.is_image_ready and project.schema.has_roles)
        for widget in (self.trim_slider, self.trim_spinbox):
            if widget.value() != (depth := min(round(project.compartments.trim), widget.maximum())):
                widget.blockSignals(True)
                widget.setValue(depth)
                widget.blockSignals(False)
        self.history_buttons.refresh_buttons()
        self.save_button.setEnabled(image is not None and not state.is_busy)
        self.save_button.setText("Save" if project.run_path else "Save…")
        columns, suffix = get_compared_columns(project.schema), "" if is_current else " (stale)"
        titles = {WHOLE_REGION: "all but the rim" if project.compartments.trim else "whole image"}
        rows = image.result.rows if image and image.result else []
        names = [f"{name}_mm2" for name in project.schema.names]
        area_columns = {"Fibrosis": names[1:2], "Tissue": names[:2]} if project.schema.has_roles else {"Area": names}
        if not any(row.get("microns_per_pixel") for row in rows):
            area_columns = {}
        headings = [*(f"{column.title}, %" for column in columns), *(f"{title}, mm²" for title in area_columns)]
        cells = [
            [
                f"{titles.get(str(row['region']), row['region'])}{suffix}",
                *(row.get(column.name) for column in columns),
                *(_format_area(row, summed_names) for summed_names in area_columns.values()),
            ]
            for row in rows
        ]
        self.results_table.set_contents(["Region", *(heading.replace(", ", ",\n") for heading in headings)], cells)
