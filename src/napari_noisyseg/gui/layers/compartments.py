"""The trimmed rim as a layer, and detected vessels and sections as editable regions."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.gui.controller import Controller
from napari_noisyseg.gui.jobs import JobRunner
from napari_noisyseg.gui.layers.drawing import DrawingPresenter
from napari_noisyseg.gui.layers.scene import Scene, create_class_style
from napari_noisyseg.inference.prediction import Prediction
from napari_noisyseg.labels.annotations import rasterise_shapes
from napari_noisyseg.measurements.compartments import (
    NO_PIXEL_SIZE_MESSAGE,
    RIM_REGION,
    find_rim,
    find_sections,
    get_tissue_mask,
)
from napari_noisyseg.pipeline.preview import ViewPatch
from napari_noisyseg.progress import Job, Progress
from napari_noisyseg.shapes.shape import Shape
from napari_noisyseg.structures.rules.vessels import find_vessel_at, find_vessels
from napari_noisyseg.tiling import Window

_RIM_PATCH_SIZE = 1200


def _rasterise_rim(prediction: Prediction, depth: float, view: Window) -> Job[ViewPatch]:
    yield Progress("Finding the rim", 0, 1)
    scale = max(max(view.shape) // _RIM_PATCH_SIZE, 1)
    window = view.rescale(1 / scale)
    return ViewPatch(rasterise_shapes(find_rim(prediction, depth), window, scale).view(np.uint8), window, scale)


class CompartmentPresenter:
    def __init__(self, controller: Controller, scene: Scene, drawing: DrawingPresenter, runner: JobRunner) -> None:
        self._controller, self._state, self._scene = controller, controller.state, scene
        self._drawing, self._runner = drawing, runner
        self._rendered_key: object = None
        self._state.image_closed.connect(self._reset)

    def _reset(self) -> None:
        self._runner.cancel_job()
        self._rendered_key = None

    @property
    def is_busy(self) -> bool:
        return self._runner.is_busy

    def set_trim_depth(self, depth: float) -> None:
        """Set the rim `depth` of every image, in µm. A non-zero depth requires a pixel size."""
        if depth and not self._state.get_image_snapshot().slide.microns_per_pixel:
            raise NoisysegError(NO_PIXEL_SIZE_MESSAGE)
        self._state.project.update_compartments(trim=depth)

    def sync_layers(self, view: Window) -> None:
        """Start a job that draws the rim in `view`, if the mask, the depth or the view has changed."""
        prediction, depth = self._state.current_image.prediction, self._state.project.compartments.trim
        if not (depth and prediction and prediction.schema.has_roles and prediction.mask.microns_per_pixel):
            self._reset()
            self._scene.set_visible(RIM_REGION, False)
        elif not self.is_busy and self._rendered_key != (key := (prediction.mask, depth, view)):
            is_first, self._rendered_key = self._rendered_key is None, key
            self._runner.start_job(_rasterise_rim(prediction, depth, view), partial(self._show_rim, is_first))

    def _show_rim(self, is_first: bool, patch: ViewPatch) -> None:
        style = create_class_style([RIM_REGION], ["#ff00ff"])
        self._scene.show_patch(RIM_REGION, "labels", patch, opacity=0.45, **style)
        if is_first:
            self._scene.set_visible(RIM_REGION, True)

    def _require_prediction(self) -> Prediction:
        image = self._state.current_image
        if image.prediction is None or not self._state.project.is_mask_current(image):
            raise NoisysegError("Vessels and sections are found from the mask. Measure the image first.")
        return image.prediction

    def start_picking_vessel(self) -> None:
        """Make the next click on the image outline the vessel at that position."""
        find_vessel = partial(find_vessel_at, get_tissue_mask(self._require_prediction()))
        self._drawing.set_click_handler(lambda row, column: self._add_regions([find_vessel(row, column)], "vessel"))
        self._state.set_status("Click inside a vessel.")

    def find_vessels(self) -> None:
        self._controller.require_idle()
        mask = get_tissue_mask(self._require_prediction())
        self._controller.start_job(find_vessels(mask), partial(self._add_regions, kind="vessel"))

    def find_sections(self) -> None:
        self._add_regions(find_sections(self._require_prediction()), "section")

    def _add_regions(self, shapes: Sequence[Shape], kind: str) -> None:
        """Add those of `shapes` that are not yet regions. `kind` names them in the status message."""
        image = self._state.current_image
        digests = {shape.digest for shape in image.annotations.regions}
        added = [shape for shape in shapes if shape.digest not in digests]
        self._drawing.set_shapes("regions", (*image.annotations.regions, *added))
        self._drawing.show_annotations()
        if added:
            self._scene.activate_layer(self._drawing.regions.layer, "select")
        advice = " Click any that is wrong, and press Delete." if added else ""
        self._state.set_status(f"Outlined {len(added)} new {kind}{'' if len(added) == 1 else 's'}.{advice}")
