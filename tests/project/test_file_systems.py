"""Files that are open in another program or unreadable, and file systems that ignore case or limit paths."""

import builtins
import errno
import io
import os
from importlib import import_module
from pathlib import Path, PurePosixPath, PureWindowsPath

import pytest
import shapely

import napari_noisyseg as ns
from napari_noisyseg.project.paths import to_extended_path
from napari_noisyseg.project.storage.manifest import Manifest
from napari_noisyseg.project.storage.run_directory import RunDirectory
from napari_noisyseg.shapes.files import write_shapes

EXCLUSION = ns.Shape(shapely.box(0, 0, 96, 48), "exclude")


@pytest.mark.parametrize("name", ["results.xlsx", "summary.csv", "masks/d.png", "noisyseg.json"])
def test_file_that_cannot_be_replaced_changes_nothing(name, run_stain, small_images, contents, tmp_path, monkeypatch):
    run_directory = run_stain(masks=["png", "ome-zarr"]).folder
    before, original_replace, stages = contents(run_directory), Path.replace, []

    def replace_unless_open(source, target):
        if run_directory / name in (source, target):
            raise PermissionError(errno.EACCES, "Access is denied", str(source))
        return original_replace(source, target)

    (small_images / "d.png").unlink()
    options = {"method": "otsu", "stain": "masson", "masks": ["png", "ome-zarr"]}
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_unless_open)
        with pytest.raises(ns.NoisysegError, match=f"{Path(name).name} cannot be replaced"):
            ns.run(small_images, run_directory, **options)
    assert (ns.history(run_directory), contents(run_directory)) == ([], before)
    study = ns.run(small_images, run_directory, progress=lambda progress: stages.append(progress.stage), **options)
    assert (len(study.rows), study.failed, "Segmenting" in stages) == (3, [], False)


@pytest.mark.parametrize("directory_name", ["annotations", "autosave"])
def test_unreadable_annotations_are_not_read_as_none(directory_name, run_stain, open_run, monkeypatch):
    write_shapes(run_stain().folder / "annotations/regions/a.geojson", [EXCLUSION])
    project = open_run()
    project.set_shapes(project.images[1], regions=(EXCLUSION,))

    def deny_access(function):
        def call(path, *arguments, **options):
            if isinstance(path, str | Path) and directory_name in Path(path).parts[:-1]:
                raise PermissionError(errno.EACCES, "Permission denied", str(path))
            return function(path, *arguments, **options)

        return call

    with monkeypatch.context() as patch:
        for module, name in ((os, "stat"), (os, "scandir"), (io, "open")):
            patch.setattr(module, name, deny_access(getattr(module, name)))
        with pytest.raises(ns.NoisysegError, match="cannot be read: Permission denied"):
            open_run()


def test_rename_in_letter_case_on_a_disk_that_ignores_case(tmp_path, monkeypatch):
    def commit_mask(name):
        run_directory = RunDirectory(tmp_path)
        with run_directory.lock_for_writing([name]):
            files = {key: run_directory.pending_directory / key for key in (name, "noisyseg.json")}
            files[name].parent.mkdir(parents=True)
            files[name].write_text("mask")
            Manifest(written_files=list(files)).write(files["noisyseg.json"])
            run_directory.commit_files(files)

    def resolve_case(path):
        if isinstance(path, str | Path) and (parent := Path(path).parent) == tmp_path / "masks":
            names = os.listdir(parent)  # noqa: PTH208
            return next((parent / name for name in names if name.lower() == Path(path).name.lower()), path)
        return path

    def ignore_case(function):
        return lambda *arguments, **options: function(*map(resolve_case, arguments), **options)

    commit_mask("masks/Heart.png")
    with monkeypatch.context() as patch:
        for module, names in ((os, "stat lstat replace link unlink"), (io, "open"), (builtins, "open")):
            for name in names.split():
                patch.setattr(module, name, ignore_case(getattr(module, name)))
        commit_mask("masks/heart.png")
    assert [(path.name, path.read_text()) for path in (tmp_path / "masks").iterdir()] == [("heart.png", "mask")]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        (PureWindowsPath(r"C:\lab\x\..\run"), r"\\?\C:\lab\run"),
        (PureWindowsPath(r"\\server\share\run"), r"\\?\UNC\server\share\run"),
        (PureWindowsPath(r"\\?\C:\run"), r"\\?\C:\run"),
        (PurePosixPath("/lab/run"), "/lab/run"),
    ],
)
def test_extended_path_lifts_the_windows_limit(path, expected):
    assert str(to_extended_path(path)) == expected


@pytest.mark.parametrize(
    "function_name", ["image.open_slide", "operations.measure_prediction", "execution.task.write_masks"]
)
def test_unexpected_exception_becomes_the_row_of_its_image(function_name, run_stain, monkeypatch):
    module_name, _, name = f"napari_noisyseg.project.{function_name}".rpartition(".")
    original = getattr(import_module(module_name), name)

    def fail_for_one_image(subject, *arguments, **options):
        if (subject.reader.slide if name == "measure_prediction" else subject).name == "b.png":
            raise ZeroDivisionError("division by zero")
        return original(subject, *arguments, **options)

    monkeypatch.setattr(f"{module_name}.{name}", fail_for_one_image)
    study = run_stain()
    assert [(row["image"], "ZeroDivisionError" in row["status"]) for row in study.failed] == [("b.png", True)]
    assert len(study.rows) == 4
