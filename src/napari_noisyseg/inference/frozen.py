"""Trained networks specialised for fast inference on one slide's uint8 pixels. Only their rounding differs."""

from collections.abc import Callable
from copy import deepcopy
from functools import cache
from itertools import zip_longest
from math import log

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from napari_noisyseg.arrays import Array, Labels
from napari_noisyseg.inference.argmax import (
    compute_argmax,
    compute_pairwise_differences,
    decode_pairwise_signs,
    subtract_first_class,
)
from napari_noisyseg.inference.quantised import QuantisationCalibration, create_calibration_images, quantise_convolution
from napari_noisyseg.networks import onednn
from napari_noisyseg.networks.adaptive_unet import AdaptiveUNet
from napari_noisyseg.networks.devices import get_prediction_dtype, is_cpu
from napari_noisyseg.networks.features import blur_coarse, blur_fine
from napari_noisyseg.networks.inputs import INPUT_CENTRE, INPUT_GAIN, compute_channel_gains, standardise_pixels
from napari_noisyseg.networks.logistic import LogisticRegression
from napari_noisyseg.networks.onednn import ConvolutionParameters
from napari_noisyseg.networks.unet import FunctionalExecutor, SmallUNet, ThesisUNet
from napari_noisyseg.stains.colour_profile import DARK_OFFSET, ColourProfile

_BYTE_RANGE = 256
_MIN_QUANTISED_PIXEL_COUNT = 10_000_000
"""On a smaller image, calibration costs about as much time as quantisation saves."""
_LOG_STEP = log(255 / DARK_OFFSET + 1) / 255
_DITHER = (1 / 8, 5 / 8, 3 / 8, 7 / 8)
"""Added to successive rows before rounding down. One step spans three pale values, which would tint a flat area."""
type Network = SmallUNet | ThesisUNet | LogisticRegression
type FrozenNetwork = Callable[[Tensor], Labels]
"""Maps (batch, height, width, channel) uint8 to class ids. May crop the margin, equally on opposite sides."""


def freeze_network(network: Network, profile: ColourProfile, device: torch.device, pixel_count: int) -> FrozenNetwork:
    """Specialise `network`, which is on the CPU, for `device` and a slide with `profile` and `pixel_count` pixels."""
    white_point = torch.tensor(profile.white_point, dtype=torch.float32)
    with torch.no_grad():
        # A profile describes only the three colour channels, so no other can be calibrated.
        can_calibrate = isinstance(network, AdaptiveUNet) and network.stem.in_channels == 3
        if isinstance(network, SmallUNet):
            dtype, is_large = get_prediction_dtype(device), pixel_count > _MIN_QUANTISED_PIXEL_COUNT
            if can_calibrate and is_large and is_cpu(device) and onednn.supports_int8():
                return _QuantisedUNet(network, profile, device)
            is_fused = is_cpu(device) and onednn.supports_fusion(dtype)
            return (_FusedUNet if is_fused else _FrozenUNet)(network, profile, device, dtype)
        if isinstance(network, LogisticRegression) and network.is_linear:
            return _FrozenRegression(network, white_point, device)
    module, white_point = deepcopy(network).to(device), white_point.to(device)
    return lambda pixels: compute_argmax(
        subtract_first_class(module(standardise_pixels(pixels, white_point)).transpose(0, 1))
    )


def _make_contiguous(values: Tensor) -> Tensor:
    """Copy with NumPy where possible, which is several times faster than torch on strided data."""
    return torch.from_numpy(np.ascontiguousarray(values.numpy())) if values.is_cpu else values.contiguous()


def _compute_logarithms(pixels: Tensor, dtype: torch.dtype) -> Tensor:
    """Return log((`pixels` + `DARK_OFFSET`) / 256). All operations but the last are exact in bfloat16."""
    return pixels.to(dtype).sub_(_BYTE_RANGE - DARK_OFFSET).div_(_BYTE_RANGE).log1p_()


@cache
def _build_log_table(dtype: torch.dtype) -> Array:
    """Tabulate `_compute_logarithms` for every pair of bytes. The lookup is three times faster than computing it."""
    pairs = torch.from_numpy(np.arange(2**16, dtype=np.uint16).view(np.uint8))
    return _compute_logarithms(pairs, dtype).view(torch.int32 if dtype.itemsize == 2 else torch.int64).numpy()


@cache
def _build_quantised_log_tables() -> Array:
    """Tabulate the logarithms of every pair of bytes in units of `_LOG_STEP` above black, for each `_DITHER` row."""
    steps = np.log1p(np.arange(2**16, dtype=np.uint16).view(np.uint8) / DARK_OFFSET) / _LOG_STEP
    return np.add.outer(_DITHER, steps).astype(np.uint8).view(np.uint16)


class _FrozenUNet(FunctionalExecutor):
    def __init__(self, network: SmallUNet, profile: ColourProfile, device: torch.device, dtype: torch.dtype) -> None:
        self._network, self._dtype, self._has_log_input = network, dtype, isinstance(network, AdaptiveUNet)
        # The network expects (`_encode_pixels(pixels)` - offset) * gain.
        if isinstance(network, AdaptiveUNet):
            weights, offset = network.fuse_weights(profile)
            gain, offset = torch.ones_like(offset), offset - log(_BYTE_RANGE)
        else:
            weights = network.get_layer_weights()
            gain = compute_channel_gains(torch.tensor(profile.white_point).float(), network.stem.in_channels)
            offset = INPUT_GAIN * INPUT_CENTRE / gain
        weight, bias = weights[network.stem]
        # The bias uses the rounded weights, or their error would grow with the magnitude of the input.
        weight = (weight * gain[:, None, None]).to(dtype).float()
        weights[network.stem] = weight, bias - (weight * offset[:, None, None]).sum((1, 2, 3))
        weight, bias = (self._subtract_classes(tensor.unflatten(0, (-1, 4))) for tensor in weights[network.head])
        weights[network.head] = weight.flatten(0, 1), bias.flatten(0, 1)
        for layer, (weight, bias) in weights.items():
            weights[layer] = weight.to(device, dtype, memory_format=torch.channels_last), bias.to(device, dtype)
        super().__init__(weights)

    _subtract_classes = staticmethod(subtract_first_class)

    def __call__(self, pixels: Tensor) -> Labels:
        image = self._encode_pixels(pixels).permute(0, 3, 1, 2)
        return self._decode_features(self._network.compute_features(image, self, crop_margin=True))

    def _encode_pixels(self, pixels: Tensor) -> Tensor:
        if not self._has_log_input:
            return pixels.to(self._dtype)
        if not pixels.is_cpu:
            return _compute_logarithms(pixels, self._dtype)
        encoded = _build_log_table(self._dtype).take(pixels.numpy().ravel().view(np.uint16))
        return torch.from_numpy(encoded).view(self._dtype).view(pixels.shape)

    def _decode_features(self, features: Tensor) -> Labels:
        differences = F.conv2d(features, *self.weights[self._network.head]).permute(0, 2, 3, 1).contiguous()
        # The head's pixel shuffle. Two neighbouring pixels are copied as one integer, which halves the work.
        pairs = differences.view(torch.int32 if differences.element_size() == 2 else torch.int64).unflatten(3, (-1, 2))
        return compute_argmax(_make_contiguous(pairs.permute(3, 0, 1, 4, 2)).view(differences.dtype).flatten(2, 3))


class _FusedUNet(_FrozenUNet):
    """Fuses each convolution with its addition and ReLU, in one pass over memory."""

    def __init__(self, network: SmallUNet, profile: ColourProfile, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(network, profile, device, dtype)
        self._row_kernels = {layer: _to_row_convolution(*self.weights[layer]) for layer in (network.back, network.up)}

    def apply_conv_relu(self, layer: nn.Conv2d, values: Tensor) -> Tensor:
        return onednn.apply_conv_relu(values, ConvolutionParameters(*self.weights[layer], layer.stride, layer.padding))

    def upsample_and_add(self, layer: nn.ConvTranspose2d, values: Tensor, skip: Tensor, *, rectify: bool) -> Tensor:
        rows = values.permute(0, 2, 3, 1).flatten(0, 1)[:, None].permute(0, 3, 1, 2)
        skip = skip.permute(0, 2, 3, 1).contiguous()
        pairs = skip.view(len(rows), 2, rows.shape[3], -1).permute(0, 3, 1, 2)
        self._add_to_skip(layer, rows, pairs, rectify=rectify)
        return skip.permute(0, 3, 1, 2)

    def _add_to_skip(self, layer: nn.ConvTranspose2d, rows: Tensor, pairs: Tensor, *, rectify: bool) -> None:
        onednn.add_convolution(pairs, rows, self._row_kernels[layer], rectify=rectify)


class _QuantisedUNet(_FusedUNet):
    """Runs in 8-bit integers throughout, which changes about 1 label in 200."""

    _subtract_classes = staticmethod(compute_pairwise_differences)

    def __init__(self, network: SmallUNet, profile: ColourProfile, device: torch.device) -> None:
        super().__init__(network, profile, device, torch.float32)
        images = _compute_logarithms(torch.from_numpy(create_calibration_images(profile)), torch.float32)
        calibration = QuantisationCalibration(network, self.weights, images.permute(0, 3, 1, 2))
        # The input range covers all uint8 values, so that no rare colour is clipped.
        calibration.scales[network.stem] = _LOG_STEP
        calibration.zero_points[network.stem] = -log(DARK_OFFSET / _BYTE_RANGE) / _LOG_STEP
        scales = calibration.scales
        # From each skip's scale to the scale of the sum.
        self._skip_factors: dict[nn.Module, float] = {
            network.back: scales[network.further] / scales[network.up],
            network.up: scales[network.down] / scales[network.merge],
        }
        self._layers = {}
        for layer, next_layer in zip_longest(scales, list(scales)[1:]):
            if isinstance(layer, nn.Conv2d):
                parameters = ConvolutionParameters(*self.weights[layer], layer.stride, layer.padding)
            else:
                parameters = _to_row_convolution(*self.weights[layer])
            self._layers[layer] = quantise_convolution(parameters, calibration, layer, next_layer)

    def _encode_pixels(self, pixels: Tensor) -> Tensor:
        rows = pixels.numpy().reshape(-1, len(_DITHER), pixels[0, 0].numel()).view(np.uint16)
        encoded = np.empty_like(rows)
        for phase, table in enumerate(_build_quantised_log_tables()):
            encoded[:, phase] = table.take(rows[:, phase], mode="wrap")
        return torch.from_numpy(encoded.view(np.uint8)).view(pixels.shape)

    def apply_conv_relu(self, layer: nn.Conv2d, values: Tensor) -> Tensor:
        return self._layers[layer](values)

    def _add_to_skip(self, layer: nn.ConvTranspose2d, rows: Tensor, pairs: Tensor, *, rectify: bool) -> None:
        self._layers[layer].add_convolution(pairs, self._skip_factors[layer], rows)

    def _decode_features(self, features: Tensor) -> Labels:
        head = self._network.head
        signs = self._layers[head](features).permute(0, 2, 3, 1).contiguous().numpy()
        return decode_pairwise_signs(signs, head.out_channels // 4)


def _to_row_convolution(weight: Tensor, bias: Tensor) -> ConvolutionParameters:
    """Express a stride-2 transposed convolution as a convolution, which oneDNN can add to the skip in place.

    Each input row is one image, padded to two output rows. Two neighbouring output pixels form the channels.
    """
    weight = weight.permute(3, 1, 0, 2).flatten(0, 1).flip(2)[..., None]
    return ConvolutionParameters(weight.contiguous(memory_format=torch.channels_last), bias.repeat(2), (1, 1), (1, 0))


class _FrozenRegression:
    """Blurring is linear, so the weights are applied first, and only one plane per class is blurred."""

    def __init__(self, regression: LogisticRegression, white_point: Tensor, device: torch.device) -> None:
        weights = subtract_first_class(regression.weight).unflatten(1, (-1, 3)) / white_point
        self._weights = weights.transpose(0, 1).to(device)
        self._bias = subtract_first_class(regression.bias)[:, None, None, None].to(device)

    def __call__(self, pixels: Tensor) -> Labels:
        colours = _make_contiguous(pixels.permute(3, 0, 1, 2)).float().flatten(1)
        differences, *context = ((weight @ colours).view(-1, *pixels.shape[:3]) for weight in self._weights)
        for planes, blur in zip(context, (blur_fine, blur_coarse), strict=False):
            differences += blur(planes)
        return compute_argmax(differences.add_(self._bias))
