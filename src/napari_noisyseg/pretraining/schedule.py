"""The order in which the shipped networks are trained, and the worker processes that train them."""

from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors.torch import load, save
from torch import nn

from napari_noisyseg.atomic import write_atomically
from napari_noisyseg.networks.adaptive_unet import AdaptiveUNet
from napari_noisyseg.networks.reference import get_weights_path
from napari_noisyseg.parallel import get_core_count
from napari_noisyseg.pretraining.dataset import generate_dataset, open_dataset, write_dataset
from napari_noisyseg.pretraining.reference_network import train_reference_network
from napari_noisyseg.pretraining.stain_network import train_dye_estimator, train_stain_classifier
from napari_noisyseg.registry import STAINS
from napari_noisyseg.seeding import SeededInitialisation
from napari_noisyseg.stains.classifier import STAIN_WEIGHTS_PATH, StainNetwork

_PART_COUNT = 10
_EXPORT_PROBABILITY = 0.3


def train_shipped_networks(specimen_count: int = 5_000, step_fraction: float = 1) -> None:
    """Train on `specimen_count` specimens, for `step_fraction` of the full schedule.

    The weights files are replaced only once every network has been trained.
    """
    with TemporaryDirectory() as name, ProcessPoolExecutor(get_core_count(), get_context("spawn")) as pool:
        directory = Path(name)
        write_dataset(
            list(pool.map(partial(generate_dataset, specimen_count // _PART_COUNT), range(_PART_COUNT))), directory
        )
        with SeededInitialisation(0):
            network = StainNetwork()
        _print_losses("dyes", train_dye_estimator(network, open_dataset(directory), round(18_000 * step_fraction)))
        # The references' encoders start from this one, which has seen far more slides in each step.
        train = partial(_train_reference, directory, _serialise_weights(network.encoder), round(36_000 * step_fraction))
        weights = dict(zip(map(get_weights_path, STAINS), pool.map(train, STAINS), strict=True))
    dataset = generate_dataset(specimen_count // 4, _PART_COUNT, _EXPORT_PROBABILITY)
    _print_losses("stains", train_stain_classifier(network, dataset, round(27_000 * step_fraction)))
    for path, content in (weights | {STAIN_WEIGHTS_PATH: _serialise_weights(network)}).items():
        with write_atomically(path) as partial_path:
            partial_path.write_bytes(content)


def _train_reference(dataset_directory: Path, encoder_weights: bytes, step_count: int, stain: str) -> bytes:
    with SeededInitialisation(0):
        network = AdaptiveUNet(3)
    network.encoder.load_state_dict(load(encoder_weights))
    fields = open_dataset(dataset_directory)[list(STAINS).index(stain)]
    _print_losses(stain, train_reference_network(network, fields, step_count))
    return _serialise_weights(network)


def _serialise_weights(network: nn.Module) -> bytes:
    return save({name: tensor.contiguous() for name, tensor in network.state_dict().items()})


def _print_losses(name: str, losses: Iterator[float]) -> None:
    for number, loss in enumerate(losses, 1):
        print(f"{name}: {5 * number}%, loss {loss:.4f}", flush=True)
