from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from napari_noisyseg.inference.predictor import Predictor
from napari_noisyseg.networks import onednn
from napari_noisyseg.networks.devices import get_prediction_dtype
from napari_noisyseg.networks.reference import load_reference_network

pytestmark = pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="needs oneDNN on x86")
CPU, SLIDE_PIXEL_COUNT = torch.device("cpu"), 10**9


def clear_caches():
    for check in (onednn.supports_fusion, onednn.supports_int8, onednn.supports_bfloat16):
        check.cache_clear()


@pytest.fixture
def replace_operator(monkeypatch):
    def replace(path, function):
        operator = Mock(side_effect=function)
        operator.binary = operator
        namespace, name = path.split(".")
        monkeypatch.setattr(getattr(torch.ops, namespace), name, operator)
        clear_caches()
        return operator

    yield replace
    clear_caches()


@pytest.fixture(scope="module")
def floats(profile, tissue):
    network, pixels = load_reference_network("masson"), tissue.rgb[:192, :192]

    def predict(pixel_count):
        return Predictor(network, profile, CPU, pixel_count)(pixels)

    return SimpleNamespace(predict=predict, labels=predict(0))


def test_operators_pass_their_checks():
    assert onednn.supports_fusion(torch.float32)
    assert onednn.supports_fusion(get_prediction_dtype(CPU))
    assert onednn.supports_int8()


@pytest.mark.parametrize(
    ("path", "pixel_count"),
    [
        ("mkldnn._convolution_pointwise", 0),
        ("mkldnn._convolution_pointwise_", 0),
        ("onednn.qconv_prepack", SLIDE_PIXEL_COUNT),
        ("onednn.qconv_pointwise", SLIDE_PIXEL_COUNT),
        ("onednn.qconv2d_pointwise", SLIDE_PIXEL_COUNT),
    ],
)
def test_failing_operator_is_tried_once_and_labels_are_preserved(path, pixel_count, floats, replace_operator):
    operator = replace_operator(path, RuntimeError("schema mismatch"))
    for _ in range(2):
        assert np.mean(floats.predict(pixel_count) == floats.labels) >= 0.999
    assert operator.call_count == 1


@pytest.mark.parametrize(
    ("path", "function", "pixel_count"),
    [
        ("mkldnn._convolution_pointwise", lambda values, *_: values, 0),
        ("mkldnn._convolution_pointwise_", lambda *_: None, 0),
        ("onednn.qconv_pointwise", lambda values, *_: values, SLIDE_PIXEL_COUNT),
        ("onednn.qconv2d_pointwise", lambda *_: None, SLIDE_PIXEL_COUNT),
    ],
)
def test_operator_with_wrong_output_is_not_used(path, function, pixel_count, floats, replace_operator):
    replace_operator(path, function)
    assert np.mean(floats.predict(pixel_count) == floats.labels) >= 0.999


@pytest.mark.parametrize(("function", "expected"), [(lambda: True, torch.bfloat16), (RuntimeError, torch.float32)])
def test_failing_bfloat16_query_selects_float32(function, expected, replace_operator, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    replace_operator("mkldnn._is_mkldnn_bf16_supported", function)
    assert get_prediction_dtype(CPU) == expected
