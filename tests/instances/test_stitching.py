import numpy as np
import pytest
from scipy import ndimage

from napari_noisyseg.instances.instances import Instance, Instances
from napari_noisyseg.instances.stitching import stitch_instances
from napari_noisyseg.tiling import Window

GRID = Window(0, 0, 90, 120)


def generate_objects(rng):
    """Return irregular blobs, and their label image."""
    labels, _ = ndimage.label(ndimage.gaussian_filter(rng.normal(size=GRID.shape), 2) > 0.1)
    boxes = [Window(y.start, x.start, y.stop, x.stop) for y, x in ndimage.find_objects(labels)]
    return [Instance("fat", box, labels[box.slices] == index) for index, box in enumerate(boxes, 1)], labels


def stitch_tiles(objects, tiles):
    """Each tile reports every object that touches it, as a detector does."""
    return stitch_instances(
        {tile: Instances(tuple(item for item in objects if item.box.clip_to(tile).area), "digest") for tile in tiles}
    )


@pytest.mark.parametrize("seed", range(5))
def test_ids_do_not_depend_on_tile_size_or_order(seed):
    rng = np.random.default_rng(seed)
    objects, _ = generate_objects(rng)
    tiles = list(GRID.iter_tiles(int(rng.integers(7, 50))))
    expected = stitch_tiles(objects, [GRID])
    rng.shuffle(tiles)
    rng.shuffle(objects)
    actual = stitch_tiles(objects, tiles)
    np.testing.assert_equal(actual.table, expected.table)
    assert np.array_equal(actual.rasterise_labels(GRID), expected.rasterise_labels(GRID))


@pytest.mark.parametrize("seed", range(5))
def test_objects_across_tile_borders_are_whole_and_counted_once(seed):
    objects, source_labels = generate_objects(np.random.default_rng(seed))
    instances = stitch_tiles(objects, GRID.iter_tiles(16))
    labels, table = instances.rasterise_labels(GRID), instances.table
    assert labels.dtype == np.uint32
    assert np.array_equal(labels > 0, source_labels > 0)
    assert table["id"].tolist() == list(range(1, source_labels.max() + 1))
    assert np.array_equal(table["area"], np.bincount(labels.ravel())[1:])
    centroids = np.column_stack([table["centroid_row"], table["centroid_column"]])
    np.testing.assert_allclose(centroids - 0.5, ndimage.center_of_mass(labels > 0, labels, table["id"]))
    boxes = np.column_stack([table[name] for name in Window._fields])
    assert boxes.tolist() == [[y.start, x.start, y.stop, x.stop] for y, x in ndimage.find_objects(labels)]
    assert np.array_equal(instances.rasterise_labels(Window(20, 30, 55, 70)), labels[20:55, 30:70])


@pytest.mark.parametrize(("left", "expected"), [(6, [True, False]), (8, [False, True]), (9, [False, True])])
def test_object_belongs_to_tile_of_its_centroid(left, expected):
    instance = Instance("fat", Window(2, left, 5, left + 4), np.ones((3, 4), bool))
    assert [instance.is_owned_by(tile) for tile in Window(0, 0, 10, 20).iter_tiles(10)] == expected


def test_tiles_with_different_provenance_are_rejected():
    with pytest.raises(ValueError, match="provenance"):
        stitch_instances({Window(0, 0, 5, 5): Instances((), "a"), Window(0, 5, 5, 10): Instances((), "b")})
