"""A fake GPU. It enforces a GPU's device and dtype constraints, and does not test real hardware."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from napari_noisyseg.parallel import disable_nested_threads

aten, GPU = torch.ops.aten, torch.device("meta")
INDEXING = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default}


class FakeGpuTensor(torch.Tensor):
    """Real values that claim to be on another device, so that they mix with no others and have no NumPy array."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=GPU, **layout)
        tensor.values = values
        return tensor

    def __deepcopy__(self, memo):
        clone = self.detach().clone()
        return torch.nn.Parameter(clone, self.requires_grad) if isinstance(self, torch.nn.Parameter) else clone

    def tolist(self):
        return self.values.tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return dispatch_operation(operation, args, kwargs or {})


def dispatch_operation(operation, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    has_gpu_input = any(isinstance(leaf, FakeGpuTensor) for leaf in tensors)
    if not has_gpu_input and kwargs.get("device") != GPU:
        return operation(*args, **kwargs)
    may_mix = operation is aten.copy_.default or (operation in INDEXING and isinstance(args[0], FakeGpuTensor))
    if has_gpu_input and not may_mix and any(leaf.ndim and not isinstance(leaf, FakeGpuTensor) for leaf in tensors):
        raise RuntimeError(f"{operation} was given tensors on two devices")
    plain_args, plain_kwargs = tree_map_only(FakeGpuTensor, lambda leaf: leaf.values, (args, kwargs))
    result = operation(*plain_args, **plain_kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {}))
    if (kwargs.get("device") or GPU) != GPU:
        return result
    # MPS has no float64.
    assert not any(getattr(leaf, "dtype", None) == torch.float64 for leaf in tree_leaves(result))
    if operation._schema.is_mutable and result is None:
        return None
    return return_and_correct_aliasing(operation, args, kwargs, tree_map_only(torch.Tensor, FakeGpuTensor, result))


class FakeGpuDispatchMode(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return dispatch_operation(operation, args, kwargs or {})


class FakeGpuFunctionMode(TorchFunctionMode):
    """Intercepts the creation of tensors from lists, which bypasses the dispatcher."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.tensor and kwargs.get("device") == GPU:
            return function(*args, **kwargs | {"device": "cpu"}).to(GPU)
        if function is torch.Tensor.__getitem__:
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(torch.tensor(leaf, dtype=torch.long) if isinstance(leaf, list) else leaf for leaf in index)
            return function(args[0], index)
        if function is torch.Tensor.__setitem__ and not isinstance(args[2], torch.Tensor):
            return function(*args[:2], torch.tensor(args[2], dtype=args[0].dtype))
        return function(*args, **kwargs)


def submit_synchronously(function, *arguments):
    """Run `function` in the calling thread, because torch's modes are thread-local."""
    result = function(*arguments)
    return SimpleNamespace(result=lambda: result)


@pytest.fixture
def gpu(monkeypatch):
    """A context in which every device is the fake GPU."""

    @contextmanager
    def use_fake_gpu():
        with monkeypatch.context() as patch, FakeGpuFunctionMode(), FakeGpuDispatchMode(), disable_nested_threads():
            for module in ("pipeline.training", "inference.windows"):
                patch.setattr(f"napari_noisyseg.{module}.choose_device", lambda name: GPU)
            patch.setattr(
                "napari_noisyseg.inference.batching._gpu_executor", SimpleNamespace(submit=submit_synchronously)
            )
            patch.setattr(torch, "autocast", lambda *args, **kwargs: nullcontext())
            yield

    return use_fake_gpu
