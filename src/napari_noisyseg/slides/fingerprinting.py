"""Fingerprints that detect whether an image has changed since it was measured."""

import hashlib
from pathlib import Path
from stat import S_ISDIR, S_ISREG

from napari_noisyseg.slides.dicom_series import list_series_files
from napari_noisyseg.slides.formats import read_file_mode
from napari_noisyseg.slides.level import wrap_read_errors
from napari_noisyseg.slides.ome_fileset import list_fileset_files

_BLOCK_BYTES = 1 << 16
_BLOCKS_PER_FILE = 64
_MAX_SAMPLED_FILES = 64
# File browsers create these. Other hidden files are Zarr metadata.
_IGNORED_PREFIXES = ("._", ".DS_Store", "Thumbs.db")


def compute_fingerprint(path: Path, *, include_mtimes: bool = True) -> str:
    """Hash the size and modification time of every file of the image at `path`, and a sample of their bytes.

    Without `include_mtimes`, a copy has the same fingerprint, and an edit outside the sample is not detected.
    """
    digest = hashlib.sha256()
    with wrap_read_errors(path.name):
        files = _list_image_files(path)
        stride = len(files) // _MAX_SAMPLED_FILES + 1
        for index, (relative_path, file) in enumerate(files):
            file_stat = file.stat()
            digest.update(repr((relative_path, file_stat.st_size, include_mtimes and file_stat.st_mtime_ns)).encode())
            if index % stride == 0:
                digest.update(_read_sample(file, file_stat.st_size))
    return digest.hexdigest()[:32]


def _list_image_files(path: Path) -> list[tuple[str, Path]]:
    """Return (relative path, path) pairs. The relative path is hashed, because it positions a Zarr chunk."""
    if S_ISDIR(read_file_mode(path)):
        return _list_directory_files(path)
    if path.suffix.lower() == ".mrxs":
        return [("", path), *_list_directory_files(path.with_suffix(""))]
    files = list_series_files(path) if path.suffix.lower() == ".dcm" else list_fileset_files(path)
    return [("", file) for file in files]


def _list_directory_files(directory: Path) -> list[tuple[str, Path]]:
    def raise_unless_missing(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError | NotADirectoryError):
            raise error

    # `rglob` would skip an unreadable directory silently.
    paths = (parent / name for parent, _, names in directory.walk(on_error=raise_unless_missing) for name in names)
    files = (path for path in paths if not path.name.startswith(_IGNORED_PREFIXES) and S_ISREG(read_file_mode(path)))
    return sorted((file.relative_to(directory).as_posix(), file) for file in files)


def _read_sample(path: Path, size: int) -> bytes:
    if size <= _BLOCK_BYTES * _BLOCKS_PER_FILE:
        return path.read_bytes()
    blocks = []
    with path.open("rb") as file:
        for index in range(_BLOCKS_PER_FILE):
            file.seek((size - _BLOCK_BYTES) * index // (_BLOCKS_PER_FILE - 1))
            blocks.append(file.read(_BLOCK_BYTES))
    return b"".join(blocks)
