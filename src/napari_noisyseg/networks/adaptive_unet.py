"""A U-Net that adapts to each slide's dyes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from napari_noisyseg.networks.devices import get_memory_format
from napari_noisyseg.networks.inputs import to_transmittance
from napari_noisyseg.networks.unet import LayerExecutor, LayerWeights, SmallUNet
from napari_noisyseg.stains.colour_profile import DARK_OFFSET, ColourProfile
from napari_noisyseg.stains.stain_encoders import EMBEDDING_SIZE, ProfileEncoder

_FILM_LAYERS = ("stem", "fine", "merge")
_FILM_CHANNEL_COUNT = 16


class AdaptiveUNet(SmallUNet):
    """A U-Net on optical density. An embedding of the slide's profile mixes the colours and modulates 3 layers (FiLM).

    Both fuse into the weights, at no cost per pixel. A slide's `context` is its white point, density and embedding.
    """

    def __init__(self, output_channels: int, input_channels: int = 3) -> None:
        super().__init__(output_channels, input_channels)
        self.encoder = ProfileEncoder()
        self.film = nn.Sequential(
            nn.Linear(EMBEDDING_SIZE, 96), nn.ReLU(), nn.Linear(96, 9 + 2 * _FILM_CHANNEL_COUNT * len(_FILM_LAYERS))
        )
        for parameter in self.film[-1].parameters():
            nn.init.zeros_(parameter)

    def encode_context(self, points: Tensor, mean_density: Tensor, white_point: Tensor) -> Tensor:
        """Return (slide, size) contexts from the `ColourProfile` fields, each stacked along a first axis of slides."""
        return torch.cat([white_point, mean_density[:, None], self.encoder(points, mean_density)], 1)

    @torch.no_grad()
    def encode_profiles(self, profiles: Sequence[ColourProfile]) -> Tensor:
        """Return the (slide, size) contexts of `profiles`, on the network's device."""
        device = self.stem.weight.device
        rows = [(profile.points, profile.mean_density, profile.white_point) for profile in profiles]
        columns = (np.array(column, np.float32) for column in zip(*rows, strict=True))
        return self.encode_context(*(torch.from_numpy(column).to(device) for column in columns))

    def _compute_adaptation(self, context: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return (slide, 3, 3) colour matrices, and (slide, layer, channel) scales and shifts."""
        with torch.autocast(context.device.type, enabled=False):
            mixing, film = self.film(context[:, 4:]).tensor_split([9], 1)
            matrices = (mixing.unflatten(1, (3, 3)) + torch.eye(3, device=context.device)) @ self.encoder.opponent.T
        scales, shifts = film.unflatten(1, (2, -1, _FILM_CHANNEL_COUNT)).unbind(1)
        return matrices / context[:, 3, None, None], scales + 1, shifts

    def compute_adapted_features(self, image: Tensor, context: Tensor) -> Tensor:
        """Return what `compute_features` does, for a standardised `image` and its (batch, size) `context`."""
        matrices, scales, shifts = self._compute_adaptation(context)
        with torch.autocast(image.device.type, enabled=False):
            white_point = context[:, :3, None]
            values = to_transmittance(image[:, :3]).flatten(2).contiguous() * white_point
            densities = ((white_point + DARK_OFFSET) / (values.clamp_min(0) + DARK_OFFSET)).log()
            colours = (matrices @ densities).view(len(image), 3, *image.shape[2:])
        if image.shape[1] > 3:
            colours = torch.cat([colours, (to_transmittance(image[:, 3:]) * 255 / DARK_OFFSET + 1).log()], 1)
        layers = {getattr(self, name): (scales[:, i], shifts[:, i]) for i, name in enumerate(_FILM_LAYERS)}
        colours = colours.contiguous(memory_format=get_memory_format(colours.device))
        return self.compute_features(colours, _FilmExecutor(layers))

    @torch.no_grad()
    def fuse_weights(self, profile: ColourProfile) -> tuple[LayerWeights, Tensor]:
        """Return `SmallUNet` weights for `profile`, and the offset to subtract from log(pixel + `DARK_OFFSET`)."""
        weights = self.get_layer_weights()
        matrix, scales, shifts = (tensor[0] for tensor in self._compute_adaptation(self.encode_profiles([profile])))
        stem, bias = weights[self.stem]
        weights[self.stem] = torch.cat([-torch.einsum("omyx,mc->ocyx", stem[:, :3], matrix), stem[:, 3:]], 1), bias
        for name, scale, shift in zip(_FILM_LAYERS, scales, shifts, strict=True):
            weight, bias = weights[layer := getattr(self, name)]
            weights[layer] = weight * scale[:, None, None, None], bias * scale + shift
        input_offset = np.pad(profile.white_point, (0, self.stem.in_channels - 3))
        return weights, torch.from_numpy(np.log(input_offset + DARK_OFFSET)).float()


class _FilmExecutor(LayerExecutor):
    def __init__(self, layers: dict[nn.Module, tuple[Tensor, Tensor]]) -> None:
        self._layers = layers

    def apply_conv_relu(self, layer: nn.Conv2d, values: Tensor) -> Tensor:
        output: Tensor = layer(values)
        if layer in self._layers:
            # Expanded to whole rows, because broadcasting over 16 channels is several times slower.
            rows = (vector[..., None, None].expand(-1, -1, 1, output.shape[3]) for vector in self._layers[layer])
            memory_format = get_memory_format(output.device)
            scale, shift = (row.to(output.dtype).contiguous(memory_format=memory_format) for row in rows)
            output = torch.addcmul(shift, output, scale)
        return output.relu_()


def compute_contexts(network: nn.Module, profiles: Sequence[ColourProfile]) -> Tensor:
    """Return the (slide, size) contexts of `profiles`. The size is 0 if `network` is not adaptive."""
    if isinstance(network, AdaptiveUNet):
        return network.encode_profiles(profiles)
    return next(network.parameters()).new_zeros(len(profiles), 0)


def predict_log_probabilities(network: nn.Module, image: Tensor, context: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return (batch, class, height, width) log-probabilities for a standardised `image` and its `context`.

    The second value is the detached input of the head if `network` is a `SmallUNet`, else None.
    """
    if not isinstance(network, SmallUNet):
        return network(image).float().contiguous().log_softmax(1), None
    if isinstance(network, AdaptiveUNet):
        features = network.compute_adapted_features(image, context)
    else:
        features = network.compute_features(image)
    return F.pixel_shuffle(network.head(features).float().contiguous(), 2).log_softmax(1), features.detach()
