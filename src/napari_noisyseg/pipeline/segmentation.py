"""Applying a model to one image."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from napari_noisyseg.classes import BLOOD, get_default_colours
from napari_noisyseg.flags import Flag, FlagCode
from napari_noisyseg.inference.prediction import Prediction
from napari_noisyseg.inference.tiles import TileLabeller
from napari_noisyseg.labels.annotations import compute_bounding_window
from napari_noisyseg.masks.pyramid import MASK_TILE_SIZE
from napari_noisyseg.masks.store import MaskStore
from napari_noisyseg.models.model import Model
from napari_noisyseg.parallel import map_threaded
from napari_noisyseg.pipeline.analysis import AnnotatedImage
from napari_noisyseg.pipeline.call_settings import merge_call_settings
from napari_noisyseg.pipeline.flagging import get_prediction_flags
from napari_noisyseg.preprocessing.reader import SlideReader
from napari_noisyseg.progress import Job, Progress
from napari_noisyseg.settings import Settings
from napari_noisyseg.structures.rules.blood import can_detect_red_cells
from napari_noisyseg.tiling import Window

TileRunner = Callable[[SlideReader, MaskStore, Sequence[Window]], Generator[list[int], None, None]]
"""Labels tiles on other workers, writes them to the store, and yields their pixel counts in order."""


def segment_image(
    image: AnnotatedImage,
    model: Model,
    settings: Settings,
    *,
    mask_directory: Path | None = None,
    colours: Sequence[str] | None = None,
    previous_prediction: Prediction | None = None,
    tile_runner: TileRunner | None = None,
) -> Job[Prediction]:
    """Label every tile of `image` with `model`, under the runtime fields of `settings`.

    Args:
        mask_directory: Where to write the mask as OME-Zarr. With None it is held in memory.
        colours: One hex colour per class, stored with the mask.
        previous_prediction: An earlier prediction of the same pixels, whose unchanged tiles are reused.
        tile_runner: Labels the tiles in place of local threads.
    """
    settings, slide = merge_call_settings(model, settings), image.slide
    reader, flags = yield from image.analyse_and_check_stain(model.card, settings)
    colours = colours or get_default_colours(len(model.classes))
    mask = MaskStore.create_empty(slide.shape, mask_directory, slide.microns_per_pixel, model.classes, colours)
    tiles = list(Window.from_shape(slide.shape).iter_tiles(MASK_TILE_SIZE))
    changed_windows = _find_changed_windows(previous_prediction, image, model, settings, reader)
    labeller = None if tile_runner else TileLabeller(model, reader, image.annotations, settings)

    def label_tile(index: int) -> list[int]:
        tile = tiles[index]
        if previous_prediction is not None and not any(tile.clip_to(window).area for window in changed_windows):
            mask.copy_tile(previous_prediction.mask, tile)
            return list(map(int, previous_prediction.tile_counts[index]))
        assert labeller is not None
        labels, counts = labeller(tile)
        mask.write_tile(tile, labels)
        return counts

    counts = []
    results = tile_runner(reader, mask, tiles) if tile_runner else map_threaded(label_tile, range(len(tiles)))
    with closing(results):
        for tile_counts in results:
            counts.append(tile_counts)
            yield Progress("Segmenting", len(counts), len(tiles), partial=mask)
    mask.finalise_pyramid()
    flags += get_prediction_flags(model, reader)
    detected_ids = model.card.detected_class_ids
    if detected_ids.get(BLOOD) in model.card.untrained_class_ids and not can_detect_red_cells(reader, settings.stain):
        flags.append(Flag(FlagCode.BLOOD_NOT_DETECTABLE))
    for class_id in set(model.card.low_recall_class_ids) - set(detected_ids.values()):
        flags.append(Flag(FlagCode.LOW_RECALL_CLASS, (model.classes[class_id - 1],)))
    return Prediction(model.id, settings, image.annotations, reader, mask, np.array(counts), tuple(flags))


def _find_changed_windows(
    previous: Prediction | None, image: AnnotatedImage, model: Model, settings: Settings, reader: SlideReader
) -> list[Window]:
    """Return the level-0 windows in which the mask may differ from `previous`."""
    annotations, whole_slide = image.annotations, [Window.from_shape(image.slide.shape)]
    if previous is None or previous.annotations.override_regions != annotations.override_regions:
        return whole_slide
    previous_key = previous.model_id, previous.reader.scale, previous.annotations.get_clipping_boxes(previous.settings)
    key = model.id, reader.scale, annotations.get_clipping_boxes(settings)
    if key != previous_key:
        return whole_slide
    changed_exclusions = set(previous.annotations.exclusions) ^ set(annotations.exclusions)
    return [compute_bounding_window(shape).expand(8) for shape in changed_exclusions]
