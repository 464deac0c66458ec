from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from napari_noisyseg.errors import SlideError
from napari_noisyseg.slides.discovery import find_images
from napari_noisyseg.slides.opening import open_slide


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.czi"


@pytest.mark.parametrize("compression", [None, "zstd0", "zstd1"])
@pytest.mark.parametrize(("dtype", "factor"), [(np.uint8, 1), (np.uint16, 16)])
@pytest.mark.parametrize("samples", [[0], [0, 1, 2]], ids=["grey", "rgb"])
def test_scenes_have_a_white_background(path, rgb, write_czi, compression, dtype, factor, samples):
    pixels, expected = rgb[..., samples].astype(dtype) * factor, np.broadcast_to(rgb[..., samples], rgb.shape)
    subblocks = [{"pixels": pixels, "X": left, "Y": 40, "S": scene} for scene, left in enumerate((-500, -400))]
    slide = open_slide(write_czi(path, subblocks, compression=compression, microns_per_pixel=0.22))
    assert slide.microns_per_pixel == 0.22
    assert np.array_equal(slide.levels[0], np.hstack([expected, np.full((70, 10, 3), 255), expected]))
    _, second = find_images([path.parent])
    assert np.array_equal(open_slide(second.path, scan=second.scan_index).levels[0], expected)


@pytest.mark.parametrize(("names", "order"), [((), [0, 1, 2]), (("Blue", "Red", "Green"), [2, 0, 1])])
def test_three_channels_are_red_green_and_blue(path, rgb, write_czi, read_pixels, names, order):
    subblocks = [{"pixels": rgb[..., sample], "C": channel} for channel, sample in enumerate(order)]
    assert np.array_equal(read_pixels(write_czi(path, subblocks, channel_names=names)), rgb)


def test_highest_mosaic_index_wins_overlap(path, rgb, write_czi, read_pixels):
    write_czi(path, [{"pixels": rgb, "X": 50, "M": 1}, {"pixels": ~rgb, "M": 0}])
    assert np.array_equal(read_pixels(path), np.hstack([~rgb[:, :50], rgb]))


def test_pyramid_level_uses_masks_and_falls_back_per_scene(path, rgb, write_czi):
    reduced = np.tile(rgb, (1, 3, 1))
    mask = np.ones((70, 270), bool)
    mask[:20, :33] = False
    subblocks = [
        {"pixels": np.zeros((140, 560, 3), np.uint8), "S": 0},
        {"pixels": reduced, "step": 2, "mask": mask, "S": 0},
        {"pixels": rgb[:, :10], "step": 2, "X": 540, "S": 0},
        {"pixels": rgb.repeat(2, 0).repeat(2, 1), "X": 560, "S": 1},
    ]
    base, level = open_slide(write_czi(path, subblocks)).levels
    assert not base[:, :560].any()
    assert np.array_equal(level, np.hstack([np.where(mask[..., None], reduced, 255), rgb[:, :10], rgb]))


def test_concurrent_reads_of_a_sparse_mosaic(path, rgb, write_czi):
    offsets = range(0, 24_000, 3000)
    write_czi(path, [{"pixels": rgb + index, "X": offset} for index, offset in enumerate(offsets)], compression="zstd1")
    level = open_slide(path).levels[0]
    with ThreadPoolExecutor(4) as pool:
        tiles = list(pool.map(lambda offset: level[:, offset : offset + 90], offsets))
    assert np.array_equal(tiles, [rgb + index for index in range(8)])
    assert (level[:, 1024:2048] == 255).all()


def test_z_stack_is_rejected(path, rgb, write_czi):
    with pytest.raises(SlideError, match="Z-stack of 2"):
        open_slide(write_czi(path, [{"pixels": rgb, "Z": z} for z in range(2)]))


def test_float_pixels_are_rejected(path, rgb, write_czi):
    with pytest.raises(SlideError, match="Gray32float"):
        open_slide(write_czi(path, [{"pixels": rgb[..., 0].astype(np.float32)}]))


def test_unknown_scene_raises(path, rgb, write_czi):
    with pytest.raises(SlideError, match="no scene with index 3"):
        open_slide(write_czi(path, [{"pixels": rgb, "S": 0}]), scan=3)


@pytest.mark.parametrize("subblock_count", [1, 4])
@pytest.mark.parametrize("compression", [None, "zstd1"])
@pytest.mark.parametrize("directory_first", [False, True])
@pytest.mark.parametrize("fill", [b"", b"\0"], ids=["truncated", "zeroed"])
def test_incomplete_file_raises(path, rgb, write_czi, read_pixels, subblock_count, compression, directory_first, fill):
    subblocks = [{"pixels": rgb // 4, "X": 90 * index} for index in range(subblock_count)]
    content = write_czi(path, subblocks, compression=compression, directory_first=directory_first).read_bytes()
    half_size = len(content) // 2
    path.write_bytes(content[:half_size] + fill * half_size)
    with pytest.raises(SlideError, match=r"a\.czi"):
        read_pixels(path)
