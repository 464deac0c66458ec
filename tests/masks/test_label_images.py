import imagecodecs
import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.masks.label_images import read_label_image
from napari_noisyseg.slides.opening import open_slide

LABELS = np.random.default_rng(0).integers(0, 4, (37, 50), np.uint8)
GREY_RGB = np.dstack([LABELS] * 3)


def write_palette_image(path):
    image = Image.fromarray(LABELS)
    image.putpalette([0, 0, 0, 255, 0, 0, 0, 0, 255, 9, 9, 9])
    image.save(path)


def write_ome_zarr(path):
    group = zarr.open_group(path, mode="w")
    group.create_array("s0", data=LABELS[None, None].astype(np.int32), chunks=(1, 1, 16, 16))
    group.attrs["ome"] = {"multiscales": [{"datasets": [{"path": "s0"}]}]}


def make_pillow_writer(pixels):
    return lambda path: Image.fromarray(pixels).save(path)


def make_tiff_writer(pixels, **options):
    return lambda path: tifffile.imwrite(path, pixels, **options)


VALID_WRITERS = {
    "grey.png": make_pillow_writer(LABELS),
    "palette.PNG": write_palette_image,
    "deep.png": make_pillow_writer(LABELS.astype(np.uint16)),
    "rgb.png": make_pillow_writer(GREY_RGB),
    "deep-rgb.png": lambda path: path.write_bytes(imagecodecs.png_encode(GREY_RGB.astype(np.uint16))),
    "transparent.png": make_pillow_writer(np.dstack([np.where(GREY_RGB, GREY_RGB, 255), LABELS])),
    "grey.bmp": make_pillow_writer(LABELS),
    "palette.bmp": write_palette_image,
    "palette.tif": write_palette_image,
    "strips.tif": make_tiff_writer(LABELS.astype(">u2"), rowsperstrip=5, compression="lzw", predictor=True),
    "float.tif": make_tiff_writer(LABELS.astype(np.float32), imagej=True),
    "planar.tif": make_tiff_writer(np.stack([LABELS] * 3), photometric="rgb", planarconfig="separate", tile=(16, 16)),
    "tiles.ome.tiff": make_tiff_writer(LABELS[None, None], tile=(16, 32), compression="zlib"),
    "a.ome.zarr": write_ome_zarr,
}
INVALID_WRITERS = {
    "colours.png": (make_pillow_writer(GREY_RGB * np.uint8([1, 0, 2])), "holds colours"),
    "a.jpg": (make_pillow_writer(LABELS), "JPEG"),
    "jpeg.tif": (make_tiff_writer(LABELS, compression="jpeg"), "JPEG"),
    "large.png": (make_pillow_writer(LABELS * np.uint16(100)), "value 300"),
    "fraction.tif": (make_tiff_writer(LABELS / 2), r"value \d\.5"),
    "stack.tif": (make_tiff_writer(np.stack([LABELS] * 5)), "stack of 5"),
    "missing.png": (lambda path: None, "cannot be read"),
    "empty.zarr": (lambda path: zarr.open_group(path, mode="w"), "names no image"),
}


@pytest.mark.parametrize("name", VALID_WRITERS)
def test_all_encodings_give_same_ids(tmp_path, name):
    VALID_WRITERS[name](tmp_path / name)
    labels = read_label_image(tmp_path / name)
    assert (labels.shape, labels[:].dtype) == (LABELS.shape, np.uint8)
    assert np.array_equal(labels[3:, 17:], LABELS[3:, 17:])


@pytest.mark.parametrize("name", ["a.png", "a.bmp", "a.tif"])
def test_bilevel_image_reads_as_0_and_1(tmp_path, name):
    make_pillow_writer(LABELS > 1)(tmp_path / name)
    assert np.array_equal(read_label_image(tmp_path / name), LABELS // 2)


@pytest.mark.parametrize("name", INVALID_WRITERS)
def test_invalid_label_image_raises_with_cause(tmp_path, name):
    save, cause = INVALID_WRITERS[name]
    save(tmp_path / name)
    with pytest.raises(NoisysegError, match=f"{name}.*{cause}"):
        read_label_image(tmp_path / name)[:]


@pytest.mark.parametrize("name", ["grey.png", "grey.bmp", "float.tif"])
def test_truncated_file_raises(tmp_path, name):
    path = tmp_path / name
    VALID_WRITERS[name](path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(NoisysegError, match=name):
        read_label_image(path)


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_labels_follow_exif_orientation(tmp_path, orientation, suffix):
    (exif := Image.Exif())[274] = orientation
    Image.fromarray(GREY_RGB).save(tmp_path / "image.png", exif=exif)
    Image.fromarray(LABELS).save(tmp_path / f"labels{suffix}", exif=exif)
    oriented = open_slide(tmp_path / "image.png").levels[0][:, :][..., 0]
    assert np.array_equal(read_label_image(tmp_path / f"labels{suffix}")[:], oriented)
    assert not np.array_equal(oriented, LABELS)
