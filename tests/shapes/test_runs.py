"""Annotation files as a run finds, applies and reports them."""

import gzip
import json

import numpy as np
import pytest
import shapely
import tifffile
from PIL import Image
from roifile import ROI_TYPE, ImagejRoi

import napari_noisyseg as ns

EXCLUSION = {
    "type": "Feature",
    "geometry": shapely.box(0, 0, 64, 128).__geo_interface__,
    "properties": {"name": "exclude"},
}


@pytest.fixture
def run_study(tmp_path):
    pixels = np.full((128, 128, 3), (170, 50, 70), np.uint8)
    pixels[:, 32:96] = (60, 90, 180)
    pixels[:16] = 245
    for name in ("images", "regions"):
        (tmp_path / name).mkdir()
    for name in "ab":
        Image.fromarray(pixels).save(tmp_path / f"images/{name}.png")

    def run_study(**options):
        study = ns.run([tmp_path / "images"], tmp_path / "output", method="stain", stain="masson", **options)
        return {row["image"]: row for row in study.rows if row["region"] == "all"}

    return run_study


@pytest.mark.parametrize("has_earlier_result", [False, True])
def test_unreadable_regions_stop_only_their_image(tmp_path, run_study, has_earlier_result):
    if has_earlier_result:
        assert run_study()["b.png"]["status"] == "ok"
    (tmp_path / "regions/a.geojson.gz").write_bytes(gzip.compress(json.dumps(EXCLUSION).encode()))
    (tmp_path / "regions/b.geojson").write_text(json.dumps(EXCLUSION)[:-9])
    rows = run_study(regions=tmp_path / "regions")
    assert rows["a.png"]["status"] == "ok"
    assert "exclusions are unknown: b.geojson cannot be read" in rows["b.png"]["status"]

    (tmp_path / "regions/b.geojson").write_text(json.dumps(EXCLUSION))
    rows = run_study(regions=tmp_path / "regions")
    assert rows["b.png"]["muscle_px"] == rows["a.png"]["muscle_px"] > 0


@pytest.mark.parametrize("is_given_as_regions", [False, True])
def test_overlay_exclusion_is_applied(tmp_path, run_study, is_given_as_regions):
    roi = ImagejRoi(roitype=ROI_TYPE.RECT, right=64, bottom=128, name="exclude").tobytes()
    pixels = np.asarray(Image.open(tmp_path / "images/a.png"))
    tifffile.imwrite(tmp_path / "images/c.tif", pixels, imagej=True, metadata={"Overlays": [roi]})
    directory = tmp_path / ("images" if is_given_as_regions else "regions")
    (directory / "a.geojson").write_text(json.dumps(EXCLUSION))
    rows = run_study(regions=directory)
    assert rows["c.tif"]["muscle_px"] == rows["a.png"]["muscle_px"] < rows["b.png"]["muscle_px"]
