import numpy as np
import pytest
import shapely
from scipy.stats import binom

import napari_noisyseg as ns
from napari_noisyseg.masks.pyramid import MASK_TILE_SIZE
from napari_noisyseg.pipeline import estimation
from napari_noisyseg.pipeline.segmentation import segment_image
from napari_noisyseg.progress import run_to_completion


def compute_true_percent(labels):
    return 100 * np.sum(labels == 2) / np.sum(labels < 3)


def make_block_labels(seed, shape, block_size):
    labels = np.random.default_rng(seed).choice([1, 2, 3], shape, p=[0.6, 0.2, 0.2])
    return labels.repeat(block_size, 0).repeat(block_size, 1)


def test_small_image_is_estimated_whole_without_training(tissue, monkeypatch):
    monkeypatch.setattr("napari_noisyseg.pipeline.training.train_network", None)
    estimate = ns.estimate(tissue.rgb)
    assert estimate.low == estimate.high == pytest.approx(tissue.fibrosis_percent, abs=1.5)


def test_estimate_omits_exclusions(tissue):
    image = ns.annotate(tissue.rgb, regions=[ns.Shape(shapely.box(150, 0, 384, 384), "exclude")])
    assert ns.estimate(image).fibrosis_percent == pytest.approx(compute_true_percent(tissue.truth[:, :150]), abs=1.5)


def test_blank_image_has_no_estimate():
    assert ns.estimate(np.full((300, 300, 3), 235, np.uint8)).fibrosis_percent is None


def test_estimate_rejects_training_options(tissue):
    with pytest.raises(ns.NoisysegError, match="steps"):
        ns.estimate(tissue.rgb, steps=5)


@pytest.mark.parametrize("done_tile_count", [0, 5, 9])
def test_interval_coverage_is_95_percent(done_tile_count):
    rng, trial_count, covered_count = np.random.default_rng(0), 2000, 0
    sampled_indices = np.linspace(2, 997, 224).astype(int)
    for _ in range(trial_count):
        fractions = rng.beta(1, 4, 1000)
        counts = rng.uniform(0, 16_000, (1000, 1)) * np.column_stack([1 - fractions, fractions])
        tile_indices = rng.integers(0, 10, 1000)
        origins = np.outer(tile_indices, (0, MASK_TILE_SIZE))
        shape = MASK_TILE_SIZE, 10 * MASK_TILE_SIZE
        sample = estimation.SlideSample(shape, origins, sampled_indices, counts[sampled_indices], ())
        estimate = sample.compute_estimate(done_tile_count, counts[tile_indices < done_tile_count].sum(0))
        covered_count += estimate.low <= 100 * counts[:, 1].sum() / counts.sum() <= estimate.high
    # The slides are independent, so the count is binomial. A true 95% interval passes with probability 0.99.
    min_count, max_count = binom.interval(0.99, trial_count, 0.95)
    assert min_count <= covered_count <= max_count


@pytest.mark.parametrize("seed", range(3))
def test_overview_ordering_narrows_interval(make_flat_image, seed, monkeypatch):
    monkeypatch.setattr(estimation, "_MIN_TISSUE_SQUARES", 48)
    # The blocks differ so much that a simple random sample of the same size gives an interval over 15 points wide.
    labels = make_block_labels(seed, (14, 14), 256)
    image = ns.annotate(make_flat_image(labels))
    model = ns.train(image, method="stain", stain="masson")
    sample = run_to_completion(estimation.sample_slide(image, model, model.card.settings))
    estimate = sample.compute_estimate()
    assert len(sample.sampled_indices) < 0.7 * len(sample.cell_origins)
    assert estimate.high - estimate.low < 6
    assert estimate.low <= compute_true_percent(labels) <= estimate.high


def test_interval_contains_result_and_narrows_during_segmentation(make_flat_image, monkeypatch):
    monkeypatch.setattr(estimation, "_UPDATE_INTERVAL_SECONDS", -1)
    labels = make_block_labels(0, (30, 40), 100)
    labels[:, 3000:] = 3
    image = ns.annotate(make_flat_image(labels))
    model = ns.train(image, method="stain", stain="masson")
    sample, records = run_to_completion(estimation.sample_slide(image, model, model.card.settings)), []
    job = estimation.attach_estimates(segment_image(image, model, model.card.settings), sample)
    run_to_completion(job, records.append)
    estimates, expected = [record.estimate for record in records if record.estimate], compute_true_percent(labels)
    assert sample.squares_per_cell == 4
    assert len(sample.cell_origins) < 0.85 * labels.size / 256**2
    # Finished tiles are counted on a coarse level of the mask, which adds an error that the interval omits.
    miss_count = sum(not estimate.low - 0.2 <= expected <= estimate.high + 0.2 for estimate in estimates)
    assert miss_count <= np.ceil(binom.mean(len(estimates), 1 - 0.95))
    first_width, middle_width, last_width = (estimates[index].high - estimates[index].low for index in (0, 7, -1))
    assert first_width > 1.2 * middle_width > 0
    assert last_width == 0
