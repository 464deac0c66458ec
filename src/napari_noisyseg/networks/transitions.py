"""Noise models: the probability of each label that a source reports, given the true class."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from napari_noisyseg.networks.devices import use_mixed_precision
from napari_noisyseg.networks.unet import ThesisUNet


class Transitions(nn.Module):
    """One (true class, observed class) matrix of logits per source: NTN's Q and rLR's γ."""

    margin = 0

    def __init__(self, source_count: int, class_count: int) -> None:
        super().__init__()
        self.matrix = nn.Parameter(torch.eye(class_count).repeat(source_count, 1, 1) * 3)

    def compute_residual(self, image: Tensor, features: Tensor | None) -> Tensor:
        """Return (batch, source × class × class, height, width) logit offsets, from `image` or its `features`."""
        return self.matrix.new_zeros(len(image), self.matrix.numel(), 1, 1)

    def compute_log_probabilities(self, residual: Tensor) -> Tensor:
        """Return (batch, source, true class, observed class, height, width) log-probabilities, given `residual`."""
        logits = residual.float().contiguous().unflatten(1, self.matrix.shape)
        return F.log_softmax(logits + self.matrix[..., None, None], 3)

    def compute_log_likelihood(self, image: Tensor, features: Tensor | None, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return `gather_log_likelihood` of `labels`, and the mean square of the residual of `image` and `features`."""
        with use_mixed_precision(image.device):
            residual = self.compute_residual(image, features)
        return gather_log_likelihood(self.compute_log_probabilities(residual), labels), residual.float().square().mean()


class PixelTransitions(Transitions):
    """ANTN's per-pixel matrices, predicted from the clean network's features."""

    margin = 8

    def __init__(self, source_count: int, class_count: int) -> None:
        super().__init__(source_count, class_count)
        self.near = nn.Conv2d(16, 16, 3, padding=1)
        self.far = nn.Conv2d(16, 16, 3, padding=2, dilation=2)
        self.head = nn.Conv2d(16, 4 * self.matrix.numel(), 1)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def compute_residual(self, image: Tensor, features: Tensor | None) -> Tensor:
        return F.pixel_shuffle(self.head(self._compute_hidden(features)).float().contiguous(), 2)

    def _compute_hidden(self, features: Tensor | None) -> Tensor:
        assert features is not None
        near: Tensor = self.near(features).relu_()
        return torch.add(self.far(near).relu_(), near)

    def compute_log_likelihood(self, image: Tensor, features: Tensor | None, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the same values without materialising the residual, which would be a step's largest tensor."""
        with use_mixed_precision(image.device):
            hidden = self._compute_hidden(features)
        assert self.head.bias is not None
        inputs = F.pad(hidden.flatten(2).float().contiguous(), (0, 0, 0, 1), value=1)
        weight = torch.cat([self.head.weight.flatten(1), self.head.bias[:, None]], 1)
        moments = (inputs @ inputs.mT).mean(0) / inputs.shape[2]
        total_weight = weight + F.pad(self.matrix.reshape(-1, 1).expand(-1, 4).reshape(-1, 1), (hidden.shape[1], 0))
        logits = torch.bmm(total_weight.expand(len(inputs), -1, -1), inputs).unflatten(1, (*self.matrix.shape, 4))
        # Unshuffling the labels moves far less data than shuffling the logits.
        gathered = gather_log_likelihood(logits.log_softmax(3), F.pixel_unshuffle(labels[:, :, None], 2).flatten(3))
        log_likelihood = F.pixel_shuffle(gathered.unflatten(4, hidden.shape[2:]), 2)[:, :, :, 0]
        return log_likelihood, (weight @ moments * weight).sum(1).mean()


class ThesisTransitions(Transitions):
    """The thesis's per-pixel matrices: a whole U-Net for each source."""

    def __init__(self, source_count: int, class_count: int) -> None:
        super().__init__(source_count, class_count)
        self.networks = nn.ModuleList(ThesisUNet(class_count**2) for _ in range(source_count))

    def compute_residual(self, image: Tensor, features: Tensor | None) -> Tensor:
        return torch.cat([network(image[:, :3]) for network in self.networks], 1)


def gather_log_likelihood(log_probabilities: Tensor, labels: Tensor) -> Tensor:
    """Return (batch, source, class, height, width) log P(`labels` | true class), which is 0 where a label is 0."""
    batch_size, source_count, class_count = log_probabilities.shape[:3]
    index = (labels - 1).clamp_min(0)[:, :, None, None].expand(-1, -1, class_count, -1, -1, -1)
    expanded = log_probabilities.expand(batch_size, source_count, class_count, class_count, *labels.shape[-2:])
    return expanded.gather(3, index).squeeze(3) * (labels > 0)[:, :, None]
