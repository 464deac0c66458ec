from zipfile import ZIP_DEFLATED, ZipFile

import openpyxl
import pytest

from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.project.inputs.sheet import Sample, read_sheet
from napari_noisyseg.project.inputs.spreadsheet import MAX_COLUMNS, MAX_MEGABYTES, MAX_ROWS

IMAGES = [("a/M1.2.svs", "a/M1.2"), ("a/x.png", "a/x"), ("b/x.png", "b/x"), ("12.tif", "12")]
EXPECTED = {"a/M1.2.svs": Sample("007", "mdx"), "b/x.png": Sample("8", "wild type")}


def parse_csv(directory, text, images=IMAGES):
    (directory / "sheet.csv").write_bytes(text.encode())
    return read_samples(directory / "sheet.csv", images)


def read_samples(path, images):
    return {name: sample._replace(columns=()) for name, sample in read_sheet(path, images)[0].items()}


@pytest.mark.parametrize(
    "text",
    [
        "image,subject,group\na/M1.2.svs,007,mdx\nb/x.png,8,wild type\nabsent.svs,,\n",
        "\ufeffSlides\r\n;;\r\nGenotype;Mouse ID;File name\r\nmdx;007;M1.2\r\n\r\nwild type;8;b\\x\r\n",
        "SLIDE\tAnimal\tTreatment\n m1.2.SVS \t007\tmdx\xa0\nD:\\scans\\b\\x.png\t8\twild  type\n",
        'slide, file, patient, genotype, group\n1, M1.2, 007, a, mdx\n2, ./b/x, 8, a, "wild type"\n',
        "image,subject,group\nM1.2,007,mdx\nM1.2.svs,007,mdx\nb/x,8,wild type\nc/x.png,9,mdx\n",
    ],
)
def test_common_csv_layouts_are_parsed(tmp_path, text):
    assert parse_csv(tmp_path, text) == EXPECTED


def test_missing_columns_have_defaults(tmp_path):
    assert parse_csv(tmp_path, "image\n12\n") == {"12.tif": Sample("12.tif", "")}
    assert parse_csv(tmp_path, "image,subject,group\n12,1,\n") == {"12.tif": Sample("1", "")}


def test_complete_path_outranks_suffix_match(tmp_path):
    assert list(parse_csv(tmp_path, "image\nx.png\n", [*IMAGES, ("x.png", "x")])) == ["x.png"]


def test_workbook_cells_are_read_as_displayed(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet()
    for row in (["Slides"], [], ["Image", "Mouse", "Group"], [12.0, 7.0, "mdx"], ["M1.2", 8]):
        sheet.append(row)
    sheet.merge_cells("A1:C1")
    sheet.merge_cells("C4:C5")
    sheet["B5"].number_format = "000"
    workbook.save(tmp_path / "a.xlsx")
    samples = read_samples(tmp_path / "a.xlsx", IMAGES)
    assert samples == {"12.tif": Sample("7", "mdx"), "a/M1.2.svs": Sample("008", "mdx")}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("x.png,1,a", 'row 2: "x.png" matches a/x.png and b/x.png'),
        ("12,1,a\n\n12.tif,2,a", 'row 4: "12.tif" has other values in row 2'),
        ("12,7,a\nM1.2,7,b", 'row 3: subject "7" is in group "b", but in "a"'),
        ("12,1,a\na/x,2,a\nb/x,3,b\nM1.2,1,b", 'row 5: subject "1" is in group "b", but in "a"'),
        ("12,1,pre\nM1.2,1,post", 'head that column "timepoint"'),
        ("12,1,left leg\nM1.2,1,right leg", 'subject "1" is in group "right leg"'),
        ("12,1,a\nM1.2,,a", 'row 3: "M1.2" has no subject'),
        ("12,1,a\nM1.2,ditto,a", 'row 3: "M1.2" has no subject'),
        ("12,1,mdx\nM1.2,2,MDX", 'row 3: group "MDX" is "mdx" in row 2'),
        ("12,m1,a\nM1.2,M1,a", 'row 3: subject "M1" is "m1" in row 2'),
        ("12,,a", 'row 2: "12" has no subject'),
        ("12,1\nM1.2,2,a", 'row 2: "12" has no group'),
        ("other.svs,1,a", "matches no image"),
    ],
)
def test_ambiguous_row_error_names_row(tmp_path, rows, message):
    with pytest.raises(NoisysegError, match=message):
        parse_csv(tmp_path, f"image,subject,group\n{rows}\n")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"12,1,a", 'no "image" column'),
        ("a.csv", b"image,subject,group\n12,1,mdx, treated", "more cells than the header"),
        ("a.csv", b"image,ID,group\n12,1,a\nM1.2,1,a\na/x,2,b", 'is "ID" the animal'),
        ("a.csv", "image\né".encode("cp1252"), "CSV UTF-8"),
        ("a.xlsx", b"image\n12", "Save it as"),
    ],
)
def test_invalid_file_error_gives_remedy(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(NoisysegError, match=message):
        read_sheet(tmp_path / name, IMAGES)


def test_factors_form_group_and_extra_columns_and_unused_rows_are_returned(tmp_path):
    (path := tmp_path / "a.csv").write_text("image,Mouse Nr,genotype,treatment,sex\n12,1,mdx,drug,f\ngone,2,wt,drug,m")
    samples, (note,) = read_sheet(path, IMAGES)
    assert samples["12.tif"][:2] == ("1", "mdx / drug")
    assert ("sex", "f") in samples["12.tif"].columns
    assert 'row 3: "gone"' in note


@pytest.mark.parametrize(
    ("sheets", "message"),
    [([[["12", 1, "a"]], [["12", 1, "b"]]], "other values"), ([[["12", 1.1, "a"], ["M1.2", 1.10, "a"]]], "as text")],
)
def test_ambiguous_workbook_is_rejected(tmp_path, sheets, message):
    workbook = openpyxl.Workbook()
    for rows in sheets:
        sheet = workbook.create_sheet()
        for row in (["image", "subject", "group"], *rows):
            sheet.append(row)
    workbook.save(tmp_path / "a.xlsx")
    with pytest.raises(NoisysegError, match=message):
        read_sheet(tmp_path / "a.xlsx", IMAGES)


@pytest.mark.parametrize(
    "heading", ["Specimen", "Mouse Nr", "animal_id", "Pig", "Dog", "Rabbit", "Mice", "Animal code"]
)
def test_subject_heading_synonyms(tmp_path, heading):
    samples = parse_csv(tmp_path, f"image,{heading},group\n12,1,a\nM1.2,1,a\na/x,2,a\nb/x,2,a")
    assert [sample.subject for sample in samples.values()] == ["1", "1", "2", "2"]


@pytest.mark.parametrize(
    ("heading", "cells"),
    [
        ("sample", "1122"),
        ("Tier", "1122"),
        ("Sample name", "1111"),
        ("ID", "1111"),
        ("No.", "1 2 "),
        ("#", "1112"),
        ("Ferret", "1212"),
        ("Ferret", "1111"),
        ("Ferret", "1 2 "),
        ("ID", "1234"),
    ],
)
def test_possible_subject_column_is_rejected(tmp_path, heading, cells):
    rows = map(",".join, zip(("12", "M1.2", "a/x", "b/x"), cells, "aabb", strict=True))
    with pytest.raises(NoisysegError, match=f'is "{heading}" the animal'):
        parse_csv(tmp_path, "\n".join([f"image,{heading},group", *rows]))


@pytest.mark.parametrize(("heading", "cells"), [("sex", "fffm"), ("notes", "x   "), ("ID", "    ")])
def test_unrelated_column_is_accepted(tmp_path, heading, cells):
    rows = map(",".join, zip(("12", "M1.2", "a/x", "b/x"), cells, "aabb", strict=True))
    assert (
        len({sample.subject for sample in parse_csv(tmp_path, "\n".join([f"image,{heading},group", *rows])).values()})
        == 4
    )


@pytest.mark.parametrize("prefix", ["", "P0"])
def test_subjects_numbered_per_group_are_distinct(tmp_path, prefix):
    rows = [f"12,{prefix}1,a", f"M1.2,{prefix}2,a", f"a/x,{prefix}1,b", f"b/x,{prefix}1,b"]
    samples = parse_csv(tmp_path, "\n".join(["image,Pig,group", *rows]))
    assert [sample.subject for sample in samples.values()] == [f"a {prefix}1", f"a {prefix}2", *[f"b {prefix}1"] * 2]


@pytest.mark.parametrize("heading", ["timepoint", "Time point", "Visit"])
def test_timepoint_headings(tmp_path, heading):
    (path := tmp_path / "a.csv").write_text(f"image,subject,{heading}\n12,m,pre\nM1.2,m,post")
    assert [sample.timepoint for sample in read_sheet(path, IMAGES)[0].values()] == ["pre", "post"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,subject,timepoint\n12,m,pre\nM1.2,m,", 'row 3: "M1.2" has no timepoint'),
        ("image,subject,timepoint\n12,m,pre\n12,m,post", "has other values in row 2"),
        ("image,timepoint\n12,pre\nM1.2,post", 'needs a "subject" column'),
        ("image,subject,Week\n12,m,0\nM1.2,m,12", 'both "0" and "12" under "Week"'),
        ("image,subject,Biopsy\n12,m,before\nM1.2,m,after", 'under "Biopsy"'),
        ("image,,group\n12,1,a\nM1.2,1,a", "is column 2 the animal"),
    ],
)
def test_ambiguous_unit_is_rejected(tmp_path, text, message):
    with pytest.raises(NoisysegError, match=message):
        parse_csv(tmp_path, text)


def test_subject_without_image_is_noted(tmp_path):
    (path := tmp_path / "a.csv").write_text("image,subject\n12,m1\n,m2", "utf-16")
    assert read_sheet(path, IMAGES)[1] == ['a.csv, row 3: "m2" has no image']


def create_workbook():
    workbook = openpyxl.Workbook()
    for row in (["image", "subject", "group"], ["12", "m", "a"]):
        workbook.active.append(row)
    return workbook


def test_formatted_empty_cells_are_ignored(tmp_path):
    workbook = create_workbook()
    workbook.active["XFD1048576"].number_format = "0.00"
    workbook.save(tmp_path / "a.xlsx")
    assert read_samples(tmp_path / "a.xlsx", IMAGES) == {"12.tif": Sample("m", "a")}
    assert parse_csv(tmp_path, "image,subject,group\n12,m,a\n" + ",,\r\n" * 2**20) == {"12.tif": Sample("m", "a")}


@pytest.mark.parametrize(("address", "message"), [("Z1048576", "50,000 rows"), ("XFD1", "200 columns")])
def test_distant_workbook_value_is_rejected(tmp_path, address, message):
    workbook = create_workbook()
    workbook.active[address] = "x"
    workbook.save(tmp_path / "a.xlsx")
    with pytest.raises(NoisysegError, match=message):
        read_sheet(tmp_path / "a.xlsx", IMAGES)


def test_huge_merged_range_is_rejected(tmp_path):
    workbook = create_workbook()
    workbook.active.merged_cells.add("D1:Z1048576")
    workbook.save(tmp_path / "a.xlsx")
    with pytest.raises(NoisysegError, match="100,000 merged or linked cells"):
        read_sheet(tmp_path / "a.xlsx", IMAGES)


def test_workbook_limit_applies_to_unzipped_size(tmp_path):
    create_workbook().save(tmp_path / "a.xlsx")
    with ZipFile(tmp_path / "a.xlsx", "a", ZIP_DEFLATED) as archive:
        archive.writestr("xl/worksheets/sheet2.xml", bytes(MAX_MEGABYTES * 10**6))
    with pytest.raises(NoisysegError, match="25 MB when unzipped"):
        read_sheet(tmp_path / "a.xlsx", IMAGES)


@pytest.mark.parametrize(
    ("cell", "count", "message"), [("\n12", MAX_ROWS, "50,000 rows"), (",x", MAX_COLUMNS, "200 columns")]
)
def test_oversized_csv_is_rejected(tmp_path, cell, count, message):
    with pytest.raises(NoisysegError, match=message):
        parse_csv(tmp_path, "image" + cell * count)
