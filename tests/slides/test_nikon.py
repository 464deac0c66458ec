"""Synthetic ND2 files, in the layout that the nd2 library's source describes."""

import struct

import numpy as np
import pytest
from imagecodecs import jpeg2k_encode

from napari_noisyseg.errors import SlideError
from napari_noisyseg.slides.discovery import find_images
from napari_noisyseg.slides.opening import open_slide

MAP_SIGNATURE, END_SIGNATURE = b"ND2 FILEMAP SIGNATURE NAME 0001!", b"ND2 CHUNK MAP SIGNATURE 0000001!"
RUNTYPES = {bool: "bool", int: "lx_int32", float: "double", str: "CLxStringW"}


def format_xml(name, value):
    if isinstance(value, dict):
        return f'<{name} runtype="CLxListVariant">{"".join(map(format_xml, value, value.values()))}</{name}>'
    return f'<{name} runtype="{RUNTYPES[type(value)]}" value="{value}"/>'


def pack_chunk(name, data):
    return struct.pack("<IIQ", 0x0ABECEDA, len(name), len(data)) + name + data


def write_nd2(path, frames, names=("Color",), *, calibrated=True, positions=None):
    """Frames are (height, width, samples) as stored. Their rows are padded to four bytes."""
    (height, width, samples), bits, count = frames[0].shape, 8 * frames[0].itemsize, positions or len(frames)
    stride = -(-frames[0][0].nbytes // 4) * 4
    sizes = {"uiWidth": width, "uiWidthBytes": stride, "uiHeight": height, "uiComp": samples, "uiSequenceCount": count}
    plane = {"uiCompCount": samples // len(names), "pFluorescentProbe": {"m_sName": ""}}
    planes = {f"a{index}": plane | {"sDescription": name} for index, name in enumerate(names)}
    metadata = {
        "ImageAttributes!": sizes | {"uiBpcInMemory": bits, "uiBpcSignificant": bits},
        "ImageMetadataSeq|0!": {
            "bCalibrated": calibrated,
            "dCalibration": 0.34,
            "sPicturePlanes": {"uiCount": len(names), "sPlane": planes},
        },
    }
    if count > 1:
        points = {f"i{index:010}": {"dPosX": 500.0 * index} for index in range(count)}
        metadata["ImageMetadata!"] = {"eType": 2, "uLoopPars": {"uiCount": count, "Points": points}}
    chunks = {name: format_xml("variant", fields).encode() for name, fields in metadata.items()}
    for index, frame in enumerate(frames):
        chunks[f"ImageDataSeq|{index}!"] = bytes(8) + b"".join(row.tobytes().ljust(stride, b"\0") for row in frame)
    data, chunk_map = pack_chunk(b"ND2 FILE SIGNATURE CHUNK NAME01!", b"Ver2.0".ljust(64, b"\0")), b""
    for name, chunk in chunks.items():
        chunk_map += name.encode() + struct.pack("<QQ", len(data), len(chunk))
        data += pack_chunk(name.encode().ljust(4072, b"\0"), chunk)
    path.write_bytes(data + pack_chunk(MAP_SIGNATURE, chunk_map + END_SIGNATURE + struct.pack("<Q", len(data))))
    return path


@pytest.mark.parametrize(("dtype", "factor"), [(np.uint8, 1), (np.uint16, 16)])
def test_bgr_samples_are_reversed(tmp_path, rgb, dtype, factor):
    slide = open_slide(write_nd2(tmp_path / "a.nd2", [rgb[:, :89, ::-1].astype(dtype) * factor]))
    assert np.array_equal(slide.levels[0], rgb[:, :89])
    assert slide.microns_per_pixel == 0.34


def test_separate_channels_are_ordered_by_name(tmp_path, rgb):
    path = write_nd2(tmp_path / "a.nd2", [rgb[..., [1, 2, 0]]], ("Green", "Blue", "Red"), calibrated=False)
    assert np.array_equal(open_slide(path).levels[0], rgb)
    assert open_slide(path).microns_per_pixel is None


def test_non_rgb_channel_names_are_rejected(tmp_path, rgb):
    with pytest.raises(SlideError, match="which of its channels is red"):
        open_slide(write_nd2(tmp_path / "a.nd2", [rgb], ("DAPI", "FITC", "TRITC")))


def test_positions_are_scans_and_missing_frame_raises(tmp_path, rgb):
    write_nd2(tmp_path / "a.nd2", [rgb, rgb[::-1]], positions=3)
    _, second, third = (open_slide(image.path, scan=image.scan_index) for image in find_images([tmp_path]))
    assert np.array_equal(second.levels[0], rgb[::-1, :, ::-1])
    with pytest.raises(SlideError, match="no image"):
        third.levels[0][:, :]


def test_truncated_file_raises(tmp_path, rgb, read_pixels):
    path = write_nd2(tmp_path / "a.nd2", [rgb])
    path.write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(SlideError, match=r"a\.nd2"):
        read_pixels(path)


def test_legacy_jpeg_2000_format_is_identified(tmp_path, rgb):
    (tmp_path / "a.nd2").write_bytes(jpeg2k_encode(rgb, codecformat="jp2"))
    with pytest.raises(SlideError, match="oldest ND2"):
        open_slide(tmp_path / "a.nd2")
