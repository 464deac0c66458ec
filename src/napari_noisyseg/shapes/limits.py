"""Limits on annotation files, which bound the time and memory of reading one."""

MAX_FILE_BYTES = 500 * 10**6
"""Of a file, and of its decompressed content."""
MAX_NESTING_DEPTH = 100
"""Of GeoJSON objects or XML elements."""
MAX_VERTEX_COUNT = 10**7
"""Of one outline."""
MAX_CROSSING_COUNT = 10_000
"""Of one outline with itself. Crossings, and so the cost of repair, can grow as the square of the vertex count."""
MAX_COORDINATE = 10**9
"""In pixels."""


class UnusableContentError(ValueError):
    """A well-formed file exceeds a limit, or has an exclusion with no area. The message includes the remedy."""


def check_file_size(byte_count: int) -> None:
    """Raise UnusableContentError if `byte_count`, stored or decompressed, exceeds `MAX_FILE_BYTES`."""
    if byte_count > MAX_FILE_BYTES:
        raise UnusableContentError(
            f"its content exceeds the limit of {MAX_FILE_BYTES // 10**6} MB. Export annotations only, without cells"
        )


def check_nesting_depth(depth: float) -> None:
    """Raise UnusableContentError if `depth` exceeds `MAX_NESTING_DEPTH`."""
    if depth > MAX_NESTING_DEPTH:
        raise UnusableContentError(f"it is nested more than {MAX_NESTING_DEPTH} levels deep. Export it as a flat list")


def check_vertex_count(vertex_count: int) -> None:
    """Raise UnusableContentError if an outline's `vertex_count` exceeds `MAX_VERTEX_COUNT`."""
    if vertex_count > MAX_VERTEX_COUNT:
        raise UnusableContentError(
            f"an outline has {vertex_count:,} vertices, and the limit is {MAX_VERTEX_COUNT:,}. Simplify it"
        )
