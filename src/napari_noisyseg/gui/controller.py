"""The user's actions on images and the model. One job runs at a time, and updates the state when it ends."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from napari_noisyseg.arrays import Sliceable
from napari_noisyseg.errors import NoisysegError, UnknownStainError
from napari_noisyseg.gui.jobs import JobRunner, format_error, raise_error
from napari_noisyseg.gui.stain_candidates import StainCandidate, StainQuestion, compute_stain_candidates
from napari_noisyseg.gui.state import ModelSnapshot, NextAction, PanelState
from napari_noisyseg.models.model import load_model
from napari_noisyseg.pipeline.analysis import AnnotatedImage
from napari_noisyseg.pipeline.estimation import attach_estimates, create_reference_model, sample_slide
from napari_noisyseg.pipeline.preview import infer_next_metadata
from napari_noisyseg.progress import Job, Progress
from napari_noisyseg.project.execution.background import run_on_snapshot
from napari_noisyseg.project.image import ProjectImage
from napari_noisyseg.project.operations import is_large_slide, measure_image, open_for_display, train_project
from napari_noisyseg.project.project import Project
from napari_noisyseg.settings import Settings

type ProjectJob[T] = Callable[[Project], Job[T]]


def _compute_first_estimate(image: AnnotatedImage, settings: Settings) -> Job[None]:
    """Report the shipped network's mask and estimate, to display while a model trains."""
    model = yield from create_reference_model(image, settings)
    yield Progress("Estimating", 0, 1, partial=model)
    sample = yield from sample_slide(image, model, settings)
    yield Progress("Estimating", 1, 1, estimate=sample.compute_estimate())


class Controller:
    def __init__(self, state: PanelState) -> None:
        self.state = state
        # Two threads on an Apple GPU crash the process, so jobs never overlap.
        self._runner = JobRunner(
            on_failed=partial(state.set_status, is_error=True),
            on_finished=self._on_job_finished,
            on_progress=self._on_job_progress,
            is_sequential=True,
        )
        self._is_user_requested = self._writes_run_directory = False

    def run_action(self, action: Callable[..., object], *arguments: Any) -> None:
        """Call `action(*arguments)` for a widget, and show any exception as a status message."""
        state = self.state
        try:
            with state.changed.blocked():
                state.set_status("")
                state.action_starting.emit()
                action(*arguments)
        except Exception as error:
            state.set_status(format_error(error), is_error=True)
        state.changed.emit()

    def start_job[T](
        self,
        job: Job[T],
        on_done: Callable[[T], object],
        *,
        is_user_requested: bool = True,
        writes_run_directory: bool = False,
        on_error: Callable[[Exception], object] = raise_error,
    ) -> None:
        """Run `job` and pass its result to `on_done`. Do nothing while a user-requested job is running.

        Any later job preempts it unless `is_user_requested`. If `writes_run_directory`, cancelling waits for it.
        An exception in `job` is passed to `on_error`, which by default shows it as a status message.
        """
        if not self.is_user_job_running:
            if is_user_requested:
                self.state.stain_question = None
            self._is_user_requested, self._writes_run_directory = is_user_requested, writes_run_directory
            self.state.is_busy, self.state.partial_result = True, None
            self._runner.start_job(job, on_done, on_error)
            self.state.progress_reported.emit([Progress("Starting", 0, 0)])
            self.state.changed.emit()

    def start_project_job[T](self, create_job: ProjectJob[T], on_done: Callable[[T], object], **options: Any) -> None:
        """Run `create_job` on a snapshot of the project, and apply its changes. The rest is as in `start_job`."""
        job = run_on_snapshot(self.state.project, create_job)
        self.start_job(job, lambda outcome: on_done(outcome.apply_changes()), **options)

    def _start_image_job[T](
        self, image: ProjectImage, create_job: ProjectJob[T], on_done: Callable[[T], object], **options: Any
    ) -> None:
        """Like `start_project_job`, but snapshot only `image`: copying thousands would block the main thread."""
        project = self.state.project
        job = run_on_snapshot(replace(project, images=[image], unlisted_images=()), create_job)
        self.start_job(job, lambda outcome: on_done(replace(outcome, project=project).apply_changes()), **options)

    @property
    def is_user_job_running(self) -> bool:
        return self._runner.is_busy and self._is_user_requested

    def require_idle(self) -> None:
        """Raise `NoisysegError` if a job that the user requested is running."""
        if self.is_user_job_running:
            raise NoisysegError("Wait for the current job to end, or cancel it.")

    def cancel_job(self) -> None:
        """Cancel the running job and keep the previous results."""
        # A save that has begun to commit cannot be stopped, so wait for its outcome.
        self._runner.cancel_job(wait=self._writes_run_directory)
        self.state.job_cancelled.emit()
        # The error status prevents the cancelled job from restarting automatically.
        self.state.set_status("Cancelled. The last finished results are as they were.", is_error=True)
        self._on_job_finished()

    def close(self) -> None:
        """Cancel the running job without a status message."""
        self._runner.cancel_job()
        self.state.job_cancelled.emit()

    def _on_job_progress(self, records: list[Progress]) -> None:
        partials = [record.partial for record in records if record.partial is not None]
        # A study's partial masks belong to other images.
        if partials and not self._writes_run_directory:
            self.state.partial_result = partials[-1]
        if estimates := [record.estimate for record in records if record.estimate is not None]:
            self.state.estimate = estimates[-1]
        self.state.progress_reported.emit(records)

    def _on_job_finished(self) -> None:
        self.state.is_busy = self._runner.is_busy
        if not self.state.is_busy:
            self.state.partial_result = self.state.estimate = None
        self.state.changed.emit()

    def close_image(self) -> None:
        """Close the current image and release its pixels."""
        state = self.state
        self.require_idle()
        state.action_starting.emit()
        self._runner.cancel_job()
        image, state.image = state.image, None
        state.levels, state.reader, state.point_count, state.is_busy = (), None, None, False
        state.partial_result = state.estimate = state.stain_question = None
        state.image_closed.emit()
        if image:
            image.release_pixels()

    def show_image(self, image: ProjectImage) -> None:
        """Open `image`, and measure it if it is not a large slide and the model is current."""
        self.close_image()
        self.state.image, old_fingerprint = image, image.fingerprint

        def open_levels(project: Project) -> Job[list[Sliceable]]:
            levels = yield from open_for_display(project, project.get_matching_image(image))
            while not self.state.layers_cleared.wait(0.05):
                yield Progress(f"Opening {image.name}", 1, 1)
            return levels

        def on_opened(levels: list[Sliceable]) -> None:
            state, has_changed = self.state, old_fingerprint not in ("", image.fingerprint) and image.result is not None
            state.levels = levels
            if image.slide is None:
                return
            state.image_opened.emit()
            if has_changed:
                state.set_status(f"{image.name} has changed since it was measured.")
            elif state.next_action is NextAction.APPLY and not is_large_slide(image.slide):
                self.measure_current_image(is_user_requested=False)

        self._start_image_job(image, open_levels, on_opened, is_user_requested=False)

    def show_adjacent_image(self, offset: int) -> None:
        """Show the image `offset` positions after the current one, if there is one."""
        image, images = self.state.image, self.state.project.images
        if image and (index := images.index(image) + offset) in range(len(images)):
            self.show_image(images[index])

    def remove_image(self) -> None:
        """Remove the current image from the project, and show its neighbour."""
        image, project = self.state.image, self.state.project
        if image is not None:
            index = project.images.index(image)
            self.close_image()
            project.remove_image(image)
            if project.images:
                self.show_image(project.images[min(index, len(project.images) - 1)])

    def update_settings(self, **choices: Any) -> None:
        """Apply `choices` to the settings, and reopen the image if the pixel size changes."""
        state = self.state
        is_resized = choices.get("pixel_size", state.project.settings.pixel_size) != state.project.settings.pixel_size
        if is_resized:
            self.require_idle()
        previous_settings = state.project.settings
        state.project.update_settings(**choices)
        if state.project.settings != previous_settings:
            state.stain_question = None
            state.changed.emit()
        if state.image and is_resized:
            self.show_image(state.image)

    def train_model(self, *, fine_tune: bool = False) -> None:
        """Train a new model, or update the current one if `fine_tune`, then measure the current image."""
        image, annotated, live = self.state.current_image, self.state.get_image_snapshot(), self.state.project
        is_large, is_first = is_large_slide(annotated.slide), live.model is None
        previous_model = ModelSnapshot(live.model, live.training_digests, live.model_file) if live.model else None

        def run_training(project: Project) -> Job[None]:
            # If the current image is rejected, report that before the slow training.
            metadata = infer_next_metadata(annotated, project.model, project.settings)
            yield from annotated.analyse_and_check_stain(metadata, project.settings)
            if is_first and project.settings.starts_from_reference:
                yield from _compute_first_estimate(annotated, project.settings)
            initial_model = project.model if fine_tune else None
            yield from train_project(project, initial_model=initial_model, use_configured_steps=not fine_tune)
            if not is_large:
                yield from measure_image(project, project.get_matching_image(image))

        def on_trained(_: None) -> None:
            self.state.previous_model = previous_model
            self.state.model_changed.emit()
            if excluded := live.model.card.excluded_images if live.model else {}:
                name, reason = next(iter(excluded.items()))
                reason = reason if name in reason else f"{name}: {reason}"
                self.state.set_status(f"The model did not learn from {len(excluded)} of the images. {reason}")
            # On a large slide, every model but the first is only previewed on the visible window.
            if is_large and is_first:
                self.measure_current_image()

        resume_action = partial(self.train_model, fine_tune=fine_tune)
        self.start_project_job(run_training, on_trained, on_error=partial(self.ask_stain_or_raise, resume_action))

    def ask_stain_or_raise(self, resume_action: Callable[[], object], error: Exception) -> None:
        """Raise `error` unless it is an `UnknownStainError`. Then ask for the stain, and call `resume_action` later."""
        if not isinstance(error, UnknownStainError):
            raise error
        state, snapshot = self.state, self.state.project.create_snapshot()
        state.estimate = None
        images = sorted(snapshot.images, key=lambda image: state.image is None or image.key != state.image.key)

        def on_computed(result: tuple[str, list[StainCandidate]]) -> None:
            image_name, candidates = result
            state.stain_question = StainQuestion(candidates, resume_action)
            state.set_status(
                f"The colours of {image_name} fit either stain. Click the picture that highlights collagen, not cells."
            )

        self.start_job(compute_stain_candidates(snapshot, images), on_computed)

    def set_stain_and_resume(self, stain: str) -> None:
        """Set the project's `stain`, and repeat the action that needed it."""
        question, self.state.stain_question = self.state.stain_question, None
        self.update_settings(stain=stain)
        if question:
            question.resume_action()

    def measure_current_image(self, *, is_user_requested: bool = True) -> None:
        """Segment and measure the current image. `is_user_requested` is as in `start_job`."""
        image, annotated = self.state.current_image, self.state.get_image_snapshot()

        def run_measurement(project: Project) -> Job[None]:
            job, model = measure_image(project, project.get_matching_image(image)), project.model
            is_large = is_large_slide(annotated.slide)
            if is_large and model and project.schema.has_roles and not project.is_mask_current(image):
                job = attach_estimates(job, (yield from sample_slide(annotated, model, project.settings)))
            yield from job

        self._start_image_job(image, run_measurement, lambda _: None, is_user_requested=is_user_requested)

    def undo_training(self) -> None:
        """Restore the previous model. The annotations are kept, so the panel offers to train again."""
        state = self.state
        self.require_idle()
        if state.previous_model is None:
            raise NoisysegError("There is no earlier model to go back to.")
        state.project.set_model(*state.previous_model)
        self._on_model_replaced("The earlier model is back. What you drew is still there.")

    def _on_model_replaced(self, message: str) -> None:
        state = self.state
        state.previous_model = state.stain_question = None
        state.model_changed.emit()
        state.set_status(message)
        if state.is_image_ready and state.current_image.slide and not is_large_slide(state.current_image.slide):
            self.measure_current_image()

    def sync_measurement(self, *, defer: bool = False) -> None:
        """Remeasure if the regions or points have changed. `defer` frees the cores for a preview instead."""
        state, project = self.state, self.state.project
        is_blocked = state.is_busy or state.has_error or state.point_count
        if defer:
            # Measuring is cheap to restart, but segmenting is not.
            if state.is_busy and not self._is_user_requested and project.is_mask_current(state.current_image):
                self._runner.cancel_job()
                self._on_job_finished()
        elif not is_blocked and project.needs_only_remeasuring(state.current_image):
            self.measure_current_image(is_user_requested=False)

    def load_model(self, path: Path) -> None:
        """Replace the model with the one in the file `path`."""
        self.require_idle()
        self.state.project.import_model(load_model(path))
        self._on_model_replaced(f"Loaded {path.name}.")

    def save_model(self, path: Path) -> None:
        """Write the model to the file `path`."""
        if (model := self.state.project.model) is None:
            raise NoisysegError("There is no model to save yet.")
        model.save(path)
        self.state.set_status(f"Saved {path.name}.")
