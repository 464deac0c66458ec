import numpy as np

import napari_noisyseg as ns
from napari_noisyseg.simulation.whole_slide import write_whole_slide
from napari_noisyseg.tiling import Window


def test_seed_determines_tissue():
    first, repeated, other = (ns.sample_tissue((64, 96), seed=seed).rgb for seed in (3, 3, 4))
    assert first.shape == (64, 96, 3)
    assert (first == repeated).all()
    assert (first != other).any()


def test_fibrosis_increases_from_zero_with_severity():
    healthy, mild, severe = (ns.sample_tissue((192, 192), severity=severity) for severity in (0, 0.3, 0.9))
    assert 0 == healthy.fibrosis_percent < mild.fibrosis_percent < severe.fibrosis_percent


def test_whole_slide_segmentation_matches_truth(antn, tmp_path):
    slide = write_whole_slide(tmp_path / "slide.ome.tif", (1024, 2048))
    mask = ns.segment(tmp_path / "slide.ome.tif", antn).mask[:, :]
    assert np.mean(mask == slide.compute_truth(Window.from_shape(slide.shape))) > 0.97
