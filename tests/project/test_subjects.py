import re
import subprocess
import sys

import numpy as np
import pytest
import tifffile

import napari_noisyseg as ns
from napari_noisyseg.measurements.groups import (
    GroupKey,
    build_group_rows,
    collect_subject_values,
    compute_group_means,
    group_rows,
)


@pytest.fixture(scope="module")
def study(tmp_path_factory, make_flat_image):
    directory = tmp_path_factory.mktemp("study")
    (directory / "images").mkdir()
    for name, fibrosis_height, pixel_size in [
        ("a1", 20, 0.5),
        ("a2", 120, 1),
        ("b", 60, 1),
        ("c&d", 100, 1),
        ("stray", 0, 1),
    ]:
        labels = np.ones((200, 200), int)
        labels[:fibrosis_height] = 2
        metadata = {"PhysicalSizeX": pixel_size, "PhysicalSizeY": pixel_size}
        path = directory / "images" / f"{name}.ome.tif"
        tifffile.imwrite(path, make_flat_image(labels), photometric="rgb", metadata=metadata)
    (directory / "images" / "b2.png").write_text("broken")
    lines = ["image,subject,group", "a1,A,mdx", "a2,A,mdx", "b,B,mdx", "b2,B,mdx", "c&d,<script>,<i>wt"]
    (directory / "sheet.csv").write_text("\n".join(lines))
    return ns.run(directory / "images", directory / "out", method="stain", sheet=directory / "sheet.csv")


def test_subject_pools_slides_by_area(study):
    first, second, _ = study.subjects
    # 10% of one unit of area and 60% of four.
    assert first["fibrosis_percent"] == pytest.approx(50)
    assert first["fibrosis_percent_of_section"] == pytest.approx(50)
    assert first["fibrosis_mm2"] == pytest.approx(0.025)
    assert (second["images"], second["flags"]) == (1, "1 of its images could not be measured")
    assert "not in the sample sheet" in study.rows[-1]["flags"]


def test_group_mean_averages_subjects(study):
    pair, single = study.groups
    assert (pair["subjects"], pair["mean_percent"], pair["sd_percent"]) == pytest.approx((2, 40, 200**0.5))
    assert single["sd_percent"] is single["low_percent"] is None
    assert "mdx,all,fibrosis_percent,2,40.000,14.142" in (study.folder / "groups.csv").read_text("utf-8-sig")


def test_rows_hold_plain_python_values(study):
    rows = [*study.rows, *study.subjects, *study.groups, *study.comparisons]
    assert {type(value) for row in rows for value in row.values()} == {str, int, float, type(None)}


@pytest.mark.parametrize("names", [("b", "a"), ("NA", ""), ("01", "1"), ("\udce9", "\udce8"), ("a\0b", "a\0c")])
def test_grouping_preserves_names_and_order(names):
    rows = [{"subject": name, "region": region} for region in ("z", "all") for name in (*names, None)]
    expected = [((row["subject"], row["region"]), [row, row]) for row in rows if row["subject"] is not None]
    assert list(group_rows(rows * 2, "subject", "region").items()) == expected


def test_run_without_sheet_does_not_import_pandas(fields, tmp_path):
    code = "import sys, napari_noisyseg as ns; ns.run(*sys.argv[1:], method='stain'); print('pandas' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code, fields, tmp_path / "out"], text=True)
    assert output.strip() == "False"


def test_group_interval_uses_student_t():
    subjects = [{"subject": value, "group": "g", "region": "all", "fibrosis_percent": value} for value in (18, 20, 22)]
    (row,) = build_group_rows(
        compute_group_means(collect_subject_values(subjects, ns.Settings().class_schema, [GroupKey("g")]))
    )
    assert (row["low_percent"], row["high_percent"]) == pytest.approx((15.032, 24.968), abs=0.001)


def test_report_begins_with_group_sizes(study):
    report = (study.folder / "report.html").read_text("utf-8")
    assert "</h1>\n<p>mdx: 2 subjects, 3 images. &lt;i&gt;wt: 1 subject, 1 image.</p>" in report


def test_report_is_self_contained_and_escapes_names(study):
    report = (study.folder / "report.html").read_text("utf-8")
    assert "&lt;script&gt;" in report
    assert not re.search("<script|<i>|c&d|https?:", report)
    assert {link[:5] for link in re.findall('(?:src|href)="([^"]*)', report)} == {"data:", "#imag", "#meth"}
    assert "50.0" in report
    assert "image/svg+xml" in report
