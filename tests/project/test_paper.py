"""End-to-end tests from an image directory and a sample sheet to the files for a paper."""

import csv
import re
from html import unescape
from xml.etree import ElementTree

import numpy as np
import openpyxl
import pytest
import shapely
from PIL import Image
from scipy import stats
from typer.testing import CliRunner

import napari_noisyseg as ns
from napari_noisyseg import cli
from napari_noisyseg.measurements import compartments
from napari_noisyseg.report import html, overlays
from napari_noisyseg.report.tables import rank_rows_by_anomaly
from napari_noisyseg.shapes.files import write_shapes

FIBROSIS_PERCENTS = {"w1": 4, "w2": 6, "w3": 9, "m1": 25, "m2": 30, "m3": 41}
DISEASED_GROUP = "=mdx $x_1$ <b>"
OPTIONS = {"method": "stain", "stain": "masson", "pixel_size": 2}


def make_section(percent):
    """Return a square of tissue in a 4-pixel capsule, with a collagen band that is `percent` of the trimmed area."""
    labels = np.full((300, 300), 3, np.uint8)
    labels[70:230, 70:230], labels[74:226, 74:226] = 2, 1
    labels[85 : 85 + round(1.48 * percent), 74:226] = 2
    return labels


def add_collagen_texture(rgb):
    """Add noise to the collagen in `rgb`, which would otherwise be detected as ink."""
    gain = np.random.default_rng(0).uniform(0.85, 1.15, (*rgb.shape[:2], 1))
    return np.where(rgb[..., :1] == 85, rgb * gain, rgb).astype(np.uint8)


@pytest.fixture
def run_study(tmp_path, make_flat_image, save_image):
    for name, percent in FIBROSIS_PERCENTS.items():
        save_image(tmp_path / "images" / f"{name}.png", add_collagen_texture(make_flat_image(make_section(percent))))
    lines = [f"{name},{name},{'wild type' if name[0] == 'w' else DISEASED_GROUP}\n" for name in FIBROSIS_PERCENTS]
    (tmp_path / "sheet.csv").write_text("".join(["image,subject,group\n", *lines]))

    def run_with_options(**options):
        return ns.run(tmp_path / "images", tmp_path / "run", sheet=tmp_path / "sheet.csv", **OPTIONS | options)

    return run_with_options


def test_vessels_are_detected_once_per_image(run_study, monkeypatch):
    searched_masks, find_vessels = [], compartments.find_vessels
    monkeypatch.setattr(compartments, "find_vessels", lambda mask: searched_masks.append(mask) or find_vessels(mask))
    assert not run_study(vessels=True, overlays=True).failed
    assert len(searched_masks) == len(FIBROSIS_PERCENTS)


def test_output_files_agree_on_group_comparison(run_study, tmp_path):
    result, run_directory = run_study(trim=12, overlays=True), tmp_path / "run"
    values = [
        [row["fibrosis_percent"] for row in result.subjects if (row["group"], row["region"]) == (group, "all")]
        for group in ("wild type", DISEASED_GROUP)
    ]
    assert [*values[0], *values[1]] == pytest.approx(list(FIBROSIS_PERCENTS.values()), abs=0.7)
    assert [row["group"] for row in result.groups] == ["wild type", DISEASED_GROUP] * 2
    whole, rim = result.comparisons
    assert (whole["group"], whole["versus"], rim["region"]) == (DISEASED_GROUP, "wild type", "rim")
    assert whole["p"] == pytest.approx(stats.ttest_ind(*values, equal_var=False).pvalue)
    assert (whole["p_holm"], whole["family"], rim["family"]) == (whole["p"], "primary", "secondary")
    with (run_directory / "comparisons.csv").open(encoding="utf-8-sig") as file:
        assert float(next(csv.DictReader(file))["difference"]) == pytest.approx(whole["difference"])

    workbook = openpyxl.load_workbook(run_directory / "results.xlsx")
    assert workbook.sheetnames == ["summary", "subjects", "groups", "comparisons", "Prism"]
    assert not any(cell.data_type == "f" for sheet in workbook for row in sheet for cell in row)
    _, names, *lines = workbook["Prism"].iter_rows(max_col=2, values_only=True)
    assert names == ("wild type", DISEASED_GROUP)
    assert np.transpose(lines) == pytest.approx(np.array(values))

    def read_svg_text(name):
        return " ".join(" ".join(ElementTree.parse(run_directory / "figures" / name).getroot().itertext()).split())

    assert f"wild type n = 3 {DISEASED_GROUP} n = 3" in read_svg_text("groups.svg")
    assert f"p = {whole['p_holm']:.2g}" in read_svg_text("groups.svg")
    assert re.search(r"w2\.png.*m2\.png.*100 µm", read_svg_text("examples.svg"))
    assert b"/FontFile2" in (run_directory / "figures/groups.pdf").read_bytes()

    report = (run_directory / "report.html").read_text("utf-8")
    assert report.index(f"a difference of {whole['difference']:.1f} points") < report.index("doubtful")
    assert DISEASED_GROUP not in report

    overlay = np.asarray(Image.open(run_directory / "overlays/m1.jpg")).astype(int)
    assert overlay[300, 450, 1] > 200 > overlay[300, 450, 0]  # Collagen is tinted green.
    assert abs(overlay[600, 450] - (175, 55, 90)).max() < 6  # Muscle is untinted.
    assert (overlay[900:].max(-1) < 60).sum(1).max() == pytest.approx(150, abs=2)  # 100 µm is a sixth of the width.


def test_rerun_changes_no_file_and_new_trim_reuses_masks(run_study, tmp_path, contents, monkeypatch):
    run_study(overlays=True)
    before = contents(tmp_path / "run")
    monkeypatch.setattr("napari_noisyseg.project.operations.segment_image", None)
    run_study(overlays=True)
    assert contents(tmp_path / "run") == before
    assert not ns.history(tmp_path / "run")
    reversed_result = run_study(overlays=True, trim=12, versus=DISEASED_GROUP.upper())
    assert reversed_result.comparisons[0]["difference"] < 0
    assert reversed_result.rows[1]["region"] == "rim"
    after = contents(tmp_path / "run")
    assert after["masks/m1.png"] == before["masks/m1.png"]
    assert after["overlays/m1.jpg"] != before["overlays/m1.jpg"]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"versus": "sham"}, "no group 'sham'.*wild type"), ({"trim": 5, "pixel_size": None}, "pixel size is unknown")],
)
def test_invalid_options_are_rejected_before_output(run_study, tmp_path, options, message):
    with pytest.raises(ns.NoisysegError, match=message):
        run_study(**options)
    assert not (tmp_path / "run").exists()


def test_image_without_regions_counts_as_rest(run_study, tmp_path):
    write_shapes(tmp_path / "regions/m1.geojson", [ns.Shape(shapely.box(80, 80, 120, 120), name="vessels")], {})
    groups = run_study(regions=tmp_path / "regions").groups
    assert {(row["region"], row["subjects"]) for row in groups} == {("all", 3), ("rest", 3), ("vessels", 1)}


def test_methods_paragraph_reports_procedure(run_study, tmp_path):
    def read_methods_paragraph():
        return re.search('class="methods">(.*)</p>', (tmp_path / "run/report.html").read_text("utf-8"))[1]

    phrases = [
        "3 rough boxes",
        "excluded 2 outlined areas in 1 image",
        "outer 12 µm",
        "(septum and section 1)",
        "sections were outlined automatically",
        "1 could not be measured",
        "primary outcome was fibrosis in the whole tissue",
    ]
    run_study()
    assert not any(phrase in read_methods_paragraph() for phrase in phrases)
    assert "Welch" in read_methods_paragraph()
    assert "given as 2 µm" in read_methods_paragraph()
    corners = {"muscle": (90, 180), "fibrosis": (90, 88), "other": (10, 10)}
    boxes = [ns.Shape(shapely.box(x, y, x + 40, y + 20), name) for name, (x, y) in corners.items()]
    regions = [ns.Shape(shapely.box(x, 200, x + 9, 209), "exclude") for x in (150, 180)]
    write_shapes(tmp_path / "boxes/m1.geojson", boxes, {})
    write_shapes(tmp_path / "regions/m1.geojson", [*regions, ns.Shape(shapely.box(80, 80, 99, 99), name="septum")], {})
    (tmp_path / "images/w3.png").write_bytes(b"")
    run_study(method="rlr", boxes=tmp_path / "boxes", regions=tmp_path / "regions", trim=12, sections=True)
    assert [phrase for phrase in phrases if phrase not in read_methods_paragraph()] == []


def test_contact_sheet_shows_most_anomalous_images(run_study, tmp_path, make_flat_image, save_image, monkeypatch):
    monkeypatch.setattr(html, "MAX_THUMBNAILS", 3)
    for name, percent in {"m2": 22, "m3": 8, "z": 7}.items():
        save_image(tmp_path / f"images/{name}.png", add_collagen_texture(make_flat_image(make_section(percent))))
    run_study(trim=12)
    # z is flagged, because the sheet lacks it. The rest are ranked by |value - median| / (MAD + 1) within a group:
    # of (4, 6, 9) and (25, 22, 8), m3 has 14 / 4 and w3 has 3 / 3, ahead of m1 with 3 / 4.
    report = (tmp_path / "run/report.html").read_text("utf-8")
    assert re.findall(r"<h3>(\S+?)[ <]", report) == ["z.png", "m3.png", "w3.png"]
    assert report.count("image/jpeg") == 6
    assert all(f"{name}.png" in report for name in FIBROSIS_PERCENTS)


def read_report(directory):
    return unescape((directory / "run/report.html").read_text("utf-8"))


def test_report_counts_outlier_as_flagged(run_study, tmp_path):
    (tmp_path / "sheet.csv").write_text("image,subject,group\nw1,a,g\nw2,b,g\nw3,c,g\nm1,d,g")
    for name in ("m2", "m3"):
        (tmp_path / f"images/{name}.png").unlink()
    assert not any(row["flags"] for row in run_study().rows)
    assert "\n1 flagged." in read_report(tmp_path)


def test_command_compares_chosen_pairs_in_every_output(run_study, tmp_path):
    (tmp_path / "sheet.csv").write_text(
        "image,subject,group\nw1,a,wt\nw2,b,wt\nm2,c,mdx\nm3,d,mdx\nw3,e,1:10\nm1,f,1:10"
    )
    arguments = ["run", f"{tmp_path}/images", "--out", f"{tmp_path}/run", "--sheet", f"{tmp_path}/sheet.csv"]
    arguments += ["--method", "stain", "--stain", "masson", "--pixel-size", "2", "--trim", "12", "--rank-test"]
    arguments += ["--compare", "WT:mdx", "--compare", "mdx : 1:10", "--primary", "fibrosis_percent"]
    result = CliRunner().invoke(cli.app, [*arguments, "--primary-region", "All"], catch_exceptions=False)
    assert "wt: 2 subjects, 2 images." in result.output
    with (tmp_path / "run/comparisons.csv").open(encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["family"] == "primary"]
    assert [(row["versus"], row["group"]) for row in rows] == [("wt", "mdx"), ("mdx", "1:10")]
    for phrase in ("mdx with wt and 1:10 with mdx", "Welch's ANOVA gives F(2, ", "the Mann-Whitney test"):
        assert phrase in read_report(tmp_path)
    figure_text = " ".join(ElementTree.parse(tmp_path / "run/figures/groups.svg").getroot().itertext())
    assert figure_text.count("p = 0.67") >= 2  # Twice 1 / 3, the least Mann-Whitney p for two subjects a group.
    assert "Kruskal-Wallis" in figure_text


@pytest.mark.parametrize("pair", ["wt", "wt:", "mdx:1:10"])
def test_malformed_pair_is_rejected(pair):
    with pytest.raises(ns.NoisysegError, match="A:B"):
        CliRunner().invoke(cli.app, ["run", "images", "--out", "run", "--compare", pair], catch_exceptions=False)


def test_timepoints_appear_in_report_figure_and_prism(run_study, tmp_path):
    lines = ["m1,a,post", "m3,b,post", "m2,c,post", "w1,a,pre", "w2,c,pre", "w3,d,pre"]
    (tmp_path / "sheet.csv").write_text("\n".join(["image,subject,Timepoint", *lines]))
    run_study(trim=12)
    assert "within 2 subjects, a paired difference of 22." in read_report(tmp_path)
    assert "compared with pre by a two-sided paired t-test" in read_report(tmp_path)
    assert "paired" in (tmp_path / "run/figures/groups.svg").read_text("utf-8")
    _, names, *rows = openpyxl.load_workbook(tmp_path / "run/results.xlsx")["Prism"].iter_rows(
        max_col=2, values_only=True
    )
    assert names == ("pre", "post")
    assert np.array(rows, float) == pytest.approx(
        np.array([[4, 25], [np.nan, 41], [6, 30], [9, np.nan]]), abs=0.7, nan_ok=True
    )


def test_undetectable_blood_is_empty_everywhere(run_study, tmp_path):
    result = run_study(classes=["muscle", "fibrosis", "other", "blood"])
    assert all("blood was not looked for" in row["flags"] for row in result.rows)
    rows = [*result.rows, *result.subjects]
    assert {cell for row in rows for name, cell in row.items() if name.startswith("blood_")} == {None}
    assert None not in [row["fibrosis_percent_of_measured"] for row in rows]
    assert {row["measure"] for row in [*result.groups, *result.comparisons]} == {"fibrosis_percent"}
    assert "pools" not in read_report(tmp_path)
    assert "In 6 of 6 images, blood could not be measured." in read_report(tmp_path)


def test_very_wide_image_has_row_and_thumbnail(tmp_path, make_flat_image, save_image):
    labels = np.ones((8, 6000), np.uint8)
    labels[:2] = 2
    save_image(tmp_path / "wide.png", add_collagen_texture(make_flat_image(labels)))
    (row,) = ns.run(tmp_path / "wide.png", tmp_path / "run", overlays=True, **OPTIONS).rows
    assert row["status"] == "ok"
    assert read_report(tmp_path).count("image/jpeg") == 2


def test_rendering_errors_do_not_end_run(run_study, tmp_path, monkeypatch, caplog):
    def raise_error(*_):
        raise ValueError("cannot render")

    monkeypatch.setattr(overlays, "_render_mask", raise_error)
    assert [row["status"] for row in run_study().rows] == ["ok"] * 6
    assert read_report(tmp_path).count("No picture could be drawn") == 6
    assert "w2.png is left out of figures/examples" in caplog.text


def test_cited_work_has_reference(run_study, tmp_path):
    run_study(method="antn", steps=2)
    assert "Texas A&M University, 2017" in read_report(tmp_path)


def test_failures_flags_and_outliers_rank_first():
    values = {"a": 10, "b": 11, "odd": 30, "c": 10.5, "flagged": 10, "failed": None}
    rows = [
        {"image": name, "group": "g", "x": x, "status": "ok" if x else "gone", "flags": "flag" * (name == "flagged")}
        for name, x in values.items()
    ]
    ranked = [(row["image"], bool(warning)) for row, warning in rank_rows_by_anomaly(rows, "x")]
    assert ranked[:3] == [("failed", True), ("flagged", True), ("odd", True)]
    assert not any(dict(ranked[3:]).values())


def get_true_class(question):
    """Return the true class at `question`. In diseased sections, rows from 190 are fibrosis that the model misses."""
    truth = make_section(FIBROSIS_PERCENTS[question.image[:2]])
    if question.image[0] == "m":
        truth[190:226, 74:226] = 2
    centre = len(question.picture) // 2
    assert (question.picture[centre, centre] == 240).all() == (truth[question.row, question.column] == 3)
    return ("muscle", "fibrosis", "other")[truth[question.row, question.column] - 1]


def get_corrected_rows(result):
    return [row for row in result.groups if row["measure"] == "corrected_fibrosis_percent"]


def test_study_count_resumes_corrects_means_and_survives_retraining(run_study, tmp_path):
    run_study(trim=12)
    run_directory, questions = tmp_path / "run", []

    def interrupt_after_50_answers(question):
        if len(questions) == 50:
            raise KeyboardInterrupt
        questions.append(question[1:])
        return None if len(questions) == 3 else get_true_class(question)

    with pytest.raises(KeyboardInterrupt):
        ns.count_points(run_directory, interrupt_after_50_answers)
    assert "unfinished, at 50 of" in (run_directory / "report.html").read_text("utf-8")
    assert not get_corrected_rows(run_study())
    assert "corrected" not in (run_directory / "groups.csv").read_text("utf-8")

    counted_result = ns.count_points(
        run_directory, lambda question: questions.append(question[1:]) or get_true_class(question)
    )
    assert 300 < len(questions) < 400
    assert "1 skipped" in (run_directory / "report.html").read_text("utf-8")
    retrained_result = run_study(method="otsu")
    assert retrained_result.model.id != counted_result.model.id
    for result in (counted_result, retrained_result):
        healthy, diseased = get_corrected_rows(result)
        assert healthy["mean_percent"] == pytest.approx(result.groups[0]["mean_percent"], abs=0.5)
        # The missed band is 34 of the 148 trimmed rows, or 23%. It is a third of the predicted muscle (68% of the
        # tissue, about 80 points), so the standard error is 68 * sqrt(2 / 9 / 80) = 3.6, and the bound is twice that.
        assert diseased["mean_percent"] - result.groups[1]["mean_percent"] == pytest.approx(23, abs=7)
        assert result.comparisons[-1]["difference"] == pytest.approx(diseased["mean_percent"] - healthy["mean_percent"])
    # Points in the rim were not asked, so the count is unfinished without the trim.
    assert not get_corrected_rows(run_study(trim=0))


def test_study_count_requires_sample_sheet(fields, tmp_path):
    ns.run(fields, tmp_path / "run", method="stain")
    with pytest.raises(ns.NoisysegError, match="sample sheet"):
        ns.count_points(tmp_path / "run", get_true_class)
