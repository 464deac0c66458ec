"""One image of a project."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from uuid import uuid4

from napari_noisyseg.arrays import Sliceable
from napari_noisyseg.digests import compute_digest
from napari_noisyseg.errors import SlideError, describe_error
from napari_noisyseg.inference.prediction import Prediction
from napari_noisyseg.labels.annotations import SHAPE_KINDS, Annotations
from napari_noisyseg.masks.label_images import read_label_image
from napari_noisyseg.measurements.points import Point, PointCount
from napari_noisyseg.pipeline.analysis import AnalysisCache, AnnotatedImage
from napari_noisyseg.project.paths import is_present
from napari_noisyseg.project.provenance import ImageResult, compute_content_fingerprint
from napari_noisyseg.project.slide_cache import SlideCache
from napari_noisyseg.shapes.shape import Shape
from napari_noisyseg.slides.formats import strip_suffix
from napari_noisyseg.slides.opening import open_slide
from napari_noisyseg.slides.slide import Slide, SlideHeader

CHANGED_CONTENT_WARNING = "its file has changed since it was drawn on: check that the drawings still fit"


@dataclass(eq=False)
class ProjectImage:
    """An image with its annotations and result. Field values are never mutated, so a shallow copy is a snapshot."""

    name: str
    stem: str
    """The stem of its files in a run directory."""
    path: Path | None = None
    """None for an array that exists only in the viewer."""
    key: str = field(default_factory=lambda: uuid4().hex)
    """An id that stays the same when the file moves."""
    fingerprint: str = ""
    """The file's fingerprint when it was last checked."""
    version: str = ""
    """Changes when the pixels do. An array keeps its version when it is saved as a file."""
    is_missing: bool = False
    annotations: Annotations = field(default_factory=Annotations)
    """Shapes only: `open` adds `label_images`."""
    supplied_shapes: frozenset[tuple[str, Shape]] = frozenset()
    """The (kind, shape) pairs from a command's options. The next command replaces them."""
    label_images: Mapping[str, Path | Sliceable] = field(default_factory=dict)
    truth_path: Path | None = None
    point_counts: tuple[PointCount, ...] = ()
    result: ImageResult | None = None
    error: str = ""
    """The message of the last failed measurement."""
    prediction: Prediction | None = None
    """The mask of `result`, if it is loaded."""
    slide: Slide | None = None
    """For a file, set only while the image is displayed."""
    analyses: AnalysisCache = field(default_factory=dict)
    is_standalone: bool = False
    """Whether it was opened by itself rather than with a run."""
    scan_index: int | None = None
    """Set if the file holds several scans."""
    slide_cache: SlideCache | None = None
    """Set within `cache_images`."""

    @property
    def domain_digest(self) -> str:
        """A digest of the pixels and exclusions, which define the area that a point count samples."""
        return compute_digest(self.version, sorted(shape.digest for shape in self.annotations.exclusions))

    @property
    def study_point_count(self) -> PointCount | None:
        """The part of the study's point count that lies on this image."""
        return next((count for count in self.point_counts if count.study and count.domain == self.version), None)

    @property
    def study_points(self) -> tuple[Point, ...]:
        return self.study_point_count.points if self.study_point_count else ()

    @property
    def has_annotations(self) -> bool:
        return bool(self.point_counts) or any(self.get_shapes_by_kind(supplied=False).values())

    @property
    def sheet_names(self) -> tuple[str, str]:
        return self.name, strip_suffix(self.name) if self.scan_index is None else self.stem

    @property
    def source_paths(self) -> list[Path]:
        """The image file and the label image files."""
        return [path for path in (self.path, *self.label_images.values()) if isinstance(path, Path)]

    def get_shapes_by_kind(self, *, supplied: bool) -> dict[str, tuple[Shape, ...]]:
        """Return the shapes from a command's options if `supplied` is true, and the user's own otherwise."""
        return {
            kind: tuple(s for s in getattr(self.annotations, kind) if ((kind, s) in self.supplied_shapes) == supplied)
            for kind in SHAPE_KINDS
        }

    def add_supplied_shapes(self, kind: str, shapes: tuple[Shape, ...]) -> None:
        """Append `shapes` from a command's option to the annotations of `kind`, skipping those already present."""
        existing = getattr(self.annotations, kind)
        existing_set = set(existing)
        added = tuple(shape for shape in shapes if shape not in existing_set)
        self.annotations = replace(self.annotations, **{kind: (*existing, *added)})  # type: ignore[arg-type]
        self.supplied_shapes |= {(kind, shape) for shape in added}

    def add_point_counts(self, counts: Iterable[PointCount]) -> None:
        """Append `counts`, skipping any sampled on a mask for which the image already has a count."""
        counted_masks = [count.pixels for count in self.point_counts]
        self.point_counts += tuple(count for count in counts if count.pixels not in counted_masks)

    def add_load_warnings(self, *warnings: str) -> None:
        """Append `warnings` about annotation files, which appear in the image's flags."""
        self.set_load_warnings((*self.annotations.load_warnings, *warnings))

    def set_load_warnings(self, warnings: Iterable[str]) -> None:
        """Replace the warnings about annotation files with `warnings`."""
        if (warnings := tuple(warnings)) != self.annotations.load_warnings:
            self.annotations = replace(self.annotations, load_warnings=warnings)

    def move_to(self, other: "ProjectImage") -> None:
        """Take the name, stem and path of `other`. The result's files are named by stem, so it may be dropped."""
        if self.stem != other.stem:
            self.result, self.prediction = None, None
        self.name, self.stem, self.path, self.error, self.is_missing = other.name, other.stem, other.path, "", False

    def refresh_fingerprint(self) -> None:
        """Update `is_missing`, and change `version` if the file has changed. An unreadable file keeps its result."""
        if self.path is None:
            return
        self.is_missing = not self.path.exists()
        if (fingerprint := compute_content_fingerprint(self.path)) not in ("", self.fingerprint):
            is_annotated = self.fingerprint and any(self.get_shapes_by_kind(supplied=False).values())
            if is_annotated and CHANGED_CONTENT_WARNING not in self.annotations.load_warnings:
                self.add_load_warnings(CHANGED_CONTENT_WARNING)
            self.fingerprint = self.version = fingerprint
            self.prediction, self.slide, self.analyses = None, None, {}

    def open(self, pixel_size: float | None) -> AnnotatedImage:
        """Open the slide and the label images. `pixel_size`, in µm, overrides the file's."""
        if (slide := self.slide) is None:
            slide = self.slide_cache.get_or_open(self.key, self._open_file) if self.slide_cache else self._open_file()
        labels = {name: read_label_image(s) if isinstance(s, Path) else s for name, s in self.label_images.items()}
        slide = replace(slide, name=self.name, microns_per_pixel=pixel_size or slide.microns_per_pixel)
        analyses = self.analyses if self.slide or self.slide_cache else {}
        return AnnotatedImage(slide, replace(self.annotations, label_images=labels), analyses)

    def _open_file(self) -> Slide:
        """Open `path`. Any failure is a `SlideError`, because it concerns this image alone."""
        try:
            if self.path is None or not is_present(self.path):
                raise SlideError(f"{self.name} is missing. If it has moved, relink it.")
            return open_slide(self.path, scan=self.scan_index)
        except SlideError:
            raise
        except Exception as error:
            raise SlideError(describe_error(error)) from error

    def release_pixels(self) -> None:
        """Drop the slide and its analyses, if the image has a file. The result and the mask stay."""
        if self.path is not None:
            self.slide, self.analyses = None, {}
            if self.prediction is not None:
                self.prediction = replace(self.prediction, reader=replace(self.prediction.reader, slide=Slide([])))

    def set_error(self, reason: object) -> None:
        """Store `reason` with input paths reduced to file names, because tables are shared with other people."""
        self.error = str(reason)
        for path in (self.path, self.truth_path, *self.label_images.values()):
            if isinstance(path, Path):
                self.error = self.error.replace(str(path), path.name).replace(repr(str(path))[1:-1], path.name)


@dataclass(frozen=True)
class LazyImage:
    """An image that is opened on demand, so that training keeps only a few open at a time."""

    image: ProjectImage
    pixel_size: float | None

    def open(self) -> AnnotatedImage:
        return self.image.open(self.pixel_size)

    def read_header(self) -> tuple[SlideHeader, Annotations]:
        """Return the header and annotations, without opening the file if its header is cached."""
        image = self.image
        if not (header := image.slide_cache and image.slide_cache.headers.get(image.key)) or image.label_images:
            return self.open().read_header()
        return SlideHeader(image.name, header.shape, self.pixel_size or header.microns_per_pixel), image.annotations


@contextmanager
def cache_images(images: Sequence[ProjectImage]) -> Iterator[None]:
    """Cache `images` within the block: each is analysed once, and reopened only after a `SlideCache` eviction."""
    cache = SlideCache()
    for image in images:
        image.slide_cache = cache
    try:
        yield
    finally:
        for image in images:
            image.slide_cache = None
            if image.slide is None:
                image.analyses.clear()
