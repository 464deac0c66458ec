import subprocess
import sys

import pytest

import napari_noisyseg as ns
from napari_noisyseg import cli


@pytest.fixture
def run_cli(monkeypatch, capsys):
    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["noisyseg", *map(str, arguments)])
        monkeypatch.setattr(sys, "excepthook", sys.excepthook)
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return exit_info.value.code, "".join(capsys.readouterr())

    return run_command


def test_help_skips_heavy_imports():
    code = (
        "import sys; from napari_noisyseg.cli import app; app(['run', '--help'], standalone_mode=False);"
        "sys.exit(' '.join({'torch', 'napari', 'numpy', 'scipy', 'pandas'} & set(sys.modules)) or 0)"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    assert "--method" in process.stdout


def test_cli_matches_api(run_cli, fields, tmp_path):
    assert run_cli("run", fields, "--out", tmp_path / "a", "--steps", 5, "--seed", 3, "--device", "cpu")[0] == 0
    study = ns.run(fields, tmp_path / "b", steps=5, seed=3, device="cpu")
    assert (tmp_path / "a" / "summary.csv").read_bytes() == (tmp_path / "b" / "summary.csv").read_bytes()
    model = ns.train(sorted(fields.iterdir()), steps=5, seed=3, device="cpu")
    assert ns.segment(fields / "a.png", model, device="cpu").rows[0] == study.rows[0]


def test_run_continues_after_unreadable_image(run_cli, fields, tmp_path):
    (fields / "b.png").write_bytes((fields / "b.png").read_bytes()[:5000])
    exit_code, output = run_cli("run", fields, "--out", tmp_path / "out", "--method", "kmeans")
    assert exit_code == 1
    assert "Not measured: b.png" in output
    assert sorted(path.name for path in (tmp_path / "out" / "masks").iterdir()) == ["a.png", "c.png"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--method magic", "method cannot be"),
        ("--method rlr", "nothing to learn from"),
        ("--sources none", "nothing to learn from"),
        ("--classes a,a", "name of its own"),
        ("--classes a,b --method otsu", "need classes"),
        ("--outside muscle", "no boxes"),
        ("--labels mine", "NAME=DIR"),
        ("--boxes fields", "No file in"),
        ("--masks jpeg", "not a mask format"),
        ("--masks png --masks none", "cannot go with"),
        ("--pixel-size 0", "pixel_size cannot be"),
        ("--model absent", "cannot be opened"),
        ("--sheet absent.csv", "cannot be read"),
        ("--drawn fields", "not a run folder"),
        ("--out fields/a.png/out", "is a file"),
        ("--out M\udce4rz", "not in UTF-8"),
        ("absent.png", "does not exist"),
    ],
)
def test_invalid_arguments_exit_2_with_message(run_cli, fields, monkeypatch, arguments, message):
    monkeypatch.chdir(fields.parent)
    exit_code, output = run_cli("run", "fields", "--out", "out", *arguments.split())
    assert exit_code == 2
    assert message in output


def test_demo_matches_truth(run_cli, tmp_path):
    exit_code, output = run_cli("demo", "--out", tmp_path / "demo")
    pairs = [line.split()[2:4] for line in output.splitlines() if ".ome.tif" in line]
    assert (exit_code, len(pairs)) == (0, 8)
    assert all(abs(float(measured) - float(expected)) < 1.5 for measured, expected in pairs)
    assert "How each source errs" in (tmp_path / "demo" / "report.html").read_text("utf-8")


def test_keyboard_interrupt_exits_130_and_keeps_masks(run_cli, fields, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("napari_noisyseg.project.study.commit_project", interrupt)
    assert run_cli("run", fields, "--out", tmp_path / "out", "--method", "stain")[0] == 130
    assert len(list((tmp_path / "out" / "masks").iterdir())) == 3
