"""napari's writers: File > Save Selected Layers."""

from pathlib import Path
from typing import Any

from napari_noisyseg.classes import get_default_colours
from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.progress import run_to_completion

EXPORT_CALLBACK_KEY = "noisyseg_export"
"""In the prediction's metadata: a function from a path to a job, which refuses a stale result."""


def write_labels(path: str, data: Any, attributes: dict[str, Any]) -> list[str]:
    """Write a labels layer's `data` to `path`. The prediction layer's `attributes` hold its own exporter."""
    from napari_noisyseg.masks.store import MaskStore
    from napari_noisyseg.masks.writing import infer_mask_format, write_mask
    from napari_noisyseg.project.storage.saving import TABLE_SUFFIX

    if export := attributes["metadata"].get(EXPORT_CALLBACK_KEY):
        run_to_completion(export(Path(path)))
        return [path]
    if Path(path).suffix.lower() == TABLE_SUFFIX:
        raise NoisysegError("Only the panel's prediction has a table. Select that layer, or save this one as a mask.")
    labels, coarsest = (data[0], data[-1]) if attributes.get("multiscale") else (data, data)
    if len(labels.shape) != 2 or not 0 <= int(coarsest[:].max()) < 256:
        raise NoisysegError("A mask is one plane of class numbers from 0 to 255.")
    features = attributes["features"]
    names = list(features["class"]) if "class" in features else []
    names += [f"class {class_id}" for class_id in range(len(names) + 1, 256)]
    store = MaskStore.from_labels(labels, None, names, get_default_colours(len(names)))
    run_to_completion(write_mask(store, Path(path), infer_mask_format(Path(path), [TABLE_SUFFIX])))
    return [path]


def write_outlines(path: str, data: Any, attributes: dict[str, Any]) -> list[str]:
    """Write a shapes layer's `data`, with the classes in its `attributes`, to `path`."""
    from napari_noisyseg.gui.layers.outlines import convert_layer_shapes
    from napari_noisyseg.shapes.files import write_shapes

    write_shapes(Path(path), convert_layer_shapes(data, attributes["shape_type"], attributes["features"], {}))
    return [path]
