"""Formats the result at the top of the panel."""

from typing import Any

from napari_noisyseg.flags import FlagCode, format_flags
from napari_noisyseg.gui.state import PanelState
from napari_noisyseg.measurements.areas import WHOLE_REGION
from napari_noisyseg.measurements.columns import get_compared_columns
from napari_noisyseg.measurements.points import MIN_POINTS


def format_result_summary(state: PanelState) -> tuple[str, list[str], str]:
    """Return the headline, up to two lines of detail, and the flags for the current image of `state`."""
    image, project, estimate = state.image, state.project, state.estimate
    if estimate and estimate.fibrosis_percent is not None:
        interval = f"; 95% interval {estimate.low:.1f} to {estimate.high:.1f}" if estimate.low != estimate.high else ""
        lines = [f"Provisional{interval}", "The rim is not yet left out" if project.compartments.trim else ""]
        return f"≈ {estimate.fibrosis_percent:.1f}% fibrosis", lines, "; ".join(estimate.flags)
    if image is None or image.result is None:
        return "", [], ""
    row: dict[str, Any] = image.result.rows[0]
    main_column, *other_columns = get_compared_columns(project.schema)
    value = row.get(main_column.name)
    headline = "No tissue" if main_column.name in row else "–"
    if value is not None:
        headline = f"{value:.1f}% {main_column.title.lower()}"
    lines = [main_column.unit.removeprefix("% ")]
    if project.compartments.trim:
        lines[0] += f", without the outer {project.compartments.trim:g} µm"
    details = [f"{row[other.name]:.1f}% {other.title}" for other in other_columns if row.get(other.name) is not None]
    if details:
        details[-1] += " of the section" if project.schema.has_roles else ""
    if (row.get("points_counted") or 0) >= MIN_POINTS:
        corrected, low, high = (row[f"corrected_{part}_percent"] for part in ("fibrosis", "low", "high"))
        details.insert(0, f"By point count {corrected:.1f}% ({low:.1f} to {high:.1f})")
    flags = image.result.region_flags[WHOLE_REGION]
    if state.training_status:
        details = ["Your latest changes are not in this yet"]
        # That line and the next action button already report it.
        flags = [flag for flag in flags if flag.code is not FlagCode.UNUSED_LABELS]
    if not project.is_result_current(image):
        headline += " (stale)"
    return headline, [*lines, ", ".join(details)], format_flags(flags)
