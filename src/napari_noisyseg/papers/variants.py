"""The settings of each method that is compared on trichrome."""

from collections.abc import Sequence
from typing import Any

from napari_noisyseg.api import ImageLike, train
from napari_noisyseg.models.model import Model

_BOTH_SOURCES = ("kmeans", "otsu")

THESIS_VARIANTS: dict[str, dict[str, Any]] = {
    "K-Means": {"method": "kmeans"},
    "Otsu": {"method": "otsu"},
    "U-Net, K-Means": {"method": "unet", "sources": ("kmeans",)},
    "U-Net, Otsu": {"method": "unet", "sources": ("otsu",)},
    "U-Net, both": {"method": "unet", "sources": _BOTH_SOURCES},
    "NTN, K-Means": {"method": "ntn", "sources": ("kmeans",)},
    "NTN, Otsu": {"method": "ntn", "sources": ("otsu",)},
    # The others have no reference network, so it is disabled for a fair comparison.
    "ANTN, both": {"sources": _BOTH_SOURCES, "reference": False},
}
DEFAULT_VARIANTS: dict[str, dict[str, Any]] = {
    "Unmixing": {"method": "stain"},
    "ANTN, no reference": {"reference": False},
    # The first step's learning rate is so small that the weights stay as shipped.
    "Reference alone": {"steps": 1},
    "Default": {},
    "Default with Reinhard": {"reinhard": True},
}


def train_variant(name: str, images: Sequence[ImageLike], steps: int | None) -> Model:
    """Train the variant `name` on `images`, for `steps` steps unless the variant sets its own."""
    settings: dict[str, Any] = {"steps": steps, "check_stain": False, **(THESIS_VARIANTS | DEFAULT_VARIANTS)[name]}
    return train(list(images), **settings)
