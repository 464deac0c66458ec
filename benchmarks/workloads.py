"""The features that breadth.py times. Each function runs its setup untimed, and returns the feature's seconds."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from measuring import decode_images, measure_call
from shapely import Point

from napari_noisyseg import api
from napari_noisyseg.classes import TRICHROME_CLASSES
from napari_noisyseg.labels.annotations import Annotations
from napari_noisyseg.measurements.compartments import Compartments
from napari_noisyseg.models.model import load_model
from napari_noisyseg.pipeline.measurement import measure_prediction
from napari_noisyseg.progress import Progress, run_to_completion
from napari_noisyseg.registry import METHODS
from napari_noisyseg.shapes.shape import Shape
from napari_noisyseg.slides.opening import open_slide


class BenchmarkInput(NamedTuple):
    title: str
    path: Path  # An image, or a directory of images.
    boxes: tuple[Shape, ...] = ()

    @property
    def files(self) -> list[Path]:
        return sorted(self.path.iterdir()) if self.path.is_dir() else [self.path]

    def get_sibling_path(self, suffix: str) -> Path:
        """Return `path` with its extensions replaced by `suffix`."""
        return self.path.with_name(f"{self.path.name.partition('.')[0]}{suffix}")


def _measure_seconds(function: Callable[[], object]) -> float:
    return measure_call(function)[0]


def run_or_fail(images: str | Path, output_directory: str | Path, **options: Any) -> None:
    """Run on `images`, and raise `RuntimeError` if any fails, which would otherwise be timed as a fast run."""
    if failed := api.run(images, output_directory, **options).failed:
        raise RuntimeError(failed[0]["status"])


def measure_decoding(source: BenchmarkInput, suffix: str = "") -> float:
    return _measure_seconds(lambda: decode_images([source.get_sibling_path(suffix)] if suffix else source.files))


def measure_opening(source: BenchmarkInput) -> float:
    return _measure_seconds(lambda: [open_slide(path) for path in source.files])


def measure_training(source: BenchmarkInput, method: str, model_path: Path | None = None) -> float:
    start = time.perf_counter()
    images = [api.annotate(source.path, boxes=source.boxes)] if METHODS[method].kind == "regression" else source.files
    model = api.train(images, method=method, device="cpu")
    seconds = time.perf_counter() - start
    if model_path:
        model.save(model_path)
    return seconds


def measure_segmentation(source: BenchmarkInput, model: Path) -> float:
    return _measure_seconds(lambda: api.segment(source.path, model, device="cpu"))


def measure_export(source: BenchmarkInput, suffix: str) -> float:
    segmentation = api.segment(source.path, method="stain")
    return _measure_seconds(lambda: segmentation.save_mask(source.get_sibling_path(f"-mask{suffix}")))


def measure_regions(source: BenchmarkInput) -> float:
    segmentation = api.segment(source.path, method="stain")
    height, width = segmentation.mask.shape
    discs = [
        Shape(Point(x * width, y * height).buffer(min(height, width) / 10), name=f"{x}, {y}")
        for x in (0.4, 0.6)
        for y in (0.4, 0.6)
    ]
    annotations = api.annotate(source.path, regions=discs).annotations
    job = measure_prediction(segmentation.prediction, segmentation.model, annotations, compartments=Compartments())
    return _measure_seconds(lambda: run_to_completion(job))


def measure_compartments(source: BenchmarkInput, name: str) -> float:
    """Time detecting and measuring the compartment `name`: `trim`, `vessels` or `sections`."""
    segmentation = api.segment(source.path, method="stain", pixel_size=0.5)
    compartments = Compartments(trim=20) if name == "trim" else Compartments(**{name: True})
    job = measure_prediction(segmentation.prediction, segmentation.model, Annotations(), compartments=compartments)
    return _measure_seconds(lambda: run_to_completion(job))


def measure_estimate(source: BenchmarkInput) -> float:
    return _measure_seconds(lambda: api.estimate(source.path))


def measure_fat_detection(source: BenchmarkInput) -> float:
    return _measure_seconds(lambda: api.segment(source.path, method="stain", classes=[*TRICHROME_CLASSES, "fat"]))


def measure_study(source: BenchmarkInput, model: Path) -> float:
    """Time a run with overlays and a sheet of two groups, which writes every table and figure."""
    lines = [f"{path.name},{index // 2},{index // 2 % 2}\n" for index, path in enumerate(source.files)]
    (sheet := source.get_sibling_path("-sheet.csv")).write_text("".join(["image,subject,group\n", *lines]))
    output_directory = source.get_sibling_path("-study")
    return _measure_seconds(lambda: run_or_fail(source.path, output_directory, model=model, sheet=sheet, overlays=True))


def measure_point_sampling(source: BenchmarkInput) -> float:
    """Time a study's point count up to its first question. It requires `measure_study` to have run."""

    def stop(_: object) -> None:
        end_times.append(time.perf_counter())
        raise KeyboardInterrupt

    start, end_times = time.perf_counter(), list[float]()
    with suppress(KeyboardInterrupt):
        api.count_points(source.get_sibling_path("-study"), stop)
    return end_times[0] - start


def measure_review_maps(source: BenchmarkInput, model: Path) -> float:
    """Time the review maps of one view, as in the panel."""
    slide, loaded_model = open_slide(source.path), load_model(model)
    view = tuple(slice(max(size // 2 - 512, 0), size // 2 + 512) for size in slide.shape)
    rgb = np.asarray(slide.levels[0][view])
    profile = api.segment(rgb, method="stain").prediction.reader.analysis.stain_statistics.profile
    return _measure_seconds(lambda: loaded_model.compute_maps(rgb, profile, dtype=np.float16))


def measure_run(
    source: BenchmarkInput, model: Path, suffix: str = "-run", progress: Callable[[Progress], object] | None = None
) -> float:
    output_directory, options = source.get_sibling_path(suffix), {"model": model, "device": "cpu", "progress": progress}
    return _measure_seconds(lambda: run_or_fail(source.path, output_directory, **options))


def measure_report(source: BenchmarkInput, model: Path) -> float:
    """Time the report stage of a finished run. It requires `measure_run` to have run."""
    start_times: dict[str, float] = {}
    measure_run(source, model, progress=lambda progress: start_times.setdefault(progress.stage, time.perf_counter()))
    return time.perf_counter() - start_times["Writing the report"]


def measure_resumed_run(source: BenchmarkInput, model: Path) -> float:
    def interrupt(progress: Progress) -> None:
        if progress.stage == "Segmenting" and progress.done >= progress.total / 2:
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        measure_run(source, model, "-cut", interrupt)
    return measure_run(source, model, "-cut")
