from collections import Counter

import pytest

import napari_noisyseg as ns
from napari_noisyseg.models import metadata
from napari_noisyseg.project import image as project_image
from napari_noisyseg.project import slide_cache


@pytest.fixture
def call_counts(monkeypatch):
    counts = Counter()

    open_slide, analyse_slide = project_image.open_slide, metadata.analyse_slide

    def open_and_count(path, **options):
        counts["open_slide", path.name] += 1
        return open_slide(path, **options)

    def analyse_and_count(slide, *arguments, **options):
        counts["analyse_slide", slide.name] += 1
        return (yield from analyse_slide(slide, *arguments, **options))

    monkeypatch.setattr(project_image, "open_slide", open_and_count)
    monkeypatch.setattr(metadata, "analyse_slide", analyse_and_count)
    return counts


def test_run_opens_and_analyses_images_once(fields, tmp_path, call_counts):
    assert not ns.run(fields, tmp_path / "run", steps=2).failed
    assert call_counts == {(step, f"{name}.png"): 1 for step in ("open_slide", "analyse_slide") for name in "abc"}


def test_evicted_slide_is_reopened_but_not_reanalysed(fields, tmp_path, call_counts, monkeypatch):
    monkeypatch.setattr(slide_cache, "_MAX_PIXELS", 1)
    assert not ns.run(fields, tmp_path / "run", steps=2).failed
    assert call_counts["open_slide", "a.png"] > 1
    assert [call_counts["analyse_slide", f"{name}.png"] for name in "abc"] == [1, 1, 1]
