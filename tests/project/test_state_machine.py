"""No sequence of two writers' actions loses an annotation or a result, or reports a stale result as current."""

import os
import shutil
import tempfile
from collections import Counter
from contextlib import suppress
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import shapely
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from PIL import Image

import napari_noisyseg as ns
from napari_noisyseg.measurements.points import Point, PointCount
from napari_noisyseg.progress import run_to_completion
from napari_noisyseg.project.execution.background import run_on_snapshot
from napari_noisyseg.project.operations import measure_image, train_project
from napari_noisyseg.project.project import Project
from napari_noisyseg.project.provenance import compute_content_fingerprint
from napari_noisyseg.project.relinking import relink_images
from napari_noisyseg.project.storage.loading import open_project
from napari_noisyseg.project.storage.run_directory import RunDirectory
from napari_noisyseg.project.storage.saving import clear_autosaves, save_project
from napari_noisyseg.project.study import StudyPlan, run_study

TISSUE = ns.sample_tissue((96, 192), severity=0.6).rgb
FAST_SETTINGS = {"method": "lr", "sources": ["stain"], "stain": "masson"}
IMAGE_NAMES = ["a.png", "b.png"]
IMAGE_NAME, SMALL_INTEGER = st.sampled_from(IMAGE_NAMES), st.integers(0, 6)


class SimulatedCrash(BaseException):
    pass


class ProjectMachine(RuleBasedStateMachine):
    @initialize()
    def create_images(self):
        self.temporary_directory = Path(tempfile.mkdtemp())
        self.environment = patch.dict(os.environ, NOISYSEG_AUTOSAVE=str(self.temporary_directory / "autosave"))
        self.environment.start()
        self.image_directory, self.run_directory, self.move_count = (
            self.temporary_directory / "images 0",
            self.temporary_directory / "run",
            0,
        )
        self.image_directory.mkdir()
        for index, name in enumerate(IMAGE_NAMES):
            Image.fromarray(TISSUE[:, 96 * index :][:, :96]).save(self.image_directory / name)
        # An image's content is identified by the name that it had at first.
        self.file_names, self.rename_count = {name: name for name in IMAGE_NAMES}, 0
        self.content_ids = {compute_content_fingerprint(self.image_directory / name): name for name in IMAGE_NAMES}
        self.regions, self.point_totals = dict.fromkeys(IMAGE_NAMES, ()), dict.fromkeys(IMAGE_NAMES, 0)
        self.finished_outputs, self.verified_cases = set(), set()
        self.other_project, self.other_regions = None, {name: set() for name in IMAGE_NAMES}
        self.reopen_project()

    def teardown(self):
        self.environment.stop()
        shutil.rmtree(self.temporary_directory)

    def get_image(self, name, project=None):
        images = (project or self.project).images
        return next(image for image in images if self.content_ids.get(image.fingerprint, image.name) == name)

    def get_path(self, name):
        return self.image_directory / self.file_names[name]

    def are_images_present(self):
        return all(image.path.exists() for image in self.project.images)

    def run_job(self, create_job):
        return run_to_completion(run_on_snapshot(self.project, create_job)).apply_changes()

    def measure_project(self, project):
        if (yield from run_study(project, self.run_directory, StudyPlan(should_train=project.model is None))).written:
            clear_autosaves(project)

    def get_save_function(self, as_study):
        return self.measure_project if as_study else lambda project: save_project(project, self.run_directory)

    @rule()
    def reopen_project(self):
        """Discard the in-memory project, as a killed process does, and reopen it from disk."""
        try:
            self.project = run_to_completion(open_project(self.run_directory))[0]
        except ns.NoisysegError:
            self.project = Project(ns.Settings(**FAST_SETTINGS))
            self.project.add_files([self.image_directory])
        for name, regions in self.other_regions.items():
            assert regions <= set(self.get_image(name).annotations.regions)

    @precondition(lambda self: self.project.run_path)
    @rule(name=IMAGE_NAME, should_save=st.booleans())
    def draw_as_other_writer(self, name, should_save):
        """The other writer is never reopened, so it saves on top of whatever the first has done since."""
        if self.other_project is None:
            # Otherwise it would restore the first writer's unsaved edits, and later save them as its own.
            self.save_run(as_study=False)
            self.other_project = run_to_completion(open_project(self.run_directory))[0]
        image, index = self.get_image(name, self.other_project), len(self.other_regions[name])
        shape = ns.Shape(shapely.box(index, 40, index + 30, 70), "", f"other {index}")
        self.other_project.set_shapes(image, regions=(*image.annotations.regions, shape))
        self.other_regions[name].add(shape)
        if should_save:
            before = RunDirectory(self.run_directory).manifest
            run_to_completion(save_project(self.other_project, self.run_directory))
            assert self.other_project.model_id == before.model_id
            assert [image.name for image in self.other_project.images] == [record.name for record in before.images]

    @precondition(lambda self: self.project.run_path and self.are_images_present())
    @rule(should_swap=st.booleans(), uses_command=st.booleans())
    def rename_images(self, should_swap, uses_command):
        self.save_run(as_study=False)
        first, second = map(self.get_path, IMAGE_NAMES)
        self.rename_count += 1
        renamed = first.rename(first.with_name(f"renamed {self.rename_count}.png"))
        if should_swap:
            second.rename(first)
            renamed, second = renamed.rename(second), first
        self.file_names = dict(zip(IMAGE_NAMES, (renamed.name, second.name), strict=True))
        if uses_command:
            self.run_command("lr")
        else:
            self.reopen_project()
            self.save_run(as_study=True)

    @rule(name=IMAGE_NAME, offset=SMALL_INTEGER, label=st.sampled_from(["", "exclude"]), should_add=st.booleans())
    def update_regions(self, name, offset, label, should_add):
        if self.are_images_present() or self.project.run_path:
            shape = ns.Shape(
                shapely.box(8 * offset, 0, 8 * offset + 20, 30), label, "" if label else f"region {offset}"
            )
            self.regions[name] = (*self.regions[name], shape) if should_add else self.regions[name][:-1]
            image = self.get_image(name)
            others = (shape for shape in image.annotations.regions if shape in self.other_regions[name])
            self.project.set_shapes(image, regions=(*self.regions[name], *others))

    @rule(name=IMAGE_NAME)
    def add_point(self, name):
        if (image := self.get_image(name)).prediction and self.project.is_result_current(image):
            pixels = image.prediction.class_pixel_counts
            points = next((count.points for count in image.point_counts if count.pixels == pixels), ())
            self.project.set_point_count(image, PointCount(pixels, (*points, Point(50, 50, 1, 1)), image.domain_digest))
            self.point_totals[name] += 1

    @precondition(lambda self: self.are_images_present())
    @rule(seed=st.integers(0, 1), name=IMAGE_NAME)
    def train_model(self, seed, name):
        self.project.update_settings(seed=seed)
        self.run_job(train_project)
        self.measure_one_image(name)

    @precondition(lambda self: self.project.model and self.are_images_present())
    @rule(name=IMAGE_NAME)
    def measure_one_image(self, name):
        self.run_job(lambda project: measure_image(project, project.get_matching_image(self.get_image(name))))
        assert self.project.is_result_current(self.get_image(name))

    @rule(as_study=st.booleans())
    def save_run(self, as_study):
        self.run_job(self.get_save_function(as_study))

    @rule(as_study=st.booleans(), step_count=SMALL_INTEGER)
    def cancel_save(self, as_study, step_count):
        job, before = run_on_snapshot(self.project, self.get_save_function(as_study)), self.read_outputs()
        if len(list(islice(job, step_count))) < step_count:
            # The job finished before it could be cancelled.
            self.reopen_project()
        else:
            job.close()
            assert "summary.csv" not in before or self.read_outputs() == before

    @rule(as_study=st.booleans(), rename_count=st.integers(0, 25))
    def interrupt_save(self, as_study, rename_count):
        original_replace, remaining_renames = Path.replace, iter(range(rename_count))

        def replace_or_crash(source, target):
            if next(remaining_renames, None) is None:
                raise SimulatedCrash
            return original_replace(source, target)

        with patch.object(Path, "replace", replace_or_crash), suppress(SimulatedCrash):
            self.run_job(self.get_save_function(as_study))
        self.reopen_project()

    @precondition(lambda self: self.project.run_path)
    @rule(method=st.sampled_from(["lr", "otsu"]))
    def run_command(self, method):
        assert not ns.run(self.image_directory, self.run_directory, **FAST_SETTINGS | {"method": method}).failed
        self.reopen_project()

    @rule()
    def move_images(self):
        self.move_count += 1
        self.image_directory = self.image_directory.rename(self.temporary_directory / f"images {self.move_count}")
        if not self.project.run_path:
            self.reopen_project()

    @precondition(lambda self: not self.are_images_present())
    @rule(name=IMAGE_NAME)
    def relink_image(self, name):
        relink_images(self.project, self.get_image(name), self.get_path(name))
        assert self.are_images_present()

    def read_outputs(self):
        paths = [
            *self.run_directory.glob("*.csv"),
            *self.run_directory.glob("*.safetensors"),
            *self.run_directory.glob("masks/[!.]*.png"),
        ]
        return {path.name: path.read_bytes() for path in paths}

    @invariant()
    def check_annotations_survive(self):
        for name in IMAGE_NAMES:
            image = self.get_image(name)
            assert image.name == self.file_names[name]
            regions = [shape for shape in image.annotations.regions if shape not in self.other_regions[name]]
            assert Counter(regions) == Counter(self.regions[name])
            assert sum(len(count.points) for count in image.point_counts) == self.point_totals[name]

    @invariant()
    def check_results_survive(self):
        assert self.finished_outputs <= {
            path.read_bytes() for path in self.run_directory.rglob("*.*") if path.is_file()
        }
        if "summary.csv" in (outputs := self.read_outputs()):
            self.finished_outputs |= set(outputs.values())

    @invariant()
    def check_results_match_recomputation(self):
        project = self.project
        for image in filter(project.is_result_current, project.images):
            actual = [(row["region"], row["fibrosis_px"], row["model_id"]) for row in project.get_image_rows(image)]
            if (
                case := (image.version, project.model_id, image.annotations.regions, *actual)
            ) not in self.verified_cases:
                segmentation = ns.segment(
                    ns.annotate(self.image_directory / image.name, regions=image.annotations.regions), project.model
                )
                assert actual == [(row["region"], row["fibrosis_px"], row["model_id"]) for row in segmentation.rows]
                self.verified_cases.add(case)


TestProjectMachine = ProjectMachine.TestCase
TestProjectMachine.settings = settings(
    derandomize=True, deadline=None, max_examples=20, stateful_step_count=25, database=None, phases=[Phase.generate]
)
