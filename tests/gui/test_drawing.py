import numpy as np
import pytest
import shapely
import tifffile
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QInputDialog

from napari_noisyseg.gui.layers.changes import CHANGES_LAYER
from napari_noisyseg.gui.layers.overlays import ARTEFACTS_LAYER, PREVIEW_LAYER, REVIEW_MAP_LAYER
from napari_noisyseg.simulation.boxes import rough_boxes
from napari_noisyseg.tiling import Window

TOP, LEFT = 2048, 3072
CLASSES = ("muscle", "fibrosis", "other")


def test_boxes_and_mask_align_on_scaled_multiscale_slide(user, pyramid, field):
    user.open_path(pyramid)
    image = user.viewer.layers["slide.ome.tif"]
    assert image.multiscale
    assert tuple(image.scale) == (0.25, 0.25)
    assert user.viewer.canvas.overlays.scale_bar.visible
    user.panel.expand_step(user.panel.labels_step)
    user.set_view(TOP + 512, LEFT + 640, 0.5)
    expected_boxes = rough_boxes(field.truth, CLASSES, boxes_per_class=1, side=48, purity=0.8)
    for number, box in enumerate(expected_boxes, 1):
        left, top, right, bottom = 2 * np.array(box.geometry.bounds) + (LEFT, TOP, LEFT, TOP)
        assert not user.session.scene.is_visible(PREVIEW_LAYER)
        user.press_key(str(number))
        user.drag((top, left), (bottom, right))
        user.wait_until_idle()
        assert user.annotations.boxes[-1].label == box.label
        assert user.annotations.boxes[-1].geometry.bounds == pytest.approx((left, top, right, bottom), abs=2.1)
    assert list(user.viewer.layers["boxes"].text.values) == list(CLASSES)
    assert len(np.unique(user.viewer.layers["boxes"].edge_color, axis=0)) == 3

    points = np.argwhere(np.ones((512, 640)))[::997]
    world_points = [image.data_to_world((TOP + 2 * y + 0.4, LEFT + 2 * x + 0.4)) for y, x in points]
    preview = user.viewer.layers["preview"]
    preview_labels = [preview.data[tuple(np.round(preview.world_to_data(world)).astype(int))] for world in world_points]
    assert preview.visible
    assert np.mean(preview_labels == field.truth[*points.T]) > 0.93

    user.select_item(user.panel.train_step.method_combo, "rlr")
    user.click_next_action()
    assert np.mean(user.mask[TOP : TOP + 1024 : 2, LEFT : LEFT + 1280 : 2] == field.truth) > 0.93
    assert (user.mask[:TOP] == 3).all()

    # On the screen, the prediction is lime where the mask is fibrosis.
    user.viewer.layers["prediction"].opacity = 1
    user.viewer.layers["boxes"].visible = False
    user.set_view(TOP + 500, LEFT + 600, 4)
    screen = user.viewer.screenshot(flash=False)
    points = np.argwhere(np.ones((100, 100)))[::7] + np.array([TOP + 450, LEFT + 550])
    colours = np.array([screen[*user.to_canvas_position(y + 0.5, x + 0.5)[::-1].astype(int)][:3] for y, x in points])
    is_lime, is_fibrosis = (colours == (0x7D, 0xFF, 0x3C)).all(1), user.mask[*points.T] == 2
    assert is_fibrosis.any()
    assert np.mean(is_lime == is_fibrosis) > 0.995


def test_stroke_updates_model_and_supports_undo(user, pyramid):
    user.open_path(pyramid)
    # The step count of a default update: relabelling muscle as glass needs that many.
    user.session.controller.update_settings(steps=100)
    user.click_next_action()
    user.panel.expand_step(user.panel.review_step)
    row, column = TOP + 400, LEFT + 500
    user.set_view(row, column, 2)
    user.press_key("3")
    user.drag((row, column - 40), (row, column + 40))
    user.wait_until_idle()
    (stroke,) = user.annotations.strokes
    assert stroke.label == "other"
    assert (stroke.geometry.centroid.y, stroke.geometry.centroid.x) == pytest.approx((row, column), abs=1.6)
    assert user.panel.next_action_button.text() == "Learn from the strokes"
    fraction_before = np.mean(user.mask[row, column - 40 : column + 40] == 3)
    user.click_next_action()
    assert np.mean(user.mask[row, column - 40 : column + 40] == 3) > fraction_before + 0.3

    user.viewer.layers["strokes"].undo()
    user.qtbot.waitUntil(lambda: not user.annotations.strokes)
    user.viewer.layers["strokes"].redo()
    user.qtbot.waitUntil(lambda: len(user.annotations.strokes) == 1)
    # The canvas follows the view, and what was painted elsewhere stays.
    user.set_view(300, 300, 2)
    user.drag((300, 280), (300, 320))
    user.wait_until_idle()
    assert len(user.annotations.strokes[0].geometry.geoms) == 2
    assert user.annotations.strokes[0].geometry.contains(shapely.Point(300, 300).union(shapely.Point(column, row)))


def test_table_updates_with_regions_and_exclusions(user, image_directory):
    user.open_path(image_directory)
    user.click_next_action()
    full_mask, step = user.mask, user.panel.measure_step
    user.panel.expand_step(step)
    step.region_name_edit.setText("left")
    user.click(step.draw_region_button)
    user.drag((50, 50), (50, 300), (400, 300), (400, 50), (60, 50))
    user.wait_until_idle()
    region_mask = full_mask[50:400, 50:300]
    assert step.results_table.item(1, 0).text() == "left"
    assert float(step.results_table.item(1, 1).text()) == pytest.approx(
        100 * np.sum(region_mask == 2) / np.sum(region_mask < 3), abs=1
    )
    user.click(step.exclude_button)
    user.drag((100, 400), (100, 600), (300, 600), (300, 400), (110, 400))
    user.wait_until_idle()
    assert (user.mask[130:270, 430:570] == 0).all()
    assert np.mean(user.mask[:, :380] == full_mask[:, :380]) > 0.99
    assert user.session.state.image.result.rows[0]["fibrosis_px"] == np.sum(user.mask == 2)
    user.click(step.delete_button)
    assert np.array_equal(user.mask, full_mask)
    assert len(user.annotations.regions) == 1


def test_ellipse_box_keeps_area_and_survives_layer_deletion(user, image_directory):
    user.open_path(image_directory)
    user.panel.expand_step(user.panel.labels_step)
    user.click(user.panel.labels_step.class_buttons.buttons[1])
    user.viewer.layers["boxes"].mode = "add_ellipse"
    user.drag((100, 100), (200, 300))
    assert user.annotations.boxes[0].geometry.area == pytest.approx(np.pi * 50 * 100, rel=0.04)
    user.viewer.layers.remove("boxes")
    user.click(user.panel.labels_step.class_buttons.buttons[0])
    user.drag((300, 300), (350, 350))
    assert [box.label for box in user.annotations.boxes] == ["fibrosis", "muscle"]
    assert "other" in user.panel.labels_step.status_label.text()


def test_class_edits_update_boxes(user, image_directory, monkeypatch):
    user.open_path(image_directory)
    step = user.panel.labels_step
    user.panel.expand_step(step)
    monkeypatch.setattr(QInputDialog, "getText", lambda *_, **__: ("nerve", True))
    user.session.run_action(step.add_class)
    user.click(user.panel.next_action_button)
    assert "Nothing is labelled nerve" in user.panel.message_label.text()
    user.press_key("4")
    user.drag((100, 100), (150, 150))
    monkeypatch.setattr(QInputDialog, "getText", lambda *_, **__: ("adipose", True))
    user.session.run_action(step.rename_class, 3)
    assert user.annotations.boxes[0].label == "adipose"
    assert list(user.viewer.layers["boxes"].text.values) == ["adipose"]
    user.session.run_action(step.remove_class, 3)
    assert user.session.state.has_error
    assert len(user.project.settings.classes) == 4


def test_add_and_remove_training_tiles(user, pyramid):
    user.open_path(pyramid)
    user.click(user.panel.slide_step.tiles_checkbox)
    default_tiles = user.session.drawing_presenter.get_training_tiles()
    assert len(user.viewer.layers["training tiles"].data) == len(default_tiles) > 1
    assert all(tile.geometry.intersects(shapely.box(LEFT, TOP, LEFT + 1280, TOP + 1024)) for tile in default_tiles)
    user.set_view(500, 500, 2)
    user.click(user.panel.slide_step.add_view_button)
    assert user.annotations.tiles[:-1] == default_tiles
    assert user.annotations.tiles[-1].geometry.contains(shapely.Point(500, 500))
    user.click(user.panel.slide_step.remove_tile_button)
    assert user.annotations.tiles == default_tiles


def test_external_layers_as_image_and_source(user, field, image_directory):
    user.open_path(image_directory / "b.ome.tif")
    user.viewer.add_image(field.rgb, name="external", scale=(2, 2), translate=(100, -50), rotate=90)
    user.wait_until_idle()
    user.viewer.add_labels(field.truth.astype(np.int32), name="rough", scale=(2, 2))
    user.panel.labels_step.layer_list.item(0).setCheckState(Qt.CheckState.Checked)
    user.click_next_action()
    assert user.project.model.card.source_names == ("kmeans", "otsu", "stain", "rough")
    external_layer, prediction_layer = user.viewer.layers["external"], user.viewer.layers["prediction"]
    assert user.viewer.layers.index(external_layer) < user.viewer.layers.index(prediction_layer)
    assert prediction_layer.data_to_world((7, 300)) == pytest.approx(external_layer.data_to_world((7, 300)))
    assert user.session.state.image.result.rows[0]["fibrosis_mm2"] is None


def test_review_maps_cover_view_and_have_titles(user, pyramid):
    user.open_path(pyramid)
    user.click_next_action()
    step, scene = user.panel.review_step, user.session.scene
    user.panel.expand_step(step)
    user.press_key("h")
    assert not user.viewer.layers["prediction"].visible
    user.press_key("h")
    user.click(step.outline_checkbox)
    assert user.viewer.layers["prediction"].visible
    assert user.viewer.layers["prediction"].contour

    user.session.change_presenter.set_layer_visible(True)
    user.session.run_action(user.session.review_presenter.select_map)
    user.wait_until_idle()
    assert not scene.is_visible(CHANGES_LAYER)
    assert "K-Means misses collagen" in scene.get_layer(REVIEW_MAP_LAYER).name
    assert not step.mask_checkbox.isChecked()
    assert scene.get_layer(REVIEW_MAP_LAYER).data.max() > 0
    user.select_item(step.map_kind_combo, "")
    assert user.session.review_presenter.review_maps is None

    user.press_key("n")
    user.wait_until_idle()
    view = scene.get_visible_window()
    assert view.clip_to(Window(TOP, LEFT, TOP + 1024, LEFT + 1280)).area
    assert view.area < 1_000_000
    user.select_item(step.map_kind_combo, "probability")
    layer = scene.get_layer(REVIEW_MAP_LAYER)
    map_window = user.session.review_presenter.review_maps.window.rescale(2)
    assert layer.name == "Chance that it is fibrosis"
    assert map_window.area < 1.2 * view.area
    assert np.mean((layer.data > 0.5) == (user.mask[map_window.slices][::2, ::2] == 2)) > 0.98
    assert layer.data_to_world((0, 0)) == pytest.approx(0.25 * (np.array(map_window[:2]) + 0.5))

    for kind, title in [
        ("uncertainty", "How unsure the model is"),
        ("trust", "Chance that K-Means is right"),
        ("disagreement", "K-Means disagrees here"),
    ]:
        user.select_item(step.map_kind_combo, kind)
        assert layer.name == title
        assert 0 < layer.data.mean() < 1
    user.select_item(step.map_kind_combo, "transition")
    otsu_index = next(
        index for index in range(step.map_subject_combo.count()) if ": Otsu" in step.map_subject_combo.itemText(index)
    )
    user.select_item(step.map_subject_combo, otsu_index)
    assert layer.name == f"Chance that {step.map_subject_combo.currentText().split(': ')[1]}"
    assert layer.name_overlay.visible
    user.press_key("n")
    user.wait_until_idle()
    maps = user.session.review_presenter.review_maps
    _, true_index, observed_index = user.session.review_presenter.get_selected_error()
    assert ((maps.probabilities.argmax(0) == true_index) & (maps.source_labels["otsu"] == observed_index + 1)).any()
    user.qtbot.mouseClick(
        step.heat_map, Qt.MouseButton.LeftButton, pos=step.heat_map.get_cell_rect(1, 2).center().toPoint()
    )
    assert layer.name == "Chance that Otsu misses collagen, calling it empty space"
    user.viewer.cursor.position = user.viewer.scene.camera.center[-2:]
    assert step.heat_map.title == "Under the cursor, Otsu says"
    assert step.heat_map.matrix.sum(1) == pytest.approx(1, abs=1e-3)


def test_tissue_and_glass_overrides(user, tmp_path, field):
    rgb = field.rgb.copy()
    rgb[440:448, 400:560], rgb[80:120, 80:120] = 0, (225, 220, 230)
    # A black caption cannot be read on muscle this dark.
    rgb[20:50, 10:70] = 180, 70, 80
    tifffile.imwrite(tmp_path / "a.tif", rgb)
    user.open_path(tmp_path / "a.tif")
    user.click_next_action()
    step = user.panel.slide_step
    user.panel.expand_step(step)
    assert user.viewer.layers[ARTEFACTS_LAYER].data.any()
    assert not user.mask[442:446, 420:540].any()
    user.click(step.tissue_button)
    user.drag((400, 350), (400, 610), (490, 610), (490, 350), (405, 350))
    user.wait_until_idle()
    assert not user.session.drawing_presenter.regions.is_background_light(40, 20)
    assert user.session.drawing_presenter.regions.is_background_light(110, 80)
    assert not user.viewer.layers[ARTEFACTS_LAYER].data.any()
    assert user.mask.all()
    user.click(step.glass_button)
    user.drag((100, 100))
    user.wait_until_idle()
    assert user.session.state.reader.analysis.colour_transform.glass_colour.tolist() == [225, 220, 230]
