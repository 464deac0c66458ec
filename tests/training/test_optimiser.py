import subprocess
import sys

import pytest
import torch

from napari_noisyseg.training.optimiser import Adam


@pytest.mark.parametrize("max_gradient_norm", [None, 0.5])
def test_adam_matches_torch_optim(max_gradient_norm):
    initial, rates = torch.randn(3, 4, generator=torch.Generator().manual_seed(0)), (1.0, 0.1, 3.0)
    actual, expected = ([row.clone().requires_grad_() for row in initial] for _ in range(2))
    groups = [{"params": [parameter], "lr": 0.05 * rate} for parameter, rate in zip(expected, rates, strict=True)]
    optimiser, reference = Adam(actual, rates), torch.optim.Adam(groups, betas=(0.9, 0.98))

    def compute_loss(parameters, step):
        # The last parameter is unused on even steps.
        return (step + 1) * torch.stack(parameters[: 2 + step % 2]).pow(4).sum()

    for step in range(8):
        optimiser.update_parameters(compute_loss(actual, step), 0.05, max_gradient_norm=max_gradient_norm)
        reference.zero_grad()
        compute_loss(expected, step).backward()
        if max_gradient_norm:
            torch.nn.utils.clip_grad_norm_(expected, max_gradient_norm)
        reference.step()
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_training_does_not_import_the_compiler():
    """Importing Triton crashes a process that has loaded Mesa's LLVM, as napari's does on Linux."""
    code = (
        "import sys, napari_noisyseg as ns; ns.segment(ns.sample_tissue((256, 256)).rgb); "
        "print({'triton', 'torch._dynamo'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
