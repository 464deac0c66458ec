"""Undo and redo for an image's annotations."""

from collections import deque
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from napari_noisyseg.classes import is_same_name
from napari_noisyseg.labels.annotations import Annotations
from napari_noisyseg.shapes.shape import Shape

MAX_UNDO_STEPS = 100
LABELLED_KINDS = ("boxes", "strokes")
"""The kinds of shape whose label is a class name."""


class Revision(NamedTuple):
    """All the shapes of one kind: "boxes", "strokes", "regions" or "tiles"."""

    kind: str
    shapes: tuple[Shape, ...]


@dataclass(frozen=True)
class EditHistory:
    """Shapes are immutable, so revisions share those that an edit leaves unchanged."""

    undo_stack: deque[Revision] = field(default_factory=lambda: deque(maxlen=MAX_UNDO_STEPS))
    redo_stack: deque[Revision] = field(default_factory=deque)

    def record_edit(self, kind: str, before: Annotations) -> None:
        """Record that the shapes of `kind` in `before` are about to be replaced."""
        self.undo_stack.append(Revision(kind, getattr(before, kind)))
        self.redo_stack.clear()

    def pop_revision(self, current: Annotations, *, is_redo: bool) -> Revision | None:
        """Return the revision that undoes or redoes an edit of `current`, or None if there is none."""
        source, target = (self.redo_stack, self.undo_stack) if is_redo else (self.undo_stack, self.redo_stack)
        if not source:
            return None
        revision = source.pop()
        target.append(Revision(revision.kind, getattr(current, revision.kind)))
        return revision

    def rename_class(self, old_name: str, new_name: str) -> None:
        """Relabel the boxes and strokes of class `old_name` in every revision."""
        for stack in (self.undo_stack, self.redo_stack):
            for index, (kind, shapes) in enumerate(list(stack)):
                if kind in LABELLED_KINDS:
                    renamed = (replace(s, label=new_name) if is_same_name(s.label, old_name) else s for s in shapes)
                    stack[index] = Revision(kind, tuple(renamed))
