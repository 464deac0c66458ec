from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import pytest
import torch

import napari_noisyseg as ns
from napari_noisyseg.classes import TRICHROME_CLASSES
from napari_noisyseg.errors import get_user_message, is_out_of_memory
from napari_noisyseg.inference.batching import GpuBatcher
from napari_noisyseg.inference.predictor import Predictor
from napari_noisyseg.networks import devices
from napari_noisyseg.networks.devices import choose_device, diagnose_gpu, get_memory_format
from napari_noisyseg.simulation.boxes import rough_boxes
from napari_noisyseg.training import regression

CONFIGURATIONS = {
    "default": {},
    "strokes": {"strokes": True},
    "a new class": {"classes": (*TRICHROME_CLASSES, "fat"), "boxes": True},
    "no reference": {"reference": False, "boxes": True},
    "ntn": {"method": "ntn"},
    "unet": {"method": "unet"},
    "thesis": {"recipe": "thesis", "sources": ["otsu"]},
    "rlr": {"method": "rlr", "boxes": True},
    "context": {"method": "rslr", "strokes": True},
    "hsv": {"method": "lr", "features": "hsv", "boxes": True},
}


@pytest.fixture
def train_model(tissue, monkeypatch):
    monkeypatch.setattr("napari_noisyseg.training.trainer.PATCH_SIZE", 16)
    monkeypatch.setattr("napari_noisyseg.training.loader.PATCH_SIZE", 16)
    monkeypatch.setattr("napari_noisyseg.training.density_ratio._STEP_COUNT", 8)
    rgb, truth = tissue.rgb[:96, :96], tissue.truth[:96, :96].copy()
    truth[:32, :32] = 4

    def train(*, strokes=False, boxes=False, **settings):
        painted = np.zeros_like(truth)
        painted[::8] = tissue.truth[:96:8, :96] * strokes
        box_shapes = (
            rough_boxes(truth, settings.get("classes", TRICHROME_CLASSES), side=16, boxes_per_class=1) if boxes else ()
        )
        return ns.train(ns.annotate(rgb, boxes=box_shapes, strokes=painted), steps=10, device="cpu", **settings)

    return train


@pytest.mark.parametrize("configuration", CONFIGURATIONS)
def test_method_does_not_mix_devices(configuration, train_model, gpu, tissue, tmp_path):
    rgb = tissue.rgb[:104, :120]
    with gpu():
        model = train_model(**CONFIGURATIONS[configuration])
        result = ns.segment(rgb, model)
    model.save(tmp_path / "model")
    probabilities = ns.load_model(tmp_path / "model").probabilities(
        rgb, white=result.prediction.reader.analysis.colour_transform.white_point
    )
    assert np.mean(result.mask[:, :] == probabilities.argmax(0) + 1) >= 0.999


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_gpu_precision_matches_cpu(dtype, antn, profile, tissue, monkeypatch):
    strips = [tissue.rgb[:192].copy(), tissue.rgb[192:].copy()]
    expected = [Predictor(antn.network, profile, torch.device("cpu"))(strip) for strip in strips]
    monkeypatch.setattr("napari_noisyseg.inference.frozen.is_cpu", lambda device: False)
    monkeypatch.setattr("napari_noisyseg.inference.frozen.get_prediction_dtype", lambda device: dtype)
    result = Predictor(antn.network, profile, torch.device("cpu"))._predict_on_gpu(strips)
    assert np.mean(result[:, 8:-8, 32:-32] == expected) >= 0.999


def submit_concurrently(predict_batch, count=8):
    """Return the futures of `count` requests, which are all pending before the first batch runs."""
    started = Event()
    batcher = GpuBatcher(lambda images: started.wait(10) and predict_batch(images))
    with ThreadPoolExecutor(count) as pool:
        results = [pool.submit(batcher, np.full((1, 1 + index % 2), index)) for index in range(count)]
        while len(batcher._pending_requests) < count:
            started.wait(0.001)
        started.set()
    return results


@pytest.mark.parametrize("max_batch_size", [1, 2, 8])
def test_batch_size_shrinks_to_fit_memory(max_batch_size):
    sizes = []

    def predict_batch(images):
        if len(images) > max_batch_size:
            raise RuntimeError("CUDA out of memory")
        sizes.append(len(images))
        return np.stack(images) + 100

    assert [result.result()[0, 0] for result in submit_concurrently(predict_batch)] == list(range(100, 108))
    assert sum(sizes) == 8
    assert min(max_batch_size, 2) <= max(sizes) <= max_batch_size


@pytest.mark.parametrize("message", ["CUDA out of memory", "device-side assert"])
def test_unrecoverable_error_propagates_to_all_threads(message):
    def predict_batch(images):
        raise RuntimeError(message)

    assert [str(result.exception()) for result in submit_concurrently(predict_batch)] == [message] * 8


@pytest.mark.skipif(choose_device().type == "cpu", reason="needs a GPU")
def test_real_gpu_matches_cpu(antn, healthy, tissue):
    rgb = np.tile(tissue.rgb, (6, 6, 1))
    on_gpu, on_cpu = (ns.segment(rgb, antn, device=device).mask[:, :] for device in ("auto", "cpu"))
    assert np.mean(on_gpu == on_cpu) >= 0.999
    result = ns.segment(tissue.rgb, ns.train(healthy.rgb, device="auto"))
    assert result.fibrosis_percent == pytest.approx(tissue.fibrosis_percent, abs=1)


NO_KERNEL = "CUDA error: no kernel image is available for execution on the device\nCompile with TORCH_USE_CUDA_DSA"


def fail(results):
    raise RuntimeError(NO_KERNEL)


GPU_FAULTS = {
    "sound": (lambda results: [result.bfloat16().float() for result in results], None),
    "too old": (fail, "no kernel image"),
    "wrong output": (lambda results: [2 * results[0], *results[1:]], "results differ"),
    "one wrong gradient": (lambda results: [*results[:-1], -results[-1]], "results differ"),
    "not a number": (lambda results: [*results[:-1], results[-1] * torch.nan], "results differ"),
}


@pytest.mark.parametrize("name", GPU_FAULTS)
def test_auto_selects_gpu_only_after_self_test(name, monkeypatch, caplog, request):
    (corrupt, cause), self_test = GPU_FAULTS[name], devices._compute_self_test_outputs
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(
        devices,
        "_compute_self_test_outputs",
        lambda device: self_test(device) if device == "cpu" else corrupt(self_test("cpu")),
    )
    diagnose_gpu.cache_clear()
    request.addfinalizer(diagnose_gpu.cache_clear)
    with torch.inference_mode():
        assert [choose_device().type for _ in range(2)] == ["cpu" if cause else "cuda"] * 2
    assert [cause in line and "CPU is used" in line for line in caplog.messages] == ([True] if cause else [])


def test_unsupported_gpu_has_user_message():
    assert "does not support the GPU" in get_user_message(RuntimeError(NO_KERNEL))
    assert get_user_message(RuntimeError("mat1 and mat2 shapes cannot be multiplied")) is None


@pytest.mark.parametrize(
    "message",
    [
        "CUDA out of memory. Tried to allocate 20.00 MiB",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "MPS backend out of memory (MPS allocated: 8.00 GB, other allocations: 1.00 GB)",
        "Invalid buffer size: 12.00 GB",
        "DefaultCPUAllocator: not enough memory: you tried to allocate 1073741824 bytes.",
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 1073741824 bytes.",
        "bad allocation",
    ],
)
def test_out_of_memory_messages_are_recognised(message):
    assert is_out_of_memory(RuntimeError(message))
    assert "not enough memory" in get_user_message(RuntimeError(message))


def test_mps_trains_in_contiguous_format(train_model, monkeypatch):
    mps_format, layouts, convolve = get_memory_format(torch.device("mps")), set(), torch.nn.Conv2d._conv_forward
    for module in ("training.trainer", "training.loader", "networks.adaptive_unet"):
        monkeypatch.setattr(f"napari_noisyseg.{module}.get_memory_format", lambda device: mps_format)

    def record_layout(layer, image, weight, bias):
        if torch.is_grad_enabled() and weight.requires_grad:
            layouts.add(image.is_contiguous() and weight.is_contiguous())
        return convolve(layer, image, weight, bias)

    monkeypatch.setattr(torch.nn.Conv2d, "_conv_forward", record_layout)
    train_model()
    assert layouts == {True}


def test_mps_regression_is_fitted_on_cpu(train_model, monkeypatch):
    expected, fit = train_model(method="lr", boxes=True).network.weight, regression.fit_regression
    # Where there is no such GPU, any use of it raises.
    monkeypatch.setattr(regression, "fit_regression", lambda *arguments: fit(*arguments[:-1], torch.device("mps")))
    assert torch.equal(train_model(method="lr", boxes=True).network.weight, expected)
