import pickle
import tracemalloc
from threading import Event, Thread

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from napari_noisyseg.lazy_array import LazyArray
from napari_noisyseg.masks.pyramid import MASK_TILE_SIZE
from napari_noisyseg.masks.store import MaskStore, open_mask
from napari_noisyseg.tiling import Window

CLASSES_AND_COLOURS = (("muscle", "fibrosis", "other"), ("#e69f00", "#0072b2", "#f2f2f2"))


@pytest.fixture(params=["memory", "disk"])
def directory(request, tmp_path):
    return tmp_path / "work" if request.param == "disk" else None


def make_random_labels(shape):
    return np.random.default_rng(0).integers(0, 4, shape, np.uint8)


def test_levels_are_centre_samples_of_written_tiles(directory):
    labels = make_random_labels((70, 16 * MASK_TILE_SIZE + 3))
    store = MaskStore.create_empty(labels.shape, directory, None, *CLASSES_AND_COLOURS)
    assert [level.shape for level in store.levels] == [(70, 16387), (18, 4097), (5, 1025), (2, 257)]
    assert not any(np.asarray(level).any() for level in store.levels)
    for window in Window.from_shape(labels.shape).iter_tiles(MASK_TILE_SIZE):
        store.write_tile(window, labels[window.slices])
    padded = np.pad(labels, (0, 64), mode="edge")
    for level, first, step in zip(store.levels, (0, 2, 8, 40), (1, 4, 16, 64), strict=True):
        assert np.array_equal(level, padded[first::step, first::step][Window.from_shape(level.shape).slices])
    assert np.array_equal(store.coarse_labels, store.levels[2])


def test_tile_writes_are_atomic(directory):
    window = Window(0, 0, MASK_TILE_SIZE, MASK_TILE_SIZE)
    store = MaskStore.create_empty(window.shape, directory, None, *CLASSES_AND_COLOURS)
    versions, stop = [make_random_labels(window.shape), 3 - make_random_labels(window.shape)], Event()
    store.write_tile(window, versions[0])

    def rewrite():
        while not stop.is_set():
            for version in versions:
                store.write_tile(window, version)

    writer = Thread(target=rewrite)
    writer.start()
    try:
        reads = [store.levels[0][:] for _ in range(20)]
    finally:
        stop.set()
        writer.join()
    assert all(any(np.array_equal(tile, version) for version in versions) for tile in reads)


@pytest.mark.parametrize("value", [0, 2])
def test_uniform_tile_overwrites_previous_tile(directory, value):
    store, window = MaskStore.create_empty((9, 9), directory, None, *CLASSES_AND_COLOURS), Window(0, 0, 9, 9)
    store.write_tile(window, make_random_labels((9, 9)))
    store.write_tile(window, np.full((9, 9), value, np.uint8))
    assert (store.levels[0][:] == value).all()


def test_unaligned_window_raises():
    with pytest.raises(ValueError, match="not a tile"):
        MaskStore.create_empty((9, 9), None, None, *CLASSES_AND_COLOURS).write_tile(
            Window(1, 0, 9, 9), make_random_labels((8, 9))
        )


def test_tiles_from_pickled_writer_persist_after_move(tmp_path):
    labels = make_random_labels((40, 5000))
    store = MaskStore.create_empty(labels.shape, tmp_path / "work", 0.5, *CLASSES_AND_COLOURS)
    message, finest = pickle.dumps(store.writer), store.levels[0]
    assert len(message) < 1000
    for window in Window.from_shape(labels.shape).iter_tiles(MASK_TILE_SIZE):
        store.paste_coarse_tile(window, pickle.loads(message).write_tile(window, labels[window.slices]))
    store.finalise_pyramid()
    path = tmp_path / "masks" / "a.ome.zarr"
    (path / "stale").mkdir(parents=True)
    store.move_directory(path)
    assert not (tmp_path / "work").exists()
    assert not (path / "stale").exists()
    assert np.array_equal(finest, labels)
    assert np.array_equal(open_mask(path, *CLASSES_AND_COLOURS, 0.5).coarse_labels[:2, :312], labels[8::16, 8::16])


@settings(derandomize=True, deadline=None, database=None)
@given(*[st.slices(7) | st.integers(-7, 6)] * 2)
def test_level_indexing_matches_numpy(rows, columns):
    labels = np.arange(63, dtype=np.uint8).reshape(7, 9)
    level = LazyArray(labels.shape, lambda window: labels[window.slices])
    for key in ((rows, columns), rows, (..., columns), (rows, ..., columns)):
        assert np.array_equal(level[key], labels[key])


def test_large_buffered_mask_spills_to_disk(monkeypatch):
    monkeypatch.setattr("napari_noisyseg.masks.chunk_buffer._MAX_MEMORY_BYTES", 100_000)
    labels = np.random.default_rng(0).integers(1, 4, (2 * MASK_TILE_SIZE, 4 * MASK_TILE_SIZE), np.uint8)
    tracemalloc.start()
    store = MaskStore.from_labels(labels, None, *CLASSES_AND_COLOURS)
    allocated_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert allocated_bytes < labels.size / 16
    assert np.array_equal(store.levels[0], labels)
