"""A project's images, annotations, model and results, and the digests that detect stale results."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import astuple, dataclass, field, replace
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
from psygnal import Signal

from napari_noisyseg.arrays import Sliceable
from napari_noisyseg.classes import TRICHROME_CLASSES, ClassSchema, get_default_colours, is_name_in, is_same_name
from napari_noisyseg.digests import compute_digest
from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.flags import Flag
from napari_noisyseg.labels.annotations import SHAPE_KINDS
from napari_noisyseg.measurements.areas import WHOLE_REGION
from napari_noisyseg.measurements.cohort import StudyPoints
from napari_noisyseg.measurements.columns import Row
from napari_noisyseg.measurements.compartments import Compartments
from napari_noisyseg.measurements.design import DEFAULT_DESIGN, ComparisonDesign
from napari_noisyseg.measurements.groups import Sample, get_group_names
from napari_noisyseg.measurements.points import PointCount
from napari_noisyseg.models.model import Model
from napari_noisyseg.pipeline.flagging import get_unused_label_flags
from napari_noisyseg.project.annotation_merge import get_annotation_keys
from napari_noisyseg.project.identity import AMBIGUOUS_COPY_WARNING
from napari_noisyseg.project.image import CHANGED_CONTENT_WARNING, ProjectImage
from napari_noisyseg.project.inputs.sheet import read_sheet
from napari_noisyseg.project.inputs.supplied_files import load_overlay_exclusions
from napari_noisyseg.project.provenance import Provenance, TrainingDigests, get_shape_keys
from napari_noisyseg.project.storage.autosave import restore_autosave, write_autosave
from napari_noisyseg.project.storage.run_directory import MODEL_FILE
from napari_noisyseg.registry import SOURCES
from napari_noisyseg.report.tables import StudyTables
from napari_noisyseg.settings import RUNTIME_SETTINGS, Settings
from napari_noisyseg.shapes.shape import Shape
from napari_noisyseg.slides.discovery import find_images
from napari_noisyseg.slides.formats import strip_suffix
from napari_noisyseg.slides.slide import Slide

IDENTITY_WARNINGS = (CHANGED_CONTENT_WARNING, AMBIGUOUS_COPY_WARNING)
"""They stay until the image's shapes are edited or deleted."""


class TrainingStatus(Enum):
    """Why a project's model is out of date."""

    NEEDS_TRAINING = "there is no model"
    NEEDS_RETRAINING = "its settings or labels have changed"
    NEEDS_UPDATE = "only strokes have changed"


@dataclass(eq=False)
class Project:
    """The state of one study. Field values are replaced and never mutated, as in `ProjectImage`."""

    settings: Settings = field(default_factory=Settings)
    colours: Sequence[str] = field(default_factory=lambda: get_default_colours(len(TRICHROME_CLASSES)))
    images: Sequence[ProjectImage] = ()
    unlisted_images: Sequence[ProjectImage] = ()
    """Images that were removed from the study, retained for their annotations."""
    samples: Mapping[str, Sample] | None = None
    notes: Sequence[str] = ()
    """Messages about input files and sheet rows that were not used."""
    sheet_path: Path | None = None
    """The file that `samples` came from. It is read again whenever the project is opened."""
    sheet_notes: Sequence[str] = ()
    """The `notes` that are about that file."""
    compartments: Compartments = field(default_factory=Compartments)
    reference_group: str | None = None
    """The group that the others are compared with; None is the sheet's first."""
    comparison_design: ComparisonDesign = DEFAULT_DESIGN
    writes_overlays: bool = False
    writes_geojson: bool = False
    """Whether a study also writes each image's overlay, and its mask as GeoJSON."""
    model: Model | None = None
    model_id: str = ""
    """The id that current results have. If an earlier algorithm made them, it differs from `model.id`."""
    model_file: str = MODEL_FILE
    training_digests: TrainingDigests | None = None
    run_path: Path | None = None
    """The run directory that it was opened from or saved to."""
    saved_digest: str = ""
    """The value of `compute_state_digest` when it was last opened or saved."""
    saved_state: "Project | None" = None
    """A copy of what `run_path` held at `saved_revision`: the base for merging another writer's changes."""
    saved_revision: str = ""

    changed = Signal()

    @property
    def all_images(self) -> list[ProjectImage]:
        return [*self.images, *self.unlisted_images]

    def record_saved_state(self, revision: str) -> None:
        """Record that the run directory, at `revision`, holds exactly this project."""
        listed, unlisted = (
            [replace(image, prediction=None, slide=None, analyses={}, slide_cache=None) for image in images]
            for images in (self.images, self.unlisted_images)
        )
        self.saved_state = replace(self, images=listed, unlisted_images=unlisted, saved_state=None)
        self.saved_revision = revision

    def get_saved_images(self) -> dict[str, ProjectImage]:
        """Return the listed images of `saved_state` by key."""
        return {image.key: image for image in self.saved_state.images} if self.saved_state else {}

    def compute_training_digests(self, names: Mapping[str, str] | None = None) -> TrainingDigests:
        """Return the digests that a model trained now would have, if the images had `names`, which are by key."""
        settings, labels, strokes = self.settings.model_dump(exclude={"device", "check_stain"}), {}, {}
        for image in self.images:
            shapes, name = image.annotations, (names or {}).get(image.key, image.name)
            if any(keys := (get_shape_keys(shapes.boxes), get_shape_keys(shapes.tiles), list(image.label_images))):
                labels[name] = keys
            if shapes.strokes:
                strokes[name] = get_shape_keys(shapes.strokes)
        return TrainingDigests(compute_digest(settings), compute_digest(labels), compute_digest(strokes))

    def get_training_status(self) -> TrainingStatus | None:
        """Return the training that the model needs, or None if it is up to date."""
        if self.model is None:
            return TrainingStatus.NEEDS_TRAINING
        current, trained = self.compute_training_digests(), self.training_digests
        if trained is None or current.settings != trained.settings or self.model.classes != self.settings.classes:
            return TrainingStatus.NEEDS_RETRAINING
        if self.settings.method in SOURCES:
            return None
        if current.labels != trained.labels:
            return TrainingStatus.NEEDS_RETRAINING
        return TrainingStatus.NEEDS_UPDATE if current.strokes != trained.strokes else None

    def compute_mask_digest(self, image: ProjectImage, model_id: str) -> str:
        """Return a digest of all that the mask of `image` depends on, under the model with `model_id`."""
        outside_class, clipping_boxes = image.annotations.get_clipping_boxes(self.settings)
        box_keys, override_keys = get_shape_keys(clipping_boxes), get_shape_keys(image.annotations.override_regions)
        options = (self.settings.pixel_size, self.settings.check_stain, outside_class, box_keys, *override_keys)
        return compute_digest(model_id, image.domain_digest, options)

    def compute_provenance(self, image: ProjectImage) -> Provenance:
        """Return the provenance that a result for `image` would have now."""
        mask_digest = self.compute_mask_digest(image, self.model_id)
        measurement_digest = compute_digest(
            mask_digest,
            image.name,
            get_shape_keys(image.annotations.regions),
            astuple(self.compartments),
            # The answers in a study's count do not affect an image's own rows.
            [astuple(count) for count in image.point_counts if not count.study],
            [point.order for point in image.study_points],
            image.annotations.load_warnings,
            self.get_unused_label_flags(image),
        )
        return Provenance(self.model_id, mask_digest, measurement_digest)

    def get_unused_label_flags(self, image: ProjectImage) -> list[Flag]:
        """Return a flag if `image` has shapes or label images that the model was not trained on."""
        annotations = replace(image.annotations, label_images=image.label_images)  # type: ignore[arg-type]
        return get_unused_label_flags(self.model.card, annotations, self.settings) if self.model else []

    def is_result_current(self, image: ProjectImage) -> bool:
        """Return whether `image` has a result that matches all the current inputs."""
        return image.result is not None and image.result.provenance == self.compute_provenance(image)

    def is_mask_current(self, image: ProjectImage) -> bool:
        """Return whether `image` has a result whose mask matches the current inputs."""
        result = image.result
        return result is not None and result.provenance.mask_digest == self.compute_mask_digest(image, self.model_id)

    def needs_only_remeasuring(self, image: ProjectImage) -> bool:
        """Return whether the result of `image` is stale only because its regions, compartments or points changed."""
        if image.prediction is None or self.is_result_current(image):
            return False
        annotations = replace(image.annotations, regions=image.prediction.annotations.regions)
        return self.is_mask_current(replace(image, annotations=annotations))

    def get_image_rows(self, image: ProjectImage) -> list[Row]:
        """Return the rows of `image` if its result is current, or else one row whose status gives the reason."""
        if image.result and self.is_result_current(image):
            return image.result.rows
        status = "stale: the model, the image or its regions changed since" if image.result else "not measured yet"
        return [{"image": image.name, "region": WHOLE_REGION, "status": image.error or status, "flags": ""}]

    def build_tables(self) -> StudyTables:
        """Build the image, subject, group and comparison tables from the current results."""
        rows = [row for image in self.images for row in self.get_image_rows(image)]
        points, design = self.collect_study_points(), self.comparison_design
        return StudyTables.from_rows(
            rows, self.schema, self.samples, versus=self.reference_group, points=points, design=design
        )

    @property
    def population_digest(self) -> str:
        """A digest of the images that a study's point count samples."""
        return compute_digest(sorted(image.version for image in self.images if image.name in (self.samples or ())))

    def collect_study_points(self) -> StudyPoints | None:
        """Return the study's points on images with a current result, or None if there are no such images."""
        points_by_image, population_digests = {}, set()
        for image in self.images:
            if (count := image.study_point_count) and image.result and self.is_result_current(image):
                pairs = zip(count.points, image.result.point_class_ids, strict=True)
                points = [replace(point, predicted=class_id) for point, class_id in pairs if class_id]
                points_by_image[image.name] = points
                population_digests.add(count.study)
        return StudyPoints(points_by_image, population_digests == {self.population_digest}) if points_by_image else None

    def compute_state_digest(self) -> str:
        """Return a digest of everything that saving writes."""
        images = []
        for image in self.images:
            shape_keys = [get_shape_keys(getattr(image.annotations, kind)) for kind in SHAPE_KINDS]
            point_counts = list(map(astuple, image.point_counts))
            images.append((image.key, str(image.path), shape_keys, point_counts, list(image.label_images)))
        results = [image.result.provenance for image in self.images if image.result]
        settings, compartments = self.settings.model_dump(exclude={"device"}), astuple(self.compartments)
        study = (self.samples, compartments, self.reference_group, self.writes_overlays, self.writes_geojson)
        design = self.comparison_design.model_dump(), str(self.sheet_path)
        return compute_digest(settings, self.colours, study, design, self.model_id, images, results)

    @property
    def is_modified(self) -> bool:
        """Whether closing it would lose more than annotations, which are autosaved."""
        return self.compute_state_digest() != self.saved_digest if self.run_path else self.model is not None

    def load_sheet(self, path: Path) -> None:
        """Read `samples` from the sample sheet at `path`, and store `path`. If it raises, nothing has changed."""
        self.samples, sheet_notes = read_sheet(path, [image.sheet_names for image in self.images])
        self.notes = [*(note for note in self.notes if note not in self.sheet_notes), *sheet_notes]
        self.sheet_path, self.sheet_notes = path.absolute(), sheet_notes

    def refresh_sheet(self) -> list[str]:
        """Read `sheet_path` again, and drop choices of groups that it no longer has. Return any error message."""
        if self.sheet_path is None:
            return []
        try:
            self.load_sheet(self.sheet_path)
        except NoisysegError as error:
            return [f"{error} The subjects and groups that were last read are used."]
        groups, design = get_group_names(self.samples or {}), self.comparison_design
        if self.reference_group and not is_name_in(self.reference_group, groups):
            self.reference_group = None
        if (pairs := tuple(p for p in design.pairs if all(is_name_in(name, groups) for name in p))) != design.pairs:
            self.comparison_design = design.replace_fields(pairs=pairs)
        return []

    def set_images(self, listed: Sequence[ProjectImage], known: Iterable[ProjectImage]) -> None:
        """Make `listed` the images, and retain the others in `known` as unlisted if they have annotations."""
        listed_set, stems = set(listed), {image.stem.casefold() for image in listed}
        self.images = listed
        self.unlisted_images = [image for image in known if image not in listed_set and image.has_annotations]
        for image in self.unlisted_images:
            if image.stem.casefold() in stems:
                image.stem = f"{image.key}/{image.stem}"
            stems.add(image.stem.casefold())

    def add_files(self, paths: Sequence[Path]) -> list[ProjectImage]:
        """Add the images in `paths`, which are files or directories. Return them, including any already present."""
        candidates = (*self.unlisted_images, *self.images)
        images_by_scan = {(image.path.resolve(), image.scan_index): image for image in candidates if image.path}
        files = {(file.path.resolve(), file.scan_index): file for file in find_images(paths)}
        for scan, file in files.items():
            if scan not in images_by_scan:
                images_by_scan[scan] = ProjectImage(
                    file.name, file.output_stem, file.path.absolute(), is_standalone=True, scan_index=file.scan_index
                )
        images, listed = [images_by_scan[scan] for scan in files], set(self.images)
        self._add_images([image for image in images if image not in listed])
        return images

    def add_slide(self, slide: Slide) -> ProjectImage:
        """Add `slide` as an image that has no file, and return that image."""
        level = slide.levels[-1]
        top, left = (max(side // 2 - 256, 0) for side in level.shape[:2])
        centre = np.ascontiguousarray(level[top : top + 512, left : left + 512])
        version = compute_digest((slide.name, slide.shape, hashlib.sha256(centre.tobytes()).hexdigest()), None)
        image = ProjectImage(slide.name, strip_suffix(slide.name), version=version, slide=slide, is_standalone=True)
        self._add_images([image])
        return image

    def _add_images(self, added_images: Iterable[ProjectImage]) -> None:
        unlisted, images = set(self.unlisted_images), list(self.images)
        names = {image.name for image in self.all_images}
        stems = {image.stem.casefold() for image in self.all_images}
        for image in added_images:
            if image not in unlisted:
                number, prefix, stem = 1, "", sanitise_stem(image.stem)
                while prefix + image.name in names or (prefix + stem).casefold() in stems:
                    number += 1
                    prefix = f"{number}/"
                image.name, image.stem = prefix + image.name, prefix + stem
                names.add(image.name)
                stems.add(image.stem.casefold())
                self.add_missing_classes(restore_autosave(image, None), image)
                load_overlay_exclusions(image)
            images.append(image)
            self.images = images
        self.unlisted_images = [image for image in self.unlisted_images if image not in images]
        self.changed.emit()

    def remove_image(self, image: ProjectImage) -> None:
        """Remove `image` from `images`. Its annotations are restored if it is added again."""
        self.images = [other for other in self.images if other is not image]
        if image.has_annotations and image.path:
            self.unlisted_images = [*self.unlisted_images, image]
        self.changed.emit()

    def set_shapes(self, image: ProjectImage, **shapes: tuple[Shape, ...]) -> None:
        """Replace the `boxes`, `strokes`, `regions` or `tiles` of `image`, and autosave."""
        previous = copy(image)
        image.annotations = replace(image.annotations, **shapes)  # type: ignore[arg-type]
        image.set_load_warnings(text for text in image.annotations.load_warnings if text not in IDENTITY_WARNINGS)
        self.write_autosave(image, previous)
        self.changed.emit()

    def set_point_count(self, image: ProjectImage, count: PointCount) -> None:
        """Replace the count of `image` that was sampled on the same mask as `count`, and autosave."""
        previous, others = copy(image), tuple(other for other in image.point_counts if other.pixels != count.pixels)
        image.point_counts = (*others, count) if count.points else others
        self.write_autosave(image, previous)
        self.changed.emit()

    def set_label_images(self, image: ProjectImage, labels: Mapping[str, Path | Sliceable]) -> None:
        """Validate `labels`, keyed by source name, and make them sources for `image` beside the built-in ones."""
        replace(image, label_images=labels).open(None)
        image.label_images = labels
        if labels and self.settings.sources is None and self.settings.is_trichrome:
            sources = self.settings.get_built_in_sources(has_label_images=False)
            self.settings = self.settings.replace_fields(sources=sources)
        self.changed.emit()

    def write_autosave(self, image: ProjectImage, previous: ProjectImage | None = None) -> None:
        """Autosave `image`. `previous` is a copy from before the edit, if there was one."""
        saved_images = self.saved_state.all_images if self.saved_state else ()
        saved_keys = next((get_annotation_keys(other) for other in saved_images if other.key == image.key), frozenset())
        write_autosave(image, self.run_path, self.palette, previous or image, saved_keys)

    def update_settings(self, **fields: Any) -> None:
        """Replace the given `fields` of `settings`."""
        self.settings = self.settings.replace_fields(**fields)
        self.changed.emit()

    def update_compartments(self, **fields: Any) -> None:
        """Replace the given `fields` of `compartments`."""
        self.compartments = replace(self.compartments, **fields)
        self.changed.emit()

    @property
    def palette(self) -> dict[str, str]:
        return dict(zip(self.settings.classes, self.colours, strict=True))

    def get_palette(self, classes: Sequence[str]) -> dict[str, str]:
        """Return a colour for each of `classes`: the user's, or the default for a class that is not in `palette`."""
        palette, defaults = self.palette, get_default_colours(len(classes))
        return {name: palette.get(name, default) for name, default in zip(classes, defaults, strict=True)}

    @property
    def schema(self) -> ClassSchema:
        """The classes of the results: the model's, or those of `settings` if there is no model."""
        return (self.model.card.settings if self.model else self.settings).class_schema

    @property
    def mask_colours(self) -> list[str]:
        return list(self.get_palette(self.schema.names).values())

    @property
    def stain(self) -> str | None:
        """The stain in `settings`, or else the model's."""
        return self.settings.stain or (self.model.card.settings.stain if self.model else None)

    def add_missing_classes(self, palette: Mapping[str, str], image: ProjectImage) -> None:
        """Add the classes in `palette` that label shapes of `image`. An unannotated project takes all of `palette`."""
        labels = {shape.label for shape in image.annotations.labelled_shapes}
        if not (labels and palette):
            return
        other_images = (other for other in self.images if other is not image)
        if self.model is None and not any(other.annotations.labelled_shapes for other in other_images):
            self.settings, self.colours = self.settings.replace_classes(tuple(palette)), list(palette.values())
        for name, colour in palette.items():
            if is_name_in(name, labels) and not is_name_in(name, self.settings.classes):
                self.add_class(name, colour)

    def add_class(self, name: str, colour: str | None = None) -> None:
        """Append the class `name`, with `colour` ("#rrggbb") or the next default colour."""
        self.settings = self.settings.replace_fields(classes=(*self.settings.classes, name))
        self.colours = [*self.colours, colour or get_default_colours(len(self.settings.classes))[-1]]
        self.changed.emit()

    def recolour_class(self, index: int, colour: str) -> None:
        """Set the `colour` ("#rrggbb") of the class at `index`."""
        self.colours = [colour if i == index else old_colour for i, old_colour in enumerate(self.colours)]
        self.changed.emit()

    def rename_class(self, index: int, name: str) -> None:
        """Rename the class at `index` to `name` in the settings, the shapes and the model."""
        previous, was_up_to_date = self.settings, self.get_training_status() is None
        self.settings = previous.replace_class_name(index, name)
        old_name, name = previous.classes[index], self.settings.classes[index]

        def relabel(shapes: tuple[Shape, ...]) -> tuple[Shape, ...]:
            return tuple(replace(s, label=name) if is_same_name(s.label, old_name) else s for s in shapes)

        for image in self.all_images:
            if (annotations := image.annotations).labelled_shapes:
                self.set_shapes(image, boxes=relabel(annotations.boxes), strokes=relabel(annotations.strokes))
        has_same_roles = previous.is_trichrome == self.settings.is_trichrome
        if self.model and self.model.classes == previous.classes and has_same_roles:
            model = self.model.copy_to_cpu()
            model.card = model.card.replace_fields(settings=model.card.settings.replace_class_name(index, name))
            self.set_model(model, self.compute_training_digests() if was_up_to_date else self.training_digests)
        self.changed.emit()

    def remove_class(self, index: int) -> None:
        """Remove the class at `index`, or raise if a box or stroke uses it."""
        name = self.settings.classes[index]
        for image in self.images:
            if is_name_in(name, (shape.label for shape in image.annotations.labelled_shapes)):
                raise NoisysegError(f"{image.name} has boxes or strokes of {name}. Delete them first.")
        self.settings = self.settings.replace_classes([other for other in self.settings.classes if other != name])
        self.colours = [colour for i, colour in enumerate(self.colours) if i != index]
        self.changed.emit()

    def list_unannotated_classes(self) -> list[str]:
        """Return the classes that have no box or stroke, and are neither built in nor the `outside` class."""
        labels = {shape.label for image in self.images for shape in image.annotations.labelled_shapes}
        labels |= {self.settings.outside or "", *self.settings.class_schema.built_in_classes}
        return [name for name in self.settings.classes if not is_name_in(name, labels)]

    def set_model(self, model: Model | None, digests: TrainingDigests | None, file_name: str = MODEL_FILE) -> None:
        """Set `model`, the `digests` of its training inputs, and its `file_name` in the run directory."""
        self.model, self.model_id = model, model.id if model else ""
        self.training_digests, self.model_file = digests, file_name

    def refresh_model_id(self) -> None:
        """Take the model's present id before segmenting, which makes the results of an earlier algorithm stale."""
        if self.model and (model_id := self.model.id) != self.model_id:
            self.model_id = model_id

    def has_current_stored_mask(self, image: ProjectImage) -> bool:
        """Return whether `image` can be measured without segmenting it."""
        if image.result is None or not self.is_mask_current(image):
            return False
        return bool(image.prediction) or any(not n.endswith(".geojson") for n in image.result.find_intact_masks())

    def import_model(self, model: Model) -> None:
        """Adopt a saved `model` and its settings, retaining any other class that has shapes in this project."""
        palette, model_settings = self.palette, model.card.settings
        runtime_fields = self.settings.model_dump(include=RUNTIME_SETTINGS - {"outside"})
        colours = list(self.get_palette(model_settings.classes).values())
        self.settings, self.colours = model_settings.replace_fields(**runtime_fields), colours
        self.set_model(model, self.compute_training_digests())
        for image in self.images:
            self.add_missing_classes(palette, image)
        self.changed.emit()

    def create_snapshot(self) -> "Project":
        """Return a copy that is unaffected by later changes to this project or its images."""
        return replace(self, images=list(map(copy, self.images)), unlisted_images=list(map(copy, self.unlisted_images)))

    def get_matching_image(self, image: ProjectImage) -> ProjectImage:
        """Return this project's copy of `image`, which may belong to another snapshot."""
        return next(other for other in self.images if other.key == image.key)


def sanitise_stem(name: str) -> str:
    """Return `name`, which may be any layer name, as a safe relative path."""
    return "/".join(re.sub(r'[<>:"\\|?*]|^\.|^$', "_", part) for part in name.split("/"))
