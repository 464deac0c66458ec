import numpy as np
import pytest

import napari_noisyseg as ns
from napari_noisyseg.errors import UnknownStainError


@pytest.fixture
def tissue():
    return ns.sample_tissue((256, 256), seed=3, severity=0.2)


@pytest.fixture
def ambiguous_path(monkeypatch, tmp_path, save_image, tissue):
    """A trichrome image whose stain every caller finds to be in doubt."""

    def raise_unknown_stain(*_):
        raise UnknownStainError("Pass --stain.")

    for module in ("pipeline.training", "pipeline.estimation", "gui.steps.slide"):
        monkeypatch.setattr(f"napari_noisyseg.{module}.select_unambiguous_stain", raise_unknown_stain)
    return save_image(tmp_path / "liver.png", tissue.rgb)


def test_question_shows_both_candidates_and_no_result(user, ambiguous_path, tissue):
    panel, state, estimates = user.panel, user.session.state, []
    user.open_path(ambiguous_path)
    assert panel.slide_step.stain_combo.currentText() == "In doubt: choose it"
    state.progress_reported.connect(lambda _: estimates.append(state.estimate or state.partial_result))
    user.click_next_action()
    assert set(estimates) == {None}
    assert (user.project.model, user.project.settings.stain, panel.headline_label.text()) == (None, None, "")
    assert not any(user.session.scene.is_visible(name) for name in ("prediction", "preview"))
    assert "liver.png" in panel.message_label.text()
    assert "--stain" not in panel.message_label.text()

    masson, sirius_red = state.stain_question.candidates
    assert masson.fibrosis_percent == pytest.approx(tissue.fibrosis_percent, abs=3)
    assert abs(sirius_red.fibrosis_percent - masson.fibrosis_percent) > 5
    is_tinted = masson.thumbnail[..., 1] > masson.thumbnail[..., ::2].max(-1).astype(int) + 30
    assert np.mean(is_tinted == (tissue.truth == 2)) > 0.9
    button = panel.stain_chooser.buttons["masson"]
    assert button.caption_label.text() == "Masson's trichrome: collagen is blue or green"
    assert button.percent_label.text() == f"≈ {masson.fibrosis_percent:.0f}% fibrosis"
    for button in panel.stain_chooser.buttons.values():
        assert button.visibleRegion().boundingRect() == button.rect()
        assert button.caption_label.heightForWidth(button.caption_label.width()) <= button.caption_label.height()
    assert user.dock.window().height() <= 730
    assert panel.width() < 380

    user.select_item(panel.slide_step.stain_combo, "masson")
    assert not panel.stain_chooser.isVisible()


@pytest.mark.parametrize("is_study", [False, True], ids=["one click", "study"])
def test_answer_resumes_action_and_is_saved(user, ambiguous_path, tissue, tmp_path, is_study):
    panel = user.panel
    user.session.controller.update_settings(method="stain")
    user.open_path(ambiguous_path)
    user.mock_file_dialogs(tmp_path / "run")
    user.click(panel.study_step.run_button if is_study else panel.next_action_button)
    assert panel.stain_chooser.isVisible()
    user.click(panel.stain_chooser.buttons["masson"])
    assert not panel.stain_chooser.isVisible()
    assert float(panel.headline_label.text().partition("%")[0]) == pytest.approx(tissue.fibrosis_percent, abs=3)
    assert (tmp_path / "run/summary.csv").exists() == is_study

    user.click_menu_item("Save")
    user.click_menu_item("New")
    assert user.project.settings.stain is None
    user.open_path(tmp_path / "run")
    assert panel.slide_step.stain_combo.currentText() == "Masson's trichrome"
    user.click(panel.train_step.train_button)
    assert not panel.stain_chooser.isVisible()
    assert not user.session.state.has_error
