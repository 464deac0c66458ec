import numpy as np
import pytest
from shapely import affinity, box

import napari_noisyseg as ns
from napari_noisyseg import Shape
from napari_noisyseg.classes import TRICHROME_CLASSES
from napari_noisyseg.labels.annotations import Annotations
from napari_noisyseg.simulation.boxes import rough_boxes
from napari_noisyseg.tiling import Window


def test_smaller_box_has_priority_and_rest_is_unlabelled_or_outside():
    annotations = Annotations(boxes=(Shape(box(1, 0, 2, 1), "Fibrosis"), Shape(box(-5, 0, 3, 1), "muscle")))
    assert annotations.rasterise_boxes(Window(0, 0, 1, 4), 1, ns.Settings()).tolist() == [[1, 2, 1, 0]]
    assert annotations.rasterise_boxes(Window(0, 0, 1, 4), 1, ns.Settings(outside="other")).tolist() == [[1, 2, 1, 3]]


@pytest.mark.parametrize("method", ["rlr", "rslr"])
def test_rough_rotated_boxes_give_accurate_mask(tissue, method):
    boxes = [
        Shape(affinity.rotate(shape.geometry, 20), shape.label)
        for shape in rough_boxes(tissue.truth, TRICHROME_CLASSES, side=40)
    ]
    mask = ns.segment(ns.annotate(tissue.rgb, boxes=boxes), method=method).mask[:, :]
    assert np.mean(mask == tissue.truth) >= 0.94


def test_classes_may_be_boxed_on_different_images(make_flat_image):
    images = [
        ns.annotate(make_flat_image(np.full((64, 64), class_id)), boxes=[Shape(box(-9, -9, 40, 40), name)])
        for class_id, name in enumerate("ab", 1)
    ]
    model = ns.train(images, method="lr", classes=["a", "b"])
    labels = np.repeat([[1, 2]], 32, 1).repeat(64, 0)
    assert (ns.segment(make_flat_image(labels), model).mask[:, :] == labels).all()


def test_enclosing_boxes_clip_only_where_they_are_given(make_flat_image):
    labels = np.ones((128, 128), int)
    labels[20:60, 20:60] = labels[110:114, 110:114] = 2
    image = ns.annotate(make_flat_image(labels), boxes=[Shape(box(10, 10, 70, 70), "spot")])
    model = ns.train(image, method="rlr", classes=["skin", "spot"], outside="skin", features="colour")
    assert ns.segment(image, model).rows[0]["spot_px"] == 1600
    assert ns.segment(make_flat_image(labels), model).rows[0]["spot_px"] == 1616


def test_clefts_within_an_enclosing_box_are_not_tissue(antn, tissue):
    image = ns.annotate(tissue.rgb, boxes=[Shape(box(0, 0, 384, 200), "fibrosis")])
    clipped, unclipped = ns.segment(image, antn, outside="muscle").mask[:, :], ns.segment(tissue.rgb, antn).mask[:, :]
    assert (clipped[:200] == unclipped[:200]).all()
    assert (clipped[200:] == 1).all()


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        (Shape(box(0, 0, 50, 50)), "has no class"),
        (Shape(box(0, 0, 50, 50), "nerve"), "not one of the classes"),
        (Shape(box(0, 0, 50, 50), "muscle"), "Nothing is labelled fibrosis or other"),
        (Shape(box(900, 0, 950, 50), "muscle"), "off the image"),
    ],
)
def test_insufficient_boxes_raise_actionable_error(tissue, shape, message):
    with pytest.raises(ns.NoisysegError, match=message):
        ns.train(ns.annotate(tissue.rgb, boxes=[shape]), method="rlr")


def test_few_boxes_separate_fat_from_clefts_and_glass():
    sample = ns.sample_tissue((768, 768), fat=0.2, glass=0.3, seed=0)
    truth, classes = np.where(sample.fat, 4, sample.truth), (*TRICHROME_CLASSES, "fat")
    boxes = rough_boxes(truth, ("", "", "other", "fat"), purity=0.75, side=48)
    mask = ns.segment(ns.annotate(sample.rgb, boxes=boxes), classes=classes, steps=200).mask[:, :]
    assert np.mean(mask[truth == 4] == 4) > 0.8
    assert np.mean(mask[truth == 3] == 4) < 0.1
