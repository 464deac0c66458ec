"""Reasons why a result may be wrong. Code compares and stores a `Flag`; only output formats it."""

from collections.abc import Iterable
from enum import StrEnum, auto
from typing import NamedTuple


class FlagCode(StrEnum):
    """The values are stored in run directories, so a released member keeps its value."""

    TEXT = auto()
    UNREAD_SCANS = auto()
    MIXED_CALIBRATION = auto()
    COARSE_SCAN = auto()
    BLURRED = auto()
    FOLD = auto()
    FADED = auto()
    FIXED_DYES_DIFFER = auto()
    UNFAMILIAR_STAINING = auto()
    INSEPARABLE_DYES = auto()
    AMBIGUOUS_STAIN = auto()
    UNLIKELY_STAIN = auto()
    REINHARD_SHIFT = auto()
    SHAPES_OUT_OF_BOUNDS = auto()
    UNUSED_LABELS = auto()
    BLOOD_NOT_DETECTABLE = auto()
    LOW_RECALL_CLASS = auto()
    SCORE_LIMIT = auto()
    EMPTY_REGION = auto()
    NO_TISSUE = auto()
    LITTLE_TISSUE = auto()
    FAR_FROM_UNMIXING = auto()
    INVALID_POINT_COUNT = auto()
    UNFINISHED_POINT_COUNT = auto()


_TEMPLATES = {
    FlagCode.TEXT: "{}",
    FlagCode.UNREAD_SCANS: "the file holds {} scans and only one was measured: open its folder to measure each",
    FlagCode.MIXED_CALIBRATION: "pixel size known for some images and not for others: magnifications may differ",
    FlagCode.COARSE_SCAN: "scanned more coarsely than the model's resolution: thin collagen may be missed",
    FlagCode.BLURRED: "about {}% is out of focus, which hides thin collagen: scan it again",
    FlagCode.FOLD: "a dark band crosses the tissue, like a fold or a pen line: exclude it",
    FlagCode.FADED: "the dyes are very pale, which hides thin collagen: look at the mask, or stain again",
    FlagCode.FIXED_DYES_DIFFER: (
        "this model is from before models adapted to a slide's dyes, and these differ: train a new one"
    ),
    FlagCode.UNFAMILIAR_STAINING: "staining lies outside what the model was trained on: train again with this image",
    FlagCode.INSEPARABLE_DYES: (
        "cells and collagen are hard to tell apart by colour: look at the mask and draw a few boxes"
    ),
    FlagCode.AMBIGUOUS_STAIN: "the colours also fit {}: check the stain",
    FlagCode.UNLIKELY_STAIN: "the stain may be {}: if it is {}, look at the mask and draw a few boxes",
    FlagCode.REINHARD_SHIFT: "Reinhard's normalisation changed how much looks like collagen: try without it",
    FlagCode.SHAPES_OUT_OF_BOUNDS: "{} of its {} lie off the image",
    FlagCode.UNUSED_LABELS: "the model has not learned from its {}: train it again",
    FlagCode.BLOOD_NOT_DETECTABLE: (
        "blood was not looked for, since red cells show only in Masson's at high power: draw boxes on it"
    ),
    FlagCode.LOW_RECALL_CLASS: (
        "{} looks like the rest of the tissue and is hardly found: box more of it, or outline it"
    ),
    FlagCode.SCORE_LIMIT: "no unsupervised score: it is limited to {} megapixels",
    FlagCode.EMPTY_REGION: "nothing to measure: it is off the image or all excluded",
    FlagCode.NO_TISSUE: "no tissue",
    FlagCode.LITTLE_TISSUE: "very little tissue",
    FlagCode.FAR_FROM_UNMIXING: "over {} points from plain unmixing: if the mask is wrong, draw a few boxes",
    FlagCode.INVALID_POINT_COUNT: "its point count was made on another image or with other exclusions, and is left out",
    FlagCode.UNFINISHED_POINT_COUNT: "its point count is unfinished: {} of at least {} points",
}


class Flag(NamedTuple):
    code: FlagCode
    values: tuple[int | str | tuple[str, ...], ...] = ()
    """One for each placeholder of the code's message. A tuple is a list of names."""

    def format_message(self) -> str:
        """Return the sentence that a user reads."""
        values = (" and ".join(value) if isinstance(value, tuple) else value for value in self.values)
        return _TEMPLATES[self.code].format(*values)


def format_flags(flags: Iterable[Flag]) -> str:
    """Return `flags` as the text of a `flags` cell."""
    return "; ".join(flag.format_message() for flag in flags)
