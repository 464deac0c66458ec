from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from PIL import Image

from napari_noisyseg import NoisysegError, sample_tissue, train, unsupervised_score
from napari_noisyseg.networks.unet import ThesisUNet
from napari_noisyseg.papers import circles, dyes
from napari_noisyseg.papers.experiments import run_experiments
from napari_noisyseg.papers.sections import generate_section
from napari_noisyseg.papers.size import ExperimentSize

TINY = ExperimentSize(
    side=96, training_circles=2, test_circles=1, training_fields=1, slides=2, fields=4, seeds=3, steps=2, thesis_steps=0
)
TRAINED = replace(TINY, training_fields=4, steps=40)
MAX_FIBROSIS_ERROR = 3
"""In percentage points."""


@pytest.fixture(scope="module")
def circle_tables():
    return list(run_experiments(["circles"], TRAINED))


@pytest.fixture(scope="module")
def trichrome_tables():
    return list(run_experiments(["trichrome"], TRAINED))


@pytest.mark.parametrize("square", ["5×5", "11×11"])
def test_only_antn_corrects_most_circle_label_errors(circle_tables, square):
    accuracy = circle_tables[0]
    for source in ("eroded", "dilated"):
        half_label_error = (100 - accuracy[f"The labels, {square}", f"U-Net, {source}"]) / 2
        assert 100 - accuracy[f"Our recipe, {square}", "ANTN"] < half_label_error
        for method in ("U-Net", "NTN"):
            error = 100 - accuracy[f"Our recipe, {square}", f"{method}, {source}"]
            assert half_label_error < error < 3 * half_label_error


def test_circle_transitions_describe_erosion_and_dilation(circle_tables):
    _, matrices, ratios = circle_tables
    assert np.sum(list(matrices.rows.values()), 2) == pytest.approx(np.ones((16, 3)), abs=0.001)
    assert matrices["11×11 eroded, truly white", "True"] == [1, 0, 0, 0]
    to_white, _, to_green, _ = matrices["11×11 eroded, truly red", "True"]
    assert to_white > 0.2
    assert to_green == 0
    assert ratios["5×5 dilated", "True"] > ratios["11×11 dilated", "True"] > 1


def test_thesis_row_scores_first_stage_and_final_models(monkeypatch):
    for module in ("models.model", "networks.transitions"):
        monkeypatch.setattr(f"napari_noisyseg.{module}.ThesisUNet", partial(ThesisUNet, width=4))
    monkeypatch.setattr(circles, "_SQUARE_WIDTHS", (5,))
    models = {}

    def train_and_record(images, progress=None, **settings):
        def store_preview(event):
            if event.stage == "Training" and event.partial is not None:
                models[event.done] = event.partial
            progress(event)

        models["final"] = train(images, progress=store_preview if progress else None, **settings)
        return models["final"]

    def sum_weights(model, images=None):
        return sum(weights.abs().sum().item() for weights in model.network.parameters())

    monkeypatch.setattr(circles, "train", train_and_record)
    # Ten steps change the weights but not yet the mask, so a checksum identifies the model in each cell.
    monkeypatch.setattr(circles, "_evaluate_model", sum_weights)
    table, *_ = run_experiments(["circles"], replace(TINY, thesis_steps=10))
    # The clean network is frozen from step 2 to step 6.
    first_stage, final = sum_weights(models[5]), sum_weights(models["final"])
    assert first_stage != final
    assert table.rows["Thesis's recipe, 10 steps, 5×5"] == [None, None, first_stage, None, None, final]


def test_thesis_variants_exceed_majority_class_accuracy(trichrome_tables):
    thesis, _, _, published = trichrome_tables
    assert list(thesis.rows) == list(published.rows)
    truth = np.array([field.truth for field in generate_section(0, TINY.fields, TINY.side, severity=0.45)])
    majority_error = 100 - 100 * np.bincount(truth.ravel()).max() / truth.size
    for name in thesis.rows:
        assert 100 - thesis[name, "Accuracy, slide 1"] < majority_error / 2, name


def test_default_measures_trichrome_accurately(trichrome_tables):
    ablation = trichrome_tables[1]
    assert ablation["Default", "Accuracy, all slides"] > 93
    assert abs(ablation["Default", "Fibrosis bias"]) <= ablation["Default", "Fibrosis error"] < MAX_FIBROSIS_ERROR
    assert ablation["Default", "Fibrosis, no collagen"] < 1


def test_unsupervised_score_is_mean_over_fields(trichrome_tables):
    scores = trichrome_tables[2]
    section = generate_section(0, TINY.fields, TINY.side, severity=0.45)
    expected = np.mean([unsupervised_score(field.rgb, field.truth) for field in section])
    assert scores["The truth", "1"] == pytest.approx(expected)
    assert scores["The truth", "1"] > scores["Default", "1"]


def test_reference_network_measures_overstained_tissue(monkeypatch):
    monkeypatch.setattr(dyes, "HARD_DYES", {"Overstained": dyes.HARD_DYES["Overstained"]})
    accuracy, errors = run_experiments(["dyes"], TINY)
    assert accuracy["Overstained", "Reference alone"] > 93
    assert abs(errors["Overstained", "Reference alone"]) < MAX_FIBROSIS_ERROR


def test_reinhard_causes_false_fibrosis_in_healthy_tissue(tmp_path):
    Image.fromarray(sample_tissue((96, 96), severity=0).rgb).save(tmp_path / "control.png")
    (table,) = run_experiments(["healthy"], replace(TINY, fields=1), healthy=tmp_path)
    for column in ("Generated, mean", "Real, highest"):
        assert table["Default", column] < 1 < table["Default with Reinhard", column]


def test_robust_regression_improves_gaussian_scores():
    (table,) = run_experiments(["gaussians"], TINY)
    for plain in ("LR", "SLR"):
        assert 0.9 < table[plain, "Dice"].mean < table[f"r{plain}", "Dice"].mean < 1
        assert table[plain, "Specificity"].mean < table[f"r{plain}", "Specificity"].mean


def write_lesion(directory, name, lesion, values=(0, 255)):
    colours = np.where(lesion[..., None], (120, 80, 60), (210, 170, 150))
    rgb = np.random.default_rng(0).normal(colours, 12).clip(0, 255)
    for kind, pixels in (("images", rgb), ("truth", np.where(lesion, values[1], values[0]))):
        (directory / kind).mkdir(exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(directory / kind / f"{name}.png")


def make_diamond_mask(radius):
    return abs(np.indices((65, 65)) - 32).sum(0) <= radius


def test_robust_regression_improves_lesion_dice(tmp_path):
    write_lesion(tmp_path, "mole", make_diamond_mask(20))
    write_lesion(tmp_path, "wide", make_diamond_mask(32), values=(1, 2))
    messages = []
    (table,) = run_experiments(["lesions"], lesions=tmp_path, report_status=messages.append)
    assert any("wide.png is left out" in line for line in messages)
    for column in ("Dice, HSV", "Dice, default"):
        assert table["LR on the truth", column] > 0.97
        assert table["rLR", column] > table["LR", column]
    assert table["rLR", "Dice, HSV"] > 0.97


def test_invalid_lesion_directories_raise(tmp_path):
    write_lesion(tmp_path, "blank", make_diamond_mask(-1))
    with pytest.raises(NoisysegError, match="exactly two values"):
        list(run_experiments(["lesions"], lesions=tmp_path))
    Image.new("L", (9, 9)).save(tmp_path / "truth/blank.png")
    with pytest.raises(NoisysegError, match="Save it at that size"):
        list(run_experiments(["lesions"], lesions=tmp_path))
    Image.new("RGB", (9, 9)).save(tmp_path / "images/alone.png")
    with pytest.raises(NoisysegError, match=r"alone\.png has no mask"):
        run_experiments(lesions=tmp_path)


def test_scores_against_annotator_masks(tmp_path, tissue, save_image, monkeypatch):
    monkeypatch.setattr("napari_noisyseg.papers.people.train", partial(train, steps=2))
    collagen = tissue.truth == 2
    save_image(tmp_path / "images/a.png", tissue.rgb)
    with pytest.raises(NoisysegError, match="for each person"):
        run_experiments(["people"], people=tmp_path)
    half = collagen & (np.arange(384) < 192)
    save_image(tmp_path / "first/a.png", collagen * np.uint8(255))
    save_image(tmp_path / "second/a.png", half * np.uint8(1))
    (table,) = run_experiments(["people"], people=tmp_path)
    annotator_dice = 2 * half.sum() / (half.sum() + collagen.sum())
    assert table["The people, with each other", "Dice"] == pytest.approx(annotator_dice)
    assert table["ANTN, one click", "Dice"] == pytest.approx((1 + annotator_dice) / 2, abs=0.08)
    assert table["ANTN, one click", "Error, points"] == pytest.approx(50 * np.mean(collagen ^ half), abs=2)


@pytest.mark.parametrize(("name", "remedy"), [("squares", "Choose from circles"), ("lesions", "--lesions DIR")])
def test_invalid_name_raises_before_running(name, remedy):
    with pytest.raises(NoisysegError, match=remedy):
        run_experiments(["circles", name])
