"""A cache of decoded tiles, so that overlapping windows decode each tile once."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from threading import Lock

from napari_noisyseg.arrays import Sliceable


class TileCache:
    """Two least-recently-used caches, each with a capacity in bytes.

    A row-by-row pass reuses most tiles within a few windows, but those along the bottom edge a whole row later.
    These are retained in a separate cache, so that the transient tiles cannot evict them.
    """

    def __init__(self, *, transient_bytes: float, retained_bytes: float) -> None:
        self._capacities = (transient_bytes, retained_bytes)
        self._caches: list[OrderedDict[Hashable, tuple[Future[Sliceable], int]]] = [OrderedDict(), OrderedDict()]
        self._used_bytes = [0, 0]
        self._lock = Lock()

    def fetch_tile(
        self, key: Hashable, decode: Callable[[], Sliceable], byte_count: int, *, is_retained: bool
    ) -> Future[Sliceable]:
        """Return the tile of `key`, calling `decode` on a miss. It may be pending while another thread decodes it."""
        with self._lock:
            cached_tile = self._remove_tile(key)
            tile: Future[Sliceable] = cached_tile or Future()
            cache = self._caches[is_retained]
            cache[key] = tile, byte_count
            self._used_bytes[is_retained] += byte_count
            while self._used_bytes[is_retained] > self._capacities[is_retained]:
                self._remove_tile(next(iter(cache)))
        if cached_tile is None:
            try:
                tile.set_result(decode())
            except BaseException as error:
                # Failures are not cached, because a network drive may recover.
                with self._lock:
                    self._remove_tile(key)
                tile.set_exception(error)
                raise
        return tile

    def _remove_tile(self, key: Hashable) -> Future[Sliceable] | None:
        for index, cache in enumerate(self._caches):
            if key in cache:
                tile, byte_count = cache.pop(key)
                self._used_bytes[index] -= byte_count
                return tile
        return None


SHARED_CACHE = TileCache(transient_bytes=80e6, retained_bytes=300e6)
