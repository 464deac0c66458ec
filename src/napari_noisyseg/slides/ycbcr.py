"""Decoding of YCbCr tiles that tifffile would return unconverted, because the TIFF tags or the codestream say RGB."""

import numpy as np
from imagecodecs import jpeg_decode
from PIL import Image

from napari_noisyseg.arrays import Array, Rgb

_JPEG_FRAME_MARKERS = (0xC0, 0xC1, 0xC2)
_ADOBE_MARKER, _SIZE_MARKER, _CODING_STYLE_MARKER = 0xEE, 0x51, 0x52
_DATA_MARKERS = (0xDA, 0x90)  # JPEG's start of scan, and JPEG 2000's start of tile.
# ITU-T T.871. Each row is the weights of Y, Cb and Cr, and an offset.
_YCBCR_TO_RGB = (1, 0, 1.402, -179.456, 1, -0.344136, -0.714136, 135.458816, 1, 1.772, 0, -226.816)


def is_ycbcr_jpeg(data: bytes) -> bool:
    """Return whether the header of the three-component JPEG `data` is that of a YCbCr encoder."""
    segments = _read_header_segments(data)
    if (adobe := segments.get(_ADOBE_MARKER, b"")).startswith(b"Adobe"):
        return adobe[11:12] == b"\1"
    frame = next((segments[marker] for marker in _JPEG_FRAME_MARKERS if marker in segments), b"")
    component_ids, sampling_factors, table_ids = frame[6::3], frame[7::3], frame[8::3]
    # Only chroma is subsampled, or quantised with a table of its own. Aperio numbers RGB components from 0.
    is_subsampled = len(set(sampling_factors)) > 1
    return component_ids != b"RGB" and (is_subsampled or (component_ids == b"\1\2\3" and table_ids == b"\0\1\1"))


def decode_ycbcr_jpeg(data: bytes, tables: bytes | None) -> Array:
    """Decode the YCbCr JPEG `data` to (height, width, 3) RGB. `tables` is the value of the JPEGTables tag."""
    return jpeg_decode(data, tables=tables, colorspace="YCbCr", outcolorspace="RGB")


def is_untransformed_jpeg_2000(data: bytes) -> bool:
    """Return whether `data` is a 4:4:4 codestream without a component transform, whose samples decode as stored."""
    segments = _read_header_segments(data)
    is_full_resolution = set(segments.get(_SIZE_MARKER, b"")[37::3] + segments.get(_SIZE_MARKER, b"")[38::3]) == {1}
    return is_full_resolution and segments.get(_CODING_STYLE_MARKER, b"")[4:5] == b"\0"


def convert_ycbcr_to_rgb(samples: Array) -> Rgb:
    """Convert full-range uint8 (height, width, 3) YCbCr `samples`."""
    return np.asarray(Image.fromarray(samples).convert("RGB", _YCBCR_TO_RGB))


def _read_header_segments(data: bytes) -> dict[int, bytes]:
    """Return the header segments of a JPEG or JPEG 2000 codestream by marker; empty for a JP2 container."""
    segments, offset = {}, 2
    while offset + 4 <= len(data) and data[offset] == 0xFF and data[offset + 1] not in _DATA_MARKERS:
        end = offset + 2 + int.from_bytes(data[offset + 2 : offset + 4])
        segments[data[offset + 1]], offset = data[offset + 4 : end], end
    return segments
