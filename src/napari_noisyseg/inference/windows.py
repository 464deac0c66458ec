"""Class ids for windows of the working grid, under one section's colours."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from napari_noisyseg.arrays import Array, Labels
from napari_noisyseg.inference.predictor import Predictor
from napari_noisyseg.labels.annotations import Annotations
from napari_noisyseg.labels.sources import ColourClassifier, fit_source
from napari_noisyseg.models.model import Model
from napari_noisyseg.networks.devices import choose_device
from napari_noisyseg.networks.unet import STRIDE
from napari_noisyseg.preprocessing.clear_space import append_clear_space_channels
from napari_noisyseg.preprocessing.reader import SlideReader
from napari_noisyseg.stains.colours import CachedColourClassifier
from napari_noisyseg.tiling import Window


class WindowLabeller:
    """Applies `model` on `device` to `reader`'s slide, of which about `pixel_count` pixels will be labelled."""

    def __init__(
        self, model: Model, reader: SlideReader, annotations: Annotations, device: str, pixel_count: int
    ) -> None:
        self._model, self._reader = model, reader
        self._uses_clear_space = model.card.network_settings.uses_clear_space_features
        self.detector = model.card.create_detector(reader, annotations)
        self._predict: Callable[[Array], Labels]
        if model.network is None:
            self._predict, self._margin = self._fit_source(model.card.settings.method), 0
        else:
            profile = reader.analysis.stain_statistics.profile
            self._predict = Predictor(model.network, profile, choose_device(device), pixel_count)
            self._margin = model.network.margin
            if model.margin == 0:
                self._predict = CachedColourClassifier(self._predict)

    def _fit_source(self, name: str) -> ColourClassifier:
        statistics = self._reader.analysis.stain_statistics
        return fit_source(name, statistics.histogram, statistics.white_point, self._model.card.get_dyes(statistics))

    @cached_property
    def baseline(self) -> ColourClassifier:
        """Plain unmixing."""
        return self._fit_source("stain")

    def label_window(self, window: Window) -> tuple[Labels, Array]:
        """Return the class ids and the RGB pixels of `window`."""
        aligned = window.align_to(STRIDE)
        padded = aligned.expand(max(self._model.margin, self.detector.margin))
        pixels = rgb = self._reader.read_window(padded)
        if self._uses_clear_space:
            pixels = append_clear_space_channels(rgb, self._reader.analysis.colour_transform.white_point)
        labels = self._predict(pixels[aligned.expand(self._margin).to_relative(padded).slices])
        labels = labels[window.to_relative(aligned).slices]
        if self._uses_clear_space and self._model.card.untrained_class_ids:
            labels = np.array([0, *self._model.card.trained_class_ids], np.uint8)[labels]
        self.detector.update_labels(labels, window, rgb, padded)
        return labels, rgb[window.to_relative(padded).slices]
