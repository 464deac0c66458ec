"""The interface through which inference finds structures that a model's own classes do not cover."""

from typing import ClassVar, Protocol

from napari_noisyseg.arrays import Array, Labels, Rgb
from napari_noisyseg.instances.instances import Instances
from napari_noisyseg.preprocessing.analysis import ArtefactDetector
from napari_noisyseg.tiling import Window


class StructureDetector(Protocol):
    """Detects structures in one slide. Every window is on the working grid, and no result depends on the tiling."""

    artefact_detector: ClassVar[ArtefactDetector]
    """For `analyse_slide`. It belongs to the class, since an instance needs the finished analysis."""
    margin: int
    """Pixels of context that `rgb` needs on each side of `window`, once that is aligned to 8."""
    fat_class_id: int | None
    """None if fat is not detected."""

    def update_labels(self, labels: Labels, window: Window, rgb: Rgb, rgb_window: Window) -> Instances:
        """Reassign the structures' pixels in place, and return the objects that touch `window`.

        Args:
            labels: The class ids of `window`.
            window: The tile.
            rgb: The transformed pixels of `rgb_window`.
            rgb_window: Contains `window` with its `margin`.
        """

    def update_probabilities(self, probabilities: Array, window: Window, rgb: Rgb, rgb_window: Window) -> Instances:
        """Do as `update_labels` does, to (class, height, width) `probabilities`."""

    def detect_fat(self, window: Window) -> Array:
        """Return the boolean mask of the pixels in `window` that are fat if they are clear."""
