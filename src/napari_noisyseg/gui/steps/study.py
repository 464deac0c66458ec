"""Step 6: all the images at once, with their groups, figures and report."""

from qtpy.QtCore import QUrl
from qtpy.QtGui import QDesktopServices

from napari_noisyseg.gui.comparison_controls import ComparisonControls
from napari_noisyseg.gui.dialogs import ask_open_paths
from napari_noisyseg.gui.gallery import Gallery, GalleryEntry
from napari_noisyseg.gui.session import Session
from napari_noisyseg.gui.widgets import StepWidget, create_row, set_combo_items
from napari_noisyseg.measurements.areas import WHOLE_REGION
from napari_noisyseg.measurements.columns import get_compared_columns
from napari_noisyseg.measurements.groups import get_group_names, get_reference_group, join_sample_sheet
from napari_noisyseg.project.project import Project
from napari_noisyseg.project.storage.run_directory import REPORT_FILE
from napari_noisyseg.report.tables import rank_rows_by_anomaly


def _create_gallery_entries(project: Project) -> list[GalleryEntry]:
    """Return an entry for each image of `project`, the most anomalous first."""
    columns, images = get_compared_columns(project.schema), {image.name: image for image in project.images}
    rows = [row for image in project.images for row in project.get_image_rows(image) if row["region"] == WHOLE_REGION]
    rows, entries = join_sample_sheet(rows, project.samples) if project.samples else rows, []
    for row, anomaly in rank_rows_by_anomaly(rows, columns[0].name):
        measured = (column for column in columns if row.get(column.name) is not None)
        percents = [f"{row[column.name]:.1f}% {column.title.lower()}" for column in measured]
        summary = ", ".join(filter(None, [*percents, str(row.get("group") or "")]))
        image, anomaly = images[str(row["image"])], anomaly.removeprefix("Not measured: ")
        # An image that is only waiting to be measured gets no warning sign.
        warning = anomaly and (f"⚠ {anomaly}" if image.result or image.error else anomaly)
        entries.append(GalleryEntry(image, "\n".join(filter(None, (image.name, summary, warning)))))
    return entries


class StudyStep(StepWidget):
    title = "Study"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.sheet_button = self.create_button(
            "Sample sheet…", self._ask_sheet_path, "CSV or xlsx with image, subject and group"
        )
        self.reference_group_combo = self.create_combo_box(
            lambda group: self._update_project(reference_group=group), "The group that the others are compared with"
        )
        self.reference_group_combo.setPlaceholderText("No groups")
        self.comparison_controls = ComparisonControls(self)
        self.overlays_checkbox = self.create_checkbox(
            "Overlays", lambda checked: self._update_project(writes_overlays=checked), "Each image with its mask"
        )
        self.outlines_checkbox = self.create_checkbox(
            "For QuPath", lambda checked: self._update_project(writes_geojson=checked), "Each mask as GeoJSON outlines"
        )
        self.vessels_checkbox = self.create_checkbox(
            "Vessels",
            lambda checked: session.state.project.update_compartments(vessels=checked),
            "Find them in every image, unreviewed",
        )
        self.run_button = self.create_button("Measure all…", session.file_controller.start_study)
        self.count_button = self.create_button(
            "Count points", self._start_point_count, "One blind count that corrects each group's mean"
        )
        self.report_button = self.create_button(
            "Report", self.open_report, "Figures and tables are in the folder beside it"
        )
        self.gallery = Gallery()
        self.gallery.clicked.connect(lambda index: session.run_action(self._show_gallery_image, index.row()))
        self.add_widgets(
            create_row(self.sheet_button, self.reference_group_combo),
            self.comparison_controls,
            create_row(self.overlays_checkbox, self.outlines_checkbox, self.vessels_checkbox),
            create_row(self.run_button, self.count_button, self.report_button),
        )
        self.add_expanding_widget(self.gallery)

    def _update_project(self, **fields: object) -> None:
        self.session.controller.require_idle()
        for name, value in fields.items():
            setattr(self.session.state.project, name, value)

    def _ask_sheet_path(self) -> None:
        if paths := ask_open_paths(self, "Sample sheet", "Sheets (*.csv *.tsv *.xlsx)"):
            self.session.file_controller.load_sample_sheet(paths[0])

    def _start_point_count(self) -> None:
        session, points = self.session, self.session.state.project.collect_study_points()
        if not (points and points.is_finished):
            session.count_controller.start_study_count()
        elif session.file_controller.confirm_action("The count is finished. Draw as many points again?", "Draw more"):
            session.count_controller.start_study_count(points.total_count)

    def _show_gallery_image(self, index: int) -> None:
        self.session.controller.show_image(self.gallery.entries[index].image)

    def open_report(self) -> None:
        if run_directory := self.session.state.project.run_path:
            QDesktopServices.openUrl(QUrl.fromLocalFile(str(run_directory / REPORT_FILE)))

    def refresh_widgets(self) -> None:
        state, project = self.session.state, self.session.state.project
        sheet_text = project.sheet_path.name[:18].replace("&", "&&") if project.sheet_path else "Sample sheet…"
        self.sheet_button.setText(sheet_text)
        groups = [name for name in get_group_names(project.samples or {}) if name]
        reference_group = get_reference_group(project.samples, project.reference_group) if groups else None
        set_combo_items(self.reference_group_combo, {name: f"versus {name}" for name in groups}, reference_group)
        self.reference_group_combo.setEnabled(len(groups) > 1 and not project.comparison_design.pairs)
        self.comparison_controls.refresh_widgets()
        self.overlays_checkbox.setChecked(project.writes_overlays)
        self.outlines_checkbox.setChecked(project.writes_geojson)
        self.vessels_checkbox.setChecked(project.compartments.vessels)
        self.run_button.setEnabled(bool(project.images) and not state.is_busy)
        self.count_button.setEnabled(project.model is not None and not state.is_busy)
        self.report_button.setEnabled(project.run_path is not None and (project.run_path / REPORT_FILE).exists())
        self.gallery.set_entries(state.get_cached_result(_create_gallery_entries), state.image)
