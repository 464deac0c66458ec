"""The report's methods paragraph, generated from the settings that were used."""

import re
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import NamedTuple

from napari_noisyseg.classes import BLOOD, FAT, ClassSchema
from napari_noisyseg.labels.annotations import Annotations
from napari_noisyseg.measurements.areas import REST_REGION, WHOLE_REGION
from napari_noisyseg.measurements.cohort import StudyPoints
from napari_noisyseg.measurements.columns import CORRECTED_COLUMN, Rows, get_group_measures
from napari_noisyseg.measurements.comparisons import PAIRED_TEST, PRIMARY_FAMILY, WELCH_TEST
from napari_noisyseg.measurements.compartments import RIM_REGION, Compartments
from napari_noisyseg.measurements.groups import TIMEPOINT, GroupKey
from napari_noisyseg.measurements.points import MIN_POINTS
from napari_noisyseg.models.model import Model
from napari_noisyseg.registry import SOURCES, STAINS, get_source_title
from napari_noisyseg.report.sentences import format_count, get_primary_key, join_words
from napari_noisyseg.report.tables import StudyTables
from napari_noisyseg.settings import Settings

_REFERENCES = {
    "Li, 2017": "Li W. Noise-Tolerant Deep Learning for Histopathological Image Segmentation. MS thesis, "
    "Texas A&M University, 2017.",
    "Gao et al., 2012": "Gao M, et al. Simplified Labeling Process for Medical Image Segmentation. 2012.",
}


class Procedure(NamedTuple):
    """Everything except the model that affects the results."""

    call_settings: Settings
    compartments: Compartments
    annotations: Sequence[Annotations]
    points: StudyPoints | None


def sanitise_xml_text(text: str) -> str:
    """Replace each character of `text` that is invalid in XML, but possible in a file name, with `?`."""
    return re.sub("[\\x00-\\x08\\x0b-\\x1f\\ud800-\\udfff\\ufffe\\uffff]", "?", text)


def format_methods_paragraph(model: Model, procedure: Procedure, tables: StudyTables) -> str:
    """Describe how `model` and `procedure` produced `tables`, for the methods section of a paper."""
    schema = model.card.settings.class_schema
    sentences = [
        *_describe_model(model, get_model_id(model, tables.rows), procedure),
        *_describe_extra_classes(model, tables.rows),
        *_describe_areas(model, procedure, tables.rows),
        *_describe_statistics(procedure.points, tables),
        *_describe_tests(tables.comparisons, schema),
    ]
    return " ".join(sentences)


def list_references(text: str) -> list[str]:
    """Return the reference of each work that `text` cites."""
    return [reference for citation, reference in _REFERENCES.items() if citation in text]


def get_model_id(model: Model, rows: Rows) -> str:
    """Return the id in `rows`, which differs from `model.id` if an earlier algorithm measured them."""
    return str(next((row["model_id"] for row in rows if row.get("model_id")), model.id))


def _describe_model(model: Model, model_id: str, procedure: Procedure) -> Iterator[str]:
    metadata, settings = model.card, model.card.settings
    inputs = f"{STAINS[settings.stain].title} sections" if settings.is_trichrome and settings.stain else "Images"
    yield (
        f"{inputs} were segmented into {join_words(settings.classes)} with napari-noisyseg "
        f"{version('napari-noisyseg')} (PyTorch {version('torch')}), by {settings.algorithm.description}."
    )
    if model.network is not None:
        digests = metadata.labelled_shape_digests or ()
        box_count = sum(box.digest in digests for annotations in procedure.annotations for box in annotations.boxes)
        box_phrase = format_count(box_count, "rough box", "es") if box_count else "rough boxes"
        sources = [
            box_phrase if name == "boxes" else f"{get_source_title(name) if name in SOURCES else repr(name)} labels"
            for name in metadata.source_names
        ]
        if metadata.stroke_pixel_count:
            sources.append(f"{metadata.stroke_pixel_count:,} pixels of trusted strokes")
        yield (
            f"One model ({model_id}, seed {settings.seed}) was trained on {join_words(sources)} from "
            f"{format_count(metadata.image_count, 'image')}, then frozen for all images."
        )
        if settings.algorithm.kind == "regression":
            yield f"Its features were the '{settings.features}' set."
        elif settings.recipe == "thesis":
            yield "It used the network and schedule of the thesis."
        elif settings.starts_from_reference:
            adaptation = " and adapts to each image's colours" if metadata.is_adaptive else ""
            yield f"It started from the package's reference network, which was trained on generated tissue{adaptation}."
    if settings.reinhard:
        yield "Colours were first normalised by Reinhard's method."
    if metadata.microns_per_pixel:
        yield f"Images of known pixel size were analysed at about {metadata.microns_per_pixel:.3g} µm a pixel."
    if pixel_size := procedure.call_settings.pixel_size:
        yield f"The pixel size was given as {pixel_size:g} µm."
    if outside_class := procedure.call_settings.outside:
        yield f"In images with boxes, everything outside them was counted as {outside_class}."


def _describe_extra_classes(model: Model, rows: Rows) -> Iterator[str]:
    """Describe the classes after the first three, as far as `rows` has measurements of them."""
    settings, detected_ids = model.card.settings, model.card.detected_class_ids
    image_rows = [row for row in rows if row["region"] == WHOLE_REGION and row["status"] == "ok"]
    counts = {
        name: sum(row[f"{name}_px"] is not None for row in image_rows) for name in settings.class_schema.extra_classes
    }
    if FAT in detected_ids:
        yield "Fat was identified as clear spaces with a smooth, convex wall or a thin shared membrane."
    shows_red_cells = settings.stain and STAINS[settings.stain].shows_red_cells
    if shows_red_cells and BLOOD in detected_ids and counts[settings.classes[detected_ids[BLOOD] - 1]]:
        yield f"Loose pools of red cells were identified, and not counted as {settings.classes[0]}."
    if measured_names := [name for name, count in counts.items() if count]:
        yield f"The area of {join_words(measured_names)} is given as a percentage of the section's outline."
    for name, count in counts.items():
        if missing_count := len(image_rows) - count:
            yield f"In {missing_count:,} of {format_count(len(image_rows), 'image')}, {name} could not be measured."


def _describe_areas(model: Model, procedure: Procedure, rows: Rows) -> Iterator[str]:
    settings, compartments = model.card.settings, procedure.compartments
    image_rows = [row for row in rows if row["region"] == WHOLE_REGION]
    if settings.is_trichrome and model.card.preprocessing.applies_corrections:
        yield "Each image's colours were taken relative to its own glass."
    if count := sum(bool(row.get("artefact_px")) for row in image_rows):
        yield f"Things that are not tissue, such as pen, were found and left out in {format_count(count, 'image')}."
    if count := sum(bool(annotations.override_regions) for annotations in procedure.annotations):
        yield f"What is glass and what is tissue was corrected by hand in {format_count(count, 'image')}."
    if counts := [len(annotations.exclusions) for annotations in procedure.annotations if annotations.exclusions]:
        areas, images = format_count(sum(counts), "outlined area"), format_count(len(counts), "image")
        yield f"Training and all measurements excluded {areas} in {images}."
    if compartments.trim:
        yield f"The outer {compartments.trim:g} µm of each section was left out, and measured apart as its rim."
    built_in_regions = (WHOLE_REGION, REST_REGION, *([RIM_REGION] if compartments.trim else []))
    if regions := list(dict.fromkeys(row["region"] for row in rows if row["region"] not in built_in_regions)):
        region_phrase = join_words(regions) if len(regions) < 9 else f"{len(regions)} in all"
        yield f"Outlined regions ({region_phrase}) were also measured apart from the rest."
    if detected_kinds := [name for name in ("vessels", "sections") if getattr(compartments, name)]:
        yield f"The {join_words(detected_kinds)} were outlined automatically from the masks."
    if settings.is_trichrome:
        yield f"Fibrosis is given as a percentage of fibrosis plus {settings.classes[0]} area."
    if failure_count := sum(row["status"] != "ok" for row in image_rows):
        yield f"Of {format_count(len(image_rows), 'image')}, {failure_count:,} could not be measured."


def _describe_statistics(points: StudyPoints | None, tables: StudyTables) -> Iterator[str]:
    if any(int(row.get("points_counted") or 0) >= MIN_POINTS for row in tables.rows):
        yield (
            "Corrected percentages and their 95% intervals come from blind point counts, stratified by predicted class."
        )
    if tables.subjects:
        scope = " at each timepoint" if TIMEPOINT in tables.subjects[0] else ""
        yield f"Each subject's images were pooled by area{scope}, and the subject is the unit of each group's mean."
    if points and any(row["measure"] == CORRECTED_COLUMN.name for row in tables.groups):
        classified_count = points.total_count - points.skipped_count
        yield (
            f"Each group's mean was also corrected by a difference estimator, from {classified_count} random points "
            f"that were classified without sight of the mask, file or group ({points.skipped_count} more were skipped)."
        )


def _describe_tests(comparisons: Rows, schema: ClassSchema) -> Iterator[str]:
    tests = [row for row in comparisons if row["p"] is not None]
    if any(row.get("anova_p") is not None for row in comparisons):
        yield "All groups were compared by Welch's one-way ANOVA."
    if pairs := dict.fromkeys((row["group"], row["versus"]) for row in tests if row["group"] != row["versus"]):
        scope = " at each timepoint" if TIMEPOINT in tests[0] else ""
        phrase = join_words([f"{group} with {reference}" for group, reference in pairs])
        yield f"Groups were compared{scope} by Welch's two-sided t-test: {phrase}."
    for test, phrase in (
        (PAIRED_TEST, "a two-sided paired t-test over the subjects that had both"),
        (WELCH_TEST, "Welch's two-sided t-test, where no subject had both"),
    ):
        rows = [row for row in tests if row["group"] == row["versus"] and row["test"] == test]
        if baselines := list(dict.fromkeys(GroupKey.from_reference(row).timepoint for row in rows)):
            yield f"Within a group, each other timepoint was compared with {' or '.join(baselines)} by {phrase}."
    rank_tests = {row["test"] for row in comparisons if row.get("p_rank") is not None}
    names = [
        *(["the Mann-Whitney test"] if WELCH_TEST in rank_tests else []),
        *(["Wilcoxon's signed-rank test for paired values"] if PAIRED_TEST in rank_tests else []),
        *(["the Kruskal-Wallis test over all groups"] if any(row.get("kruskal_p") for row in comparisons) else []),
    ]
    if names:
        yield f"Ranks were compared by {join_words(names)}."
    primary_count = sum(row["family"] == PRIMARY_FAMILY for row in tests)
    if primary_count and len(tests) > 1:
        region, measure = get_primary_key(comparisons, schema)
        outcome = get_group_measures(schema)[measure].title.lower()
        scope = "the whole tissue" if region == WHOLE_REGION else f"the region {region}"
        holm = f", with Holm's correction for its {primary_count} comparisons" if primary_count > 1 else ""
        yield f"The primary outcome was {outcome} in {scope}{holm}."
    if (other_count := len(tests) - primary_count) > 1:
        kind = "secondary comparisons, as a separate family" if primary_count else "comparisons"
        yield f"Holm's correction was applied to the {other_count} {kind}."
