"""Step 1: the images, their stain and pixel size, and the training tiles."""

from qtpy.QtWidgets import QDoubleSpinBox, QLabel, QSizePolicy

from napari_noisyseg.errors import UnknownStainError
from napari_noisyseg.gui.dialogs import ask_directory, ask_open_paths
from napari_noisyseg.gui.layers.drawing import TILES_LAYER
from napari_noisyseg.gui.session import Session
from napari_noisyseg.gui.widgets import (
    StepWidget,
    create_label,
    create_row,
    create_swatch_icon,
    format_image_name,
    set_combo_items,
)
from napari_noisyseg.project.project import Project
from napari_noisyseg.registry import STAINS
from napari_noisyseg.slides.formats import IMAGE_SUFFIXES
from napari_noisyseg.stains.validation import select_unambiguous_stain

_UNKNOWN_STAIN_TEXT = "In doubt: choose it"


def _format_image_names(project: Project) -> dict[int, str]:
    return {
        index: f"{'(missing) ' if image.is_missing else ''}{format_image_name(image.name)}"
        for index, image in enumerate(project.images)
    }


class SlideStep(StepWidget):
    title = "Slide"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        controller, drawing = session.controller, session.drawing_presenter
        self.image_combo = self.create_combo_box(
            lambda index: controller.show_image(session.state.project.images[index])
        )
        self.previous_button = self.create_button(
            "<", lambda: controller.show_adjacent_image(-1), "Previous image (Page Up)"
        )
        self.next_button = self.create_button(">", lambda: controller.show_adjacent_image(1), "Next image (Page Down)")
        self.remove_image_button = self.create_button(
            "×", controller.remove_image, "Take this image off the list. Its file is not touched."
        )
        self.info_label = create_label()
        self.stain_combo = self.create_combo_box(lambda stain: controller.update_settings(stain=stain or None))
        self.pixel_size_spinbox = QDoubleSpinBox(
            decimals=4, singleStep=0.05, suffix=" µm", specialValueText="from the file"
        )
        self.pixel_size_spinbox.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)
        self.pixel_size_spinbox.setToolTip("The width of a pixel, for all images. It gives areas in mm².")
        self.pixel_size_spinbox.editingFinished.connect(lambda: session.run_action(self._set_pixel_size))
        self.tiles_checkbox = self.create_checkbox("Show the places that it learns from", drawing.show_tiles)
        self.add_view_button = self.create_button(
            "Add this view", drawing.add_view_as_tile, "Learn from what is in view too"
        )
        self.remove_tile_button = self.create_button(
            "Remove one", drawing.remove_tile, "The selected place, or the one nearest the middle of the view"
        )
        self.glass_button = self.create_button(
            "Glass", drawing.start_picking_glass, "The colour taken for glass. Press to point at it."
        )
        self.tissue_button = self.create_button(
            "It is tissue", drawing.start_drawing_tissue, "Drag around what was wrongly left out"
        )
        self.sample_button = self.create_button(
            "Sample", session.image_presenter.open_sample, "Generated tissue to try things on"
        )
        for button in (self.previous_button, self.next_button, self.remove_image_button):
            button.setFixedWidth(26)
        self._tile_buttons_row = create_row(self.add_view_button, self.remove_tile_button)
        self.add_widgets(
            create_row(
                self.create_button("Images…", self.open_images),
                self.create_button("Folder…", self.open_directory),
                self.sample_button,
            ),
            create_row(self.previous_button, self.image_combo, self.next_button, self.remove_image_button),
            self.info_label,
            create_row(QLabel("Stain"), self.stain_combo),
            create_row(QLabel("Pixel size"), self.pixel_size_spinbox),
            create_row(self.glass_button, self.tissue_button),
            self.tiles_checkbox,
            self._tile_buttons_row,
        )

    def open_images(self) -> None:
        patterns = " ".join(f"*{suffix}" for suffix in IMAGE_SUFFIXES)
        if paths := ask_open_paths(self, "Open images", f"Images ({patterns})"):
            self.session.file_controller.open_paths(paths)

    def ask_relink_path(self) -> None:
        assert self.session.state.image is not None
        if paths := ask_open_paths(self, f"Where is {self.session.state.image.name}?", "All files (*)"):
            # The dialog selects only files, so a file inside an OME-Zarr directory selects that directory.
            path = next((parent for parent in paths[0].parents if parent.suffix == ".zarr"), paths[0])
            self.session.file_controller.relink_missing_images(path)

    def open_directory(self) -> None:
        if directory := ask_directory(self, "Open a folder of images, or a saved project"):
            self.session.file_controller.open_paths([directory])

    def _set_pixel_size(self) -> None:
        self.session.controller.update_settings(pixel_size=self.pixel_size_spinbox.value() or None)

    def _format_detected_stain(self) -> str:
        """Return the text of the automatic stain item: the model's stain, or else the current image's."""
        project, reader = self.session.state.project, self.session.state.reader
        if self.session.state.stain_question:
            return _UNKNOWN_STAIN_TEXT
        stain = project.stain
        if not stain and reader and reader.analysis.colour_transform.is_trichrome:
            try:
                stain = select_unambiguous_stain([reader.analysis.stain_statistics.prediction])
            except UnknownStainError:
                return _UNKNOWN_STAIN_TEXT
        return f"{STAINS[stain].title} (found)" if stain and project.settings.stain is None else "Find it for me"

    def refresh_widgets(self) -> None:
        session = self.session
        images, image, settings = session.state.project.images, session.state.image, session.state.project.settings
        position = images.index(image) if image and image in images else -1
        set_combo_items(self.image_combo, session.state.get_cached_result(_format_image_names), position)
        titles = {name: stain.title for name, stain in STAINS.items()}
        set_combo_items(self.stain_combo, {"": self._format_detected_stain()} | titles, settings.stain or "")
        self.previous_button.setEnabled(position > 0)
        self.next_button.setEnabled(0 <= position < len(images) - 1)
        self.remove_image_button.setEnabled(image is not None)
        if not self.pixel_size_spinbox.hasFocus():
            lacks_pixel_size = image is not None and image.slide is not None and not image.slide.microns_per_pixel
            self.pixel_size_spinbox.setSpecialValueText("not in the file" if lacks_pixel_size else "from the file")
            self.pixel_size_spinbox.setValue(settings.pixel_size or 0)
        reader = session.state.reader
        transform = reader.analysis.colour_transform if reader else None
        self.glass_button.setEnabled(transform is not None and transform.is_trichrome)
        colour = f"#{bytes(transform.glass_colour.clip(0, 255).astype('u1')).hex()}" if transform else "transparent"
        self.glass_button.setIcon(create_swatch_icon(colour))
        self.tissue_button.setEnabled(reader is not None and reader.analysis.tissue_map.artefact_mask is not None)
        self.tiles_checkbox.setChecked(session.scene.is_visible(TILES_LAYER))
        for widget in (self.tiles_checkbox, self._tile_buttons_row):
            widget.setEnabled(reader is not None)
        self.info_label.setText(self._format_image_info(position))

    def _format_image_info(self, position: int) -> str:
        project, image = self.session.state.project, self.session.state.image
        if image is None:
            return "Drop a slide or a folder here."
        if image.slide is None:
            return "It is no longer where it was." if image.is_missing else ""
        (height, width), pixel_size = image.slide.shape, project.settings.pixel_size or image.slide.microns_per_pixel
        scale = f"{pixel_size:.3g} µm a pixel" if pixel_size else "pixel size unknown"
        return f"{position + 1} of {len(project.images)}: {width:,} × {height:,}, {scale}"
