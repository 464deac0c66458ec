"""Gao's Table 2: two Gaussian classes, with a fifth of the negatives labelled positive."""

from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
import torch

from napari_noisyseg.arrays import Array
from napari_noisyseg.measurements.scores import compare
from napari_noisyseg.papers.published import GAUSSIAN_SCORES, METRIC_NAMES
from napari_noisyseg.papers.size import ExperimentSize
from napari_noisyseg.papers.table import Cell, MeanSd, Table
from napari_noisyseg.training.logistic_fit import fit_logistic

# The paper gives no means or covariances. These overlap by about 2%, as its best rows suggest.
_NEGATIVE = ((0, 0), ((1, 0.4), (0.4, 1)))
_POSITIVE = ((3, 3), ((1.5, -0.3), (-0.3, 0.8)))
_FLIP_PROBABILITY = 0.2


def run_gaussians(size: ExperimentSize, report: Callable[[str], object]) -> Iterator[Table]:
    """Yield the scores of each logistic fit over `size.seeds` seeds. `report` receives status messages."""
    report("Two Gaussians")
    trials = defaultdict(list)
    for seed in range(size.seeds):
        rng = np.random.default_rng(seed)
        (points, clean), (test, truth) = _sample_points(rng, 500), _sample_points(rng, 5000)
        noisy = clean | (rng.random(len(clean)) < _FLIP_PROBABILITY)
        for name, labels in {"LR on the truth": clean, **dict.fromkeys(GAUSSIAN_SCORES, noisy)}.items():
            fit = fit_logistic(points, torch.from_numpy(labels), 2, robust=name.startswith("r"), sparse="SLR" in name)
            predicted = fit.compute_logits(test).argmax(1).numpy()
            scores = compare(predicted[None] + 1, truth[None] + 1, ("negative", "positive"))
            trials[name].append([scores[f"positive_{metric.lower()}"] for metric in METRIC_NAMES])
    rows: dict[str, list[Cell]] = {}
    for name, trial in trials.items():
        rows[name] = [MeanSd(float(values.mean()), float(values.std(ddof=1))) for values in np.array(trial).T]
        rows[name] += [MeanSd(*pair) for pair in GAUSSIAN_SCORES.get(name, ())] or [None] * len(METRIC_NAMES)
    columns = [*METRIC_NAMES, *(f"{metric}, published" for metric in METRIC_NAMES)]
    yield Table(f"Gao's Table 2: mean ± SD of {size.seeds} seeds", columns, rows, digits=4)


def _sample_points(rng: np.random.Generator, count: int) -> tuple[torch.Tensor, Array]:
    points = np.concatenate([rng.multivariate_normal(mean, cov, count) for mean, cov in (_NEGATIVE, _POSITIVE)])
    return torch.from_numpy(points).float(), np.repeat([0, 1], count)
