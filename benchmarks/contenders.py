"""Runs one contender of peers.py in a separate process. A peer's Python needs only that peer, and psutil."""

import json
import sys
from collections.abc import Callable
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np
from measuring import decode_images, measure_best_seconds, measure_call
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
Predict = Callable[[Pixels], Pixels]
Train = Callable[[Pixels, Pixels, str], Predict]
"""Its arguments are an image, a label image and the path of a file of boxes."""

_VGG16_PATH = "~/.cache/torch/hub/checkpoints/vgg16-397923af.pth"


class UnavailableError(Exception):
    pass


def create_noisyseg_trainer(job: dict[str, Any]) -> Train:
    from napari_noisyseg import api

    def train(rgb: Pixels, labels: Pixels, boxes: str) -> Predict:
        annotations: dict[str, Any] = {"none": {}, "boxes": {"boxes": boxes}, "strokes": {"strokes": labels}}
        model = api.train(api.annotate(rgb, **annotations[job["labels"]]), method=job["variant"], device="cpu")
        model.save(job["model"])
        return lambda image: np.asarray(api.segment(image, model, device="cpu").mask[:, :])

    return train


def create_convpaint_trainer(job: dict[str, Any]) -> Train:
    if job["variant"] == "default" and not Path(_VGG16_PATH).expanduser().exists():
        raise UnavailableError(
            f"its VGG16 weights are not at {_VGG16_PATH}, and the benchmark downloads nothing. "
            "Convpaint puts them there when it is first used online"
        )
    from napari_convpaint import ConvpaintModel  # type: ignore[import-not-found]

    def train(rgb: Pixels, labels: Pixels, boxes: str) -> Predict:
        model = ConvpaintModel(None if job["variant"] == "default" else job["variant"])
        model.set_params(channel_mode="rgb")
        model.train(np.moveaxis(rgb, -1, 0), labels, fe_use_device="cpu", clf_use_device="cpu")
        return lambda image: model.segment(np.moveaxis(image, -1, 0), fe_use_device="cpu")

    return train


def create_forest_trainer(job: dict[str, Any]) -> Train:
    from skimage.feature import multiscale_basic_features
    from sklearn.ensemble import RandomForestClassifier  # type: ignore[import-not-found]

    compute_features = partial(multiscale_basic_features, edges=False, sigma_min=1, sigma_max=16, channel_axis=-1)

    def train(rgb: Pixels, labels: Pixels, boxes: str) -> Predict:
        labelled = labels > 0
        # A fixed fraction of the pixels, which is typical for boxes, would be too few samples for strokes.
        samples = min(int(labelled.sum()), 5000)
        classifier = RandomForestClassifier(50, max_depth=10, max_samples=samples, n_jobs=-1, random_state=0)
        classifier.fit(compute_features(rgb)[labelled], labels[labelled])

        def predict(image: Pixels) -> Pixels:
            features = compute_features(image)
            return np.asarray(classifier.predict(features.reshape(-1, features.shape[-1])).reshape(image.shape[:2]))

        return predict

    return train


_TRAINERS = {"ours": create_noisyseg_trainer, "convpaint": create_convpaint_trainer, "forest": create_forest_trainer}
_PACKAGES = {"ours": (), "convpaint": ("napari-convpaint", "catboost"), "forest": ("scikit-image", "scikit-learn")}


def measure_scenes(job: dict[str, Any]) -> dict[str, Any]:
    """Train a model on each scene of `job`, then time the last model on a larger array."""
    try:
        versions = [f"{name} {version(name)}" for name in _PACKAGES[job["tool"]]]
    except PackageNotFoundError as error:
        raise UnavailableError(f"{error.name} is not installed. See --peer-python") from None
    train, training_seconds, masks = _TRAINERS[job["tool"]](job), [], []
    for scene in job["scenes"]:
        with np.load(scene["arrays"]) as arrays:
            rgb, labels = arrays["rgb"], arrays[job["labels"]]
        seconds, predict = measure_call(partial(train, rgb, labels, scene["boxes"]))
        training_seconds.append(seconds)
        masks.append(predict(rgb).astype(np.uint8))
    np.savez(job["masks"], *masks)
    side = job["side"]
    array = np.pad(rgb, [(0, side), (0, side), (0, 0)], "symmetric")[:side, :side].copy()
    seconds = measure_best_seconds(lambda: predict(array))
    return {"training": float(np.median(training_seconds)), "seconds": seconds, "versions": versions}


def measure_unet(job: dict[str, Any]) -> dict[str, Any]:
    import torch

    from napari_noisyseg.networks.unet import ThesisUNet

    network, image = ThesisUNet(3).eval(), torch.rand(1, 3, job["side"], job["side"])
    with torch.inference_mode():
        return {"seconds": measure_best_seconds(lambda: network(image), time_budget_seconds=6)}


def measure_slide(job: dict[str, Any]) -> dict[str, Any]:
    from tempfile import mkdtemp

    from workloads import run_or_fail

    def segment_slide() -> None:
        output_directory = mkdtemp(dir=Path(job["slide"]).parent)
        run_or_fail(job["slide"], output_directory, model=job["model"], masks="ome-zarr", device="cpu")

    return {"seconds": measure_best_seconds(segment_slide)}


def measure_decoding(job: dict[str, Any]) -> dict[str, Any]:
    return {"seconds": measure_best_seconds(partial(decode_images, [Path(job["slide"])]))}


def main(path: Path) -> None:
    """Run the JSON job in `path`, and overwrite that file with the result."""
    job = json.loads(path.read_text())
    tasks = {task.__name__: task for task in (measure_scenes, measure_unet, measure_slide, measure_decoding)}
    try:
        result = tasks[job["task"]](job)
    except UnavailableError as error:
        result = {"unavailable": str(error)}
    path.write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
