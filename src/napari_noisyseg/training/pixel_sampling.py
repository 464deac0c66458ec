"""Random pixels of a training dataset, and their features."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from napari_noisyseg.arrays import Array
from napari_noisyseg.training.dataset import TrainingDataset
from napari_noisyseg.training.patches import load_tile_batch


def gather_pixel_features(
    dataset: TrainingDataset, indices: Array, compute_planes: Callable[[Tensor, Tensor], Tensor], device: torch.device
) -> Tensor:
    """Return (pixel, plane) values of `compute_planes(image, labels)` at flat `indices` into the tiles of `dataset`."""
    tile, pixel = np.divmod(indices, dataset.valid_mask[0].size)
    parts, order = [], np.argsort(tile, kind="stable")
    for index in np.unique(tile):
        batch = load_tile_batch(dataset, index, device)
        planes = compute_planes(batch.image, batch.labels)[0].flatten(1)
        parts.append(planes[:, torch.from_numpy(pixel[tile == index]).to(device)])
    return torch.cat(parts, 1).T[torch.from_numpy(np.argsort(order)).to(device)]


def sample_pixel_indices(mask: Array, count: int, rng: np.random.Generator) -> Array:
    """Return `count` flat indices where `mask` is true, sampled with replacement."""
    indices: Array = rng.choice(np.flatnonzero(mask), count)
    return indices
