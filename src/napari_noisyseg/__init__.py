"""Measure fibrosis in trichrome slides from noisy labels."""

# The command and napari must start without importing torch.
__lazy_modules__ = [
    "napari_noisyseg.api",
    "napari_noisyseg.errors",
    "napari_noisyseg.measurements.scores",
    "napari_noisyseg.models.model",
    "napari_noisyseg.pipeline.estimation",
    "napari_noisyseg.project.counting",
    "napari_noisyseg.project.study",
    "napari_noisyseg.segmentation",
    "napari_noisyseg.settings",
    "napari_noisyseg.shapes.shape",
    "napari_noisyseg.simulation.samples",
    "napari_noisyseg.slides.opening",
]

from napari_noisyseg.api import Choices, annotate, count_points, estimate, go_back, history, relink, run, segment, train
from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.measurements.scores import compare, unsupervised_score
from napari_noisyseg.models.model import Model, load_model
from napari_noisyseg.pipeline.estimation import Estimate
from napari_noisyseg.project.counting import Question
from napari_noisyseg.project.study import Study
from napari_noisyseg.segmentation import Segmentation
from napari_noisyseg.settings import Settings
from napari_noisyseg.shapes.shape import Shape
from napari_noisyseg.simulation.samples import sample_tissue
from napari_noisyseg.slides.opening import open_slide

__all__ = [
    "Choices",
    "Estimate",
    "Model",
    "NoisysegError",
    "Question",
    "Segmentation",
    "Settings",
    "Shape",
    "Study",
    "annotate",
    "compare",
    "count_points",
    "estimate",
    "go_back",
    "history",
    "load_model",
    "open_slide",
    "relink",
    "run",
    "sample_tissue",
    "segment",
    "train",
    "unsupervised_score",
]
