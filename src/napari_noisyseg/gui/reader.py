"""napari's reader and sample data, and the conversion of a layer to a slide."""

__lazy_modules__ = ["napari_noisyseg.gui.layers.transforms"]

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from napari_noisyseg.arrays import Sliceable
from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.gui.layers.channels import get_image_name
from napari_noisyseg.gui.layers.transforms import get_pixel_size
from napari_noisyseg.slides.discovery import find_images, is_run_directory
from napari_noisyseg.slides.formats import is_image
from napari_noisyseg.slides.opening import create_slide_from_arrays, create_slide_from_channels, open_slide
from napari_noisyseg.slides.slide import Slide

LayerData = tuple[Any, dict[str, Any], str]
SOURCE_PATH_KEY = "noisyseg_opened"
"""In a layer's metadata: the path that the user opened."""


def create_image_layer_data(slide: Slide, levels: Sequence[Sliceable], microns_per_pixel: float | None) -> LayerData:
    """Return napari's layer tuple for the display `levels` of `slide`, scaled by `microns_per_pixel` if known."""
    size = microns_per_pixel or 1
    options = {
        "name": slide.name,
        "rgb": True,
        "multiscale": len(levels) > 1,
        "contrast_limits": (0, 255),
        "scale": (size, size),
        "units": "um" if microns_per_pixel else "pixel",
    }
    return list(levels) if len(levels) > 1 else levels[0], options, "image"


def get_reader(path: str | list[str]) -> Callable[[Any], list[LayerData]] | None:
    """Return a reader if `path` is an image, a directory of images or a run directory. It reads the first image."""
    paths = map(Path, [path] if isinstance(path, str) else path)
    return _read_layers if all(map(_is_supported, paths)) else None


def _is_supported(path: Path) -> bool:
    """An inaccessible `path` is supported, so that reading it reports the cause rather than a missing reader."""
    try:
        return is_image(path) or is_run_directory(path) or (path.is_dir() and bool(find_images([path])))
    except OSError:
        return True
    except NoisysegError as error:
        return isinstance(error.__cause__, OSError)


def _find_first_image(path: Path) -> Path:
    if not is_run_directory(path):
        return find_images([path])[0].path
    from napari_noisyseg.project.storage.run_directory import RunDirectory

    run_directory = RunDirectory(path)
    if not (images := run_directory.manifest.images):
        raise NoisysegError(f"{path} is a run directory with no images.")
    return run_directory.resolve_stored_path(images[0].path, images[0].absolute_path)


def _read_layers(path: str | list[str]) -> list[LayerData]:
    from napari_noisyseg.progress import run_to_completion
    from napari_noisyseg.slides.overview import build_display_levels

    layers = []
    for source_path in map(Path, [path] if isinstance(path, str) else path):
        slide = open_slide(_find_first_image(source_path))
        levels = run_to_completion(build_display_levels(slide))
        data, options, layer_type = create_image_layer_data(slide, levels, slide.microns_per_pixel)
        layers.append((data, options | {"metadata": {SOURCE_PATH_KEY: str(source_path.absolute())}}, layer_type))
    return layers


def create_sample_layers() -> list[LayerData]:
    """Return the generated sample image for napari's File > Open Sample."""
    from napari_noisyseg.simulation.samples import SAMPLE_PIXEL_SIZE, generate_panel_sample

    rgb = generate_panel_sample().rgb
    return [create_image_layer_data(Slide([rgb], name="Trichrome muscle"), [rgb], SAMPLE_PIXEL_SIZE)]


def create_slide_from_layers(layers: Sequence[Any]) -> Slide:
    """Wrap any plugin's image `layers`: one, or red, green and blue. The pixel size is the first's, as it is shown."""
    pyramids = [
        [layer.data[i] for i in range(len(layer.data))] if layer.multiscale else [layer.data] for layer in layers
    ]
    size = get_pixel_size(layers[0])
    if len(layers) == 1:
        return create_slide_from_arrays(pyramids[0], microns_per_pixel=size, name=str(layers[0].name))
    return create_slide_from_channels(pyramids, microns_per_pixel=size, name=get_image_name(layers[0]))
