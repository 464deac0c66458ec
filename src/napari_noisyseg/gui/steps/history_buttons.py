"""The Undo and Redo buttons for the current image's annotations."""

from napari_noisyseg.gui.widgets import StepWidget


class HistoryButtons:
    def __init__(self, step: StepWidget) -> None:
        self._drawing = drawing = step.session.drawing_presenter
        self.undo_button = step.create_button("Undo", drawing.undo_edit, "The last change to a drawing (Ctrl+Z)")
        self.redo_button = step.create_button("Redo", drawing.redo_edit, "What Undo took back (Ctrl+Shift+Z)")
        self.buttons = self.undo_button, self.redo_button

    def refresh_buttons(self) -> None:
        """Enable each button if it has an edit to apply."""
        self.undo_button.setEnabled(bool(self._drawing.history.undo_stack))
        self.redo_button.setEnabled(bool(self._drawing.history.redo_stack))
