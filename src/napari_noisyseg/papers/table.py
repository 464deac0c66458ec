"""A table of results, as numbers for a script and as Markdown for a reader."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class MeanSd(NamedTuple):
    mean: float
    sd: float


type Cell = float | MeanSd | list[float] | None
"""None is undefined or not run."""


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Mapping[str, Sequence[Cell]]
    digits: int = 2

    def __getitem__(self, key: tuple[str, str]) -> Cell:
        """Return the cell at `key`: (row name, column name)."""
        row, column = key
        return self.rows[row][self.columns.index(column)]

    def markdown(self) -> str:
        """Format the title and the cells as Markdown."""
        lines = [["", *self.columns], ["---", *["--:"] * len(self.columns)]]
        lines += [[name, *map(self._format_cell, cells)] for name, cells in self.rows.items()]
        return "\n".join([f"**{self.title}**", "", *(f"| {' | '.join(line)} |" for line in lines)])

    def _format_cell(self, cell: Cell) -> str:
        if cell is None:
            return "–"
        if isinstance(cell, MeanSd | list):
            return (" ± " if isinstance(cell, MeanSd) else " ").join(map(self._format_cell, cell))
        return f"{cell:z.{self.digits}f}"
