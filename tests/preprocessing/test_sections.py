"""A pixel's class depends neither on exclusions elsewhere nor on the other sections of its slide."""

import numpy as np
import pytest
import shapely

import napari_noisyseg as ns
from napari_noisyseg.inference.tiles import TileLabeller
from napari_noisyseg.preprocessing.sections import find_section_map
from napari_noisyseg.tiling import Window


@pytest.fixture(scope="module")
def sections():
    fibrotic = ns.sample_tissue((384, 384), severity=0.9, glass=0, seed=2)
    glass = np.quantile(fibrotic.rgb[fibrotic.truth == 3], 0.8, axis=0)
    neighbour = glass * (ns.sample_tissue((384, 384), severity=0, glass=0, seed=3).rgb / glass).clip(0, 1) ** 1.6
    return [image.astype(np.uint8) for image in (fibrotic.rgb, np.broadcast_to(glass, (384, 128, 3)), neighbour)]


@pytest.mark.parametrize("method", ["antn", "kmeans"])
def test_neighbouring_section_changes_no_class(sections, antn, method):
    model = antn if method == "antn" else ns.train(sections[0], method=method)
    alone, together = (ns.segment(np.hstack(parts), model).mask[:, :384] for parts in (sections[:2], sections))
    assert np.mean(alone == together) > 0.998


def test_sections_do_not_depend_on_tiling(sections, antn):
    prediction = ns.segment(np.hstack(sections), antn).prediction
    labeller = TileLabeller(antn, prediction.reader, prediction.annotations, antn.card.settings)
    assert len(prediction.reader.analysis.sections) == 2
    for tile in Window.from_shape(prediction.mask.shape).iter_tiles(328):
        assert np.mean(labeller(tile)[0] == prediction.mask.levels[0][tile.slices]) > 0.9999


@pytest.mark.parametrize("seed", range(3))
def test_exclusion_changes_no_class_outside_itself(tissue, antn, seed):
    left, top = np.random.default_rng(seed).integers(0, 120, 2)
    exclusion = ns.Shape(shapely.box(left, top, left + 260, top + 260), "exclude")
    mask = ns.segment(ns.annotate(tissue.rgb, regions=[exclusion]), antn).mask[:, :]
    assert np.count_nonzero(mask == 0) == 260**2
    assert np.array_equal(mask[mask > 0], ns.segment(tissue.rgb, antn).mask[:, :][mask > 0])


def test_clefts_and_fragments_are_not_sections():
    tissue_mask = np.zeros((500, 1200), bool)
    tissue_mask[:, :300] = tissue_mask[:, 330:630] = tissue_mask[:100, 1000:1100] = True
    assert find_section_map(tissue_mask, 1) is None
    tissue_mask[:, 800:] = True
    assert find_section_map(tissue_mask, 1)[250, [0, 629, 800, 1199]].tolist() == [0, 0, 1, 1]
