"""`noisyseg gui`."""

import gc
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from napari_noisyseg.errors import NoisysegError


def check_display() -> None:
    """Raise `NoisysegError` if there is no Qt binding or no display."""
    if not any(find_spec(binding) for binding in ("PyQt6", "PySide6")):
        raise NoisysegError('The window needs Qt. Install it with: pip install "napari[pyqt6]"')
    if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        raise NoisysegError("There is no display to open a window on. `noisyseg run` needs none.")


def open_window(path: Path | None = None) -> tuple[Any, Any]:
    """Return a new viewer and the panel docked in it, with `path` opened if it is given."""
    try:
        if path is not None:
            path.stat()
    except FileNotFoundError:
        raise NoisysegError(f"{path} does not exist.") from None
    except OSError as error:
        raise NoisysegError(f"{path} cannot be read: {error.strerror}.") from error
    check_display()
    import napari

    viewer = napari.Viewer()
    _, panel = viewer.window.add_plugin_dock_widget("napari-noisyseg", "Measure fibrosis")
    if path is not None:
        panel.session.run_action(panel.session.file_controller.open_paths, [path])
    return viewer, panel


def freeze_gc(session: Any) -> None:
    """Exclude existing objects from garbage collection, now and again after napari loads `session`'s first layers.

    A full collection blocks the GUI for 0.3 s, mostly on library objects. It is permanent, so only our process does it.
    """

    def freeze_again() -> None:
        session.state.image_analysed.disconnect(freeze_again)
        session.scene.call_queue.enqueue_calls(gc.freeze)

    gc.freeze()
    session.state.image_analysed.connect(freeze_again)


def launch_gui(path: Path | None) -> None:
    """Open the window on `path` and run the event loop."""
    window = open_window(path)
    freeze_gc(window[1].session)
    import napari

    napari.run()
    del window
