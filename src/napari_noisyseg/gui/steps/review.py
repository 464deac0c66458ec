"""Step 4: inspecting the result, correcting it with strokes, and comparing it before and after the update."""

from functools import partial
from typing import Any

import numpy as np
from qtpy.QtWidgets import QLabel

from napari_noisyseg.gui.charts import TransitionHeatMap
from napari_noisyseg.gui.layers.changes import CHANGES_LAYER
from napari_noisyseg.gui.layers.overlays import REVIEW_MAP_LAYER
from napari_noisyseg.gui.session import Session
from napari_noisyseg.gui.widgets import (
    ClassButtons,
    NumberTable,
    StepWidget,
    create_row,
    format_image_name,
    set_combo_items,
)
from napari_noisyseg.models.model import Model
from napari_noisyseg.pipeline.source_errors import SourceError, rank_source_errors
from napari_noisyseg.project.image import ProjectImage
from napari_noisyseg.registry import get_source_title

_MAP_TITLES = {
    "": "No map",
    "uncertainty": "Map where the model is unsure",
    "probability": "Map how likely a class is",
    "transition": "Map how the quick rules err",
    "disagreement": "Map where a quick rule disagrees",
    "trust": "Map how far to trust a quick rule",
}


class ReviewStep(StepWidget):
    title = "Review"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        presenter, overlays = session.review_presenter, session.overlays
        self.mask_checkbox = self.create_checkbox(
            "Mask (H)", self.set_mask_visible, "Press H to flick between the picture and the mask"
        )
        self.outline_checkbox = self.create_checkbox("As outlines", partial(setattr, overlays, "is_outlined"))
        self.all_classes_checkbox = self.create_checkbox("All classes", partial(setattr, overlays, "shows_all_classes"))
        self.swipe_slider = self.create_slider(100, lambda percent: setattr(overlays, "swipe_fraction", percent / 100))
        self.swipe_slider.setToolTip("Drag to wipe the mask off the picture")
        self.next_uncertain_button = self.create_button("", presenter.show_next_uncertain_tile)
        self.brush_buttons = ClassButtons(self, self.on_class_key, "Where the mask is wrong, paint the right class")
        self.erase_button = self.create_button("Erase", partial(session.drawing_presenter.start_painting, 0))
        self.update_model_button = self.create_button(
            "Learn from it", partial(session.controller.train_model, fine_tune=True)
        )
        self.undo_button = self.create_button(
            "Undo that", session.controller.undo_training, "Brings the earlier model back"
        )
        self.map_kind_combo = self.create_combo_box(
            self._select_map_kind, "The quick rules are K-Means, Otsu and unmixing, which teach the model"
        )
        self.map_subject_combo = self.create_combo_box(self._select_map_subject)
        self.heat_map = TransitionHeatMap()
        self.heat_map.setToolTip("Click a cell to map it. Point at the image for one pixel's figures.")
        self.heat_map.cell_clicked.connect(lambda row, column: session.run_action(self._select_transition, row, column))
        self.changes_checkbox = self.create_checkbox(
            "Show the pixels that changed, in yellow", session.change_presenter.set_layer_visible
        )
        self.changes_table = NumberTable()
        self.changes_table.setToolTip(
            "Fibrosis before and after. A large image's is from a sample. Click a row to see it."
        )
        self.changes_table.cellClicked.connect(
            lambda row, _: session.run_action(session.controller.show_image, self._table_images[row])
        )
        self._table_images: list[ProjectImage] = []
        self.add_widgets(
            create_row(self.mask_checkbox, self.outline_checkbox, self.all_classes_checkbox),
            create_row(QLabel("Swipe"), self.swipe_slider, self.next_uncertain_button),
            self.brush_buttons,
            create_row(self.erase_button, self.update_model_button, self.undo_button),
            self.map_kind_combo,
            self.map_subject_combo,
            self.heat_map,
            self.changes_checkbox,
        )
        self.add_expanding_widget(self.changes_table)
        session.viewer.cursor.events.position.connect(self._on_cursor_moved)

    def on_class_key(self, index: int) -> None:
        self.session.drawing_presenter.start_painting(index + 1)

    def toggle_mask(self) -> None:
        self.set_mask_visible(not self._is_mask_visible())

    def _is_mask_visible(self) -> bool:
        return self.session.overlays.is_mask_visible and not self.session.scene.is_visible(REVIEW_MAP_LAYER)

    def set_mask_visible(self, visible: bool) -> None:
        """Set whether the mask is `visible`, and hide any review map."""
        self.session.overlays.is_mask_visible = visible
        self.session.scene.set_visible(REVIEW_MAP_LAYER, False)

    def _select_map_kind(self, kind: str) -> None:
        model, presenter = self.session.state.project.model, self.session.review_presenter
        if not kind:
            self.session.scene.set_visible(REVIEW_MAP_LAYER, False)
        elif kind == "transition" and model and (top_error := next(iter(rank_source_errors(model.card)), None)):
            presenter.select_map(kind=kind, **top_error._asdict())
        else:
            presenter.select_map(kind=kind, **({"true": 1} if kind == "probability" else {}))

    def _select_transition(self, true: int, observed: int) -> None:
        self.session.review_presenter.select_map(kind="transition", true=true, observed=observed)

    def _select_map_subject(self, subject: str | int) -> None:
        presenter, model = self.session.review_presenter, self.session.state.project.model
        if presenter.selection.kind == "transition" and model:
            presenter.select_map(**self._list_errors(model)[int(subject)]._asdict())
        else:
            presenter.select_map(**{"true" if isinstance(subject, int) else "source": subject})

    def _list_errors(self, model: Model) -> list[SourceError]:
        """Return the most frequent errors of the sources of `model`, and the selected one."""
        selected_error = self.session.review_presenter.get_selected_error()
        return list(dict.fromkeys([*rank_source_errors(model.card), selected_error]))

    def _on_cursor_moved(self, event: Any) -> None:
        if self.heat_map.isVisible():
            self._show_matrix()

    def _show_matrix(self) -> None:
        session, presenter = self.session, self.session.review_presenter
        model, error, matrix = session.state.project.model, presenter.get_selected_error(), None
        assert model is not None
        if presenter.review_maps and session.scene.frame:
            position = session.scene.frame.to_pixel_coordinates(session.viewer.cursor.position)
            matrix = presenter.review_maps.get_transition_matrix(error.source, *position)
        title = f"{'On average' if matrix is None else 'Under the cursor'}, {get_source_title(error.source)} says"
        matrix = np.array(model.card.mean_transitions[error.source]) if matrix is None else matrix
        self.heat_map.set_matrix(matrix, model.classes, title, (error.true, error.observed))

    def refresh_widgets(self) -> None:
        session, state, presenter = self.session, self.session.state, self.session.review_presenter
        model, is_map_visible = state.project.model, session.scene.is_visible(REVIEW_MAP_LAYER)
        has_network = state.is_image_ready and model is not None and model.network is not None
        self.mask_checkbox.setChecked(self._is_mask_visible())
        self.outline_checkbox.setChecked(session.overlays.is_outlined)
        self.all_classes_checkbox.setChecked(session.overlays.shows_all_classes)
        self.brush_buttons.set_class_colours(state.project.palette)
        next_text = "Next such place (N)" if presenter.get_mapped_error_or_source() else "Next doubtful (N)"
        self.next_uncertain_button.setText(next_text)
        for widget in (self.next_uncertain_button, self.map_kind_combo):
            widget.setEnabled(has_network)
        self.update_model_button.setEnabled(has_network and not state.is_busy)
        self.undo_button.setEnabled(state.previous_model is not None and not state.is_busy)
        self._refresh_map_widgets(model, presenter.selection.kind if is_map_visible else "")
        self._refresh_changes(state.previous_model is not None and not is_map_visible)

    def _refresh_map_widgets(self, model: Model | None, kind: str) -> None:
        presenter, schema = self.session.review_presenter, self.session.state.project.schema
        source, matrices = presenter.get_selected_source(), model.card.mean_transitions if model else {}
        set_combo_items(self.map_kind_combo, _MAP_TITLES, kind)
        self.map_subject_combo.setVisible(kind not in ("", "uncertainty"))
        self.heat_map.setVisible(has_matrix := kind == "transition" and source in matrices)
        if model is None:
            return
        if has_matrix:
            errors = self._list_errors(model)
            titles = [
                f"{matrices[error.source][error.true][error.observed]:.0%}: {error.format_description(schema)}"
                for error in errors
            ]
            selected_index = errors.index(presenter.get_selected_error())
            set_combo_items(self.map_subject_combo, dict(enumerate(titles)), selected_index)
            self._show_matrix()
        elif kind == "probability":
            set_combo_items(self.map_subject_combo, dict(enumerate(model.classes)), presenter.selection.true)
        else:
            source_titles = {name: get_source_title(name) for name in model.card.source_names}
            set_combo_items(self.map_subject_combo, source_titles, source)

    def _refresh_changes(self, visible: bool) -> None:
        session, rows = self.session, []
        for widget in (self.changes_checkbox, self.changes_table):
            widget.setVisible(visible)
        self.changes_checkbox.setChecked(session.scene.is_visible(CHANGES_LAYER))
        for image in session.state.project.images if visible else ():
            before, after = session.change_presenter.percents_by_image.get(image.key, (None, None))
            rows.append((image, before, after, None if before is None or after is None else after - before))
        rows.sort(key=lambda row: -1 if row[3] is None else abs(row[3]), reverse=True)
        self._table_images = [row[0] for row in rows]
        cells = [
            (format_image_name(image.name), before, after, None if change is None else f"{change:+z.1f}")
            for image, before, after, change in rows
        ]
        self.changes_table.set_contents(["Fibrosis, %", "Before", "After", "Change"], cells)
