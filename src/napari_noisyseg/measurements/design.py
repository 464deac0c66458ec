"""Which groups a study compares, by which test, and which result is the primary one."""

from collections.abc import Iterable, Mapping

from napari_noisyseg.classes import ClassSchema, is_same_name
from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.measurements.areas import WHOLE_REGION
from napari_noisyseg.measurements.columns import get_group_measures
from napari_noisyseg.measurements.groups import MeasureKey, Sample, get_group_names, get_reference_group
from napari_noisyseg.records import StoredRecord, declare_stored_keys


class ComparisonDesign(StoredRecord):
    """The statistical choices of a study.

    Attributes:
        pairs: (reference, group) names. A difference is the group's mean minus the reference's. If empty, every group
            is compared with the reference group.
        uses_rank_test: Whether rank tests are reported as well.
        primary_measure: The column that has its own family in Holm's correction. The default is the headline result.
        primary_region: The region of that family. The default is the whole tissue.
    """

    model_config = declare_stored_keys("pairs", "uses_rank_test", "primary_measure", "primary_region")

    pairs: tuple[tuple[str, str], ...] = ()
    uses_rank_test: bool = False
    primary_measure: str | None = None
    primary_region: str | None = None


DEFAULT_DESIGN = ComparisonDesign()


def resolve_group_pairs(
    design: ComparisonDesign, samples: Mapping[str, Sample], versus: str | None
) -> list[tuple[str, str]]:
    """Return the (reference, group) pairs of `design` as `samples` spells them, or else `versus` with each group."""
    names = get_group_names(samples)
    if design.pairs:
        return [(_match_spelling(reference, names), _match_spelling(group, names)) for reference, group in design.pairs]
    reference = get_reference_group(samples, versus)
    return [(reference, name) for name in names if name != reference]


def resolve_primary_key(design: ComparisonDesign, schema: ClassSchema, regions: Iterable[str]) -> MeasureKey:
    """Return the primary (region, measure) of `design`, as `regions` and `schema` spell them."""
    measures = list(get_group_measures(schema))
    region = _match_spelling(design.primary_region or WHOLE_REGION, regions)
    return region, _match_spelling(design.primary_measure or measures[0], measures)


def _match_spelling(name: str, candidates: Iterable[str]) -> str:
    return next((candidate for candidate in candidates if is_same_name(candidate, name)), name)


def check_design(design: ComparisonDesign, samples: Mapping[str, Sample] | None, schema: ClassSchema) -> None:
    """Raise `NoisysegError` if `design` names a group that `samples` lacks, or a measure that `schema` lacks."""
    if design != DEFAULT_DESIGN and not samples:
        raise NoisysegError("compare, rank_test, primary and primary_region require a sample sheet. Pass sheet.")
    for reference, group in design.pairs:
        if get_reference_group(samples, reference) == get_reference_group(samples, group):
            raise NoisysegError(f"compare pairs the group {group!r} with itself. Name two different groups.")
    measures, primary = get_group_measures(schema), design.primary_measure
    if primary is not None and not any(is_same_name(primary, name) for name in measures):
        raise NoisysegError(f"primary={primary!r} is not compared between groups. Choose from: {', '.join(measures)}.")
