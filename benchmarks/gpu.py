"""A GPU compared with the CPU of the same computer: training time, slide throughput and mask agreement.

Run as `python benchmarks/gpu.py [DEVICE]`.
"""

import argparse
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import numpy as np
from markdown_tables import describe_hardware, print_table
from measuring import measure_best_seconds, measure_call
from workloads import run_or_fail

from napari_noisyseg import api
from napari_noisyseg.networks.devices import choose_device
from napari_noisyseg.simulation.samples import sample_tissue
from napari_noisyseg.simulation.whole_slide import write_whole_slide


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", default="auto", choices=("auto", "cuda", "mps", "cpu"))
    parser.add_argument("--slide", type=int, default=32768, metavar="SIDE", help="in pixels")
    options = parser.parse_args()
    tissue, gpu = sample_tissue((2048, 2048)), choose_device(options.device).type
    model = api.train(tissue.rgb, device="cpu")
    expected = api.segment(tissue.rgb, model, device="cpu").mask[:, :]
    print(describe_hardware(), end="\n\n")
    with TemporaryDirectory() as temporary_directory:
        write_whole_slide(slide := Path(temporary_directory, "slide.ome.tif"), (options.slide,) * 2, radius=1.5)

        def run_slide(device: str) -> None:
            run_or_fail(slide, mkdtemp(dir=temporary_directory), model=model, device=device)

        rows: list[list[Any]] = []
        for device in ("cpu", gpu):
            train = partial(api.train, tissue.rgb, device=device)
            first_seconds, device_model = measure_call(train)
            accuracy = np.mean(api.segment(tissue.rgb, device_model, device=device).mask[:, :] == tissue.truth)
            agreement = np.mean(api.segment(tissue.rgb, model, device=device).mask[:, :] == expected)
            rate = options.slide**2 / 1e6 / measure_best_seconds(partial(run_slide, device))
            percents = (f"{100 * fraction:.2f}" for fraction in (accuracy, agreement))
            speedup = rate / rows[0][3] if rows else 1
            rows.append([device, first_seconds, measure_call(train)[0], rate, speedup, *percents])
    times = ["First training, s", "Next training, s", "Slide, Mpx/s", "× CPU"]
    print_table(["Device", *times, "Accuracy of its own model, %", "Pixels as on the CPU, %"], rows)


if __name__ == "__main__":
    main()
