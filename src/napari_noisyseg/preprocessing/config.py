"""The choices of preprocessing that a model was trained with, and must be applied with."""

from napari_noisyseg.records import StoredRecord, declare_stored_keys
from napari_noisyseg.stains.dyes import Dyes


class PreprocessingConfig(StoredRecord):
    model_config = declare_stored_keys(
        *("applies_corrections", "adapts_to_dyes", "fixed_dyes"),
        *("cell_density", "collagen_density", "min_densities", "collagen_threshold", "glass_chroma_scale"),
        *("ratio_axis", "ratio_range", "brightness_range"),
    )

    applies_corrections: bool = True
    """Whether illumination and tone are corrected, and artefacts excluded."""
    adapts_to_dyes: bool = True
    """Whether a network that starts from the reference reads the slide's colour profile."""
    fixed_dyes: Dyes | None = None
    """The dyes that the sources use on every slide. None estimates them for each slide."""
