import napari_noisyseg as ns
from napari_noisyseg.models import metadata


def test_internal_error_in_one_analysis_fails_only_that_image(fields, tmp_path, monkeypatch):
    analyse_slide = metadata.analyse_slide

    def analyse_or_fail(slide, *arguments, **options):
        if slide.name == "b.png":
            raise ZeroDivisionError
        return analyse_slide(slide, *arguments, **options)

    monkeypatch.setattr(metadata, "analyse_slide", analyse_or_fail)
    study = ns.run(fields, tmp_path / "run", steps=2)
    assert [(row["image"], "ZeroDivisionError" in row["status"]) for row in study.failed] == [("b.png", True)]
