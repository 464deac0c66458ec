"""Reviewing a model: the sources' labels, maps of the view, and navigation to uncertain tiles."""

from dataclasses import dataclass, replace

from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.gui.jobs import JobRunner
from napari_noisyseg.gui.layers.changes import CHANGES_LAYER
from napari_noisyseg.gui.layers.overlays import REVIEW_MAP_LAYER, Overlays
from napari_noisyseg.gui.layers.scene import Scene
from napari_noisyseg.gui.state import PanelState
from napari_noisyseg.pipeline.preview import MapKind, ReviewMaps, compute_review_maps, rank_tiles_by_uncertainty
from napari_noisyseg.pipeline.source_errors import SourceError
from napari_noisyseg.registry import get_source_title
from napari_noisyseg.tiling import Window


@dataclass(frozen=True)
class MapSelection:
    kind: MapKind = "transition"
    source: str = ""
    true: int = 1
    observed: int = 0


class ReviewPresenter:
    def __init__(self, state: PanelState, scene: Scene, overlays: Overlays, runner: JobRunner) -> None:
        self._state, self._scene, self._overlays, self._runner = state, scene, overlays, runner
        self.selection = MapSelection()
        self._reset()
        state.image_closed.connect(self._reset)
        state.job_cancelled.connect(self._cancel_job)
        state.model_changed.connect(self._reset)

    def _reset(self) -> None:
        self._cancel_job()
        self.review_maps: ReviewMaps | None = None
        self._ranked_tiles: list[Window] | None = None
        self._ranking_target: SourceError | str | None = None

    def _cancel_job(self) -> None:
        self._runner.cancel_job()
        self._maps_key: object = None

    @property
    def is_busy(self) -> bool:
        return self._runner.is_busy

    def sync_layers(self) -> None:
        if self._scene.is_visible(REVIEW_MAP_LAYER):
            self._update_maps()
        else:
            # The maps take over 100 MB.
            self.review_maps = None

    def show_source(self, name: str, visible: bool) -> None:
        """Set whether the labels of the built-in source `name` are `visible`, creating their layer if needed."""
        if not self._state.project.settings.is_trichrome:
            raise NoisysegError("The built-in sources need classes that begin with the tissue, fibrosis and other.")
        state = self._state
        if state.current_image and visible and self._scene.get_layer(name) is None and state.reader is not None:
            palette = state.project.get_palette(state.project.settings.classes[:3])
            dyes = state.reader.analysis.stain_statistics.get_dyes(state.project.stain)
            self._overlays.add_source_layer(name, state.levels, state.reader, dyes, palette)
        self._scene.set_visible(name, visible)

    def select_map(self, **changes: object) -> None:
        """Apply `changes` to the fields of `selection`, and show that map."""
        model = self._state.project.model
        if model is None or model.network is None:
            raise NoisysegError("Review maps need a trained model. Measure the image first.")
        self.selection, self._ranked_tiles = replace(self.selection, **changes), None  # type: ignore[arg-type]
        if self.selection.kind in ("transition", "trust") and model.noise is None:
            raise NoisysegError("This method does not learn how its teachers err. The default one does.")
        self._update_maps()
        self._show_map()

    def get_selected_source(self) -> str:
        model = self._state.project.model
        sources = model.card.source_names if model else ()
        return self.selection.source if self.selection.source in sources else next(iter(sources), "")

    def get_selected_error(self) -> SourceError:
        selection = self._resolve_selection()[0]
        return SourceError(selection.source, selection.true, selection.observed)

    def get_mapped_error_or_source(self) -> SourceError | str | None:
        """Return the error or the source name whose map is visible, by which tiles are then ranked."""
        model, kind = self._state.project.model, self.selection.kind
        if not (model and self._scene.is_visible(REVIEW_MAP_LAYER) and self.get_selected_source()):
            return None
        if kind == "transition":
            return self.get_selected_error()
        return self.get_selected_source() if kind in ("disagreement", "trust") else None

    def _update_maps(self) -> None:
        state = self._state
        model, view = state.project.model, self._scene.get_visible_window()
        if model is None or model.network is None or self._runner.is_busy or state.is_busy:
            return
        if self.review_maps is not None and self._maps_key == (model, view):
            return

        def on_computed(maps: ReviewMaps) -> None:
            self.review_maps = maps
            self._show_map()
            state.changed.emit()

        self._maps_key = model, view
        self._runner.start_job(compute_review_maps(state.get_image_snapshot(), model, view), on_computed)

    def _show_map(self) -> None:
        if self.review_maps is not None:
            selection, title = self._resolve_selection()
            patch = self.review_maps.compute_map(selection.kind, selection.source, selection.true, selection.observed)
            self._overlays.show_review_map(patch, title)
            # The yellow of the changes layer would be confused with the map's.
            self._scene.set_visible(CHANGES_LAYER, False)

    def _resolve_selection(self) -> tuple[MapSelection, str]:
        """Return the selection nearest to the user's that the model supports, and its title."""
        model, source, kind = self._state.project.model, self.get_selected_source(), self.selection.kind
        assert model is not None
        if (kind in ("transition", "trust") and model.noise is None) or (kind == "disagreement" and not source):
            kind = "uncertainty"
        last_index, source_title = len(model.classes) - 1, get_source_title(source)
        true, observed = min(self.selection.true, last_index), min(self.selection.observed, last_index)
        error_description = SourceError(source, true, observed).format_description(self._state.project.schema)
        return MapSelection(kind, source, true, observed), {
            "probability": f"Chance that it is {model.classes[true]}",
            "uncertainty": "How unsure the model is",
            "disagreement": f"{source_title} disagrees here",
            "transition": f"Chance that {error_description}",
            "trust": f"Chance that {source_title} is right",
        }[kind]

    def show_next_uncertain_tile(self) -> None:
        """Move the camera to the next tile in the ranking, which is computed first if needed."""
        state = self._state
        image, model = state.current_image, state.project.model
        if model is None or model.network is None:
            raise NoisysegError("Measure the image first: only a trained model can be unsure.")
        target = self.get_mapped_error_or_source()
        if self._ranked_tiles is None or self._ranking_target != target:
            self._ranking_target = target
            job = rank_tiles_by_uncertainty(state.get_image_snapshot(), model, image.prediction, target)
            self._runner.start_job(job, self._show_first_tile)
        else:
            self._show_first_tile(self._ranked_tiles)

    def _show_first_tile(self, tiles: list[Window]) -> None:
        self._ranked_tiles = tiles[1:] if tiles else None
        if tiles and self._scene.frame:
            self._scene.frame.fit_camera_to_window(self._scene.viewer, tiles[0].expand(tiles[0].shape[0] // 4))
        advice = "If the mask is wrong here, paint a stroke of the right class."
        self._state.set_status(advice if tiles else "That was the last place.")
        self._state.changed.emit()
