import pytest
import torch
from torch.nn import functional as F

from napari_noisyseg.networks.features import blur_coarse, blur_fine
from napari_noisyseg.training.logistic_fit import fit_logistic


def sample_gaussians(seed, irrelevant_count=0):
    """Return two classes, with a fifth of the negatives labelled positive."""
    rng = torch.Generator().manual_seed(seed)
    truth = torch.arange(6000) % 2
    features = torch.randn(len(truth), 2 + irrelevant_count, generator=rng)
    features[:, :2] += 2 * truth[:, None]
    return features, truth, truth | (torch.rand(len(truth), generator=rng) < 0.2)


def test_rlr_outperforms_lr_and_recovers_flip_rate():
    (features, _, labels), (unseen, truth, _) = sample_gaussians(0), sample_gaussians(1)
    plain, robust = (fit_logistic(features, labels, 2, robust=robust) for robust in (False, True))
    errors = [(fit.compute_logits(unseen).argmax(1) != truth).float().mean() for fit in (plain, robust)]
    assert errors[1] < errors[0] - 0.01
    assert robust.flip_probabilities[0, :, 1].tolist() == pytest.approx([0.2, 1], abs=0.04)


def test_rslr_zeroes_irrelevant_features():
    features, _, labels = sample_gaussians(0, irrelevant_count=8)
    dense, sparse = (fit_logistic(features, labels, 2, robust=True, sparse=sparse) for sparse in (False, True))
    assert dense.weight.all()
    assert sparse.weight[:, :2].all()
    assert (sparse.weight[:, 2:] == 0).float().mean() >= 0.75


def test_coarse_blur_equals_pool_blur_upsample():
    """Saved regressions were fitted to exactly this."""
    planes = torch.rand(2, 3, 24, 40, generator=torch.Generator().manual_seed(0))
    small = blur_fine(blur_fine(F.avg_pool2d(planes, 4)))
    assert torch.allclose(blur_coarse(planes), F.interpolate(small, scale_factor=4, mode="bilinear"), atol=1e-6)
