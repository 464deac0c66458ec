"""One tile of a slide's mask. A pixel's label never depends on which tile it falls in."""

__lazy_modules__ = ["scipy.ndimage"]

from collections.abc import Iterator
from dataclasses import replace
from threading import Lock

import numpy as np
from scipy.ndimage import find_objects

from napari_noisyseg.arrays import Array, Labels
from napari_noisyseg.classes import FIBROSIS, OTHER
from napari_noisyseg.inference.windows import WindowLabeller
from napari_noisyseg.labels.annotations import Annotations, rasterise_shapes, sample_labels
from napari_noisyseg.masks.pyramid import MASK_TILE_SIZE
from napari_noisyseg.models.model import Model
from napari_noisyseg.preprocessing.reader import SlideReader
from napari_noisyseg.settings import Settings
from napari_noisyseg.tiling import Window

_MAX_WINDOW_SIZE = MASK_TILE_SIZE + MASK_TILE_SIZE // 8
_MAX_FULL_BASELINE_PIXEL_COUNT = 4_000_000
"""Above this, the baseline is counted on every sixteenth pixel."""


def count_classes(labels: Labels, class_count: int) -> list[int]:
    """Return the pixel count in `labels` of each class id from 1 to `class_count`."""
    return [int(np.count_nonzero(labels == class_id)) for class_id in range(1, class_count + 1)]


class TileLabeller:
    """Labels the tiles of one slide. `settings` are those of the call: the device, and whether boxes enclose.

    `is_partial` means that only small parts will be labelled, and skips quantisation and the unmixing baseline.
    """

    def __init__(
        self,
        model: Model,
        reader: SlideReader,
        annotations: Annotations,
        settings: Settings,
        *,
        is_partial: bool = False,
    ) -> None:
        self._model, self._reader, self._annotations, self._settings = model, reader, annotations, settings
        self._model_settings, self._detector = model.card.settings, model.card.create_detector(reader, annotations)
        self._counts_baseline = reader.analysis.colour_transform.is_trichrome and not is_partial
        self._analyses = reader.analysis.sections or (reader.analysis,)
        self._section_pixel_count = 0 if is_partial else reader.grid.area // len(self._analyses)
        self._labellers: dict[int, WindowLabeller] = {}
        self._lock = Lock()

    def _get_labeller(self, section_index: int) -> WindowLabeller:
        with self._lock:
            if section_index not in self._labellers:
                reader = replace(self._reader, analysis=self._analyses[section_index])
                self._labellers[section_index] = WindowLabeller(
                    self._model, reader, self._annotations, self._settings.device, self._section_pixel_count
                )
            return self._labellers[section_index]

    def _iter_parts(self, window: Window) -> Iterator[tuple[WindowLabeller, Window, Array | None]]:
        """Yield a section's labeller, a part of `window`, and the mask of the section in that part or None for all."""
        # A slide coarser than the model grows when resampled, so the window is split.
        for part in window.iter_tiles(_MAX_WINDOW_SIZE):
            indices = self._reader.analysis.tissue_map.rasterise_sections(part, self._reader.scale)
            if indices is None or indices.size == 1:
                yield self._get_labeller(0 if indices is None else indices.item()), part, None
                continue
            for index, slices in enumerate(find_objects(indices + 1)):
                if slices:
                    rows, columns = slices
                    box = Window(
                        part.top + rows.start, part.left + columns.start, part.top + rows.stop, part.left + columns.stop
                    )
                    yield self._get_labeller(index), box, indices[slices] == index

    def label_window(self, window: Window) -> tuple[Labels, list[int]]:
        """Return the class ids of `window`, which is on the working grid, and unmixing's counts of the first two."""
        labels, baseline_counts = np.empty(window.shape, np.uint8), np.zeros(FIBROSIS, int)
        for labeller, part, mask in self._iter_parts(window):
            part_labels, rgb = labeller.label_window(part)
            np.copyto(labels[part.to_relative(window).slices], part_labels, where=True if mask is None else mask)
            if self._counts_baseline:
                baseline_counts += self._count_baseline(labeller, part_labels, rgb, part, mask)
        return labels, baseline_counts.tolist()

    def _label_fat_only(self, window: Window) -> tuple[Labels, list[int]]:
        """Detect fat where the overview shows glass, because fat's membranes are too thin to appear in it."""
        labels = np.full(window.shape, OTHER, np.uint8)
        assert self._detector.fat_class_id
        for part in window.iter_tiles(_MAX_WINDOW_SIZE):
            labels[part.to_relative(window).slices][self._detector.detect_fat(part)] = self._detector.fat_class_id
        return labels, [0, 0]

    def __call__(self, tile: Window) -> tuple[Labels, list[int]]:
        """Return the class ids of `tile`, at the finest level, and its row of `Prediction.tile_counts`."""
        reader, scale, annotations = self._reader, self._reader.scale, self._annotations
        baseline = [0, 0]
        if (is_glass := reader.analysis.tissue_map.is_glass(tile)) and not self._detector.fat_class_id:
            labels = np.full(tile.shape, OTHER, np.uint8)
        else:
            window = tile.rescale(1 / scale).clip_to(reader.grid)
            labels, baseline = self._label_fat_only(window) if is_glass else self.label_window(window)
            if scale != 1:
                labels = sample_labels(_OffsetLabels(labels, window, reader.grid), tile, 1 / scale)
        if outside_class := annotations.get_clipping_boxes(self._settings)[0]:
            self._clip_to_boxes(labels, tile, self._model_settings.get_class_id(outside_class))
        if annotations.exclusions:
            labels[annotations.rasterise_exclusions(tile)] = 0
        if (artefacts := reader.analysis.tissue_map.rasterise_artefacts(tile, 1)) is not None:
            labels[artefacts] = 0
        return labels, [*count_classes(labels, len(self._model.classes)), *baseline]

    def _count_baseline(
        self, labeller: WindowLabeller, labels: Labels, rgb: Array, window: Window, mask: Array | None
    ) -> list[int]:
        step = 1 if self._reader.grid.area <= _MAX_FULL_BASELINE_PIXEL_COUNT else 4
        subsample = np.s_[::step, ::step]
        is_baseline = self._model_settings.method == "stain" and not self._model.card.detected_class_ids
        baseline = labels[subsample].copy() if is_baseline else labeller.baseline(rgb[subsample])
        if mask is not None:
            baseline *= mask[subsample]
        if self._annotations.exclusions:
            baseline[self._annotations.rasterise_exclusions(window, self._reader.scale)[subsample]] = 0
        return count_classes(baseline, FIBROSIS)

    def _clip_to_boxes(self, labels: Labels, tile: Window, outside_class: int) -> None:
        """Relabel as `outside_class` the pixels that lie outside the enclosing boxes of their class."""
        boxes = self._annotations.boxes
        unboxed_ids = (OTHER, *self._model.card.untrained_class_ids) if self._model_settings.is_trichrome else ()
        for class_id in range(1, len(self._model.classes) + 1):
            class_boxes = [box for box in boxes if self._model_settings.get_class_id(box.label) == class_id]
            # Users do not box the clefts inside a box, which must not be relabelled as tissue.
            allowed_boxes = boxes if not class_boxes and class_id in unboxed_ids else class_boxes
            labels[(labels == class_id) & ~rasterise_shapes(allowed_boxes, tile)] = outside_class


class _OffsetLabels:
    """The `labels` of `window`, indexed in the coordinates of `grid`."""

    def __init__(self, labels: Labels, window: Window, grid: Window) -> None:
        self._labels, self._window, self.shape = labels, window, grid.shape

    def __getitem__(self, key: tuple[slice, slice], /) -> Labels:
        rows, columns = key
        return self._labels[Window(rows.start, columns.start, rows.stop, columns.stop).to_relative(self._window).slices]
