import csv

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.report.tables import write_table


def write_and_read_table(directory, rows):
    write_table(directory / "a.csv", rows)
    with (directory / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def test_columns_are_ordered_union(tmp_path):
    rows = [{"b": 'é,"x"\n', "a": None}, {"c": np.int64(5_000_000_001), "a": float("nan")}]
    assert write_and_read_table(tmp_path, rows) == [["b", "a", "c"], ['é,"x"\n', "", ""], ["", "", "5000000001"]]
    assert (tmp_path / "a.csv").read_bytes().startswith(b"\xef\xbb\xbfb,a,c")


def test_numbers_use_positional_notation(tmp_path):
    row = {"a_percent": 100 / 3, "b_percent": -1e-9, "a_mm2": 6.25e-8, "b_mm2": 1234567.25, "change": -2.5}
    assert write_and_read_table(tmp_path, [row])[1] == ["33.333", "0.000", "0.0000000625", "1234567.25", "-2.5"]


@pytest.mark.parametrize("text", ["=1+1", "+/+", "-/-", "@a", "\t=1", "\r=1"])
def test_formula_prefixes_are_escaped(tmp_path, text):
    assert write_and_read_table(tmp_path, [{text: text}]) == [[f"'{text}"]] * 2


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(st.floats(-1e18, 1e18))
def test_floats_preserve_six_digits(tmp_path_factory, value):
    _, (cell,) = write_and_read_table(tmp_path_factory.getbasetemp(), [{"area": value}])
    assert "e" not in cell
    assert float(cell) == pytest.approx(value, rel=1e-5, abs=0)


def test_write_error_names_file(tmp_path):
    (tmp_path / "a.csv").mkdir()
    with pytest.raises(NoisysegError, match=r"a\.csv cannot be written"):
        write_table(tmp_path / "a.csv", [{"a": 1}])
