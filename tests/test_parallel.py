from threading import current_thread

import pytest

from napari_noisyseg.parallel import disable_nested_threads, map_jobs, map_threaded
from napari_noisyseg.progress import Progress, run_to_completion


@pytest.mark.parametrize(
    ("megapixels", "uses_worker"),
    [([1], [False]), ([1, 20, 1], [True, False, True]), ([20, 900, 20, 20, 1], [True, False, True, True, True])],
)
def test_map_jobs_runs_only_small_images_concurrently(megapixels, uses_worker, monkeypatch):
    caller = current_thread()

    def run_job(size):
        yield Progress("Working", 0, 1)
        return size, current_thread() is not caller

    monkeypatch.setattr("napari_noisyseg.parallel.get_core_count", lambda: 2)
    results = run_to_completion(map_jobs(run_job, megapixels, lambda size: size * 10**6, "Working"))
    assert results == list(zip(megapixels, uses_worker, strict=True))


def test_nested_block_leaves_threads_disabled():
    with disable_nested_threads():
        with disable_nested_threads():
            pass
        assert list(map_threaded(lambda _: current_thread(), [0])) == [current_thread()]
