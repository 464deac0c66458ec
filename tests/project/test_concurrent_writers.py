"""A save merges what another writer saved since the project was read, or is refused with nothing lost."""

import pytest
import shapely

import napari_noisyseg as ns
from napari_noisyseg.progress import run_to_completion
from napari_noisyseg.project.counting import open_count_session
from napari_noisyseg.project.execution.background import run_on_snapshot
from napari_noisyseg.project.operations import measure_image
from napari_noisyseg.project.project import Project
from napari_noisyseg.project.storage.saving import save_project
from napari_noisyseg.shapes.files import write_shapes

LEFT, RIGHT, TOP = (
    ns.Shape(shapely.box(*bounds), name=name)
    for name, bounds in {"left": (0, 0, 40, 96), "right": (50, 0, 96, 96), "top": (0, 0, 96, 20)}.items()
)


def save(project):
    run_to_completion(save_project(project, project.run_path))


def get_answers(project):
    points = (point for image in project.images for point in image.study_points)
    return [point.named for point in sorted(points, key=lambda point: point.order)]


def test_idle_count_that_closes_last_keeps_the_answers(run_stain, open_run, tmp_path):
    run_directory = run_stain(sheet=tmp_path / "sheet.csv").folder
    with open_count_session(run_directory, 12):
        ns.count_points(run_directory, lambda _: "fibrosis")
    assert get_answers(open_run()) == [2] * 12


def test_answers_of_two_counts_merge_and_the_later_save_wins_a_conflict(run_stain, open_run, tmp_path):
    run_directory = run_stain(sheet=tmp_path / "sheet.csv").folder
    with open_count_session(run_directory, 4) as later, open_count_session(run_directory, None) as earlier:
        later.record_answer(1)
        for _ in range(3):
            earlier.record_answer(2)
    assert get_answers(open_run()) == [1, 2, 2, None]


def test_run_that_finishes_during_a_count_stays(run_stain, open_run, small_images, healthy, save_image, tmp_path):
    sheet = tmp_path / "sheet.csv"
    with open_count_session(run_stain(sheet=sheet).folder, 6) as session:
        save_image(small_images / "e.png", healthy.rgb[:96, :96])
        sheet.write_text(sheet.read_text().replace("mdx", "treated") + "e,5,wt\n")
        expected = ns.run(small_images, tmp_path / "run", method="otsu", stain="masson", sheet=sheet)
        session.record_answer(2)
    sheet.unlink()
    project = open_run()
    assert project.build_tables().rows == expected.rows
    assert {row["group"] for row in project.build_tables().groups} == {"wt", "treated"}
    assert get_answers(project) == [2, *[None] * 5]


def test_shapes_merge_and_current_results_stay_current(run_stain, open_run):
    run_stain()
    project = open_run()
    project.set_shapes(project.images[0], regions=(TOP,))
    save(project)
    first, second = open_run(), open_run()
    first.set_shapes(first.images[0], regions=(LEFT,))
    first.set_shapes(first.images[1], regions=(LEFT,))
    second.set_shapes(second.images[0], regions=(TOP, RIGHT))
    for image in first.images[:2]:
        run_to_completion(measure_image(first, image))
    save(first)
    save(second)
    project = open_run()
    assert [set(image.annotations.regions) for image in project.images[:2]] == [{LEFT, RIGHT}, {LEFT}]
    assert all(map(project.is_result_current, project.images))


def test_conflicting_options_are_refused_and_drawings_survive(run_stain, open_run, contents):
    run_directory = run_stain().folder
    first, second = open_run(), open_run()
    first.update_settings(seed=1)
    save(first)
    before = contents(run_directory)
    second.update_settings(seed=2)
    second.set_shapes(second.images[0], regions=(LEFT,))
    with pytest.raises(ns.NoisysegError, match="changed the settings"):
        save(second)
    assert contents(run_directory) == before
    assert open_run().images[0].annotations.regions == (LEFT,)


def test_autosave_holds_unsaved_edits_of_both_windows_and_reverts_no_save(run_stain, open_run):
    run_directory = run_stain().folder
    first, second = open_run(), open_run()
    first.set_shapes(first.images[0], regions=(LEFT,))
    second.set_shapes(second.images[0], regions=(RIGHT,))
    save(second)
    write_shapes(run_directory / "annotations/regions/a.geojson", [RIGHT, TOP])
    assert set(open_run().images[0].annotations.regions) == {LEFT, RIGHT, TOP}


def test_unsaved_deletion_survives_an_autosave_by_an_earlier_window(run_stain, open_run):
    run_stain()
    first, earlier = open_run(), open_run()
    first.set_shapes(first.images[0], regions=(LEFT,))
    save(first)
    first.set_shapes(first.images[0], regions=())
    earlier.set_shapes(earlier.images[0], regions=(RIGHT,))
    assert open_run().images[0].annotations.regions == (RIGHT,)


def test_background_save_brings_in_new_images_and_keeps_edits(run_stain, open_run, small_images, healthy, save_image):
    run_directory = run_stain().folder
    project = open_run()
    save_image(small_images / "e.png", healthy.rgb[:96, :96])
    (small_images / "b.png").unlink()
    write_shapes(run_directory / "annotations/regions/a.geojson", [TOP])
    run_stain()
    job = run_on_snapshot(project, lambda snapshot: save_project(snapshot, run_directory))
    project.set_shapes(project.images[0], regions=(LEFT,))
    run_to_completion(job).apply_changes()
    assert [image.name for image in project.images] == ["a.png", "c.png", "d.png", "e.png"]
    assert set(project.images[0].annotations.regions) == set(open_run().images[0].annotations.regions) == {LEFT, TOP}


def test_file_edited_during_a_save_is_not_overwritten(run_stain):
    path = run_stain().folder / "annotations/regions/a.geojson"

    def edit_file(progress):
        if progress.stage == "Writing the report":
            write_shapes(path, [TOP])

    with pytest.raises(ns.NoisysegError, match="changed while it was being saved"):
        run_stain(progress=edit_file)
    assert "top" in [row["region"] for row in run_stain().rows]


def test_reopened_project_reads_a_changed_sheet(small_images, open_run, tmp_path):
    sheet, project = tmp_path / "sheet.csv", Project()
    complete_text = sheet.read_text()
    sheet.write_text(complete_text.replace("d,4", "typo,4"))
    project.add_files([small_images])
    project.load_sheet(sheet)
    assert (len(project.samples), len(project.notes)) == (3, 1)
    run_to_completion(save_project(project, tmp_path / "run"))
    assert not open_run().is_modified
    sheet.write_text(complete_text)
    project = open_run()
    assert (len(project.samples), list(project.notes), project.is_modified) == (4, [], True)
    sheet.unlink()
    assert len(open_run().samples) == 3
