import subprocess
import sys

import typer
from typer.testing import CliRunner

from napari_noisyseg.papers.command import reproduce
from napari_noisyseg.papers.table import MeanSd, Table


def test_only_selected_table_is_printed():
    app = typer.Typer()
    app.command()(reproduce)
    result = CliRunner().invoke(app, ["gaussians", "--quick"])
    assert result.exit_code == 0
    title, _, *lines = result.stdout.strip().splitlines()
    assert title == "**Gao's Table 2: mean ± SD of 3 seeds**"
    assert {line.count("|") for line in lines} == {8}
    assert lines[-1].endswith("| 0.9833 ± 0.0015 |")


def test_cli_import_skips_torch_and_numpy():
    script = "import sys, napari_noisyseg.cli; print({'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_markdown_formats_all_cell_types():
    table = Table("Title", ["a", "b", "c", "d"], {"row": [1.26, None, MeanSd(2, 0.5), [0.1, 0.9]]}, digits=1)
    assert table.markdown().splitlines()[2:] == [
        "|  | a | b | c | d |",
        "| --- | --: | --: | --: | --: |",
        "| row | 1.3 | – | 2.0 ± 0.5 | 0.1 0.9 |",
    ]
