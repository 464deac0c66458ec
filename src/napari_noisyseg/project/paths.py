"""File system queries that treat neither an unreadable file as missing, nor a long Windows path as invalid."""

import ntpath
from pathlib import Path, PurePath, PureWindowsPath

from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.slides.formats import read_file_mode


def is_present(path: Path) -> bool:
    """Return whether `path` exists. Unlike `Path.exists`, raise `NoisysegError` if that cannot be determined."""
    try:
        return bool(read_file_mode(path))
    except OSError as error:
        raise NoisysegError(f"{path} cannot be read: {error.strerror}.") from error


def read_if_present(path: Path) -> bytes | None:
    """Return the bytes of `path`, or None if it is missing. Raise `NoisysegError` if it is unreadable."""
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise NoisysegError(f"{path} cannot be read: {error.strerror}.") from error


def list_directory(directory: Path) -> list[Path]:
    """Return the sorted entries of `directory`, or [] if it is missing. Unlike `Path.glob`, raise if unreadable."""
    try:
        return sorted(directory.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise NoisysegError(f"{directory} cannot be read: {error.strerror}.") from error


def to_extended_path[P: PurePath](path: P) -> P:
    """Return the absolute `path` in the form that Windows does not limit to 260 characters."""
    if not isinstance(path, PureWindowsPath) or path.drive.startswith("\\\\?\\"):
        return path
    text = ntpath.normpath(path)
    return path.with_segments(f"\\\\?\\UNC{text[1:]}" if text.startswith("\\\\") else f"\\\\?\\{text}")
