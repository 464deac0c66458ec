import json

import pytest

from napari_noisyseg.shapes.files import read_shapes


@pytest.fixture
def read_content(tmp_path):
    def read_content(content, name="a.geojson", image=None, header=None):
        path = tmp_path / name
        if isinstance(content, bytes):
            path.write_bytes(content)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8-sig")
        return read_shapes(path, image, header)

    return read_content
