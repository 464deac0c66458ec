"""Every call of a private torch operator: oneDNN's fused and 8-bit convolutions, which torch's compiler emits.

Any torch release may change them. Call one only if its `supports_` function, which tests it once, returns True.
"""

import logging
from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

_PREPACK_IMAGE_SIZE = 128
"""The input size for which oneDNN chooses the weights' layout. Any other size also works."""


class ConvolutionParameters(NamedTuple):
    weight: Tensor
    bias: Tensor
    stride: Sequence[int]
    padding: Sequence[int] | str


def apply_conv_relu(values: Tensor, parameters: ConvolutionParameters) -> Tensor:
    """Return the ReLU of the convolution of channels-last `values` with `parameters`."""
    weight, bias, stride, padding = parameters
    options = (padding, stride, (1, 1), 1, "relu", (), "")
    output: Tensor = torch.ops.mkldnn._convolution_pointwise(values, weight, bias, *options)
    return output


def add_convolution(skip: Tensor, values: Tensor, parameters: ConvolutionParameters, *, rectify: bool) -> None:
    """Add the convolution of `values` with `parameters` to `skip` in place, followed by a ReLU if `rectify`."""
    weight, bias, stride, padding = parameters
    options = (padding, stride, (1, 1), 1, "add", None, "relu" if rectify else None, (), None)
    torch.ops.mkldnn._convolution_pointwise_.binary(skip, values, weight, bias, *options)


class Int8Convolution:
    """Maps uint8 to saturated uint8. The weights in `parameters` are integers, with (output channel,) `scales`."""

    def __init__(self, parameters: ConvolutionParameters, scales: Tensor) -> None:
        weight, geometry = parameters.weight.to(torch.int8).contiguous(), (*parameters[2:], (1, 1), 1)
        shape = (1, weight.shape[1], _PREPACK_IMAGE_SIZE, _PREPACK_IMAGE_SIZE)
        packed = torch.ops.onednn.qconv_prepack(weight, scales, 1.0, 0, *geometry, shape)
        self._weights = (1.0, 0, packed, scales, torch.zeros(len(scales), dtype=torch.int64))
        self._options = (parameters.bias, *geometry, 1.0, 0, None)

    def __call__(self, values: Tensor) -> Tensor:
        output: Tensor = torch.ops.onednn.qconv_pointwise(values, *self._weights, *self._options, "none", (), "")
        return output

    def add_convolution(self, skip: Tensor, skip_factor: float, values: Tensor) -> None:
        """Replace `skip` in place with `skip_factor * skip` plus the convolution of `values`."""
        sum_options = (skip_factor, 0, "sum", 1.0, "none", (), "")
        torch.ops.onednn.qconv2d_pointwise.binary(values, *self._weights, skip, *self._options, *sum_options)


def _suppress_errors[**P](check: Callable[P, bool]) -> Callable[P, bool]:
    @wraps(check)
    def run_check(*args: P.args, **kwargs: P.kwargs) -> bool:
        try:
            return check(*args, **kwargs)
        except Exception:
            logging.getLogger(__name__).info("%s raised, so torch.nn is used instead.", check.__name__, exc_info=True)
            return False

    return run_check


def _create_test_case(dtype: torch.dtype) -> tuple[Tensor, ConvolutionParameters, Tensor]:
    """Return an input, parameters and their convolution. All are small integers, which every dtype holds exactly."""
    rng = torch.Generator().manual_seed(0)
    values, weight = (
        torch.randint(low, 2, shape, generator=rng).to(dtype, memory_format=torch.channels_last)
        for low, shape in ((0, (1, 16, 8, 8)), (-1, (16, 16, 3, 3)))
    )
    parameters = ConvolutionParameters(weight, torch.arange(16, dtype=dtype), (1, 1), (1, 1))
    return values, parameters, F.conv2d(values, weight, parameters.bias, padding=1)


@cache
@_suppress_errors
def supports_fusion(dtype: torch.dtype) -> bool:
    """Return whether `apply_conv_relu` and `add_convolution` run in `dtype` and agree with `torch.nn`."""
    values, parameters, expected = _create_test_case(dtype)
    linear, rectified = values.clone(), values.clone()
    add_convolution(linear, values, parameters, rectify=False)
    add_convolution(rectified, values, parameters, rectify=True)
    actual = torch.cat([apply_conv_relu(values, parameters), linear, rectified])
    return actual.equal(torch.cat([expected.relu(), expected + values, (expected + values).relu()]))


@cache
@_suppress_errors
def supports_int8() -> bool:
    """Return whether the CPU has AVX2, and `Int8Convolution` runs and agrees with `torch.nn`."""
    if not torch.cpu.get_capabilities().get("avx2"):
        return False
    values, parameters, expected = _create_test_case(torch.float32)
    convolution = Int8Convolution(parameters._replace(bias=2 * parameters.bias), torch.full((16,), 2.0))
    convolution.add_convolution(skip := values.byte(), 3.0, values.byte())
    actual = torch.cat([convolution(values.byte()), skip])
    return actual.equal(torch.cat([2 * expected, 2 * expected + 3 * values]).relu().byte())


@cache
@_suppress_errors
def supports_bfloat16() -> bool:
    """Return whether the CPU has bfloat16 instructions that ONEDNN_MAX_CPU_ISA has not disabled."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16") and torch.ops.mkldnn._is_mkldnn_bf16_supported())
