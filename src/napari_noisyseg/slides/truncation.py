"""Detection of incomplete copies: files of the full size that end in zeros."""

from bisect import bisect

import numpy as np

from napari_noisyseg.arrays import Array

JPEG_END_MARKER, _JPEG_SCAN_MARKER = b"\xff\xd9", b"\xff\xda"
_TRAILING_ZEROS_MESSAGE = "its last part is all zeros, as in a copy that did not finish. Copy it again"


def check_row_truncation(rows: Array) -> None:
    """Raise ValueError if the uncompressed (row, byte) array `rows` becomes zero part-way along a row.

    Black padding is accepted: it starts at a row boundary, or the previous row has it too.
    """
    if rows[-1].any():
        return
    last_index = bisect(range(len(rows)), False, key=lambda index: not rows[index].any()) - 1
    end = len(np.trim_zeros(rows[last_index], "b")) if last_index > 0 else rows.shape[1]
    previous_row_end = rows[last_index - 1, end:]
    if len(previous_row_end) > 8 and np.count_nonzero(previous_row_end) > len(previous_row_end) / 2:
        raise ValueError(_TRAILING_ZEROS_MESSAGE)


def check_tile_truncation(tiles: Array, column_count: int, edge_bytes: int) -> None:
    """Check (tile, row, byte) `tiles`. In the last of `column_count` columns, rows have `edge_bytes` of image."""
    last_index = len(tiles) - 1
    if not tiles[last_index].any():
        last_index = max(bisect(range(len(tiles)), False, key=lambda index: not tiles[index].any()) - 1, 0)
    check_row_truncation(tiles[last_index, :, : edge_bytes if (last_index + 1) % column_count == 0 else None])


def check_jpeg_truncation(data: bytes) -> None:
    """Raise ValueError if JPEG or JPEG 2000 `data` ends in zeros, which decoders would accept as pixels."""
    # An EXIF thumbnail has its own end marker, before the last scan.
    if data.endswith(bytes(64)) and data.rfind(JPEG_END_MARKER) <= data.rfind(_JPEG_SCAN_MARKER):
        raise ValueError(_TRAILING_ZEROS_MESSAGE)
