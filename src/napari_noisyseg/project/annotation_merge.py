"""Three-way merges of an image's shapes and point counts.

Each shape and each point is an element with a key. A merge has every element that either side added since their common
base, and none that either side removed, so the base is only a set of keys.
"""

from collections import Counter
from collections.abc import Iterable, Set
from dataclasses import replace

from napari_noisyseg.digests import compute_digest
from napari_noisyseg.labels.annotations import SHAPE_KINDS
from napari_noisyseg.measurements.points import Point, PointCount
from napari_noisyseg.project.image import ProjectImage
from napari_noisyseg.shapes.shape import Shape


def get_annotation_keys(image: ProjectImage) -> frozenset[str]:
    """Return the keys of the shapes, point counts and points of `image`. Autosaves store them."""
    shape_keys = (key for kind in SHAPE_KINDS for key in _index_shapes(image, kind))
    return frozenset((*shape_keys, *_index_counts(image), *_index_points(image)))


def merge_annotations(image: ProjectImage, base_keys: Set[str], other: ProjectImage) -> None:
    """Apply to `image` the changes of `other` since `base_keys`. Where both answered a point, `image` wins."""
    shapes = {
        kind: tuple(_merge_elements(base_keys, _index_shapes(image, kind), _index_shapes(other, kind)).values())
        for kind in SHAPE_KINDS
    }
    if any(shapes[kind] != getattr(image.annotations, kind) for kind in SHAPE_KINDS):
        image.annotations = replace(image.annotations, **shapes)  # type: ignore[arg-type]
    if (point_counts := _merge_point_counts(image, base_keys, other)) != image.point_counts:
        image.point_counts = point_counts


def _merge_point_counts(image: ProjectImage, base_keys: Set[str], other: ProjectImage) -> tuple[PointCount, ...]:
    counts_by_key = _index_counts(other) | _index_counts(image)
    merged_counts = _merge_elements(base_keys, _index_counts(image), _index_counts(other))
    # A count that one side removed still holds the points that the other side added.
    counts = {_get_sample_id(count): count for count in (*counts_by_key.values(), *merged_counts.values())}
    points: dict[str, dict[str, Point]] = {sample_id: {} for sample_id in counts}
    for key, point in _merge_elements(base_keys, _index_points(image), _index_points(other)).items():
        position = key.rpartition("=")[0]
        sample_points = points[position.partition(" ")[0]]
        if position not in sample_points or sample_points[position].named is None:
            sample_points[position] = point
    return tuple(
        replace(count, points=tuple(sorted(points[sample_id].values(), key=lambda point: point.order)))
        for sample_id in dict.fromkeys([*map(_get_sample_id, merged_counts.values()), *counts])
        if points[sample_id] and (count := counts[sample_id])
    )


def _merge_elements[T](base_keys: Set[str], ours: dict[str, T], theirs: dict[str, T]) -> dict[str, T]:
    merged = {key: value for key, value in ours.items() if key in theirs or key not in base_keys}
    merged |= {key: value for key, value in theirs.items() if key not in base_keys and key not in merged}
    # The order is part of a result's digest, so the only side that changed keeps its order.
    return theirs if merged.keys() == theirs.keys() != ours.keys() else merged


def _make_keys_unique(keys: Iterable[str]) -> list[str]:
    occurrences, numbered_keys = Counter[str](), []
    for key in keys:
        occurrences[key] += 1
        numbered_keys.append(f"{key} #{occurrences[key]}")
    return numbered_keys


def _index_shapes(image: ProjectImage, kind: str) -> dict[str, Shape]:
    shapes: tuple[Shape, ...] = getattr(image.annotations, kind)
    keys = _make_keys_unique(f"{kind} {shape.digest} {(shape.label, shape.name)!a}" for shape in shapes)
    return dict(zip(keys, shapes, strict=True))


def _get_sample_id(count: PointCount) -> str:
    return compute_digest(count.pixels, count.domain)


def _index_counts(image: ProjectImage) -> dict[str, PointCount]:
    return {f"count {_get_sample_id(count)} {count.study}": count for count in image.point_counts}


def _index_points(image: ProjectImage) -> dict[str, Point]:
    """Key each point by `SAMPLE_ID POSITION=ANSWER`."""
    points: dict[str, Point] = {}
    for count in image.point_counts:
        sample_id = _get_sample_id(count)
        positions = _make_keys_unique(f"{sample_id} {p.order} {p.row} {p.column}" for p in count.points)
        points |= {f"{position}={point.named}": point for position, point in zip(positions, count.points, strict=True)}
    return points
