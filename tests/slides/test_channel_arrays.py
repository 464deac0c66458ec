import dask.array as da
import numpy as np
import pytest

from napari_noisyseg.errors import SlideError
from napari_noisyseg.slides.opening import create_slide_from_channels


def test_bit_depth_is_common_to_all_channels(rgb):
    rgb[..., 2] //= 8
    slide = create_slide_from_channels(list(np.moveaxis(rgb, -1, 0).astype(np.uint16) * 16), microns_per_pixel=0.5)
    assert np.array_equal(slide.levels[0], rgb)
    assert slide.microns_per_pixel == 0.5


def test_pyramids_keep_their_common_levels(rgb):
    red, green, blue = ([plane, plane[::2, ::2], plane[::4, ::4]] for plane in np.moveaxis(rgb, -1, 0))
    slide = create_slide_from_channels([red, green[::2], blue])
    assert [level.shape for level in slide.levels] == [rgb.shape, rgb[::4, ::4].shape]
    assert np.array_equal(slide.levels[1], rgb[::4, ::4])


def test_dask_channels_stay_lazy():
    channels = [da.full((1, 300_000, 300_000), value, dtype=np.uint8, chunks=(1, 3000, 3000)) for value in (1, 2, 3)]
    assert create_slide_from_channels(channels).levels[0][:1, :1].tolist() == [[[1, 2, 3]]]


@pytest.mark.parametrize(
    ("blue", "cause"),
    [
        ([], "2 channels"),
        ([np.ones((8, 9), np.uint8)], r"differ in shape.*\(8, 9\)"),
        ([np.ones((8, 8), np.uint16)], "differ in dtype"),
        ([np.ones((8, 8, 3), np.uint8)], r"shape \(8, 8, 3\)"),
    ],
)
def test_incompatible_channels_are_rejected(blue, cause):
    with pytest.raises(SlideError, match=f"heart cannot be read.*{cause}"):
        create_slide_from_channels([np.ones((8, 8), np.uint8)] * 2 + blue, name="heart")
