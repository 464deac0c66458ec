import numpy as np
import pytest

from napari_noisyseg.slides.cache import TileCache


def test_transient_tiles_do_not_evict_retained_tiles():
    cache, decoded = TileCache(transient_bytes=2, retained_bytes=1), []
    for key in ["edge", "a", "b", "a", "c", "a", "b", "edge"]:
        cache.fetch_tile(key, lambda key=key: decoded.append(key), 1, is_retained=key == "edge")
    assert decoded == ["edge", "a", "b", "c", "b"]


def test_failure_is_not_cached():
    cache = TileCache(transient_bytes=9, retained_bytes=9)
    with pytest.raises(ZeroDivisionError):
        cache.fetch_tile("a", lambda: 1 / 0, 1, is_retained=False)
    assert cache.fetch_tile("a", lambda: np.ones(1), 1, is_retained=False).result() == 1
