"""Chunk storage for a mask without a directory: memory, then an anonymous temporary file above a size limit."""

import weakref
from io import SEEK_END
from tempfile import SpooledTemporaryFile
from threading import Lock

_MAX_MEMORY_BYTES = 8_000_000


class ChunkBuffer:
    """A thread-safe mapping from keys to bytes. The operating system deletes the file however the process exits."""

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(_MAX_MEMORY_BYTES)  # noqa: SIM115
        self._byte_ranges: dict[str, tuple[int, int]] = {}
        self._lock = Lock()
        weakref.finalize(self, self._file.close)

    def __setitem__(self, key: str, data: bytes) -> None:
        with self._lock:
            self._byte_ranges[key] = self._file.seek(0, SEEK_END), self._file.write(data)

    def __getitem__(self, key: str) -> bytes:
        with self._lock:
            start, size = self._byte_ranges[key]
            self._file.seek(start)
            return self._file.read(size)
