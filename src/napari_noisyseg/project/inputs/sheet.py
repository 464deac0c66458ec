"""Parsing the sample sheet, which gives each image's subject and each subject's group."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.measurements.groups import TIMEPOINT, Sample
from napari_noisyseg.project.inputs.spreadsheet import DecimalCell, normalise_text, read_tables
from napari_noisyseg.slides.formats import strip_suffix

_SUBJECT_HEADINGS = (
    *("subject", "animal", "mouse", "mice", "rat", "pig", "minipig", "piglet", "swine", "dog", "cat", "rabbit"),
    *("sheep", "goat", "horse", "hamster", "guineapig", "monkey", "macaque", "fish", "zebrafish"),
    *("patient", "donor", "participant", "individual", "case", "specimen"),
)
# In order of preference. `Mouse ID` and `file_name` count as `mouse` and `file`.
_HEADINGS_BY_ROLE = {
    "image": ("image", "file", "imagefile", "slide", "scan", "path"),
    "subject": tuple(heading + suffix for heading in _SUBJECT_HEADINGS for suffix in ("", "code", "tag")),
    "group": ("group", "treatmentgroup", "experimentalgroup", "studygroup", "treatmentarm"),
    TIMEPOINT: (TIMEPOINT, "visit"),
}
_FACTOR_HEADINGS = ("genotype", "strain", "treatment", "condition", "diet", "surgery", "cohort")
"""If there is no group column, these columns are combined to form the group."""
_ATTRIBUTE_HEADINGS = ("sex", "gender", "age", "dose", "stain", "magnification", "scanner", "note", "comment", "remark")
"""Columns that cannot identify a subject. In a sheet without a subject column, any other might."""
_TIME_HEADING = re.compile(r"(?<![a-z])(time|day|week|wk|month|year|age|dpi|phase|period|follow.?up)s?(?![a-z])")
_TIME_VALUE = re.compile(r"(pre|post|before|after|baseline|follow.?up)([\W_].*|treatment|op)?", re.IGNORECASE)
_SIDE_VALUE = re.compile(r"(left|right)([\W_].*)?|(ipsi|contra)(lateral)?", re.IGNORECASE)
_PLACEHOLDERS = frozenset(["", '"', "''", "”", "〃", "ditto", "same", "-", "–", "?", "n/a", "#n/a", "#ref!"])
"""Cells that stand for a missing or repeated value. As a subject, one would pool images of different animals."""


class _SheetRow(NamedTuple):
    location: str
    image: str
    subject: str | None
    group: tuple[str, ...]
    timepoint: str | None
    extra_cells: tuple[tuple[str, str], ...]


def read_sheet(path: Path, images: Sequence[tuple[str, str]]) -> tuple[dict[str, Sample], list[str]]:
    """Return the samples in `path` by image name, and a note for each unmatched row. `images` are (name, stem)."""
    image_index, rows, notes = _ImageIndex(images), _read_rows(path), []
    # Each value is paired with the location of the first row that gave it.
    samples: dict[str, tuple[str, Sample]] = {}
    groups: dict[str, tuple[str, str]] = {}
    spellings: dict[tuple[str, str], tuple[str, str]] = {}
    has_groups, has_timepoints = any(any(row.group) for row in rows), any(row.timepoint for row in rows)
    has_subjects, is_numbered_by_group = any(row.subject is not None for row in rows), _is_numbered_by_group(rows)
    for row in rows:
        prefix, image = f"{path.name}, {row.location}", row.image
        if not (names := image_index.find_names(image)):
            if image or row.subject:
                notes.append(
                    f'{prefix}: "{image}" matches no image' if image else f'{prefix}: "{row.subject}" has no image'
                )
            continue
        if len(names) > 1 and not image_index.is_multi_scan_file(image):
            raise NoisysegError(f'{prefix}: "{image}" matches {" and ".join(names[:3])}. Give its folder and suffix.')
        cells = [("subject", row.subject or "")] if has_subjects else []
        cells += [("group", cell) for cell in row.group or ("",) if has_groups]
        cells += [(TIMEPOINT, row.timepoint or "")] if has_timepoints else []
        for role, value in cells:
            _check_cell(prefix, row, role, value, spellings.setdefault((role, value.casefold()), (row.location, value)))
        group = " / ".join(row.group) if has_groups else ""
        subject = f"{group} {row.subject}" if is_numbered_by_group else str(row.subject or names[0])
        timepoint_cells = ((TIMEPOINT, str(row.timepoint)),) if has_timepoints else ()
        sample = Sample(subject, group, row.extra_cells + timepoint_cells)
        for name in names:
            location, first_sample = samples.setdefault(name, (row.location, sample))
            if (*first_sample[:2], first_sample.timepoint) != (subject, group, sample.timepoint):
                raise NoisysegError(f'{prefix}: "{image}" has other values in {location}. Keep one of the rows.')
        location, first_group = groups.setdefault(subject, (row.location, group))
        if first_group != group:
            raise NoisysegError(
                f'{prefix}: subject "{subject}" is in group "{group}", but in "{first_group}" in {location}. Correct '
                "the group, or give different subjects different names. If each subject was measured in both, head "
                'that column "timepoint".'
            )
    if not samples:
        example = f', such as "{images[0][0]}"' if images else ""
        raise NoisysegError(f"{path.name} matches no image. Its image column must hold file names{example}.")
    samples_by_name = {name: sample for name, (_, sample) in samples.items()}
    if not has_timepoints:
        _reject_possible_timepoint(path, samples_by_name.values())
    return samples_by_name, notes


def _check_cell(prefix: str, row: _SheetRow, role: str, value: str, first_use: tuple[str, str]) -> None:
    """Raise if `value` is not a usable `role`. `first_use` is the (location, spelling) where it first appears."""
    location, spelling = first_use
    # A group may be named `-`, for untreated.
    if value.casefold() in _PLACEHOLDERS and (role, value) != ("group", "-"):
        raise NoisysegError(
            f'{prefix}: "{row.image}" has no {role}. Fill the cell, even with a repeated value, or delete the row.'
        )
    if spelling != value:
        raise NoisysegError(f'{prefix}: {role} "{value}" is "{spelling}" in {location}. Spell them alike.')
    if role == "subject" and isinstance(value, DecimalCell) and location != row.location:
        raise NoisysegError(
            f"{prefix}: the subject is the number {value}, as in {location}, and {value}0 would be "
            "the same. Format the column as text, and type the subjects again."
        )


def _is_numbered_by_group(rows: Sequence[_SheetRow]) -> bool:
    """Return whether several groups of `rows` share subject names because each counts 1, 2, 3 without a gap.

    Any other shared name may be a typing error. Groups such as `pre` and `post`, or `left` and `right`, may be the same
    subjects measured twice.
    """
    subjects_by_group = defaultdict[tuple[str, ...], set[str]](set)
    for row in rows:
        if row.subject and any(row.group):
            subjects_by_group[row.group].add(row.subject)
    if any(_TIME_VALUE.fullmatch(cell) or _SIDE_VALUE.fullmatch(cell) for group in subjects_by_group for cell in group):
        return False
    for subjects in subjects_by_group.values():
        numbers = {match[1] for subject in subjects if (match := re.fullmatch(r"\D*0*([1-9]\d*)", subject))}
        if numbers != {str(number) for number in range(1, len(subjects) + 1)}:
            return False
    return sum(map(len, subjects_by_group.values())) > len(set[str]().union(*subjects_by_group.values()))


def _reject_possible_timepoint(path: Path, samples: Iterable[Sample]) -> None:
    """Raise if a column that looks like a time differs within a subject of `samples`, whose images would be pooled."""
    first_cells: dict[tuple[str, str], str] = {}
    for sample in samples:
        for heading, cell in sample.columns:
            first_cell = first_cells.setdefault((sample.subject, heading), cell) if cell else cell
            if first_cell != cell and (
                _TIME_HEADING.search(heading.casefold()) or all(map(_TIME_VALUE.fullmatch, (first_cell, cell)))
            ):
                raise NoisysegError(
                    f'{path.name}: subject "{sample.subject}" has both "{first_cell}" and "{cell}" under "{heading}". '
                    'If those are timepoints, head the column "timepoint". To pool them, delete the column.'
                )


def _split_path(text: str) -> tuple[str, ...]:
    return tuple(part for part in re.split(r"[/\\]", normalise_text(text)) if part not in ("", "."))


def _is_file_name(text: str) -> bool:
    return strip_suffix(text) != text


class _ImageIndex:
    """A lookup of images by name or stem, with any number of leading directories."""

    def __init__(self, images: Sequence[tuple[str, str]]) -> None:
        self._paths_by_base_name: dict[str, list[tuple[str, tuple[str, ...]]]] = defaultdict(list)
        self._multi_scan_names: set[str] = set()
        for name, stem in images:
            # A scan is named "FILE - SCAN". A row that names the file applies to all its scans.
            prefixes = (name[: separator.start()] for separator in re.finditer(" - ", name))
            file = next(filter(_is_file_name, prefixes), None)
            aliases = [file, strip_suffix(file)] if file and not _is_file_name(name) else []
            self._multi_scan_names |= {_split_path(alias)[-1].casefold() for alias in aliases}
            for parts in map(_split_path, (name, stem, *aliases)):
                self._paths_by_base_name[parts[-1].casefold()].append((name, parts))

    def is_multi_scan_file(self, query: str) -> bool:
        """Return whether all the matches of `query` are scans of one file."""
        files = {name.partition(" - ")[0] for name in self.find_names(query)}
        return _split_path(query)[-1].casefold() in self._multi_scan_names and len(files) == 1

    def find_names(self, query: str) -> list[str]:
        """Return the best matches of `query`: by common path depth, then a complete path, then identical case."""
        query_parts = _split_path(query)
        names_by_rank: dict[tuple[int, bool, bool], set[str]] = defaultdict(set)
        for name, parts in self._paths_by_base_name.get(query_parts[-1].casefold(), []) if query_parts else []:
            depth = min(len(query_parts), len(parts))
            suffix, query_suffix = "/".join(parts[-depth:]), "/".join(query_parts[-depth:])
            if suffix.casefold() == query_suffix.casefold():
                names_by_rank[depth, len(parts) == depth, suffix == query_suffix].add(name)
        return sorted(names_by_rank[max(names_by_rank)]) if names_by_rank else []


def _read_rows(path: Path) -> list[_SheetRow]:
    """Return the rows of every worksheet in `path` that has a header."""
    headers: dict[str, tuple[int, list[list[str]], int]] = {}
    for title, table in read_tables(path):
        for index, cells in enumerate(table):
            # A title such as "Slides" also matches, but only the real header has the other roles.
            columns = _find_columns(cells) if any(cells) else {}
            if "image" in columns and len(columns) > headers.get(title, (0,))[0]:
                headers[title] = len(columns), table, index
    if not headers:
        raise NoisysegError(f'{path.name} has no "image" column. Head the columns image, subject and group.')
    min_role_count = min(2, max(role_count for role_count, _, _ in headers.values()))
    headers = {title: header for title, header in headers.items() if header[0] >= min_role_count}
    rows = []
    for title, (_, table, header_index) in headers.items():
        rows += _parse_table(path, f'"{title}" ' if len(headers) > 1 else "", table, header_index)
    return rows


def _parse_table(path: Path, sheet_prefix: str, table: list[list[str]], header_index: int) -> list[_SheetRow]:
    header, *body = table[header_index:]
    columns, rows = _find_columns(header), []
    for role, indices in columns.items():
        if len(indices) > 1 and role != "factors":
            location = f"{path.name}, {sheet_prefix}row {header_index + 1}"
            headings = " and ".join(f'"{header[i]}"' for i in indices)
            raise NoisysegError(f'{location}: {headings} could each be the {role}. Head only one "{role}".')
    role_indices = [i for role in _HEADINGS_BY_ROLE for i in columns.get(role, [])]
    # A timepoint under another heading, such as `Visit`, keeps that column in the tables too.
    extra_indices = [
        i
        for i, heading in enumerate(header)
        if heading and (i not in role_indices or (i in columns.get(TIMEPOINT, []) and heading != TIMEPOINT))
    ]
    factor_indices = [i for i in columns.get("factors", []) if any(any(cells[i : i + 1]) for cells in body)]
    for row_number, cells in enumerate(body, header_index + 2):
        location = f"{sheet_prefix}row {row_number}"
        if not any(cells):
            continue
        if any(cells[len(header) :]):
            raise NoisysegError(
                f"{path.name}, {location} has more cells than the header. Put quotes around a cell that holds a comma."
            )
        cells = cells + [""] * (len(header) - len(cells))
        subject, timepoint = (cells[columns[role][0]] if role in columns else None for role in ("subject", TIMEPOINT))
        group = tuple(str(cells[i]) for i in columns.get("group", factor_indices))
        extra_cells = tuple((header[i], str(cells[i])) for i in extra_indices)
        rows.append(_SheetRow(location, cells[columns["image"][0]], subject, group, timepoint, extra_cells))
    if "subject" not in columns:
        image_index = columns["image"][0]
        image_rows = [cells for cells in body if any(cells[image_index : image_index + 1])]
        _reject_possible_subject(path, header, image_rows, {*role_indices, *factor_indices})
        if any(row.timepoint for row in rows):
            raise NoisysegError(f'{path.name} has timepoints, so it needs a "subject" column to pair them.')
    return rows


def _reject_possible_subject(
    path: Path, header: Sequence[str], body: Sequence[Sequence[str]], known_indices: set[int]
) -> None:
    """Raise if `body` has cells in an unexplained column, since each image would otherwise count as a subject."""
    headings = [
        f'"{heading}"' if heading else f"column {index + 1}"
        for index, heading in enumerate(header)
        if index not in known_indices
        and _normalise_heading(heading) not in _ATTRIBUTE_HEADINGS
        and any(any(cells[index : index + 1]) for cells in body)
    ]
    if headings:
        raise NoisysegError(
            f'{path.name}: is {" or ".join(headings[:5])} the animal or patient? If so, head it "subject". Otherwise '
            'add a "subject" column that says which animal or patient each image is of.'
        )


def _normalise_heading(heading: str) -> str:
    """Return `heading` in lower case, without punctuation, a bracketed unit, or an ending such as `ID`."""
    word = re.sub(r"\([^()]*\)|[\W_]", "", heading.casefold())
    return re.sub(r"(name|id|number|no|nr|path)?s?$", "", word) or word


def _find_columns(header: Sequence[str]) -> dict[str, list[int]]:
    """Return the indices of the candidate columns in `header`, for each role that has any."""
    words = [cell and _normalise_heading(cell) for cell in header]
    columns = {"factors": [index for index, word in enumerate(words) if word in _FACTOR_HEADINGS]}
    for role, headings in _HEADINGS_BY_ROLE.items():
        preferred = next((heading for heading in headings if heading in words), None)
        columns[role] = [index for index, word in enumerate(words) if word == preferred]
    return {role: indices for role, indices in columns.items() if indices}
