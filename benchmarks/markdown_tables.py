"""Markdown tables of results, and a description of the hardware."""

import platform
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from math import floor, log10
from pathlib import Path

import psutil


def format_number(value: float | str | None) -> str:
    """Format a numeric `value` with three significant digits and no exponent. None becomes an empty string."""
    if value is None or isinstance(value, str):
        return value or ""
    return f"{value:,.{max(2 - floor(log10(abs(value) or 1)), 0)}f}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[float | str | None]]) -> None:
    """Print `header`, then each of `rows` as soon as it is computed."""
    print(f"| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}")
    for row in rows:
        print(f"| {' | '.join(map(format_number, [*row, *[None] * (len(header) - len(row))]))} |", flush=True)
    print()


def describe_hardware() -> str:
    """Return the processor, memory and package versions as a sentence."""
    import torch

    from napari_noisyseg.networks.devices import get_prediction_dtype
    from napari_noisyseg.parallel import get_core_count

    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    processor = next((line.split(":")[1].strip() for line in lines if "model name" in line), platform.machine())
    precision = str(get_prediction_dtype(torch.device("cpu"))).removeprefix("torch.")
    packages = ", ".join(f"{name} {version(name)}" for name in ("napari-noisyseg", "torch", "numpy", "imagecodecs"))
    return (
        f"{processor}, {get_core_count()} cores, {psutil.virtual_memory().total / 1e9:.0f} GB; the CPU predicts in "
        f"{precision}. {platform.system()}, Python {platform.python_version()}, {packages}."
    )
