"""The New, Open, Save and Save as actions, exports, and running a study."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Protocol

from napari_noisyseg.errors import NoisysegError, UnknownStainError
from napari_noisyseg.gui.controller import Controller, ProjectJob
from napari_noisyseg.gui.jobs import format_error, raise_error
from napari_noisyseg.progress import Job, run_to_completion
from napari_noisyseg.project.project import Project, TrainingStatus
from napari_noisyseg.project.relinking import relink_images
from napari_noisyseg.project.storage.loading import open_project
from napari_noisyseg.project.storage.run_directory import RunDirectory
from napari_noisyseg.project.storage.saving import clear_autosaves, export_result, save_project
from napari_noisyseg.project.study import Study, StudyPlan, run_study
from napari_noisyseg.report.sentences import format_result_sentences
from napari_noisyseg.slides.discovery import find_images, is_run_directory
from napari_noisyseg.slides.formats import is_image

SAVE_OPTION, DISCARD_OPTION = "Save", "Don't save"
ADD_TO_STUDY_OPTION, NEW_STUDY_OPTION = "Add to this study", "Start another"
RETRAIN_OPTION, KEEP_MODEL_OPTION = "Learn, then measure", "Keep the present model"
CLOSE_OPTION, SAVE_AS_OPTION = "Close without saving", "Save as…"


class Dialogs(Protocol):
    """Both methods return None if the user cancels."""

    def choose_option(self, question: str, options: Sequence[str]) -> str | None: ...

    def choose_run_directory(self) -> Path | None: ...


def _read_sheet(project: Project, path: Path) -> None:
    """Read the sheet at `path` or raise, and drop the choices of groups that it does not have."""
    project.load_sheet(path)
    project.refresh_sheet()


class FileController:
    def __init__(self, controller: Controller, dialogs: Dialogs) -> None:
        self._controller, self._state, self._dialogs = controller, controller.state, dialogs

    def confirm_unsaved_changes(self, on_confirmed: Callable[[], object]) -> None:
        """Offer to save a modified project, then call `on_confirmed` unless the user cancels."""
        self._controller.require_idle()
        if self._state.project.is_modified:
            self._ask_to_save(on_confirmed)
        else:
            on_confirmed()

    def confirm_close(self, on_confirmed: Callable[[], object]) -> None:
        """Offer to save before the window or the dock closes, then call `on_confirmed` unless the user cancels."""
        if not self._controller.is_user_job_running:
            self._ask_to_save(on_confirmed)
        elif self.confirm_action("The project cannot be saved until the current job ends. Close anyway?", CLOSE_OPTION):
            on_confirmed()

    def _ask_to_save(self, on_confirmed: Callable[[], object]) -> None:
        question = "Save this project's model and results first? What you drew or counted is kept either way."
        if (answer := self._dialogs.choose_option(question, (SAVE_OPTION, DISCARD_OPTION))) == SAVE_OPTION:
            self.save_project(on_saved=on_confirmed)
        elif answer == DISCARD_OPTION:
            on_confirmed()

    def create_project(self) -> None:
        """Replace the project with an empty one."""
        self.confirm_unsaved_changes(lambda: self._replace_project(Project()))

    def open_paths(self, paths: Sequence[Path]) -> None:
        """Open `paths`: images, directories of images, or one run directory."""
        self._controller.require_idle()
        if len(paths) == 1 and is_run_directory(paths[0]):
            self.confirm_unsaved_changes(lambda: self._open_run(open_project(paths[0])))
            return
        answer: str | None = ADD_TO_STUDY_OPTION
        if self._state.project.images and any(path.is_dir() and not is_image(path) for path in paths):
            find_images(paths)
            question = "Are these images part of the study that is open?"
            answer = self._dialogs.choose_option(question, (ADD_TO_STUDY_OPTION, NEW_STUDY_OPTION))
        if answer == ADD_TO_STUDY_OPTION:
            self._controller.show_image(self._state.project.add_files(paths)[0])
        elif answer == NEW_STUDY_OPTION:
            self.confirm_unsaved_changes(lambda: self._replace_project(Project(), paths))

    def _open_run(self, job: Job[tuple[Project, list[str]]], *, writes_run_directory: bool = False) -> None:
        def on_opened(result: tuple[Project, list[str]]) -> None:
            project, problems = result
            if missing_count := sum(image.is_missing for image in project.images):
                problems.append(f"{missing_count} of {len(project.images)} images are missing. Their results are kept.")
            self._replace_project(project)
            self._state.set_status(" ".join(problems))

        self._controller.start_job(job, on_opened, writes_run_directory=writes_run_directory)

    def _replace_project(self, project: Project, paths: Sequence[Path] = ()) -> None:
        if paths:
            project.add_files(paths)
        self._controller.close_image()
        self._state.set_project(project)
        if project.images:
            self._controller.show_image(project.images[0])

    def relink_missing_images(self, path: Path) -> None:
        """Set the path of the current image to `path`, and search for the other missing images relative to it."""
        self._controller.require_idle()
        image, project = self._state.image, self._state.project
        assert image is not None
        relinked_count = len(relink_images(project, image, path))
        total_count = relinked_count + sum(item.is_missing for item in project.images)
        self._controller.show_image(image)
        self._state.set_status(f"Found {relinked_count} of {total_count} missing images.")

    def save_project(self, directory: Path | None = None, on_saved: Callable[[], object] = lambda: None) -> None:
        """Save to `directory`, else to the run directory, else to one the user picks. Then call `on_saved`."""
        if root := self._resolve_run_directory(directory):
            self._start_save(root, f"Saved to {root.name}.", on_saved)

    def _start_save(self, root: Path, message: str, on_saved: Callable[[], object] = lambda: None) -> None:
        on_error = self._ask_save_as if root == self._state.project.run_path else raise_error
        self._start_write(lambda project: save_project(project, root), lambda _: message, on_saved, on_error)

    def _ask_save_as(self, error: Exception) -> None:
        """Report the `error` of a write to the project's run directory, and offer to save to another."""
        self._state.set_status(message := format_error(error), is_error=True)
        if self.confirm_action(message, SAVE_AS_OPTION):
            self.save_project_as()

    def save_project_as(self) -> None:
        """Save to a directory that the user picks."""
        if directory := self._dialogs.choose_run_directory():
            self.save_project(directory)

    def confirm_action(self, question: str, answer: str) -> bool:
        """Ask `question`, and return whether the user chose `answer` over Cancel."""
        return self._dialogs.choose_option(question, (answer,)) == answer

    def load_sample_sheet(self, path: Path) -> None:
        """Read the sheet at `path`. Each study reads it again, since images may be added or the sheet corrected."""
        self._controller.require_idle()
        project = self._state.project
        _read_sheet(project, path)
        samples = project.samples or {}
        subjects, groups = ({sample[index] for sample in samples.values()} for index in (0, 1))
        self._state.set_status(
            f"The sheet has {len(samples)} of the {len(project.images)} images: {len(subjects)} subjects in "
            f"{len(groups)} groups. {' '.join(project.sheet_notes[:2])}"
        )

    def start_study(self) -> None:
        """Measure every image that has no current result, and save. Train a model first if there is none."""
        status = self._state.project.get_training_status()
        if status in (TrainingStatus.NEEDS_RETRAINING, TrainingStatus.NEEDS_UPDATE):
            question = "The model has not learned from your latest changes. Learn from them first?"
            if (answer := self._dialogs.choose_option(question, (RETRAIN_OPTION, KEEP_MODEL_OPTION))) is None:
                return
            status = status if answer == RETRAIN_OPTION else None
        if root := self._resolve_run_directory():
            self._start_study_job(root, status)

    def _start_study_job(self, root: Path, status: TrainingStatus | None) -> None:
        """Run the study into `root`, after the training that `status` calls for."""
        sheet, scheduler = self._state.project.sheet_path, self._state.scheduler_address or None
        is_sheet_missing = sheet is not None and not sheet.exists()

        def run_plan(project: Project) -> Job[Study]:
            if sheet and not is_sheet_missing:
                _read_sheet(project, sheet)
            plan = StudyPlan(
                should_train=status is not None,
                initial_model=project.model if status is TrainingStatus.NEEDS_UPDATE else None,
                scheduler=scheduler,
            )
            study = yield from run_study(project, root, plan)
            if not study.written:
                raise NoisysegError(f"No image could be measured, so nothing was changed. {study.failed[0]['status']}")
            clear_autosaves(project)
            return study

        def format_status(study: Study) -> str:
            failed = f" {len(study.failed)} images could not be measured." if study.failed else ""
            unused = f" Not used: {'; '.join(study.notes[:3])}. The report lists all." if study.notes else ""
            headline = format_result_sentences(study.groups, study.comparisons, self._state.project.schema)[:1]
            missing = f" {sheet} is missing, so the groups are those last read from it." if is_sheet_missing else ""
            return " ".join([*headline, f"The study is in {root.name}.{missing}{failed}{unused}"])

        def on_error(error: Exception) -> None:
            project = self._state.project
            is_changed = root == project.run_path and RunDirectory(root).revision != project.saved_revision
            if is_changed and not isinstance(error, UnknownStainError):
                self._ask_save_as(error)
            else:
                self._controller.ask_stain_or_raise(partial(self._start_study_job, root, status), error)

        self._start_write(run_plan, format_status, on_error=on_error)

    def save_point_count(self) -> None:
        """Save the project after a study's point count, so that its tables and figures include the count."""
        project = self._state.project
        if (points := project.collect_study_points()) and (root := project.run_path):
            tables = project.build_tables()
            sentences = format_result_sentences(tables.groups, tables.comparisons, project.schema)
            status = " ".join([*(sentences[-1:] if points.is_finished else []), points.status_message])
            self._start_save(root, status)

    def _resolve_run_directory(self, directory: Path | None = None) -> Path | None:
        self._controller.require_idle()
        if not self._state.project.images:
            raise NoisysegError("Open an image first.")
        return directory or self._state.project.run_path or self._dialogs.choose_run_directory()

    def _start_write[T](
        self,
        create_job: ProjectJob[T],
        format_status: Callable[[T], str],
        on_done: Callable[[], object] = lambda: None,
        on_error: Callable[[Exception], object] = raise_error,
    ) -> None:
        state, model = self._state, self._state.project.model
        annotations = state.image and state.image.annotations

        def on_written(result: T) -> None:
            if state.project.model is not model:
                state.previous_model = None
                state.model_changed.emit()
            if state.image and state.image not in state.project.images:
                # The save has merged another writer's removal of the current image.
                self._replace_project(state.project)
            elif (image := state.image) and (
                # Layers that lacked another writer's merged shapes would delete them at the next edit.
                image.annotations is not annotations
                or not state.is_image_ready
                or (image.result and not image.prediction)
            ):
                self._controller.show_image(image)
            state.set_status(format_status(result))
            on_done()

        self._controller.start_project_job(create_job, on_written, writes_run_directory=True, on_error=on_error)

    def list_versions(self) -> list[str]:
        """Return the earlier versions in the project's run directory."""
        root = self._state.project.run_path
        return RunDirectory(root).list_versions() if root else []

    def restore_version(self, version: str) -> None:
        """Restore `version`. The project is saved first, so that the history gets the complete current version."""
        root = self._state.project.run_path
        assert root is not None

        def restore_and_open() -> Job[tuple[Project, list[str]]]:
            RunDirectory(root).restore_version(version)
            # No progress is yielded, so it cannot be cancelled: the panel must show the restored version.
            yield from ()
            return run_to_completion(open_project(root))

        self.save_project(on_saved=lambda: self._open_run(restore_and_open(), writes_run_directory=True))

    def create_export_job(self, path: Path) -> Job[None]:
        """Return a job that exports the current image's result to `path`."""
        return export_result(self._state.project, self._state.current_image, path)

    def export_result(self, path: Path) -> None:
        """Export the current image's result to `path`."""
        self._controller.require_idle()
        job = self.create_export_job(path)
        self._controller.start_job(job, lambda _: self._state.set_status(f"Exported {path.name}."))
