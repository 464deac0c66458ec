import subprocess
import sys

import numpy as np
import pytest
from distributed import LocalCluster
from PIL import Image

import napari_noisyseg as ns
from napari_noisyseg.masks.pyramid import MASK_TILE_SIZE
from napari_noisyseg.project.execution import cluster

WORKER_SCRIPT = """
import asyncio, os, sys
from distributed import Worker
from napari_noisyseg.inference.tiles import TileLabeller

if sys.argv[2] == "crash":
    TileLabeller.__call__ = lambda *_: os._exit(9)

async def run_worker():
    async with Worker(sys.argv[1], nthreads=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as worker:
        await worker.finished()

asyncio.run(run_worker())
"""


@pytest.fixture(scope="module")
def scheduler():
    options = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=0, host="127.0.0.1", **options) as local_cluster:
        yield local_cluster


@pytest.fixture
def workers(scheduler, tmp_path):
    """Two processes, of which the first exits on its first tile."""
    command = [sys.executable, "-c", WORKER_SCRIPT, scheduler.scheduler_address]
    processes = [subprocess.Popen([*command, mode], cwd=tmp_path) for mode in ("crash", "normal")]
    try:
        scheduler.wait_for_workers(2, timeout=120)
        yield processes
    finally:
        for worker in processes:
            worker.kill()
            worker.wait()


@pytest.mark.parametrize("use_blocks", [False, True])
def test_cluster_matches_local_run_after_worker_crash(
    use_blocks, scheduler, workers, antn, fields, tissue, save_image, tmp_path, monkeypatch
):
    images = fields
    if use_blocks:
        images = save_image(
            tmp_path / "wide.png", np.pad(tissue.rgb[:64], ((0, 0), (0, 6 * MASK_TILE_SIZE), (0, 0)), "wrap")
        )
        monkeypatch.setattr(cluster, "MAX_PNG_PIXELS", 0)
        monkeypatch.setattr(cluster, "_TILES_PER_BLOCK", 1)
    cluster_study = ns.run(
        images, tmp_path / "cluster", model=antn, device="cpu", scheduler=scheduler.scheduler_address
    )
    local_study = ns.run(images, tmp_path / "local", model=antn, device="cpu")
    assert [worker.poll() for worker in workers] == [9, None]
    assert cluster_study.rows == local_study.rows
    assert not cluster_study.failed
    for mask in (local_study.folder / "masks").iterdir():
        assert np.array_equal(Image.open(mask), Image.open(cluster_study.folder / "masks" / mask.name))
    assert not list(cluster_study.folder.glob("state/**/scratch*"))


def test_training_needs_no_local_gpu_and_lost_scheduler_raises(fields, tmp_path):
    options = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=0, host="127.0.0.1", **options) as local_cluster:

        def close_scheduler(progress):
            if progress.stage == "Waiting for workers":
                local_cluster.close()

        run_options = {"method": "lr", "sources": ["stain"], "device": "cuda", "progress": close_scheduler}
        with pytest.raises(ns.NoisysegError, match="scheduler has gone"):
            ns.run(fields, tmp_path / "out", scheduler=local_cluster.scheduler_address, **run_options)
    assert (tmp_path / "out/model.safetensors").exists()
