import pytest
import shapely

import napari_noisyseg as ns
from napari_noisyseg.progress import run_to_completion
from napari_noisyseg.project.operations import measure_image, train_project
from napari_noisyseg.project.project import Project
from napari_noisyseg.project.storage.loading import open_project
from napari_noisyseg.shapes.shape import Shape


@pytest.fixture
def project(fields):
    """A trained project of three images. The first has a region and a result."""
    project = Project()
    project.update_settings(steps=2)
    first_image = project.add_files([fields])[0]
    project.set_shapes(first_image, regions=(Shape(shapely.box(0, 0, 90, 90), "", "corner"),))
    run_to_completion(train_project(project))
    run_to_completion(measure_image(project, first_image))
    return project


@pytest.fixture(scope="session")
def contents():
    """A function that reads a run directory's files by name, except `history/` and `state/`."""

    def read_files(root):
        names = [path.relative_to(root) for path in root.rglob("*") if path.is_file()]
        return {
            name.as_posix(): (root / name).read_bytes() for name in names if name.parts[0] not in ("history", "state")
        }

    return read_files


@pytest.fixture
def small_images(tmp_path, tissue, save_image):
    """A directory of four tiny images, beside `sheet.csv`, which puts them in two groups."""
    for index, name in enumerate("abcd"):
        save_image(tmp_path / "images" / f"{name}.png", tissue.rgb[96 * index :][:96, :96])
    (tmp_path / "sheet.csv").write_text("image,subject,group\na,1,wt\nb,2,wt\nc,3,mdx\nd,4,mdx\n")
    return tmp_path / "images"


@pytest.fixture
def run_stain(small_images, tmp_path):
    """A function that measures `small_images` into `run` by the stain rule, and returns the study."""
    return lambda **options: ns.run(small_images, tmp_path / "run", method="stain", stain="masson", **options)


@pytest.fixture
def open_run(tmp_path):
    """A function that returns a new project from the directory `run`."""
    return lambda: run_to_completion(open_project(tmp_path / "run"))[0]
