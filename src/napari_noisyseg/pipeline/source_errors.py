"""The class confusions of each label source, ranked and described for the panel."""

from typing import NamedTuple

from napari_noisyseg.classes import FIBROSIS, OTHER, ClassSchema
from napari_noisyseg.models.metadata import ModelMetadata
from napari_noisyseg.registry import get_source_title

_MAX_ERROR_COUNT = 12


class SourceError(NamedTuple):
    source: str
    true: int
    observed: int
    """`true` and `observed` are 0-based class indices."""

    def format_description(self, schema: ClassSchema) -> str:
        """Return a phrase in a pathologist's words, with the class names of `schema`."""
        names = list(schema.names)
        if schema.has_roles:
            names[FIBROSIS - 1], names[OTHER - 1] = "collagen", "empty space"
        title, true, observed = get_source_title(self.source), names[self.true], names[self.observed]
        if self.true == self.observed:
            return f"{title} gets {true} right"
        if schema.has_roles and self.true == FIBROSIS - 1:
            return f"{title} misses collagen, calling it {observed}"
        return f"{title} takes {true} for {observed}"


def rank_source_errors(metadata: ModelMetadata) -> dict[SourceError, float]:
    """Return the most frequent errors in `metadata`, in descending order, each as a fraction of its true class."""
    rates = {
        SourceError(source, true, observed): rate
        for source, matrix in metadata.mean_transitions.items()
        for true, row in enumerate(matrix)
        for observed, rate in enumerate(row)
        if observed != true
    }
    return dict(sorted(rates.items(), key=lambda item: -item[1])[:_MAX_ERROR_COUNT])
