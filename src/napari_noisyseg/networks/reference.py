"""The reference networks: one a stain, trained once on generated tissue and shipped with the package."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.nn import functional as F

from napari_noisyseg.networks.adaptive_unet import AdaptiveUNet
from napari_noisyseg.seeding import SeededInitialisation


def get_weights_path(stain: str) -> Path:
    """Return the path of the shipped weights for `stain`."""
    return Path(__file__).with_name("weights") / f"{stain}.safetensors"


def load_reference_network(stain: str, class_count: int = 3, channel_count: int = 3) -> AdaptiveUNet:
    """Load the network for `stain`. Classes past 3 copy `other` with a lower bias; channels past 3 get zero weights."""
    weights = load_file(get_weights_path(stain))
    weights["stem.weight"] = F.pad(weights["stem.weight"], (0, 0, 0, 0, 0, channel_count - 3))
    for name, logit_offset in (("head.weight", 0), ("head.bias", 2)):
        weights[name] = torch.cat([weights[name], *[weights[name][-4:] - logit_offset] * (class_count - 3)])
    with SeededInitialisation(0):
        network = AdaptiveUNet(class_count, channel_count)
    network.load_state_dict(weights)
    return network
