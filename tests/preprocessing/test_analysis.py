import numpy as np
import shapely

import napari_noisyseg as ns
from napari_noisyseg.models.metadata import ModelMetadata
from napari_noisyseg.progress import run_to_completion
from napari_noisyseg.settings import Settings


def test_exclusion_moves_samples_but_not_white_point(tissue):
    """The panel keeps the tiles that an exclusion does not touch, and must agree with a fresh run."""
    rgb = np.pad(tissue.rgb, ((0, 0), (0, 2000), (0, 0)), "symmetric")
    rgb[:, 1024:] = rgb[:, 1024:] * 0.9
    exclusions = [ns.Shape(shapely.box(0, 0, 1024, 384), "exclude")]
    full, excluded = (
        run_to_completion(ns.annotate(rgb, regions=regions).analyse_unadapted(ModelMetadata(settings=Settings())))
        for regions in ([], exclusions)
    )
    assert min(tile.left for tile in excluded.analysis.tissue_map.sample_tiles) == 1024
    assert np.array_equal(full.analysis.colour_transform.white_point, excluded.analysis.colour_transform.white_point)


def test_analyses_with_and_without_reinhard_are_cached(tissue):
    image, stages, settings = ns.annotate(tissue.rgb), [], ns.Settings(reinhard=True)
    for _ in range(2):
        run_to_completion(
            image.analyse_and_check_stain(ModelMetadata(settings=settings), settings),
            lambda progress: stages.append(progress.stage),
        )
    assert stages.count("Sampling the tissue") == 2 * 4
