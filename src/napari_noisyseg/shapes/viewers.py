"""The XML of ASAP, and of Hamamatsu's NDP.view."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

import numpy as np
import shapely

from napari_noisyseg.shapes.exclusions import is_exclusion_label, is_exclusion_name
from napari_noisyseg.shapes.limits import check_nesting_depth
from napari_noisyseg.shapes.notes import ParsedItem, create_item, create_zero_area_note, skip_unless_exclusion
from napari_noisyseg.shapes.repair import create_polygon, repair_within_limits

_ASAP_AREA_TYPES = ("polygon", "rectangle", "spline")
_ASAP_MARK_TYPES = ("dot", "pointset", "measurement")


def parse_asap(root: Element) -> Iterator[ParsedItem]:
    """Yield each shape in `root`, in canvas pixels, or a note. Groups are classes, and splines are polygons."""
    parents = {group.get("Name", "").strip(): _get_group(group) for group in root.iter("Group")}
    for outline in root.iter("Annotation"):
        label, name = _select_asap_label(_get_group(outline), parents), outline.get("Name", "").strip()
        # ASAP numbers its outlines, which would split a group into one region for each.
        name = name if not label or is_exclusion_name(name) else ""
        outline_type = outline.get("Type", "").casefold()
        if outline_type in _ASAP_AREA_TYPES:
            vertices = sorted(outline.iter("Coordinate"), key=lambda vertex: int(vertex.get("Order", 0)))
            # ASAP writes numbers with the locale's decimal separator.
            points = [[float(vertex.get(axis, "").replace(",", ".")) for axis in "XY"] for vertex in vertices]
            yield create_item(repair_within_limits(create_polygon([points])), label, name)
        elif outline_type in _ASAP_MARK_TYPES:
            yield create_zero_area_note("a point or ruler", name or label)
        else:
            yield skip_unless_exclusion(f'an object of type "{outline.get("Type", "")}"', label, name)


def _get_group(element: Element) -> str:
    return "" if (group := element.get("PartOfGroup", "").strip()) == "None" else group


def _select_asap_label(group: str, parents: dict[str, str]) -> str:
    """Return `group`, or the ancestor that makes it an exclusion. `parents` maps each group to its own."""
    ancestors = [group]
    while (parent := parents.get(ancestors[-1], "")) and parent not in ancestors:
        ancestors.append(parent)
        check_nesting_depth(len(ancestors))
    return next(filter(is_exclusion_label, ancestors), group)


def parse_ndpa(root: Element, origin: tuple[float, float], nm_per_pixel: tuple[float, float]) -> Iterator[ParsedItem]:
    """Yield the shapes in `root`. Coordinates and the image's `origin` are in nm from the glass slide's centre."""

    def parse_point(node: Element) -> list[float]:
        return list((np.array([float(node.findtext(axis, "")) for axis in "xy"]) - origin) / nm_per_pixel)

    for view in root.iter("ndpviewstate"):
        title, outline = view.findtext("title", "").strip(), view.find("annotation")
        if outline is None:
            continue  # A bookmarked view.
        if outline.get("type") == "circle":
            radius = float(outline.findtext("radius", "")) / nm_per_pixel[0]
            yield create_item(shapely.Point(parse_point(outline)).buffer(radius, 64), title, title)
        elif outline.get("type") != "freehand":
            yield create_zero_area_note("a pin or ruler", title)
        elif outline.findtext("closed", "1").strip() == "0":
            yield skip_unless_exclusion("an open line", title, title)
        else:
            points = list(map(parse_point, outline.iter("point")))
            yield create_item(repair_within_limits(create_polygon([points])), title, title)
