"""The prediction, its preview, the noisy sources and the review map, as layers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from napari.utils.colormaps import Colormap

from napari_noisyseg.arrays import Labels, Sliceable
from napari_noisyseg.classes import ClassSchema
from napari_noisyseg.gui.layers.scene import Scene, create_class_style
from napari_noisyseg.gui.writer import EXPORT_CALLBACK_KEY
from napari_noisyseg.labels.sources import fit_source
from napari_noisyseg.lazy_array import LazyArray
from napari_noisyseg.masks.pyramid import PYRAMID_FACTOR, compute_level_shapes
from napari_noisyseg.masks.store import MaskStore
from napari_noisyseg.pipeline.preview import ViewPatch
from napari_noisyseg.preprocessing.reader import SlideReader
from napari_noisyseg.progress import Job
from napari_noisyseg.registry import get_source_title
from napari_noisyseg.report.overlays import get_untinted_classes
from napari_noisyseg.stains.dyes import Dyes
from napari_noisyseg.tiling import Window

PREDICTION_LAYER, PREVIEW_LAYER, REVIEW_MAP_LAYER = "prediction", "preview", "review map"
ARTEFACTS_LAYER = "not tissue"
_OPACITY = 0.7
# Transparent at 0, so that the tissue is visible; then colours that occur in no stain.
_REVIEW_COLORMAP = Colormap([(0, 0.5, 0.3, 0), (0, 0.8, 0.4, 0.8), (1, 1, 0.2, 1)], name="noisyseg")


def _to_layer_data(levels: Sequence[Any]) -> Any:
    return list(levels) if len(levels) > 1 else np.asarray(levels[0])


class Overlays:
    def __init__(self, scene: Scene, export: Callable[[Path], Job[None]]) -> None:
        self._scene, self._export = scene, export
        self._mask: MaskStore | None = None
        self._style_keys: dict[str, object] = {}
        self._title, self._is_mask_complete = PREDICTION_LAYER, False
        self._coarsest_level = np.zeros((0, 0), np.uint8)
        self.is_mask_visible, self.is_outlined, self.shows_all_classes = True, False, False
        self.swipe_fraction = 0.0
        """The fraction of the view, from the left, in which the mask is hidden."""
        self._swipe_column = 0
        self._patch: ViewPatch | None = None

    def update_swipe_edge(self, view: Window) -> bool:
        """Position the swipe's edge in `view`. Return whether it moved, so that the mask must be redrawn."""
        column = round(view.left + self.swipe_fraction * view.shape[1]) if self.swipe_fraction else 0
        if has_moved := column != self._swipe_column:
            self._swipe_column, self._is_mask_complete, self._patch = column, False, None
        return has_moved

    def _apply_swipe(self, labels: Labels, window: Window, scale: float) -> Labels:
        if (hidden_width := round(self._swipe_column / scale) - window.left) > 0:
            labels = np.array(labels)
            labels[:, :hidden_width] = 0
        return labels

    def prepare_layers(self, palette: dict[str, str]) -> None:
        """Create the prediction and preview layers in `palette` ahead of a job, since adding a layer blocks the GUI."""
        for key, add in ((PREDICTION_LAYER, self._add_prediction), (PREVIEW_LAYER, self._add_preview)):
            if not self._scene.has_layer(key):
                add(palette)

    def _add_prediction(self, palette: dict[str, str]) -> None:
        assert self._scene.frame is not None
        self._mask, self._title, self._is_mask_complete = None, PREDICTION_LAYER, False
        *shapes, coarsest_shape = compute_level_shapes(self._scene.frame.shape)
        # napari keeps a reference to the coarsest level, so that array is updated in place.
        self._coarsest_level = np.zeros(coarsest_shape, np.uint8)
        levels = [LazyArray(shape, partial(self._read_mask, level)) for level, shape in enumerate(shapes)]
        options = {"multiscale": bool(levels), "metadata": {EXPORT_CALLBACK_KEY: self._export}}
        data, style = _to_layer_data([*levels, self._coarsest_level]), self._create_style(PREDICTION_LAYER, palette)
        self._scene.add_layer(PREDICTION_LAYER, "labels", data, **options, **style)

    def _add_preview(self, palette: dict[str, str]) -> None:
        self._patch, style = None, self._create_style(PREVIEW_LAYER, palette)
        self._scene.show_patch(PREVIEW_LAYER, "labels", ViewPatch.create_blank(np.uint8), **style)

    def _read_mask(self, level: int, window: Window) -> Labels:
        if self._mask is None:
            return np.zeros(window.shape, np.uint8)
        return self._apply_swipe(self._mask.levels[level][window.slices], window, PYRAMID_FACTOR**level)

    def _create_style(self, key: str, palette: dict[str, str]) -> dict[str, Any]:
        if (released := self._scene.get_released_layer(key)) is None:
            self._style_keys[key] = palette, self.shows_all_classes
        transparent_ids = () if self.shows_all_classes else get_untinted_classes(ClassSchema.from_names(list(palette)))
        style = create_class_style(list(palette), list(palette.values()), transparent_ids)
        return {"opacity": _OPACITY, "visible": released is not None and released.visible, **style}

    def _update_colours(self, key: str, palette: dict[str, str]) -> None:
        if self._style_keys.get(key) != (palette, self.shows_all_classes):
            layer, style = self._scene.get_layer(key), self._create_style(key, palette)
            layer.colormap, layer.features = style["colormap"], style["features"]

    def _update_style(self, key: str, palette: dict[str, str]) -> None:
        if (layer := self._scene.get_layer(key)) is None:
            return
        self._update_colours(key, palette)
        if layer.contour != 2 * self.is_outlined:
            layer.contour, layer.opacity = 2 * self.is_outlined, 1 if self.is_outlined else _OPACITY

    def show_mask(
        self, mask: MaskStore, palette: dict[str, str], *, is_stale: bool = False, is_partial: bool = False
    ) -> None:
        """Show `mask` in `palette`. `is_stale` marks the layer's name; an `is_partial` mask is reread on each call."""
        if self._scene.get_layer(PREDICTION_LAYER) is None:
            self._add_prediction(palette)
        layer = self._scene.get_layer(PREDICTION_LAYER)
        if mask is not self._mask or not self._is_mask_complete:
            self._mask, self._is_mask_complete = mask, not is_partial
            coarsest = self._coarsest_level
            coarsest[:] = self._read_mask(len(mask.levels) - 1, Window.from_shape(coarsest.shape))
            layer.refresh(extent=False, thumbnail=not is_partial)
        title = f"{PREDICTION_LAYER} (stale)" if is_stale else PREDICTION_LAYER
        if title != self._title and layer.name == self._title:
            layer.name = title
        self._title = title
        self._update_style(PREDICTION_LAYER, palette)
        self._show_only(PREDICTION_LAYER)

    def show_preview(self, patch: ViewPatch, palette: dict[str, str]) -> None:
        """Show the class ids of `patch` in `palette`, in place of the prediction."""
        if self._scene.get_layer(PREVIEW_LAYER) is None:
            self._add_preview(palette)
        if patch is not self._patch:
            self._patch, values = patch, self._apply_swipe(patch.values, patch.window, patch.scale)
            self._scene.show_patch(PREVIEW_LAYER, "labels", replace(patch, values=values))
        self._update_style(PREVIEW_LAYER, palette)
        self._show_only(PREVIEW_LAYER)

    def hide_masks(self) -> None:
        self._show_only(None)

    def _show_only(self, key: str | None) -> None:
        is_visible = self.is_mask_visible and not self._scene.is_visible(REVIEW_MAP_LAYER)
        for mask_key in (PREDICTION_LAYER, PREVIEW_LAYER):
            self._scene.set_visible(mask_key, is_visible and mask_key == key)

    def add_source_layer(
        self, name: str, levels: Sequence[Sliceable], reader: SlideReader, dyes: Dyes, palette: dict[str, str]
    ) -> None:
        """Add a hidden layer that lazily labels the image's `levels` with the built-in source `name` and `dyes`."""
        statistics, white_point = reader.analysis.stain_statistics, reader.analysis.colour_transform.white_point
        get_source = cache(partial(fit_source, name, statistics.histogram, white_point, dyes))

        def label_window(level: Sliceable, window: Window) -> Labels:
            scale = levels[0].shape[0] / level.shape[0]
            return get_source()(reader.transform_pixels(np.asarray(level[window.slices]), window, scale))

        data = [LazyArray(level.shape[:2], partial(label_window, level)) for level in levels]
        options = {"name": get_source_title(name), "multiscale": len(data) > 1, **self._create_style(name, palette)}
        self._scene.add_layer(name, "labels", _to_layer_data(data), **options)
        self._update_colours(name, palette)

    def show_artefacts(self, reader: SlideReader, *, preallocate: bool) -> None:
        """Show the artefacts of `reader`. With `preallocate`, create the layer for later images even if it is empty."""
        tissue_map = reader.analysis.tissue_map
        style = {"opacity": 0.6, **create_class_style([ARTEFACTS_LAYER], ["#00e5ff"])}
        if (mask := tissue_map.artefact_mask) is not None:
            patch = ViewPatch(mask.astype(np.uint8), Window.from_shape(mask.shape), tissue_map.overview_scale)
            self._scene.show_patch(ARTEFACTS_LAYER, "labels", patch, **style)
            return
        if preallocate and not self._scene.has_layer(ARTEFACTS_LAYER):
            self._scene.show_patch(ARTEFACTS_LAYER, "labels", ViewPatch.create_blank(np.uint8), **style)
        self._scene.release_layer(ARTEFACTS_LAYER)

    def show_review_map(self, patch: ViewPatch, title: str) -> Any:
        """Show `patch`, with values in [0, 1], and a colour bar labelled `title`. Return the layer."""
        options = {"colormap": _REVIEW_COLORMAP, "contrast_limits": (0, 1), "rgb": False}
        layer = self._scene.show_patch(REVIEW_MAP_LAYER, "image", patch, **options)
        layer.name = title
        self._scene.set_visible(REVIEW_MAP_LAYER, True)
        # napari's colour bar has no title, so the layer's name is shown next to it.
        layer.name_overlay.position = layer.colorbar.position
        # Each overlay is slow to draw the first time.
        hidden = (overlay for overlay in (layer.colorbar, layer.name_overlay) if not overlay.visible)
        self._scene.call_queue.enqueue_calls(*(partial(setattr, overlay, "visible", True) for overlay in hidden))
        return layer
