"""What napari shows is what is measured, whichever of its tools changed a layer."""

from pathlib import Path

import numpy as np
import pytest
import shapely
import tifffile
from napari.layers import Image
from napari.layers._layer_actions import _merge_stack, _split_rgb
from qtpy.QtCore import Qt

from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.gui.launch import open_window
from napari_noisyseg.gui.layers.channels import group_channel_layers
from napari_noisyseg.gui.layers.history import MAX_UNDO_STEPS, EditHistory
from napari_noisyseg.gui.layers.holes import join_rings
from napari_noisyseg.gui.layers.outlines import convert_layer_shapes
from napari_noisyseg.gui.layers.pixel_size import APPLY_TO_ALL_OPTION
from napari_noisyseg.gui.reader import get_reader
from napari_noisyseg.labels.annotations import EXCLUDE_LABEL, Annotations
from napari_noisyseg.project.project import Project
from napari_noisyseg.shapes.files import read_shapes
from napari_noisyseg.shapes.shape import Shape
from napari_noisyseg.shapes.tracing import trace_outlines
from napari_noisyseg.simulation.samples import sample_tissue

RING = shapely.box(30, 30, 150, 150) - shapely.box(60, 60, 110, 120)
CONTROL, SHIFT = Qt.KeyboardModifier.ControlModifier, Qt.KeyboardModifier.ShiftModifier


@pytest.fixture(scope="module")
def rgb():
    return sample_tissue((256, 288), seed=2, severity=0.6).rgb


@pytest.fixture
def image_path(tmp_path, rgb):
    tifffile.imwrite(path := tmp_path / "a.ome.tif", rgb, metadata={"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5})
    return path


@pytest.fixture
def user(user):
    user.session.controller.update_settings(method="stain")
    return user


def set_shapes(user, kind, *shapes):
    user.session.run_action(user.session.drawing_presenter.set_shapes, kind, shapes)
    user.session.drawing_presenter.show_annotations()
    user.wait_until_idle()


def press_undo(user, modifiers=CONTROL):
    user.qtbot.keyClick(user.canvas, Qt.Key.Key_Z, modifiers)
    user.wait_until_idle()


def get_current_rows(user):
    assert user.project.is_result_current(user.session.state.image)
    return user.session.state.image.result.rows


def read_autosave(path):
    return Project().add_files([path])[0].annotations


def assert_overlays_aligned(user, image_layer):
    for name in ("prediction", "regions"):
        for point in ((0, 0), (200, 30), (7, 250)):
            assert user.session.scene.get_layer(name).data_to_world(point) == pytest.approx(
                image_layer.data_to_world(point)
            )


@pytest.mark.filterwarnings("ignore:np.append converted:FutureWarning")  # From napari's paste.
def test_dragged_and_saved_region_keeps_hole(user, image_path, tmp_path):
    user.open_path(image_path)
    user.click_next_action()
    set_shapes(user, "regions", Shape(RING, "", "ring"))
    user.session.scene.activate_layer(layer := user.viewer.layers["regions"], "select")
    assert layer.get_value((90, 85))[0] is None
    user.drag((135, 90), (175, 160))
    user.wait_until_idle()
    (region,) = user.annotations.regions
    assert region.bounds == pytest.approx((100, 70, 220, 190), abs=1)
    assert region.geometry.area == pytest.approx(RING.area, rel=1e-5)
    rows, columns = np.mgrid[:256, :288] + 0.5
    expected_count = np.sum(user.mask[shapely.contains_xy(region.geometry, columns, rows)] == 2)
    assert get_current_rows(user)[1]["fibrosis_px"] == pytest.approx(expected_count, rel=0.02)
    layer.save(str(tmp_path / "ring.geojson"), plugin="napari-noisyseg")
    (saved,) = read_shapes(tmp_path / "ring.geojson")[0]
    assert saved.geometry.symmetric_difference(region.geometry).area < 2

    layer.selected_data = {0}
    layer._copy_data()
    layer._paste_data()
    assert [shape.geometry.area for shape in user.annotations.regions] == pytest.approx([RING.area] * 2, rel=1e-5)


@pytest.mark.parametrize("matrix", [np.eye(2), [[0.8, 0.6], [-0.6, 0.8]], [[-1, 0], [0, 1]]])
def test_joined_rings_round_trip(matrix):
    labels = (np.random.default_rng(0).random((24, 24)) > 0.25).astype(np.uint8)
    polygon = max(shapely.get_parts(trace_outlines(labels, 0, 0)[1]), key=shapely.area)
    vertices = (join_rings(polygon) @ matrix).astype(np.float32)[:, ::-1] - 0.5
    (shape,) = convert_layer_shapes([vertices], ["polygon"], {}, {})
    assert len(polygon.interiors) > 20
    assert shape.geometry.symmetric_difference(shapely.transform(polygon, lambda xy: xy @ matrix)).area < 0.01


@pytest.mark.parametrize("offset", [(1, -1), (-1, 1)])
def test_hole_survives_moving_any_vertex(offset):
    vertices = join_rings(RING)
    for is_moved in np.eye(len(vertices)):
        (shape,) = convert_layer_shapes([vertices + np.outer(is_moved, offset)], ["polygon"], {}, {})
        assert shape.geometry.area == pytest.approx(RING.area, rel=0.02)


def test_transformed_annotations_are_measured_where_shown(user, image_path):
    user.open_path(image_path)
    user.click_next_action()
    set_shapes(user, "regions", exclusion := Shape(shapely.box(20, 20, 120, 100), EXCLUDE_LABEL))
    user.session.scene.activate_layer(user.viewer.layers["regions"], "transform")
    user.drag((60, 70), (120, 130), (180, 190))
    user.wait_until_idle()
    assert user.annotations.regions[0].bounds == pytest.approx((140, 140, 240, 220), abs=1)
    assert user.mask[:110, :130].all()
    assert not user.mask[142:218, 142:238].any()
    assert get_current_rows(user)[0]["fibrosis_px"] == np.sum(user.mask == 2)
    press_undo(user)
    assert user.annotations.regions == (exclusion,)

    for kind in ("boxes", "strokes"):
        set_shapes(user, kind, Shape(shapely.box(10, 20, 40, 30), "fibrosis"))
        layer = user.viewer.layers[kind]
        layer.rotate, layer.scale, layer.translate = 90, (1, 1), (100.25, 10.25)
        user.wait_until_idle()
        assert getattr(user.annotations, kind)[0].bounds == pytest.approx((60, 122, 80, 182))
        assert layer.data_to_world((10, 20)) == pytest.approx((5, 10))
    assert user.viewer.layers["boxes"].data[0].min(0) == pytest.approx((121.5, 59.5))
    assert np.argwhere(user.viewer.layers["strokes"].data).min(0).tolist() == [122, 60]


def test_overlays_and_pixel_size_follow_file_layer(user, image_path, tmp_path, rgb):
    user.open_path(image_path)
    user.click_next_action()
    set_shapes(user, "regions", region := Shape(RING, "", "ring"))
    layer = user.viewer.layers[image_path.name]
    layer.affine = [[0.8, 0.6, 40], [0.6, -0.8, 9], [0, 0, 1]]
    user.viewer.layers["prediction"].translate = (9, 9)
    user.wait_until_idle()
    assert_overlays_aligned(user, layer)
    assert (user.annotations.regions, get_current_rows(user)[0]["microns_per_pixel"]) == ((region,), 0.5)

    layer.scale = (0.5, 0.25)
    user.wait_until_idle()
    assert "not square" in user.session.state.status_message
    layer.scale = (0.25, 0.25)
    user.wait_until_idle()
    user.click_next_action()
    assert_overlays_aligned(user, layer)
    area = np.sum(user.mask == 2) * 0.25e-3**2
    assert get_current_rows(user)[0]["fibrosis_mm2"] == pytest.approx(area)
    user.panel.expand_step(user.panel.measure_step)
    assert float(user.panel.measure_step.results_table.item(0, 2).text()) == pytest.approx(area, rel=0.005)

    # A second file would be affected too, so the user is asked.
    tifffile.imwrite(tmp_path / "b.tif", rgb[::-1])
    user.project.add_files([tmp_path / "b.tif"])
    for answer, expected_size in ((None, 0.25), (APPLY_TO_ALL_OPTION, 0.4)):
        user.mock_answer(answer)
        layer.scale = (0.4, 0.4)
        user.wait_until_idle()
        assert user.project.settings.pixel_size == layer.scale[0] == expected_size
        assert_overlays_aligned(user, layer)


def test_channel_layers_are_one_image_whose_pixel_size_follows(user, rgb):
    layers = {}
    for index, colour in ((2, "blue"), (0, "red"), (1, "green")):
        options = {"colormap": colour, "blending": "additive", "scale": (0.5, 0.5), "units": "um"}
        layers[colour] = user.viewer.add_image(rgb[..., index], name=f"heart :: {colour}", **options)
        user.wait_until_idle()
    (image,) = user.project.images
    assert image.name == "heart"
    assert np.array_equal(image.slide.levels[0][:, :], rgb)
    user.click_next_action()
    set_shapes(user, "regions", Shape(RING, "", "ring"))
    layers["green"].scale = (0.26, 0.26)
    user.wait_until_idle()
    assert not user.project.is_result_current(image)
    user.click_next_action()
    assert get_current_rows(user)[0]["fibrosis_mm2"] == pytest.approx(np.sum(user.mask == 2) * 0.26e-3**2)
    assert user.project.settings.pixel_size is None
    for layer in layers.values():
        assert_overlays_aligned(user, layer)


def test_split_and_merged_layers_show_same_image(user, image_path):
    user.open_path(image_path)
    user.click_next_action()
    set_shapes(user, "regions", Shape(RING, "", "ring"))
    layers, rows = user.viewer.layers, get_current_rows(user)
    layers.selection.active = layers[image_path.name]
    for change_layers, layer_count in ((_split_rgb, 3), (lambda layers: _merge_stack(layers, rgb=True), 1)):
        change_layers(layers)
        user.wait_until_idle()
        image_layers = [layer for layer in layers if isinstance(layer, Image)]
        assert list(layers[:layer_count]) == image_layers
        assert set(user.session.scene.frame.image_layers) == set(image_layers)
        assert (len(user.project.images), get_current_rows(user)) == (1, rows)
        assert_overlays_aligned(user, image_layers[0])
        layers.selection = set(image_layers)


@pytest.mark.parametrize(
    ("options", "expected_order"),
    [
        ([{"name": "B"}, {"name": "G"}, {"name": "R"}], [2, 1, 0]),
        ([{"colormap": "green"}, {"colormap": "red"}, {"colormap": "blue"}], [1, 0, 2]),
        ([{}, {"blending": "additive"}, {"blending": "additive"}], [0, 1, 2]),
        ([{}, {}, {}], []),
    ],
)
def test_channel_order(options, expected_order):
    layers = [Image(np.zeros((8, 8), np.uint8), **{"name": "a"} | layer_options) for layer_options in options]
    assert [layers.index(layer) for group in group_channel_layers(layers) for layer in group] == expected_order


def test_undo_and_redo_are_per_image_and_autosaved(user, image_path, tmp_path, rgb):
    tifffile.imwrite(tmp_path / "b.tif", rgb[::-1])
    user.open_path(image_path)
    user.project.add_files([tmp_path / "b.tif"])
    set_shapes(user, "regions", region := Shape(RING, "", "ring"))
    user.panel.expand_step(step := user.panel.measure_step)
    user.click(step.delete_button)
    assert not read_autosave(image_path).regions
    for offset, can_undo in ((1, False), (-1, True)):
        user.session.run_action(user.session.controller.show_adjacent_image, offset)
        user.wait_until_idle()
        assert step.history_buttons.undo_button.isEnabled() == can_undo
    press_undo(user)
    assert user.annotations.regions == (region,)
    assert read_autosave(image_path).regions[0].geometry.equals(RING)
    assert len(user.viewer.layers["regions"].data) == 1
    press_undo(user, CONTROL | SHIFT)
    assert not user.annotations.regions

    user.session.run_action(user.session.drawing_presenter.start_painting, 2)
    user.drag((100, 40), (100, 120), (150, 120), (150, 40))
    user.wait_until_idle()
    assert user.annotations.strokes
    press_undo(user)
    assert not user.annotations.strokes
    assert not user.viewer.layers["strokes"].data.any()
    user.session.run_action(user.session.drawing_presenter.rename_class, 1, "scar")
    user.click(step.history_buttons.redo_button)
    assert [stroke.label for stroke in user.annotations.strokes] == ["scar"]


def test_history_is_bounded_and_new_edit_clears_redo():
    history, annotations = EditHistory(), Annotations()
    for _ in range(MAX_UNDO_STEPS + 1):
        history.record_edit("regions", annotations)
    assert len(list(iter(lambda: history.pop_revision(annotations, is_redo=False), None))) == MAX_UNDO_STEPS
    history.record_edit("regions", annotations)
    assert history.pop_revision(annotations, is_redo=True) is None


@pytest.mark.parametrize(("method", "name"), [("stat", "a.ome.tif"), ("iterdir", "")])
def test_reader_reports_permission_error(image_path, monkeypatch, method, name):
    path, original = image_path.parent / name, getattr(Path, method)

    def raise_permission_error(self, **options):
        if self.is_relative_to(path):
            raise PermissionError(13, "Permission denied")
        return original(self, **options)

    monkeypatch.setattr(Path, method, raise_permission_error)
    with pytest.raises(NoisysegError, match="Permission denied"):
        get_reader(str(path))(str(path))
    if method == "stat":
        with pytest.raises(NoisysegError, match="Permission denied"):
            open_window(path)
