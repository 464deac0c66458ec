"""The shipped networks, on stainings that are written out here rather than sampled from the generator's ranges."""

import numpy as np
import pytest
from PIL import Image

import napari_noisyseg as ns
from napari_noisyseg.registry import SOURCES
from napari_noisyseg.simulation.anatomy import generate_muscle
from napari_noisyseg.simulation.organs import ORGANS, generate_organ
from napari_noisyseg.simulation.staining import RenderConfig, render_anatomy

# Cells, collagen and nuclei. The liver's cells have nearly the hue of the violet kidney's collagen.
STAININGS = {
    "purple liver": ("masson", ((0.65, 1.15, 0.55), (1.1, 0.8, 0.25), (1, 1.3, 0.7))),
    "violet collagen": ("masson", ((0.25, 1.3, 0.7), (0.75, 0.9, 0.36), (1, 1.3, 0.8))),
    "pale brick": ("masson", ((0.17, 0.55, 0.48), (0.26, 0.25, 0.13), (0.3, 0.8, 0.7))),
    "green collagen": ("masson", ((0.33, 1.45, 0.95), (1.05, 0.42, 0.5), (1, 1.2, 0.8))),
    "brick Sirius red": ("sirius-red", ((0.04, 0.09, 0.4), (0.12, 1.3, 1.2), (0, 0, 0))),
    "Fast Green": ("sirius-red", ((0.8, 0.3, 0.4), (0.3, 1.6, 0.8), (0.2, 0.1, 0.1))),
}


def render_image(anatomy, dyes):
    return render_anatomy(
        np.random.default_rng(0), anatomy, RenderConfig(np.array(dyes), np.full(3, 242), noise_sigma=1.5)
    )


def compute_fibrosis_percent(truth):
    return 100 * np.sum(truth == 2) / np.sum(truth < 3)


@pytest.fixture(scope="module")
def fibrotic_muscle():
    return generate_muscle(np.random.default_rng(4), (256, 256), severity=0.6, glass=0.2)


@pytest.mark.parametrize("name", STAININGS)
def test_staining_is_detected_and_measured_without_flags(name, fibrotic_muscle):
    stain, dyes = STAININGS[name]
    rgb = render_image(fibrotic_muscle, dyes)
    # Red and green fit both stains, so the user names it.
    named_stain = stain if name == "Fast Green" else None
    model = ns.train(rgb, steps=1, stain=named_stain)
    result = ns.segment(rgb, model)
    assert (model.card.settings.stain, result.rows[0]["flags"]) == (stain, "")
    assert result.fibrosis_percent == pytest.approx(compute_fibrosis_percent(fibrotic_muscle.truth), abs=3)
    for source in SOURCES:
        assert np.mean(ns.segment(rgb, method=source, stain=named_stain).mask[:, :] == fibrotic_muscle.truth) > 0.8, (
            source
        )


def test_sirius_red_without_picric_acid_is_measured(fibrotic_muscle):
    model = ns.train(
        rgb := render_image(fibrotic_muscle, ((0.3, 0.3, 0.3), (0.02, 0.7, 0.36), (0.7, 0.7, 0.35))), steps=1
    )
    assert model.card.settings.stain == "sirius-red"
    assert ns.segment(rgb, model).fibrosis_percent == pytest.approx(
        compute_fibrosis_percent(fibrotic_muscle.truth), abs=3
    )


def test_blue_cells_in_red_collagen_are_measured_as_sirius_red(fibrotic_muscle):
    rgb = render_image(fibrotic_muscle, ((0.42, 0.36, 0.18), (0.02, 0.7, 0.36), (0.7, 0.7, 0.35)))
    assert ns.segment(rgb, steps=1).fibrosis_percent == pytest.approx(
        compute_fibrosis_percent(fibrotic_muscle.truth), abs=3
    )


@pytest.mark.parametrize("organ", ORGANS)
@pytest.mark.parametrize("severity", [0, 0.6])
def test_cellular_organs_are_measured(organ, severity, antn):
    anatomy = generate_organ(np.random.default_rng(1), (256, 256), organ, severity=severity)
    result = ns.segment(render_image(anatomy, STAININGS["purple liver"][1]), antn, check_stain=False).fibrosis_percent
    assert result == pytest.approx(compute_fibrosis_percent(anatomy.truth), abs=3 if severity else 2)


def test_percentage_is_invariant_to_scale_and_dye_density(antn, tissue):
    image, expected = Image.fromarray(tissue.rgb), ns.segment(tissue.rgb, antn).fibrosis_percent
    variants = [np.asarray(image.reduce(2)), np.asarray(image.resize((768, 768), Image.Resampling.BICUBIC))]
    variants += [(255 * (tissue.rgb / 255) ** power).astype(np.uint8) for power in (0.6, 1.4)]
    assert [ns.segment(rgb, antn).fibrosis_percent for rgb in variants] == pytest.approx([expected] * 4, abs=1.3)


def test_parenchyma_class_accepts_any_name(tissue, tmp_path, save_image):
    save_image(tmp_path / "images/a.png", tissue.rgb[:128, :128])
    (tmp_path / "sheet.csv").write_text("image,subject,group\na,1,x\n")
    muscle, liver = (
        ns.run(
            tmp_path / "images",
            tmp_path / name,
            classes=[name, "Fibrosis", "other"],
            steps=2,
            sheet=tmp_path / "sheet.csv",
        )
        for name in ("muscle", "liver")
    )
    for liver_row, muscle_row in ((liver.rows[0], muscle.rows[0]), (liver.subjects[0], muscle.subjects[0])):
        renamed = {column.replace("muscle", "liver"): value for column, value in muscle_row.items()}
        assert liver_row | {"model_id": ""} == renamed | {"model_id": ""}
    assert "fibrosis + liver" in (tmp_path / "liver/report.html").read_text("utf-8")
