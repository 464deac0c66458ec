"""Starts and stops a blind point count, of the current image or of the whole study."""

from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.gui.controller import Controller
from napari_noisyseg.project.counting import CountSession, ImageCountSession, StudyCountSession, sample_study_points


class PointCountController:
    def __init__(self, controller: Controller) -> None:
        self._controller, self._state = controller, controller.state

    def start_image_count(self) -> None:
        """Start a count of the current image."""
        if self._state.is_busy:
            raise NoisysegError("Points are counted on a current result. Wait for the current job to end.")
        self._set_session(ImageCountSession(self._state.project, self._state.current_image))

    def start_study_count(self, point_count: int | None = None) -> None:
        """Sample `point_count` more points across the study, or the default number, and start counting."""
        self._controller.require_idle()
        self._controller.start_project_job(
            lambda project: sample_study_points(project, point_count),
            lambda _: self._set_session(StudyCountSession(self._state.project)),
        )

    def _set_session(self, session: CountSession | None) -> None:
        self._state.point_count = session
        self._state.changed.emit()

    def stop_count(self) -> None:
        """End the current count."""
        self._set_session(None)
