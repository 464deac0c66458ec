"""The networks that map an image to class logits."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

STRIDE = 8
"""Heights, widths and tile origins must be multiples of this, or labels would depend on the tiling."""


class LayerExecutor:
    """Applies the layers of a `SmallUNet`. Subclasses substitute weights or faster kernels."""

    def apply_conv_relu(self, layer: nn.Conv2d, values: Tensor) -> Tensor:
        """Return the ReLU of `layer` applied to `values`."""
        output: Tensor = layer(values)
        return output.relu_()

    def upsample_and_add(self, layer: nn.ConvTranspose2d, values: Tensor, skip: Tensor, *, rectify: bool) -> Tensor:
        """Return `layer(values) + skip`, followed by a ReLU if `rectify`. May overwrite `skip`."""
        output: Tensor = layer(values).add_(skip)
        return output.relu_() if rectify else output


_DEFAULT_EXECUTOR = LayerExecutor()
type LayerWeights = dict[nn.Module, tuple[Tensor, Tensor]]
"""Each layer's weight and bias."""


class FunctionalExecutor(LayerExecutor):
    """Uses `weights` in place of the layers' own. Copying a network would take as long as labelling a small image."""

    def __init__(self, weights: LayerWeights) -> None:
        self.weights = weights

    def apply_conv_relu(self, layer: nn.Conv2d, values: Tensor) -> Tensor:
        return F.conv2d(values, *self.weights[layer], layer.stride, layer.padding).relu_()

    def upsample_and_add(self, layer: nn.ConvTranspose2d, values: Tensor, skip: Tensor, *, rectify: bool) -> Tensor:
        output = F.conv_transpose2d(values, *self.weights[layer], layer.stride).add_(skip)
        return output.relu_() if rectify else output


class SmallUNet(nn.Module):
    """A U-Net that never works at full resolution: a stride-2 stem and a pixel-shuffle head.

    Its widths fill whole vector registers, and skips are added rather than concatenated.
    """

    margin = 32
    """An upper bound on the radius of the receptive field, in pixels."""

    def __init__(self, output_channels: int, input_channels: int = 3) -> None:
        super().__init__()
        self.stem = nn.Conv2d(input_channels, 16, 4, 2, 1)
        self.fine = nn.Conv2d(16, 16, 3, padding=1)
        self.down = nn.Conv2d(16, 32, 2, 2)
        self.middle = nn.Conv2d(32, 32, 3, padding=1)
        self.further = nn.Conv2d(32, 32, 2, 2)
        self.coarse = nn.Conv2d(32, 32, 3, padding=1)
        self.wide = nn.Conv2d(32, 32, 3, padding=1)
        self.back = nn.ConvTranspose2d(32, 32, 2, 2)
        self.up = nn.ConvTranspose2d(32, 16, 2, 2)
        self.merge = nn.Conv2d(16, 16, 3, padding=1)
        self.head = nn.Conv2d(16, 4 * output_channels, 1)
        for parameter in self.parameters():
            if parameter.ndim > 1:
                nn.init.kaiming_normal_(parameter, a=1)

    def get_layer_weights(self) -> LayerWeights:
        """Return the detached weight and bias of every convolution."""
        layers = (layer for layer in self.children() if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d))
        return {layer: (layer.weight.detach(), layer.bias.detach()) for layer in layers if layer.bias is not None}

    def compute_features(
        self, image: Tensor, executor: LayerExecutor = _DEFAULT_EXECUTOR, *, crop_margin: bool = False
    ) -> Tensor:
        """Return (batch, 16, height / 2, width / 2) features. `crop_margin` omits 24 top and bottom rows of `image`."""
        apply = executor.apply_conv_relu
        fine = apply(self.fine, apply(self.stem, image))
        middle = apply(self.middle, apply(self.down, fine))
        coarse = apply(self.wide, apply(self.coarse, apply(self.further, middle)))
        if crop_margin:
            coarse, middle, fine = coarse[:, :, 3:-3], middle[:, :, 6:-6], fine[:, :, 12:-12]
        middle = executor.upsample_and_add(self.back, coarse, middle, rectify=True)
        return apply(self.merge, executor.upsample_and_add(self.up, middle, fine, rectify=False))

    def forward(self, image: Tensor) -> Tensor:
        return F.pixel_shuffle(self.head(self.compute_features(image)), 2)


def _create_conv_block(input_channels: int, output_channels: int) -> nn.Sequential:
    first, second = (nn.Conv2d(count, output_channels, 3, padding=1) for count in (input_channels, output_channels))
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU())


class ThesisUNet(nn.Module):
    """The thesis's section 2.2: three levels, max pooling and concatenated skips."""

    margin = 32

    def __init__(self, output_channels: int, input_channels: int = 3, width: int = 64) -> None:
        super().__init__()
        channel_counts = (input_channels, width, 2 * width, 4 * width)
        self.down = nn.ModuleList(_create_conv_block(*pair) for pair in pairwise(channel_counts))
        self.up = nn.ModuleList([_create_conv_block(6 * width, 2 * width), _create_conv_block(3 * width, width)])
        self.head = nn.Conv2d(width, output_channels, 1)

    def forward(self, image: Tensor) -> Tensor:
        skips = [self.down[0](image)]
        for block in self.down[1:]:
            skips.append(block(F.max_pool2d(skips[-1], 2)))
        features = skips.pop()
        for block in self.up:
            features = block(torch.cat([F.interpolate(features, scale_factor=2), skips.pop()], 1))
        logits: Tensor = self.head(features)
        return logits
