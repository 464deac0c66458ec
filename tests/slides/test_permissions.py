"""An unreadable file or directory is reported as such: never skipped, and never reported as missing."""

import errno
import io
import os
from pathlib import Path

import numpy as np
import pytest
import zarr

from napari_noisyseg.errors import NoisysegError, SlideError
from napari_noisyseg.shapes.files import read_shapes
from napari_noisyseg.slides.discovery import find_images, is_run_directory
from napari_noisyseg.slides.fingerprinting import compute_fingerprint
from napari_noisyseg.slides.opening import open_slide


@pytest.fixture
def make_unreadable(monkeypatch):
    """Simulate mode 000 on a directory, or 444 if `is_listable`: real permissions do not restrict root."""

    def patch_function(module, name, is_denied):
        original = getattr(module, name)

        def call_unless_denied(path, *args, **kwargs):
            if isinstance(path, str | Path) and is_denied(Path(path)):
                raise PermissionError(errno.EACCES, "Permission denied", str(path))
            return original(path, *args, **kwargs)

        monkeypatch.setattr(module, name, call_unless_denied)

    def make_unreadable(directory, *, is_listable=False):
        for module, name in [(os, "stat"), (io, "open")]:
            patch_function(module, name, lambda path: directory in path.parents)
        for name in ("listdir", "scandir"):
            patch_function(os, name, lambda path: directory in path.parents or (path == directory and not is_listable))

    return make_unreadable


@pytest.fixture
def private(tmp_path):
    for name in ("a.png", "a.ndpi", "nested/b.png"):
        (path := tmp_path / "private" / name).parent.mkdir(exist_ok=True)
        path.write_bytes(b"x")
    return tmp_path / "private"


@pytest.mark.parametrize("name", ["a.png", "nested"])
@pytest.mark.parametrize("function", [open_slide, compute_fingerprint, is_run_directory, lambda p: find_images([p])])
def test_inaccessible_path_raises_permission_message(private, make_unreadable, function, name):
    make_unreadable(private)
    with pytest.raises(NoisysegError, match=f"{name} cannot be read.*Permission denied"):
        function(private / name)


def test_unreadable_zarr_argument_raises_user_error(tmp_path, make_unreadable):
    (path := tmp_path / "a.zarr").mkdir()
    make_unreadable(path)
    with pytest.raises(NoisysegError, match="Permission denied"):
        find_images([path])


def test_inaccessible_subdirectory_is_listed_and_fails_on_opening(private, make_unreadable):
    make_unreadable(private, is_listable=True)
    images = find_images([private.parent])
    assert [image.name for image in images] == ["private/a.ndpi", "private/a.png", "private/nested"]
    with pytest.raises(SlideError, match="Permission denied"):
        open_slide(images[-1].path)


@pytest.mark.parametrize("is_listable", [False, True])
@pytest.mark.parametrize(("image_name", "directory_name"), [("a.zarr", "a.zarr/0"), ("a.mrxs", "a")])
def test_fingerprint_rejects_unreadable_data_directory(
    tmp_path, make_unreadable, image_name, directory_name, is_listable
):
    (directory := tmp_path / directory_name).mkdir(parents=True)
    for path in (directory / "data", tmp_path / "a.mrxs"):
        path.write_bytes(b"x")
    make_unreadable(directory, is_listable=is_listable)
    with pytest.raises(SlideError, match="Permission denied"):
        compute_fingerprint(tmp_path / image_name)


def test_unreadable_mrxs_data_directory_is_reported(private, make_unreadable):
    (path := private.with_suffix(".mrxs")).write_bytes(b"x")
    make_unreadable(private)
    with pytest.raises(SlideError, match=r"Permission denied.*Slidedat\.ini"):
        open_slide(path)


def test_unreadable_zarr_chunks_are_not_filled_with_white(tmp_path, rgb, write_ome_zarr, read_pixels, make_unreadable):
    path = write_ome_zarr(tmp_path / "a.ome.zarr", {"0": np.moveaxis(rgb, -1, 0)})
    make_unreadable(path / "0/c/1")
    with pytest.raises(SlideError, match="Permission denied"):
        read_pixels(path)


@pytest.mark.skipif(os.name == "nt", reason="symbolic links need privileges")
def test_inaccessible_zarr_scan_is_reported(tmp_path, rgb, write_ome_zarr):
    root = tmp_path / "a.zarr"
    zarr.open_group(root, mode="w", zarr_format=2).attrs["bioformats2raw.layout"] = 3
    write_ome_zarr(root / "0", {"0": np.moveaxis(rgb, -1, 0)}, version="0.4")
    (root / "1").symlink_to("1")  # `stat` fails on a link loop, even for root.
    with pytest.raises(SlideError, match=os.strerror(errno.ELOOP)):
        open_slide(root)


def test_ndpa_reports_unreadable_image(tmp_path, private, make_unreadable):
    (path := tmp_path / "b.ndpa").write_text("<annotations/>")
    make_unreadable(private)
    with pytest.raises(NoisysegError, match=r"a\.ndpi cannot be read: Permission denied"):
        read_shapes(path, private / "a.ndpi")
