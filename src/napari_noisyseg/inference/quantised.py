"""A U-Net's layers in 8-bit integers, which x86 processors multiply about twice as fast as floats."""

import numpy as np
import torch
from torch import Tensor, nn

from napari_noisyseg.arrays import Rgb
from napari_noisyseg.networks.onednn import ConvolutionParameters, Int8Convolution
from napari_noisyseg.networks.unet import FunctionalExecutor, LayerWeights, SmallUNet
from napari_noisyseg.stains.colour_profile import DARK_OFFSET, ColourProfile

_IMAGE_SIZE = 128
_BLOCK_SIZES = (1, 4, 16, 32)
"""Sides in pixels, from a fibril to a cell."""
_DENSITY_FACTORS = (0, 0.3, 1, 1, 1)
"""Glass and pale tissue activate features that no dye does."""
_NEIGHBOUR_CORRELATION = 0.8
"""About the correlation of a feature between neighbouring pixels."""
_DAMPING = 0.01
"""A fraction of the mean variance, added to the diagonal to keep the error compensation small."""
_SIGN_SCALE = 1e-7
"""An output scale so small that every logit saturates to 0 or 255."""
_MAX_PAIR_SUM = 124
"""AVX2 adds two neighbouring channels' products in 16 bits, so their weights must sum to 128 at most once rounded."""


def create_calibration_images(profile: ColourProfile) -> Rgb:
    """Return (image, 128, 128, 3) blocks of colours from `profile`. Unlike a crop of the slide, they cover them all."""
    rng, images = np.random.default_rng(0), []
    for block_size in _BLOCK_SIZES:
        shape = (_IMAGE_SIZE // block_size,) * 2
        densities = rng.choice(profile.points[:, :3], shape) * profile.mean_density
        densities = densities * rng.choice(_DENSITY_FACTORS, (*shape, 1))
        colours = (profile.white_point + DARK_OFFSET) * np.exp(-densities) - DARK_OFFSET
        images.append(colours.clip(0, 255).astype(np.uint8).repeat(block_size, 0).repeat(block_size, 1))
    return np.stack(images)


class QuantisationCalibration(FunctionalExecutor):
    """Statistics of each layer's input on `images`, in execution order. Byte `b` means `(b - zero_point) * scale`."""

    def __init__(self, network: SmallUNet, weights: LayerWeights, images: Tensor) -> None:
        super().__init__(weights)
        self.means: dict[nn.Module, Tensor] = {}
        self.covariances: dict[nn.Module, Tensor] = {}
        self.scales: dict[nn.Module, float] = {}
        self.zero_points: dict[nn.Module, float] = {}
        self._record_input(network.head, network.compute_features(images, self))

    def _record_input(self, layer: nn.Module, values: Tensor) -> None:
        # Zero padding distorts the statistics of the border.
        values = values[:, :, 2:-2, 2:-2]
        low, high = min(float(values.amin()), 0), max(float(values.amax()), 1e-6)
        self.means[layer], self.scales[layer] = values.mean((0, 2, 3)), (high - low) / 255
        self.covariances[layer] = values[:, :, ::2, ::2].transpose(0, 1).flatten(1).cov()
        self.zero_points[layer] = round(255 * low / (low - high))

    def apply_conv_relu(self, layer: nn.Conv2d, values: Tensor) -> Tensor:
        self._record_input(layer, values)
        return super().apply_conv_relu(layer, values)

    def upsample_and_add(self, layer: nn.ConvTranspose2d, values: Tensor, skip: Tensor, *, rectify: bool) -> Tensor:
        self._record_input(layer, values)
        return super().upsample_and_add(layer, values, skip, rectify=rectify)


def _quantise_weights(weight: Tensor, covariance: Tensor) -> Tensor:
    """Round `weight` one input at a time, adjusting later inputs to compensate, given their `covariance` (GPTQ)."""
    positions = torch.cartesian_prod(*map(torch.arange, weight.shape[2:])).double()
    hessian = torch.kron(covariance.double().contiguous(), _NEIGHBOUR_CORRELATION ** torch.cdist(positions, positions))
    hessian += torch.eye(len(hessian)) * (_DAMPING * hessian.diag().mean() + 1e-12)
    cholesky = torch.linalg.cholesky(hessian.inverse(), upper=True).numpy()
    by_input = weight.flatten(1).T.contiguous().double().numpy()
    for index, (row, factors) in enumerate(zip(by_input, cholesky, strict=True)):
        error = row - row.round().clip(-127, 127)
        by_input[index:] -= np.outer(factors[index:] / factors[index], error)
    return torch.from_numpy(by_input.T).round().float().reshape(weight.shape)


def quantise_convolution(
    parameters: ConvolutionParameters,
    calibration: QuantisationCalibration,
    layer: nn.Module,
    next_layer: nn.Module | None,
) -> Int8Convolution:
    """Quantise `parameters` to map the input of `layer` to that of `next_layer`, or else to 255 above 0 and 0 below.

    Saturation at 0 is the ReLU. Zero points are folded into the bias, which is faster, and wrong only in the margin.
    """
    weight, scale = parameters.weight, calibration.scales[layer]
    max_magnitudes = torch.cat([weight, weight[:, :-1:2] + weight[:, 1::2]], 1).abs().amax((1, 2, 3), keepdim=True)
    weight_scales = max_magnitudes.clamp_min(1e-12) / _MAX_PAIR_SUM
    integers = _quantise_weights(weight / weight_scales, calibration.covariances[layer])
    # The bias compensates for the mean of the remaining error.
    rounded, mean = integers * weight_scales, calibration.means[layer][:, None, None]
    error = (weight - rounded) * mean - rounded * calibration.zero_points[layer] * scale
    output_scale = calibration.scales[next_layer] if next_layer else _SIGN_SCALE
    output_zero = calibration.zero_points[next_layer] if next_layer else 0
    bias = (parameters.bias + error.sum((1, 2, 3))) / output_scale + output_zero
    scales = weight_scales.flatten() * scale / output_scale
    return Int8Convolution(parameters._replace(weight=integers, bias=bias), scales)
