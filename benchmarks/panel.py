"""Times every feature of the panel in a real window, with the longest stall of its event loop meanwhile.

Run as `python benchmarks/panel.py [INPUT ...]`, under xvfb-run where there is no display. Each input has a window,
and a process, of its own. With --shrink, training is cut short too.
"""

import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import shapely
from breadth import BenchmarkSuite, parse_choices
from markdown_tables import describe_hardware, format_number, print_table
from measuring import measure_peak_gigabytes
from qtpy.QtCore import QEventLoop, Qt, QTimer
from workloads import BenchmarkInput

from napari_noisyseg.gui.launch import freeze_gc, open_window
from napari_noisyseg.gui.layers.overlays import PREVIEW_LAYER, REVIEW_MAP_LAYER
from napari_noisyseg.masks.writing import MASK_SUFFIXES, MAX_MEGAPIXELS
from napari_noisyseg.shapes.shape import Shape
from napari_noisyseg.tiling import Window

INPUTS: dict[str, Callable[[BenchmarkSuite], BenchmarkInput]] = {
    "tile": lambda inputs: inputs.tile,
    "folder": lambda inputs: inputs.create_tile_directory(500),
    "slide": lambda inputs: inputs.create_slide(5000),
}


def measure_until(action: Callable[[], object], is_done: Callable[[], object]) -> tuple[float, float]:
    """Call `action`, and return the seconds until `is_done()` and the longest gap between ticks of a 5 ms timer."""
    loop, ticks = QEventLoop(), [perf_counter()]

    def record_tick() -> None:
        ticks.append(perf_counter())
        if is_done():
            loop.quit()

    timer = QTimer(interval=5, timerType=Qt.TimerType.PreciseTimer)
    timer.timeout.connect(record_tick)
    action()
    timer.start()
    loop.exec()
    timer.stop()
    return ticks[-1] - ticks[0], max(later - earlier for earlier, later in pairwise(ticks))


class PanelBenchmark:
    """A scripted session that uses every step of the panel."""

    def __init__(self, source: BenchmarkInput, is_brief: bool) -> None:
        os.environ["NOISYSEG_AUTOSAVE"] = str(source.get_sibling_path("-autosave"))
        self.source, self.results = source, dict[str, str]()
        self.viewer, self.panel = open_window()
        self.viewer.window.resize(1366, 730)
        freeze_gc(self.panel.session)
        self.session, self._pause_seconds = self.panel.session, 0 if is_brief else 0.6
        self.session.controller.update_settings(steps=5 if is_brief else None)
        self.wait_until_idle()

    def wait_until_idle(self) -> None:
        deadline = perf_counter() + self._pause_seconds
        measure_until(lambda: None, lambda: perf_counter() > deadline and self.session.is_idle)

    def measure(
        self,
        name: str,
        action: Callable[[], object],
        is_done: Callable[[], object] | None = None,
        *,
        start_time: float | None = None,
        wait: bool = True,
    ) -> None:
        """Record as `name` the time from `action` (or `start_time`) until `is_done()`, by default until no job runs."""
        state = self.session.state
        is_done = is_done or (lambda: not state.is_busy)
        seconds, stall = measure_until(lambda: self.session.run_action(action), lambda: state.has_error or is_done())
        if state.has_error:
            raise RuntimeError(f"{name}: {state.status_message}")
        seconds = seconds if start_time is None else perf_counter() - start_time
        self.results[name] = f"{seconds:.2f} ({1000 * stall:.0f})"
        print(self.source.title, name, self.results[name], sep=": ", file=sys.stderr)
        if wait:
            self.wait_until_idle()

    def set_shapes(self, **shapes: tuple[Shape, ...]) -> None:
        self.session.state.project.set_shapes(self.session.state.image, **shapes)
        self.session.drawing_presenter.show_annotations()

    def show_centre(self) -> tuple[int, int]:
        """Show up to 4 Mpx around the slide's centre, and return the centre as (x, y)."""
        height, width = self.session.state.image.slide.shape
        centre = Window(height // 2, width // 2, height // 2, width // 2)
        view = centre.expand(1000).clip_to(Window(0, 0, height, width))
        self.session.scene.frame.fit_camera_to_window(self.viewer, view)
        self.wait_until_idle()
        return width // 2, height // 2

    def run_first_result(self) -> None:
        session = self.session
        self.measure("Open, to the first picture", lambda: session.file_controller.open_paths([self.source.path]))
        state, start_time = session.state, perf_counter()
        self.measure(
            "One click to the first mask and number",
            self.panel.next_action_button.click,
            lambda: state.estimate and session.scene.is_visible(PREVIEW_LAYER),
            wait=False,
        )
        self.measure("The same click, to the result", lambda: None, start_time=start_time)
        if len(session.state.project.images) > 1:
            for name, offset in (("The next image, measured", 1), ("Back to a measured image", -1)):
                self.measure(name, partial(session.controller.show_adjacent_image, offset), lambda: session.is_idle)

    def run_review(self) -> None:
        session, presenter = self.session, self.session.review_presenter
        self.show_centre()
        self.measure("Show a source's labels", lambda: presenter.show_source("kmeans", True))
        presenter.show_source("kmeans", False)
        self.measure("A review map", lambda: presenter.select_map(kind="trust"), lambda: session.is_idle)
        session.scene.set_visible(REVIEW_MAP_LAYER, False)
        self.measure("The first doubtful tile", presenter.show_next_uncertain_tile, lambda: session.is_idle)

    def run_measurement(self) -> None:
        session = self.session
        disc = shapely.Point(self.show_centre()).buffer(min(min(session.state.image.slide.shape) // 4, 3000))
        regions = (
            Shape(disc, "", "region"),
            Shape(shapely.affinity.scale(disc, 0.2, 0.2, origin=disc.bounds[:2]), "exclude"),
        )
        for count, name in enumerate(("A region to the table", "An exclusion to the table"), 1):
            self.measure(
                name,
                partial(self.set_shapes, regions=regions[:count]),
                lambda: session.state.project.is_result_current(session.state.image),
            )
        state = session.state

        def is_measured() -> bool:
            return state.project.is_result_current(state.image) and session.is_idle

        if state.image.prediction.mask.microns_per_pixel:
            for name, depth in (("Trimming the rim, to the table", 20), ("Another depth of rim", 30)):
                self.measure(name, partial(session.compartment_presenter.set_trim_depth, depth), is_measured)
        self.measure("Find vessels, to the table", session.compartment_presenter.find_vessels, is_measured)
        session.run_action(session.count_controller.start_image_count)
        self.measure("The next point of a count", session.count_window.class_buttons[0].click)
        session.count_window.finish_button.click()
        self.wait_until_idle()

    def run_export(self) -> None:
        session, run_directory = self.session, self.source.get_sibling_path("-run")
        for name, suffix in {"csv": ".csv", **MASK_SUFFIXES}.items():
            if session.state.image.slide.pixel_count <= MAX_MEGAPIXELS.get(name, float("inf")) * 1e6:
                path = self.source.get_sibling_path(f"-export{suffix}")
                self.measure(f"Export {name}", partial(session.file_controller.export_result, path))
        self.measure("Save the run", lambda: session.file_controller.save_project(run_directory))
        self.measure("Reopen it", lambda: session.file_controller.open_paths([run_directory]))
        self.panel.expand_step(self.panel.study_step)
        self.measure("A study of every image, with its report", self.panel.study_step.run_button.click)

    def run_correction(self) -> None:
        session, presenter = self.session, self.session.mask_presenter
        x, y = self.show_centre()
        stroke = Shape(shapely.box(x, y, x + 60, y + 6), "muscle")
        self.measure(
            "A stroke to the preview",
            lambda: self.set_shapes(strokes=(stroke,)),
            lambda: session.scene.is_visible(PREVIEW_LAYER),
        )

        def is_shown() -> bool:
            project = session.state.project
            is_current = project.is_result_current(session.state.image) or presenter.previewed_model is project.model
            return is_current and not session.state.is_busy

        self.measure("Learning from it, to the view", self.panel.next_action_button.click, is_shown)
        self.set_shapes(boxes=self.source.boxes[:1])
        self.wait_until_idle()
        self.measure(
            "A box to the preview",
            lambda: self.set_shapes(boxes=self.source.boxes),
            lambda: presenter.box_preview_model,
        )
        if len(session.state.project.images) > 1:
            for name, offset in (("Leave an image with all kinds of drawing", 1), ("Back to it", -1)):
                self.measure(name, partial(session.controller.show_adjacent_image, offset), lambda: session.is_idle)
        session.controller.update_settings(method="rlr")
        self.measure("Train rLR, to its view", self.panel.next_action_button.click, is_shown)


def run_panel_benchmark(source: BenchmarkInput, is_brief: bool) -> dict[str, str]:
    benchmark = PanelBenchmark(source, is_brief)
    benchmark.run_first_result()
    benchmark.run_review()
    benchmark.run_measurement()
    benchmark.run_export()
    benchmark.run_correction()
    redraw = min(measure_until(lambda: benchmark.viewer.screenshot(flash=False), lambda: True)[0] for _ in range(5))
    benchmark.viewer.close()
    peak = measure_peak_gigabytes(os.getpid(), lambda: False)
    summary = {"Peak GB, with napari": format_number(peak), "napari's own redraw, ms": f"{1000 * redraw:.0f}"}
    return benchmark.results | summary


def main() -> None:
    names, shrink_factor = parse_choices(__doc__, "input", list(INPUTS))
    print(describe_hardware(), "Seconds, with the longest stall in milliseconds.", end="\n\n")
    columns = {}
    with TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
        inputs = BenchmarkSuite(Path(temporary_directory), shrink_factor)
        for source in (INPUTS[name](inputs) for name in names):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                columns[source.title] = pool.submit(run_panel_benchmark, source, shrink_factor > 1).result()
    features = {name: None for results in sorted(columns.values(), key=len, reverse=True) for name in results}
    rows = ([name, *(results.get(name) for results in columns.values())] for name in features)
    print_table(["Feature", *columns], rows)


if __name__ == "__main__":
    main()
