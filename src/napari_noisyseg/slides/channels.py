"""The order of separately stored red, green, blue and alpha channels."""

from collections.abc import Sequence

import numpy as np

from napari_noisyseg.slides.axes import CHANNEL_COUNT_MESSAGE
from napari_noisyseg.slides.colour import get_white_value, list_probe_windows
from napari_noisyseg.slides.level import Raster

_RGB_INDEX_BY_NAME = {"red": 0, "r": 0, "green": 1, "g": 1, "blue": 2, "b": 2}
_MIN_BINARY_FRACTION = 0.9  # Of an alpha channel. Downsampling and feathering leave intermediate values at edges.


def order_channels(
    rasters: Sequence[Raster],
    channel_count: int,
    names: Sequence[str | None] = (),
    colours: Sequence[Sequence[float] | None] = (),
) -> list[Raster]:
    """Return the levels `rasters`, which have `channel_count` separate channels, in RGB or RGBA order.

    `names` and display `colours` are in stored order. Raises ValueError for four channels of which none is alpha.
    """
    order = infer_channel_order(names, colours) if channel_count == 3 else None
    if channel_count == 4:
        alpha_index = _find_alpha_channel(min(rasters, key=lambda raster: raster.shape), names)
        indices = [index for index in range(4) if index != alpha_index]
        rgb_order = infer_channel_order(
            [*names[:alpha_index], *names[alpha_index + 1 :]], [*colours[:alpha_index], *colours[alpha_index + 1 :]]
        )
        order = [*(indices[index] for index in rgb_order or range(3)), alpha_index]
    return [reorder_channels(raster, order) for raster in rasters]


def _find_alpha_channel(raster: Raster, names: Sequence[str | None]) -> int:
    """Return the index of the channel named alpha, or 3 if the last is nearly all opaque or transparent."""
    for index, name in enumerate((name or "").strip().casefold() for name in names):
        if name == "alpha" or (name == "a" and infer_channel_order([*names[:index], *names[index + 1 :]])):
            return index
    values = np.concatenate([raster.read(probe)[..., 3].ravel() for probe in list_probe_windows(raster.shape)])
    is_opaque = np.isin(values, (1, 255) if values.dtype.kind == "f" else get_white_value(values.dtype))
    if is_opaque.sum() > _MIN_BINARY_FRACTION * np.count_nonzero(values):
        return 3
    raise ValueError(CHANNEL_COUNT_MESSAGE.format(4))


def infer_channel_order(
    names: Sequence[str | None] = (), colours: Sequence[Sequence[float] | None] = ()
) -> list[int] | None:
    """Return the stored indices of red, green and blue, or None if neither `names` nor display `colours` give them.

    `names` take precedence, because programs display any three channels as red, green and blue by default.
    """
    by_name = [_RGB_INDEX_BY_NAME.get((name or "").strip().casefold()) for name in names]
    by_colour = [list(rgb).index(max(rgb)) if rgb and sum(map(bool, rgb)) == 1 else None for rgb in colours]
    for rgb_indices in (by_name, by_colour):
        if len(rgb_indices) == 3 and set(rgb_indices) == {0, 1, 2}:
            return [rgb_indices.index(channel) for channel in range(3)]
    return None


def reorder_channels(raster: Raster, order: list[int] | None) -> Raster:
    """Return `raster` with its channels taken in `order`; None keeps the stored order."""
    if order in (None, [0, 1, 2], [0, 1, 2, 3]):
        return raster
    return Raster(raster.shape, lambda window: raster.read(window).take(order, axis=2))


def concatenate_channels(rasters: Sequence[Raster]) -> Raster:
    """Return one raster with the samples of all `rasters`, which have the same shape."""
    if len(rasters) == 1:
        return rasters[0]
    return Raster(rasters[0].shape, lambda window: np.concatenate([raster.read(window) for raster in rasters], axis=2))
