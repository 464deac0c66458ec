"""The thesis's section 3.2: Table 3.1, the transition matrices of Figure 3.4 and the ratios of Figure 3.2."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from napari_noisyseg.api import annotate, segment, train
from napari_noisyseg.arrays import Array, Labels
from napari_noisyseg.measurements.scores import compute_confusion_matrix
from napari_noisyseg.models.model import Model
from napari_noisyseg.papers.published import CIRCLE_ACCURACY
from napari_noisyseg.papers.size import ExperimentSize
from napari_noisyseg.papers.table import Cell, Table
from napari_noisyseg.progress import Progress
from napari_noisyseg.simulation.circles import CIRCLE_CLASSES, CircleImage, generate_circle_image

_SQUARE_WIDTHS = (5, 11)
_SOURCES = {"eroded": CircleImage.erode_labels, "dilated": CircleImage.dilate_labels}
_BOTH_SOURCES = tuple(_SOURCES)
_COLUMNS = {
    "U-Net, eroded": ("unet", ("eroded",)),
    "U-Net, dilated": ("unet", ("dilated",)),
    "U-Net, both": ("unet", _BOTH_SOURCES),
    "NTN, eroded": ("ntn", ("eroded",)),
    "NTN, dilated": ("ntn", ("dilated",)),
    "ANTN": ("antn", _BOTH_SOURCES),
}


def run_circles(size: ExperimentSize, report: Callable[[str], object]) -> Iterator[Table]:
    """Yield the accuracy, transition and clean-label ratio tables at `size`. `report` receives status messages."""
    rng = np.random.default_rng(0)
    training = [generate_circle_image(rng, size.side) for _ in range(size.training_circles)]
    test = [generate_circle_image(rng, size.side) for _ in range(size.test_circles)]
    accuracies: dict[str, Sequence[Cell]] = {"Published, 5×5": CIRCLE_ACCURACY}
    matrices: dict[str, Sequence[Cell]] = {}
    ratios: dict[str, Sequence[Cell]] = {}
    for width in _SQUARE_WIDTHS:
        square, models = f"{width}×{width}", {}
        noisy_masks = ([corrupt(image, width) for image in test] for corrupt in _SOURCES.values())
        label_accuracies = [_compute_accuracy(_sum_confusion_matrices(masks, test)) for masks in noisy_masks]
        accuracies[f"The labels, {square}"] = [*label_accuracies, None, *label_accuracies, None]
        for column, (method, sources) in _COLUMNS.items():
            report(f"Circles, {square}: {column}")
            models[column] = _train_model(training, width, sources, method=method, steps=size.steps)
        accuracies[f"Our recipe, {square}"] = [_evaluate_model(model, test) for model in models.values()]
        thesis_models = []
        if size.thesis_steps:
            report(f"Circles, {square}: ANTN by the thesis's recipe")
            stages = _train_thesis_stages(training, width, size.thesis_steps)
            thesis_models.append(stages["ANTN"])
            name = f"Thesis's recipe, {size.thesis_steps} steps, {square}"
            scores = {column: _evaluate_model(model, test) for column, model in stages.items()}
            accuracies[name] = list(map(scores.get, _COLUMNS))
        for source, corrupt in _SOURCES.items():
            counts = _sum_confusion_matrices([corrupt(image, width) for image in training], training)
            noise_models = [models[f"NTN, {source}"], models["ANTN"], *thesis_models]
            learned = [model.card.mean_transitions[source] for model in noise_models]
            matrices |= _build_matrix_rows(f"{square} {source}", counts, learned)
            true_ratio = float(counts.trace() / (counts.sum() - counts.trace()))
            ratios[f"{square} {source}"] = [true_ratio, *(model.card.clean_ratios[source] for model in noise_models)]

    yield Table("Table 3.1: accuracy on the circles, %", list(_COLUMNS), accuracies)
    columns = ["True", "NTN", "ANTN", *(["ANTN, thesis's recipe"] if size.thesis_steps else [])]
    yield Table(f"Mean transitions: the chance of the labels {', '.join(CIRCLE_CLASSES)}", columns, matrices)
    yield Table("Clean-label ratio: right labels for each wrong one", columns, ratios)


def _train_model(images: Sequence[CircleImage], width: int, sources: Sequence[str], **settings: Any) -> Model:
    cases = [annotate(image.rgb, labels={name: _SOURCES[name](image, width) for name in sources}) for image in images]
    return train(cases, classes=CIRCLE_CLASSES, **settings)


def _train_thesis_stages(images: Sequence[CircleImage], width: int, steps: int) -> dict[str, Model]:
    """Return models by column. As in the thesis, the U-Net on both sources is ANTN's clean network after stage 1."""
    stages = {}

    def store_preview(progress: Progress) -> None:
        # The clean network is frozen from 20% to 60% of the steps, so all previews in that range are equal.
        if isinstance(progress.partial, Model) and 0.2 <= progress.done / progress.total <= 0.6:
            stages["U-Net, both"] = progress.partial

    stages["ANTN"] = _train_model(images, width, _BOTH_SOURCES, recipe="thesis", steps=steps, progress=store_preview)
    return stages


def _sum_confusion_matrices(masks: Sequence[Labels], images: Sequence[CircleImage]) -> Array:
    pairs = zip(masks, images, strict=True)
    matrices = [compute_confusion_matrix(mask, image.truth, len(CIRCLE_CLASSES)) for mask, image in pairs]
    return np.asarray(np.sum(matrices, 0))


def _compute_accuracy(counts: Array) -> float:
    return float(100 * counts.trace() / counts.sum())


def _evaluate_model(model: Model, images: Sequence[CircleImage]) -> float:
    masks = [segment(image.rgb, model).mask[:, :] for image in images]
    return _compute_accuracy(_sum_confusion_matrices(masks, images))


def _build_matrix_rows(name: str, counts: Array, learned: Sequence[list[list[float]]]) -> Mapping[str, Sequence[Cell]]:
    true = (counts / counts.sum(1, keepdims=True)).tolist()
    return {
        f"{name}, truly {colour}": [matrix[row] for matrix in (true, *learned)]
        for row, colour in enumerate(CIRCLE_CLASSES)
    }
