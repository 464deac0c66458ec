"""Simulated slides with ground truth, for the demo."""

from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from napari_noisyseg.atomic import write_atomically
from napari_noisyseg.classes import FIBROSIS, OTHER
from napari_noisyseg.parallel import map_threaded
from napari_noisyseg.project.storage.run_directory import SAMPLES_DIRECTORY, RunDirectory
from napari_noisyseg.simulation.samples import SAMPLE_PIXEL_SIZE, sample_tissue

_SEVERITIES = {"control": (0.05, 0.1, 0.07, 0.13), "dystrophic": (0.5, 0.6, 0.45, 0.55)}
_SHAPE, _FIBRE_SIZE = (512, 512), 70  # Pixels. Fibres are 35 µm wide, as in the panel's sample.


def write_demo_samples(run_path: Path) -> dict[str, float]:
    """Write images, truth masks and a sheet to `run_path/samples`, and return each image's true fibrosis percent."""
    with RunDirectory(run_path).lock_for_writing([SAMPLES_DIRECTORY]):
        pass  # Locking records the name in the manifest, and raises if the user has a directory of that name.
    # Existing files are not rewritten, so that a second run finds its inputs unchanged.
    if not (run_path / SAMPLES_DIRECTORY).exists():
        with write_atomically(run_path / SAMPLES_DIRECTORY) as directory:
            _write_study(directory)
    truth_paths = sorted((run_path / SAMPLES_DIRECTORY / "truth").glob("[!.]*.png"))
    return {f"{path.stem}.ome.tif": _read_fibrosis_percent(path) for path in truth_paths}


def _write_study(directory: Path) -> None:
    for name in ("images", "truth"):
        (directory / name).mkdir(parents=True)
    animals = [
        (f"{group}-{number}", group, severity)
        for group, severities in _SEVERITIES.items()
        for number, severity in enumerate(severities, 1)
    ]
    tissues = map_threaded(
        lambda seed: sample_tissue(_SHAPE, severity=animals[seed][2], fibre_size=_FIBRE_SIZE, seed=seed),
        range(len(animals)),
    )
    metadata = {"PhysicalSizeX": SAMPLE_PIXEL_SIZE, "PhysicalSizeY": SAMPLE_PIXEL_SIZE}
    for (name, _, _), tissue in zip(animals, tissues, strict=True):
        path = directory / "images" / f"{name}.ome.tif"
        tifffile.imwrite(path, tissue.rgb, photometric="rgb", metadata=metadata, ome=True)
        Image.fromarray(tissue.truth).save(directory / "truth" / f"{name}.png")
    lines = [f"{name},{name},{group}\n" for name, group, _ in animals]
    (directory / "sheet.csv").write_text("".join(["image,subject,group\n", *lines]), "utf-8")


def _read_fibrosis_percent(truth_path: Path) -> float:
    with Image.open(truth_path) as image:
        truth = np.asarray(image)
    return float(100 * np.sum(truth == FIBROSIS) / np.sum(truth < OTHER))
