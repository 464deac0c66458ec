"""The tissue classes: their ids, their roles and their default colours."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

UNLABELLED, PARENCHYMA, FIBROSIS, OTHER = range(4)
"""Parenchyma is the organ's own tissue: muscle, unless the user names it otherwise."""
TRICHROME_CLASSES = ("muscle", "fibrosis", "other")
BUILT_IN_CLASSES = FAT, BLOOD = ("fat", "blood")
"""Extra classes that are detected without annotations."""
FALLBACK_CLASS_IDS = {FAT: OTHER, BLOOD: PARENCHYMA}
"""The class that a model predicts in place of one that it was not trained on."""

# Collagen is lime, which no stain has and which is lighter than any dye. Most of the rest are Okabe and Ito's.
_PALETTE = ("#d98200", "#7dff3c", "#f2f2f2", "#56b4e9", "#8a2be2", "#cc79a7", "#0072b2", "#009e73")


@dataclass(frozen=True)
class ClassSchema:
    names: tuple[str, ...]
    has_roles: bool
    """Whether classes 1 to 3 are parenchyma, fibrosis and other. Only then do the stains, the built-in sources,
    the reference network and glass skipping apply."""

    @classmethod
    def from_names(cls, names: Sequence[str]) -> "ClassSchema":
        """Create the schema of `names`, which have roles if they begin `NAME,fibrosis,other`."""
        return cls(tuple(names), tuple(name.strip().casefold() for name in names[1:3]) == TRICHROME_CLASSES[1:])

    @property
    def parenchyma_name(self) -> str:
        return self.names[PARENCHYMA - 1]

    @property
    def extra_classes(self) -> tuple[str, ...]:
        """The classes after the three that have roles."""
        return self.names[OTHER:] if self.has_roles else ()

    @property
    def built_in_classes(self) -> tuple[str, ...]:
        """The extra classes that need no boxes, in the user's spelling."""
        return tuple(name for name in self.extra_classes if is_name_in(name, BUILT_IN_CLASSES))


def is_same_name(first: str, second: str) -> bool:
    """Compare `first` and `second`, ignoring case and surrounding whitespace."""
    return first.strip().casefold() == second.strip().casefold()


def is_name_in(name: str, names: Iterable[str]) -> bool:
    return any(is_same_name(name, candidate) for candidate in names)


def get_default_colours(count: int, overrides: Sequence[str] = ()) -> list[str]:
    """Return `count` colours as `#rrggbb`, from class 1: first `overrides`, then the palette."""
    return [*overrides[:count], *(_PALETTE[index % len(_PALETTE)] for index in range(len(overrides), count))]
