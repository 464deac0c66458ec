"""The panel's file dialogs and message boxes."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from qtpy.QtWidgets import QFileDialog, QWidget

from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.gui.prompts import ask_option, ask_run_directory


def ask_open_paths(parent: QWidget, title: str, name_filter: str) -> list[Path]:
    """Ask for existing files that match the Qt `name_filter`. The list is empty if the user cancels."""
    return [Path(name) for name in QFileDialog.getOpenFileNames(parent, title, "", name_filter)[0]]


def ask_directory(parent: QWidget, title: str) -> Path | None:
    """Ask for an existing directory, and return None if the user cancels."""
    return Path(name) if (name := QFileDialog.getExistingDirectory(parent, title)) else None


def ask_save_path(parent: QWidget, title: str, stem: str, file_types: Mapping[str, str]) -> Path | None:
    """Ask for a file name, suggesting `stem`. `file_types` maps each suffix to its description."""
    filters = {f"{text} (*{suffix})": suffix for suffix, text in file_types.items()}
    default_suffix = next(iter(file_types))
    name, selected_filter = QFileDialog.getSaveFileName(parent, title, stem + default_suffix, ";;".join(filters))
    if not name:
        return None
    if name.lower().endswith(tuple(file_types)):
        return Path(name)
    path = Path(name + filters.get(selected_filter, default_suffix))
    if path.exists():
        # The dialog confirmed overwriting only the name as typed, without the suffix.
        raise NoisysegError(f"{path.name} is already there. Type its whole name to replace it.")
    return path


class QtDialogs:
    def __init__(self, get_window: Callable[[], Any]) -> None:
        self._get_window = get_window

    def choose_option(self, question: str, options: Sequence[str]) -> str | None:
        return ask_option(self._get_window(), question, options)

    def choose_run_directory(self) -> Path | None:
        return ask_run_directory(self._get_window())
