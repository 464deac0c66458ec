import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch

import napari_noisyseg as ns
from napari_noisyseg.project.storage.migration import compute_format_2_model_id

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "data" / "format-1-methods"
FORMAT_1_ROWS = json.loads((FORMAT_1_DIRECTORY / "rows.json").read_bytes())


def test_model_round_trip(antn, tissue, tmp_path):
    antn.save(tmp_path / "m.safetensors")
    loaded = ns.load_model(tmp_path / "m.safetensors")
    assert (loaded.id, loaded.card) == (antn.id, antn.card)
    maps = loaded.transitions(tissue.rgb[:30, :41])["otsu"]
    assert maps.shape == (3, 3, 30, 41)
    assert np.allclose(maps.sum(1), 1, atol=1e-5)
    assert (maps == antn.transitions(tissue.rgb[:30, :41])["otsu"]).all()


def test_load_model_rejects_invalid_files(antn, tmp_path):
    antn.save(tmp_path / "intact")
    (tmp_path / "truncated").write_bytes((tmp_path / "intact").read_bytes()[:-100])
    safetensors.torch.save_file({}, tmp_path / "newer", {"napari-noisyseg": json.dumps({"format": 99})})
    safetensors.torch.save_file({}, tmp_path / "foreign")
    messages = {"truncated": "damaged", "newer": "newer release", "foreign": "not a model", "missing": "opened"}
    for name, message in messages.items():
        with pytest.raises(ns.NoisysegError, match=message):
            ns.load_model(tmp_path / name)


def test_format_1_model_reproduces_mask(make_flat_image):
    model = ns.load_model(Path(__file__).parents[1] / "data" / "format-1" / "model.safetensors")
    labels = np.repeat([[1, 2, 3]], 64, 1).repeat(64, 0)
    assert (model.card.is_adaptive, model.card.microns_per_pixel) == (False, 0.5)
    assert np.mean(ns.segment(make_flat_image(labels), model).mask[:, :] == labels) > 0.97


@pytest.mark.parametrize("name", FORMAT_1_ROWS)
def test_format_1_models_reproduce_measurements(name, tmp_path):
    model = ns.load_model(FORMAT_1_DIRECTORY / f"{name}.safetensors")
    model.save(tmp_path / "saved")
    for source in (model, tmp_path / "saved"):
        row = ns.segment(FORMAT_1_DIRECTORY / f"{name.split('.')[0]}.png", source).rows[0]
        row["model_id"] = compute_format_2_model_id(model)
        assert {column: row[column] for column in FORMAT_1_ROWS[name]} == FORMAT_1_ROWS[name]


def test_probabilities_match_mask_with_reinhard(tissue):
    pale = (255 * (tissue.rgb / 255) ** 0.5).astype(np.uint8)
    model = ns.train(pale, method="lr", sources=["stain"], reinhard=True)
    assert np.mean(model.probabilities(pale).argmax(0) + 1 == ns.segment(pale, model).mask[:, :]) > 0.995


def test_segment_rejects_option_that_contradicts_model(antn, tissue):
    with pytest.raises(ns.NoisysegError, match="trained with stain"):
        ns.segment(tissue.rgb, antn, stain="sirius-red")
