"""Annotations follow an image's content, not its name."""

import shutil

import pytest
import shapely

import napari_noisyseg as ns
from napari_noisyseg.project.project import Project
from napari_noisyseg.shapes.files import write_shapes

EXCLUSION, OTHER_EXCLUSION = (ns.Shape(shapely.box(0, 0, 96, height), "exclude") for height in (48, 24))
RENAMES = {
    "new name": ([("a", "z")], "z.png"),
    "letter case": ([("a", "A")], "A.png"),
    "swap": ([("a", "t"), ("b", "a"), ("t", "b")], "b.png"),
    "onto another": ([("a", "b")], "b.png"),
}


def rename_files(directory, pairs):
    for old_stem, new_stem in pairs:
        (directory / f"{old_stem}.png").replace(directory / f"{new_stem}.png")


def get_exclusions(project):
    return {image.name: image.annotations.regions for image in project.images if image.annotations.regions}


@pytest.fixture
def run_directory(run_stain):
    """A run in which the user has put an exclusion for `a.png`, which no command has read yet."""
    run_directory = run_stain().folder
    write_shapes(run_directory / "annotations/regions/a.geojson", [EXCLUSION])
    return run_directory


@pytest.mark.parametrize(("pairs", "new_name"), RENAMES.values(), ids=RENAMES)
def test_exclusion_follows_a_rename(pairs, new_name, run_directory, run_stain, open_run, small_images, tmp_path):
    image = ns.annotate(small_images / "a.png", regions=[EXCLUSION])
    expected = ns.segment(image, method="stain", stain="masson").rows[0]["muscle_px"]
    rename_files(small_images, pairs)
    assert get_exclusions(open_run()) == {new_name: (EXCLUSION,)}
    for study in (ns.run(small_images, tmp_path / "second", drawn=run_directory), run_stain()):
        assert {row["image"]: row["muscle_px"] for row in study.rows}[new_name] == expected
    assert [path.stem + ".png" for path in run_directory.glob("annotations/regions/*")] == [new_name]
    assert get_exclusions(open_run()) == {new_name: (EXCLUSION,)}


@pytest.mark.parametrize(("pairs", "new_name"), RENAMES.values(), ids=RENAMES)
def test_autosave_without_a_run_follows_a_rename(pairs, new_name, small_images):
    project, reopened = Project(), Project()
    project.set_shapes(project.add_files([small_images])[0], regions=(EXCLUSION,))
    rename_files(small_images, pairs)
    reopened.add_files([small_images])
    assert get_exclusions(reopened) == {new_name: (EXCLUSION,)}


def test_file_under_the_new_name_is_read(run_directory, run_stain, open_run, small_images):
    rename_files(small_images, [("a", "z")])
    write_shapes(run_directory / "annotations/regions/z.geojson", [OTHER_EXCLUSION])
    run_stain()
    assert get_exclusions(open_run()) == {"z.png": (EXCLUSION, OTHER_EXCLUSION)}


def test_copies_inherit_shapes_and_then_diverge(run_directory, run_stain, open_run, small_images):
    shutil.copy(small_images / "a.png", small_images / "0.png")
    run_stain()
    assert get_exclusions(open_run()) == {"0.png": (EXCLUSION,), "a.png": (EXCLUSION,)}
    write_shapes(run_directory / "annotations/regions/0.geojson", [OTHER_EXCLUSION])
    rename_files(small_images, [("0", "z")])
    assert not any("identical images" in row["flags"] for row in run_stain().rows)
    assert get_exclusions(open_run()) == {"a.png": (EXCLUSION,), "z.png": (OTHER_EXCLUSION,)}
    rename_files(small_images, [("a", "y"), ("z", "x")])
    assert [row["image"] for row in run_stain().rows if "identical images" in row["flags"]] == ["x.png", "y.png"]


def test_drawings_on_replaced_content_are_flagged(run_directory, run_stain, small_images, healthy, save_image):
    save_image(small_images / "a.png", healthy.rgb[:96, :96])
    for _ in range(2):
        assert [row["image"] for row in run_stain().rows if "since it was drawn on" in row["flags"]] == ["a.png"]


def test_point_count_follows_a_rename(run_stain, open_run, small_images, tmp_path):
    ns.count_points(run_stain(sheet=tmp_path / "sheet.csv").folder, lambda _: "muscle", points=12)
    expected = [image.study_points for image in open_run().images]
    rename_files(small_images, RENAMES["swap"][0])
    run_stain(sheet=tmp_path / "sheet.csv")
    assert [image.study_points for image in open_run().images] == [expected[1], expected[0], *expected[2:]]
