"""The manual's worked example: a small study of generated sections, each in a capsule."""

from os import PathLike
from pathlib import Path

import numpy as np
import tifffile
from scipy.ndimage import distance_transform_edt

from napari_noisyseg.classes import FIBROSIS, OTHER
from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.parallel import map_threaded
from napari_noisyseg.simulation.anatomy import generate_muscle
from napari_noisyseg.simulation.staining import render_anatomy, sample_render_config
from napari_noisyseg.simulation.textures import generate_smooth_noise

_SIDE, _MICRONS_PER_PIXEL, _CAPSULE_WIDTH = 560, 1.0, 7
_GROUPS = {"control": ((0.05, 0.1, 0.07, 0.13), 0), "dystrophic": ((0.5, 0.65, 0.42, 0.58), 0.06)}
"""Per group: the severity of each animal, and the fat fraction."""


def write_example_study(folder: str | PathLike[str]) -> dict[str, float]:
    """Create `folder` with `slides/` and `animals.csv`. Return each animal's true fibrosis %, capsule excluded."""
    if (root := Path(folder)).exists():
        raise NoisysegError(f"folder={str(root)!r} already exists. Name a new folder.")
    (root / "slides").mkdir(parents=True)
    animals = [
        (f"{group}-{number}", severity, fat)
        for group, (severities, fat) in _GROUPS.items()
        for number, severity in enumerate(severities, 1)
    ]

    def write_slide(seed: int) -> float:
        (name, severity, fat), rng = animals[seed], np.random.default_rng([seed, 2])
        anatomy = generate_muscle(rng, (_SIDE, _SIDE), severity=severity, fibre_size=30, fat=fat, glass=0)
        radius = np.hypot(*np.mgrid[-1 : 1 : _SIDE * 1j, -1 : 1 : _SIDE * 1j])
        depth = distance_transform_edt(radius + 0.04 * generate_smooth_noise(rng, radius.shape, 90) < 0.84)
        inside = anatomy.truth[depth > _CAPSULE_WIDTH]
        grain = 1 + 0.15 * generate_smooth_noise(rng, depth.shape, 2)
        anatomy.uptake[depth <= _CAPSULE_WIDTH] = 0
        anatomy.uptake[..., 1] += grain * ((depth > 0) & (depth <= _CAPSULE_WIDTH))
        metadata = {"PhysicalSizeX": _MICRONS_PER_PIXEL, "PhysicalSizeY": _MICRONS_PER_PIXEL}
        rgb = render_anatomy(rng, anatomy, sample_render_config(rng, "masson"))
        tifffile.imwrite(root / "slides" / f"{name}.ome.tif", rgb, photometric="rgb", metadata=metadata, ome=True)
        return float(100 * np.sum(inside == FIBROSIS) / np.sum(inside < OTHER))

    names = [name for name, _, _ in animals]
    lines = [f"{name},{name},{name.split('-')[0]}\n" for name in names]
    (root / "animals.csv").write_text("".join(["image,animal,group\n", *lines]), "utf-8")
    return dict(zip(names, map_threaded(write_slide, range(len(animals))), strict=True))
