"""A model's mask of one slide."""

from dataclasses import dataclass

from napari_noisyseg.arrays import Array
from napari_noisyseg.classes import ClassSchema
from napari_noisyseg.flags import Flag
from napari_noisyseg.labels.annotations import Annotations
from napari_noisyseg.masks.store import MaskStore
from napari_noisyseg.preprocessing.reader import SlideReader
from napari_noisyseg.settings import Settings


@dataclass(frozen=True, eq=False)
class Prediction:
    model_id: str
    settings: Settings
    """The model's settings, overridden by those of the call."""
    annotations: Annotations
    reader: SlideReader
    mask: MaskStore
    tile_counts: Array
    """(tile, class + 2): the pixel count of each class, then the unmixing baseline's parenchyma and fibrosis counts."""
    flags: tuple[Flag, ...]

    @property
    def schema(self) -> ClassSchema:
        return self.settings.class_schema

    @property
    def class_pixel_counts(self) -> tuple[int, ...]:
        """The pixel count of each class, from class 1."""
        return tuple(self.tile_counts[:, :-2].sum(0).tolist())
