"""The report files of a run: tables, the workbook, figures and the HTML report."""

import filecmp
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from napari_noisyseg.errors import SlideError
from napari_noisyseg.progress import Job
from napari_noisyseg.project.image import ProjectImage
from napari_noisyseg.project.operations import open_saved_mask
from napari_noisyseg.project.project import Project
from napari_noisyseg.project.storage.run_directory import REPORT_FILE, SUMMARY_FILE, WORKBOOK_FILE, RunDirectory
from napari_noisyseg.report.html import write_report
from napari_noisyseg.report.overlays import ImageMaskPair, decode_thumbnails, read_image_mask_pair
from napari_noisyseg.report.paragraph import Procedure, format_methods_paragraph
from napari_noisyseg.report.tables import StudyTables, write_table
from napari_noisyseg.report.workbook import write_workbook

_GROUP_FIGURES = ("figures/groups.svg", "figures/groups.pdf")
_EXAMPLE_FIGURES = ("figures/examples.svg", "figures/examples.pdf")
_EXAMPLE_SIDE_PIXELS = 1200

logger = logging.getLogger(__name__)


def list_report_files(project: Project) -> list[str]:
    """Return every name that `write_report_files` may write for `project`."""
    sheet_outputs = ("subjects.csv", "groups.csv", "comparisons.csv", *_GROUP_FIGURES, *_EXAMPLE_FIGURES)
    return [SUMMARY_FILE, REPORT_FILE, WORKBOOK_FILE, *(sheet_outputs if project.samples else ())]


def write_report_files(project: Project, run_directory: RunDirectory) -> Job[dict[str, Path]]:
    """Write the report files of `project` to `run_directory.pending_directory`, and return their paths by name."""
    tables, pending, schema = project.build_tables(), run_directory.pending_directory, project.schema
    names, reused_files = [], {}
    for table_name, rows in tables.get_nonempty_tables().items():
        names.append(f"{table_name}.csv")
        write_table(pending / names[-1], rows)
    write_workbook(pending / WORKBOOK_FILE, tables, schema)
    names.append(WORKBOOK_FILE)
    if tables.groups:
        # matplotlib takes half a second to import, and only a study with a sheet needs it.
        from napari_noisyseg.report.figures import write_group_plot

        write_group_plot([pending / name for name in _GROUP_FIGURES], tables, schema)
        names += _GROUP_FIGURES
        if _should_reuse_examples(project, run_directory):
            reused_files = {name: run_directory.root / name for name in _EXAMPLE_FIGURES}
        elif (yield from write_example_figures(project, tables, [pending / name for name in _EXAMPLE_FIGURES])):
            names += _EXAMPLE_FIGURES
    if project.model:
        results = {image.name: image.result for image in project.images if image.result and image.result.thumbnail}
        points, annotations = project.collect_study_points(), [image.annotations for image in project.images]
        procedure = Procedure(project.settings, project.compartments, annotations, points)
        write_report(
            pending / REPORT_FILE,
            title=run_directory.root.name,
            tables=tables,
            thumbnails_by_image={name: (r.thumbnail, r.overlay_thumbnail) for name, r in results.items()},
            plot_path=pending / _GROUP_FIGURES[0] if tables.groups else None,
            model=project.model,
            legend=project.get_palette(schema.names),
            notes=project.notes,
            points=points,
            methods_text=format_methods_paragraph(project.model, procedure, tables),
        )
        names.append(REPORT_FILE)
    return reused_files | {name: pending / name for name in names}


def _should_reuse_examples(project: Project, run_directory: RunDirectory) -> bool:
    """Return whether images are missing and the summary is unchanged: a new figure would then use thumbnails."""
    root, written_names = run_directory.root, run_directory.manifest.written_files
    return (
        all((root / name).exists() and name in written_names for name in (SUMMARY_FILE, *_EXAMPLE_FIGURES))
        and any(image.is_missing for image in project.images)
        and filecmp.cmp(root / SUMMARY_FILE, run_directory.pending_directory / SUMMARY_FILE, shallow=False)
    )


def write_example_figures(project: Project, tables: StudyTables, paths: Sequence[Path]) -> Job[bool]:
    """Write each group's median image in `tables`, with its mask, to `paths`. Return false if none is available."""
    from napari_noisyseg.report.figures import select_median_images, write_example_figure

    images, examples = {image.name: image for image in project.images}, {}
    for caption, name in select_median_images(tables, project.schema).items():
        try:
            if pair := (yield from _read_example(project, images[name])):
                examples[caption] = pair
        except Exception as error:  # One image's picture must not cost the study its tables.
            logger.warning("%s is left out of figures/examples, since it could not be drawn: %r", name, error)
    if examples:
        write_example_figure(paths, examples, project.get_palette(project.schema.names))
    return bool(examples)


def _read_example(project: Project, image: ProjectImage) -> Job[ImageMaskPair | None]:
    """Read `image` and its saved mask, or decode its thumbnails if either file is unavailable."""
    assert image.result is not None
    with suppress(SlideError):
        slide = image.open(project.settings.pixel_size).slide
        if mask := open_saved_mask(project, image.result, slide.microns_per_pixel):
            return (yield from read_image_mask_pair(slide, mask, project.mask_colours, _EXAMPLE_SIDE_PIXELS))
    return decode_thumbnails(image.result.thumbnail, image.result.overlay_thumbnail) if image.result.thumbnail else None
