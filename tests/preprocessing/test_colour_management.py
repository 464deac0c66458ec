from io import BytesIO

import numpy as np
import pytest
from imagecodecs import cms_profile
from PIL import Image, ImageCms

import napari_noisyseg as ns


def test_scan_and_its_colour_managed_export_have_one_mask(antn, tissue, tmp_path):
    profile = cms_profile("rgb", whitepoint=[0.3127, 0.329, 1], primaries=[0.7, 0.3, 0.2, 0.7, 0.15, 0.05], gamma=1.4)
    scan = Image.fromarray(tissue.rgb)
    scan.save(tmp_path / "scan.png", icc_profile=profile)
    export = np.asarray(ImageCms.profileToProfile(scan, BytesIO(profile), ImageCms.createProfile("sRGB")))
    masks = [ns.segment(image, antn, check_stain=False).mask[:, :] for image in (tmp_path / "scan.png", export)]
    assert np.array_equal(*masks)


@pytest.mark.parametrize("width", [120, 124])
def test_black_border_changes_no_colour_statistic(antn, tissue, width):
    """With these widths, a sample tile holds only a sliver of the border."""
    plain, bordered = (
        ns.segment(rgb, antn).prediction.reader.analysis.stain_statistics
        for rgb in (tissue.rgb, np.pad(tissue.rgb, ((width, width), (width, width), (0, 0))))
    )
    assert np.array_equal(bordered.white_point, plain.white_point)
    assert bordered.profile.mean_density == pytest.approx(plain.profile.mean_density, rel=0.005)
