import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from napari_noisyseg.inference.predictor import Predictor
from napari_noisyseg.networks.adaptive_unet import AdaptiveUNet, compute_contexts, predict_log_probabilities
from napari_noisyseg.networks.inputs import standardise_pixels
from napari_noisyseg.networks.logistic import LogisticRegression
from napari_noisyseg.networks.unet import SmallUNet


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    kind=st.sampled_from(["unet", "adaptive", "colour", "context"]),
    classes=st.integers(2, 6),
    channels=st.sampled_from([3, 5]),
    eighths=st.tuples(st.integers(1, 40), st.integers(1, 6)),
    onednn=st.booleans(),
)
def test_frozen_network_matches_original_logits(profile, kind, classes, channels, eighths, onednn):
    torch.manual_seed(classes)
    if kind == "unet":
        network = SmallUNet(classes, channels)
    elif kind == "adaptive":
        network = AdaptiveUNet(classes, channels)
        torch.nn.init.normal_(network.film[-1].weight, std=0.1)
    else:
        network = LogisticRegression(classes, channels, kind)
        torch.nn.init.normal_(network.weight)
    (height, width), margin, white_point = 8 * np.array(eighths), network.margin, profile.white_point
    pixels = np.random.default_rng(0).integers(0, 256, (height + 2 * margin, width + 2 * margin, channels), np.uint8)
    with torch.no_grad():
        image = standardise_pixels(torch.from_numpy(pixels)[None], torch.tensor(white_point).float())
        logits = predict_log_probabilities(network, image, compute_contexts(network, [profile]))[0][0]
    logits = logits[:, margin : margin + height, margin : margin + width].numpy()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("napari_noisyseg.inference.frozen.get_prediction_dtype", lambda device: torch.float32)
        if not onednn:
            patch.setattr("napari_noisyseg.networks.onednn.supports_fusion", lambda dtype: False)
        labels = Predictor(network, profile, torch.device("cpu"))(pixels)
    assert np.allclose(np.take_along_axis(logits, labels[None] - 1, 0), logits.max(0), atol=1e-3)
