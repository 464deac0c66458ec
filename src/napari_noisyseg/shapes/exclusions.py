"""The class names and outline names that mark an exclusion."""

EXCLUDE_LABEL = "exclude"
GLASS_LABEL, TISSUE_LABEL = "glass*", "tissue*"
"""The labels of override regions, which are not measured: bare glass, and tissue that holds no artefact."""
_EXCLUSION_PREFIXES = (EXCLUDE_LABEL, "ignore")
# Region* is QuPath's built-in class for an area to analyse.
_INCLUDED_ASTERISK_LABELS = ("region*", GLASS_LABEL, TISSUE_LABEL)


def is_exclusion_name(name: str) -> bool:
    """Return whether `name` begins with "exclude" or "ignore", in any case."""
    return name.strip().casefold().startswith(_EXCLUSION_PREFIXES)


def is_exclusion_label(label: str) -> bool:
    """Return whether the class `label` marks an exclusion.

    As in QuPath, a derived class is written "Vessel: Ignore*", and is ignored if its last part ends in an asterisk.
    """
    parts = [part.strip().casefold() for part in label.split(":")]
    is_ignored_class = parts[-1].endswith("*") and parts[-1] not in _INCLUDED_ASTERISK_LABELS
    return is_ignored_class or any(map(is_exclusion_name, parts))
