"""Data set sizes and step counts of the experiments."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ExperimentSize:
    """The defaults are the papers' own sizes where they give one, except for `thesis_steps`."""

    side: int = 472
    """Height and width of every generated image, in pixels."""
    training_circles: int = 35
    test_circles: int = 100
    training_fields: int = 26
    """Trichrome images of the one slide that the networks learn from."""
    slides: int = 11
    fields: int = 4
    """Test images of each slide."""
    seeds: int = 20
    """Repeats of the two-Gaussian experiment."""
    steps: int | None = None
    """Training steps of each network of our recipe; None selects the recipe's default."""
    thesis_steps: int = 875
    """A twentieth of the published schedule, which takes hours without a GPU. 0 leaves that recipe out."""


FULL_SIZE = ExperimentSize()
QUICK_SIZE = ExperimentSize(
    side=192,
    training_circles=6,
    test_circles=4,
    training_fields=4,
    slides=3,
    fields=1,
    seeds=3,
    steps=150,
    thesis_steps=10,
)
