import shutil
from uuid import UUID

import numpy as np
import psutil
import pytest
import tifffile

from napari_noisyseg.errors import SlideError
from napari_noisyseg.slides.discovery import find_images
from napari_noisyseg.slides.fingerprinting import compute_fingerprint
from napari_noisyseg.slides.opening import open_slide

COMPANION = "a.companion.ome"


def format_ome(body, uuid):
    return f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="{uuid}">{body}</OME>'


def write_fileset(directory, images, metadata="every file", **options):
    """Write `images`, each a dict of pixels by file name, with 0.5 µm pixels. Separate channels are blue first."""
    arrays = {name: pixels for image in images for name, pixels in image.items()}
    uuids = {name: UUID(int=index + 1).urn for index, name in enumerate([*arrays, COMPANION])}
    body = ""
    for image in images:
        height, width = next(iter(image.values())).shape[:2]
        channels = (
            [f'Name="{name}"' for name in ("Blue", "Green", "Red")] if len(image) == 3 else ['SamplesPerPixel="3"']
        )
        body += (
            f'<Image><Pixels DimensionOrder="XYCZT" Type="uint8" SizeX="{width}" SizeY="{height}" SizeC="3" SizeZ="1" '
            'SizeT="1" PhysicalSizeX="0.5" PhysicalSizeY="0.5">'
            + "".join(f"<Channel {attribute}/>" for attribute in channels)
            + "".join(
                f'<TiffData FirstC="{index}" IFD="0"><UUID FileName="{name}">{uuids[name]}</UUID></TiffData>'
                for index, name in enumerate(image)
            )
            + "</Pixels></Image>"
        )
    master = list(arrays)[-1] if metadata == "last file" else COMPANION
    if "companion" in metadata:
        (directory / COMPANION).write_text(format_ome(body, uuids[COMPANION]))
    for name, pixels in arrays.items():
        reference = f'<BinaryOnly MetadataFile="{master}" UUID="{uuids[master]}"/>'
        xml = format_ome(body if metadata == "every file" or name == master else reference, uuids[name])
        with tifffile.TiffWriter(directory / name, ome=False) as tiff:
            tiff.write(
                pixels, description=None if metadata == "companion only" else xml, metadata=None, subifds=1, **options
            )
            tiff.write(pixels[::2, ::2], subfiletype=1, metadata=None, **options)


def split_channels(rgb, stem="a"):
    return {f"{stem}_C{index}.ome.tif": rgb[..., 2 - index] for index in range(3)}


@pytest.mark.parametrize("metadata", ["every file", "last file", "companion", "companion only"])
def test_channel_files_are_one_image(tmp_path, rgb, metadata):
    write_fileset(tmp_path, [split_channels(rgb)], metadata)
    (image,) = find_images([tmp_path])
    assert image.name == (COMPANION if metadata == "companion only" else "a_C0.ome.tif")
    for path in [image.path] if metadata == "companion only" else tmp_path.iterdir():
        slide = open_slide(path)
        assert slide.microns_per_pixel == 0.5
        assert np.array_equal(slide.levels[0], rgb)
        assert np.array_equal(slide.levels[1], rgb[::2, ::2])


def test_jpeg_channel_files(tmp_path, gradient, read_pixels):
    write_fileset(tmp_path, [split_channels(gradient)], "companion", compression="jpeg", tile=(64, 64))
    assert np.abs(read_pixels(tmp_path / COMPANION) - gradient.astype(int)).mean() < 1
    assert not [file for file in psutil.Process().open_files() if tmp_path.name in file.path]


@pytest.mark.parametrize("metadata", ["every file", "last file", "companion"])
def test_images_are_listed_once(tmp_path, rgb, metadata):
    write_fileset(tmp_path, [split_channels(rgb), {"b.ome.tif": ~rgb}, {"c.ome.tif": rgb // 2}], metadata)
    images = find_images([tmp_path])
    assert [image.name for image in images] == ["a_C0.ome.tif", "b.ome.tif", "c.ome.tif"]
    for image, expected in zip(images, (rgb, ~rgb, rgb // 2), strict=True):
        slide = open_slide(image.path, scan=image.scan_index)
        assert np.array_equal(slide.levels[0], expected)
        assert slide.unread_scan_count == 0


def test_companion_file_alone_lists_its_images(tmp_path, rgb):
    write_fileset(tmp_path, [{"b.ome.tif": rgb}, {"c.ome.tif": ~rgb}], "companion")
    first, second = find_images([tmp_path / COMPANION])
    assert np.array_equal(open_slide(first.path, scan=first.scan_index).levels[0], rgb)
    assert np.array_equal(open_slide(second.path, scan=second.scan_index).levels[0], ~rgb)


@pytest.mark.parametrize("metadata", ["every file", "companion"])
def test_renamed_copy_is_a_separate_image(tmp_path, rgb, metadata):
    write_fileset(tmp_path, [{"a.ome.tif": rgb}], metadata)
    shutil.copy(tmp_path / "a.ome.tif", tmp_path / "b.ome.tif")
    write_fileset(tmp_path, [{"a.ome.tif": ~rgb}], metadata)
    assert [image.name for image in find_images([tmp_path])] == ["a.ome.tif", "b.ome.tif"]
    assert np.array_equal(open_slide(tmp_path / "b.ome.tif").levels[0], rgb)
    assert open_slide(tmp_path / "b.ome.tif").microns_per_pixel == 0.5


@pytest.mark.parametrize("metadata", ["every file", "companion"])
def test_missing_channel_file_is_named(tmp_path, rgb, metadata):
    write_fileset(tmp_path, [split_channels(rgb)], metadata)
    (tmp_path / "a_C1.ome.tif").unlink()
    (image,) = find_images([tmp_path])
    with pytest.raises(SlideError, match=r"missing: a_C1\.ome\.tif"):
        open_slide(image.path)


def test_missing_channel_file_does_not_affect_other_images(tmp_path, rgb):
    write_fileset(tmp_path, [split_channels(rgb), {"b.ome.tif": ~rgb}], "companion")
    (tmp_path / "a_C0.ome.tif").unlink()
    images = find_images([tmp_path])
    assert [image.name for image in images] == ["a_C1.ome.tif", "b.ome.tif"]
    assert np.array_equal(open_slide(images[1].path).levels[0], ~rgb)


def test_missing_companion_file_is_required_only_for_separate_channels(tmp_path, rgb):
    write_fileset(tmp_path, [split_channels(rgb), {"b.ome.tif": rgb}], "companion")
    (tmp_path / COMPANION).unlink()
    assert np.array_equal(open_slide(tmp_path / "b.ome.tif").levels[0], rgb)
    with pytest.raises(SlideError, match=f"{COMPANION} is missing"):
        open_slide(tmp_path / "a_C0.ome.tif")


@pytest.mark.parametrize(("text", "cause"), [("<OME", "not valid OME-XML"), ("<OME><Image/></OME>", "lists no TIFF")])
def test_invalid_companion_file_is_reported(tmp_path, text, cause):
    (tmp_path / COMPANION).write_text(text)
    with pytest.raises(SlideError, match=cause):
        open_slide(find_images([tmp_path])[0].path)


@pytest.mark.parametrize("name", ["a_C2.ome.tif", COMPANION])
def test_fingerprint_covers_every_file(tmp_path, rgb, name):
    write_fileset(tmp_path, [split_channels(rgb)], "companion")
    fingerprint = compute_fingerprint(tmp_path / "a_C0.ome.tif", include_mtimes=False)
    with (tmp_path / name).open("ab") as file:
        file.write(b"\n")
    assert compute_fingerprint(tmp_path / "a_C0.ome.tif", include_mtimes=False) != fingerprint
