"""The mask and measurements of one image, as the Python API returns them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path

from napari_noisyseg.arrays import Sliceable
from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.inference.prediction import Prediction
from napari_noisyseg.labels.annotations import is_exclusion, is_override_region
from napari_noisyseg.masks.writing import infer_mask_format, write_mask
from napari_noisyseg.measurements.columns import Row
from napari_noisyseg.measurements.compartments import Compartments, find_sections, get_tissue_mask
from napari_noisyseg.measurements.points import Point, PointCount, sample_next_point
from napari_noisyseg.models.model import Model
from napari_noisyseg.pipeline.measurement import measure_prediction
from napari_noisyseg.progress import Progress, run_to_completion
from napari_noisyseg.report.overlays import write_overlay
from napari_noisyseg.report.tables import write_table
from napari_noisyseg.shapes.shape import Shape
from napari_noisyseg.structures.rules.vessels import find_vessel_at, find_vessels

type FilePath = str | PathLike[str]
type ProgressCallback = Callable[[Progress], object] | None


@dataclass(frozen=True, eq=False)
class Segmentation:
    """The result of `segment`."""

    prediction: Prediction
    model: Model
    rows: list[Row]
    """The rows of summary.csv: the whole image, then each region. Read their `flags`."""
    compartments: Compartments = field(default_factory=Compartments)
    counts: Sequence[PointCount] = ()

    @property
    def mask(self) -> Sliceable:
        """Class ids at the finest level, read on demand: `mask[:, :]` is the whole uint8 array."""
        return self.prediction.mask.levels[0]

    @property
    def fibrosis_percent(self) -> float | None:
        """Fibrosis as a percentage of fibrosis + muscle; None if there is no tissue."""
        value = self.rows[0].get("fibrosis_percent")
        return None if value is None else float(value)

    def save_mask(self, path: FilePath) -> None:
        """Write the mask to `path`, whose suffix selects the format: .png, .ome.zarr, .ome.tif or .geojson."""
        run_to_completion(write_mask(self.prediction.mask, Path(path), infer_mask_format(Path(path))))

    def save_table(self, path: FilePath) -> None:
        """Write `rows` to `path` as CSV."""
        write_table(Path(path), self.rows)

    def save_overlay(self, path: FilePath) -> None:
        """Write the image with its mask, regions, legend and scale bar to `path`, a .jpg or .png file."""
        run_to_completion(write_overlay(Path(path), self.prediction, self.compartments, self.prediction.mask.colours))

    def vessels(self) -> list[Shape]:
        """Find every vessel that has an open lumen, with its cuff of collagen, as regions named `vessels`."""
        return run_to_completion(find_vessels(get_tissue_mask(self.prediction)))

    def vessel_at(self, row: float, column: float) -> Shape:
        """Find the vessel around the pixel at `row` and `column` of the finest level."""
        return find_vessel_at(get_tissue_mask(self.prediction), row, column)

    def sections(self) -> list[Shape]:
        """Find each separate piece of tissue, as regions named `section 1` and so on."""
        return find_sections(self.prediction)

    def with_regions(self, regions: Sequence[Shape]) -> "Segmentation":
        """Return a copy that also measures `regions` on the same mask. To exclude a region, pass it to `annotate`."""
        if any(not isinstance(shape, Shape) or is_exclusion(shape) or is_override_region(shape) for shape in regions):
            raise NoisysegError("Each of regions must be a Shape to measure. Pass exclusions to annotate().")
        annotations = replace(self.prediction.annotations, regions=(*self.prediction.annotations.regions, *regions))
        return replace(self, prediction=replace(self.prediction, annotations=annotations)).measured()

    def measured(self, progress: ProgressCallback = None) -> "Segmentation":
        """Return a copy with `rows` recomputed, reporting to the callback `progress`."""
        annotations = self.prediction.annotations
        job = measure_prediction(
            self.prediction, self.model, annotations, compartments=self.compartments, point_counts=self.counts
        )
        return replace(self, rows=run_to_completion(job, progress)[0])

    def next_point(self, counted: Sequence[Point], seed: int = 0) -> Point:
        """Sample the next point of a blind count with this `seed`, after the points already `counted`."""
        coarse_labels = self.prediction.mask.coarse_labels
        return sample_next_point(self.mask, coarse_labels, self.prediction.class_pixel_counts, counted, seed)

    def with_points(self, counted: Sequence[Point]) -> "Segmentation":
        """Return a copy whose `rows` have the corrected percentage and its interval.

        Each point of `counted` has its class in `named`.
        """
        return replace(self, counts=[PointCount(self.prediction.class_pixel_counts, tuple(counted))]).measured()
