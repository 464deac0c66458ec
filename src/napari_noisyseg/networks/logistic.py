"""Logistic regression as a network module."""

import torch
from torch import Tensor, nn

from napari_noisyseg.networks.features import CONTEXT_MARGIN, compute_feature_planes, expand_features


class LogisticRegression(nn.Module):
    """A per-pixel regression on features of `kind`, as a module so that it is applied and saved like a network."""

    def __init__(self, class_count: int, input_channels: int, kind: str) -> None:
        super().__init__()
        self.feature_kind, self.margin = kind, CONTEXT_MARGIN if kind == "context" else 0
        features = expand_features(compute_feature_planes(torch.zeros(1, input_channels, 8, 8), kind), kind)
        self.weight = nn.Parameter(torch.zeros(class_count, features.shape[1]))
        self.bias = nn.Parameter(torch.zeros(class_count))

    @property
    def is_linear(self) -> bool:
        """Whether the features are only the colours and their blurs."""
        return self.weight.shape[1] == {"colour": 3, "context": 9}.get(self.feature_kind)

    def forward(self, image: Tensor) -> Tensor:
        features = expand_features(compute_feature_planes(image, self.feature_kind), self.feature_kind)
        logits = self.weight @ features.flatten(2) + self.bias[:, None]
        return logits.view(len(image), -1, *image.shape[2:])
