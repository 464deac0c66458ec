"""Smoke tests of the benchmarks, which use the package's internals, at small sizes. No time is asserted."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.benchmarks
@pytest.mark.parametrize(
    ("command", "expected_row"),
    [
        ("breadth.py formats --shrink 400", "| PNG |"),
        ("panel.py tile --shrink 2", "| Train rLR, to its view |"),
        ("peers.py --only convpaint --images 1 --slide 1024", "| Decoding alone |"),
    ],
)
def test_benchmark_prints_table(command, expected_row):
    directory = Path(__file__).parents[1] / "benchmarks"
    process = subprocess.run([sys.executable, *command.split()], cwd=directory, capture_output=True, encoding="utf-8")
    assert process.returncode == 0, process.stderr
    assert expected_row in process.stdout
