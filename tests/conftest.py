import gc
import struct
from uuid import UUID

import imagecodecs
import numpy as np
import pytest
import torch._dynamo  # noqa: F401  Some tests load Triton, which crashes if a GUI test has loaded Mesa's LLVM first.
from PIL import Image

import napari_noisyseg as ns
from napari_noisyseg.stains.colour_profile import ColourProfile
from napari_noisyseg.stains.colours import ColourHistogram


@pytest.fixture(autouse=True)
def _autosave_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("NOISYSEG_AUTOSAVE", str(tmp_path / "autosave"))


@pytest.fixture(autouse=True)
def _unfreeze_gc():
    """The command freezes the heap, in which Hypothesis would then find no reference to its generator."""
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def tissue():
    return ns.sample_tissue((384, 384))


@pytest.fixture(scope="session")
def profile(tissue):
    return ColourProfile.from_histogram(ColourHistogram.from_pixels([tissue.rgb]), np.array([240.0, 235, 230]))


@pytest.fixture(scope="session")
def healthy():
    return ns.sample_tissue((256, 256), severity=0, seed=1)


@pytest.fixture(scope="session")
def antn(healthy):
    """The default network, trained on tissue without any collagen."""
    return ns.train(healthy.rgb, pixel_size=0.5, device="cpu")


@pytest.fixture(scope="session")
def make_flat_image():
    """Map class ids to uniform colours that every source labels correctly."""
    colours = np.array([(0, 0, 0), (175, 55, 90), (85, 110, 180), (240, 240, 240)], np.uint8)
    return lambda labels: colours[labels]


@pytest.fixture(scope="session")
def save_image():
    def write_image(path, array):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(array).save(path)
        return path

    return write_image


@pytest.fixture
def fields(tmp_path, tissue, save_image):
    """A directory of three small images."""
    for index, name in enumerate("abc"):
        save_image(tmp_path / "fields" / f"{name}.png", tissue.rgb[90 * index :][:200, :200])
    return tmp_path / "fields"


def _pack_czi_segment(segment_id, data):
    padding = bytes(-len(data) % 32)
    return struct.pack("<16sqq", segment_id, len(data) + len(padding), len(data)) + data + padding


def _pack_czi_subblock(offset, compression, pixels, step=1, mask=None, **starts):
    """Return the directory entry and the segment of a subblock at byte `offset`."""
    pixels = np.atleast_3d(pixels)
    height, width, sample_count = pixels.shape
    pixel_type = {"uint8": 0, "uint16": 1, "float32": 2}[pixels.dtype.name] + (3 if sample_count == 3 else 0)
    data = pixels[..., ::-1].tobytes()
    if compression == "zstd1" and pixels.itemsize == 2:
        # The header flags that all low bytes precede all high bytes.
        data = b"\x03\x01\x01" + imagecodecs.zstd_encode(data[::2] + data[1::2])
    elif compression:
        data = (b"\x01" if compression == "zstd1" else b"") + imagecodecs.zstd_encode(data)
    starts = {"X": 0, "Y": 0, "C": 0} | starts
    compression_id = {None: 0, "zstd0": 5, "zstd1": 6}[compression]
    entry = struct.pack("<2siqiiB5xi", b"DV", pixel_type, offset, 0, compression_id, 2 * (step > 1), len(starts))
    for axis, start in starts.items():
        size, stored_size = {"X": (width * step, width), "Y": (height * step, height)}.get(axis, (1, 1))
        entry += struct.pack("<4siifi", axis.encode(), start, size, 0, stored_size)
    xml = attachment = b""
    if mask is not None:
        xml = b"<METADATA><AttachmentSchema><DataFormat>CHUNKCONTAINER</DataFormat></AttachmentSchema></METADATA>"
        bits = np.packbits(mask, axis=1)
        chunk = struct.pack("<4I", width, height, 0, bits.shape[1]) + bits.tobytes()
        attachment = UUID("cbe3ea67-5bfc-492b-a16a-ece378031448").bytes_le + struct.pack("<i", len(chunk)) + chunk
    header = (struct.pack("<iiq", len(xml), len(attachment), len(data)) + entry).ljust(256, b"\0")
    return entry, _pack_czi_segment(b"ZISRAWSUBBLOCK", header + xml + data + attachment)


def _write_czi(path, subblocks, *, compression=None, microns_per_pixel=0, channel_names=(), directory_first=False):
    """Each subblock is a dict of grey or RGB `pixels` and, optionally, `step`, `mask` and a start per axis letter."""
    distances = "".join(f'<Distance Id="{axis}"><Value>{microns_per_pixel}e-6</Value></Distance>' for axis in "XY")
    channels = "".join(f'<Channel Name="{name}"/>' for name in channel_names)
    xml = (
        f"<ImageDocument><Metadata><Scaling><Items>{distances}</Items></Scaling><Information><Image><Dimensions>"
        f"<Channels>{channels}</Channels></Dimensions></Image></Information></Metadata></ImageDocument>"
    ).encode()
    metadata = _pack_czi_segment(b"ZISRAWMETADATA", struct.pack("<i252x", len(xml)) + xml)
    header_size = 544
    content = bytearray(header_size) + metadata
    directory_offset = len(content)
    if directory_first:
        content += bytes(160 + 256 * len(subblocks))
    entries = [struct.pack("<i124x", len(subblocks))]
    for subblock in subblocks:
        entry, segment = _pack_czi_subblock(len(content), compression, **subblock)
        entries.append(entry)
        content += segment
    if not directory_first:
        directory_offset = len(content)
    directory = _pack_czi_segment(b"ZISRAWDIRECTORY", b"".join(entries))
    content[directory_offset : directory_offset + len(directory)] = directory
    header = struct.pack("<ii44xqq", 1, 0, directory_offset, header_size).ljust(512, b"\0")
    content[:header_size] = _pack_czi_segment(b"ZISRAWFILE", header)
    path.write_bytes(content)
    return path


@pytest.fixture(scope="session")
def write_czi():
    return _write_czi
