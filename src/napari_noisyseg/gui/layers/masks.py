"""Selects the mask shown over the image: the result, or a live preview that follows the view."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import NamedTuple

from napari_noisyseg.gui.jobs import JobRunner
from napari_noisyseg.gui.layers.deferred_calls import DeferredCallQueue
from napari_noisyseg.gui.layers.overlays import Overlays
from napari_noisyseg.gui.state import PanelState
from napari_noisyseg.masks.store import MaskStore
from napari_noisyseg.models.model import Model
from napari_noisyseg.pipeline.preview import (
    ViewPatch,
    infer_next_metadata,
    preview_boxes,
    preview_labels,
    read_mask_in_view,
)
from napari_noisyseg.pipeline.stroke_preview import fit_stroke_corrector, preview_strokes
from napari_noisyseg.preprocessing.reader import SlideReader
from napari_noisyseg.progress import Job
from napari_noisyseg.project.image import LazyImage
from napari_noisyseg.project.operations import is_large_slide
from napari_noisyseg.project.project import TrainingStatus
from napari_noisyseg.tiling import Window
from napari_noisyseg.training.target_correction import TargetCorrector

_REDRAW_INTERVAL_SECONDS = 0.7


class _UncorrectedPreview(NamedTuple):
    """A model's labels for a view before stroke corrections, with the inputs that they depend on."""

    key: tuple[object, ...]
    patch: ViewPatch


class MaskPresenter:
    def __init__(
        self, state: PanelState, overlays: Overlays, queue: DeferredCallQueue, create_runner: Callable[[], JobRunner]
    ) -> None:
        self._state, self._overlays, self._call_queue = state, overlays, queue
        self._preview_runner, self._analysis_runner = create_runner(), create_runner()
        self.is_preview_enabled = True
        """Whether editing boxes and strokes updates a preview."""
        self._reset()
        state.image_closed.connect(self._reset)
        state.image_opened.connect(self._on_image_opened)
        state.model_changed.connect(self._on_model_changed)
        state.job_cancelled.connect(self._cancel_preview)
        state.changed.connect(self.refresh_overlay)

    def _reset(self) -> None:
        self._cancel_preview()
        self._analysis_runner.cancel_job()
        self._is_overlay_enabled = False
        self.box_preview_model: Model | None = None
        """rLR trained on the current boxes. It is only displayed, never measured."""
        self.previewed_model: Model | None = None
        self._patch: ViewPatch | None = None
        self._uncorrected: _UncorrectedPreview | None = None
        self._corrector: TargetCorrector | None = None
        """Fitted to the strokes that the model has not been trained on."""
        self._boxes_key: object = None
        self._strokes_key: object = None
        self._preview_key: object = None
        self._analysed_overrides: object = ()
        self._last_redraw_time = 0.0

    def _cancel_preview(self) -> None:
        self._preview_runner.cancel_job()

    @property
    def is_busy(self) -> bool:
        return self._preview_runner.is_busy or self._analysis_runner.is_busy

    @property
    def is_previewing(self) -> bool:
        return self._preview_runner.is_busy

    def _on_image_opened(self) -> None:
        self._boxes_key = self._get_boxes_key() if self._state.project.model else None
        self._call_queue.enqueue_calls(self._enable_overlay)
        self._start_analysis()

    def _enable_overlay(self) -> None:
        self._is_overlay_enabled = True
        self.refresh_overlay()

    def _start_analysis(self) -> None:
        state, image, is_first = self._state, self._state.get_image_snapshot(), self._state.reader is None
        self._analysed_overrides = image.annotations.override_regions

        def on_analysed(reader: SlideReader) -> None:
            state.reader = reader
            self._call_queue.enqueue_calls(
                partial(self._overlays.prepare_layers, state.project.palette),
                partial(self._overlays.show_artefacts, reader, preallocate=len(state.project.images) > 1),
            )
            if is_first:
                state.image_analysed.emit()
            state.changed.emit()

        metadata = infer_next_metadata(image, state.project.model, state.project.settings)
        self._analysis_runner.start_job(image.analyse(metadata), on_analysed)

    def _on_model_changed(self) -> None:
        """Discard the previews, since a new model has been trained on the current boxes and strokes."""
        self._cancel_preview()
        self._corrector = self._strokes_key = self.box_preview_model = None
        self._boxes_key = self._get_boxes_key() if self._state.is_image_ready else None

    def refresh_overlay(self) -> None:
        """Show the first that exists of a partial mask, a preview and the result. A point count hides all three."""
        state, overlays, project = self._state, self._overlays, self._state.project
        if not self._is_overlay_enabled:
            return
        image, model = state.current_image, self._select_preview_model()
        if state.point_count:
            overlays.hide_masks()
        elif isinstance(state.partial_result, MaskStore):
            overlays.show_mask(state.partial_result, project.get_palette(state.partial_result.classes), is_partial=True)
        elif model is not None and self._patch is not None:
            overlays.show_preview(self._patch, project.get_palette(model.classes))
        elif image.prediction is not None:
            is_stale = not (project.is_result_current(image) or project.needs_only_remeasuring(image))
            mask = image.prediction.mask
            overlays.show_mask(mask, project.get_palette(mask.classes), is_stale=is_stale)
        else:
            overlays.hide_masks()

    def _select_preview_model(self) -> Model | None:
        state, image = self._state, self._state.current_image
        if isinstance(state.partial_result, Model):
            return state.partial_result
        if self.is_preview_enabled and self.box_preview_model:
            return self.box_preview_model
        if self._corrector:
            return state.project.model
        is_measured = image.prediction is not None and image.prediction.model_id == state.project.model_id
        return state.project.model if image.slide and is_large_slide(image.slide) and not is_measured else None

    def _get_boxes_key(self) -> object:
        settings = self._state.project.settings
        return self._state.current_image.annotations.boxes, settings.classes, settings.outside

    def sync_layers(self, view: Window) -> None:
        """Redraw a partial mask, or else start the analysis and preview jobs for `view` whose inputs have changed."""
        if isinstance(self._state.partial_result, MaskStore):
            if monotonic() - self._last_redraw_time > _REDRAW_INTERVAL_SECONDS:
                self.refresh_overlay()
                self._last_redraw_time = monotonic()
            return
        if self._state.current_image.annotations.override_regions != self._analysed_overrides:
            self._start_analysis()
        self._sync_boxes(view)
        self._sync_strokes(view)
        self._sync_view(view)

    def _sync_view(self, view: Window) -> None:
        if (model := self._select_preview_model()) is None:
            self._patch = self._uncorrected = self._preview_key = None
        elif not self._preview_runner.is_busy and self._preview_key != (model, view):
            self._preview_key = model, view
            self._preview_runner.start_job(self._create_preview_job(model, view), partial(self._on_previewed, model))

    def _create_preview_job(self, model: Model, view: Window) -> Job[tuple[_UncorrectedPreview, ViewPatch]]:
        """Read the state now. The job runs `model` only if neither the mask nor the last preview covers `view`."""
        state, project = self._state, self._state.project
        image, settings, cached = state.get_image_snapshot(), project.settings, self._uncorrected
        corrector = self._corrector if model is project.model else None
        has_current_mask = model is project.model and project.is_mask_current(state.current_image)
        prediction = state.current_image.prediction if has_current_mask else None
        key = model, view, settings, state.reader, image.annotations.boxes, image.annotations.regions

        def compute_preview() -> Job[tuple[_UncorrectedPreview, ViewPatch]]:
            if cached and cached.key == key:
                patch = cached.patch
            elif prediction:
                patch = yield from read_mask_in_view(prediction, (yield from image.analyse(model.card)), view)
            else:
                patch = yield from preview_labels(image, model, settings, view)
            corrected = (yield from preview_strokes(image, model, corrector, settings, patch)) if corrector else patch
            return _UncorrectedPreview(key, patch), corrected

        return compute_preview()

    def _sync_strokes(self, view: Window) -> None:
        state, project = self._state, self._state.project
        strokes, model = state.current_image.annotations.strokes, project.model
        can_preview = self.is_preview_enabled and strokes and model and model.network
        key = (strokes, model) if can_preview and state.training_status is TrainingStatus.NEEDS_UPDATE else None
        if self._strokes_key == key:
            return
        self._strokes_key = key

        def on_fitted(corrector: TargetCorrector | None) -> None:
            self._corrector, self._preview_key = corrector, None
            self._sync_view(view)
            state.changed.emit()

        if key and model:
            job = fit_stroke_corrector(state.get_image_snapshot(), model, project.settings)
            self._preview_runner.start_job(job, on_fitted)
        elif self._corrector:
            self._cancel_preview()
            on_fitted(None)

    def _sync_boxes(self, view: Window) -> None:
        state, project = self._state, self._state.project
        if not self.is_preview_enabled or self._boxes_key == (key := self._get_boxes_key()):
            return
        self._boxes_key = key

        def on_fitted(result: tuple[Model, ViewPatch] | tuple[None, None]) -> None:
            self.box_preview_model, self._patch = result
            self._preview_key = self.box_preview_model, view
            state.changed.emit()

        images = [image for image in project.images if image.annotations.boxes or image is state.image]
        if any(image.annotations.boxes for image in images) and not project.list_unannotated_classes():
            sources = [LazyImage(replace(image, label_images={}), project.settings.pixel_size) for image in images]
            job = preview_boxes(sources, state.get_image_snapshot(), project.settings, view)
            self._preview_runner.start_job(job, on_fitted)
        elif self.box_preview_model:
            self._cancel_preview()
            on_fitted((None, None))

    def _on_previewed(self, model: Model, result: tuple[_UncorrectedPreview, ViewPatch]) -> None:
        (self._uncorrected, self._patch), self.previewed_model = result, model
        self.refresh_overlay()
