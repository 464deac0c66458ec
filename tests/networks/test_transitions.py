from contextlib import nullcontext

import pytest
import torch

from napari_noisyseg.networks import transitions
from napari_noisyseg.networks.transitions import PixelTransitions, Transitions


@pytest.mark.parametrize(("sources", "classes"), [(1, 2), (3, 3), (2, 5)])
def test_fused_likelihood_matches_base_values_and_gradients(sources, classes, monkeypatch):
    monkeypatch.setattr(transitions, "use_mixed_precision", lambda device: nullcontext())
    torch.manual_seed(classes)
    noise = PixelTransitions(sources, classes)
    for parameter in (noise.matrix, *noise.head.parameters()):
        torch.nn.init.normal_(parameter)
    image, features = torch.zeros(2, 3, 8, 12), torch.rand(2, 16, 4, 6)
    labels, weights = torch.randint(classes + 1, (2, sources, 8, 12)), torch.rand(2, sources, classes, 8, 12)
    results = []
    for kind in (PixelTransitions, Transitions):
        observed, square = kind.compute_log_likelihood(noise, image, features, labels)
        gradients = torch.autograd.grad((observed * weights).mean() + square, list(noise.parameters()))
        results.append((observed, square, *gradients))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)
