"""The training dataset: tiles with every source's labels. In shapes, `size` is `PADDED_TILE_SIZE`."""

__lazy_modules__ = ["scipy.ndimage"]

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.ndimage import distance_transform_cdt

from napari_noisyseg.arrays import Array, Labels, Sliceable
from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.labels.annotations import Annotations, compute_bounding_window, sample_labels
from napari_noisyseg.labels.sources import fit_source
from napari_noisyseg.parallel import map_threaded
from napari_noisyseg.preprocessing.clear_space import CLEAR_SPACE_MARGIN, append_clear_space_channels
from napari_noisyseg.preprocessing.reader import SlideReader
from napari_noisyseg.preprocessing.tissue_map import SAMPLE_TILE_SIZE
from napari_noisyseg.progress import Job, Progress
from napari_noisyseg.settings import Settings
from napari_noisyseg.shapes.shape import Shape
from napari_noisyseg.stains.colour_profile import ColourProfile
from napari_noisyseg.stains.dyes import Dyes
from napari_noisyseg.tiling import Window

BOX_SOURCE = "boxes"
TILE_MARGIN = 16
"""Unlabelled context around each tile."""
PADDED_TILE_SIZE = SAMPLE_TILE_SIZE + 2 * TILE_MARGIN
_MAX_ANNOTATED_TILE_COUNT = 96


@dataclass(frozen=True, eq=False)
class TrainingDataset:
    pixels: Array
    """(tile, size, size, channel) uint8."""
    slide_indices: Array
    """(tile,): indices into `profiles` and `dyes`."""
    labels: Labels
    """(tile, source, size, size)."""
    strokes: Labels
    """(tile, size, size)."""
    valid_mask: Array
    """(tile, size, size): inside the image, and not excluded."""
    source_names: tuple[str, ...]
    built_in_source_count: int
    """How many of the sources, from the first, are built in."""
    profiles: tuple[ColourProfile, ...]
    dyes: tuple[Dyes, ...]

    @cached_property
    def white_points(self) -> Array:
        """(tile, 3)."""
        return np.array([profile.white_point for profile in self.profiles], np.float32)[self.slide_indices]

    @property
    def box_label_maps(self) -> Labels | None:
        """(tile, size, size)."""
        return self.labels[:, self.source_names.index(BOX_SOURCE)] if BOX_SOURCE in self.source_names else None

    def has_class(self, class_id: int) -> bool:
        """Return whether any source or stroke has the label `class_id`."""
        return bool((self.labels == class_id).any() or (self.strokes == class_id).any())

    def select_classes(self, class_ids: Sequence[int], channel_count: int) -> "TrainingDataset":
        """Return a copy with the first `channel_count` channels, `class_ids` renumbered from 1, and other labels 0."""
        table = np.zeros(256, np.uint8)
        table[list(class_ids)] = np.arange(len(class_ids)) + 1
        pixels = np.ascontiguousarray(self.pixels[..., :channel_count])
        return replace(self, pixels=pixels, labels=table[self.labels], strokes=table[self.strokes])

    @classmethod
    def concatenate_datasets(cls, parts: Sequence["TrainingDataset"]) -> "TrainingDataset":
        """Concatenate `parts`, which hold one slide each."""
        names = ("pixels", "labels", "strokes", "valid_mask")
        arrays: dict[str, Any] = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
        arrays["slide_indices"] = np.repeat(np.arange(len(parts)), [len(part.pixels) for part in parts])
        profiles, dyes = tuple(part.profiles[0] for part in parts), tuple(part.dyes[0] for part in parts)
        return replace(parts[0], **arrays, profiles=profiles, dyes=dyes)


def build_training_dataset(
    reader: SlideReader,
    annotations: Annotations,
    settings: Settings,
    built_in_sources: Sequence[str],
    user_sources: Sequence[str],
    *,
    tile_count: int,
    include_clear_space: bool = False,
) -> Job[TrainingDataset]:
    """Read `tile_count` tiles spread over the tissue, and those that hold boxes or strokes of `annotations`.

    Args:
        built_in_sources: Names of the colour rules to fit to the slide of `reader`.
        user_sources: Names of label images, and `BOX_SOURCE`. They follow the built-in sources.
        include_clear_space: Whether to append the two clear-space channels to the pixels.
    """
    sources = (*built_in_sources, *user_sources)
    scale, statistics = reader.scale, reader.analysis.stain_statistics
    dyes, white_point = statistics.get_dyes(settings.stain), reader.analysis.colour_transform.white_point
    classifiers = {name: fit_source(name, statistics.histogram, white_point, dyes) for name in built_in_sources}

    def read_tile(tile: Window) -> tuple[Array, Labels, Array]:
        # A tile that the image's edge clips is shifted inward, to minimise mirror padding.
        top, left = max(tile.bottom - SAMPLE_TILE_SIZE, 0), max(tile.right - SAMPLE_TILE_SIZE, 0)
        padded = Window(top, left, top + SAMPLE_TILE_SIZE, left + SAMPLE_TILE_SIZE).expand(TILE_MARGIN)
        if include_clear_space:
            context = padded.expand(CLEAR_SPACE_MARGIN).align_to(8)
            pixels = append_clear_space_channels(reader.read_window(context), white_point)
            pixels = pixels[padded.to_relative(context).slices]
        else:
            pixels = reader.read_window(padded)
        inner = tile.to_relative(padded).slices
        labels = np.zeros((len(sources) + 1, PADDED_TILE_SIZE, PADDED_TILE_SIZE), np.uint8)
        for plane, name in zip(labels, sources, strict=False):
            if name in classifiers:
                plane[inner] = classifiers[name](pixels[inner][..., :3])
            elif name == BOX_SOURCE:
                plane[inner] = annotations.rasterise_boxes(tile, scale, settings)
            elif name in annotations.label_images:
                plane[inner] = sample_labels(annotations.label_images[name], tile, scale)
        labels[-1][inner] = annotations.rasterise_strokes(tile, scale, settings)
        valid_mask = np.zeros((PADDED_TILE_SIZE, PADDED_TILE_SIZE), bool)
        valid_mask[inner] = ~annotations.rasterise_exclusions(tile, scale)
        if (artefacts := reader.analysis.tissue_map.rasterise_artefacts(tile, scale)) is not None:
            valid_mask[inner] &= ~artefacts
        labels *= valid_mask
        if labels.max() > len(settings.classes):
            source = [*sources, "strokes"][labels.max((1, 2)).argmax()]
            raise NoisysegError(
                f"The {source} labels of {reader.slide.name} hold the value {labels.max()}, but the classes are "
                f"1 to {len(settings.classes)} ({', '.join(settings.classes)}), with 0 for unlabelled."
            )
        return pixels, labels, valid_mask

    tiles = select_training_tiles(reader, annotations, tile_count)
    if include_clear_space:
        # Without a sample of open glass in those channels, an added class could cover all of it.
        tiles = list(dict.fromkeys([*tiles, *_find_glass_tile(reader)]))
    parts = []
    for part in map_threaded(read_tile, tiles):
        parts.append(part)
        yield Progress("Making noisy labels", len(parts), len(tiles))
    pixels, labels, valid_mask = map(np.stack, zip(*parts, strict=True))
    arrays = pixels, np.zeros(len(parts), int), labels[:, :-1], labels[:, -1], valid_mask
    return TrainingDataset(*arrays, sources, len(built_in_sources), (statistics.profile,), (dyes,))


def select_training_tiles(reader: SlideReader, annotations: Annotations, tile_count: int) -> list[Window]:
    """Return working-grid windows: `tile_count` sample tiles, or the user's, then those that `annotations` label."""
    grid, scale, sample_tiles = reader.grid, reader.scale, reader.analysis.tissue_map.sample_tiles

    def find_overlapping_tiles(window: Window) -> list[Window]:
        clipped = window.clip_to(grid)
        aligned = clipped.align_to(SAMPLE_TILE_SIZE)
        return [tile.clip_to(grid) for tile in aligned.iter_tiles(SAMPLE_TILE_SIZE) if clipped.area]

    def interleave_tiles(groups: list[list[Window]], max_count: int) -> list[Window]:
        """Take tiles from all `groups` alternately, so that one large box cannot displace the others."""
        ranked = [(0.618034 * i % 1 * len(group), tile) for group in groups for i, tile in enumerate(group)]
        return list(dict.fromkeys(tile for _, tile in sorted(ranked)))[:max_count]

    selected = list(sample_tiles[:tile_count])
    if annotations.tiles:
        groups = [find_overlapping_tiles(compute_bounding_window(shape, scale)) for shape in annotations.tiles]
        selected = interleave_tiles(groups, _MAX_ANNOTATED_TILE_COUNT)
    annotated = [find_overlapping_tiles(compute_bounding_window(box, scale)) for box in annotations.boxes]
    for stroke in annotations.strokes:
        parts = getattr(stroke.geometry, "geoms", [stroke.geometry])
        annotated += [find_overlapping_tiles(compute_bounding_window(Shape(part), scale)) for part in parts]
    images = [annotations.stroke_image, *annotations.label_images.values()]
    for image in images:
        if image is not None and (image is annotations.stroke_image or grid.area > len(selected) * SAMPLE_TILE_SIZE**2):
            labelled = _find_labelled_tiles(image, grid, scale)
            if image is annotations.stroke_image:
                annotated.append(labelled)
            elif not set(selected) <= set(labelled):
                selected = [*selected, *interleave_tiles([labelled], tile_count)]
    selected += interleave_tiles(annotated, _MAX_ANNOTATED_TILE_COUNT)
    return list(dict.fromkeys(selected or sample_tiles[:1]))


def _find_glass_tile(reader: SlideReader) -> list[Window]:
    """Return the tile around the glass that is furthest from tissue, or no tile if there is no glass."""
    tissue_map = reader.analysis.tissue_map
    if tissue_map.stained_mask.all():
        return []
    distances = distance_transform_cdt(~tissue_map.stained_mask)
    position = np.unravel_index(distances.argmax(), distances.shape)
    row, column = (int(index * tissue_map.overview_scale / reader.scale) for index in position)
    return [Window(row, column, row + 1, column + 1).align_to(SAMPLE_TILE_SIZE).clip_to(reader.grid)]


def _find_labelled_tiles(image: Sliceable, grid: Window, scale: float) -> list[Window]:
    tiles = []
    for block in grid.iter_tiles(8 * SAMPLE_TILE_SIZE):
        labels = sample_labels(image, block, scale)
        tiles += [tile for tile in block.iter_tiles(SAMPLE_TILE_SIZE) if labels[tile.to_relative(block).slices].any()]
    return tiles
