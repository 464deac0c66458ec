"""Grouping of DICOM files into slides by series."""

from pathlib import Path


def read_series_uid(path: Path) -> str | None:
    """Return the Series Instance UID of `path`; None if it is damaged or unreadable, which opening it reports."""
    from pydicom import dcmread

    try:
        return str(dcmread(path, stop_before_pixels=True, specific_tags=["SeriesInstanceUID"]).SeriesInstanceUID)
    except Exception:
        return None


def list_series_files(path: Path) -> list[Path]:
    """List the files in the directory of `path` that belong to its series, in sorted order."""
    series_uid = read_series_uid(path)
    siblings = (file for file in sorted(path.parent.iterdir()) if file.suffix.lower() == ".dcm")
    return [file for file in siblings if read_series_uid(file) == series_uid] if series_uid else [path]
