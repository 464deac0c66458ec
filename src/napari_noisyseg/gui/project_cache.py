"""Caches values computed from a project until it changes, since computing one hashes every image."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from napari_noisyseg.project.image import ProjectImage
from napari_noisyseg.project.project import Project

_TRANSIENT_FIELDS = ("slide", "analyses", "slide_cache", "prediction")
"""The fields that an image has only while it is displayed. No cached value may depend on them."""
_get_project_fields = attrgetter(*(field.name for field in fields(Project)))
_get_image_fields = attrgetter(*(field.name for field in fields(ProjectImage) if field.name not in _TRANSIENT_FIELDS))


class ProjectCache:
    """Fields are replaced, never mutated, so a project is unchanged while its fields are the identical objects."""

    def __init__(self) -> None:
        self._field_values: list[object] = []
        self._results: dict[Callable[[Project], Any], Any] = {}
        self._is_suppressed = False

    @contextmanager
    def suppress_invalidation(self, project: Project) -> Iterator[None]:
        """Check `project` for changes once, and not again within the block, which must only read it."""
        self._invalidate_if_changed(project)
        was_suppressed, self._is_suppressed = self._is_suppressed, True
        try:
            yield
        finally:
            self._is_suppressed = was_suppressed

    def get_or_compute[T](self, compute: Callable[[Project], T], project: Project) -> T:
        """Return `compute(project)`, cached until `project` changes."""
        if not self._is_suppressed:
            self._invalidate_if_changed(project)
        if compute not in self._results:
            self._results[compute] = compute(project)
        result: T = self._results[compute]
        return result

    def _invalidate_if_changed(self, project: Project) -> None:
        image_values = chain.from_iterable(map(_get_image_fields, project.images))
        values = [*_get_project_fields(project), *project.images, *image_values]
        if len(values) != len(self._field_values) or not all(map(is_, values, self._field_values)):
            self._field_values, self._results = values, {}
