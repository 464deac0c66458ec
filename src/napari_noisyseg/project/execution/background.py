"""Running a job on a snapshot of a project, so that the user can annotate while it runs."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, fields
from typing import Any

from napari_noisyseg.progress import Job
from napari_noisyseg.project.annotation_merge import get_annotation_keys, merge_annotations
from napari_noisyseg.project.project import Project


@dataclass(frozen=True, eq=False)
class BackgroundResult[T]:
    """A job's return value, with the snapshots of `project` from before and after the job."""

    project: Project
    before: Project
    after: Project
    value: T

    def apply_changes(self) -> T:
        """Copy the job's changes to `project`, and return `value`. Edits made meanwhile stay, and make it stale."""
        project = self.project
        before, after = ({image.key: image for image in snapshot.all_images} for snapshot in (self.before, self.after))
        images, edited_images = {image.key: image for image in project.all_images}, []
        for key in images.keys() & before.keys() & after.keys():
            image, edited = images[key], copy(images[key])
            _copy_changed_fields(image, before[key], after[key])
            if (edited.annotations, edited.point_counts) != (before[key].annotations, before[key].point_counts):
                merge_annotations(edited, get_annotation_keys(before[key]), after[key])
                edited.set_load_warnings(image.annotations.load_warnings)
                image.annotations, image.point_counts = edited.annotations, edited.point_counts
                edited_images.append(image)
        _copy_changed_fields(project, self.before, self.after, exclude=("images", "unlisted_images"))
        before_keys, after_keys = ([image.key for image in side.images] for side in (self.before, self.after))
        if before_keys != after_keys or before.keys() != after.keys():
            # A save has merged another writer's images.
            keys, images = {image.key: None for image in project.images}, after | images
            removed_keys = set(before_keys) - (set(after_keys) & keys.keys())
            listed = [images[key] for key in dict.fromkeys(after_keys) | keys if key not in removed_keys]
            project.set_images(listed, [image for key, image in images.items() if key in after or key not in before])
        for image in edited_images:
            # A job that saved the project has changed the autosave's base, or `run_path`.
            project.write_autosave(image)
        project.changed.emit()
        return self.value


def _copy_changed_fields(target: Any, before: Any, after: Any, exclude: Sequence[str] = ()) -> None:
    for name in (field.name for field in fields(target)):
        if name not in exclude and getattr(after, name) is not getattr(before, name):
            setattr(target, name, getattr(after, name))


def run_on_snapshot[T](project: Project, create_job: Callable[[Project], Job[T]]) -> Job[BackgroundResult[T]]:
    """Return a job that runs `create_job` on a snapshot taken now. `project` changes only in `apply_changes`."""
    before, after = project.create_snapshot(), project.create_snapshot()

    def run_job() -> Job[BackgroundResult[T]]:
        return BackgroundResult(project, before, after, (yield from create_job(after)))

    return run_job()
