"""Run from outside the checkout: opens the installed panel on the run that `noisyseg demo` wrote."""

import os
import sys
import tempfile
from pathlib import Path

from qtpy import API_NAME
from qtpy.QtTest import QTest

import napari_noisyseg
from napari_noisyseg.gui.launch import open_window

if not Path(napari_noisyseg.__file__).is_relative_to(sys.prefix):
    sys.exit(f"{napari_noisyseg.__file__} is not an installed copy")
with tempfile.TemporaryDirectory() as os.environ["NOISYSEG_AUTOSAVE"]:
    viewer, panel = open_window(Path("noisyseg-demo"))
    for _ in range(300):
        QTest.qWait(100)
        if panel.session.scene.is_visible("prediction"):
            break
    else:
        sys.exit(f"The panel shows no prediction: {panel.session.state.status_message}")
    print(f"The panel opens under {API_NAME} and shows {panel.headline_label.text()}.")
    viewer.close()
