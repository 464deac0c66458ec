"""report.html: a single file that needs no network and no script."""

import base64
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from napari_noisyseg.atomic import write_atomically
from napari_noisyseg.measurements.areas import WHOLE_REGION
from napari_noisyseg.measurements.cohort import StudyPoints
from napari_noisyseg.measurements.columns import get_compared_columns, get_group_measures
from napari_noisyseg.measurements.groups import GroupKey
from napari_noisyseg.measurements.points import MIN_POINTS
from napari_noisyseg.models.model import Model
from napari_noisyseg.registry import METHODS
from napari_noisyseg.report.overlays import get_untinted_classes
from napari_noisyseg.report.paragraph import get_model_id, list_references
from napari_noisyseg.report.sentences import (
    format_anova,
    format_group_sizes,
    format_p_value,
    format_result_sentences,
    select_omnibus_rows,
)
from napari_noisyseg.report.tables import StudyTables, rank_rows_by_anomaly

MAX_THUMBNAILS = 60  # Images on the contact sheet, at up to 200 kB each.


def write_report(
    path: Path,
    *,
    title: str,
    tables: StudyTables,
    thumbnails_by_image: Mapping[str, tuple[str, str]],
    plot_path: Path | None,
    model: Model,
    legend: Mapping[str, str],
    notes: Sequence[str],
    points: StudyPoints | None,
    methods_text: str,
) -> None:
    """Write the report on `tables` to `path`.

    Args:
        thumbnails_by_image: The result of `create_thumbnails`, by image name.
        plot_path: The SVG of the group plot, which is embedded.
        legend: Colours by class name.
        notes: A message for each input that was not used.
    """
    schema = model.card.settings.class_schema
    headline, *other_columns = get_compared_columns(schema)
    rows_by_image = defaultdict(list)
    for row in tables.rows:
        rows_by_image[row["image"]].append(row)
    ranked_rows = rank_rows_by_anomaly([row for row in tables.rows if row["region"] == WHOLE_REGION], headline.name)
    shown_names = [str(row["image"]) for row, _ in ranked_rows if row["status"] == "ok"][:MAX_THUMBNAILS]
    values: list[Any] = [row[headline.name] for row, _ in ranked_rows if row[headline.name] is not None]
    templates = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined)
    templates.filters["number"] = lambda value, digits=1: "–" if value is None else f"{value:z,.{digits}f}"
    templates.filters["p_value"] = lambda value: "–" if value is None else format_p_value(value).lstrip("p= ")
    templates.filters["anova"] = format_anova
    templates.filters["group_label"] = lambda row: GroupKey.from_row(row).label
    templates.filters["reference_label"] = lambda row: GroupKey.from_reference(row).label
    chunks = templates.get_template("report.html.jinja").generate(
        title=title,
        notes=notes,
        group_sizes=format_group_sizes(tables.subjects),
        flagged_count=sum(bool(warning) for row, warning in ranked_rows if row["status"] == "ok"),
        omnibus_rows=select_omnibus_rows(tables.comparisons),
        references=list_references(methods_text),
        result_sentences=format_result_sentences(tables.groups, tables.comparisons, schema),
        median_min_max=(median(values), min(values), max(values)) if values else None,
        plot=plot_path and base64.b64encode(plot_path.read_bytes()).decode(),
        points=points,
        contact_sheet={name: (rows_by_image[name], thumbnails_by_image.get(name)) for name in shown_names},
        ranked_rows=ranked_rows,
        tables=tables,
        headline=headline,
        other_columns=other_columns,
        measures=get_group_measures(schema),
        min_points=MIN_POINTS,
        has_roles=schema.has_roles,
        model=model,
        model_id=get_model_id(model, tables.rows),
        method_titles={name: method.title for name, method in METHODS.items()},
        legend=list(legend.items()),
        untinted_ids=get_untinted_classes(schema),
        methods_text=methods_text,
    )
    with write_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8") as file:
        file.writelines(chunks)
