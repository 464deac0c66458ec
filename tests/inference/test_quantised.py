from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import napari_noisyseg as ns
from napari_noisyseg.inference import frozen, quantised
from napari_noisyseg.inference.predictor import Predictor
from napari_noisyseg.networks.reference import load_reference_network
from napari_noisyseg.networks.unet import SmallUNet
from napari_noisyseg.stains.colour_profile import ColourProfile
from napari_noisyseg.stains.colours import ColourHistogram

pytestmark = pytest.mark.skipif(
    not torch.cpu.get_capabilities().get("avx2"), reason="Only x86 processors label in integers."
)
CPU, SLIDE_PIXEL_COUNT = torch.device("cpu"), 10**9


def compute_fibrosis_percent(labels):
    return 100 * np.sum(labels == 2) / np.sum(labels <= 2)


@pytest.mark.parametrize(("strength", "classes"), [(0.4, 3), (1, 3), (1, 5), (1.5, 3)])
def test_quantisation_preserves_fibrosis_percent(tissue, strength, classes):
    rgb = (255 * (tissue.rgb / 255) ** strength).astype(np.uint8)
    profile = ColourProfile.from_histogram(ColourHistogram.from_pixels([rgb]), np.percentile(rgb, 99, (0, 1)))
    floats, integers = (
        Predictor(load_reference_network("masson", classes), profile, CPU, pixel_count)(rgb)
        for pixel_count in (0, SLIDE_PIXEL_COUNT)
    )
    assert 0 < np.mean(floats != integers) < 0.01
    assert compute_fibrosis_percent(integers) == pytest.approx(compute_fibrosis_percent(floats), abs=0.25)


def test_labels_are_independent_of_tile_thread_and_run(tissue, profile):
    first, second = (Predictor(load_reference_network("masson"), profile, CPU, SLIDE_PIXEL_COUNT) for _ in range(2))
    whole, corners = first(tissue.rgb), 8 * np.random.default_rng(0).integers(0, 30, (6, 2))
    with ThreadPoolExecutor(3) as pool:
        parts = list(pool.map(second, [tissue.rgb[y : y + 136, x : x + 104] for y, x in corners]))
    for (y, x), part in zip(corners, parts, strict=True):
        assert np.array_equal(part, whole[y : y + 72, x : x + 40])


def test_empty_profile_predicts_glass():
    profile = ColourProfile.from_histogram(ColourHistogram.from_pixels([]), np.full(3, 240.0))
    assert (
        Predictor(load_reference_network("masson"), profile, CPU, SLIDE_PIXEL_COUNT)(
            np.full((96, 96, 3), 240, np.uint8)
        )
        == 3
    ).all()


@pytest.mark.parametrize("kind", ["format 1", "further channels"])
def test_uncalibratable_network_is_not_quantised(profile, kind):
    torch.manual_seed(0)
    network = SmallUNet(3) if kind == "format 1" else load_reference_network("masson", channel_count=5)
    pixels = np.random.default_rng(0).integers(0, 256, (192, 192, network.stem.in_channels), np.uint8)
    assert np.array_equal(
        *(Predictor(network, profile, CPU, pixel_count)(pixels) for pixel_count in (0, SLIDE_PIXEL_COUNT))
    )


@pytest.mark.parametrize("stain", ["masson", "sirius-red"])
def test_weight_pairs_do_not_overflow_int16(profile, stain, monkeypatch):
    quantise_weights, weights = quantised._quantise_weights, []
    monkeypatch.setattr(
        quantised, "_quantise_weights", lambda *arguments: weights.append(quantise_weights(*arguments)) or weights[-1]
    )
    Predictor(load_reference_network(stain), profile, CPU, SLIDE_PIXEL_COUNT)
    assert max((weight[:, :-1:2] + weight[:, 1::2]).abs().max() for weight in weights) * 255 < 2**15


def test_segment_quantises_above_pixel_threshold(tissue, antn, monkeypatch):
    floats = ns.segment(tissue.rgb, antn).mask[:, :]
    monkeypatch.setattr(frozen, "_MIN_QUANTISED_PIXEL_COUNT", 0)
    assert 0 < np.mean(ns.segment(tissue.rgb, antn).mask[:, :] != floats) < 0.01
