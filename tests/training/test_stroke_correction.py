import numpy as np

import napari_noisyseg as ns
from napari_noisyseg.training.dataset import TrainingDataset
from napari_noisyseg.training.stroke_correction import remove_stroke_outliers


def filter_strokes(strokes, base_labels):
    dataset = TrainingDataset(None, None, None, strokes[None], None, (), 0, (), ())
    return remove_stroke_outliers(dataset, base_labels[None]).strokes[0]


def test_only_thin_minor_overlaps_are_outliers():
    base_labels, strokes = np.ones((100, 200), np.uint8), np.zeros((100, 200), np.uint8)
    base_labels[:, 50:52] = base_labels[:, 120:132] = base_labels[80:82] = 2
    strokes[10:20, 10:190] = strokes[78:84, 60:110] = 1
    filtered = filter_strokes(strokes, base_labels)
    assert not filtered[10:20, 50:52].any()
    assert filtered[10:20, 120:132].all()
    assert filtered[10:20, 60:110].all()
    assert filtered[78:84, 60:110].all()


def test_only_deliberate_stroke_erases_collagen(antn):
    tissue = ns.sample_tissue((256, 256), severity=0.12, seed=2)
    before = ns.segment(tissue.rgb, antn)
    mask, rough = before.mask[:, :], np.zeros((256, 256), np.uint8)
    top = min(range(244), key=lambda row: abs(np.mean(mask[row : row + 12] == 2) - 0.06))
    rough[top : top + 12] = 1

    def measure_after_update(strokes):
        return ns.segment(tissue.rgb, ns.train(ns.annotate(tissue.rgb, strokes=strokes), update=antn)).fibrosis_percent

    assert measure_after_update(rough) > before.fibrosis_percent - 0.5
    assert measure_after_update(rough * (mask == 2)) < 0.7 * before.fibrosis_percent
