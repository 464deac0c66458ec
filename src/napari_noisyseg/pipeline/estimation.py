"""A provisional fibrosis percentage from a sample of small squares, available long before the whole mask."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from math import ceil
from time import monotonic

import numpy as np

from napari_noisyseg.arrays import Array
from napari_noisyseg.classes import FIBROSIS, OTHER
from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.inference.tiles import TileLabeller, count_classes
from napari_noisyseg.masks.pyramid import COARSE_FACTOR, MASK_TILE_SIZE
from napari_noisyseg.masks.store import MaskStore
from napari_noisyseg.measurements.statistics import MeanEstimate
from napari_noisyseg.models.metadata import ModelMetadata
from napari_noisyseg.models.model import Model
from napari_noisyseg.networks.reference import load_reference_network
from napari_noisyseg.parallel import map_threaded
from napari_noisyseg.pipeline.analysis import AnnotatedImage, select_training_resolution
from napari_noisyseg.pipeline.call_settings import merge_call_settings
from napari_noisyseg.pipeline.flagging import get_prediction_flags
from napari_noisyseg.preprocessing.reader import SlideReader
from napari_noisyseg.progress import Job, Progress, map_progress
from napari_noisyseg.settings import Settings
from napari_noisyseg.stains.classifier import select_stain
from napari_noisyseg.stains.dyes import Dyes, compute_optical_density, compute_projection
from napari_noisyseg.stains.validation import select_unambiguous_stain
from napari_noisyseg.tiling import Window

_SQUARE_SIZE = 128
"""In model pixels. Many small squares give a lower variance than a few large ones."""
_MIN_TISSUE_SQUARES, _MAX_TISSUE_SQUARES, _MAX_SQUARES = 96, 384, 1024
_TARGET_INTERVAL_WIDTH = 5.5
"""In percentage points. Between the limits on squares, sampling continues while the interval is wider."""
_OVERVIEW_SAMPLES_PER_SIDE = 6
_UPDATE_INTERVAL_SECONDS = 0.15


@dataclass(frozen=True)
class Estimate:
    """A provisional percentage. It is not a result, and is written to no table."""

    fibrosis_percent: float | None
    """As a percentage of fibrosis + muscle; None if no tissue was found."""
    low: float | None
    high: float | None
    """The 95% confidence interval, for sampling error only. Its width is 0 if the whole image was labelled."""
    flags: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class SlideSample:
    """A systematic sample of the grid cells that may contain tissue."""

    shape: tuple[int, int]
    cell_origins: Array
    """(cell, 2): the level-0 row and column of each cell, sorted by collagen score."""
    sampled_indices: Array
    pixel_counts: Array
    """(sample, 2): parenchyma and fibrosis pixels in the central square of each cell of `sampled_indices`."""
    flags: tuple[str, ...]
    squares_per_cell: int = 1

    def compute_estimate(self, done_tile_count: int = 0, done_pixel_counts: Sequence[float] = (0, 0)) -> Estimate:
        """Estimate the percentage, given the classes' `done_pixel_counts` in the first `done_tile_count` tiles."""
        tiles_per_row = ceil(self.shape[1] / MASK_TILE_SIZE)
        is_pending = self.cell_origins // MASK_TILE_SIZE @ (tiles_per_row, 1) >= done_tile_count
        order, pending_count = np.argsort(self.sampled_indices), int(is_pending.sum())
        pending = order[is_pending[self.sampled_indices[order]]]
        counts = self.pixel_counts[pending]
        weights = _count_nearest_cells(is_pending.cumsum()[self.sampled_indices[pending]] - 1, pending_count)
        if len(pending) < 2 <= len(order):
            counts, weights = self.pixel_counts[order], np.full(len(order), pending_count / len(order))
        weights, square_count = self.squares_per_cell * weights, self.squares_per_cell * pending_count
        parenchyma, fibrosis = np.add(done_pixel_counts, weights @ counts)
        if not (tissue := parenchyma + fibrosis):
            return Estimate(None, None, None, self.flags)
        # The sample is systematic in a sorted order, so a square's variance comes from successive differences.
        ratio, variance, degrees_of_freedom = fibrosis / tissue, 0.0, 1.0
        if square_count and len(differences := np.diff(counts[:, 1] - ratio * counts.sum(1))):
            # Each square enters the error with its weight if it is sampled, minus 1 if it is pending.
            factor = weights @ weights - 2 * weights[: len(pending)].sum() + square_count
            variance = np.mean(differences**2) / 2 * factor
            # Unequal weights reduce the effective sample size (Kish).
            degrees_of_freedom = max(2 * (square_count**2 / (weights @ weights) - 1) / 3, 1)
        margin = MeanEstimate(ratio, 0, None, ((variance / tissue**2, degrees_of_freedom),)).compute_half_width() or 0
        percent, low, high = (100 * float(np.clip(ratio + offset, 0, 1)) for offset in (0, -margin, margin))
        return Estimate(percent, low, high, self.flags)


def _count_nearest_cells(indices: Array, cell_count: int) -> Array:
    """Return, for each of the sorted `indices`, how many of `cell_count` consecutive cells are nearest to it."""
    return np.asarray(np.diff((indices[1:] + indices[:-1] + 1) / 2, prepend=0, append=cell_count)[: len(indices)])


def create_reference_model(image: AnnotatedImage, settings: Settings) -> Job[Model]:
    """Return the shipped network, untrained, for the stain of `settings`, or else for that detected in `image`."""
    resolution = settings.resolution or select_training_resolution([image.slide.microns_per_pixel])
    metadata = ModelMetadata(settings=Settings(), microns_per_pixel=resolution)
    statistics = (yield from image.analyse_unadapted(metadata)).analysis.stain_statistics
    select = select_unambiguous_stain if settings.check_stain and statistics.has_tissue else select_stain
    stain = settings.stain or select([statistics.prediction])
    model_settings = Settings(stain=stain, classes=settings.classes[:OTHER], device="cpu")
    model = Model(ModelMetadata(settings=model_settings, microns_per_pixel=resolution))
    assert model.network is not None
    model.network.load_state_dict(load_reference_network(stain).state_dict())
    return model


def sample_slide(image: AnnotatedImage, model: Model, settings: Settings) -> Job[SlideSample]:
    """Label squares of `image` with `model`. Models of one resolution get the same squares, so estimates compare."""
    if not model.card.settings.is_trichrome:
        raise NoisysegError(f"A fibrosis estimate needs classes that begin NAME,fibrosis,other, not {model.classes}.")
    # The squares are too small to gain from a GPU, which may be in use for training.
    settings = merge_call_settings(model, settings).replace_fields(device="cpu")
    reader, flags = yield from image.analyse_and_check_stain(model.card, settings)
    size, bounds = max(round(_SQUARE_SIZE * reader.scale), 1), Window.from_shape(image.slide.shape)
    # A square centred in a cell twice as wide lies, with its margins, in one tile of the file instead of four.
    inset = size // 2 if bounds.area > _MAX_TISSUE_SQUARES * size**2 else 0
    cell_size, dyes = size + 2 * inset, model.card.get_dyes(reader.analysis.stain_statistics)
    origins = _find_stained_cells(reader, cell_size)
    origins = origins[_compute_collagen_scores(reader, dyes, origins, cell_size).argsort(kind="stable")]
    labeller = TileLabeller(model, reader, image.annotations, settings, is_partial=True)
    # Multiples of the golden ratio are a low-discrepancy sequence: every prefix is spread evenly.
    indices = ((0.5 + 0.618034 * np.arange(len(origins))) % 1).argsort().argsort()[:_MAX_SQUARES]
    messages = tuple(flag.format_message() for flag in (*flags, *get_prediction_flags(model, reader)))
    counts, tissue_square_count = list[list[int]](), 0

    def count_pixels(index: int) -> list[int]:
        top, left = (origins[index] + inset).tolist()
        square = Window(top, left, top + size, left + size).clip_to(bounds)
        return labeller(square)[1][:FIBROSIS] if square.area else [0, 0]

    def create_sample() -> SlideSample:
        sampled_indices, pixel_counts = indices[: len(counts)], np.reshape(counts, (-1, 2))
        return SlideSample(image.slide.shape, origins, sampled_indices, pixel_counts, messages, 4 if inset else 1)

    with closing(map_threaded(count_pixels, indices.tolist())) as results:
        for square_counts in results:
            counts.append(square_counts)
            tissue_square_count += any(square_counts)
            if inset and tissue_square_count >= _MIN_TISSUE_SQUARES and len(counts) % 16 == 0:
                estimate = create_sample().compute_estimate()
                interval_width = (estimate.high or 0) - (estimate.low or 0)
                if tissue_square_count >= _MAX_TISSUE_SQUARES or interval_width <= _TARGET_INTERVAL_WIDTH:
                    break
            yield Progress("Estimating", tissue_square_count, _MAX_TISSUE_SQUARES)
    return create_sample()


def _find_stained_cells(reader: SlideReader, cell_size: int) -> Array:
    """Return the level-0 origins (cell, 2) of the grid cells that overlap or adjoin stained pixels."""
    stained, overview_scale = reader.analysis.tissue_map.stained_mask, reader.analysis.tissue_map.overview_scale
    for axis, size in enumerate(reader.slide.shape):
        first, last = ((np.arange(0, size, cell_size) + offset) // overview_scale for offset in (0, cell_size - 1))
        cumulative = np.insert(stained.cumsum(axis), 0, 0, axis)
        before, after = (cumulative.take(index.clip(0, stained.shape[axis]), axis) for index in (first - 1, last + 2))
        stained = after > before
    return np.argwhere(stained) * cell_size


def _compute_collagen_scores(reader: SlideReader, dyes: Dyes, origins: Array, cell_size: int) -> Array:
    """Return each cell's collagen on the overview, in excess of the slide's mean for its amount of tissue."""
    offsets = np.linspace(0, cell_size, 2 * _OVERVIEW_SAMPLES_PER_SIDE + 1)[1::2]
    rows, columns = (
        ((origins[:, axis, None] + offsets) // reader.analysis.tissue_map.overview_scale).astype(int).clip(0, size - 1)
        for axis, size in enumerate(reader.overview.shape[:2])
    )
    colours = np.moveaxis(reader.overview[rows[:, :, None], columns[:, None]], -1, 0).astype(np.float32, order="C")
    densities = compute_optical_density(colours, reader.analysis.colour_transform.white_point).mean((2, 3))
    unmixing_matrix = np.linalg.pinv(np.array([dyes.cell_density, dyes.collagen_density]).T)
    parenchyma, collagen = (compute_projection(axis, densities).clip(0) for axis in unmixing_matrix)
    return np.asarray(collagen * parenchyma.sum() - parenchyma * collagen.sum())


def attach_estimates[T](job: Job[T], sample: SlideSample) -> Job[T]:
    """Run `job`, which segments the slide of `sample`, and add an estimate to its progress as tiles complete."""
    tiles = list(Window.from_shape(sample.shape).iter_tiles(MASK_TILE_SIZE))
    pixel_counts, done_count, last_update_time = np.zeros(2), 0, monotonic()

    def add_estimate(progress: Progress) -> Progress:
        nonlocal done_count, last_update_time
        if not isinstance(progress.partial, MaskStore) or monotonic() - last_update_time <= _UPDATE_INTERVAL_SECONDS:
            return progress
        for tile in tiles[done_count : int(progress.done)]:
            coarse = progress.partial.coarse_labels[tile.rescale(1 / COARSE_FACTOR).slices]
            pixel_counts[:] += np.multiply(count_classes(coarse, FIBROSIS), tile.area / coarse.size)
        done_count, last_update_time = int(progress.done), monotonic()
        return replace(progress, estimate=sample.compute_estimate(done_count, pixel_counts.tolist()))

    yield Progress("Segmenting", 0, len(tiles), estimate=sample.compute_estimate())
    return (yield from map_progress(job, add_estimate))
