"""The unit of work of a study, local or on a cluster: measuring one image and writing its masks."""

from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from napari_noisyseg.atomic import remove_path
from napari_noisyseg.errors import RunInterruptedError, describe_error
from napari_noisyseg.parallel import disable_nested_threads
from napari_noisyseg.pipeline.segmentation import TileRunner
from napari_noisyseg.progress import Job, run_to_completion
from napari_noisyseg.project.image import ProjectImage
from napari_noisyseg.project.operations import (
    MAX_PNG_PIXELS,
    measure_image,
    write_image_overlay,
    write_masks,
    write_result,
)
from napari_noisyseg.project.project import Project
from napari_noisyseg.project.provenance import ImageResult

type TaskResult = tuple[ImageResult | None, str]
"""A result and "", or None and an error message."""


@dataclass(frozen=True, eq=False)
class ImageTask:
    project: Project
    """A copy without images, so that its pickle is small."""
    image: ProjectImage
    output_directory: Path
    """Where the masks and the result record are written."""
    pending_directory: Path
    pixel_count: int
    mask_formats: dict[str, str]
    needs_every_mask: bool
    """Whether every file in `mask_formats` is required, even if the image has a mask in another format."""
    include_score: bool
    files_digest: str

    @property
    def is_portable(self) -> bool:
        """Whether it holds only paths and no pixels, so that it can be sent to another process."""
        has_label_arrays = not all(isinstance(source, Path) for source in self.image.label_images.values())
        return not (self.image.slide or self.image.prediction or has_label_arrays)

    def run(self, tile_runner: TileRunner | None = None) -> Job[TaskResult]:
        """Measure the image, with any `tile_runner`, and write its files. Any failure becomes a message."""
        project, image, scratch = self.project, self.image, self.pending_directory / f"scratch-{uuid4().hex}"
        try:
            directory = scratch if tile_runner or self.pixel_count > MAX_PNG_PIXELS else None
            yield from measure_image(
                project, image, include_score=self.include_score, scratch_directory=directory, tile_runner=tile_runner
            )
            assert image.result is not None
            intact_masks, formats = image.result.find_intact_masks(), self.mask_formats
            if project.writes_overlays:
                yield from write_image_overlay(project, image, self.pending_directory)
            if not intact_masks or (self.needs_every_mask and not set(formats) <= set(intact_masks)):
                colours = project.mask_colours
                yield from write_masks(image, self.output_directory, formats, colours, move=scratch.exists())
            result = image.result.replace_fields(files_digest=self.files_digest)
            write_result(result, self.output_directory, image.stem)
        except RunInterruptedError:
            raise
        except Exception as error:
            image.set_error(describe_error(error).replace(str(self.output_directory), "."))
            return None, image.error
        finally:
            image.prediction = None
            if image.slide is None and image.slide_cache:
                image.slide_cache.release_slide(image.key)
                image.analyses.clear()
            remove_path(scratch)
        return result, ""


def run_in_worker(task: ImageTask) -> TaskResult:
    """Run `task` on the calling thread only, because the other cores belong to other workers."""
    with disable_nested_threads():
        return run_to_completion(task.run())
