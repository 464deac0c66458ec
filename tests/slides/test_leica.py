"""Synthetic LIF files, in the layout that liffile's source describes."""

import struct

import numpy as np
import pytest

from napari_noisyseg.errors import SlideError
from napari_noisyseg.slides.discovery import find_images
from napari_noisyseg.slides.opening import open_slide

RGB_NAMES = ("Red", "Green", "Blue")


def format_image_element(name, shape, order, *, planar=False, tagged=True, names=RGB_NAMES, size=0.5e-6):
    """The channels are always listed red first, wherever `order` stores them."""
    height, width, _ = shape
    pixel_bytes = 1 if planar else 3
    channels = "".join(
        f'<ChannelDescription DataType="0" ChannelTag="{(index + 1) * tagged}" Resolution="8" '
        f'NameOfMeasuredQuantity="" Min="0" Max="255" Unit="" LUTName="{names[index]}" IsLUTInverted="0" BitInc="0" '
        f'BytesInc="{order.index(index) * (height * width if planar else 1)}"/>'
        for index in range(3)
    )
    axes = "".join(
        f'<DimensionDescription DimID="{index}" NumberOfElements="{count}" Origin="0" Length="{(count - 1) * size}" '
        f'Unit="m" BitInc="0" BytesInc="{step}"/>'
        for index, count, step in ((1, width, pixel_bytes), (2, height, width * pixel_bytes))
    )
    image = f"<ImageDescription><Channels>{channels}</Channels><Dimensions>{axes}</Dimensions></ImageDescription>"
    memory = f'<Memory Size="{height * width * 3}" MemoryBlockID="{name}"/>'
    return f'<Element Name="{name}"><Data><Image>{image}</Image></Data>{memory}</Element>'


def write_lif(path, images, order=(2, 1, 0), **layout):
    children = "".join(format_image_element(name, rgb.shape, order, **layout) for name, rgb in images.items())
    project = f'<Element Name="project"><Children>{children}</Children></Element>'
    header = f'<LMSDataContainerHeader Version="2">{project}</LMSDataContainerHeader>'
    data = struct.pack("<IIBI", 0x70, 2 * len(header) + 5, 0x2A, len(header)) + header.encode("utf-16-le")
    for name, rgb in images.items():
        stored = np.moveaxis(rgb[..., order], -1, 0 if layout.get("planar") else -1)
        data += struct.pack("<IIBQBI", 0x70, 0, 0x2A, rgb.size, 0x2A, len(name)) + name.encode("utf-16-le")
        data += stored.tobytes()
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("tagged", [False, True])
def test_every_channel_layout_reads_as_rgb(tmp_path, rgb, order, planar, tagged):
    names = ("Gray",) * 3 if tagged else RGB_NAMES
    slide = open_slide(write_lif(tmp_path / "a.lif", {"a": rgb}, order, planar=planar, tagged=tagged, names=names))
    assert np.array_equal(slide.levels[0], rgb)
    assert slide.microns_per_pixel == 0.5


@pytest.mark.parametrize("planar", [False, True])
def test_non_rgb_channel_names_are_rejected(tmp_path, rgb, planar):
    path = write_lif(tmp_path / "a.lif", {"a": rgb}, planar=planar, tagged=False, names=("Cyan", "Gray", "Red"))
    with pytest.raises(SlideError, match="not named red, green and blue"):
        open_slide(path)


def test_images_without_pixel_size_are_separate_scans(tmp_path, rgb):
    write_lif(tmp_path / "a.lif", {"left": rgb, "right": rgb[:40]}, size=0)
    _, second = find_images([tmp_path])
    slide = open_slide(second.path, scan=second.scan_index)
    assert (second.name, slide.microns_per_pixel) == ("a.lif - right", None)
    assert np.array_equal(slide.levels[0], rgb[:40])


@pytest.mark.parametrize("padding", [b"", bytes(9000)], ids=["truncated", "zeros"])
def test_incomplete_file_raises(tmp_path, rgb, read_pixels, padding):
    path = write_lif(tmp_path / "a.lif", {"a": rgb})
    path.write_bytes(path.read_bytes()[:-9000] + padding)
    with pytest.raises(SlideError, match=r"a\.lif"):
        read_pixels(path)
