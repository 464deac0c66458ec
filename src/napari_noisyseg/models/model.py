"""The model class that every method produces."""

import json
from copy import deepcopy
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike
from torch import Tensor, nn

from napari_noisyseg.arrays import Array, Rgb
from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.labels.annotations import Annotations
from napari_noisyseg.models.metadata import ModelMetadata
from napari_noisyseg.models.pixel_maps import compute_pixel_maps
from napari_noisyseg.models.serialisation import compute_checksum, read_model_file, wrap_model_errors, write_model_file
from napari_noisyseg.networks.adaptive_unet import AdaptiveUNet
from napari_noisyseg.networks.devices import restore_thread_count
from napari_noisyseg.networks.logistic import LogisticRegression
from napari_noisyseg.networks.transitions import PixelTransitions, ThesisTransitions, Transitions
from napari_noisyseg.networks.unet import STRIDE, SmallUNet, ThesisUNet
from napari_noisyseg.preprocessing.analysis import AnalysisOverrides
from napari_noisyseg.preprocessing.clear_space import CLEAR_SPACE_MARGIN
from napari_noisyseg.preprocessing.reader import SlideReader
from napari_noisyseg.progress import run_to_completion
from napari_noisyseg.seeding import SeededInitialisation
from napari_noisyseg.slides.opening import create_slide_from_arrays
from napari_noisyseg.stains.classifier import compute_stain_weights_digest
from napari_noisyseg.stains.colour_profile import ColourProfile

ALGORITHM_VERSION = 2
"""Increase it whenever a change to the code changes the mask that a stored model gives."""


class Model:
    """A clean-label network or regression, its noise model, and their metadata in `card`.

    A baseline that is a source alone has neither network nor noise model: it is fitted to each slide.
    """

    def __init__(self, metadata: ModelMetadata) -> None:
        self.card = metadata
        settings = metadata.network_settings
        method, class_count, is_thesis = settings.algorithm, len(settings.classes), settings.recipe == "thesis"
        self.network: SmallUNet | ThesisUNet | LogisticRegression | None = None
        self.noise: Transitions | None = None
        with SeededInitialisation(settings.seed):
            if method.kind == "regression":
                self.network = LogisticRegression(class_count, settings.channel_count, settings.features)
            elif method.kind == "network":
                unet_type = ThesisUNet if is_thesis else AdaptiveUNet if metadata.is_adaptive else SmallUNet
                self.network = unet_type(class_count, settings.channel_count)
            if method.noise_kind == "pixel" and metadata.source_names:
                self.noise = (ThesisTransitions if is_thesis else PixelTransitions)(
                    len(metadata.source_names), class_count
                )
            elif method.noise_kind and metadata.source_names:
                self.noise = Transitions(len(metadata.source_names), class_count)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.card.settings.classes

    @property
    def id(self) -> str:
        """Equal for two models only if their numbers are comparable."""
        return self.compute_id(ALGORITHM_VERSION)

    def compute_id(self, algorithm_version: int) -> str:
        """Return the id that this model has in the releases with `algorithm_version`."""
        metadata, settings = self.card, self.card.settings
        uses_stain_network = settings.is_trichrome and metadata.preprocessing.fixed_dyes is None
        inputs = [
            algorithm_version,
            compute_stain_weights_digest() if uses_stain_network else None,
            metadata.preprocessing.model_dump(mode="json"),
            settings.model_dump(include={"method", "classes", "roles", "stain", "reinhard", "features"}),
            metadata.microns_per_pixel,
            metadata.detected_class_ids,
            metadata.untrained_class_ids,
        ]
        return compute_checksum(json.dumps(inputs, sort_keys=True), self.get_tensors())[:12]

    @property
    def margin(self) -> int:
        """Pixels of context that a window needs on each side."""
        if self.network is None:
            return 0
        return self.network.margin + CLEAR_SPACE_MARGIN * self.card.network_settings.uses_clear_space_features

    def get_modules(self) -> list[nn.Module]:
        """Return the network and the noise model, where present."""
        return [module for module in (self.network, self.noise) if module is not None]

    def copy_to_cpu(self) -> "Model":
        """Return a deep copy on the CPU, which is safe to use while this model trains."""
        model = deepcopy(self)
        for module in model.get_modules():
            module.cpu()
        return model

    def copy_weights_from(self, other: "Model") -> None:
        """Load the weights of `other`, which must have the same `get_architecture_key()`."""
        self._combine_modules().load_state_dict(other._combine_modules().state_dict())

    def record_noise_statistics(self, matrices: Tensor, agreeing_counts: Tensor, labelled_counts: Tensor) -> None:
        """Store each source's mean transition matrix, from (source, class, class) `matrices`, and clean ratio.

        Of the `labelled_counts` pixels that each source labelled, `agreeing_counts` match the clean label.
        """
        means = self._expand_matrices(matrices.detach().cpu().double().round(decimals=4).numpy()).tolist()
        ratios = (agreeing_counts / (labelled_counts - agreeing_counts).clamp_min(1)).cpu().double().round(decimals=2)
        self.card = self.card.replace_fields(
            mean_transitions=dict(zip(self.card.source_names, means, strict=True)),
            clean_ratios=dict(zip(self.card.source_names, ratios.tolist(), strict=True)),
        )

    def _expand_matrices(self, matrices: Array) -> Array:
        """Expand (source, true class, observed class, ...) `matrices` to include the untrained classes.

        An untrained class has the row of its fallback class, and is never observed.
        """
        if not (self.card.untrained_class_ids and len(matrices)):
            return matrices
        matrices = matrices[:, self.card.network_class_indices][:, :, self.card.network_class_indices]
        matrices[:, :, np.subtract(self.card.untrained_class_ids, 1)] = 0
        return matrices

    def probabilities(self, rgb: Rgb, *, white: Array | None = None) -> Array:
        """Return (class, height, width) probabilities for the uint8 image `rgb`; class 1 is index 0.

        `rgb` is at the model's resolution and is analysed as a whole slide. `white` is the RGB of its glass, if known.
        """
        reader, profile = self._analyse_image(rgb, white)
        probabilities = self.compute_maps(reader.read_window(reader.grid), profile, include_transitions=False)[0]
        detector = self.card.create_detector(reader, Annotations())
        padded_window = reader.grid.align_to(STRIDE).expand(detector.margin)
        detector.update_probabilities(probabilities, reader.grid, reader.read_window(padded_window), padded_window)
        return probabilities

    def transitions(self, rgb: Rgb, *, white: Array | None = None) -> dict[str, Array]:
        """Return (true class, observed class, height, width) by source, for `rgb` and `white` as in `probabilities`."""
        if self.noise is None:
            raise NoisysegError(f"This {self.card.settings.method} model has no transitions: ANTN, NTN and rLR do.")
        reader, profile = self._analyse_image(rgb, white)
        return self.compute_maps(reader.read_window(reader.grid), profile)[1]

    def _analyse_image(self, rgb: Rgb, white_point: Array | None) -> tuple[SlideReader, ColourProfile]:
        """Return the reader and the colour profile that segmenting `rgb` would use."""
        rgb = np.asarray(rgb)
        if rgb.dtype != np.uint8 or rgb.ndim != 3 or rgb.shape[2] != 3:
            raise NoisysegError(f"rgb must be a uint8 (height, width, 3) image, not {rgb.dtype} {rgb.shape}.")
        slide = create_slide_from_arrays(rgb)
        analysis = run_to_completion(self.card.analyse_slide(slide, 1, AnalysisOverrides()))
        analysis = run_to_completion(self.card.adapt_analysis(analysis, slide, 1, AnalysisOverrides()))
        reader, statistics = SlideReader(slide, analysis, 1, rgb[:0]), analysis.stain_statistics
        if white_point is None or analysis.colour_transform.illumination:
            return reader, statistics.profile
        return reader, ColourProfile.from_histogram(statistics.histogram, np.asarray(white_point))

    @restore_thread_count()
    def compute_maps(
        self, rgb: Rgb, profile: ColourProfile, *, include_transitions: bool = True, dtype: DTypeLike = np.float32
    ) -> tuple[Array, dict[str, Array]]:
        """Return probabilities and transitions, as `dtype`, for the part `rgb` of a slide with this colour `profile`.

        The fat and blood detector is not applied. Without `include_transitions`, the transitions are empty.
        """
        settings = self.card.network_settings
        if self.network is None:
            raise NoisysegError(f"{settings.method} alone is a rule, not a trained model: it has no probabilities.")
        noise = self.noise if include_transitions else None
        probabilities, matrices = compute_pixel_maps(self.network, noise, rgb, profile, settings, dtype)
        if self.card.untrained_class_ids:
            probabilities = probabilities[self.card.network_class_indices]
            probabilities[np.subtract(self.card.untrained_class_ids, 1)] = 0
        return probabilities, dict(zip(self.card.source_names, self._expand_matrices(matrices), strict=False))

    def get_tensors(self) -> dict[str, Tensor]:
        """Return the weights by their stored names, contiguous and on the CPU."""
        return {name: tensor.cpu().contiguous() for name, tensor in self._combine_modules().state_dict().items()}

    def _combine_modules(self) -> nn.Module:
        return nn.ModuleDict({name: module for name in ("network", "noise") if (module := getattr(self, name))})

    def save(self, path: str | PathLike[str]) -> None:
        """Write the weights, the metadata and a checksum of both to the `.safetensors` file `path`."""
        write_model_file(Path(path), self.card, self.get_tensors())


def load_model(path: str | PathLike[str]) -> Model:
    """Read the `.safetensors` file at `path`, which any release wrote. Nothing in it is run as code."""
    with wrap_model_errors(path):
        metadata, tensors = read_model_file(path)
        model = Model(metadata)
        model._combine_modules().load_state_dict(tensors)
    return model
