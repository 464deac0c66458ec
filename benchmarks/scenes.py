"""Images with their truth, and the two kinds of labels that every contender is given."""

from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import binary_dilation, binary_erosion

from napari_noisyseg.arrays import Labels
from napari_noisyseg.classes import TRICHROME_CLASSES
from napari_noisyseg.shapes.files import read_shapes, write_shapes
from napari_noisyseg.shapes.raster import rasterise_geometry
from napari_noisyseg.simulation.boxes import rough_boxes
from napari_noisyseg.simulation.samples import sample_tissue
from napari_noisyseg.tiling import Window

_STROKE_COUNT, _STROKE_LENGTH = 8, 80


def write_scenes(output_directory: Path, count: int, side: int) -> None:
    """Write `count` scenes of `side` pixels, from mild to severe fibrosis, to images/, truth/ and boxes/."""
    for kind in ("images", "truth", "boxes"):
        (output_directory / kind).mkdir(parents=True)
    for seed, severity in enumerate(np.linspace(0.25, 0.7, count)):
        tissue = sample_tissue((side, side), severity=severity, seed=seed)
        Image.fromarray(tissue.rgb).save(output_directory / f"images/{seed}.png")
        Image.fromarray(tissue.truth).save(output_directory / f"truth/{seed}.png")
        write_shapes(
            output_directory / f"boxes/{seed}.geojson", rough_boxes(tissue.truth, TRICHROME_CLASSES, seed=seed)
        )


def rasterise_boxes(path: Path, shape: tuple[int, ...]) -> Labels:
    """Return the boxes in `path` as a label image of `shape`, with 0 where two classes overlap."""
    inside = np.zeros((len(TRICHROME_CLASSES), *shape), bool)
    for box in read_shapes(path)[0]:
        index = TRICHROME_CLASSES.index(box.label.casefold())
        inside[index] |= rasterise_geometry(box.geometry, Window.from_shape(shape))
    return np.where(inside.sum(0) == 1, inside.argmax(0) + 1, 0).astype(np.uint8)


def generate_strokes(truth: Labels) -> Labels:
    """Return a label image of straight strokes 3 pixels wide, each clipped to its class in `truth`."""
    rng, strokes = np.random.default_rng(0), np.zeros_like(truth)
    offsets = np.linspace(-_STROKE_LENGTH / 2, _STROKE_LENGTH / 2, 2 * _STROKE_LENGTH)
    for class_id in range(1, len(TRICHROME_CLASSES) + 1):
        in_class, lines = truth == class_id, np.zeros(truth.shape, bool)
        centres = np.argwhere(binary_erosion(in_class))
        for centre in rng.permutation(centres)[:_STROKE_COUNT]:
            angle = rng.uniform(0, np.pi)
            line = (centre + np.outer(offsets, [np.sin(angle), np.cos(angle)])).round().astype(int)
            lines[tuple(line.clip(0, np.array(truth.shape) - 1).T)] = True
        strokes[binary_dilation(lines) & in_class] = class_id
    return strokes
