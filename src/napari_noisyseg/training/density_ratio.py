"""The ratio of a feature's density among annotated pixels to its density in all tiles."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from napari_noisyseg.arrays import Labels
from napari_noisyseg.seeding import SeededInitialisation
from napari_noisyseg.training.dataset import TrainingDataset
from napari_noisyseg.training.optimiser import Adam, compute_one_cycle_factor
from napari_noisyseg.training.patches import Batch
from napari_noisyseg.training.pixel_sampling import gather_pixel_features, sample_pixel_indices

_SAMPLE_COUNT, _STEP_COUNT, _HIDDEN_SIZE = 4096, 200, 24
_BACKGROUND_TILE_COUNT = 24


class DensityRatioEstimator:
    """A small classifier between each class of `labels` and the background, whose odds are density ratios.

    `compute_planes` maps an image and its source labels to features. The last two get Gaussian noise of `noise_std`.
    """

    def __init__(
        self,
        dataset: TrainingDataset,
        labels: Labels,
        class_count: int,
        compute_planes: Callable[[Tensor, Tensor], Tensor],
        rng: np.random.Generator,
        device: torch.device,
        noise_std: tuple[float, float] = (0, 0),
    ) -> None:
        self._compute_planes = compute_planes
        valid_tiles = np.flatnonzero(dataset.valid_mask.any((1, 2)))
        is_background = np.isin(np.arange(len(labels)), rng.permutation(valid_tiles)[:_BACKGROUND_TILE_COUNT])
        masks = (labels > 0, dataset.valid_mask & is_background[:, None, None])
        indices = np.concatenate([sample_pixel_indices(mask, _SAMPLE_COUNT, rng) for mask in masks])
        features = gather_pixel_features(dataset, indices, compute_planes, device)
        features[:, -2:] += torch.from_numpy(rng.normal(0, noise_std, (len(features), 2))).float().to(device)
        target = torch.from_numpy(labels.ravel()[indices]).long().to(device)
        target[_SAMPLE_COUNT:] = 0
        # Whitened, since classes differ by hue and the planes mostly by brightness.
        self._mean = features.mean(0)
        variances, axes = torch.linalg.eigh(torch.cov(features.T).cpu())
        self._whitening = (axes / (variances.clamp_min(0) + 1e-3).sqrt()).to(device)
        with SeededInitialisation(int(rng.integers(2**31))):
            first, last = nn.Linear(features.shape[1], _HIDDEN_SIZE), nn.Linear(_HIDDEN_SIZE, class_count + 1)
        self._network = nn.Sequential(first, nn.ReLU(), last).to(device)
        optimiser, inputs = Adam(self._network.parameters()), (features - self._mean) @ self._whitening
        for step in range(_STEP_COUNT):
            minibatch = slice(step % 4, None, 4)
            loss = F.cross_entropy(self._network(inputs[minibatch]), target[minibatch])
            decay = first.weight.square().sum() + last.weight.square().sum()
            optimiser.update_parameters(loss + 1e-3 * decay, 0.05 * compute_one_cycle_factor(step / _STEP_COUNT))
        class_masks = target[:_SAMPLE_COUNT] == torch.arange(1, class_count + 1, device=device)[:, None]
        fractions = class_masks.float().mean(1)[:, None, None]
        self.class_weights = (fractions > 0) / fractions.clamp_min(1e-6)
        """(class, 1, 1): the inverse of each class's fraction of the annotated pixels."""
        ratios = self._compute_ratios(features[:_SAMPLE_COUNT]).T
        self.median_ratios = torch.stack(
            [row[mask].median() if mask.any() else row.max() for row, mask in zip(ratios, class_masks, strict=True)]
        )
        """(class,): the median ratio on each class's annotated pixels."""

    @torch.no_grad()
    def _compute_ratios(self, features: Tensor) -> Tensor:
        logits = self._network((features - self._mean) @ self._whitening)
        ratios: Tensor = (logits[..., 1:] - logits[..., :1]).clamp(-20, 8).exp()
        return ratios

    def __call__(self, batch: Batch) -> Tensor:
        """Return the (batch, class, height, width) density ratios of `batch`."""
        features = self._compute_planes(batch.image, batch.labels)
        return self._compute_ratios(features.permute(0, 2, 3, 1)).permute(0, 3, 1, 2).contiguous()
