import numpy as np
import pytest
from shapely import box

import napari_noisyseg as ns
from napari_noisyseg.classes import TRICHROME_CLASSES
from napari_noisyseg.simulation.boxes import rough_boxes


@pytest.fixture(scope="module")
def section():
    """Mostly glass, which lowers the density of every tissue feature."""
    tissue = ns.sample_tissue((256, 256), glass=0, fat=0, fibre_size=16, severity=0.2)
    rgb = np.pad(tissue.rgb, ((0, 0), (0, 256), (0, 0)), constant_values=240)
    return rgb, np.pad(tissue.truth, ((0, 0), (0, 256)), constant_values=3)


def test_antn_propagates_only_distinct_added_class(section):
    rgb, truth = section[0].copy(), section[1]
    clots = np.zeros(truth.shape, bool)
    clots[20:70, 20:70] = clots[190:230, 200:240] = True
    rgb[clots] = (110, 10, 15)
    boxes = [ns.Shape(box(20, 20, 70, 70), "clot"), ns.Shape(box(110, 110, 150, 150), "plain")]
    model = ns.train(ns.annotate(rgb, boxes=boxes), classes=(*TRICHROME_CLASSES, "clot", "plain"), steps=90)
    mask = ns.segment(rgb, model).mask[:, :]
    assert np.mean(mask[190:230, 200:240] == 4) > 0.7
    assert np.mean(mask[~clots] == 4) < 0.01
    assert np.mean(mask[truth < 3] == 5) < 0.05

    source_counts = np.bincount(ns.segment(rgb, method="stain").mask[:, :][mask == 4], minlength=6)[1:]
    assert model.card.mean_transitions["stain"][3] == pytest.approx(source_counts / source_counts.sum(), abs=0.02)
    assert model.transitions(rgb)["stain"][:, 3:].max() < 1e-3


def test_rlr_flags_and_suppresses_indistinct_added_class(section):
    rgb, truth = section
    base_boxes = rough_boxes(truth, TRICHROME_CLASSES, purity=0.8, side=32)
    boxes = base_boxes + rough_boxes(truth, ["plain"], boxes_per_class=1, purity=0.7, side=24, seed=1)
    before = ns.segment(ns.annotate(rgb, boxes=base_boxes), method="rlr")
    after = ns.segment(ns.annotate(rgb, boxes=boxes), method="rlr", classes=(*TRICHROME_CLASSES, "plain"))
    assert np.mean(after.mask[:, :][truth < 3] == 4) < 0.03
    assert after.fibrosis_percent == pytest.approx(before.fibrosis_percent, abs=1)
    assert "plain looks like the rest" in after.rows[0]["flags"]
