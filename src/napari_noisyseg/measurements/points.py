"""The blind point count: a stratified sample of a mask corrects its fibrosis percent and gives an interval."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from napari_noisyseg.arrays import Array, Labels, Sliceable
from napari_noisyseg.classes import FIBROSIS, PARENCHYMA
from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.masks.pyramid import COARSE_FACTOR, MASK_TILE_SIZE
from napari_noisyseg.tiling import Window

SKIPPED = 0
TARGET_HALF_WIDTH = 2.0  # Percentage points.
MIN_POINTS = 200  # A smaller sample that happens to have no errors would end the count with too narrow an interval.
_POSTERIOR_DRAW_COUNT = 20_000  # A limit's simulation error is then about 1% of the interval's half-width.
_PRIOR_COUNT = 0.25  # Pseudo-count per answer and stratum. Tuned with benchmarks/point_count.py.
_MIN_STRATUM_FRACTION = 0.001  # Of the tissue. A smaller stratum cannot change the result by 0.1 point.


@dataclass(frozen=True)
class Point:
    row: int
    column: int
    predicted: int
    named: int | None = None  # The pathologist's class id, or `SKIPPED`. Points without a class are ignored.
    probability: float = 0  # In a study's count, the probability that one draw selects this pixel.
    order: int = 0  # In a study's count, the index of the draw.


@dataclass(frozen=True)
class PointCount:
    """A sample stratified by one mask. It estimates the tissue, so it stays valid when the mask changes."""

    pixels: tuple[int, ...]  # Per class, in the sampled mask. Empty for an image's part of a study's count.
    points: tuple[Point, ...] = ()
    domain: str = ""  # Digest of the image and exclusions for which the count is valid. Empty if unknown.
    study: str = ""  # In a study's count, the digest of all sampled images.

    def is_valid_for(self, pixel_counts: tuple[int, ...], domain_digest: str) -> bool:
        """Return whether `domain_digest` matches or, if this count has no digest, whether `pixel_counts` match."""
        return self.domain == domain_digest if self.domain else self.pixels == pixel_counts


@dataclass(frozen=True)
class PointCountEstimate:
    percent: float  # Fibrosis, as a percentage of fibrosis + parenchyma.
    low: float
    high: float
    agreement: float  # Percentage of the measured area on which the pathologist would agree with the mask.
    point_count: int
    enough: bool


def compute_allocation(pixel_counts: Sequence[int]) -> Array:
    """Return the probability of sampling each predicted class, given its entry in `pixel_counts`."""
    areas = np.array(pixel_counts, float)
    if not (tissue_area := areas[:FIBROSIS].sum()):
        raise NoisysegError("This mask has no muscle or fibrosis, so there is nothing to count.")
    areas /= tissue_area
    # Neyman allocation (area × standard deviation) for errors that cover 3% of the tissue in each stratum.
    # It ignores the answers: adapting would undersample a stratum with few early errors, and bias the result.
    weights = np.sqrt(areas * np.minimum(0.03, areas / 4))
    weights[FIBROSIS:] *= 0.7  # Tissue missed there changes the ratio less than a swap of the tissue classes does.
    weights = np.maximum(weights / weights.sum(), 0.05 * (areas >= _MIN_STRATUM_FRACTION))
    return np.asarray(weights / weights.sum())


def sample_next_point(
    mask: Sliceable, coarse_labels: Labels, pixel_counts: Sequence[int], previous_points: Sequence[Point], seed: int
) -> Point:
    """Sample the point of `mask` that follows `previous_points`, deterministically for a given `seed`.

    `pixel_counts` is exact, from class 1. Each point's class is sampled independently, so the order reveals nothing.
    """
    rng = np.random.default_rng([seed, len(previous_points)])
    class_id = 1 + int(rng.choice(len(pixel_counts), p=compute_allocation(pixel_counts)))
    return sample_class_point(mask, coarse_labels, class_id, pixel_counts[class_id - 1], rng)


def sample_class_point(
    mask: Sliceable, coarse_labels: Labels, class_id: int, pixel_count: int, rng: np.random.Generator
) -> Point:
    """Sample uniformly from the `pixel_count` pixels of `class_id` in `mask`, of which `coarse_labels` is a sample."""
    tiles = list(Window.from_shape(mask.shape).iter_tiles(MASK_TILE_SIZE))
    bounds = _compute_upper_bounds(coarse_labels == class_id, pixel_count, tiles)
    # Rejection sampling: a tile is proposed by its bound and accepted by its true count, which makes every
    # pixel equally likely. The count then replaces the bound, so no tile is rejected twice.
    while bounds.any():
        index = rng.choice(len(tiles), p=bounds / bounds.sum())
        tile = tiles[index]
        positions = np.flatnonzero(np.asarray(mask[tile.slices]) == class_id)
        if rng.random() * bounds[index] < len(positions):
            row, column = divmod(int(rng.choice(positions)), tile.shape[1])
            return Point(tile.top + row, tile.left + column, class_id)
        bounds[index] = len(positions)
    raise NoisysegError(f"The mask has no pixel of class {class_id}, but {pixel_count:,} are stored. Measure it again.")


def _compute_upper_bounds(coarse_mask: Array, pixel_count: int, tiles: Sequence[Window]) -> Array:
    """Return a probabilistic upper bound on a class's pixels in each of `tiles`, from its boolean `coarse_mask`."""
    side = MASK_TILE_SIZE // COARSE_FACTOR
    bands = np.stack([coarse_mask[top : top + side].sum(0, np.uint8) for top in range(0, len(coarse_mask), side)])
    hits = np.add.reduceat(bands, np.arange(0, bands.shape[1], side), axis=1, dtype=float).ravel()

    def compute_bound(hit_count: Array) -> Array:
        return np.asarray((hit_count + 5 * np.sqrt(hit_count) + 16) * COARSE_FACTOR**2)

    areas = np.array([tile.area for tile in tiles], float)
    # A pattern that the sample misses still raises `pixel_count`, and then only the tile's area is a safe bound.
    return areas if pixel_count > compute_bound(hits.sum()) else np.minimum(compute_bound(hits), areas)


def estimate_percent_from_points(points: Sequence[Point], pixel_counts: Sequence[int]) -> PointCountEstimate | None:
    """Estimate fibrosis from `points` and each stratum's `pixel_counts`. None if a non-negligible one has no point."""
    class_count = len(pixel_counts)
    confusion = np.zeros((class_count, max([class_count, *(point.named or 0 for point in points)])))
    for point in points:
        if point.named:
            confusion[point.predicted - 1, point.named - 1] += 1
    return estimate_percent_from_confusion(confusion, pixel_counts)


def estimate_percent_from_confusion(confusion: Array, pixel_counts: Sequence[int]) -> PointCountEstimate | None:
    """Like `estimate_percent_from_points`, from `confusion`: point counts by (predicted, assigned) class."""
    areas, sample_sizes = np.array(pixel_counts, float), confusion.sum(axis=1)
    tissue_area = areas[:FIBROSIS].sum()
    if not tissue_area or (areas[sample_sizes == 0] >= _MIN_STRATUM_FRACTION * tissue_area).any():
        return None
    strata = np.flatnonzero(sample_sizes)
    areas, confusion = areas[strata], confusion[strata]
    fractions = confusion / confusion.sum(axis=1, keepdims=True)
    parenchyma, fibrosis = areas @ fractions[:, [PARENCHYMA - 1, FIBROSIS - 1]]
    if not parenchyma + fibrosis:
        return None
    percent = float(100 * fibrosis / (parenchyma + fibrosis))
    answer_counts = np.column_stack([confusion[:, :FIBROSIS], confusion[:, FIBROSIS:].sum(axis=1)])
    low, high = _compute_interval(areas, answer_counts + _PRIOR_COUNT)
    low, high = max(min(100 * low, percent), 0.0), min(max(100 * high, percent), 100.0)
    agreement = float(100 * areas @ fractions[np.arange(len(strata)), strata] / areas.sum())
    point_count = int(sample_sizes.sum())
    is_sufficient = point_count >= MIN_POINTS and high - low <= 2 * TARGET_HALF_WIDTH
    return PointCountEstimate(percent, low, high, agreement, point_count, is_sufficient)


def _compute_interval(areas: Array, concentrations: Array) -> tuple[float, float]:
    """Return the ratio's 95% interval, for Dirichlet `concentrations` of (parenchyma, fibrosis, other) per stratum."""
    # Simulated, since a linear approximation fails where a rare error in the glass could outweigh the tissue.
    rng = np.random.default_rng(0)
    draws = (area * rng.dirichlet(row, _POSTERIOR_DRAW_COUNT) for area, row in zip(areas, concentrations, strict=True))
    parenchyma, fibrosis, _ = reduce(np.add, draws).T
    low, high = np.quantile(fibrosis / (parenchyma + fibrosis), (0.025, 0.975))
    return float(low), float(high)
