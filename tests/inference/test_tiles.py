import numpy as np
import pytest
import shapely
import torch
from PIL import Image

import napari_noisyseg as ns
from napari_noisyseg.inference.predictor import Predictor
from napari_noisyseg.inference.tiles import TileLabeller
from napari_noisyseg.masks.pyramid import MASK_TILE_SIZE
from napari_noisyseg.pipeline.segmentation import segment_image
from napari_noisyseg.progress import run_to_completion
from napari_noisyseg.tiling import Window


@pytest.fixture(scope="module")
def wide_rgb(tissue):
    return np.pad(tissue.rgb[:203], ((0, 0), (0, MASK_TILE_SIZE + 5), (0, 0)), "symmetric")


def test_tiled_mask_matches_whole_image(antn, wide_rgb):
    result = ns.segment(wide_rgb, antn)
    white_point = result.prediction.reader.analysis.colour_transform.white_point
    is_equal = result.mask[:, :] == antn.probabilities(wide_rgb, white=white_point).argmax(0) + 1
    assert is_equal.mean() >= 0.999
    assert is_equal[:, MASK_TILE_SIZE - 4 : MASK_TILE_SIZE + 4].mean() >= 0.995


@pytest.mark.parametrize("pixel_size", [0.5, 0.25, 0.33, 0.7])
def test_labels_are_independent_of_tiling(antn, wide_rgb, pixel_size):
    result = ns.segment(wide_rgb, antn, pixel_size=pixel_size)
    seam_window = Window(13, MASK_TILE_SIZE - 51, 190, MASK_TILE_SIZE + 70)
    labeller = TileLabeller(antn, result.prediction.reader, result.prediction.annotations, antn.card.settings)
    assert np.mean(labeller(seam_window)[0] == result.mask[seam_window.slices]) >= 0.9999


@pytest.mark.parametrize("pixel_size", [0.25, 0.33, 0.7])
def test_resampled_image_preserves_areas_and_alignment(antn, tissue, pixel_size):
    size = (round(384 * 0.5 / pixel_size),) * 2
    result = ns.segment(np.array(Image.fromarray(tissue.rgb).resize(size)), antn, pixel_size=pixel_size)
    expected = ns.segment(tissue.rgb, antn, pixel_size=0.5)
    assert result.fibrosis_percent == pytest.approx(expected.fibrosis_percent, abs=1)
    assert result.rows[0]["muscle_mm2"] == pytest.approx(expected.rows[0]["muscle_mm2"], rel=0.02)
    truth = np.array(Image.fromarray(tissue.truth).resize(size, Image.Resampling.NEAREST))
    agreement = {
        (y, x): np.mean(np.roll(result.mask[:, :], (y, x), (0, 1)) == truth) for y in (-1, 0, 1) for x in (-1, 0, 1)
    }
    assert max(agreement, key=agreement.get) == (0, 0)


def test_missing_pixel_size_is_flagged(antn, healthy):
    row = ns.segment(healthy.rgb, antn).rows[0]
    assert "pixel size" in row["flags"]
    assert row["muscle_mm2"] is None


def test_glass_is_not_decoded(antn, tissue):
    rgb, reads = np.full((256, 4 * MASK_TILE_SIZE, 3), 240, np.uint8), []
    rgb[:, :384] = tissue.rgb[:256]

    class RecordingArray:
        shape, dtype, ndim = rgb.shape, rgb.dtype, 3

        def __getitem__(self, key):
            reads.append(key[1].stop)
            return rgb[key]

    result = ns.segment(ns.annotate([RecordingArray(), rgb[::4, ::4]]), antn)
    assert 0 < max(reads) < 2 * MASK_TILE_SIZE
    assert (result.mask[:, MASK_TILE_SIZE:] == 3).all()


def test_out_of_memory_halves_strip_height(antn, profile, tissue, monkeypatch):
    predictor = Predictor(antn.network, profile, torch.device("cpu"))
    expected, label, max_height = predictor(tissue.rgb), predictor._predict_strip, 200

    def predict_or_fail(pixels):
        if len(pixels) > max_height:
            raise RuntimeError("CUDA out of memory")
        return label(pixels)

    monkeypatch.setattr(predictor, "_predict_strip", predict_or_fail)
    assert np.mean(predictor(tissue.rgb) == expected) >= 0.9999
    max_height = 0
    with pytest.raises(RuntimeError, match="out of memory"):
        predictor(tissue.rgb)


def test_excessive_pixel_size_is_rejected(antn, tissue):
    with pytest.raises(ns.NoisysegError, match="far coarser"):
        ns.segment(tissue.rgb, antn, pixel_size=264)


@pytest.mark.parametrize("features", ["colour", "context", "hsv"])
def test_regression_mask_matches_probabilities(tissue, wide_rgb, features):
    strokes = np.zeros_like(tissue.truth)
    strokes[::16] = tissue.truth[::16]
    model = ns.train(ns.annotate(tissue.rgb, strokes=strokes), method="rlr", features=features)
    result = ns.segment(wide_rgb, model)
    expected = (
        model.probabilities(wide_rgb, white=result.prediction.reader.analysis.colour_transform.white_point).argmax(0)
        + 1
    )
    assert np.mean(result.mask[:, :] == expected) >= 0.9999


def test_exclusion_relabels_only_its_tile(antn, tissue, monkeypatch):
    rgb = np.pad(tissue.rgb[:256], ((0, 0), (0, 3 * MASK_TILE_SIZE - 384), (0, 0)), "symmetric")
    before, labelled_tiles, label = ns.segment(rgb, antn).prediction, [], TileLabeller.__call__
    outline = ns.Shape(shapely.box(265, 9, 503, 240), "exclude")
    image = ns.annotate(rgb, regions=[outline])
    expected = ns.segment(image, antn).mask[:, :]
    monkeypatch.setattr(TileLabeller, "__call__", lambda self, tile: labelled_tiles.append(tile) or label(self, tile))
    after = run_to_completion(segment_image(image, antn, antn.card.settings, previous_prediction=before))
    assert len(labelled_tiles) == 1
    assert np.array_equal(after.mask.levels[0][:, :], expected)
    assert not expected.all()
