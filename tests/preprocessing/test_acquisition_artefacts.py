"""The fibrosis percentage of one field is stable under changes of illumination, and under artefacts."""

import numpy as np
import pytest
import shapely
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter, maximum_filter

import napari_noisyseg as ns
from napari_noisyseg.errors import SlideError
from napari_noisyseg.models.metadata import ModelMetadata
from napari_noisyseg.preprocessing.quality import compute_blurred_fraction
from napari_noisyseg.progress import run_to_completion
from napari_noisyseg.settings import Settings
from napari_noisyseg.shapes.shape import Shape

FIELD = ns.sample_tissue((384, 384), seed=5, severity=0.4, glass=0.15)
GLASS = np.median(FIELD.rgb[FIELD.truth == 3], 0)
IMAGE = GLASS + np.random.default_rng(0).normal(0, 1, (704, 704, 3))
IMAGE[160:-160, 160:-160] = FIELD.rgb
RADIUS = np.hypot(*np.ogrid[-1:1:704j, -1:1:704j])[..., None]


def to_uint8(values):
    return np.rint(values).clip(0, 255).astype(np.uint8)


def draw_boxes(values, *boxes, text=None):
    image = Image.fromarray(to_uint8(values))
    for box, colour in boxes:
        ImageDraw.Draw(image).rectangle(box, colour)
    if text:
        ImageDraw.Draw(image).text((570, 630), text, "black", font_size=22)
    return np.asarray(image)


def make_ring(radius, width):
    return gaussian_filter((abs(RADIUS - radius) < width) * 1.0, (1.5, 1.5, 0))


def make_line(half_width):
    rows, columns = np.ogrid[:704, :704]
    return gaussian_filter((abs(rows - 0.3 * columns - 250) < half_width) * 1.0, 1)[..., None]


def to_linear_light(values):
    return 255 * (values.clip(0) / 255) ** 2.2


ILLUMINATIONS = {
    "halogen": IMAGE * (1, 0.87, 0.7),
    "blue lamp": IMAGE * (0.78, 0.89, 1),
    "dim": IMAGE * 0.4,
    "dark corners": IMAGE * (1 - RADIUS**2 * (0.2, 0.17, 0.13)),
    "linear light": to_linear_light(IMAGE),
    "linear light under a dim, tinted lamp": to_linear_light(IMAGE * (0.8, 0.7, 0.74)),
    "faded": GLASS * (IMAGE.clip(1) / GLASS) ** 0.35,
}
ARTEFACTS = {
    "white label": draw_boxes(IMAGE * 0.75, ((560, 640, 680, 690), "white")),
    "scale bar": draw_boxes(IMAGE, ((540, 660, 680, 668), "black"), text="100 um"),
    "white border": np.pad(IMAGE * 0.75, ((30, 30), (30, 30), (0, 0)), constant_values=255),
    "round field": np.where(RADIUS < 1.15, IMAGE, (45, 42, 40)),
    "grey frame": np.pad(IMAGE, ((40, 40), (40, 40), (0, 0)), constant_values=70),
    "eyepiece": np.where(RADIUS < 0.95, IMAGE, (20, 22, 25)),
    "pen": IMAGE * np.array([0.2, 0.35, 0.8]) ** make_ring(0.9, 0.025),
    "red pen": IMAGE * np.array([0.85, 0.2, 0.3]) ** make_ring(0.9, 0.025),
    "black pen": IMAGE * 0.15 ** make_ring(0.9, 0.025),
    "bubble over tissue": IMAGE * 0.25 ** make_ring(0.25, 0.008),
    "bubble on glass": IMAGE * 0.4 ** np.roll(make_ring(0.12, 0.008), (270, 270), (0, 1)),
    "green blot": IMAGE * np.array([0.12, 0.75, 0.67]) ** gaussian_filter((RADIUS < 0.16) * 1.0, (3, 3, 0)),
    "coverslip edge": IMAGE * 0.35 ** make_line(2),
    "blue pen across tissue": IMAGE * np.array([0.15, 0.3, 0.8]) ** make_line(10),
    "green pen across tissue": IMAGE * np.array([0.25, 0.75, 0.65]) ** make_line(10),
}


@pytest.fixture(scope="module")
def model():
    return ns.train(FIELD.rgb, steps=1)


@pytest.fixture(scope="module")
def baseline(model):
    return ns.segment(to_uint8(IMAGE), model)


def analyse_image(values):
    reader = run_to_completion(ns.annotate(to_uint8(values)).analyse_unadapted(ModelMetadata(settings=Settings())))
    return reader.analysis


def get_artefact_mask(values):
    return analyse_image(values).tissue_map.artefact_mask


@pytest.mark.parametrize("variant", [*ILLUMINATIONS, *ARTEFACTS])
def test_fibrosis_percent_is_stable_and_only_artefacts_are_excluded(variant, model, baseline):
    changed = ns.segment(to_uint8((ILLUMINATIONS | ARTEFACTS)[variant]), model)
    assert changed.fibrosis_percent == pytest.approx(baseline.fibrosis_percent, abs=1.5)
    assert (changed.rows[0]["artefact_px"] > 0) == (variant in ARTEFACTS)
    assert changed.rows[0]["flags"] == ""


@pytest.mark.parametrize(("glass", "hot_pixel"), [(22_000, 0), (3_900, 4_200)])
def test_fibrosis_percent_is_stable_in_16_bits(glass, hot_pixel, model, baseline):
    rgb16 = np.rint(IMAGE * glass / GLASS.max()).astype(np.uint16)
    rgb16[0, 0] = hot_pixel or rgb16[0, 0]
    assert ns.segment(rgb16, model).fibrosis_percent == pytest.approx(baseline.fibrosis_percent, abs=1.5)


@pytest.mark.parametrize("variant", [name for name in ARTEFACTS if "pen" in name or "bubble" in name or "edge" in name])
def test_artefact_mask_covers_line_tightly(variant):
    expected_mask = (IMAGE - ARTEFACTS[variant]).max(-1) > 30
    artefact_mask = get_artefact_mask(ARTEFACTS[variant])
    assert artefact_mask[expected_mask].mean() > 0.97
    assert not (artefact_mask & ~maximum_filter(expected_mask, 25)).any()


def test_pen_lines_are_detected_beside_little_tissue():
    values = np.where(RADIUS < 0.15, IMAGE, GLASS)
    lines = make_ring(0.9, 0.025) + make_ring(0.6, 0.025)
    assert get_artefact_mask(values * np.array([0.2, 0.35, 0.8]) ** lines)[lines[..., 0] > 0.5].all()


def test_flat_blocks_of_colour_are_not_ink():
    blocks = draw_boxes(
        IMAGE * 0 + GLASS, ((100, 100, 500, 220), (175, 55, 90)), ((100, 400, 500, 520), (85, 110, 180))
    )
    assert get_artefact_mask(blocks) is None


def test_only_dried_tissue_under_bubble_is_excluded():
    assert not get_artefact_mask(ARTEFACTS["bubble over tissue"])[352, 352]
    assert get_artefact_mask(ARTEFACTS["bubble over tissue"] * np.where(RADIUS < 0.25, 0.7, 1))[352, 352]


def test_gamma_correction_is_continuous_and_skips_typical_images():
    gammas = np.geomspace(0.4, 2.4, 11)
    analyses = [analyse_image(GLASS * (FIELD.rgb / GLASS) ** gamma) for gamma in gammas]
    densities = np.array([analysis.stain_statistics.profile.mean_density for analysis in analyses])
    assert 0.37 < densities.min() < densities.max() < 1.05
    assert abs(np.diff(np.log(densities))).max() < np.log(gammas[1] / gammas[0]) + 0.02
    assert not analyse_image(FIELD.rgb).colour_transform.colour_corrections


def test_reinhard_follows_illumination_correction():
    first, second = (
        ns.segment(to_uint8(image), method="stain", reinhard=True).prediction.reader.overview
        for image in (FIELD.rgb, to_linear_light(FIELD.rgb * 0.75))
    )
    assert abs(first.astype(int) - second).mean() < 10


def test_sharpened_clefts_are_not_falloff():
    values = IMAGE * 0.7
    values[::6, ::6] = (GLASS * 0.7 * np.maximum(1.3 - 0.45 * RADIUS**2, 1))[::6, ::6]
    assert analyse_image(values).colour_transform.illumination is None


def test_dyes_too_faded_to_restore_are_flagged(model):
    assert "very pale" in ns.segment(to_uint8(GLASS * (FIELD.rgb / GLASS) ** 0.18), model).rows[0]["flags"]


@pytest.mark.parametrize("stain", ["masson", "sirius-red"])
def test_fold_flag_ignores_excluded_folds_and_collagen_bands(stain):
    field = ns.sample_tissue((384, 384), stain=stain, severity=0.2, glass=0)
    band, glass = make_line(9)[160:-160, 160:-160], analyse_image(field.rgb).colour_transform.glass_colour
    folded = to_uint8(field.rgb * (np.roll(field.rgb, 40, 0) / glass) ** band)
    scarred = to_uint8(np.where(band > 0.5, np.quantile(field.rgb[field.truth == 2], 0.2, 0), field.rgb))
    exclusions = [Shape(shapely.LineString([(0, 138), (384, 253)]).buffer(20), "exclude")]

    def has_fold_flag(image):
        return "fold" in ns.segment(image, method="stain", stain=stain).rows[0]["flags"]

    assert [has_fold_flag(image) for image in (folded, ns.annotate(folded, regions=exclusions), scarred)] == [
        True,
        False,
        False,
    ]


def test_pen_line_within_tissue_is_flagged(model):
    field = ns.sample_tissue((384, 384), severity=0.2, glass=0, fat=0).rgb
    inked = field * np.array([0.15, 0.3, 0.8]) ** make_line(10)[160:-160, 160:-160]
    assert "pen" in ns.segment(to_uint8(inked), model).rows[0]["flags"]


def test_scar_touching_pen_line_is_not_ink():
    scar = ns.sample_tissue((256, 256), seed=1, severity=1, glass=0)
    image = IMAGE.copy()
    image[160:-160, 144:160] = np.resize(scar.rgb[scar.truth == 2], (384, 16, 3))
    artefact_mask = get_artefact_mask(image * np.array([0.3, 0.45, 0.8]) ** make_line(10))
    assert artefact_mask[265, 50]
    assert not artefact_mask[160:250, 144:160].any()
    assert not artefact_mask[340:-160, 144:160].any()


def test_partial_blur_is_flagged(model):
    values = FIELD.rgb * 1.0
    values[:128] = gaussian_filter(values, (4, 4, 0))[:128]
    assert "focus" in ns.segment(to_uint8(values), model).rows[0]["flags"]


def test_dense_scar_on_glass_is_not_ink(model):
    scar = ns.sample_tissue((704, 704), seed=1, severity=1, glass=0)
    strips = np.resize(scar.rgb[scar.truth == 2], scar.rgb.shape)
    image = np.where(make_ring(0.9, 0.025) > 0.5, strips, IMAGE)
    assert ns.segment(to_uint8(image), model).rows[0]["artefact_px"] == 0


def test_tissue_region_overrides_artefact(model):
    annotated = ns.annotate(ARTEFACTS["scale bar"], regions=[Shape(shapely.box(500, 600, 704, 704), "tissue*")])
    (row,) = ns.segment(annotated, model).rows
    assert row["artefact_px"] == 0


def test_glass_region_overrides_white_point(model):
    patched = draw_boxes(IMAGE, ((0, 0, 20, 20), (170, 150, 190)))
    annotated = ns.annotate(patched, regions=[Shape(shapely.box(5, 5, 15, 15), "glass*")])
    transform = ns.segment(annotated, model).prediction.reader.analysis.colour_transform
    assert transform.glass_colour.tolist() == [170, 150, 190]


def test_only_blurred_image_is_flagged(model):
    assert "focus" in ns.segment(to_uint8(gaussian_filter(FIELD.rgb * 1.0, (4, 4, 0))), model).rows[0]["flags"]
    assert "focus" not in ns.segment(FIELD.rgb, model).rows[0]["flags"]


def test_sharp_edge_beside_grain_is_not_blurred():
    rgb = np.full((128, 128, 3), 100.0) * np.random.default_rng(0).uniform(0.85, 1.15, (128, 128, 1))
    rgb[:, 100:] = 240
    assert compute_blurred_fraction([to_uint8(rgb)], np.full(3, 240)) == 0


def test_polarised_light_is_rejected(model):
    with pytest.raises(SlideError, match="polarised"):
        ns.segment(to_uint8(np.where(FIELD.truth[..., None] == 2, (230, 120, 30), (22, 18, 16))), model)
