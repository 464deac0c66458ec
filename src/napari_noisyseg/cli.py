"""The `noisyseg` command. It only parses and prints, and defers heavy imports until a command needs them."""

__lazy_modules__ = [
    "napari_noisyseg.gui.launch",
    "napari_noisyseg.measurements.areas",
    "napari_noisyseg.measurements.columns",
    "napari_noisyseg.project.demo",
    "napari_noisyseg.project.storage.run_directory",
    "napari_noisyseg.project.study",
    "napari_noisyseg.report.sentences",
    "rich.progress",
    "rich.table",
]

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from rich.console import Console
from rich.progress import BarColumn, TextColumn, TimeRemainingColumn
from rich.progress import Progress as ProgressBar
from rich.table import Table
from rich.text import Text
from typer import Argument, Option

from napari_noisyseg.errors import NoisysegError, RunInterruptedError, get_user_message
from napari_noisyseg.flags import format_flags
from napari_noisyseg.gui.launch import check_display, launch_gui
from napari_noisyseg.measurements.areas import WHOLE_REGION
from napari_noisyseg.measurements.columns import get_compared_columns
from napari_noisyseg.papers.command import reproduce
from napari_noisyseg.progress import Progress
from napari_noisyseg.project.demo import write_demo_samples
from napari_noisyseg.project.storage.run_directory import SAMPLES_DIRECTORY
from napari_noisyseg.project.study import Study
from napari_noisyseg.registry import METHODS, STAINS
from napari_noisyseg.report.sentences import format_group_sizes, format_result_sentences
from napari_noisyseg.settings import Device, MaskFormat, Settings

app = typer.Typer(
    help="Measure fibrosis in trichrome slides from noisy labels.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_MAX_PRINTED_ROWS = 30
_DirOption = partial(Option, metavar="DIR")


def _make_option(name: str, help: str, metavar: str | None = None) -> Any:
    """Create the option for the setting `name`. It defaults to None, so that only `Settings` defines defaults."""
    default = Settings.model_fields[name].default
    if default is not None:
        help += f" Default: {','.join(default) if isinstance(default, tuple) else default}."
    return Option(help=help, metavar=metavar, show_default=False)


def _format_choices(literal_type: Any) -> str:
    return f"{', '.join(get_args(literal_type))}."


def _parse_group_pair(text: str) -> tuple[str, str]:
    """Split `A:B`. A colon with a space on each side takes precedence, for group names such as `1:10`."""
    names = [name.strip() for name in text.split(" : " if " : " in text else ":")]
    if len(names) != 2 or not all(names):
        raise NoisysegError(f'--compare needs two groups as A:B, or "A : B" if a name has a colon. Got {text!r}.')
    return names[0], names[1]


@app.command()
def run(
    images: Annotated[list[Path], Argument(help="Files, or folders to search.", metavar="IMAGES...")],
    out: Annotated[Path, _DirOption(help="The run folder. The same command again resumes it.")],
    method: Annotated[str | None, _make_option("method", f"{', '.join(METHODS)}.", "NAME")] = None,
    model: Annotated[Path | None, Option(help="Apply a saved model and train nothing.", metavar="FILE")] = None,
    update: Annotated[Path | None, Option(help="Go on training a saved model, briefly.", metavar="FILE")] = None,
    stain: Annotated[str | None, _make_option("stain", "masson or sirius-red. Default: detected.", "NAME")] = None,
    classes: Annotated[str | None, _make_option("classes", "Numbered from 1.", "A,B,C")] = None,
    sources: Annotated[str | None, _make_option("sources", "Built-in sources to learn from, or none.", "A,B")] = None,
    labels: Annotated[list[str] | None, Option(help="Noisy label images; repeatable.", metavar="NAME=DIR")] = None,
    boxes: Annotated[Path | None, _DirOption(help="Rough boxes: GeoJSON, ImageJ ROIs, XML or NDPA.")] = None,
    outside: Annotated[str | None, _make_option("outside", "The class outside enclosing boxes.", "CLASS")] = None,
    strokes: Annotated[Path | None, _DirOption(help="Trusted strokes: sparse label images or GeoJSON.")] = None,
    regions: Annotated[Path | None, _DirOption(help="Regions to measure by name, or to exclude.")] = None,
    trim: Annotated[float | None, Option(help="Measure this outer rim of each section apart.", metavar="UM")] = None,
    vessels: Annotated[bool, Option("--vessels", help="Find vessels, and measure them as a region.")] = False,
    sections: Annotated[bool, Option("--sections", help="Measure each section on a slide as a region.")] = False,
    drawn: Annotated[Path | None, _DirOption(help="Use the drawings and settings of a run from the panel.")] = None,
    masks: Annotated[
        list[str] | None, Option(help=f"{_format_choices(MaskFormat)} Repeatable.", metavar="FORMAT")
    ] = None,
    sheet: Annotated[Path | None, Option(help="Subject and group of each image: CSV or xlsx.", metavar="FILE")] = None,
    retrain: Annotated[bool, Option("--retrain", help="Train again, although the run folder has a model.")] = False,
    versus: Annotated[str | None, Option(help="Compare with this group, not the first.", metavar="GROUP")] = None,
    compare: Annotated[
        list[str] | None, Option(help="Compare only these groups, as B minus A; repeatable.", metavar="A:B")
    ] = None,
    rank_test: Annotated[bool, Option("--rank-test", help="Add rank tests, and show them in the figure.")] = False,
    primary: Annotated[
        str | None, Option(help="The primary measure. Default: fibrosis_percent.", metavar="COLUMN")
    ] = None,
    primary_region: Annotated[str | None, Option(help="Its region. Default: all.", metavar="REGION")] = None,
    overlays: Annotated[bool, Option("--overlays", help="Draw each image with its mask and a scale bar.")] = False,
    truth: Annotated[Path | None, _DirOption(help="Reference masks to score against: Dice, accuracy and more.")] = None,
    score: Annotated[bool, Option("--score", help="Add the thesis's unsupervised score E.")] = False,
    pixel_size: Annotated[float | None, _make_option("pixel_size", "Overrides the file's.", "UM")] = None,
    resolution: Annotated[float | None, _make_option("resolution", "The pixel size to train at.", "UM")] = None,
    recipe: Annotated[str | None, _make_option("recipe", "default, or thesis for the published one.", "NAME")] = None,
    steps: Annotated[int | None, _make_option("steps", "Training steps of a network.", "N")] = None,
    features: Annotated[str | None, _make_option("features", "For rLR: auto, colour, context, hsv.", "NAME")] = None,
    reference: Annotated[bool | None, _make_option("reference", "Start ANTN from the reference network.")] = None,
    reinhard: Annotated[bool | None, _make_option("reinhard", "Normalise colours by Reinhard's method.")] = None,
    check_stain: Annotated[bool | None, _make_option("check_stain", "Refuse images of another stain.")] = None,
    seed: Annotated[int | None, _make_option("seed", "The same seed gives the same numbers on a CPU.", "N")] = None,
    device: Annotated[str | None, _make_option("device", _format_choices(Device), "NAME")] = None,
    scheduler: Annotated[str | None, Option(help="A running dask scheduler.", metavar="ADDRESS")] = None,
) -> None:
    """Train one model on the images, segment each, and measure."""
    options = {name: value for name, value in locals().items() if value is not None}
    if classes is not None:
        options["classes"] = classes.split(",")
    if sources is not None:
        options["sources"] = [] if sources.strip() == "none" else [name.strip() for name in sources.split(",")]
    if compare:
        options["compare"] = list(map(_parse_group_pair, compare))
    pairs = [label.partition("=") for label in labels or []]
    options["labels"] = {name: Path(directory).expanduser() for name, _, directory in pairs if name and directory}
    if len(options["labels"]) < len(pairs):
        raise NoisysegError(f"Each --labels needs the form NAME=DIR, with a unique NAME. Got {labels}.")
    Settings(**{name: value for name, value in options.items() if name in Settings.model_fields and name != "outside"})
    _print_study(_run_study(options))


@app.command()
def demo(out: Annotated[Path, _DirOption(help="The run folder.")] = Path("noisyseg-demo")) -> None:
    """Run a whole study on generated sample tissue. It needs no display and no download."""
    true_percentages = write_demo_samples(out)
    samples = out / SAMPLES_DIRECTORY
    options = {"images": samples / "images", "out": out, "truth": samples / "truth", "sheet": samples / "sheet.csv"}
    _print_study(_run_study(options), true_percentages)


@app.command()
def gui(path: Annotated[Path | None, Argument(help="An image, a folder of images or a run folder.")] = None) -> None:
    """Open napari with the panel docked."""
    launch_gui(path)


@app.command()
def count(
    run_directory: Annotated[Path, Argument(help="A run folder that has a sample sheet.", metavar="DIR")],
    points: Annotated[int | None, Option(help="Draw this many points, or this many more.", metavar="N")] = None,
) -> None:
    """Count points blind for a whole study, in a small window. It corrects each group's mean."""
    check_display()
    from napari_noisyseg.gui.count_window import run_count_window

    print(run_count_window(run_directory, points))


app.command()(reproduce)


def _run_study(options: dict[str, Any]) -> Study:
    with show_progress_bar() as update_progress:
        update_progress(Progress("Starting", 0, 1))
        # Imported objects live until exit, so garbage collection during the import and at exit only costs time.
        gc.disable()
        from napari_noisyseg import api

        gc.freeze()
        gc.enable()
        return api.run(**options, progress=update_progress)


@contextmanager
def show_progress_bar() -> Iterator[Callable[[Progress], None]]:
    """Show a progress bar on stderr, and yield the callback that updates it."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeRemainingColumn()
    with ProgressBar(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("")

        def update_progress(progress: Progress) -> None:
            if progress.stage != bar.tasks[0].description:
                bar.reset(task, description=progress.stage)
            bar.update(task, completed=progress.done, total=progress.total)

        yield update_progress


def _print_study(study: Study, true_percentages: dict[str, float] | None = None) -> None:
    console = Console(markup=False, highlight=False)
    rows = [row for row in study.rows if row["status"] == "ok"]
    if study.model and rows:
        settings = study.model.card.settings
        column = get_compared_columns(settings.class_schema)[0]
        table = Table(
            "Image", "Region", column.heading, *(["True value"] if true_percentages else []), "Flags", box=None
        )
        for row in rows[:_MAX_PRINTED_ROWS]:
            image, region = str(row["image"]), str(row["region"])
            values = [row[column.name], *([true_percentages.get(image)] if true_percentages else [])]
            flag_text = str(row["flags"])
            if region != WHOLE_REGION:
                # A region inherits its image's flags, which are already printed.
                flags = study.region_flags[image]
                flag_text = format_flags(flag for flag in flags.get(region, ()) if flag not in flags[WHOLE_REGION])
            cells = image, region, *("" if value is None else f"{value:.1f}" for value in values), flag_text
            table.add_row(*map(Text, cells))
        if settings.is_trichrome and settings.stain:
            console.print(f"Measured as {STAINS[settings.stain].title}. --stain chooses another.")
        console.print(table)
        if len(rows) > _MAX_PRINTED_ROWS:
            console.print(f"... and {len(rows) - _MAX_PRINTED_ROWS} more rows.")
        if study.subjects:
            console.print(format_group_sizes(study.subjects))
        for line in format_result_sentences(study.groups, study.comparisons, settings.class_schema):
            console.print(line)
    for note in study.notes:
        _print_error(f"Not used: {note}")
    for row in study.failed:
        _print_error(f"Not measured: {row['image']}: {row['status']}")
    prefix = "Results are in" if study.written else "Nothing could be measured, so the earlier results are unchanged in"
    console.print(f"{prefix} {study.folder}", soft_wrap=True)
    if study.failed:
        raise typer.Exit(1)


def _print_error(message: str) -> None:
    print(message, file=sys.stderr)


def main() -> None:
    # A file name that the console cannot encode must not fail the run.
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        app()
    except NoisysegError as error:
        _print_error(f"Error: {error}")
        sys.exit(1 if isinstance(error, RunInterruptedError) else 2)
    except Exception as error:
        if (message := get_user_message(error)) is None:
            raise
        _print_error(f"Error: {message} Finished work is kept: the same command resumes.")
        sys.exit(1)
