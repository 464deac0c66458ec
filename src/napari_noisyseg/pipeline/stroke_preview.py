"""An immediate preview of strokes: the corrected targets on which an update would train the network."""

from contextlib import closing
from dataclasses import replace
from math import ceil

import numpy as np
import torch
from torch import Tensor

from napari_noisyseg.arrays import Labels
from napari_noisyseg.models.model import Model
from napari_noisyseg.networks.adaptive_unet import compute_contexts, predict_log_probabilities
from napari_noisyseg.networks.devices import set_thread_count
from napari_noisyseg.networks.features import CONTEXT_MARGIN
from napari_noisyseg.networks.inputs import standardise_pixels
from napari_noisyseg.parallel import map_threaded
from napari_noisyseg.pipeline.analysis import AnnotatedImage
from napari_noisyseg.pipeline.preview import ViewPatch, fit_model_source
from napari_noisyseg.progress import Job, Progress
from napari_noisyseg.registry import SOURCES
from napari_noisyseg.settings import Settings
from napari_noisyseg.tiling import Window
from napari_noisyseg.training.dataset import build_training_dataset
from napari_noisyseg.training.patches import Batch
from napari_noisyseg.training.target_correction import TargetCorrector, create_target_correctors

_MAX_PIXELS = 600_000
"""The corrections of a larger view are computed at a coarser scale."""
_TILE_SIZE = 256
"""Small enough that a tile's 27 feature planes fit in the CPU cache."""
_TRAINING_TILE_COUNT = 12


def fit_stroke_corrector(image: AnnotatedImage, model: Model, settings: Settings) -> Job[TargetCorrector | None]:
    """Fit a corrector of `model` to the strokes of `image`. Return None if no stroke is in measured tissue."""
    reader = yield from image.analyse(model.card)
    annotations = replace(image.annotations, boxes=(), label_images={})
    settings = settings.replace_fields(stain=model.card.settings.stain)
    dataset = yield from build_training_dataset(
        reader, annotations, settings, _get_built_in_sources(model), [], tile_count=_TRAINING_TILE_COUNT
    )
    set_thread_count(1)
    network, rng = model.network, np.random.default_rng(settings.seed)

    def predict(pixels: Tensor, labels: Tensor, slide_indices: Tensor) -> Tensor:
        assert network is not None
        return predict_log_probabilities(network, pixels, compute_contexts(network, dataset.profiles))[0].exp()

    # A network with an added class needs clear-space features, which these tiles lack.
    anchored = model.card.is_adaptive and not model.card.network_settings.uses_clear_space_features
    correctors = create_target_correctors(dataset, settings, predict, rng, torch.device("cpu"), anchored=anchored)[0]
    return next(iter(correctors), None)


def _get_built_in_sources(model: Model) -> list[str]:
    return [name for name in model.card.source_names if name in SOURCES and model.card.settings.is_trichrome]


def preview_strokes(
    image: AnnotatedImage, model: Model, corrector: TargetCorrector, settings: Settings, patch: ViewPatch
) -> Job[ViewPatch]:
    """Return a copy of `patch`, the labels that `model` gives a view of `image`, with the changes of `corrector`."""
    reader = yield from image.analyse(model.card)
    step = max(ceil((patch.window.area / _MAX_PIXELS) ** 0.5), 1)
    reader, window = replace(reader, scale=patch.scale * step), patch.window.rescale(1 / step).align_to(4)
    sources = [fit_model_source(name, reader, model) for name in _get_built_in_sources(model)]
    white_point = torch.from_numpy(reader.analysis.colour_transform.white_point).float()[None]

    @torch.no_grad()
    def label_tile(tile: Window) -> Labels:
        set_thread_count(1)
        padded = tile.expand(CONTEXT_MARGIN)
        rgb = np.array(reader.read_window(padded))
        pixels = standardise_pixels(torch.from_numpy(rgb)[None], white_point)
        labels = torch.from_numpy(np.reshape([source(rgb) for source in sources], (1, len(sources), *padded.shape)))
        strokes = torch.from_numpy(image.annotations.rasterise_strokes(padded, reader.scale, settings)).long()[None]
        batch = Batch(pixels, labels.long(), strokes, strokes >= 0, torch.zeros(1, dtype=torch.long))
        target, weight = corrector.prepare_correction(batch)
        return ((target[0].max(0).indices + 1) * (weight[0, 0] > 0.5)).byte().numpy()[tile.to_relative(padded).slices]

    corrected, tiles = np.zeros(window.shape, np.uint8), list(window.iter_tiles(_TILE_SIZE))
    with closing(map_threaded(label_tile, tiles)) as results:
        for done, (tile, labels) in enumerate(zip(tiles, results, strict=True), 1):
            corrected[tile.to_relative(window).slices] = labels
            yield Progress("Previewing", done, len(tiles))
    corrected = corrected.repeat(step, 0).repeat(step, 1)[patch.window.to_relative(window.rescale(step)).slices]
    return replace(patch, values=np.where((corrected > 0) & (patch.values > 0), corrected, patch.values))
