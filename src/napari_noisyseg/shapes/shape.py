"""An annotation outline with its class and name."""

__lazy_modules__ = ["shapely"]

import hashlib
from dataclasses import dataclass
from functools import cached_property

from shapely import MultiPolygon, Polygon

# An alias is evaluated lazily. A dataclass field that named `Polygon`, even in quotes, would import shapely.
type Polygonal = Polygon | MultiPolygon


@dataclass(frozen=True)
class Shape:
    geometry: Polygonal
    """A valid Polygon or MultiPolygon, as (x, y) in full-resolution pixels from the first pixel's outer corner."""
    label: str = ""
    """The class name, as in QuPath's `classification.name`."""
    name: str = ""

    @cached_property
    def digest(self) -> str:
        """A hash of `geometry` that does not depend on its starting vertex."""
        return hashlib.sha256(self.geometry.normalize().wkb).hexdigest()[:12]

    @cached_property
    def bounds(self) -> tuple[float, float, float, float]:
        """(left, top, right, bottom) in full-resolution pixels."""
        return self.geometry.bounds  # type: ignore[no-any-return]
