"""Rectangles of pixels, and grids of them."""

from collections.abc import Iterator, Sequence
from math import ceil, floor
from typing import NamedTuple


class Window(NamedTuple):
    """Rows `top` to `bottom` and columns `left` to `right`, with exclusive ends."""

    top: int
    left: int
    bottom: int
    right: int

    @classmethod
    def from_shape(cls, shape: Sequence[int]) -> "Window":
        return cls(0, 0, shape[0], shape[1])

    @property
    def shape(self) -> tuple[int, int]:
        return max(self.bottom - self.top, 0), max(self.right - self.left, 0)

    @property
    def area(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def expand(self, margin: int) -> "Window":
        """Return the window with `margin` pixels added on each side."""
        return Window(self.top - margin, self.left - margin, self.bottom + margin, self.right + margin)

    def clip_to(self, other: "Window") -> "Window":
        """Return the intersection with `other`, whose area is 0 if they do not overlap."""
        top, left = max(self.top, other.top), max(self.left, other.left)
        bottom, right = min(self.bottom, other.bottom), min(self.right, other.right)
        return Window(top, left, max(bottom, top), max(right, left))

    def to_relative(self, outer: "Window") -> "Window":
        """Return the same pixels in coordinates relative to the top left corner of `outer`."""
        top, left = outer.top, outer.left
        return Window(self.top - top, self.left - left, self.bottom - top, self.right - left)

    def rescale(self, factor: float) -> "Window":
        """Return the smallest window that covers this one after multiplying its coordinates by `factor`."""
        top, left, bottom, right = (edge * factor for edge in self)
        return Window(floor(top), floor(left), ceil(bottom), ceil(right))

    def align_to(self, step: int) -> "Window":
        """Return the smallest enclosing window whose edges are multiples of `step`."""
        top, left = self.top // step * step, self.left // step * step
        return Window(top, left, self.bottom + -self.bottom % step, self.right + -self.right % step)

    def iter_tiles(self, side: int) -> Iterator["Window"]:
        """Yield squares of `side` pixels that cover the window in row-major order, clipped to its edges."""
        for top in range(self.top, self.bottom, side):
            for left in range(self.left, self.right, side):
                yield Window(top, left, min(top + side, self.bottom), min(left + side, self.right))
