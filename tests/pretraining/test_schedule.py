import numpy as np
import pytest
from safetensors.torch import load_file

from napari_noisyseg.networks.adaptive_unet import AdaptiveUNet
from napari_noisyseg.pretraining import schedule
from napari_noisyseg.pretraining.dataset import generate_dataset
from napari_noisyseg.pretraining.reference_network import train_reference_network
from napari_noisyseg.pretraining.stain_network import train_dye_estimator, train_stain_classifier
from napari_noisyseg.registry import STAINS
from napari_noisyseg.seeding import SeededInitialisation
from napari_noisyseg.stains.classifier import StainNetwork
from napari_noisyseg.training.synthetic_fields import ProfileVariant


@pytest.fixture(scope="module")
def dataset():
    return generate_dataset(3)


@pytest.fixture
def weights_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(schedule, "get_weights_path", lambda stain: tmp_path / stain)
    monkeypatch.setattr(schedule, "STAIN_WEIGHTS_PATH", tmp_path / "stain-network")
    monkeypatch.setattr(schedule, "_PART_COUNT", 1)
    monkeypatch.setattr(schedule, "get_core_count", lambda: 1)
    return tmp_path


def test_training_reduces_every_loss(dataset):
    with SeededInitialisation(0):
        stain_network, reference = StainNetwork(), AdaptiveUNet(3)
    for job in (
        train_dye_estimator(stain_network, dataset, 40),
        train_reference_network(reference, dataset[0], 40),
        train_stain_classifier(stain_network, dataset, 60),
    ):
        losses = list(job)
        assert np.mean(losses[-4:]) < 0.8 * losses[0]


def test_recomposed_profile_has_another_mean_colour(dataset):
    points = dataset[0].points
    means = (points[..., :3] * points[..., 3:]).sum(2)
    recomposed, halved = (
        abs(means[:, variant] - means[:, ProfileVariant.ORIGINAL]).mean()
        for variant in (ProfileVariant.RECOMPOSED, ProfileVariant.HALVED)
    )
    assert recomposed > 3 * halved


def test_schedule_writes_every_network(weights_directory):
    schedule.train_shipped_networks(4, 1 / 1500)
    StainNetwork().load_state_dict(load_file(weights_directory / "stain-network"))
    for stain in STAINS:
        AdaptiveUNet(3).load_state_dict(load_file(weights_directory / stain))


def test_failure_replaces_no_weights(weights_directory, monkeypatch):
    def raise_error(*_):
        raise MemoryError

    monkeypatch.setattr(schedule, "train_stain_classifier", raise_error)
    with pytest.raises(MemoryError):
        schedule.train_shipped_networks(4, 1 / 1500)
    assert not any(weights_directory.glob("[ms]*"))
