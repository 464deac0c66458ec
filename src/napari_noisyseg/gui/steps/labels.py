"""Step 2: the labels that the model is trained on. All are optional with the trichrome classes."""

from functools import partial
from typing import Any

from napari.layers import Labels
from qtpy.QtCore import Qt
from qtpy.QtGui import QColor
from qtpy.QtWidgets import QColorDialog, QInputDialog, QLabel, QListWidget, QListWidgetItem, QMenu, QPushButton

from napari_noisyseg.classes import BUILT_IN_CLASSES, is_name_in
from napari_noisyseg.gui.layers.scene import MANAGED_LAYER_KEY
from napari_noisyseg.gui.session import Session
from napari_noisyseg.gui.steps.history_buttons import HistoryButtons
from napari_noisyseg.gui.widgets import (
    ClassButtons,
    StepWidget,
    create_label,
    create_row,
    create_swatch_icon,
    set_combo_items,
)
from napari_noisyseg.registry import SOURCES, get_source_title


class LabelsStep(StepWidget):
    title = "Teach"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        drawing, show_source = session.drawing_presenter, session.review_presenter.show_source
        tooltip = "Show what this quick rule makes of it"
        self.source_checkboxes = {
            name: self.create_checkbox(get_source_title(name), partial(show_source, name), tooltip) for name in SOURCES
        }
        self.class_buttons = ClassButtons(self, drawing.start_drawing_boxes, "Then drag boxes on the image")
        self.built_in_class_checkboxes = {
            name: self.create_checkbox(name.capitalize(), partial(self._set_class_enabled, name), "It needs no boxes")
            for name in BUILT_IN_CLASSES
        }
        self.delete_button = self.create_button(
            "Delete a box", partial(drawing.delete_shapes, drawing.boxes), "The selected one, or the latest"
        )
        self.history_buttons = HistoryButtons(self)
        self.edit_classes_button = QPushButton("Classes")
        self.edit_classes_button.setMenu(QMenu(self.edit_classes_button))
        self.edit_classes_button.menu().aboutToShow.connect(self._fill_menu)
        self.outside_class_combo = self.create_combo_box(
            lambda name: session.controller.update_settings(outside=name or None),
            "Choose a class only if your boxes cover everything that is not that class",
        )
        self.preview_checkbox = self.create_checkbox("Preview boxes and strokes at once", self._set_preview_enabled)
        self.status_label = create_label()
        self.layer_list = QListWidget(maximumHeight=64)
        self.layer_list.itemChanged.connect(lambda _: session.run_action(self.use_checked_layers))
        self._layers_title = create_label("Also learn from these layers:")
        self.add_widgets(
            create_row(QLabel("Also measure"), *self.built_in_class_checkboxes.values()),
            create_label("Optional: rough boxes on each class"),
            self.class_buttons,
            create_row(self.delete_button, *self.history_buttons.buttons, self.edit_classes_button),
            create_row(QLabel("Unboxed tissue"), self.outside_class_combo),
            self.preview_checkbox,
            create_label("Look at the quick rules that teach it:"),
            create_row(*self.source_checkboxes.values()),
            self.status_label,
            self._layers_title,
            self.layer_list,
        )
        for event in (session.viewer.layers.events.inserted, session.viewer.layers.events.removed):
            event.connect(self._refresh_layer_list)

    def _set_class_enabled(self, name: str, is_enabled: bool) -> None:
        project = self.session.state.project
        if is_enabled:
            project.add_class(name)
        else:
            project.remove_class(project.settings.get_class_id(name) - 1)
        self._refresh_annotations()

    def _set_preview_enabled(self, is_enabled: bool) -> None:
        self.session.mask_presenter.is_preview_enabled = is_enabled

    def _fill_menu(self) -> None:
        menu, run_action = self.edit_classes_button.menu(), self.session.run_action
        menu.clear()
        actions = {"Rename…": self.rename_class, "Colour…": self.recolour_class, "Remove": self.remove_class}
        for index, (name, colour) in enumerate(self.session.state.project.palette.items()):
            submenu = menu.addMenu(create_swatch_icon(colour), name.replace("&", "&&"))
            for text, action in actions.items():
                submenu.addAction(text, partial(run_action, action, index))
        menu.addSeparator()
        menu.addAction("Add a class…", partial(run_action, self.add_class))

    def _ask_name(self, title: str, name: str) -> str | None:
        name, accepted = QInputDialog.getText(self, title, "Name", text=name)
        return name if accepted else None

    def add_class(self) -> None:
        if name := self._ask_name("Add a class", ""):
            self.session.state.project.add_class(name)
            self._refresh_annotations()
            self.session.state.set_status(f"Draw a few boxes on {name.strip()}, then press the blue button.")

    def rename_class(self, index: int) -> None:
        """Prompt for a new name for the class with 0-based `index`."""
        project = self.session.state.project
        if name := self._ask_name("Rename a class", project.settings.classes[index]):
            was_trichrome = project.settings.is_trichrome
            self.session.drawing_presenter.rename_class(index, name)
            self._refresh_annotations()
            if was_trichrome and not project.settings.is_trichrome:
                self.session.state.set_status(
                    "These are no longer the trichrome classes, so only your boxes and strokes teach them."
                )

    def recolour_class(self, index: int) -> None:
        """Prompt for a new colour for the class with 0-based `index`."""
        project = self.session.state.project
        if (colour := QColorDialog.getColor(QColor(project.colours[index]), self)).isValid():
            project.recolour_class(index, colour.name())
            self._refresh_annotations()

    def remove_class(self, index: int) -> None:
        self.session.state.project.remove_class(index)
        self._refresh_annotations()

    def _refresh_annotations(self) -> None:
        if self.session.state.is_image_ready:
            self.session.scene.stop_drawing()
            self.session.drawing_presenter.show_annotations(restyle=True)

    def _get_external_layers(self) -> list[Any]:
        layers = self.session.viewer.layers
        return [layer for layer in layers if isinstance(layer, Labels) and not layer.metadata.get(MANAGED_LAYER_KEY)]

    def use_checked_layers(self) -> None:
        """Make the checked Labels layers the current image's label images."""
        items = (self.layer_list.item(index) for index in range(self.layer_list.count()))
        checked_names = {item.text() for item in items if item.checkState() == Qt.CheckState.Checked}
        self.session.drawing_presenter.use_label_layers(checked_names, self._get_external_layers())

    def _refresh_layer_list(self, event: Any = None) -> None:
        label_images = self.session.state.image.label_images if self.session.state.image else {}
        names = list(dict.fromkeys([*label_images, *(str(layer.name) for layer in self._get_external_layers())]))
        self.layer_list.blockSignals(True)
        if names != [self.layer_list.item(index).text() for index in range(self.layer_list.count())]:
            self.layer_list.clear()
            for name in names:
                QListWidgetItem(name, self.layer_list)
        for index, name in enumerate(names):
            check_state = Qt.CheckState.Checked if name in label_images else Qt.CheckState.Unchecked
            self.layer_list.item(index).setCheckState(check_state)
        self.layer_list.blockSignals(False)
        for widget in (self.layer_list, self._layers_title):
            widget.setVisible(bool(names))

    def refresh_widgets(self) -> None:
        session = self.session
        settings = session.state.project.settings
        self.class_buttons.set_class_colours(session.state.project.palette)
        for name, checkbox in self.built_in_class_checkboxes.items():
            checkbox.setChecked(is_name_in(name, settings.class_schema.extra_classes))
            checkbox.setEnabled(settings.is_trichrome)
        for name, checkbox in self.source_checkboxes.items():
            checkbox.setChecked(session.scene.is_visible(name))
            checkbox.setEnabled(settings.is_trichrome and session.state.reader is not None)
        outside_items = {"": "can be any class"} | {name: f"is all {name}" for name in settings.classes}
        set_combo_items(self.outside_class_combo, outside_items, settings.outside or "")
        self.preview_checkbox.setChecked(session.mask_presenter.is_preview_enabled)
        self.history_buttons.refresh_buttons()
        self._refresh_layer_list()
        boxes = session.state.image.annotations.boxes if session.state.image else ()
        missing_classes = session.state.project.list_unannotated_classes()
        if boxes and missing_classes:
            self.status_label.setText(f"The preview also needs a box on {' and on '.join(missing_classes)}.")
        else:
            is_previewing = session.mask_presenter.is_preview_enabled and session.mask_presenter.box_preview_model
            self.status_label.setText("This is a preview. The blue button measures it." if is_previewing else "")
        self.status_label.setVisible(bool(self.status_label.text()))
