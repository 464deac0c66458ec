"""Random patches of the training tiles, cropped on the device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from napari_noisyseg.arrays import Array
from napari_noisyseg.classes import OTHER
from napari_noisyseg.networks.inputs import standardise_pixels
from napari_noisyseg.training.dataset import BOX_SOURCE, PADDED_TILE_SIZE, TrainingDataset

_CELL_SIZE = 16
_CELLS_PER_SIDE = PADDED_TILE_SIZE // _CELL_SIZE


class Batch(NamedTuple):
    image: Tensor
    """(batch, channel, size, size), standardised."""
    labels: Tensor
    """(batch, source, size, size); 0 is unlabelled."""
    strokes: Tensor
    usable_mask: Tensor
    slide_indices: Tensor
    """(batch,): which slide each patch is from."""
    reference_log_probabilities: Tensor | None = None
    """The reference network's log-probabilities, where it is the anchor."""


def load_tile_batch(dataset: TrainingDataset, index: int, device: torch.device) -> Batch:
    """Return the whole tile at `index` of `dataset` as a batch of one, on `device`."""
    arrays = (dataset.pixels, dataset.white_points, dataset.labels, dataset.strokes, dataset.valid_mask)
    pixels, white_point, labels, strokes, valid_mask, slide_indices = (
        torch.from_numpy(array[index : index + 1]).to(device) for array in (*arrays, dataset.slide_indices)
    )
    return Batch(standardise_pixels(pixels, white_point), labels.long(), strokes.long(), valid_mask, slide_indices)


class PatchSampler:
    """Samples mostly labelled tissue, with a fixed weight for boxes and strokes however small they are."""

    def __init__(self, dataset: TrainingDataset, rng: np.random.Generator, device: torch.device) -> None:
        self._rng, self._slide_indices = rng, torch.from_numpy(dataset.slide_indices).to(device)
        arrays = (dataset.pixels, dataset.white_points, dataset.labels, dataset.strokes, dataset.valid_mask)
        self._pixels, self._white_points, self._labels, self._strokes, self._valid_mask = (
            torch.from_numpy(array).to(device) for array in arrays
        )
        labels = dataset.labels[..., ::4, ::4]
        weights = np.asarray(labels.any(1), np.float32)
        if BOX_SOURCE in dataset.source_names:
            # rLR extends box labels to the whole tile.
            weights = np.maximum(weights, dataset.valid_mask[:, ::4, ::4])
        if dataset.built_in_source_count:
            weights[(labels[:, : dataset.built_in_source_count] == OTHER).all(1)] = 0.15
        components = [(_sum_cells(weights), 1.0)]
        if BOX_SOURCE in dataset.source_names:
            boxes = labels[:, dataset.source_names.index(BOX_SOURCE)]
            class_ids = np.unique(boxes[boxes > 0])
            components += [(_sum_cells(boxes == class_id), 1 / len(class_ids)) for class_id in class_ids]
        if dataset.strokes.any():
            components.append((_sum_cells(dataset.strokes > 0), 0.4))
            # Also sample the interior of every class, or a stroke's correction would generalise to it.
            first_source = labels[:, :1].max(1, initial=0)
            class_ids = np.unique(first_source[first_source > 0])
            components += [(_sum_cells(first_source == class_id) ** 3, 0.25) for class_id in class_ids]
        mixture = [weight * mass / mass.sum() for mass, weight in components if mass.any()]
        self._cumulative_weights = np.sum(mixture, 0).cumsum()

    def sample_batch(self, batch_size: int, size: int) -> Batch:
        """Return `batch_size` randomly flipped patches of `size` × `size` pixels."""
        rng = self._rng
        cells = np.searchsorted(self._cumulative_weights, rng.random(batch_size) * self._cumulative_weights[-1])
        tiles, *cell = np.unravel_index(cells, (len(self._pixels), _CELLS_PER_SIDE, _CELLS_PER_SIDE))
        corners = np.array(cell) * _CELL_SIZE + rng.integers(0, _CELL_SIZE, (2, batch_size)) - size // 2
        corners = corners.clip(0, PADDED_TILE_SIZE - size)
        origins = list(zip(tiles.tolist(), *corners.tolist(), strict=True))
        flips = [axis for axis in (-1, -2) if rng.random() < 0.5]

        def crop_patches(planes: Tensor) -> Tensor:
            return torch.stack([planes[i, ..., y : y + size, x : x + size] for i, y, x in origins]).flip(flips)

        pixels = crop_patches(self._pixels.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).contiguous()
        image = standardise_pixels(pixels, self._white_points[tiles.tolist()])
        labels, strokes = crop_patches(self._labels).long(), crop_patches(self._strokes).long()
        return Batch(image, labels, strokes, crop_patches(self._valid_mask), self._slide_indices[tiles.tolist()])


def _sum_cells(values: Array) -> Array:
    """Return the flattened sums over each cell of (tile, size, size) `values`, which may be subsampled."""
    cells = values.reshape(len(values), _CELLS_PER_SIDE, -1, _CELLS_PER_SIDE, values.shape[2] // _CELLS_PER_SIDE)
    return np.ravel(cells.sum(2, dtype=np.float64).sum(-1))
