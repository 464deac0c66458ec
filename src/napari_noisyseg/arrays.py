"""Type aliases for the arrays that pass between modules."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type Rgb = NDArray[np.uint8]
"""(height, width, 3)."""
type Labels = NDArray[np.uint8]
"""(height, width) class ids from 1; 0 is unlabelled or not measured."""


class Sliceable(Protocol):
    """An array that may be stored on disk: only the requested slice is read."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, key: Any, /) -> Any: ...
