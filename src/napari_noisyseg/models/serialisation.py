"""The model file: safetensors, with the metadata as JSON. Older formats are migrated on reading."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor

from napari_noisyseg.atomic import write_atomically
from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.models.metadata import ModelMetadata
from napari_noisyseg.preprocessing.config import PreprocessingConfig
from napari_noisyseg.settings import Settings
from napari_noisyseg.stains.dyes import Dyes

MODEL_FORMAT = 3
_METADATA_KEY, _CHECKSUM_KEY = "napari-noisyseg", "sha256"
_FORMAT_1_DYES: dict[str | None, Dyes] = {
    "masson": Dyes((0.10, 0.74, 0.67), (0.80, 0.59, 0.11), (0.30, 0.16), (1, 0, -1), (0.10, 0.35), (0.66, 0.84)),
    "sirius-red": Dyes((0.25, 0.66, 0.71), (0.11, 0.90, 0.42), (0.09, 0.16), (0, 1, -1), (0.15, 0.55), (0.84, 0.90)),
}


def compute_checksum(text: str, tensors: dict[str, Tensor]) -> str:
    """Return the SHA-256 of `text` and of the names and bytes of `tensors`, which are on the CPU."""
    checksum = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        checksum.update(name.encode() + tensor.numpy().tobytes())
    return checksum.hexdigest()


def write_model_file(path: Path, metadata: ModelMetadata, tensors: dict[str, Tensor]) -> None:
    """Write `metadata`, `tensors` and a checksum of both to `path`, atomically."""
    text = json.dumps({"format": MODEL_FORMAT} | metadata.model_dump(mode="json"))
    header = {_METADATA_KEY: text, _CHECKSUM_KEY: compute_checksum(text, tensors)}
    with write_atomically(path) as partial_path:
        partial_path.write_bytes(safetensors.torch.save(tensors, header))


def read_model_file(path: str | PathLike[str]) -> tuple[ModelMetadata, dict[str, Tensor]]:
    """Return the metadata and the tensors at `path`. Call it within `wrap_model_errors`."""
    with safetensors.safe_open(path, "pt") as file:
        header = file.metadata() or {}
        fields = json.loads(header[_METADATA_KEY])
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    if (version := fields.pop("format")) > MODEL_FORMAT:
        raise NoisysegError(f"{path} has model format {version}, from a newer release. Upgrade to use it.")
    if not _is_intact(header, tensors, version):
        raise ValueError("the checksum differs")
    fields["settings"] = settings = Settings.from_stored_fields(fields["settings"])
    if version == 1:
        fields["preprocessing"] = PreprocessingConfig(
            applies_corrections=False, adapts_to_dyes=False, fixed_dyes=_FORMAT_1_DYES.get(settings.stain)
        )
    return ModelMetadata(**fields), tensors


@contextmanager
def wrap_model_errors(path: str | PathLike[str]) -> Iterator[None]:
    """Turn a failure to load the model at `path` into a `NoisysegError`."""
    try:
        yield
    except OSError as error:
        raise NoisysegError(f"The model {path} cannot be opened: {error}") from None
    except (safetensors.SafetensorError, AttributeError, KeyError, TypeError, ValueError, RuntimeError):
        raise NoisysegError(f"{path} is damaged, or is not a model saved by napari-noisyseg.") from None


def _is_intact(header: dict[str, str], tensors: dict[str, Tensor], version: int) -> bool:
    if version > 1 or _CHECKSUM_KEY in header:
        return header[_CHECKSUM_KEY] == compute_checksum(header[_METADATA_KEY], tensors)
    # Format 1 had no checksum, but a truncated copy leaves layers of zeros, which training never does.
    return all(tensor.any() for name, tensor in tensors.items() if tensor.ndim > 1 and name != "noise.head.weight")
