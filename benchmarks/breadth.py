"""Time and peak memory of every feature, through the API and the command, from one tile to 5 gigapixels.

Run as `python benchmarks/breadth.py [SECTION ...]`. Each measurement has a process of its own. Times through the
API leave out starting Python and importing the package; those of the command include them. Memory through the
API leaves out library code that the feature never touches, so compare it with that of decoding alone.
"""

import argparse
import multiprocessing
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cached_property
from math import pi, sqrt
from os import getpid
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import workloads
from markdown_tables import describe_hardware, format_number, print_table
from measuring import Cost, measure_peak_gigabytes, run_process
from PIL import Image
from shapely.affinity import translate
from workloads import BenchmarkInput

from napari_noisyseg.classes import TRICHROME_CLASSES
from napari_noisyseg.masks.writing import MASK_SUFFIXES, MAX_MEGAPIXELS
from napari_noisyseg.registry import METHODS, SOURCES
from napari_noisyseg.shapes.shape import Shape
from napari_noisyseg.simulation.boxes import rough_boxes
from napari_noisyseg.simulation.samples import sample_tissue
from napari_noisyseg.simulation.whole_slide import write_whole_slide
from napari_noisyseg.tiling import Window

TILE_SIDE = 472
TISSUE_FRACTION = 0.15

type Benchmark = Callable[[BenchmarkInput], Cost | None]
type Feature = tuple[str, Benchmark]

# The fork server preloads the package, which saves a second or two per measurement.
_PROCESS_CONTEXT = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
_PROCESS_CONTEXT.set_forkserver_preload(["napari_noisyseg.api"])


def wrap_api_call(function: Callable[..., float], *arguments: Any) -> Callable[[BenchmarkInput], Cost]:
    def run_benchmark(source: BenchmarkInput) -> Cost:
        with ProcessPoolExecutor(1, _PROCESS_CONTEXT) as pool:
            pid, seconds = pool.submit(getpid).result(), pool.submit(function, source, *arguments)
            peak = measure_peak_gigabytes(pid, lambda: not seconds.done())
            return Cost(seconds.result(), peak)

    return run_benchmark


def wrap_command(output_suffix: str, *options: object) -> Benchmark:
    start = [sys.executable, "-c", "from napari_noisyseg.cli import main; main()", "run", "--device", "cpu"]
    return lambda source: run_process([*start, source.path, "--out", source.get_sibling_path(output_suffix), *options])


def skip_other_inputs(selected_input: BenchmarkInput, benchmark: Benchmark) -> Benchmark:
    return lambda source: benchmark(source) if source is selected_input else None


def print_section(
    heading: str, note: str, inputs: Sequence[BenchmarkInput], features: Iterable[Feature], *, show_scaling: bool
) -> None:
    """Print a table of `features` by `inputs`. `show_scaling` adds the last input's cost over the one before it.

    That input is ten times as large, so linear time gives 10 and constant memory gives 1.
    """
    print(f"### {heading}\n\n{note}\n")
    header = [name for source in inputs for name in (f"{source.title}: s", "÷ decoding", "GB")]
    baselines = [wrap_api_call(workloads.measure_decoding)(source) for source in inputs]

    def build_row(title: str, costs: Sequence[Cost | None]) -> list[float | str | None]:
        cells: list[float | str | None] = [title]
        for cost, baseline in zip(costs, baselines, strict=True):
            cells += [cost.seconds, cost.seconds / baseline.seconds, cost.gigabytes] if cost else [None] * 3
        if show_scaling and (small := costs[-2]) and (large := costs[-1]):
            cells += [large.seconds / small.seconds, large.gigabytes / small.gigabytes]
        return cells

    def iter_rows() -> Iterator[list[float | str | None]]:
        yield build_row("Decoding alone", baselines)
        for title, benchmark in features:
            yield build_row(title, [benchmark(source) for source in inputs])

    print_table(["Feature", *header, *["Time at 10×", "Memory at 10×"] * show_scaling], iter_rows())


class BenchmarkSuite:
    def __init__(self, directory: Path, shrink_factor: float) -> None:
        self.directory, self.shrink_factor = directory, shrink_factor

    @cached_property
    def tile(self) -> BenchmarkInput:
        tissue, path = sample_tissue((TILE_SIDE, TILE_SIDE)), self.directory / "tile.png"
        Image.fromarray(tissue.rgb).save(path)
        return BenchmarkInput(f"{TILE_SIDE}² tile", path, tuple(rough_boxes(tissue.truth, TRICHROME_CLASSES)))

    def create_tile_directory(self, count: int) -> BenchmarkInput:
        count = max(round(count / self.shrink_factor), 2)
        path = self.directory / f"folder-{count}"
        path.mkdir()
        files = [self.directory / f"sample-{seed}.png" for seed in range(5)]
        for seed, file in enumerate(files):
            if not file.exists():
                Image.fromarray(sample_tissue((TILE_SIDE, TILE_SIDE), seed=seed).rgb).save(file)
        for index in range(count):
            (path / f"{index}.png").write_bytes(files[index % len(files)].read_bytes())
        return BenchmarkInput(f"{count} tiles", path, self.tile.boxes)

    def create_slide(self, megapixels: float, tissue_fraction: float = TISSUE_FRACTION) -> BenchmarkInput:
        side = round(sqrt(megapixels * 1e6 / self.shrink_factor))
        path = self.directory / f"slide-{side}.ome.tif"
        radius = 1.5 if tissue_fraction == 1 else sqrt(4 * tissue_fraction / pi)
        corner = max(side // 2 - 384, 0)
        centre = Window(corner, corner, side - corner, side - corner)
        truth = write_whole_slide(path, (side, side), radius=radius).compute_truth(centre)
        boxes = [
            Shape(translate(box.geometry, corner, corner), box.label) for box in rough_boxes(truth, TRICHROME_CLASSES)
        ]
        return BenchmarkInput(f"{format_number(side**2 / 1e6)} Mpx", path, tuple(boxes))

    @cached_property
    def default_slide(self) -> BenchmarkInput:
        return self.create_slide(500)

    def get_model_path(self, method: str) -> Path:
        return self.directory / f"{method}.safetensors"

    def ensure_model(self, method: str) -> Path:
        """Return the path of the model for `method`, training it on the tile if it does not exist."""
        if not self.get_model_path(method).exists():
            wrap_api_call(workloads.measure_training, method, self.get_model_path(method))(self.tile)
        return self.get_model_path(method)

    def run_formats(self) -> None:
        from file_formats import WRITERS

        inputs, field = list[BenchmarkInput](), np.array(Image.open(self.tile.path))
        for side in (TILE_SIDE, *(round(sqrt(pixels / self.shrink_factor)) for pixels in (4e6, 40e6))):
            rgb = np.pad(field, [(0, side), (0, side), (0, 0)], "symmetric")[:side, :side]
            inputs.append(BenchmarkInput(f"{side}²", self.directory / f"format-{len(inputs)}.ome.tif"))
            for suffix, write in WRITERS.values():
                write(inputs[-1].get_sibling_path(suffix), rgb)
        features = [(name, wrap_api_call(workloads.measure_decoding, suffix)) for name, (suffix, _) in WRITERS.items()]
        note = "Opening a file and reading every pixel, with its reader's import. The baseline is JPEG OME-TIFF."
        print_section("Formats", note, inputs, features[1:], show_scaling=True)

    def run_methods(self) -> None:
        def iter_features() -> Iterator[Feature]:
            for method, entry in METHODS.items():
                name = entry.title
                if method not in SOURCES:
                    train = wrap_api_call(workloads.measure_training, method, self.get_model_path(method))
                    yield f"Train {name}", skip_other_inputs(self.tile, train)
                yield (f"Segment with {name}", wrap_api_call(workloads.measure_segmentation, self.ensure_model(method)))
                yield (f"Command: run a saved {name}", wrap_command(f"-{method}", "--model", self.ensure_model(method)))

        note = (
            f"Regressions learn from rough boxes, networks from the sources. The slide is {TISSUE_FRACTION:.0%} tissue."
        )
        print_section("Methods and sources", note, [self.tile, self.default_slide], iter_features(), show_scaling=False)

    def iter_export_features(self, formats: Iterable[str]) -> Iterator[Feature]:
        for name in formats:
            yield f"Export {name}", wrap_api_call(workloads.measure_export, MASK_SUFFIXES[name])
            yield (f"Command: unmixing to {name}", wrap_command(f"-{name}", "--method", "stain", "--masks", name))
        yield "Measure four regions", wrap_api_call(workloads.measure_regions)
        for name, title in (("trim", "Trim the rim"), ("vessels", "Find vessels"), ("sections", "Find sections")):
            yield title, wrap_api_call(workloads.measure_compartments, name)
        yield "Segment with unmixing and fat", wrap_api_call(workloads.measure_fat_detection)
        yield "Estimate", wrap_api_call(workloads.measure_estimate)
        yield "Review maps of one view", wrap_api_call(workloads.measure_review_maps, self.ensure_model("antn"))

    def run_exports(self) -> None:
        note = "All tissue. The masks are unmixing's, whose speckle is the hardest to compress and to outline."
        inputs = [self.tile, self.create_slide(1, tissue_fraction=1), self.create_slide(10, tissue_fraction=1)]
        features = self.iter_export_features(MASK_SUFFIXES)
        print_section("Exports, regions and review maps", note, inputs, features, show_scaling=True)

    def iter_run_features(self) -> Iterator[Feature]:
        model = self.ensure_model("antn")
        yield "Open", wrap_api_call(workloads.measure_opening)
        yield "Train ANTN", wrap_api_call(workloads.measure_training, "antn")
        yield "Run a saved ANTN", wrap_api_call(workloads.measure_run, model)
        yield "Resume a finished run", wrap_api_call(workloads.measure_run, model)
        yield "Report and tables", wrap_api_call(workloads.measure_report, model)
        yield "Run with a sheet and overlays", wrap_api_call(workloads.measure_study, model)
        yield "Draw a study's points", wrap_api_call(workloads.measure_point_sampling)
        yield "Command: run a saved ANTN", wrap_command("-command", "--model", model)
        yield "Command: resume a finished run", wrap_command("-command", "--model", model)

        def run_with_sheet(source: BenchmarkInput) -> Cost | None:
            options = ("--model", model, "--overlays", "--sheet", source.get_sibling_path("-sheet.csv"))
            return wrap_command("-overlays", *options)(source)

        yield "Command: with a sheet and overlays", run_with_sheet
        parts = ("--pixel-size", 0.5, "--trim", 20, "--vessels", "--sections")
        yield "Command: with the rim, vessels and sections", wrap_command("-parts", "--model", model, *parts)
        fat = ("--classes", ",".join([*TRICHROME_CLASSES, "fat", "blood"]))
        yield "Command: unmixing with fat and blood", wrap_command("-fat", "--method", "stain", *fat)
        yield "Command: run unmixing", wrap_command("-unmixing", "--method", "stain")

    def run_directories(self) -> None:
        halfway = wrap_api_call(workloads.measure_resumed_run, self.ensure_model("antn"))
        features = [
            *self.iter_run_features(),
            ("Resume a run stopped halfway", lambda source: halfway(source) if source.path.is_dir() else None),
            ("Command: train ANTN and run", skip_other_inputs(self.tile, wrap_command("-click"))),
        ]
        inputs = [self.tile, self.create_tile_directory(50), self.create_tile_directory(500)]
        print_section("Folders", "PNG tiles in, PNG masks out.", inputs, features, show_scaling=True)

    def run_slides(self) -> None:
        features = [
            *self.iter_run_features(),
            ("Train rLR", wrap_api_call(workloads.measure_training, "rlr")),
            ("Segment with rLR", wrap_api_call(workloads.measure_segmentation, self.ensure_model("rlr"))),
            *self.iter_export_features(name for name in MASK_SUFFIXES if name not in MAX_MEGAPIXELS),
        ]
        note = (
            f"JPEG pyramids, {TISSUE_FRACTION:.0%} tissue. Decoding alone reads the glass too, which segmenting skips."
        )
        print_section("Whole slides", note, [self.default_slide, self.create_slide(5000)], features, show_scaling=True)


SECTIONS = {
    "formats": BenchmarkSuite.run_formats,
    "methods": BenchmarkSuite.run_methods,
    "exports": BenchmarkSuite.run_exports,
    "folders": BenchmarkSuite.run_directories,
    "slides": BenchmarkSuite.run_slides,
}


def parse_choices(description: str, noun: str, choices: Sequence[str]) -> tuple[list[str], float]:
    """Return the distinct `choices` on the command line (default all), and the factor by which to shrink inputs."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", metavar=noun.upper(), help=f"any of {', '.join(choices)}; default all")
    parser.add_argument("--shrink", type=float, default=1, metavar="N", help="make the inputs N times smaller")
    options = parser.parse_args()
    if unknown := set(options.names) - set(choices):
        parser.error(f"no such {noun}: {', '.join(sorted(unknown))}")
    return list(dict.fromkeys(options.names or choices)), options.shrink


def main() -> None:
    sections, shrink_factor = parse_choices(__doc__, "section", list(SECTIONS))
    print(describe_hardware(), "Only the command's times include starting Python.", end="\n\n")
    with TemporaryDirectory() as directory:
        suite = BenchmarkSuite(Path(directory), shrink_factor)
        for section in sections:
            SECTIONS[section](suite)


if __name__ == "__main__":
    main()
