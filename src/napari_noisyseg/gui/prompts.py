"""The modal prompts that the panel and the standalone count window share."""

from collections.abc import Sequence
from pathlib import Path

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QFileDialog, QMessageBox, QWidget


def ask_option(parent: QWidget | None, question: str, options: Sequence[str]) -> str | None:
    """Show `question` with a button for each of `options`, and return the chosen one, or None for Cancel."""
    box = QMessageBox(QMessageBox.Icon.Question, "Measure fibrosis", question, parent=parent)
    box.setTextFormat(Qt.TextFormat.PlainText)
    buttons = {box.addButton(option, QMessageBox.ButtonRole.AcceptRole): option for option in options}
    box.addButton(QMessageBox.StandardButton.Cancel)
    box.setDefaultButton(next(iter(buttons)))
    box.exec()
    return buttons.get(box.clickedButton())


def ask_run_directory(parent: QWidget | None) -> Path | None:
    """Ask for the path of a new run directory, and return None if the user cancels."""
    # A dialog that selects a directory rejects a name that does not exist yet.
    name, _ = QFileDialog.getSaveFileName(parent, "Name a folder for the project", "results")
    return Path(name) if name else None
