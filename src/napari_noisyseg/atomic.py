"""Atomic writes, so that a partial file or directory never appears at its final path."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def remove_path(path: Path) -> None:
    """Delete the file or directory at `path`, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def get_partial_path(path: Path) -> Path:
    """Return a temporary sibling of `path`: hidden, so that searches skip it, and with the suffix that writers need."""
    return path.with_name(f".partial.{path.name}")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, which replaces `path` only if the block does not raise."""
    partial_path = get_partial_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_path(partial_path)
    try:
        yield partial_path
        if partial_path.is_dir():
            remove_path(path)
        partial_path.replace(path)
    finally:
        remove_path(partial_path)
