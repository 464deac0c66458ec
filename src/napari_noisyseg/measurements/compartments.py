"""Parts of a section that are derived from its mask: the outer rim, separate sections, and vessels."""

__lazy_modules__ = ["shapely"]

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import shapely

from napari_noisyseg.classes import ClassSchema
from napari_noisyseg.errors import NoisysegError, SlideError
from napari_noisyseg.inference.prediction import Prediction
from napari_noisyseg.masks.store import MaskStore
from napari_noisyseg.measurements.section import trace_glass_outline
from napari_noisyseg.progress import Job
from napari_noisyseg.shapes.shape import Shape
from napari_noisyseg.structures.rules.vessels import find_vessels

RIM_REGION = "rim"
MAX_TRIM_MICRONS = 5000
NO_PIXEL_SIZE_MESSAGE = "Trimming is in µm, and the pixel size is unknown. Give the pixel size, or do not trim."
_MIN_SECTION_FRACTION = 0.05  # Of the largest section's area. Smaller components are debris.

# The table, the point count and the overlay all request these.
_vessel_cache: WeakKeyDictionary[MaskStore, list[Shape]] = WeakKeyDictionary()
_rim_cache: WeakKeyDictionary[MaskStore, tuple[float, list[Shape]]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Compartments:
    """Options that affect the measurements, but never the model or the mask."""

    trim: float = 0  # Depth in µm of the rim, which is measured separately.
    vessels: bool = False  # Whether vessels are detected and measured as regions, without review.
    sections: bool = False  # The same for separate sections.

    def __post_init__(self) -> None:
        if not 0 <= self.trim <= MAX_TRIM_MICRONS:
            raise NoisysegError(f"The depth to trim must be from 0 to {MAX_TRIM_MICRONS:,} µm, not {self.trim}.")
        # 12 and 12.0 would have different digests.
        object.__setattr__(self, "trim", float(self.trim))

    def __bool__(self) -> bool:
        return bool(self.trim or self.vessels or self.sections)

    def find_regions(self, prediction: Prediction) -> Job[list[Shape]]:
        """Return the sections and then the vessels of `prediction`, each only if enabled."""
        if self.vessels and prediction.mask not in _vessel_cache:
            _vessel_cache[prediction.mask] = yield from find_vessels(get_tissue_mask(prediction))
        vessels = _vessel_cache[prediction.mask] if self.vessels else []
        return [*(find_sections(prediction) if self.sections else []), *vessels]


def require_class_roles(schema: ClassSchema) -> None:
    """Raise `NoisysegError` unless `schema` has the parenchyma, fibrosis and other roles."""
    if not schema.has_roles:
        raise NoisysegError(
            "Rims, sections and vessels need classes that begin with the tissue, fibrosis and other, "
            f"not {', '.join(schema.names)}."
        )


def get_tissue_mask(prediction: Prediction) -> MaskStore:
    """Return the mask of `prediction`, whose classes must distinguish tissue from glass."""
    require_class_roles(prediction.schema)
    return prediction.mask


def find_rim(prediction: Prediction, depth: float) -> list[Shape]:
    """Return the outer `depth` µm of each section in `prediction`. Clefts, holes and image edges are not surfaces."""
    mask = get_tissue_mask(prediction)
    if not mask.microns_per_pixel:
        raise SlideError(NO_PIXEL_SIZE_MESSAGE)
    if (cached := _rim_cache.get(mask)) and cached[0] == depth:
        return cached[1]
    glass, scale = trace_glass_outline(mask, prediction.reader.analysis.tissue_map.stained_mask)
    # The outline is traced on a subsampled mask, so the rim starts slightly outside it.
    rim = glass.buffer(depth / mask.microns_per_pixel, 4) - glass.buffer(1 - 2 * scale, 2)
    rim &= shapely.box(0, 0, *mask.shape[::-1])
    shapes = [Shape(part, name=RIM_REGION) for part in shapely.get_parts(rim) if part.area]
    _rim_cache[mask] = depth, shapes
    return shapes


def find_sections(prediction: Prediction) -> list[Shape]:
    """Return the tissue components of `prediction` that glass separates, numbered along the slide's longer axis."""
    mask = get_tissue_mask(prediction)
    glass, scale = trace_glass_outline(mask, prediction.reader.analysis.tissue_map.stained_mask)
    tissue = shapely.box(0, 0, *mask.shape[::-1]) - glass.buffer(-2 * scale, 2)
    parts = [part for part in shapely.get_parts(tissue) if part.area]
    min_area = _MIN_SECTION_FRACTION * max((part.area for part in parts), default=0)
    long_axis = 0 if mask.shape[1] >= mask.shape[0] else 1
    sections = [shapely.Polygon(part.exterior) for part in parts if part.area >= min_area]
    sections.sort(key=lambda section: section.centroid.coords[0][long_axis])
    return [Shape(section, name=f"section {number}") for number, section in enumerate(sections, 1)]
