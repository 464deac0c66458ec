import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from shapely import box

import napari_noisyseg as ns
from napari_noisyseg.classes import TRICHROME_CLASSES, ClassSchema
from napari_noisyseg.inference.tiles import TileLabeller
from napari_noisyseg.instances.stitching import stitch_instances
from napari_noisyseg.masks.pyramid import MASK_TILE_SIZE
from napari_noisyseg.simulation.boxes import rough_boxes
from napari_noisyseg.tiling import Window

FAT_CLASSES, BLOOD_CLASSES = (*TRICHROME_CLASSES, "fat"), (*TRICHROME_CLASSES, "blood")
GLASS, RED_CELL, MEMBRANE = (240, 240, 240), (170, 12, 35), (190, 170, 205)
ROWS, COLUMNS = np.indices((384, 384))


def make_disc(row, column, radius):
    return np.hypot(ROWS - row, COLUMNS - column) < radius


def paint_regions(rgb, *regions):
    rgb = rgb.astype(np.float32)
    for region, colour in regions:
        alpha = gaussian_filter(region.astype(np.float32), 0.7)[..., None]
        rgb += alpha * (colour - rgb)
    return rgb.round().astype(np.uint8)


def make_box(row, column, half_width, label):
    return ns.Shape(box(column - half_width, row - half_width, column + half_width, row + half_width), label)


ANGLES = np.arctan2(ROWS - 290, COLUMNS - 90)
FAT_REGIONS = {
    "a droplet": make_disc(60, 60, 9),
    "a cell": make_disc(80, 170, 40),
    "two cells with a torn membrane": make_disc(200, 250, 35) | make_disc(200, 310, 35),
    "a cell that the edge cuts": make_disc(180, 5, 36),
}
NON_FAT_REGIONS = {
    "a cleft": (abs(ROWS - 0.2 * COLUMNS - 250) < 9) & (COLUMNS > 170),
    "a wrinkled lumen": make_disc(290, 90, 32 + 7 * np.sin(7 * ANGLES)),
    "the glass in a corner": COLUMNS - ROWS > 290,
}


@pytest.fixture(scope="module")
def muscle():
    return ns.sample_tissue((384, 384), fat=0, glass=0, severity=0.3, seed=2)


@pytest.fixture(scope="module")
def holes(muscle):
    clear = np.any([*FAT_REGIONS.values(), *NON_FAT_REGIONS.values()], 0)
    membrane = (abs(COLUMNS - 280) < 1) & (abs(ROWS - 200) < 20) & (abs(ROWS - 203) > 2)
    return paint_regions(muscle.rgb, (clear, GLASS), (membrane, MEMBRANE))


@pytest.fixture(scope="module")
def vessel(muscle):
    """A lumen with red cells in it, and their mask."""
    rng = np.random.default_rng(0)
    centres = np.mgrid[150:235:11, 150:235:11].reshape(2, -1).T + rng.uniform(-2, 2, (64, 2))
    cells = np.any([make_disc(*centre, 4) for centre in centres], 0) & make_disc(190, 190, 44)
    return paint_regions(muscle.rgb, (make_disc(190, 190, 52), GLASS), (cells, RED_CELL)), cells


def test_built_in_classes_require_trichrome_roles():
    schema = ClassSchema.from_names(["liver", "fibrosis", "other", "Blood", "nerve", "FAT"])
    assert schema.built_in_classes == ("Blood", "FAT")
    assert ClassSchema.from_names(["skin", "fat"]).built_in_classes == ()


def test_fat_is_separated_from_other_clear_space(holes):
    mask = ns.segment(holes, method="stain", classes=FAT_CLASSES).mask[:, :]
    for name, region in FAT_REGIONS.items():
        assert np.mean(mask[region] == 4) > 0.8, name
    for name, region in NON_FAT_REGIONS.items():
        assert np.mean(mask[region] == 4) < 0.02, name


@pytest.mark.parametrize("method", ["antn", "rlr", "otsu"])
def test_fat_replaces_only_other(holes, muscle, method):
    image = ns.annotate(
        holes, boxes=[*rough_boxes(muscle.truth, TRICHROME_CLASSES[:2]), make_box(20, 364, 15, "other")]
    )
    image, options = image if method == "rlr" else holes, {"method": method, "steps": 2}
    baseline = ns.segment(image, **options).mask[:, :]
    mask = ns.segment(image, classes=(*TRICHROME_CLASSES, "Fat"), **options).mask[:, :]
    assert np.array_equal(np.minimum(mask, 3), baseline)
    assert np.mean(mask[FAT_REGIONS["a cell"] & (baseline == 3)] == 4) > 0.9


def test_small_hole_is_fat_in_liver_but_not_in_muscle(holes):
    for organ, expected in (("liver", 4), ("muscle", 3)):
        mask = ns.segment(holes, method="stain", classes=(organ, *FAT_CLASSES[1:]), pixel_size=0.5).mask
        assert (mask[:, :][60, 60], mask[:, :][80, 170]) == (expected, 4)


def test_fat_and_blood_do_not_depend_on_the_tile(holes, vessel):
    rgb = np.hstack([holes, vessel[0], holes[::-1]])
    model = ns.train(rgb, method="stain", classes=(*BLOOD_CLASSES, "fat"))
    result = ns.segment(rgb, model)
    labeller = TileLabeller(model, result.prediction.reader, result.prediction.annotations, model.card.settings)
    assert {4, 5} <= set(np.unique(result.mask[:, :]))
    for tile in Window.from_shape(rgb.shape).iter_tiles(193):
        assert np.array_equal(labeller(tile)[0], result.mask[tile.slices])


def test_stitched_fat_cells_do_not_depend_on_tile_size(holes):
    result = ns.segment(holes, method="stain", classes=FAT_CLASSES)
    reader, labels = result.prediction.reader, np.full(holes.shape[:2], 3, np.uint8)
    detector = result.model.card.create_detector(reader, result.prediction.annotations)
    rgb_window = reader.grid.expand(detector.margin)
    rgb = reader.read_window(rgb_window)

    def detect_cells(tile_size):
        tiles = reader.grid.iter_tiles(tile_size)
        return stitch_instances({t: detector.update_labels(labels[t.slices], t, rgb, rgb_window) for t in tiles})

    expected, tiled = detect_cells(384), detect_cells(171)
    np.testing.assert_equal(tiled.table, expected.table)
    ids = tiled.rasterise_labels(reader.grid)
    assert np.array_equal(ids > 0, labels == 4)
    # Each cell is one object, however many seeds it has, and the two that share a membrane stay apart.
    centres = [(60, 60), (80, 170), (200, 250), (200, 310), (180, 5)]
    assert len({ids[centre] for centre in centres} - {0}) == len(centres)
    assert len(np.unique(ids[make_disc(80, 170, 38)])) == 1
    assert np.sum(np.hypot(tiled.table["centroid_row"] - 80, tiled.table["centroid_column"] - 170) < 30) == 1


def test_fat_is_detected_where_overview_shows_only_glass(holes):
    rgb = np.full((384, 4 * MASK_TILE_SIZE, 3), 240, np.uint8)
    rgb[:, :384], coarse = holes, rgb[::4, ::4].copy()
    coarse[:, :96] = holes[::4, ::4]
    rgb[:, -384:] = paint_regions(rgb[:, -384:], (make_disc(190, 190, 41) & ~make_disc(190, 190, 39), MEMBRANE))
    result = ns.segment(ns.annotate([rgb, coarse]), method="stain", classes=FAT_CLASSES)
    assert result.prediction.reader.analysis.tissue_map.is_glass(Window(0, 3 * MASK_TILE_SIZE, 384, 4 * MASK_TILE_SIZE))
    assert result.mask[:, :][190, -194] == 4


def test_boxes_override_fat_detection(holes):
    image = ns.annotate(holes, boxes=[make_box(80, 170, 8, "other"), make_box(290, 90, 40, "fat")])
    mask = ns.segment(image, classes=FAT_CLASSES, steps=1).mask[:, :]
    assert not (mask[FAT_REGIONS["a cell"]] == 4).any()
    assert np.mean(mask[NON_FAT_REGIONS["a wrinkled lumen"]] == 4) > 0.9
    assert mask[200, 250] == 4


def test_saved_model_preserves_ids_of_detected_and_trained_classes(holes, muscle, tmp_path):
    inked = paint_regions(holes, (make_disc(330, 330, 30), (60, 150, 60)))
    boxes = [
        *rough_boxes(muscle.truth, TRICHROME_CLASSES[:2]),
        make_box(20, 364, 15, "other"),
        make_box(330, 330, 20, "ink"),
    ]
    ns.train(ns.annotate(inked, boxes=boxes), method="rlr", classes=(*FAT_CLASSES, "ink")).save(
        tmp_path / "model.safetensors"
    )
    model = ns.load_model(tmp_path / "model.safetensors")
    for labels in (ns.segment(inked, model).mask[:, :], model.probabilities(inked).argmax(0) + 1):
        assert (labels[80, 170], labels[330, 330]) == (4, 5)
    assert model.transitions(inked)["boxes"].shape[:2] == np.shape(model.card.mean_transitions["boxes"]) == (5, 5)


def test_blood_rule_is_off_unless_blood_is_a_class(antn, vessel):
    rgb, cells = vessel
    assert np.mean(ns.segment(rgb, antn).mask[:, :][cells] == 1) > 0.8


def test_blood_rule_takes_no_muscle_beyond_the_vessel_wall(vessel):
    without_blood, with_blood = (
        ns.segment(vessel[0], method="stain", classes=classes).mask[:, :]
        for classes in (BLOOD_CLASSES[:3], BLOOD_CLASSES)
    )
    # A patch on the pool's edge is 24 pixels wide, and the lumen's radius is 50.
    assert (with_blood == without_blood)[~make_disc(190, 190, 50 + 24)].all()
    assert (with_blood != without_blood).any()


def test_blood_class_is_detected_unless_boxed_as_muscle(vessel):
    rgb, cells = vessel
    assert np.mean(ns.segment(rgb, method="stain", classes=BLOOD_CLASSES).mask[:, :][cells] == 4) > 0.9
    mask = ns.segment(ns.annotate(rgb, boxes=[make_box(190, 190, 50, "muscle")]), classes=BLOOD_CLASSES, steps=1).mask[
        :, :
    ]
    assert not (mask[cells] == 4).any()


@pytest.mark.parametrize("fibre_size", [9, 16, 48])
def test_small_fibres_are_not_red_cells(fibre_size):
    rgb = ns.sample_tissue((384, 384), severity=0, fibre_size=fibre_size, fat=0.1).rgb
    mask = ns.segment(rgb, method="stain", stain="masson", classes=BLOOD_CLASSES).mask[:, :]
    assert np.sum(mask == 4) < 0.005 * np.sum(mask == 1)


def test_unresolvable_blood_is_flagged(vessel):
    result = ns.segment(vessel[0], method="stain", classes=BLOOD_CLASSES, pixel_size=3)
    assert "blood was not looked for" in result.rows[0]["flags"]
    assert result.rows[0]["blood_px"] is None


def test_update_learns_fat_from_strokes(holes):
    model, strokes = ns.train(holes, classes=FAT_CLASSES, steps=1), np.zeros(holes.shape[:2], np.uint8)
    strokes[288:292, 80:100] = 4
    image = ns.annotate(holes, strokes=strokes)
    updated = ns.train(image, update=model, steps=1)
    assert (model.card.untrained_class_ids, updated.card.untrained_class_ids) == ((4,), ())
    assert (ns.segment(image, updated).mask[:, :][strokes > 0] == 4).all()
