"""Runs the manual's examples: `python` and `sh` blocks. Those marked `console` or `py` need a user's own files."""

import re
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from napari_noisyseg.project.demo import write_demo_samples
from napari_noisyseg.training import trainer as training

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("docs")
    write_demo_samples(directory / "noisyseg-demo")
    return directory


@pytest.mark.parametrize(
    "page", [page for page in PAGES if read_code_blocks(page, "python")], ids=lambda page: page.name
)
def test_python_examples_run(page, working_directory, monkeypatch, capsys):
    monkeypatch.chdir(working_directory)
    # Accuracy is tested elsewhere.
    schedule = training._get_schedule
    monkeypatch.setattr(training, "_get_schedule", lambda *given, **named: replace(schedule(*given, **named), steps=20))
    exec("\n".join(read_code_blocks(page, "python")), {})
    assert re.search(r"\d\.\d", capsys.readouterr().out)


@pytest.mark.parametrize("page", [page for page in PAGES if read_code_blocks(page, "sh")], ids=lambda page: page.name)
def test_command_examples_run(page, working_directory):
    for line in "".join(read_code_blocks(page, "sh")).splitlines():
        command = [sys.executable, "-c", "from napari_noisyseg.cli import main; main()"]
        process = subprocess.run(
            command + shlex.split(line, comments=True)[1:], cwd=working_directory, capture_output=True
        )
        assert process.returncode == 0, (line, process.stderr)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\(([^):#]+)(?:#([^)]*))?\)", page.read_text("utf-8"))
    for target, heading in links:
        assert (page.parent / target).exists(), target
        if heading:
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text("utf-8"), re.MULTILINE)
            assert heading in [title.lower().replace(" ", "-") for title in headings], heading
