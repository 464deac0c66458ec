"""Speed, memory and accuracy beside other pixel classifiers, on the same images in one run.

Run as `python benchmarks/peers.py --peer-python PATH`. Peers are not dependencies: install napari-convpaint and
scikit-learn in an environment of their own, and name its Python. A peer that is missing is skipped.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from markdown_tables import describe_hardware, print_table
from measuring import CAN_PIN, run_process
from PIL import Image
from scenes import generate_strokes, rasterise_boxes, write_scenes

from napari_noisyseg.arrays import Labels
from napari_noisyseg.classes import FIBROSIS, PARENCHYMA
from napari_noisyseg.simulation.whole_slide import write_whole_slide

type Cells = list[float | str | None]


class Contender(NamedTuple):
    name: str
    tool: str
    variant: str
    labels: str
    side: int  # Of the timed array. It is smaller for slow tools, so that a run takes minutes.

    @property
    def title(self) -> str:
        descriptions = {"none": "no labels", "boxes": "rough boxes", "strokes": "clean strokes"}
        return f"{self.name}, {descriptions[self.labels]}"


CONTENDERS = [
    Contender("ANTN", "ours", "antn", "none", 2048),
    Contender("ANTN", "ours", "antn", "boxes", 2048),
    Contender("rLR", "ours", "rlr", "boxes", 2048),
    Contender("rLR", "ours", "rlr", "strokes", 2048),
    Contender("Unmixing", "ours", "stain", "none", 2048),
    *(
        Contender(name, tool, variant, labels, side)
        for name, tool, variant, side in (
            ("Convpaint, Gaussian features", "convpaint", "gaussian", 2048),
            ("Convpaint, default VGG16", "convpaint", "default", 1024),
            ("scikit-image random forest", "forest", "", 1024),
        )
        for labels in ("boxes", "strokes")
    ),
]
UNET_SIDE = 472


def compute_fibrosis_percent(labels: Labels) -> float:
    return float(100 * np.sum(labels == FIBROSIS) / max(int(np.isin(labels, (PARENCHYMA, FIBROSIS)).sum()), 1))


class Comparison:
    def __init__(self, temporary_directory: Path, data: Path, peer_python: str) -> None:
        self.temporary_directory, self.peer_python = temporary_directory, peer_python
        self.truths: list[Labels] = []
        self.scenes: list[dict[str, str]] = []
        self.versions: set[str] = set()
        self.missing: dict[str, str] = {}
        for image in sorted((data / "images").iterdir()):
            truth = np.array(Image.open(data / "truth" / f"{image.stem}.png"))
            boxes, arrays = data / "boxes" / f"{image.stem}.geojson", temporary_directory / f"scene-{image.stem}.npz"
            np.savez(
                arrays,
                rgb=np.array(Image.open(image).convert("RGB")),
                none=np.zeros_like(truth),
                boxes=rasterise_boxes(boxes, truth.shape),
                strokes=generate_strokes(truth),
            )
            self.truths.append(truth)
            self.scenes.append({"arrays": str(arrays), "boxes": str(boxes)})
        self.unet = self.run_task("measure_unet", side=UNET_SIDE)
        self.unet_rate: float = UNET_SIDE**2 / 1e6 / self.unet["seconds"]

    def run_task(self, task: str, python: str = sys.executable, one_core: bool = False, **job: Any) -> dict[str, Any]:
        path = self.temporary_directory / "job.json"
        path.write_text(json.dumps({"task": task, **job}, default=str))
        cost = run_process([python, Path(__file__).with_name("contenders.py"), path], one_core=one_core)
        return {**json.loads(path.read_text()), "gigabytes": cost.gigabytes}

    def get_model_path(self, contender: Contender) -> Path:
        return self.temporary_directory / f"{contender.variant}-{contender.labels}.safetensors"

    def iter_array_rows(self, contenders: list[Contender]) -> Iterator[Cells]:
        masks = self.temporary_directory / "masks.npz"
        for contender in contenders:
            python = sys.executable if contender.tool == "ours" else self.peer_python
            job = contender._asdict() | {"scenes": self.scenes, "masks": masks, "model": self.get_model_path(contender)}
            try:
                result = self.run_task("measure_scenes", python, **job)
            except (RuntimeError, OSError) as error:
                if contender.tool == "ours":
                    raise
                result = {"unavailable": str(error).splitlines()[-1]}
            if "unavailable" in result:
                self.missing[contender.name] = result["unavailable"]
                yield [contender.title, "not available"]
                continue
            self.versions.update(result["versions"])
            with np.load(masks) as saved:
                pairs = list(zip(saved.values(), self.truths, strict=True))
            accuracy = np.mean([100 * np.mean(mask == truth) for mask, truth in pairs])
            errors = [abs(compute_fibrosis_percent(mask) - compute_fibrosis_percent(truth)) for mask, truth in pairs]
            rate = contender.side**2 / 1e6 / result["seconds"]
            speed: Cells = [result["training"], f"{contender.side}²", rate, rate / self.unet_rate, result["gigabytes"]]
            yield [contender.title, *speed, f"{accuracy:.1f}", f"{np.mean(errors):.1f}"]
        yield ["Plain 64-channel U-Net", "not trained", f"{UNET_SIDE}²", self.unet_rate, 1, self.unet["gigabytes"]]

    def iter_slide_rows(self, contenders: list[Contender], side: int) -> Iterator[Cells]:
        slide = self.temporary_directory / "slide.ome.tif"
        write_whole_slide(slide, (side, side), radius=1.5)
        jobs: dict[str, dict[str, Any]] = {"Decoding alone": {"task": "measure_decoding"}}
        for contender in contenders:
            # ANTN is the same network whatever it learned from, but rLR's features depend on its labels.
            if contender.tool == "ours":
                title = contender.title if contender.variant == "rlr" else contender.name
                jobs.setdefault(title, {"task": "measure_slide", "model": self.get_model_path(contender)})
        baseline_seconds = None
        for title, job in jobs.items():
            result = self.run_task(**job, slide=slide)
            seconds, megapixels = result["seconds"], side**2 / 1e6
            baseline_seconds = baseline_seconds or seconds
            rate = megapixels / seconds
            row: Cells = [title, rate, rate / self.unet_rate, seconds / baseline_seconds, result["gigabytes"]]
            if CAN_PIN:
                single_core_seconds = self.run_task(**job, slide=slide, one_core=True)["seconds"]
                row += [megapixels / single_core_seconds, single_core_seconds / seconds]
            yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", default=sys.executable, metavar="PATH", help="a Python that has the peers")
    parser.add_argument("--data", type=Path, metavar="DIR", help="score on DIR/images, DIR/truth and DIR/boxes")
    parser.add_argument("--images", type=int, default=3, metavar="N", help="how many to generate without --data")
    parser.add_argument("--slide", type=int, default=16384, metavar="SIDE", help="in pixels; 0 leaves the slide out")
    parser.add_argument("--only", nargs="+", choices=sorted({contender.tool for contender in CONTENDERS}))
    options = parser.parse_args()
    contenders = [contender for contender in CONTENDERS if not options.only or contender.tool in options.only]
    print(describe_hardware(), end="\n\n")
    with TemporaryDirectory() as temporary_directory:
        data = options.data or Path(temporary_directory, "scenes")
        if not options.data:
            write_scenes(data, options.images, 768)
        comparison = Comparison(Path(temporary_directory), data, options.peer_python)
        origin = "given images" if options.data else "images from the generator that ANTN's reference was trained on"
        print(
            f"### Arrays in memory\n\nOne model an image, on {len(comparison.truths)} {origin}. Training time is the "
            "median, and accuracy and the error in fibrosis percent are means. Speed is that of labelling an array of "
            "the size shown, with nothing to decode or write. The U-Net is float32 with random weights.\n"
        )
        header = ["Method", "Training, s", "Array", "Mpx/s", "× U-Net", "Peak GB", "Accuracy, %", "Error, points"]
        print_table(header, comparison.iter_array_rows(contenders))
        for name, reason in comparison.missing.items():
            print(f"{name} is not available: {reason}.\n")
        if comparison.versions:
            print(f"Peers: {', '.join(sorted(comparison.versions))}.\n")
        if options.slide:
            print(
                f"### A whole slide\n\n{options.slide**2 / 1e6:.0f} megapixels of JPEG tiles, all tissue, with the "
                "models above. Times include opening, decoding, writing OME-Zarr and the report, but not starting "
                "Python. Peers are timed only on arrays.\n"
            )
            header = ["Method", "Mpx/s", "× U-Net", "Time ÷ decoding", "Peak GB", "Mpx/s on one core", "Scaling"]
            print_table(header, comparison.iter_slide_rows(contenders, options.slide))


if __name__ == "__main__":
    main()
