"""What a parser reports besides shapes."""

from typing import NamedTuple

from napari_noisyseg.shapes.exclusions import is_exclusion_label, is_exclusion_name
from napari_noisyseg.shapes.limits import UnusableContentError
from napari_noisyseg.shapes.shape import Polygonal, Shape


class Note(NamedTuple):
    """A message about content that was skipped, or that may not mean what it was taken to."""

    text: str


type ParsedItem = Shape | Note


def create_skip_note(description: str) -> Note:
    """Return the note for a skipped object, whose `description` is a noun phrase."""
    return Note(f"left out {description}")


def create_zero_area_note(description: str, name: str) -> Note:
    """Return the note for an object with no area. `description` is its type, and `name` may be empty."""
    return create_skip_note(
        f'{description} "{name}", which has no area' if name else f"{description}, which has no area"
    )


def skip_unless_exclusion(description: str, label: str, name: str) -> Note:
    """Return the note for an object that may stand for an area but encloses none, such as an open line.

    Raises UnusableContentError if its class `label` or its `name` marks an exclusion.
    """
    if is_exclusion_label(label) or is_exclusion_name(name):
        raise UnusableContentError(
            f'the exclusion "{name or label}" is {description}, which has no area. Draw it as a closed outline'
        )
    return create_zero_area_note(description, name or label)


def create_item(geometry: Polygonal, label: str, name: str) -> ParsedItem:
    """Return the shape of class `label` called `name`, or a note if `geometry` has no area."""
    return Shape(geometry, label, name) if geometry.area else create_zero_area_note("an outline", name or label)
