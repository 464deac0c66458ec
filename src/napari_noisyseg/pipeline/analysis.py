"""A slide with its annotations and cached analysis, and the resolution at which a model reads it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from statistics import median_low
from typing import Protocol

from napari_noisyseg.errors import NoisysegError, SlideError
from napari_noisyseg.flags import Flag, FlagCode
from napari_noisyseg.labels.annotations import Annotations
from napari_noisyseg.models.metadata import ModelMetadata
from napari_noisyseg.preprocessing.analysis import SlideAnalysis, compute_overview_scale
from napari_noisyseg.preprocessing.reader import SlideReader
from napari_noisyseg.progress import Job
from napari_noisyseg.settings import Settings
from napari_noisyseg.slides.overview import read_overview
from napari_noisyseg.slides.slide import Slide, SlideHeader
from napari_noisyseg.stains.classifier import select_stain
from napari_noisyseg.stains.validation import check_background, check_stain, compute_collagen_fraction

DEFAULT_RESOLUTION = 0.5
_INTEGER_SCALE_TOLERANCE = 0.1
_MAX_UPSAMPLING = 16
_MAX_REINHARD_SHIFT = 0.03

type AnalysisCache = dict[str, tuple[object, SlideAnalysis]]
"""An image's latest "unadapted" and "adapted" analysis, each with the options that it depends on."""


def select_training_resolution(pixel_sizes: Iterable[float | None]) -> float | None:
    """Return the median of the known `pixel_sizes` in µm, at least `DEFAULT_RESOLUTION`, or None if none is known."""
    known_sizes = [size for size in pixel_sizes if size]
    return max(DEFAULT_RESOLUTION, median_low(known_sizes)) if known_sizes else None


def compute_model_scale(slide: Slide, resolution: float | None) -> float:
    """Return level-0 pixels per model pixel at `resolution` (µm). A near-integer is rounded, to avoid blurring."""
    if not (resolution and slide.microns_per_pixel):
        return 1
    scale = resolution / slide.microns_per_pixel
    return round(scale) if abs(round(scale) / scale - 1) <= _INTEGER_SCALE_TOLERANCE else scale


@dataclass(frozen=True, eq=False)
class AnnotatedImage:
    slide: Slide
    annotations: Annotations = field(default_factory=Annotations)
    analysis_cache: AnalysisCache = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        images = {**self.annotations.label_images, "stroke": self.annotations.stroke_image}
        for name, image in images.items():
            if image is not None and tuple(image.shape) != self.slide.shape:
                raise NoisysegError(
                    f"The {name} labels of {self.slide.name} have shape {tuple(image.shape)}, but the image has shape "
                    f"{self.slide.shape}. They must be the size of its finest level."
                )

    def open(self) -> "AnnotatedImage":
        return self

    def read_header(self) -> tuple[SlideHeader, Annotations]:
        return self.slide.header, self.annotations

    def analyse(self, metadata: ModelMetadata) -> Job[SlideReader]:
        """Return a reader of the slide as the model with `metadata` preprocesses it."""
        reader, settings = (yield from self.analyse_unadapted(metadata)), metadata.settings
        key = (reader.analysis, settings.stain, metadata.preprocessing, settings.reinhard)
        job = metadata.adapt_analysis(reader.analysis, self.slide, reader.scale, self.annotations.analysis_overrides)
        analysis = yield from self._get_or_analyse("adapted", key, job)
        return reader if analysis is reader.analysis else replace(reader, analysis=analysis)

    def analyse_unadapted(self, metadata: ModelMetadata) -> Job[SlideReader]:
        """Run `analyse` without the stain of `metadata`, or Reinhard normalisation, which would hide a wrong stain."""
        slide, annotations, resolution = self.slide, self.annotations, metadata.microns_per_pixel
        if (scale := compute_model_scale(slide, resolution)) < 1 / _MAX_UPSAMPLING:
            raise SlideError(
                f"The pixel size, {slide.microns_per_pixel:g} µm, is far coarser than the model's resolution, "
                f"{resolution:g} µm. Check the pixel size, or train a model on images like it."
            )
        options = (scale, metadata.settings.is_trichrome, metadata.preprocessing.applies_corrections)
        key = (options, annotations.exclusions, annotations.override_regions)
        job = metadata.analyse_slide(slide, scale, annotations.analysis_overrides)
        analysis = yield from self._get_or_analyse("unadapted", key, job)
        return SlideReader(slide, analysis, scale, (yield from read_overview(slide, compute_overview_scale(slide))))

    def _get_or_analyse(self, stage: str, key: object, job: Job[SlideAnalysis]) -> Job[SlideAnalysis]:
        cached_key, analysis = self.analysis_cache.get(stage, (None, None))
        if analysis is None or cached_key != key:
            analysis = yield from job
            self.analysis_cache[stage] = key, analysis
        return analysis

    def analyse_and_check_stain(
        self, metadata: ModelMetadata, call_settings: Settings
    ) -> Job[tuple[SlideReader, list[Flag]]]:
        """Return the result of `analyse` and the stain flags. A wrong stain raises if `call_settings.check_stain`."""
        settings, flags = metadata.settings, []
        reader = yield from self.analyse_unadapted(metadata)
        unadapted = reader.analysis
        if settings.is_trichrome and call_settings.check_stain:
            check_background(reader.raw_overview, unadapted.tissue_map.artefact_mask)
            statistics = unadapted.stain_statistics
            flags = check_stain(statistics, settings.stain or select_stain([statistics.prediction]))
        reader = yield from self.analyse(metadata)
        if settings.is_trichrome and settings.reinhard:
            before, after = (
                compute_collagen_fraction(statistics.histogram, statistics.white_point, metadata.get_dyes(statistics))
                for statistics in (unadapted.stain_statistics, reader.analysis.stain_statistics)
            )
            if abs(after - before) > _MAX_REINHARD_SHIFT:
                flags.append(Flag(FlagCode.REINHARD_SHIFT))
        return reader, flags


class ImageSource(Protocol):
    """An image that is opened on demand, so that a study holds only a few open at a time."""

    def open(self) -> AnnotatedImage: ...

    def read_header(self) -> tuple[SlideHeader, Annotations]:
        """Return the header and the annotations. The image is opened only if its header is not cached."""
