"""The panel's state. It is independent of Qt and napari, and signals each change to the presenters."""

from collections.abc import Callable, Sequence
from enum import Enum
from threading import Event
from typing import NamedTuple

from psygnal import Signal

from napari_noisyseg.arrays import Sliceable
from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.gui.project_cache import ProjectCache
from napari_noisyseg.gui.stain_candidates import StainQuestion
from napari_noisyseg.masks.store import MaskStore
from napari_noisyseg.models.model import Model
from napari_noisyseg.pipeline.analysis import AnnotatedImage
from napari_noisyseg.pipeline.estimation import Estimate
from napari_noisyseg.preprocessing.reader import SlideReader
from napari_noisyseg.project.counting import CountSession
from napari_noisyseg.project.image import ProjectImage
from napari_noisyseg.project.project import Project, TrainingStatus
from napari_noisyseg.project.provenance import TrainingDigests


class NextAction(Enum):
    """The suggested next action. Each value is its button's text."""

    OPEN = "Open a slide…"
    RELINK = "Find the missing image…"
    TRAIN = "Measure fibrosis"
    RETRAIN = "Measure with the changes"
    UPDATE = "Learn from the strokes"
    APPLY = "Measure with this model"
    EXPORT = "Export the results…"
    STUDY = "Measure all the images…"
    REPORT = "Open the report"


class ModelSnapshot(NamedTuple):
    """The model that the latest training replaced."""

    model: Model
    training: TrainingDigests | None
    model_file: str


_ACTION_BY_STATUS = {
    TrainingStatus.NEEDS_TRAINING: NextAction.TRAIN,
    TrainingStatus.NEEDS_RETRAINING: NextAction.RETRAIN,
    TrainingStatus.NEEDS_UPDATE: NextAction.UPDATE,
}


def _is_reported(project: Project) -> bool:
    """Return whether every measurable image has a current result that is saved in the run directory."""
    pending = (not (image.error or image.is_missing or project.is_result_current(image)) for image in project.images)
    return not (project.run_path is None or any(pending) or project.is_modified)


class PanelState:
    changed = Signal()
    action_starting = Signal()
    """Before each of the user's actions, so that a presenter can commit pending annotations."""
    image_closed = Signal()
    """The current image has been closed."""
    image_opened = Signal()
    """`image` is now ready to show."""
    image_analysed = Signal()
    model_changed = Signal()
    job_cancelled = Signal()
    progress_reported = Signal(list)
    """With the `Progress` records since the previous emission."""

    def __init__(self) -> None:
        self.project = Project()
        self.project.changed.connect(self.changed.emit)
        self.image: ProjectImage | None = None
        self.levels: Sequence[Sliceable] = ()
        """The display pyramid of the image. Empty until it is open."""
        self.layers_cleared = Event()
        """Set once the previous image's layers are cleared. The next image is not shown until then."""
        self.reader: SlideReader | None = None
        self.partial_result: Model | MaskStore | None = None
        """The model in training, or the incomplete mask."""
        self.estimate: Estimate | None = None
        """The estimate for the current image, while its result is computed."""
        self.point_count: CountSession | None = None
        """The point count in progress."""
        self.stain_question: StainQuestion | None = None
        """Set while an action waits for the user to choose the stain."""
        self.previous_model: ModelSnapshot | None = None
        self.scheduler_address = ""
        self.is_busy = False
        self.status_message, self.has_error = "", False
        self.project_cache = ProjectCache()

    def set_project(self, project: Project) -> None:
        """Replace the project, and discard the previous model."""
        self.project.changed.disconnect(self.changed.emit)
        self.project, self.previous_model = project, None
        project.changed.connect(self.changed.emit)

    @property
    def is_image_ready(self) -> bool:
        return self.image is not None and len(self.levels) > 0

    @property
    def has_unsaved_work(self) -> bool:
        """Whether the project is modified, or has annotations or a sample sheet and has never been saved."""
        project = self.project
        has_inputs = bool(project.samples) or any(image.has_annotations for image in project.images)
        return bool(project.images) and (project.is_modified or (project.run_path is None and has_inputs))

    @property
    def current_image(self) -> ProjectImage:
        if self.image is None or not self.is_image_ready:
            raise NoisysegError("The image is still opening." if self.is_busy else "Open an image first.")
        return self.image

    def get_image_snapshot(self) -> AnnotatedImage:
        """Return the current image with its current annotations, for a job to read."""
        return self.current_image.open(self.project.settings.pixel_size)

    def get_cached_result[T](self, compute: Callable[[Project], T]) -> T:
        """Return `compute(project)`, cached until the project changes."""
        return self.project_cache.get_or_compute(compute, self.project)

    @property
    def training_status(self) -> TrainingStatus | None:
        return self.get_cached_result(Project.get_training_status)

    @property
    def next_action(self) -> NextAction:
        project, image = self.project, self.image
        if image is None:
            return NextAction.OPEN
        if image.is_missing:
            return NextAction.RELINK
        if status := self.training_status:
            return _ACTION_BY_STATUS[status]
        if not (image.prediction and project.is_result_current(image)):
            return NextAction.APPLY
        if len(project.images) == 1:
            return NextAction.EXPORT
        return NextAction.REPORT if self.get_cached_result(_is_reported) else NextAction.STUDY

    def set_status(self, message: str, *, is_error: bool = False) -> None:
        """Show `message`. If `is_error`, it is highlighted and automatic measurement pauses."""
        if (message, is_error) != (self.status_message, self.has_error):
            self.status_message, self.has_error = message, is_error
            self.changed.emit()
