"""A model's probabilities and transitions at every pixel of an image in memory."""

import numpy as np
import torch
from numpy.typing import DTypeLike

from napari_noisyseg.arrays import Array, Rgb
from napari_noisyseg.networks.adaptive_unet import compute_contexts, predict_log_probabilities
from napari_noisyseg.networks.devices import increase_mmap_threshold, set_thread_count
from napari_noisyseg.networks.inputs import standardise_pixels
from napari_noisyseg.networks.logistic import LogisticRegression
from napari_noisyseg.networks.transitions import PixelTransitions, Transitions
from napari_noisyseg.networks.unet import STRIDE, SmallUNet, ThesisUNet
from napari_noisyseg.parallel import map_threaded
from napari_noisyseg.preprocessing.clear_space import CLEAR_SPACE_MARGIN, append_clear_space_channels
from napari_noisyseg.settings import Settings
from napari_noisyseg.stains.colour_profile import ColourProfile
from napari_noisyseg.tiling import Window

_TILE_SIDE = 384


def compute_pixel_maps(
    network: SmallUNet | ThesisUNet | LogisticRegression,
    noise: Transitions | None,
    rgb: Rgb,
    profile: ColourProfile,
    settings: Settings,
    dtype: DTypeLike,
) -> tuple[Array, Array]:
    """Return (class, height, width) probabilities and (source, true class, observed class, height, width) matrices.

    `network` and `noise` run on the uint8 image `rgb`, part of a slide with this colour `profile`. Both arrays have
    `dtype`, and the matrices are empty if `noise` is None.
    """
    white_point, context = profile.white_point, compute_contexts(network, [profile])
    bounds, margin = Window.from_shape(rgb.shape), network.margin + PixelTransitions.margin
    padding = margin + CLEAR_SPACE_MARGIN * settings.uses_clear_space_features
    padded = np.pad(rgb, [(padding, padding + -size % STRIDE) for size in bounds.shape] + [(0, 0)], "symmetric")
    if settings.uses_clear_space_features:
        padded = append_clear_space_channels(padded, white_point)
    probabilities = np.empty((len(settings.classes), *bounds.shape), dtype)
    matrices = np.empty((*(noise.matrix.shape if noise else (0,)), *bounds.shape), dtype)

    @torch.inference_mode()
    def fill_tile(tile: Window) -> None:
        set_thread_count(1)
        window = tile.align_to(STRIDE).expand(margin)
        pixels = torch.from_numpy(padded[window.to_relative(bounds.expand(padding)).slices])[None]
        image = standardise_pixels(pixels, torch.tensor(white_point, dtype=torch.float32))
        crop = tile.to_relative(window).slices
        log_clean, features = predict_log_probabilities(network, image, context)
        torch.from_numpy(probabilities)[..., *tile.slices] = log_clean[0][..., *crop].exp()
        if noise:
            residual = noise.compute_residual(image, features)
            residual = residual if residual.shape[2:] == (1, 1) else residual[..., *crop]
            torch.from_numpy(matrices)[..., *tile.slices] = noise.compute_log_probabilities(residual)[0].exp_()

    increase_mmap_threshold()
    list(map_threaded(fill_tile, bounds.iter_tiles(_TILE_SIDE)))
    return probabilities, matrices
