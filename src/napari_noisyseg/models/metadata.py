"""The metadata stored with a model, and the preprocessing that it determines."""

from importlib.metadata import version

from pydantic import Field

from napari_noisyseg.classes import FALLBACK_CLASS_IDS, is_name_in
from napari_noisyseg.labels.annotations import Annotations
from napari_noisyseg.preprocessing.analysis import AnalysisOverrides, ArtefactDetector, SlideAnalysis, analyse_slide
from napari_noisyseg.preprocessing.config import PreprocessingConfig
from napari_noisyseg.preprocessing.reader import SlideReader
from napari_noisyseg.preprocessing.reinhard import compute_reinhard_table
from napari_noisyseg.progress import Job
from napari_noisyseg.records import StoredRecord, declare_stored_keys
from napari_noisyseg.registry import STAINS
from napari_noisyseg.settings import Settings
from napari_noisyseg.slides.slide import Slide
from napari_noisyseg.stains.dyes import Dyes
from napari_noisyseg.stains.statistics import StainStatistics
from napari_noisyseg.structures.detector import StructureDetector
from napari_noisyseg.structures.rules.detector import RuleBasedDetector


class ModelMetadata(StoredRecord):
    model_config = declare_stored_keys(
        "settings",
        "microns_per_pixel",
        "mean_transitions",
        "clean_ratios",
        preprocessing="preprocessing",
        package_version="version",
        source_names="sources",
        image_count="images",
        has_mixed_calibration="mixed_sizes",
        dye_colours="staining",
        stroke_pixel_count="stroke_pixels",
        labelled_shape_digests="marks",
        excluded_images="left_out",
        detected_class_ids="found",
        untrained_class_ids="untaught",
        low_recall_class_ids="indistinct",
    )

    package_version: str = Field(default_factory=lambda: version("napari-noisyseg"))
    settings: Settings
    """Includes the classes and the detected stain."""
    preprocessing: PreprocessingConfig = Field(default_factory=PreprocessingConfig)
    microns_per_pixel: float | None = Field(None, gt=0)
    """The working resolution; None if no training image had a pixel size."""
    source_names: tuple[str, ...] = ()
    image_count: int = 0
    """The number of training images."""
    has_mixed_calibration: bool = False
    """Whether only some training images had a pixel size."""
    dye_colours: list[list[list[float] | None]] = []
    """Each training image's muscle and collagen colour."""
    mean_transitions: dict[str, list[list[float]]] = {}
    """By source: a matrix indexed by true class, then observed class."""
    clean_ratios: dict[str, float] = {}
    """By source: pixels where it agrees with the clean label over pixels where it does not (thesis 3.1)."""
    stroke_pixel_count: int = 0
    labelled_shape_digests: tuple[str, ...] | None = None
    """The digest of each box and stroke used in training. None if that is unknown."""
    excluded_images: dict[str, str] = {}
    """The images that were excluded from training, each with the reason."""
    detected_class_ids: dict[str, int] = {}
    """The id of fat and of blood, where they are classes."""
    untrained_class_ids: tuple[int, ...] = ()
    """The detected class ids that had no labels. The network has no output for them."""
    low_recall_class_ids: tuple[int, ...] = ()
    """The ids of classes whose boxes are so similar to the other tissue that they are rarely predicted."""

    @property
    def trained_class_ids(self) -> list[int]:
        """The id of each of the network's classes."""
        return sorted(set(range(1, len(self.settings.classes) + 1)) - set(self.untrained_class_ids))

    @property
    def network_settings(self) -> Settings:
        classes = tuple(self.settings.classes[class_id - 1] for class_id in self.trained_class_ids)
        return self.settings.model_copy(update={"classes": classes})

    @property
    def network_class_indices(self) -> list[int]:
        """For each class, the index of the network output that contains it."""
        class_ids = list(range(1, len(self.settings.classes) + 1))
        for name, class_id in self.detected_class_ids.items():
            if class_id in self.untrained_class_ids:
                class_ids[class_id - 1] = FALLBACK_CLASS_IDS[name]
        return [self.trained_class_ids.index(class_id) for class_id in class_ids]

    def create_detector(self, reader: SlideReader, annotations: Annotations) -> StructureDetector:
        """Create the fat and blood detector for the slide of `reader` and its `annotations`."""
        # Only the shapes that it was trained on are used, so that a mask changes only when its model does.
        digests, classes = set(self.labelled_shape_digests or ()), self.settings.classes
        boxes, strokes = (
            tuple(shape for shape in shapes if shape.digest in digests and is_name_in(shape.label, classes))
            for shapes in (annotations.boxes, annotations.strokes)
        )
        stroke_image = annotations.stroke_image if self.stroke_pixel_count else None
        return RuleBasedDetector(
            self.detected_class_ids, self.settings, reader, Annotations(boxes, strokes, stroke_image=stroke_image)
        )

    @property
    def is_adaptive(self) -> bool:
        """Whether its network adapts to each slide's dyes."""
        return self.preprocessing.adapts_to_dyes and self.settings.starts_from_reference

    def get_dyes(self, statistics: StainStatistics) -> Dyes:
        """Return the dyes that its sources use on the slide with these `statistics`."""
        return self.preprocessing.fixed_dyes or statistics.get_dyes(self.settings.stain)

    def analyse_slide(self, slide: Slide, scale: float, overrides: AnalysisOverrides) -> Job[SlideAnalysis]:
        """Analyse `slide` without regard to the stain or Reinhard's method, as the stain check needs it."""
        return analyse_slide(slide, scale, overrides, is_trichrome=self.settings.is_trichrome, detector=self._detector)

    def adapt_analysis(
        self, analysis: SlideAnalysis, slide: Slide, scale: float, overrides: AnalysisOverrides
    ) -> Job[SlideAnalysis]:
        """Return the result of `analyse_slide` as this model's stain and Reinhard's method change it."""
        statistics, stain = analysis.stain_statistics, self.settings.stain
        table = compute_reinhard_table(statistics, self.get_dyes(statistics), stain) if self.settings.reinhard else None
        is_saturated = any(part.colour_transform.is_saturation_corrected for part in (analysis, *analysis.sections))
        if table is None and (not is_saturated or stain is None or STAINS[stain].restores_saturation):
            return analysis
        return (
            yield from analyse_slide(
                slide,
                scale,
                overrides,
                is_trichrome=self.settings.is_trichrome,
                detector=self._detector,
                stain=stain,
                reinhard_table=table,
            )
        )

    @property
    def _detector(self) -> ArtefactDetector | None:
        is_enabled = self.settings.is_trichrome and self.preprocessing.applies_corrections
        return RuleBasedDetector.artefact_detector if is_enabled else None

    def get_architecture_key(self) -> tuple[object, ...]:
        """Return a key that is equal for two models only if one can be initialised from the other."""
        settings = self.settings
        options = settings.method, settings.recipe, settings.stain, settings.is_trichrome, len(settings.classes)
        return self.preprocessing, self.is_adaptive, *options, self.source_names, self.untrained_class_ids
