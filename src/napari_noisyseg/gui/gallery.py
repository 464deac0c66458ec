"""A list of a study's images, each with its thumbnail, result and flags."""

import base64
from collections.abc import Sequence
from typing import Any, NamedTuple

from qtpy.QtCore import QAbstractListModel, QModelIndex, QSize, Qt
from qtpy.QtGui import QIcon, QPixmap
from qtpy.QtWidgets import QListView

from napari_noisyseg.project.image import ProjectImage
from napari_noisyseg.report.overlays import create_thumbnails

_ICON_SIDE = 56


class GalleryEntry(NamedTuple):
    image: ProjectImage
    text: str


class _GalleryModel(QAbstractListModel):
    def __init__(self) -> None:
        super().__init__()
        self.entries: Sequence[GalleryEntry] = []
        self.icons: dict[tuple[str, str], QIcon] = {}

    def rowCount(self, parent: QModelIndex | None = None) -> int:
        return len(self.entries)

    def data(self, index: QModelIndex, role: int = Qt.ItemDataRole.DisplayRole) -> Any:
        image, text = self.entries[index.row()]
        if role == Qt.ItemDataRole.DecorationRole and image.result:
            return self._get_icon(image)
        return text if role == Qt.ItemDataRole.DisplayRole else None

    def _get_icon(self, image: ProjectImage) -> QIcon:
        assert image.result is not None
        if (key := (image.key, image.result.provenance.mask_digest)) not in self.icons:
            encoded = image.result.overlay_thumbnail
            if not encoded and image.prediction:
                encoded = create_thumbnails(image.prediction)[1]
            (pixmap := QPixmap()).loadFromData(base64.b64decode(encoded))
            fit, smooth = Qt.AspectRatioMode.KeepAspectRatio, Qt.TransformationMode.SmoothTransformation
            self.icons[key] = QIcon(pixmap.scaled(2 * _ICON_SIDE, 2 * _ICON_SIDE, fit, smooth) if encoded else pixmap)
        return self.icons[key]


class Gallery(QListView):
    def __init__(self) -> None:
        super().__init__(wordWrap=True, iconSize=QSize(_ICON_SIDE, _ICON_SIDE), spacing=1, minimumHeight=120)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setVerticalScrollMode(QListView.ScrollMode.ScrollPerPixel)
        self.setTextElideMode(Qt.TextElideMode.ElideNone)
        self.setResizeMode(QListView.ResizeMode.Adjust)
        # Batched layout keeps the event loop responsive with thousands of rows.
        self.setLayoutMode(QListView.LayoutMode.Batched)
        self.setBatchSize(10)
        self.setStyleSheet("QListView::item { border-bottom: 1px solid rgba(128, 128, 128, 130); }")
        self._model = _GalleryModel()
        self.setModel(self._model)

    def sizeHint(self) -> QSize:
        return self.minimumSize()

    @property
    def entries(self) -> Sequence[GalleryEntry]:
        return self._model.entries

    def set_entries(self, entries: Sequence[GalleryEntry], current_image: ProjectImage | None) -> None:
        """Show `entries`, and select the one for `current_image`."""
        if has_changed := entries != self.entries:
            self._model.beginResetModel()
            self._model.entries = entries
            self._model.endResetModel()
        row = next((index for index, entry in enumerate(entries) if entry.image is current_image), -1)
        if row != self.currentIndex().row():
            # A new list stays scrolled to the top, where the most anomalous images are.
            self.setAutoScroll(not has_changed)
            self.setCurrentIndex(self._model.index(row))
