import os
import shutil

import pytest

from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.slides.discovery import find_images
from napari_noisyseg.slides.fingerprinting import compute_fingerprint
from napari_noisyseg.slides.formats import is_image, strip_suffix


def create_files(root, *find_names):
    for name in find_names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"x")


def find_names(*paths):
    return [image.name for image in find_images(paths)]


@pytest.mark.parametrize(
    ("name", "stem"),
    [("a.ome.tif", "a"), ("M1.2.svs", "M1.2"), ("x/B.OME.ZARR", "x/B"), ("a.geojson", "a"), ("M1.2", "M1.2")],
)
def test_only_known_suffixes_are_stripped(name, stem):
    assert strip_suffix(name) == stem


def test_discovery_skips_non_images_and_sorts_naturally(tmp_path):
    create_files(tmp_path, "s10.png", "S2.TIF", "sub/1.svs", "m.mrxs", "z.ome.zarr/0/preview.png")
    create_files(tmp_path, "._s10.png", ".hidden/a.png", "notes.txt", "m/thumb.jpg", "table.zarr/a.png")
    create_files(tmp_path, "run/noisyseg.json", "run/masks/a.png")
    assert find_names(tmp_path) == ["m.mrxs", "S2.TIF", "s10.png", "sub/1.svs", "z.ome.zarr"]
    assert find_names(tmp_path / "z.ome.zarr") == ["z.ome.zarr"]
    assert not any(is_image(tmp_path / name) for name in ("sub", "table.zarr", "notes.txt"))


def test_colliding_stems_keep_their_suffix(tmp_path):
    create_files(tmp_path, "a.png", "A.bmp", "a.png.tif", "sub/a.png")
    stems = {image.name: (image.stem, image.output_stem) for image in find_images([tmp_path])}
    assert stems == {
        "A.bmp": ("A", "A.bmp"),
        "a.png": ("a", "a.png"),
        "a.png.tif": ("a.png", "a.png.tif"),
        "sub/a.png": ("sub/a", "sub/a"),
    }


def test_colliding_names_include_parents_and_duplicates_are_merged(tmp_path):
    create_files(tmp_path, "one/x/a.png", "two/x/a.png", "two/x/b.png")
    roots = tmp_path / "one/x", tmp_path / "two/x", tmp_path / "one/../two/x/b.png"
    assert find_names(*roots) == ["b.png", "one/x/a.png", "two/x/a.png"]


@pytest.mark.skipif(os.name == "nt", reason="links need privileges")
def test_symlink_cycle_is_searched_once(tmp_path):
    create_files(tmp_path, "sub/a.png")
    (tmp_path / "sub/back").symlink_to(tmp_path)
    assert find_names(tmp_path) == ["sub/a.png"]


def test_dicom_series_is_one_slide(tmp_path, write_dicom_header):
    for name, series in [("a0.dcm", b"1.10"), ("a1.dcm", b"1.10"), ("b0.dcm", b"1.11")]:
        write_dicom_header(tmp_path / name, series)
    assert find_names(tmp_path) == find_names(*sorted(tmp_path.iterdir())) == ["a0.dcm", "b0.dcm"]
    fingerprint = compute_fingerprint(tmp_path / "a0.dcm")
    (tmp_path / "b0.dcm").unlink()
    assert compute_fingerprint(tmp_path / "a0.dcm") == fingerprint
    (tmp_path / "a1.dcm").unlink()
    assert compute_fingerprint(tmp_path / "a0.dcm") != fingerprint


def test_missing_or_empty_directory_raises(tmp_path):
    with pytest.raises(NoisysegError, match="does not exist"):
        find_images([tmp_path / "missing"])
    with pytest.raises(NoisysegError, match="No images"):
        find_images([tmp_path])


@pytest.mark.parametrize(
    ("image", "file_name", "size"),
    [
        ("a.png", "a.png", 9),
        ("a.svs", "a.svs", 5_000_000),
        ("a.mrxs", "a/Data0.dat", 9),
        ("a.zarr", "a.zarr/0/0", 9),
    ],
)
def test_fingerprint_depends_on_contents_not_location(tmp_path, image, file_name, size):
    create_files(tmp_path / "original", file_name, "a.mrxs")
    (tmp_path / "original" / file_name).write_bytes(bytes(size))
    copy = shutil.copytree(tmp_path / "original", tmp_path / "copy")
    fingerprint, file_stat = compute_fingerprint(tmp_path / "original" / image), (copy / file_name).stat()
    assert compute_fingerprint(copy / image) == fingerprint
    (copy / file_name).write_bytes(bytes(size - 1) + b"!")
    os.utime(copy / file_name, ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))
    assert compute_fingerprint(copy / image) != fingerprint
