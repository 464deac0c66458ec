from dataclasses import replace

import numpy as np
import pytest

import napari_noisyseg as ns
from napari_noisyseg.errors import SlideError, UnknownStainError
from napari_noisyseg.preprocessing.white_point import estimate_white_point
from napari_noisyseg.simulation.anatomy import generate_muscle
from napari_noisyseg.simulation.fields import render_specimen, sample_camera, sample_specimen
from napari_noisyseg.simulation.organs import generate_organ
from napari_noisyseg.simulation.staining import RenderConfig, render_anatomy
from napari_noisyseg.stains.recipes import sample_masson_colours
from napari_noisyseg.stains.stain_encoders import sample_neighbourhoods


def make_sample(stain):
    return ns.sample_tissue((256, 256), stain=stain)


@pytest.mark.parametrize(
    ("actual_stain", "named_stain", "message"),
    [("sirius-red", "masson", "as Sirius"), ("gomori", "masson", "Gomori"), ("masson", "sirius-red", "as Masson")],
)
def test_wrong_stain_is_rejected_unless_check_is_disabled(actual_stain, named_stain, message):
    rgb = make_sample(actual_stain).rgb
    with pytest.raises(ns.NoisysegError, match=message) as error:
        ns.segment(rgb, method="stain", stain=named_stain)
    assert "check" not in str(error.value)
    assert ns.segment(rgb, method="stain", stain=named_stain, check_stain=False).rows[0]["status"] == "ok"


UNUSUAL_DYES = {
    "blue nuclei and no yellow": ("sirius-red", 1, (0.13, 0.16, 0.13), (0.05, 0.8, 0.35), (0.7, 0.6, 0.3)),
    "purple": ("masson", 0.5, (0.6, 1.2, 0.6), (1.0, 0.65, 0.2), (1.1, 1.4, 0.8)),
    "brick-red": ("masson", 0.3, (0.5, 1.4, 1.45), (1.2, 0.95, 0.35), (1.0, 1.2, 1.0)),
}


@pytest.mark.parametrize("variant", UNUSUAL_DYES)
def test_unusual_dyes_are_classified_and_measured(variant):
    (stain, severity, *dyes), rng = UNUSUAL_DYES[variant], np.random.default_rng(0)
    anatomy = generate_muscle(rng, (256, 256), severity=severity, fibre_size=40, fat=0, glass=0.1)
    result = ns.segment(
        render_anatomy(rng, anatomy, RenderConfig(np.array(dyes), np.full(3, 240), jpeg_quality=75)), method="stain"
    )
    assert result.model.card.settings.stain == stain
    assert result.rows[0]["flags"] == ""
    assert result.fibrosis_percent == pytest.approx(100 * np.mean(anatomy.truth[anatomy.truth < 3] == 2), rel=0.15)


def test_greyscale_is_rejected(tissue):
    with pytest.raises(ns.NoisysegError, match="greyscale"):
        ns.segment(tissue.rgb[..., 1], method="stain")


@pytest.mark.parametrize(("stain", "error_type"), [(None, UnknownStainError), ("masson", SlideError)])
def test_haematoxylin_and_eosin_is_not_measured(stain, error_type):
    with pytest.raises(error_type, match="H&E"):
        ns.segment(make_sample("h&e").rgb, method="stain", stain=stain)


def test_red_collagen_among_green_cells_needs_a_named_stain():
    rng, dyes = np.random.default_rng(0), np.array([(0.75, 0.25, 0.4), (0.25, 1.8, 0.9), (0.6, 0.3, 0.4)])
    anatomy = generate_muscle(rng, (256, 256), severity=0.6, fibre_size=40, fat=0, glass=0.1)
    rgb = render_anatomy(rng, anatomy, RenderConfig(dyes, np.full(3, 240), jpeg_quality=75))
    with pytest.raises(UnknownStainError, match="fit both"):
        ns.segment(rgb, method="stain")
    expected = 100 * np.mean(anatomy.truth[anatomy.truth < 3] == 2)
    assert ns.segment(rgb, method="stain", stain="sirius-red").fibrosis_percent == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize("ground", [(0, 0, 0), (50, 45, 35), (70, 70, 78)])
def test_polarised_image_is_not_measured(tissue, ground):
    noise = np.random.default_rng(0).normal(0, 2, tissue.rgb.shape)
    rgb = (np.where((tissue.truth == 2)[..., None], (235, 130, 30), ground) + noise).clip(0, 255).astype(np.uint8)
    with pytest.raises(SlideError, match="polarised"):
        ns.segment(rgb, method="stain", stain="sirius-red")


def test_run_selects_majority_stain_and_rejects_other_images(tmp_path, save_image):
    for name, stain in {"a": "masson", "b": "sirius-red", "c": "sirius-red"}.items():
        save_image(tmp_path / "images" / f"{name}.png", make_sample(stain).rgb)
    study = ns.run(tmp_path / "images", tmp_path / "out", method="stain")
    assert study.model.card.settings.stain == "sirius-red"
    assert [(row["image"], "as Masson" in row["status"]) for row in study.failed] == [("a.png", True)]


def test_healthy_trichrome_is_rarely_rejected():
    rng, rejected_count = np.random.default_rng(0), 0
    for _ in range(50):
        specimen = sample_specimen(rng, 96, severity=0, max_supersampling=1)
        rgb = render_specimen(rng, specimen, sample_masson_colours(rng), sample_camera(rng))
        try:
            ns.segment(rgb, method="stain", stain="masson")
        except ns.NoisysegError:
            rejected_count += 1
    assert rejected_count <= 1


@pytest.mark.parametrize("seed", range(4))
def test_healthy_trichrome_is_not_classified_as_sirius_red_scar(seed):
    rgb = ns.sample_tissue((192, 192), severity=0, seed=seed).rgb
    # Without collagen it may be H&E, about which the stain check would ask.
    assert ns.segment(rgb, method="stain", check_stain=False).fibrosis_percent < 1


def test_staining_outlier_is_flagged_only_for_non_adaptive_model(antn, healthy):
    pale = (255 * (healthy.rgb / 255) ** 0.4).astype(np.uint8)
    fixed_model = ns.train(healthy.rgb, method="unet", steps=1)
    assert "staining lies outside" in ns.segment(pale, fixed_model, check_stain=False).rows[0]["flags"]
    assert "staining lies outside" not in ns.segment(healthy.rgb, fixed_model).rows[0]["flags"]
    # Pale pink with no blue could be eosin.
    assert ns.segment(pale, antn, pixel_size=0.5, check_stain=False).rows[0]["flags"] == ""


def test_white_point_ignores_padding(tissue):
    rgb = tissue.rgb // 2
    rgb[:100], rgb[-50:] = (215, 200, 180), 255
    assert estimate_white_point([rgb]).tolist() == [215, 200, 180]


def test_reinhard_reduces_staining_difference(tissue):
    pair = (tissue.rgb, (255 * (tissue.rgb / 255) ** 0.7).astype(np.uint8))

    def compute_difference(**choices):
        first, second = (ns.segment(rgb, method="stain", **choices).prediction.reader.overview for rgb in pair)
        return abs(first.astype(int) - second).mean()

    assert compute_difference(reinhard=True) < compute_difference() / 3


def test_reinhard_preserves_blank_glass():
    assert ns.segment(np.full((64, 64, 3), 240, np.uint8), method="stain", reinhard=True).fibrosis_percent is None


def test_reinhard_preserves_unscanned_background(tissue):
    rgb = np.pad(tissue.rgb, ((0, 200), (0, 0), (0, 0)))
    assert (ns.segment(rgb, method="stain", reinhard=True).mask[400:, :] == 3).all()


def test_reinhard_flags_changed_collagen_fraction(healthy):
    assert "Reinhard" in ns.segment(healthy.rgb, method="stain", reinhard=True).rows[0]["flags"]


def test_haematoxylin_and_eosin_with_margin_ink_is_not_measured():
    rgb = make_sample("h&e").rgb.copy()
    rgb[:5] = (50, 100, 190)
    with pytest.raises(UnknownStainError, match="H&E"):
        ns.segment(rgb, method="stain")


def test_scanner_colour_profile_preserves_fibrosis_percent():
    rng = np.random.default_rng(0)
    anatomy = generate_muscle(rng, (256, 256), severity=0.08, fibre_size=24, fat=0, glass=0.05)
    dyes = np.array([(0.6, 1.9, 1.9), (1.2, 1.1, 0.45), (1.2, 1.5, 1.2)])
    scanned = render_anatomy(rng, anatomy, RenderConfig(dyes, np.full(3, 240), jpeg_quality=90))
    camera = replace(
        sample_camera(rng), white_point=np.full(3, 255), saturation=1, flare=0, tone_exponent=0.45, gamut_gain=1.8
    )
    exported = (
        camera.compute_pixel_values(scanned.transpose(2, 0, 1) / 255).transpose(1, 2, 0).clip(0, 255).astype(np.uint8)
    )
    assert ns.estimate(exported).fibrosis_percent == pytest.approx(ns.estimate(scanned).fibrosis_percent, abs=2)


def render_sample(dyes, severity, organ=None):
    rng, shape = np.random.default_rng(0), (192, 192)
    if organ:
        anatomy = generate_organ(rng, shape, organ, severity=severity, cell_size=18)
    else:
        anatomy = generate_muscle(rng, shape, severity=severity, fibre_size=30, fat=0, glass=0.1)
    return render_anatomy(rng, anatomy, RenderConfig(np.array(dyes), np.full(3, 240)))


def encode_linear_and_desaturate(rgb, saturation=0.5):
    light = (rgb / 255) ** 2
    return (255 * (saturation * light + (1 - saturation) * light.mean(-1, keepdims=True))).astype(np.uint8)


@pytest.mark.parametrize(
    ("cells", "collagen"), [((0.1, 0.6, 0.6), (0.15, 1, 0.4)), ((0.1, 0.8, 0.9), (0.25, 2.2, 1.1))]
)
def test_dull_sirius_red_preserves_fibrosis_percent(cells, collagen):
    rgb = render_sample([cells, collagen, (0.4, 0.45, 0.45)], 0.7)
    original, dull = (
        ns.estimate(image, stain="sirius-red").fibrosis_percent for image in (rgb, encode_linear_and_desaturate(rgb))
    )
    assert dull == pytest.approx(original, abs=2)
    assert original > 40


def test_ambiguous_stain_is_rejected_unless_named_or_outvoted(tmp_path, save_image):
    rgb = render_sample([(0.6, 0.45, 0.2), (0.1, 1, 0.5), (0.7, 0.7, 0.35)], 0.8, "liver")
    for measure in (ns.estimate, ns.segment):
        with pytest.raises(ns.NoisysegError, match="Name the stain"):
            measure(rgb)
    truth = generate_organ(np.random.default_rng(0), (192, 192), "liver", severity=0.8, cell_size=18).truth
    # The tolerance is the default method's error against people, from docs/model-card.md.
    expected_percent = pytest.approx(100 * np.mean(truth[truth < 3] == 2), abs=1.8)
    assert ns.estimate(rgb, stain="sirius-red").fibrosis_percent == expected_percent
    for name, image in {"a": rgb, "b": make_sample("sirius-red").rgb}.items():
        save_image(tmp_path / "images" / f"{name}.png", image)
    study = ns.run(tmp_path / "images", tmp_path / "out", method="stain")
    assert (study.model.card.settings.stain, len(study.failed)) == ("sirius-red", 0)


def test_dark_or_dull_haematoxylin_and_eosin_is_not_measured():
    dark = render_sample([(0.35, 1, 0.55), (0.21, 0.6, 0.33), (1.3, 1.5, 0.8)], 0.3, "liver")
    dull = encode_linear_and_desaturate(
        render_sample([(0.12, 0.75, 0.33), (0.07, 0.45, 0.2), (1.3, 1.5, 0.8)], 0.3, "liver"), 0.7
    )
    for rgb in (dark, dull):
        with pytest.raises(UnknownStainError, match="H&E"):
            ns.segment(rgb, method="stain")


def test_neighbourhoods_avoid_exclusions_and_follow_orientation():
    rgb, exclusion_mask = np.full((60, 90, 3), 200, np.uint8), np.zeros((60, 90), bool)
    rgb[:, 20], rgb[:, 60:], exclusion_mask[:, 60:] = 100, 20, True
    neighbourhoods = sample_neighbourhoods(
        [rgb, rgb[:1, :2]], np.full(3, 200), [exclusion_mask, exclusion_mask[:1, :2]]
    )
    assert np.mean((neighbourhoods[..., 0] == (0.5, 0.5, 1, 0.5, 1)).all(1)) > 0.95


def test_smooth_capsule_is_not_ink():
    tissue = ns.sample_tissue((400, 400), glass=0, fat=0.05)
    radius = np.hypot(*np.mgrid[-200:200, -200:200])[..., None]
    collagen = np.quantile(tissue.rgb[tissue.truth == 2], 0.3, axis=0)
    glass = np.quantile(tissue.rgb[tissue.truth == 3], 0.8, axis=0)
    section = np.select([radius < 150, radius < 162], [tissue.rgb, collagen], glass).astype(np.uint8)
    assert ns.segment(section, method="stain").rows[0]["artefact_px"] == 0
