"""Fat and blood, which fixed rules separate from a model's classes without any annotation."""

__lazy_modules__ = ["napari_noisyseg.structures.rules.fat"]

from collections.abc import Iterator, Mapping
from math import inf
from typing import ClassVar, override

import numpy as np

from napari_noisyseg.arrays import Array, Labels, Rgb
from napari_noisyseg.classes import BLOOD, FAT, OTHER, PARENCHYMA, TRICHROME_CLASSES
from napari_noisyseg.digests import compute_digest
from napari_noisyseg.instances.instances import Instances
from napari_noisyseg.labels.annotations import Annotations
from napari_noisyseg.preprocessing.analysis import ArtefactDetector
from napari_noisyseg.preprocessing.reader import SlideReader
from napari_noisyseg.settings import Settings
from napari_noisyseg.structures.detector import StructureDetector
from napari_noisyseg.structures.rules.artefact_detector import RuleBasedArtefactDetector
from napari_noisyseg.structures.rules.blood import BLOOD_MARGIN, BloodDetector, can_detect_red_cells
from napari_noisyseg.structures.rules.fat import FAT_MARGIN, create_fat_instances, detect_fat_cells
from napari_noisyseg.tiling import Window

_MIN_MUSCLE_FAT_MICRONS, _MAX_FAT_MICRONS = 14, 200
"""Diameters. In muscle a smaller hole is a capillary or a freezing artefact; in liver it is fat."""


class RuleBasedDetector(StructureDetector):
    """Reads one slide from `reader`. The boxes and strokes in `annotations` override the rules.

    `class_ids` maps `FAT` and `BLOOD`, where they are detected, to their ids.
    """

    artefact_detector: ClassVar[ArtefactDetector] = RuleBasedArtefactDetector()

    def __init__(
        self, class_ids: Mapping[str, int], settings: Settings, reader: SlideReader, annotations: Annotations
    ) -> None:
        self._settings, self._reader, self._annotations = settings.replace_fields(outside=None), reader, annotations
        self.fat_class_id, self._blood_class_id = class_ids.get(FAT), class_ids.get(BLOOD)
        detects_blood = self._blood_class_id and can_detect_red_cells(reader, settings.stain)
        self._blood_detector = BloodDetector(reader, settings.stain) if detects_blood else None
        self.margin = BLOOD_MARGIN if detects_blood else 0
        self._diameter_range = 0.0, inf
        if pixel_size := reader.slide.microns_per_pixel:
            min_microns = _MIN_MUSCLE_FAT_MICRONS * (settings.classes[0] == TRICHROME_CLASSES[0])
            self._diameter_range = min_microns / pixel_size / reader.scale, _MAX_FAT_MICRONS / pixel_size / reader.scale
        self._white_point = reader.analysis.colour_transform.white_point
        self._provenance = compute_digest("fat rules", reader.scale, self._diameter_range, self._white_point.tolist())

    @override
    def update_labels(self, labels: Labels, window: Window, rgb: Rgb, rgb_window: Window) -> Instances:
        instances = self._detect_fat_instances(window)
        for old_id, new_id, mask in self._iter_reassignments(instances, window, rgb, rgb_window):
            labels += (mask & (labels == old_id)).view(np.uint8) * np.uint8(new_id - old_id)
        return instances

    @override
    def update_probabilities(self, probabilities: Array, window: Window, rgb: Rgb, rgb_window: Window) -> Instances:
        instances, labels = self._detect_fat_instances(window), probabilities.argmax(0) + 1
        for old_id, new_id, mask in self._iter_reassignments(instances, window, rgb, rgb_window):
            transferred = probabilities[old_id - 1] * (mask & (labels == old_id))
            probabilities[old_id - 1] -= transferred
            probabilities[new_id - 1] += transferred
        return instances

    @override
    def detect_fat(self, window: Window) -> Array:
        return self._rasterise_fat(self._detect_fat_instances(window), window)

    def _iter_reassignments(
        self, fat: Instances, window: Window, rgb: Rgb, rgb_window: Window
    ) -> Iterator[tuple[int, int, Array]]:
        """Yield an old class id, a new one, and the mask within which the old becomes the new."""
        if self.fat_class_id:
            yield OTHER, self.fat_class_id, self._rasterise_fat(fat, window)
        if blood_id := self._blood_class_id:
            context, annotated = window.align_to(8).expand(BLOOD_MARGIN), self._rasterise_annotations(window)
            pools = self._blood_detector(rgb[context.to_relative(rgb_window).slices]) if self._blood_detector else None
            if pools is not None:
                pools = pools[window.to_relative(context).slices]
                yield PARENCHYMA, blood_id, pools if annotated is None else pools & (annotated != PARENCHYMA)
            if annotated is not None:
                yield PARENCHYMA, blood_id, annotated == blood_id

    def _detect_fat_instances(self, window: Window) -> Instances:
        if not self.fat_class_id:
            return Instances((), self._provenance)
        context = window.expand(FAT_MARGIN).align_to(2).clip_to(self._reader.grid)
        rgb, bounds = self._reader.read_window(context), Window.from_shape(context.shape)
        cells = detect_fat_cells(rgb, self._white_point, window.to_relative(context), self._diameter_range)
        if cells and (annotated := self._rasterise_annotations(context)) is not None:
            cells = [cell for cell in cells if OTHER not in annotated[cell.central_window.clip_to(bounds).slices]]
        return Instances(tuple(create_fat_instances(cells, context, window, self._reader.grid)), self._provenance)

    def _rasterise_fat(self, fat: Instances, window: Window) -> Array:
        mask, annotated = fat.rasterise_labels(window) > 0, self._rasterise_annotations(window)
        return mask if annotated is None else mask | (annotated == self.fat_class_id)

    def _rasterise_annotations(self, window: Window) -> Labels | None:
        annotations, arguments = self._annotations, (window, self._reader.scale, self._settings)
        if not annotations.labelled_shapes and annotations.stroke_image is None:
            return None
        strokes = annotations.rasterise_strokes(*arguments)
        return np.where(strokes > 0, strokes, annotations.rasterise_boxes(*arguments))
