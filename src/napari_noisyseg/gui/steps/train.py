"""Step 3: the method, its settings, and the model file."""

from functools import partial
from typing import Any, get_args

from magicgui.widgets import CheckBox, ComboBox, Container, SpinBox
from qtpy.QtWidgets import QLineEdit
from superqt import QCollapsible

from napari_noisyseg.gui.charts import LossCurve
from napari_noisyseg.gui.dialogs import ask_open_paths, ask_save_path
from napari_noisyseg.gui.session import Session
from napari_noisyseg.gui.widgets import StepWidget, create_label, create_row, set_combo_items
from napari_noisyseg.networks.devices import choose_device
from napari_noisyseg.progress import Progress
from napari_noisyseg.registry import METHODS, SOURCES, get_source_title
from napari_noisyseg.settings import Settings

_METHOD_TITLES = {name: f"{method.title} ({method.menu_note})" for name, method in METHODS.items()}
_DEVICE_TITLES = {"cpu": "the CPU", "cuda": "the NVIDIA GPU", "mps": "the Apple GPU"}


class TrainStep(StepWidget):
    title = "Model"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.method_combo = self.create_combo_box(lambda method: session.controller.update_settings(method=method))
        self.train_button = self.create_button(
            "Learn again from all the images", session.controller.train_model, "A new model"
        )
        self.save_button = self.create_button("Save model…", self._ask_save_path)
        self.load_button = self.create_button("Load model…", self._ask_load_path)
        self.loss_curve, self.info_label = LossCurve(), create_label()
        self.expert_settings = Container(widgets=self._create_expert_widgets())
        self.expert_settings.margins = (0, 0, 0, 0)
        section = QCollapsible("Expert settings")
        section.setDuration(0)
        self.scheduler_edit = QLineEdit(placeholderText="dask scheduler for studies (optional)")
        self.scheduler_edit.textChanged.connect(
            lambda address: setattr(session.state, "scheduler_address", address.strip())
        )
        for widget in (self.method_combo, self.loss_curve, self.expert_settings.native, self.scheduler_edit):
            section.addWidget(widget)
        section.layout().setContentsMargins(0, 0, 0, 0)
        self.add_widgets(self.train_button, create_row(self.save_button, self.load_button), self.info_label, section)
        session.progress_reported.connect(self._plot_losses)

    def _create_expert_widgets(self) -> list[Any]:
        choices = {name: get_args(Settings.model_fields[name].annotation) for name in ("device", "recipe", "features")}
        widgets: list[Any] = [
            *(CheckBox(name=name, text=f"Learn from {get_source_title(name)}") for name in SOURCES),
            CheckBox(name="reference", text="Start from the reference network"),
            CheckBox(name="reinhard", text="Reinhard normalisation"),
            CheckBox(name="check_stain", text="Refuse other stains"),
            *(ComboBox(name=name, choices=values) for name, values in choices.items()),
            SpinBox(name="steps", max=1_000_000, step=100, tooltip="0 is the recipe's own number"),
            SpinBox(name="seed", max=2**31 - 1),
        ]
        for widget in widgets:
            widget.changed.connect(partial(self._on_expert_setting_changed, widget.name))
        return widgets

    def _on_expert_setting_changed(self, name: str, value: Any) -> None:
        changes = {name: value or None if name == "steps" else value}
        if name in SOURCES:
            changes = {"sources": [source for source in SOURCES if self.expert_settings[source].value]}
        self.session.run_action(partial(self.session.controller.update_settings, **changes))

    def _ask_save_path(self) -> None:
        if path := ask_save_path(self, "Save the model", "model", {".safetensors": "Model"}):
            self.session.controller.save_model(path)

    def _ask_load_path(self) -> None:
        if paths := ask_open_paths(self, "Load a model", "Models (*.safetensors)"):
            self.session.controller.load_model(paths[0])

    def _plot_losses(self, records: list[Progress]) -> None:
        for progress in records:
            if progress.stage == "Training" and progress.done == 0:
                self.loss_curve.points = []
            elif progress.loss is not None:
                self.loss_curve.points.append((progress.done / progress.total, progress.loss))
                self.loss_curve.update()

    def refresh_widgets(self) -> None:
        session = self.session
        settings, model = session.state.project.settings, session.state.project.model
        set_combo_items(self.method_combo, _METHOD_TITLES, settings.method)
        self.train_button.setEnabled(session.state.is_image_ready and not session.state.is_busy)
        self.save_button.setEnabled(model is not None)
        self.loss_curve.setVisible(settings.algorithm.kind == "network")
        sources = settings.get_built_in_sources(has_label_images=False)
        for widget in self.expert_settings:
            with widget.changed.blocked():
                value = widget.name in sources if widget.name in SOURCES else getattr(settings, widget.name)
                widget.value = 0 if value is None else min(value, widget.max) if widget.name == "seed" else value
        text = f"Runs on {_DEVICE_TITLES[choose_device().type if settings.device == 'auto' else settings.device]}."
        if model is not None:
            count = model.card.image_count
            suffix = f". It learned from {count} image{'' if count == 1 else 's'}" if count else ""
            text += f" Model {session.state.project.model_id} is in use{suffix}."
        self.info_label.setText(text)
