"""Detection of image files and their formats."""

from importlib import import_module
from pathlib import Path
from stat import S_ISDIR, S_ISREG
from types import ModuleType

IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".bmp"),
    *(".ome.tif", ".ome.tiff", ".ome.btf", ".tif", ".tiff", ".btf", ".svs", ".qptiff", ".avs"),
    *(".companion.ome", ".ome"),
    *(".ndpi", ".mrxs", ".scn", ".bif", ".dcm", ".czi", ".lif", ".nd2"),
    *(".ome.zarr", ".zarr"),
)
UNSUPPORTED_SUFFIXES = (
    *(".vsi", ".oib", ".oif", ".oir", ".zvi", ".lsm", ".lof", ".xlef", ".ims", ".vms", ".vmu", ".ndpis"),
    *(".isyntax", ".kfb", ".sdpc", ".svslide", ".jp2", ".jxr", ".heic", ".webp"),
)
"""Microscope and camera formats without a reader. They are discovered, so that each is reported in a row."""
_SHAPE_SUFFIXES = (".geojson", ".json", ".xml", ".roi", ".zip", ".ndpa")
_KNOWN_SUFFIXES = sorted((*IMAGE_SUFFIXES, *UNSUPPORTED_SUFFIXES, *_SHAPE_SUFFIXES), key=len, reverse=True)
# An MRXS file begins as a JPEG of the overview, and an NDPI over 4 GB is not a valid TIFF.
_SCANNER_SUFFIXES = (".mrxs", ".ndpi", ".dcm")
_JPEG_2000_SIGNATURE = b"\0\0\0\x0cjP  "
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_SIGNATURES = {
    "png": (b"\x89PNG",),
    "jpeg": (b"\xff\xd8\xff",),
    "bmp": (b"BM",),
    "tiff": TIFF_SIGNATURES,
    "czi": (b"ZISRAWFILE",),
    "lif": (b"\x70\0\0\0",),
    "nd2": (b"\xda\xce\xbe\x0a",),
}
# The reader of any other format is the module of the same name.
_READER_MODULES = dict.fromkeys(("png", "jpeg", "bmp"), "bitmap") | {"zarr": "ome_zarr", "lif": "leica", "nd2": "nikon"}


def strip_suffix(name: str) -> str:
    """Remove a known suffix from `name`: `a.ome.tif` gives `a`, `M1.2.svs` gives `M1.2`, and `M1.2` is unchanged."""
    return next((name[: -len(suffix)] for suffix in _KNOWN_SUFFIXES if name.lower().endswith(suffix)), name)


def is_image(path: Path) -> bool:
    """Classify `path` by name, so that a damaged image is reported on opening. Raise OSError if it is inaccessible."""
    name = path.name.lower()
    if not S_ISDIR(read_file_mode(path)):
        return name.endswith(IMAGE_SUFFIXES + UNSUPPORTED_SUFFIXES) and not name.endswith(".zarr")
    if name.endswith(".ome.zarr"):
        return True
    metadata_paths = [path / "zarr.json", path / ".zattrs"] if name.endswith(".zarr") else []
    texts = (file.read_bytes() for file in metadata_paths if S_ISREG(read_file_mode(file)))
    return any(b'"multiscales"' in text or b'"bioformats2raw.layout"' in text for text in texts)


def read_file_mode(path: Path) -> int:
    """Return the `st_mode` of `path`, or 0 if it is missing. Unlike `Path.exists`, raise if it is unreadable."""
    try:
        return path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0


def import_reader(file_format: str) -> ModuleType:
    """Import the module whose `read_scan` reads `file_format`. Importing all readers would take seconds."""
    return import_module(f"napari_noisyseg.slides.{_READER_MODULES.get(file_format, file_format)}")


def detect_format(path: Path) -> str:
    """Return the format of `path`, from its signature where possible, because files get renamed."""
    if S_ISDIR(read_file_mode(path)):
        if not is_image(path):
            next(path.iterdir(), None)  # Raises OSError if the directory is unreadable.
            raise ValueError("it is a folder, and not an OME-Zarr image")
        return "zarr"
    if path.suffix.lower() in UNSUPPORTED_SUFFIXES:
        raise ValueError(f"there is no reader for {path.suffix.lower()} files. Export it as OME-TIFF or TIFF")
    with path.open("rb") as file:
        header = file.read(132)
    if header.startswith(_JPEG_2000_SIGNATURE):
        raise ValueError("it is JPEG 2000, as the oldest ND2 files are. Export it as TIFF")
    if not header:
        raise ValueError("the file is empty")
    if path.suffix.lower() in _SCANNER_SUFFIXES or header[128:] == b"DICM":
        return "scanner"
    for file_format, signatures in _SIGNATURES.items():
        if header.startswith(signatures):
            return file_format
    if path.suffix.lower() == ".ome":
        return "tiff"  # A companion file has the metadata of the TIFFs that it lists.
    raise ValueError("it is damaged, or not in a known image format")
