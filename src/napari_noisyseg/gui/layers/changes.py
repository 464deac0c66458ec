"""The effect of the latest training: a layer of the changed pixels in view, and each image's percentages."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.gui.jobs import JobRunner
from napari_noisyseg.gui.layers.scene import Scene, create_class_style
from napari_noisyseg.gui.state import PanelState
from napari_noisyseg.models.model import Model
from napari_noisyseg.pipeline.analysis import AnnotatedImage
from napari_noisyseg.pipeline.estimation import sample_slide
from napari_noisyseg.pipeline.preview import ViewPatch, preview_labels
from napari_noisyseg.progress import Job
from napari_noisyseg.project.image import ProjectImage
from napari_noisyseg.settings import Settings
from napari_noisyseg.tiling import Window

CHANGES_LAYER = "changed by the update"


def _compute_changed_pixels(
    image: AnnotatedImage, models: Sequence[Model], settings: Settings, view: Window
) -> Job[ViewPatch | None]:
    """Return 1 where the labels of the two `models` differ in `view`, or None if their resolutions differ."""
    before = yield from preview_labels(image, models[0], settings, view)
    after = yield from preview_labels(image, models[1], settings, view)
    if before.window != after.window:
        return None
    return ViewPatch((before.values != after.values).view(np.uint8), after.window, after.scale)


def _estimate_percents(image: ProjectImage, models: Sequence[Model], settings: Settings) -> Job[list[float | None]]:
    """Return the fibrosis estimate of each of `models`. Both are None if `image` cannot be measured."""
    with suppress(NoisysegError):
        opened, percents = image.open(settings.pixel_size), []
        for model in models:
            percents.append((yield from sample_slide(opened, model, settings)).compute_estimate().fibrosis_percent)
        return percents
    return [None, None]


class ChangePresenter:
    def __init__(self, state: PanelState, scene: Scene, layer_runner: JobRunner, table_runner: JobRunner) -> None:
        self._state, self._scene, self._layer_runner, self._table_runner = state, scene, layer_runner, table_runner
        self.percents_by_image: dict[str, list[float | None]] = {}
        """The percentages before and after, by image key, for the images estimated so far."""
        self.is_table_visible = False
        """The percentages are computed only while this is true."""
        self._models: tuple[Model, ...] = ()
        self._rendered_view: object = None
        state.image_closed.connect(self._reset_view)

    def _reset_view(self) -> None:
        self._layer_runner.cancel_job()
        self._rendered_view = None

    @property
    def is_busy(self) -> bool:
        return self._layer_runner.is_busy or self._table_runner.is_busy

    def set_layer_visible(self, visible: bool) -> None:
        if visible and self._scene.get_layer(CHANGES_LAYER) is None:
            style = create_class_style(["changed"], ["#ffe600"])
            self._scene.show_patch(CHANGES_LAYER, "labels", ViewPatch.create_blank(np.uint8), opacity=0.9, **style)
            self._rendered_view = None
        self._scene.set_visible(CHANGES_LAYER, visible)

    def sync_layers(self, view: Window) -> None:
        """Start the jobs that update the layer for `view` and the next missing percentages."""
        state, project = self._state, self._state.project
        models = (state.previous_model.model, project.model) if state.previous_model and project.model else ()
        if models != self._models:
            self._models, self.percents_by_image = models, {}
            self._table_runner.cancel_job()
            self._reset_view()
            self.set_layer_visible(bool(models) and self.is_table_visible)
        elif (released := self._scene.get_released_layer(CHANGES_LAYER)) is not None and released.visible:
            # The layer was visible for the previous image.
            self.set_layer_visible(True)
            self.set_layer_visible(bool(models) and self.is_table_visible)
        if not models or state.is_busy:
            return
        if self._scene.is_visible(CHANGES_LAYER) and not self._layer_runner.is_busy and self._rendered_view != view:
            self._rendered_view = view
            job = _compute_changed_pixels(state.get_image_snapshot(), models, project.settings, view)
            self._layer_runner.start_job(job, self._show_patch)
        pending = (image for image in (state.current_image, *project.images) if image.key not in self.percents_by_image)
        if self.is_table_visible and not self._table_runner.is_busy and (image := next(pending, None)):
            on_done = partial(self._store_percents, image.key)
            self._table_runner.start_job(_estimate_percents(image, models, project.settings), on_done)

    def _store_percents(self, image_key: str, percents: list[float | None]) -> None:
        self.percents_by_image[image_key] = percents
        self._state.changed.emit()

    def _show_patch(self, patch: ViewPatch | None) -> None:
        if self._scene.get_layer(CHANGES_LAYER) is not None:
            self._scene.show_patch(CHANGES_LAYER, "labels", patch or ViewPatch.create_blank(np.uint8))
