import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image
from shapely import Polygon, box

import napari_noisyseg as ns
from napari_noisyseg.parallel import disable_nested_threads


def test_every_public_name_loads():
    assert [getattr(ns, name).__name__ for name in ns.__all__] == ns.__all__


def test_result_format_follows_suffix(tissue, tmp_path):
    result = ns.segment(tissue.rgb, method="otsu")
    result.save_mask(tmp_path / "mask.png")
    result.save_table(tmp_path / "table.csv")
    assert np.array_equal(Image.open(tmp_path / "mask.png"), result.mask[:, :])
    assert f"{result.fibrosis_percent:.3f}" in (tmp_path / "table.csv").read_text("utf-8-sig")
    with pytest.raises(ns.NoisysegError, match="must end in"):
        result.save_mask(tmp_path / "mask.jpg")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"boxes": [box(0, 0, 9, 9)]}, "must be a Shape"),
        ({"regions": [ns.Shape(Polygon())]}, "with an area"),
        ({"labels": {"mine": np.ones((3, 3), int)}}, "finest level"),
        ({"pixel_size": -1}, "pixel_size"),
    ],
)
def test_annotate_rejects_invalid_arguments(tissue, options, message):
    with pytest.raises(ns.NoisysegError, match=message):
        ns.annotate(tissue.rgb, **options)


def test_api_restores_torch_thread_count(tissue):
    original_count = torch.get_num_threads()
    torch.set_num_threads(3)
    model = ns.train(tissue.rgb[:64, :64], steps=1)
    ns.segment(tissue.rgb[:64, :64], model)
    model.transitions(tissue.rgb[:64, :64])
    final_count = torch.get_num_threads()
    torch.set_num_threads(original_count)
    assert final_count == 3


def test_training_from_files_bounds_memory(tmp_path, tissue, save_image):
    paths = [save_image(tmp_path / f"{index}.bmp", np.tile(tissue.rgb, (2, 3, 1))) for index in range(60)]
    bytes_by_stage = {}
    tracemalloc.start()
    with disable_nested_threads():
        ns.train(
            paths,
            steps=1,
            progress=lambda progress: bytes_by_stage.setdefault(progress.stage, tracemalloc.get_traced_memory()[0]),
        )
    tracemalloc.stop()
    # The training tiles use about as much memory as the decoded images would.
    assert bytes_by_stage["Training"] < 1.5 * len(paths) * 6 * tissue.rgb.size


def test_training_subset_includes_annotated_images(tissue, monkeypatch):
    monkeypatch.setattr("napari_noisyseg.pipeline.training._MAX_ADAPTIVE_IMAGES", 2)
    rgb, strokes = tissue.rgb[:96, :96], np.zeros((96, 96), np.uint8)
    strokes[40] = tissue.truth[40, :96]
    assert ns.train([rgb] * 5 + [ns.annotate(rgb, strokes=strokes)], steps=1).card.image_count == 3
