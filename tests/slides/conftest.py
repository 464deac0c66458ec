import numpy as np
import pytest
import zarr
from pydicom import Dataset, FileMetaDataset

from napari_noisyseg.slides.opening import open_slide


@pytest.fixture
def rgb():
    """Random noise, so that any misplaced pixel is detected."""
    return np.random.default_rng(0).integers(0, 256, (70, 90, 3), np.uint8)


@pytest.fixture
def gradient():
    """Colour gradients, which JPEG compresses with little error."""
    y, x = np.mgrid[:192, :256]
    return np.dstack([x, y + 30, 255 - (x + y) // 2]).astype(np.uint8)


@pytest.fixture
def read_pixels():
    return lambda path: open_slide(path).levels[0][:, :]


@pytest.fixture
def write_ome_zarr():
    def write(path, levels, *, axes="cyx", version="0.5", size=0.5, unit="micrometer"):
        """`levels` maps each level's path to its array. Each declares twice the scale of the one before."""
        group = zarr.open_group(path, mode="w", zarr_format=3 if version == "0.5" else 2)
        datasets = []
        for index, (name, array) in enumerate(levels.items()):
            chunks = [32 if axis in "yx" else 1 for axis in axes]
            group.create_array(name, shape=array.shape, dtype=array.dtype, chunks=chunks)[:] = array
            scale = [size * 2**index if axis in "yx" else 1 for axis in axes]
            datasets.append({"path": name, "coordinateTransformations": [{"type": "scale", "scale": scale}]})
        axis_types = {"c": {"type": "channel"}, "t": {"type": "time"}}
        axis_metadata = [{"name": axis, **axis_types.get(axis, {"type": "space", "unit": unit})} for axis in axes]
        metadata = {"version": version, "multiscales": [{"axes": axis_metadata, "datasets": datasets}]}
        group.attrs.update({"ome": metadata} if version == "0.5" else metadata)
        return path

    return write


@pytest.fixture
def write_dicom_header():
    def write(path, series):
        """Write only the UID `series`, preceded by a reference to another series."""
        header, referenced = Dataset(), Dataset()
        header.SOPClassUID, header.SOPInstanceUID = "1.2.840.10008.5.1.4.1.1.77.1.6", "1.2"
        header.SeriesInstanceUID, referenced.SeriesInstanceUID = series.decode(), "9.99"
        header.ReferencedSeriesSequence = [referenced]
        header.file_meta = FileMetaDataset()
        header.file_meta.TransferSyntaxUID = "1.2.840.10008.1.2.1"
        header.save_as(path, enforce_file_format=True)

    return write
