"""The stains and the methods. docs/architecture.md says how to add one.

Functions are named by their import path, so that the command can list them without loading torch.
"""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, Literal


@dataclass(frozen=True)
class Method:
    name: str
    title: str
    menu_note: str
    """Follows the title in the panel's menu."""
    description: str
    """The phrase that names it in a paper's methods paragraph."""
    kind: Literal["network", "regression", "source"]
    function_path: str
    """The function that creates a network's `Objective`, fits a regression, or fits a source's colour rule."""
    noise_kind: Literal["pixel", "matrix"] | None = None
    """How it models each source's errors: a transition matrix for each pixel, one for all pixels, or none."""
    default_sources: tuple[str, ...] | None = ()
    """The built-in sources that it learns from by default; None is all of them."""
    is_pretrained: bool = False
    """Whether it starts from the stain's reference network."""
    thesis_step_count: int = 7_000
    """The number of training steps of a network under the thesis's recipe."""

    @property
    def function(self) -> Any:
        return resolve_name(f"napari_noisyseg.{self.function_path}")


# fmt: off
METHODS = {
    method.name: method
    for method in (
        Method("antn", "ANTN", "recommended", "an adaptive noise-tolerant network (ANTN; Li, 2017)",
               "network", "training.antn:create_antn_objective", "pixel", None,
               is_pretrained=True, thesis_step_count=17_500),
        Method("rlr", "rLR", "instant, from boxes", "robust logistic regression (Gao et al., 2012)",
               "regression", "training.logistic_fit:fit_logistic", "matrix"),
        Method("rslr", "rSLR", "sparse rLR", "robust sparse logistic regression (Gao et al., 2012)",
               "regression", "training.logistic_fit:fit_sparse_logistic", "matrix"),
        Method("ntn", "NTN", "one matrix a source", "a noise-tolerant network (NTN; Li, 2017)",
               "network", "training.objectives:create_ntn_objective", "matrix", ("kmeans",), thesis_step_count=12_250),
        Method("unet", "U-Net", "baseline", "a U-Net",
               "network", "training.objectives:create_plain_objective", default_sources=None),
        Method("lr", "LR", "baseline", "logistic regression", "regression", "training.logistic_fit:fit_logistic"),
        Method("slr", "SLR", "baseline", "sparse logistic regression",
               "regression", "training.logistic_fit:fit_sparse_logistic"),
        Method("kmeans", "K-Means", "alone, as a baseline", "K-Means clustering of a* and b*, fitted to each image",
               "source", "labels.kmeans:fit_kmeans"),
        Method("otsu", "Otsu", "alone, as a baseline",
               "Otsu thresholds on intensity and colour ratio, fitted to each image", "source", "labels.otsu:fit_otsu"),
        Method("stain", "Unmixing", "alone, as a baseline", "optical-density unmixing of the two dyes",
               "source", "labels.sources:fit_unmixing"),
    )
}
# fmt: on
SOURCES = tuple(name for name, method in METHODS.items() if method.kind == "source")
"""The built-in noisy sources."""


def get_source_title(source: str) -> str:
    """Return the title of `source` if it is built in, and otherwise `source` itself."""
    return METHODS[source].title if source in SOURCES else source


@dataclass(frozen=True)
class _SimulatedStain:
    title: str
    colour_sampler_name: str
    """A function in `stains.recipes` that samples the stain's colours, the only colours that its networks train on."""

    @property
    def colour_sampler(self) -> Any:
        return resolve_name(f"napari_noisyseg.stains.recipes:{self.colour_sampler_name}")


@dataclass(frozen=True, kw_only=True)
class Stain(_SimulatedStain):
    collagen_colour: str
    """In words, for a user who has to name the stain."""
    reinhard_target: tuple[tuple[float, float, float], tuple[float, float, float]]
    """The mean and standard deviation in L*a*b* of a generated, moderately fibrotic section."""
    density_range: tuple[float, float]
    """The mean optical densities of ordinary sections. Outside it, thin collagen grows or shrinks with the dye."""
    all_collagen_prior: float = 1
    """The prior weight of a field that holds nothing but collagen."""
    restores_saturation: bool = False
    """Whether its dyes are always pure, so that a dull image must have lost saturation."""
    shows_red_cells: bool = False


@dataclass(frozen=True, kw_only=True)
class UnsupportedStain(_SimulatedStain):
    """A stain that does not separate collagen from cells, and that an image may have by mistake."""

    is_rejected: bool
    """False where its colours overlap a measurable stain's, so that such an image can only be flagged."""


STAINS = {
    "masson": Stain(
        "Masson's trichrome",
        "sample_masson_colours",
        collagen_colour="blue or green",
        reinhard_target=((56, 26, -4), (17, 21, 14)),
        density_range=(0.4, 1.0),
        shows_red_cells=True,
    ),
    "sirius-red": Stain(
        "Sirius red",
        "sample_sirius_red_colours",
        collagen_colour="red",
        reinhard_target=((72, 24, 15), (16, 27, 13)),
        density_range=(0.27, 0.55),
        # Such a field has the colour of healthy trichrome, which is far more common.
        all_collagen_prior=0.02,
        restores_saturation=True,
    ),
}
UNSUPPORTED_STAINS = (
    UnsupportedStain("H&E", "sample_haematoxylin_eosin_colours", is_rejected=True),
    UnsupportedStain("modified Gomori", "sample_gomori_colours", is_rejected=True),
    UnsupportedStain("another stain", "sample_other_stain_colours", is_rejected=False),
)
