"""Labels and review maps of the visible window of a slide. None is computed for a whole slide."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from napari_noisyseg.arrays import Array, Labels
from napari_noisyseg.classes import is_name_in
from napari_noisyseg.inference.prediction import Prediction
from napari_noisyseg.inference.tiles import TileLabeller
from napari_noisyseg.labels.annotations import Annotations, sample_labels
from napari_noisyseg.labels.sources import fit_source
from napari_noisyseg.masks.pyramid import MASK_TILE_SIZE, PYRAMID_FACTOR
from napari_noisyseg.models.metadata import ModelMetadata
from napari_noisyseg.models.model import Model
from napari_noisyseg.parallel import map_threaded
from napari_noisyseg.pipeline.analysis import AnnotatedImage, ImageSource, select_training_resolution
from napari_noisyseg.pipeline.call_settings import merge_call_settings
from napari_noisyseg.pipeline.source_errors import SourceError
from napari_noisyseg.pipeline.training import train_model
from napari_noisyseg.preprocessing.reader import SlideReader
from napari_noisyseg.progress import Job, Progress
from napari_noisyseg.registry import SOURCES
from napari_noisyseg.settings import Settings
from napari_noisyseg.tiling import Window
from napari_noisyseg.training.dataset import BOX_SOURCE

_MAX_PREVIEW_PIXELS = 4_500_000
_MAX_MAP_SIZE = 1280
_RANKED_TILE_SIZE, _MAX_RANKED_TILES = 256, 112

MapKind = Literal["probability", "uncertainty", "disagreement", "transition", "trust"]


@dataclass(frozen=True, eq=False)
class ViewPatch:
    """The `values` of `window`, on a grid of `scale` level-0 pixels per pixel."""

    values: Array
    window: Window
    scale: float

    @classmethod
    def create_blank(cls, dtype: DTypeLike) -> "ViewPatch":
        return cls(np.zeros((8, 8), dtype), Window(0, 0, 8, 8), 1)


def _select_preview_grid(reader: SlideReader, view: Window) -> tuple[SlideReader, Window]:
    downsampling = 2 ** max(ceil(np.log2(max(view.area, 1) / reader.scale**2 / _MAX_PREVIEW_PIXELS) / 2), 0)
    reader = replace(reader, scale=reader.scale * downsampling)
    return reader, view.rescale(1 / reader.scale).clip_to(reader.grid)


def read_mask_in_view(prediction: Prediction, reader: SlideReader, view: Window) -> Job[ViewPatch]:
    """Return the mask of `prediction` in the level-0 `view`, on the grid that `preview_labels` would use."""
    yield Progress("Previewing", 0, 1)
    reader, window = _select_preview_grid(reader, view)
    levels = prediction.mask.levels
    level = min(max(int(np.log2(reader.scale) / np.log2(PYRAMID_FACTOR)), 0), len(levels) - 1)
    return ViewPatch(sample_labels(levels[level], window, reader.scale / PYRAMID_FACTOR**level), window, reader.scale)


def preview_labels(image: AnnotatedImage, model: Model, settings: Settings, view: Window) -> Job[ViewPatch]:
    """Return the class ids that `model` gives the level-0 `view` of `image`. A wide view is downsampled for speed."""
    # The view is small, and the GPU may be in use for training.
    settings = merge_call_settings(model, settings).replace_fields(device="cpu")
    reader = yield from image.analyse(model.card)
    reader, window = _select_preview_grid(reader, view)
    labeller, labels = TileLabeller(model, reader, image.annotations, settings), np.zeros(window.shape, np.uint8)
    for done, tile in enumerate(tiles := list(window.iter_tiles(MASK_TILE_SIZE))):
        yield Progress("Previewing", done, len(tiles))
        labels[tile.to_relative(window).slices] = labeller.label_window(tile)[0]
    if outside_name := image.annotations.get_clipping_boxes(settings)[0]:
        outside_id = settings.get_class_id(outside_name)
        labels[image.annotations.rasterise_boxes(window, reader.scale, settings) == outside_id] = outside_id
    return ViewPatch(labels, window, reader.scale)


@dataclass(frozen=True, eq=False)
class ReviewMaps:
    """The inputs of every review map, for one window of the model's grid."""

    window: Window
    scale: float
    probabilities: Array
    transitions: dict[str, Array]
    source_labels: dict[str, Labels]

    def compute_map(self, kind: MapKind, source: str, true: int, observed: int) -> ViewPatch:
        """Return the map `kind` of `source`, float32 in [0, 1]. `true` and `observed` are 0-based class indices."""
        probabilities = self.probabilities
        if kind == "probability":
            values = probabilities[true]
        elif kind == "uncertainty":
            values = _compute_uncertainty(probabilities)
        elif kind == "disagreement":
            values = (self.source_labels[source] > 0) & (self.source_labels[source] != probabilities.argmax(0) + 1)
        elif kind == "transition":
            # Row `true` of the matrix is meaningless where that class is improbable.
            values = self.transitions[source][true, observed] * probabilities[true]
        else:
            values = sum(self.transitions[source][index, index] * plane for index, plane in enumerate(probabilities))
        return ViewPatch(np.asarray(values, np.float32), self.window, self.scale)

    def get_transition_matrix(self, source: str, row: float, column: float) -> Array | None:
        """Return the (true, observed) matrix of `source` at level-0 `row` and `column`, or None outside the window."""
        y, x = int(row // self.scale) - self.window.top, int(column // self.scale) - self.window.left
        is_inside = source in self.transitions and 0 <= y < self.window.shape[0] and 0 <= x < self.window.shape[1]
        return self.transitions[source][..., y, x] if is_inside else None


def _compute_uncertainty(probabilities: Array) -> Array:
    """Return 0 where one class is certain, rising to 1 where the highest probability is 0.5 or less."""
    return np.asarray(np.minimum(2 * (1 - probabilities.max(0)), 1))


def compute_review_maps(image: AnnotatedImage, model: Model, view: Window) -> Job[ReviewMaps]:
    """Return the maps of the level-0 `view` of `image` at the resolution of `model`. A wide view is centre-cropped."""
    reader = yield from image.analyse(model.card)
    window = view.rescale(1 / reader.scale)
    max_size = _MAX_MAP_SIZE * 3 // max(len(model.classes), 3)
    crop_y, crop_x = (max(size - max_size, 0) // 2 for size in window.shape)
    window = Window(window.top + crop_y, window.left + crop_x, window.bottom - crop_y, window.right - crop_x)
    window = window.align_to(8).clip_to(reader.grid)
    yield Progress("Mapping the view", 0, 2)
    detector = model.card.create_detector(reader, image.annotations)
    padded = window.align_to(8).expand(max(model.margin, detector.margin) + 8)
    rgb, inner = reader.read_window(padded), window.to_relative(padded).slices
    probabilities, transitions = model.compute_maps(rgb, reader.analysis.stain_statistics.profile, dtype=np.float16)
    probabilities = probabilities[:, *inner].astype(np.float32)
    detector.update_probabilities(probabilities, window, rgb, padded)
    yield Progress("Mapping the view", 1, 2)
    transitions = {name: matrices[..., *inner] for name, matrices in transitions.items()}
    labels = {name: _label_source(name, rgb[inner], window, reader, image, model) for name in model.card.source_names}
    return ReviewMaps(window, reader.scale, probabilities, transitions, labels)


def fit_model_source(name: str, reader: SlideReader, model: Model) -> Callable[[Array], Labels]:
    """Return the built-in source `name`, fitted to the slide of `reader` with the dyes that `model` uses on it."""
    statistics, white_point = reader.analysis.stain_statistics, reader.analysis.colour_transform.white_point
    return fit_source(name, statistics.histogram, white_point, model.card.get_dyes(statistics))


def _label_source(
    name: str, rgb: Array, window: Window, reader: SlideReader, image: AnnotatedImage, model: Model
) -> Labels:
    settings, annotations = model.card.settings, image.annotations
    if name in annotations.label_images:
        return sample_labels(annotations.label_images[name], window, reader.scale)
    if name == BOX_SOURCE:
        boxes = tuple(box for box in annotations.boxes if is_name_in(box.label, settings.classes))
        return Annotations(boxes).rasterise_boxes(window, reader.scale, settings)
    if name in SOURCES and settings.is_trichrome:
        return fit_model_source(name, reader, model)(rgb)
    return np.zeros(window.shape, np.uint8)


def rank_tiles_by_uncertainty(
    image: AnnotatedImage, model: Model, prediction: Prediction | None, target: SourceError | str | None = None
) -> Job[list[Window]]:
    """Return level-0 tiles of `image`, by descending uncertainty of `model` and disagreement with unmixing.

    With `target`, they are ranked by how often that error occurs, or the source of that name disagrees.
    """
    reader = yield from image.analyse(model.card)
    tiles, is_trichrome = list(reader.analysis.tissue_map.sample_tiles), reader.analysis.colour_transform.is_trichrome
    if prediction is not None and is_trichrome and len(prediction.tile_counts) > len(tiles):
        # The sample is sparse on a whole slide, so add the mask tiles that differ most from plain unmixing.
        counts, baseline = prediction.tile_counts[:, :2], prediction.tile_counts[:, -2:]
        differences = abs(counts[:, 1] / (counts.sum(1) + 1) - baseline[:, 1] / (baseline.sum(1) + 1)) * counts.sum(1)
        mask_tiles = list(Window.from_shape(image.slide.shape).iter_tiles(MASK_TILE_SIZE))
        for index in np.argsort(-differences)[:4]:
            window = mask_tiles[index].rescale(1 / reader.scale).align_to(_RANKED_TILE_SIZE).clip_to(reader.grid)
            tiles += window.iter_tiles(_RANKED_TILE_SIZE)
    unmix = fit_model_source("stain", reader, model) if is_trichrome else None

    def score_tile(tile: Window) -> float:
        rgb = reader.read_window(tile)
        probabilities = model.compute_maps(rgb, reader.analysis.stain_statistics.profile, include_transitions=False)[0]
        labels = probabilities.argmax(0) + 1
        if isinstance(target, SourceError):
            observed = _label_source(target.source, rgb, tile, reader, image, model)
            pixel_scores = (labels == target.true + 1) & (observed == target.observed + 1)
        elif target:
            observed = _label_source(target, rgb, tile, reader, image, model)
            pixel_scores = (observed > 0) & (observed != labels)
        else:
            pixel_scores = _compute_uncertainty(probabilities) + (0.5 * (unmix(rgb) != labels) if unmix else 0)
        return float(pixel_scores[~image.annotations.rasterise_exclusions(tile, reader.scale)].sum())

    tiles, scores = list(dict.fromkeys(tiles))[:_MAX_RANKED_TILES], {}
    for tile, score in zip(tiles, map_threaded(score_tile, tiles), strict=True):
        scores[tile] = score
        yield Progress("Looking for doubt", len(scores), len(tiles))
    return [tile.rescale(reader.scale) for tile in sorted(scores, key=lambda tile: -scores[tile]) if scores[tile]]


def preview_boxes(
    images: Sequence[ImageSource], current_image: AnnotatedImage, settings: Settings, view: Window
) -> Job[tuple[Model, ViewPatch]]:
    """Train rLR on the boxes and strokes of `images`. Return the model and its labels for `view` of `current_image`."""
    method = settings.method if settings.algorithm.kind == "regression" else "rlr"
    settings = settings.replace_fields(method=method, sources=(), check_stain=False, device="cpu")
    model = yield from train_model(images, settings)
    return model, (yield from preview_labels(current_image, model, settings, view))


def infer_next_metadata(image: AnnotatedImage, model: Model | None, settings: Settings) -> ModelMetadata:
    """Return the likely metadata of a model trained with `settings`, at the resolution of `model` or else `image`."""
    resolution = settings.resolution or select_training_resolution([image.slide.microns_per_pixel])
    return ModelMetadata(settings=settings, microns_per_pixel=model.card.microns_per_pixel if model else resolution)
