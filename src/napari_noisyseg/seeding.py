"""Reproducible weight initialisation that does not consume torch's global random state."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class SeededInitialisation(TorchFunctionMode):
    """A thread-local context in which layers draw their initial weights from a private generator."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if "generator" in kwargs and kwargs["generator"] is None:
            kwargs = kwargs | {"generator": self._generator}
        return function(*args, **kwargs)
