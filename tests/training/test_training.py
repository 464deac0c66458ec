import numpy as np
import pytest
from scipy import ndimage
from skimage.draw import disk

import napari_noisyseg as ns
from napari_noisyseg.registry import METHODS, SOURCES

NETWORKS = [name for name, method in METHODS.items() if method.kind == "network"]


@pytest.fixture(scope="module")
def circles():
    rng, truth = np.random.default_rng(0), np.ones((256, 256), np.uint8)
    for _ in range(30):
        truth[disk(rng.uniform(0, 256, 2), rng.uniform(10, 22), shape=truth.shape)] = 2
    channel_mask = np.array([[1, 1, 1], [1, 0, 0]])[truth - 1]
    return (channel_mask * rng.normal(200, 30, channel_mask.shape)).clip(0, 255).astype(np.uint8), truth


def test_default_trained_without_collagen_outperforms_sources(antn, tissue):
    result = ns.segment(tissue.rgb, antn)
    sources = [np.mean(ns.segment(tissue.rgb, method=name).mask[:, :] == tissue.truth) for name in SOURCES]
    assert np.mean(result.mask[:, :] == tissue.truth) > max(0.96, *sources)
    assert result.fibrosis_percent == pytest.approx(tissue.fibrosis_percent, abs=1)


def test_default_learns_source_transitions(tissue):
    """Before training, every matrix has 0.91 down its diagonal."""
    rgb, truth = tissue.rgb[:192, :192], tissue.truth[:192, :192]
    blind = np.where(truth == 2, 1, truth)
    model = ns.train(ns.annotate(rgb, labels={"blind": blind}), sources=["stain"], steps=60)
    assert model.card.mean_transitions["blind"][1][0] > 0.6
    assert model.card.mean_transitions["stain"][1][1] > 0.7


def test_network_without_reference_learns_from_sources(tissue):
    result = ns.segment(tissue.rgb, reference=False, steps=120)
    assert np.mean(result.mask[:, :] == tissue.truth) > 0.93


def test_label_images_override_reference(tissue):
    rgb, truth = tissue.rgb[:192, :192], tissue.truth[:192, :192]
    thick = ndimage.binary_opening(truth == 2, np.ones((5, 5)))
    masks = np.where((truth == 2) & ~thick, 1, truth)
    thin = (truth == 2) & ~ndimage.binary_dilation(thick, iterations=3)
    before, after = (ns.segment(ns.annotate(rgb, labels={"a": masks}), steps=n).mask[:, :] for n in (1, 120))
    assert np.mean(before[thin] == 2) > np.mean(after[thin] == 2) + 0.2


def test_update_uses_given_step_count(antn, healthy):
    events = []
    ns.train(healthy.rgb, update=antn, steps=7, progress=events.append)
    assert {event.total for event in events if event.stage == "Training"} == {7}


def test_seed_determines_model(tissue):
    first, again, other = (ns.train(tissue.rgb, steps=3, seed=seed, device="cpu").id for seed in (1, 1, 2))
    assert first == again != other


def test_ntn_recovers_a_known_flip_matrix(circles):
    rgb, truth = circles
    flipped = np.random.default_rng(1).random(truth.shape) < np.where(truth == 1, 0.3, 0.1)
    image = ns.annotate(rgb, labels={"noisy": np.where(flipped, 3 - truth, truth)})
    model = ns.train(image, method="ntn", classes=["white", "red"], steps=300)
    assert np.allclose(model.card.mean_transitions["noisy"], [[0.7, 0.3], [0.1, 0.9]], atol=0.07)


def test_antn_transitions_localise_boundary_errors(circles):
    rgb, truth = circles
    eroded, dilated = ndimage.minimum_filter(truth, 7), ndimage.maximum_filter(truth, 7)
    image = ns.annotate(rgb, labels={"eroded": eroded, "dilated": dilated})
    maps = ns.train(image, classes=["white", "red"], steps=300).transitions(rgb)
    lost, gained = maps["eroded"][1, 0], maps["dilated"][0, 1]
    assert lost[eroded != truth].mean() > lost[eroded == 2].mean() + 0.3
    assert gained[dilated != truth].mean() > gained[dilated == 1].mean() + 0.3


@pytest.mark.parametrize("method", [*NETWORKS, "rlr"])
def test_a_stroke_changes_similar_tissue_elsewhere(method, antn, healthy):
    rgb, strokes = healthy.rgb.copy(), np.zeros(healthy.truth.shape, np.uint8)
    marked, elsewhere = np.s_[30:60, 30:60], np.s_[180:210, 180:210]
    rgb[marked] = rgb[elsewhere] = (170, 110, 30)
    strokes[40:50, 34:56] = 2
    options = {"update": antn} if method == "antn" else {"method": method, "sources": ["stain"], "steps": 120}
    before = antn if method == "antn" else ns.train(rgb, **options)
    after = ns.train(ns.annotate(rgb, strokes=strokes), **options)
    assert np.mean(ns.segment(rgb, before).mask[elsewhere] == 2) < 0.2
    assert np.mean(ns.segment(rgb, after).mask[elsewhere] == 2) > 0.6


@pytest.mark.parametrize("method", NETWORKS)
def test_thesis_recipe_trains_thesis_unet(method, tissue, monkeypatch, tmp_path):
    monkeypatch.setattr("napari_noisyseg.training.trainer.PATCH_SIZE", 16)
    rgb, events = tissue.rgb[:24, :24], []
    model = ns.train(rgb, method=method, recipe="thesis", sources=["otsu"], steps=5, progress=events.append)
    assert np.isfinite([event.loss for event in events if event.loss is not None]).tolist() == [True] * 5
    model.save(tmp_path / "model")
    assert ns.load_model(tmp_path / "model").network.head.in_channels == 64
    assert np.mean(ns.segment(rgb, model).mask[:, :] == model.probabilities(rgb).argmax(0) + 1) > 0.99


def test_rejected_image_does_not_set_resolution(tissue):
    images = [ns.annotate(tissue.rgb, pixel_size=0.25), *(ns.annotate(tissue.rgb[..., 1], pixel_size=8) for _ in "ab")]
    with pytest.warns(UserWarning, match="greyscale"):
        assert ns.train(images, method="unet", steps=1).card.microns_per_pixel == 0.5


def test_out_of_range_labels_are_rejected(tissue):
    with pytest.raises(ns.NoisysegError, match="hold the value 6"):
        ns.train(ns.annotate(tissue.rgb, labels={"mine": tissue.truth * 2}))
