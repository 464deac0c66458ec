from types import SimpleNamespace

import numpy as np
import pytest
import shapely

import napari_noisyseg as ns
from napari_noisyseg.classes import TRICHROME_CLASSES, ClassSchema
from napari_noisyseg.masks.store import MaskStore
from napari_noisyseg.measurements.areas import measure_areas
from napari_noisyseg.measurements.compartments import find_rim, find_sections
from napari_noisyseg.progress import run_to_completion
from napari_noisyseg.structures.rules.vessels import find_vessel_at, find_vessels


def make_prediction(labels, pixel_size=1.0):
    mask = MaskStore.from_labels(labels.astype(np.uint8), pixel_size, TRICHROME_CLASSES, ["#000000"] * 3)
    return SimpleNamespace(
        mask=mask,
        schema=ClassSchema.from_names(TRICHROME_CLASSES),
        reader=SimpleNamespace(analysis=SimpleNamespace(tissue_map=SimpleNamespace(stained_mask=labels != 3))),
    )


def measure_labels(labels, regions=(), trim=0, pixel_size=1.0):
    prediction, pixel_counts = (
        make_prediction(labels, pixel_size),
        np.bincount(labels.ravel(), minlength=4)[1:].tolist(),
    )
    rim = find_rim(prediction, trim) if trim else None
    return run_to_completion(measure_areas(prediction.mask, prediction.schema, pixel_counts, regions, labels != 3, rim))


def compute_distances(shape, row, column):
    return np.hypot(*np.ogrid[-row : shape[0] - row, -column : shape[1] - column])


def make_encapsulated_section(side=700, radius=220, capsule_width=8):
    distances = compute_distances((side, side), side // 2, side // 2)
    return np.select([distances < radius - capsule_width, distances < radius], [1, 2], 3)


@pytest.mark.parametrize("scale", [1, 9])
def test_rim_contains_capsule_at_requested_depth(scale):
    region_areas = measure_labels(
        make_encapsulated_section(700 * scale, 220 * scale, 8 * scale), trim=12, pixel_size=1 / scale
    )
    assert region_areas["all"].pixel_counts[1] == 0
    assert sum(region_areas["rim"].pixel_counts[:2]) / scale**2 == pytest.approx(np.pi * (220**2 - 208**2), rel=0.05)


def test_clefts_holes_dust_and_image_edges_are_not_surfaces():
    labels = make_encapsulated_section()
    intact_count = measure_labels(labels, trim=12)["all"].pixel_counts[0]
    labels[330:370, :350], labels[compute_distances(labels.shape, 350, 450) < 60] = 3, 3
    labels[350:356, 600:606] = labels[95:101, 350:356] = 1
    removed_area = 40 * 208 + np.pi * 60**2
    assert measure_labels(labels, trim=12)["all"].pixel_counts[0] == pytest.approx(
        intact_count - removed_area, rel=0.01
    )
    assert measure_labels(labels, trim=12)["all"].pixel_counts[1] == 0
    assert find_rim(make_prediction(labels[200:500, 200:500]), 12) == []


def test_exclusion_creates_no_surface():
    labels = make_encapsulated_section()
    labels[:, :300][labels[:, :300] != 3] = 0
    inside = (compute_distances(labels.shape, 350, 350) < 208) & (labels == 1)
    assert measure_labels(labels, trim=12)["all"].pixel_counts[0] == pytest.approx(inside.sum(), rel=0.01)


@pytest.mark.parametrize("seed", range(4))
def test_regions_rest_and_rim_sum_to_image(seed):
    rng = np.random.default_rng(seed)
    labels = np.where(make_encapsulated_section(1300, 500) == 3, 3, rng.integers(0, 4, (1300, 1300)))
    centres = rng.uniform(-100, 1300, (3, 2))
    regions = [ns.Shape(shapely.Point(centre).buffer(rng.uniform(30, 300)), name="vessels") for centre in centres]
    region_areas = measure_labels(labels, regions, trim=rng.uniform(1, 90))
    counts = {name: np.array(area.pixel_counts) for name, area in region_areas.items()}
    assert np.array_equal(counts["vessels"] + counts["rest"], counts["all"])
    assert np.array_equal(counts["all"] + counts["rim"], np.bincount(labels.ravel())[1:])
    assert counts["rim"].all()
    assert counts["rest"].all()


def test_region_named_rest_replaces_computed_rest():
    regions = [ns.Shape(shapely.box(300, 300, 310, 310), name="Rest")]
    region_areas = measure_labels(make_encapsulated_section(), regions)
    assert {name: sum(area.pixel_counts) for name, area in region_areas.items()} == {"all": 700**2, "Rest": 100}


def test_region_named_rim_is_rejected_when_trimming():
    with pytest.raises(ns.NoisysegError, match="cannot be named 'rim'"):
        measure_labels(make_encapsulated_section(), [ns.Shape(shapely.box(300, 300, 310, 310), name="Rim")], trim=5)


def test_sections_are_numbered_along_slide_without_debris():
    labels = np.full((500, 1400), 3)
    for column, radius in ((1100, 180), (300, 150), (700, 12)):
        labels[compute_distances(labels.shape, 250, column) < radius] = 1
    labels[245:255] = 3
    region_areas = measure_labels(labels, find_sections(make_prediction(labels)))
    assert list(region_areas) == ["all", "section 1", "section 2", "rest"]
    assert region_areas["section 1"].pixel_counts[0] == np.sum(labels[:, :600] == 1)
    assert region_areas["section 2"].pixel_counts[0] == np.sum(labels[:, 800:] == 1)


@pytest.fixture
def heart_labels():
    """An artery, a closed one, a fat cell, a bare cleft, and a tear in a scar, among fibres with thin collagen."""
    labels = np.ones((600, 900), int)
    labels[::24], labels[:, ::24], labels[400:600, 500:900] = 2, 2, 2
    for (row, column), rings in {(150, 150): (60, 45, 20), (420, 200): (42, 28, 0), (270, 420): (34, 0, 26)}.items():
        for radius, class_id in zip(rings, (2, 1, 3), strict=True):
            labels[compute_distances(labels.shape, row, column) < radius] = class_id
    labels[100:115, 500:700] = labels[490:510, 680:720] = 3
    return labels


@pytest.mark.parametrize("scale", [1, 4])
def test_vessel_outline_includes_cuff_and_ignores_clefts(heart_labels, scale):
    mask = make_prediction(heart_labels.repeat(scale, 0).repeat(scale, 1), 1 / scale).mask
    (vessel,) = run_to_completion(find_vessels(mask))
    expected = shapely.Point(150 * scale, 150 * scale).buffer(60 * scale)
    assert (vessel.geometry & expected).area > 0.98 * expected.area
    assert vessel.geometry.area < 1.2 * expected.area
    assert find_vessel_at(mask, 150 * scale, 185 * scale).geometry.equals(vessel.geometry)


def test_vessel_with_closed_lumen_is_outlined_from_click(heart_labels):
    outline = find_vessel_at(make_prediction(heart_labels).mask, 424, 195).geometry
    assert outline.contains(shapely.Point(200, 420).buffer(39))
    assert outline.area < np.pi * 50**2


def test_api_measures_rim_vessels_and_sections(make_flat_image, tmp_path):
    labels = make_encapsulated_section()
    for radius, class_id in ((50, 2), (38, 1), (18, 3)):
        labels[compute_distances(labels.shape, 350, 350) < radius] = class_id
    result = ns.segment(make_flat_image(labels), method="stain", pixel_size=1, trim=12)
    rows = {row["region"]: row for row in result.with_regions(result.vessels() + result.sections()).rows}
    assert rows["rim"]["fibrosis_percent"] > 60
    assert rows["vessels"]["fibrosis_px"] == rows["all"]["fibrosis_px"] > 0


@pytest.mark.parametrize(
    ("pixel_size", "trim", "message"),
    [(None, 12, "pixel size is unknown"), (1, -1, "from 0 to"), (1, np.nan, "not nan")],
)
def test_invalid_trim_is_rejected(make_flat_image, pixel_size, trim, message):
    with pytest.raises(ns.NoisysegError, match=message):
        ns.segment(make_flat_image(make_encapsulated_section()), method="stain", pixel_size=pixel_size, trim=trim)
