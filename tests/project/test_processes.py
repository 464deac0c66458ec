import subprocess
import sys

import psutil
import pytest

import napari_noisyseg as ns
from napari_noisyseg.project.execution import local
from napari_noisyseg.project.execution.task import ImageTask

PARENT_SCRIPT = """
import os, signal, sys, psutil
import napari_noisyseg as ns
from napari_noisyseg.project.execution import local

local._MIN_IMAGES_PER_PROCESS = local._BATCH_SIZE = 1
local.get_core_count = lambda: 2

def kill_parent(progress):
    if progress.stage == "Segmenting":
        print(*(child.pid for child in psutil.Process().children()), flush=True)
        psutil.Process().kill()

ns.run(sys.argv[1], sys.argv[2], method="stain", device="cpu", progress=kill_parent)
"""


@pytest.fixture
def _two_processes(monkeypatch):
    for name, value in (("_MIN_IMAGES_PER_PROCESS", 1), ("_BATCH_SIZE", 1), ("get_core_count", lambda: 2)):
        monkeypatch.setattr(local, name, value)


def test_worker_processes_match_single_process(fields, antn, tmp_path, monkeypatch, request):
    (fields / "0 truncated.png").write_bytes((fields / "a.png").read_bytes()[:9000])
    expected = ns.run(fields, tmp_path / "single", model=antn, device="cpu")
    parent_tasks, run_task = [], ImageTask.run
    request.getfixturevalue("_two_processes")
    monkeypatch.setattr(ImageTask, "run", lambda task: parent_tasks.append(task) or run_task(task))
    study = ns.run(fields, tmp_path / "parallel", model=antn, device="cpu")
    assert study.rows == expected.rows
    assert len(study.failed) == 1
    assert 0 < len(parent_tasks) < 4
    for name in "abc":
        assert (study.folder / f"masks/{name}.png").read_bytes() == (expected.folder / f"masks/{name}.png").read_bytes()


@pytest.mark.usefixtures("_two_processes")
def test_worker_exit_raises_resumable_error(fields, tmp_path, monkeypatch):
    monkeypatch.setattr(local, "_initialise_worker", sys.exit)
    with pytest.raises(ns.NoisysegError, match="Finished work is kept"):
        ns.run(fields, tmp_path / "run", method="stain", device="cpu")


def test_workers_exit_when_parent_is_killed(fields, tmp_path):
    (script := tmp_path / "script.py").write_text(PARENT_SCRIPT)
    with subprocess.Popen([sys.executable, script, fields, tmp_path / "run"], stdout=subprocess.PIPE) as parent:
        pids = [int(word) for word in parent.stdout.readline().split()]
        workers = [psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)]
    for _ in range(200):
        alive = [worker for worker in psutil.wait_procs(workers, 0.1)[1] if worker.status() != psutil.STATUS_ZOMBIE]
        if not alive:
            break
    assert pids
    assert not alive
