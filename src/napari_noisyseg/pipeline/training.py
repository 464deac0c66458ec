"""Training one model on all the images of a run."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil, prod

import numpy as np

from napari_noisyseg.errors import NoisysegError, SlideError, wrap_image_errors
from napari_noisyseg.labels.annotations import Annotations
from napari_noisyseg.models.metadata import ModelMetadata
from napari_noisyseg.models.model import Model
from napari_noisyseg.networks.devices import choose_device
from napari_noisyseg.parallel import map_jobs
from napari_noisyseg.pipeline.analysis import ImageSource, select_training_resolution
from napari_noisyseg.pipeline.flagging import count_out_of_bounds
from napari_noisyseg.progress import Job
from napari_noisyseg.registry import SOURCES
from napari_noisyseg.settings import Settings
from napari_noisyseg.slides.slide import SlideHeader
from napari_noisyseg.stains.classifier import StainPrediction, select_stain
from napari_noisyseg.stains.validation import check_brightfield, compute_class_transmittance, select_unambiguous_stain
from napari_noisyseg.training.dataset import BOX_SOURCE, TrainingDataset, build_training_dataset
from napari_noisyseg.training.regression import get_default_feature_kind, train_regression
from napari_noisyseg.training.trainer import train_network

_TOTAL_TILE_COUNT = 192
_MAX_IMAGES, _MAX_ADAPTIVE_IMAGES, _MAX_REPLAY_IMAGES = 256, 64, 6
"""Limits on unlabelled images. An adaptive network needs fewer, and fine-tuning replays only a few."""
_STAIN_SAMPLE_SIZE = 15
_MAX_PIXEL_SIZE_RATIO = 3
"""An image with pixels more than this many times the model's, such as an overview, is measured but not sampled."""

type _DyeColours = list[list[float] | None]


class NoUsableImagesError(NoisysegError):
    """Every image was rejected. `reasons` maps each image's index to its error message."""

    def __init__(self, reasons: dict[int, str]) -> None:
        super().__init__(next(iter(reasons.values())))
        self.reasons = reasons


@dataclass(frozen=True)
class _ImageMetadata:
    name: str
    microns_per_pixel: float | None
    pixel_count: int
    sources: tuple[str, ...]
    has_annotations: bool
    shape_digests: tuple[str, ...]
    class_ids: frozenset[int]
    """The classes that its labels may contain."""


class _TrainingInputs:
    """The images of one training, with their headers, their errors so far, and the label sources."""

    def __init__(self, images: Sequence[ImageSource], settings: Settings) -> None:
        self.images, self.settings = images, settings
        self.headers: dict[int, _ImageMetadata] = {}
        self.errors: dict[int, str] = {}
        for index, image in enumerate(images):
            try:
                with wrap_image_errors():
                    self.headers[index] = _create_image_metadata(*image.read_header(), settings)
            except SlideError as error:
                self.errors[index] = str(error)
        if not self.headers:
            raise NoUsableImagesError(self.errors)
        self.user_sources = list(dict.fromkeys(name for header in self.headers.values() for name in header.sources))
        has_label_images = any(name != BOX_SOURCE for name in self.user_sources)
        self.built_in_sources = settings.get_built_in_sources(has_label_images=has_label_images)
        self.sources = (*self.built_in_sources, *self.user_sources)

    @property
    def usable_headers(self) -> dict[int, _ImageMetadata]:
        return {index: header for index, header in self.headers.items() if index not in self.errors}

    @property
    def excluded_images(self) -> dict[str, str]:
        return {
            self.headers[index].name: error for index, error in sorted(self.errors.items()) if index in self.headers
        }

    @property
    def resolution(self) -> float | None:
        return select_training_resolution(header.microns_per_pixel for header in self.usable_headers.values())

    def get_pixel_count(self, index: int) -> int:
        return self.headers[index].pixel_count


def compute_tiles_per_image(image_count: int) -> int:
    """Return how many training tiles to take from each of `image_count` images."""
    return ceil(_TOTAL_TILE_COUNT / image_count)


def train_model(images: Sequence[ImageSource], settings: Settings, *, initial_model: Model | None = None) -> Job[Model]:
    """Train a model with `settings` on `images`, excluding those that are unreadable or have another stain.

    If `initial_model` is a network with the same classes and sources, it is fine-tuned, which is much faster.
    """
    device, inputs = choose_device(settings.device), _TrainingInputs(images, settings)
    _check_inputs(inputs)
    metadata = yield from _create_metadata(inputs, initial_model)
    if settings.method in SOURCES:
        return Model(metadata)
    base_model = initial_model if initial_model and _can_fine_tune(initial_model, metadata, inputs.sources) else None
    dataset, dye_colours = yield from _build_dataset(inputs, metadata, is_fine_tuning=base_model is not None)
    if not (settings.resolution or initial_model) and inputs.resolution != metadata.microns_per_pixel:
        # A rejected image, such as a coarse greyscale overview, must not determine the resolution.
        model = yield from train_model([images[index] for index in inputs.usable_headers], settings)
        model.card = model.card.replace_fields(excluded_images=inputs.excluded_images | model.card.excluded_images)
        return model
    _check_classes(dataset, inputs)
    if detected_ids := metadata.detected_class_ids.values():
        untrained_ids = tuple(class_id for class_id in detected_ids if not dataset.has_class(class_id))
        if base_model and base_model.card.untrained_class_ids != untrained_ids:
            return (yield from train_model(images, settings))
        metadata = metadata.replace_fields(untrained_class_ids=untrained_ids)
        dataset = dataset.select_classes(metadata.trained_class_ids, metadata.network_settings.channel_count)
    metadata = metadata.replace_fields(stroke_pixel_count=int(np.count_nonzero(dataset.strokes)))
    model = Model(_record_inputs(metadata, inputs, dye_colours, base_model))
    if settings.algorithm.kind == "regression":
        yield from train_regression(model, dataset, device)
    else:
        if base_model:
            model.copy_weights_from(base_model)
        yield from train_network(model, dataset, device, warm_start=base_model is not None)
    return model.copy_to_cpu()


def _create_image_metadata(header: SlideHeader, annotations: Annotations, settings: Settings) -> _ImageMetadata:
    """Validate `annotations` against `settings` and the image's bounds, and summarise them."""
    for shape in (*annotations.boxes, *annotations.strokes):
        if not shape.label:
            raise NoisysegError(f"A box or stroke on {header.name} has no class. Give it one, or delete it.")
        settings.get_class_id(shape.label)
    for kind, shapes in (("boxes", annotations.boxes), ("strokes", annotations.strokes)):
        if shapes and count_out_of_bounds(shapes, header.shape) == len(shapes):
            raise NoisysegError(
                f"All the {kind} of {header.name} lie off the image, whose shape is {header.shape}. "
                "Give them in pixels of its finest level."
            )
    if duplicates := set(annotations.label_images) & {*(settings.sources or ()), BOX_SOURCE}:
        raise NoisysegError(f"Two sources are named {duplicates.pop()!r}. Give the label images another name.")
    class_names = (*(shape.label for shape in annotations.labelled_shapes), settings.outside)
    class_ids = frozenset(settings.get_class_id(name) for name in class_names if name)
    if annotations.label_images or annotations.stroke_image is not None:
        class_ids = frozenset(range(1, len(settings.classes) + 1))
    sources = (*annotations.label_images, BOX_SOURCE) if annotations.boxes else tuple(annotations.label_images)
    is_annotated = bool(annotations.boxes or annotations.strokes) or annotations.stroke_image is not None
    digests, pixel_count = tuple(shape.digest for shape in annotations.labelled_shapes), prod(header.shape)
    return _ImageMetadata(header.name, header.microns_per_pixel, pixel_count, sources, is_annotated, digests, class_ids)


def _check_inputs(inputs: _TrainingInputs) -> None:
    settings, schema = inputs.settings, inputs.settings.class_schema
    has_labels = inputs.sources or any(header.has_annotations for header in inputs.headers.values())
    if settings.method in SOURCES:
        if schema.extra_classes != schema.built_in_classes or has_labels:
            raise NoisysegError(
                f"method={settings.method!r} is a fixed rule for the first three classes: it cannot learn from boxes, "
                "strokes or labels, nor find a further class but fat and blood. Choose another, such as antn or rlr."
            )
    elif settings.outside is not None and BOX_SOURCE not in inputs.sources:
        raise NoisysegError(f"outside={settings.outside!r} is set, but there are no boxes. Draw some, or omit outside.")
    elif not has_labels:
        required_classes = ", ".join(name for name in settings.classes if name not in schema.built_in_classes)
        raise NoisysegError(
            f"method={settings.method!r} has nothing to learn from. "
            f"Draw a few rough boxes on each of {required_classes}, or give label images."
        )


def _create_metadata(inputs: _TrainingInputs, initial_model: Model | None) -> Job[ModelMetadata]:
    """Resolve the resolution, the features, the stain and the rule-detected classes."""
    settings = inputs.settings.replace_fields(device="auto", pixel_size=None)
    resolution = settings.resolution or (initial_model.card.microns_per_pixel if initial_model else inputs.resolution)
    if settings.features == "auto" and settings.algorithm.kind == "regression":
        settings = settings.replace_fields(features=get_default_feature_kind(settings, inputs.sources))
    if settings.is_trichrome and settings.stain is None:
        select = select_unambiguous_stain if settings.check_stain else select_stain
        settings = settings.replace_fields(stain=select((yield from _predict_stains(inputs, resolution))))
    detected_ids = {name.casefold(): settings.get_class_id(name) for name in settings.class_schema.built_in_classes}
    labelled_ids = {class_id for header in inputs.headers.values() for class_id in header.class_ids}
    return ModelMetadata(
        settings=settings,
        microns_per_pixel=resolution,
        labelled_shape_digests=(),
        detected_class_ids=detected_ids,
        untrained_class_ids=tuple(class_id for class_id in detected_ids.values() if class_id not in labelled_ids),
    )


def _predict_stains(inputs: _TrainingInputs, resolution: float | None) -> Job[list[StainPrediction]]:
    """Return the stain predictions of a few images, spread evenly over the list."""
    metadata = ModelMetadata(settings=Settings(), microns_per_pixel=resolution)

    def predict_stain(index: int) -> Job[StainPrediction | None]:
        try:
            with wrap_image_errors():
                statistics = (
                    yield from inputs.images[index].open().analyse_unadapted(metadata)
                ).analysis.stain_statistics
                if not statistics.has_tissue:
                    return None
                check_brightfield(statistics)
        except SlideError:
            return None  # The same error is reported when the image is trained on or measured.
        return statistics.prediction

    # Multiples of the golden ratio spread every prefix evenly, and do not alias with a period in the list.
    indices = [index for _, index in sorted((0.618034 * rank % 1, index) for rank, index in enumerate(inputs.headers))]
    predictions: list[StainPrediction] = []
    while indices and len(predictions) < _STAIN_SAMPLE_SIZE / 2:
        batch, indices = indices[:_STAIN_SAMPLE_SIZE], indices[_STAIN_SAMPLE_SIZE:]
        results = yield from map_jobs(predict_stain, batch, inputs.get_pixel_count, "Finding the stain")
        predictions += filter(None, results)
    return predictions


def _can_fine_tune(model: Model, metadata: ModelMetadata, sources: tuple[str, ...]) -> bool:
    # The classes in label images are unknown until they are read, so they are assumed not to have changed.
    assumed_ids = {*metadata.untrained_class_ids, *model.card.untrained_class_ids}
    untrained_ids = tuple(class_id for class_id in metadata.detected_class_ids.values() if class_id in assumed_ids)
    key = metadata.replace_fields(source_names=sources, untrained_class_ids=untrained_ids).get_architecture_key()
    return metadata.settings.algorithm.kind == "network" and model.card.get_architecture_key() == key


def _select_images(inputs: _TrainingInputs, metadata: ModelMetadata, is_fine_tuning: bool) -> tuple[list[int], int]:
    """Return the indices of the images to train on, and the number of tiles to take from each."""
    headers, settings = inputs.headers, inputs.settings
    indices = {index for index, header in headers.items() if header.has_annotations or header.sources}
    # Unlabelled tissue provides the negative examples of an added class.
    needs_negatives = metadata.network_settings.uses_clear_space_features and BOX_SOURCE in inputs.sources
    if inputs.built_in_sources or needs_negatives:
        limit = _MAX_REPLAY_IMAGES if is_fine_tuning else _MAX_ADAPTIVE_IMAGES if metadata.is_adaptive else _MAX_IMAGES
        max_size = _MAX_PIXEL_SIZE_RATIO * (metadata.microns_per_pixel or 0)
        candidates = [index for index in headers if (headers[index].microns_per_pixel or 0) <= max_size] or [*headers]
        indices.update(candidates[:: ceil(len(candidates) / limit)])
    elif settings.algorithm.kind == "regression" and inputs.sources == (BOX_SOURCE,) and not settings.outside:
        return sorted(indices), 1
    return sorted(indices), compute_tiles_per_image(len(indices))


def _build_dataset(
    inputs: _TrainingInputs, metadata: ModelMetadata, *, is_fine_tuning: bool
) -> Job[tuple[TrainingDataset, list[_DyeColours]]]:
    """Return the dataset and the dye colours of each image in it. Rejected images are added to `inputs.errors`."""
    indices, tile_count = _select_images(inputs, metadata, is_fine_tuning)
    clear_space = metadata.network_settings.uses_clear_space_features
    build = partial(build_training_dataset, tile_count=tile_count, include_clear_space=clear_space)

    def load_image(index: int) -> Job[tuple[TrainingDataset, _DyeColours] | None]:
        try:
            with wrap_image_errors():
                image = inputs.images[index].open()
                reader, _ = yield from image.analyse_and_check_stain(metadata, inputs.settings)
                sources = inputs.built_in_sources, inputs.user_sources
                dataset = yield from build(reader, image.annotations, metadata.settings, *sources)
        except SlideError as error:
            inputs.errors[index] = str(error)
            return None
        if not metadata.settings.is_trichrome:
            return dataset, []
        statistics, white_point = reader.analysis.stain_statistics, reader.analysis.colour_transform.white_point
        return dataset, compute_class_transmittance(statistics.histogram, white_point, metadata.get_dyes(statistics))

    results = [*filter(None, (yield from map_jobs(load_image, indices, inputs.get_pixel_count, "Making noisy labels")))]
    if not results:
        message = "Every image with labels was refused, so there is no model to measure this one with."
        raise NoUsableImagesError(inputs.errors | dict.fromkeys(inputs.usable_headers, message))
    datasets, dye_colours = zip(*results, strict=True)
    return TrainingDataset.concatenate_datasets(list(datasets)), list(dye_colours)


def _check_classes(dataset: TrainingDataset, inputs: _TrainingInputs) -> None:
    if not dataset.valid_mask.any():
        raise NoisysegError("Everything is excluded, so there is nothing to learn from. Draw smaller exclusions.")
    # The built-in sources label the first three classes, any of which may be absent from the tissue.
    first_id, detected = 4 if inputs.built_in_sources else 1, inputs.settings.class_schema.built_in_classes
    required = enumerate(inputs.settings.classes[first_id - 1 :], first_id)
    if missing := [name for class_id, name in required if name not in detected and not dataset.has_class(class_id)]:
        raise NoisysegError(
            f"Nothing is labelled {' or '.join(missing)}. Draw a few boxes that are mostly "
            f"{' and a few that are mostly '.join(missing)}, on the image and outside any excluded region."
        )


def _record_inputs(
    metadata: ModelMetadata, inputs: _TrainingInputs, dye_colours: list[_DyeColours], base_model: Model | None
) -> ModelMetadata:
    """Return `metadata` with a record of the training data, including that of a fine-tuned `base_model`."""
    headers, base_colours = inputs.usable_headers.values(), base_model.card.dye_colours if base_model else []
    return metadata.replace_fields(
        source_names=inputs.sources,
        image_count=max(len(dye_colours), base_model.card.image_count if base_model else 0),
        dye_colours=[*base_colours, *(colours for colours in dye_colours if colours not in base_colours)],
        has_mixed_calibration=len({bool(header.microns_per_pixel) for header in headers}) > 1,
        excluded_images=inputs.excluded_images,
        labelled_shape_digests=tuple(digest for header in headers for digest in header.shape_digests),
    )
