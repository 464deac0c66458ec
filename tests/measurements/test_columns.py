import pytest

import napari_noisyseg as ns
from napari_noisyseg.measurements import columns
from napari_noisyseg.measurements.columns import Column, Measurement, get_all_columns, sum_column


def test_new_measurement_appears_in_tables_and_report(fields, tmp_path, monkeypatch):
    column = Column("tiles", "Tiles", "count", sum_column, is_compared=True)
    measurement = Measurement(lambda schema: [column], lambda region: {"tiles": len(region.prediction.tile_counts)})
    monkeypatch.setattr("napari_noisyseg.pipeline.measurement.MEASUREMENTS", [*columns.MEASUREMENTS, measurement])
    monkeypatch.setattr(columns, "MEASUREMENTS", [*columns.MEASUREMENTS, measurement])
    (tmp_path / "sheet.csv").write_text("image,subject,group\na,1,x\nb,1,x\nc,2,x\n")
    study = ns.run(fields, tmp_path / "out", method="stain", sheet=tmp_path / "sheet.csv")
    assert [row["tiles"] for row in study.subjects] == [2, 1]
    assert [row["mean_percent"] for row in study.groups if row["measure"] == "tiles"] == [pytest.approx(1.5)]
    assert "Tiles, count" in (tmp_path / "out/report.html").read_text("utf-8")


def test_every_value_has_declared_column(fields, tissue, save_image, tmp_path):
    save_image(tmp_path / "truth/a.png", tissue.truth[:200, :200])
    row = ns.run(fields, tmp_path / "out", method="stain", truth=tmp_path / "truth", score=True).rows[0]
    declared_names = {column.name for column in get_all_columns(ns.Settings().class_schema) if column.unit}
    assert set(row) - declared_names == {"image", "region", "status", "flags", "model_id"}
