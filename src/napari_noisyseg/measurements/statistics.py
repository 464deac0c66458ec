"""Means over subjects, and differences between them."""

__lazy_modules__ = ["scipy.special"]

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from scipy.special import stdtr, stdtrit


@dataclass(frozen=True)
class MeanEstimate:
    value: float
    subject_count: int
    standard_deviation: float | None  # Between subjects. None for a single subject, which has no interval.
    variance_components: tuple[tuple[float, float], ...] = ()  # Independent (variance, degrees of freedom) pairs.

    @classmethod
    def from_values(cls, values: Sequence[float]) -> "MeanEstimate":
        """Estimate the mean of `values`, one per subject."""
        count = len(values)
        deviation = stdev(values) if count > 1 else None
        return cls(fmean(values), count, deviation, () if deviation is None else ((deviation**2 / count, count - 1),))

    def __sub__(self, other: "MeanEstimate") -> "MeanEstimate":
        has_variances = self.variance_components and other.variance_components
        components = self.variance_components + other.variance_components if has_variances else ()
        return MeanEstimate(self.value - other.value, self.subject_count + other.subject_count, None, components)

    @property
    def _variance(self) -> float:
        return sum(variance for variance, _ in self.variance_components)

    @property
    def _degrees_of_freedom(self) -> float:
        """The Welch-Satterthwaite approximation."""
        return self._variance**2 / sum(variance**2 / degrees for variance, degrees in self.variance_components)

    def compute_half_width(self) -> float | None:
        """Return half the width of the 95% interval, or None if the variance is unknown."""
        if not self._variance:
            return 0.0 if self.variance_components else None
        return float(stdtrit(self._degrees_of_freedom, 0.975) * self._variance**0.5)

    def compute_interval(self) -> tuple[float, float] | tuple[None, None]:
        """Return the bounds of the 95% interval, which are None if the variance is unknown."""
        half_width = self.compute_half_width()
        return (None, None) if half_width is None else (self.value - half_width, self.value + half_width)

    def compute_p_value(self) -> float | None:
        """Return the two-sided p value against a true value of 0, or None if the variance is zero or unknown."""
        if not self._variance:
            return None
        return float(2 * stdtr(self._degrees_of_freedom, -abs(self.value) / self._variance**0.5))


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return `p_values` corrected for multiple testing by Holm's method, in the same order."""
    corrected, running_max = list(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        corrected[index] = running_max = min(max(running_max, (len(p_values) - rank) * p_values[index]), 1.0)
    return corrected
