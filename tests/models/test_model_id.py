from pathlib import Path

import pytest

import napari_noisyseg as ns
from napari_noisyseg.models import model as model_module

DATA = Path(__file__).parents[1] / "data"


def test_run_does_not_reuse_results_of_a_format_1_source(tmp_path):
    image = DATA / "format-1-methods" / "masson.png"
    old_model = ns.load_model(DATA / "format-1-methods" / "masson.stain.safetensors")
    options = {"method": "stain", "resolution": old_model.card.microns_per_pixel}
    (old_row,) = ns.run(image, tmp_path / "run", model=old_model).rows
    (new_row,) = ns.run(image, tmp_path / "run", **options).rows
    (fresh_row,) = ns.run(image, tmp_path / "fresh", **options).rows
    assert new_row == fresh_row
    assert new_row["fibrosis_percent"] != old_row["fibrosis_percent"]
    assert new_row["model_id"] != old_row["model_id"]


@pytest.mark.parametrize(
    ("name", "value"), [("ALGORITHM_VERSION", -1), ("compute_stain_weights_digest", lambda: "other weights")]
)
def test_id_covers_the_algorithm_and_the_shipped_weights(tissue, monkeypatch, name, value):
    model = ns.train(tissue.rgb, method="stain")
    original_id = model.id
    monkeypatch.setattr(model_module, name, value)
    assert model.id != original_id


@pytest.mark.parametrize("name", ["format-1/model", "format-1-methods/masson.otsu", "format-2/command-run/model"])
def test_saving_a_released_model_preserves_it(tmp_path, name):
    model = ns.load_model(DATA / f"{name}.safetensors")
    model.save(tmp_path / "model.safetensors")
    saved_model = ns.load_model(tmp_path / "model.safetensors")
    assert saved_model.card == model.card
    assert saved_model.id == model.id
