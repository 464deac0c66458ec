"""The Study step's controls for the project's `ComparisonDesign`."""

from functools import partial
from itertools import permutations

from qtpy.QtWidgets import QLabel, QMenu, QPushButton, QSizePolicy, QVBoxLayout, QWidget

from napari_noisyseg.gui.widgets import StepWidget, create_row, set_combo_items
from napari_noisyseg.measurements.areas import WHOLE_REGION
from napari_noisyseg.measurements.columns import get_group_measures
from napari_noisyseg.measurements.design import DEFAULT_DESIGN
from napari_noisyseg.measurements.groups import get_group_names
from napari_noisyseg.project.project import Project

_PRIMARY_TOOLTIP = "The result that the study is about. Its p values are corrected apart from those of the others."


def _list_region_names(project: Project) -> list[str]:
    """Return the regions, other than the whole tissue, that any result of `project` has a row for."""
    names = (str(row["region"]) for image in project.images if image.result for row in image.result.rows)
    return sorted({name.casefold(): name for name in names if name != WHOLE_REGION}.values())


class ComparisonControls(QWidget):
    def __init__(self, step: StepWidget) -> None:
        super().__init__()
        self._session = step.session
        self.pairs_button = QPushButton(toolTip="The pairs of groups to compare")
        self.pairs_button.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)
        self.pairs_button.setMenu(QMenu(self.pairs_button))
        self.pairs_button.menu().aboutToShow.connect(self._fill_pairs_menu)
        self.rank_test_checkbox = step.create_checkbox(
            "Rank test", lambda checked: self._update_design(uses_rank_test=checked), "Also compare the groups by rank"
        )
        self.measure_combo = step.create_combo_box(
            lambda name: self._update_design(primary_measure=name or None), _PRIMARY_TOOLTIP
        )
        self.region_combo = step.create_combo_box(
            lambda name: self._update_design(primary_region=name or None), _PRIMARY_TOOLTIP
        )
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(4)
        layout.addWidget(create_row(self.pairs_button, self.rank_test_checkbox))
        layout.addWidget(create_row(QLabel("Primary"), self.measure_combo, self.region_combo))

    def _update_design(self, **fields: object) -> None:
        self._session.controller.require_idle()
        project = self._session.state.project
        project.comparison_design = project.comparison_design.replace_fields(**fields)

    def _toggle_pair(self, pair: tuple[str, str]) -> None:
        """Add the (reference, group) `pair`, in place of its reverse, or remove it if it is selected."""
        pairs = self._session.state.project.comparison_design.pairs
        other_pairs = tuple(other for other in pairs if set(other) != set(pair))
        self._update_design(pairs=other_pairs if pair in pairs else (*other_pairs, pair))

    def _fill_pairs_menu(self) -> None:
        menu, project, run_action = self.pairs_button.menu(), self._session.state.project, self._session.run_action
        selected_pairs, groups = project.comparison_design.pairs, filter(None, get_group_names(project.samples or {}))
        menu.clear()
        entries = [("Each group versus the reference", not selected_pairs, partial(self._update_design, pairs=()))]
        # A selected pair is listed even if the sheet no longer has its groups, so that it can be removed.
        for pair in dict.fromkeys([*permutations(groups, 2), *selected_pairs]):
            entries.append((f"{pair[1]} versus {pair[0]}", pair in selected_pairs, partial(self._toggle_pair, pair)))
        for text, is_checked, callback in entries:
            action = menu.addAction(text.replace("&", "&&"), partial(run_action, callback))
            action.setCheckable(True)
            action.setChecked(is_checked)

    def refresh_widgets(self) -> None:
        """Update the widgets from the project's design. They are enabled once the sheet has two groups."""
        state, project = self._session.state, self._session.state.project
        design, pair_count = project.comparison_design, len(project.comparison_design.pairs)
        self.setEnabled(len(get_group_names(project.samples or {})) > 1 or design != DEFAULT_DESIGN)
        pairs_text = f"{pair_count} chosen pair{'s' if pair_count > 1 else ''}"
        self.pairs_button.setText(f"Compare {pairs_text if pair_count else 'with the reference'}")
        self.rank_test_checkbox.setChecked(design.uses_rank_test)
        headline_column, *other_columns = get_group_measures(project.schema).values()
        measures = {"": headline_column.title} | {column.name: column.title for column in other_columns}
        regions = {"": "All tissue"} | {name: name for name in state.get_cached_result(_list_region_names)}
        measure = "" if design.primary_measure == headline_column.name else design.primary_measure
        for combo, titles, name in (
            (self.measure_combo, measures, measure),
            (self.region_combo, regions, design.primary_region),
        ):
            set_combo_items(combo, titles if not name or name in titles else titles | {name: name}, name or "")
