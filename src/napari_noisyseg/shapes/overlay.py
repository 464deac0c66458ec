"""The ROIs inside an ImageJ TIFF. Every TIFF is checked for them, so this module does not import shapely."""

from pathlib import Path

from tifffile import TiffFile


def read_tiff_rois(path: Path) -> list[bytes]:
    """Return the encoded ROIs of the overlay and the selection that ImageJ saved in the TIFF `path`."""
    with TiffFile(path) as tiff:
        metadata = tiff.pages.first.tags.valueof("IJMetadata") or {}
    entries = [metadata.get(key, []) for key in ("Overlays", "ROI")]
    return [bytes(roi) for entry in entries for roi in (entry if isinstance(entry, list | tuple) else [entry])]
