"""The Pascal VOC layout: an XML file per image, with axis-aligned boxes, rotated boxes or outlines."""

import enum
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from xml.parsers import expat

from oeyolo.data.file_index import ImageIndex
from oeyolo.data.labels import (
    ErrorCollector,
    Label,
    Manifest,
    compute_rotated_corners,
    parse_numbers,
    rotate_box,
)
from oeyolo.data.pairing import attach_corners
from oeyolo.data.splits import find_duplicate_images


@dataclass
class Element:
    """An XML element with its tag in lower case, and the line that it starts on."""

    tag: str
    line: int
    text: str = ""
    children: list["Element"] = field(default_factory=list)

    def iterate_children(self, tag: str) -> Iterator["Element"]:
        return (child for child in self.children if child.tag == tag)

    def find_descendants(self, *tags: str) -> Iterator["Element"]:
        """The nearest descendants with any of `tags`, at whatever depth."""
        stack = self.children[::-1]
        while stack:
            element = stack.pop()
            if element.tag in tags:
                yield element
            else:
                stack += element.children[::-1]

    def get_child(self, tag: str) -> "Element":
        for child in self.iterate_children(tag):
            return child
        raise ValueError(f"<{self.tag}> has no <{tag}>")


class AnnotationType(enum.IntEnum):
    """How a file annotates objects. Of several files for one image, the highest type is used."""

    OUTLINE = 0
    ROTATED = 1
    AXIS_ALIGNED = 2
    AXIS_ALIGNED_AND_ROTATED = 3


def read_voc(index: ImageIndex, files: Sequence[Path], errors: ErrorCollector) -> Manifest:
    """Read the XML `files`. An image is found by its file's name: <filename> is often wrong."""
    manifest, annotations = Manifest(), []
    for file in files:
        with errors.collect_at():
            annotation = parse_xml(file)
            if annotation.tag == "annotation":  # excludes other XML, such as GDAL's .aux.xml
                with errors.collect_at(file):
                    image = index.find_image(file.stem, file.parent)
                    annotation_type = _read_annotation(annotation, file, image, manifest, errors)
                    annotations.append((image, file, annotation_type, manifest.labels[image]))
    for image in index.find_related_images(manifest.labels):
        if image not in manifest.labels:
            with errors.collect_at():
                manifest.add_image(image)

    # A set may come in several editions, each with separate copies of the images.
    original_by_copy = find_duplicate_images(manifest, index)
    editions: dict[Path, dict[AnnotationType, list[Label]]] = defaultdict(dict)
    for image, file, annotation_type, labels in annotations:
        image = original_by_copy.get(image, image)
        manifest.files.setdefault(image, file)
        earlier = editions[image].setdefault(annotation_type, labels)
        if set(earlier) != set(labels) or any(
            bool(other) != bool(labels) for other in editions[image].values()
        ):
            errors.messages.append(
                f"{file}: another .xml of this name gives {image} other objects; remove one"
            )
    for image, labels_by_type in editions.items():
        manifest.labels[image] = labels_by_type[max(labels_by_type)]
        if max(labels_by_type) == AnnotationType.AXIS_ALIGNED and AnnotationType.ROTATED in labels_by_type:
            manifest.labels[image] = attach_corners(
                labels_by_type[AnnotationType.AXIS_ALIGNED], labels_by_type[AnnotationType.ROTATED]
            )
    manifest.labels = {
        image: labels for image, labels in manifest.labels.items() if image not in original_by_copy
    }
    manifest.copies = original_by_copy
    return manifest


def _read_annotation(
    annotation: Element, file: Path, image: Path, manifest: Manifest, errors: ErrorCollector
) -> AnnotationType:
    manifest.add_image(image)
    for size in annotation.iterate_children("size"):
        with errors.collect_at(f"{file}:{size.line}"):
            sides = {child.tag: child.text.strip() for child in size.children}
            manifest.check_size(image, sides.get("width"), sides.get("height"))
    return add_objects(annotation, file, image, manifest, errors)


def add_objects(
    annotation: Element, file: Path, image: Path, manifest: Manifest, errors: ErrorCollector
) -> AnnotationType:
    """Add the objects of the `annotation` in `file`, and return the type of its labels."""
    annotation_types, is_rsdd = [], _is_rsdd_annotation(annotation)
    for element in annotation.find_descendants("object"):
        with errors.collect_at(f"{file}:{element.line}"):
            annotation_types.append(_add_object(element, image, manifest, is_rsdd))
    return max(annotation_types, default=AnnotationType.AXIS_ALIGNED)


def _is_rsdd_annotation(annotation: Element) -> bool:
    """Whether a file has RSDD-SAR's <robndbox>, whose <angle> is the direction of <h> and not of <w>.

    roLabelImg's tags are the same. Two of three markers decide, since a copy may have one edited.
    """
    texts = {child.tag: child.text.strip() for child in annotation.children}
    box = next(annotation.find_descendants("robndbox"), None)
    side_tags = [child.tag for child in box.children if child.tag in ("h", "w")] if box else []
    markers = texts.get("folder") == "RSDD-SAR", "polarization" in texts, side_tags == ["h", "w"]
    return sum(markers) >= 2


def _add_object(element: Element, image: Path, manifest: Manifest, is_rsdd: bool) -> AnnotationType:
    # AIR-SARShip and FAIR1M name an object in its <possibleresult>.
    name = next(element.iterate_children("possibleresult"), element).get_child("name").text.strip()
    if not name:
        raise ValueError("<name> is empty")
    axis_aligned = next(element.iterate_children("bndbox"), None)
    box = _read_numbers(axis_aligned, "xmin ymin xmax ymax") if axis_aligned else []
    if corners := _read_rotated_corners(element, is_rsdd):
        manifest.add_rotated(image, name, corners, box)
        return AnnotationType.AXIS_ALIGNED_AND_ROTATED if box else AnnotationType.ROTATED
    if box and (degrees := _read_rotation(element)):
        manifest.add_rotated(image, name, rotate_box(box, degrees))
        return AnnotationType.ROTATED
    if not box and (points := _read_outline(element)):
        manifest.add_outline(image, name, points)
        return AnnotationType.OUTLINE
    if not box:
        raise ValueError("<object> has no <bndbox>")
    manifest.add_label(image, name, box)
    return AnnotationType.AXIS_ALIGNED


def _read_rotated_corners(element: Element, is_rsdd: bool) -> list[float] | None:
    """The corners as SSDD, RSDD-SAR or roLabelImg gives them."""
    for box in element.iterate_children("rotated_bndbox"):
        if any(box.iterate_children("x1")):
            return _read_numbers(box, "x1 y1 x2 y2 x3 y3 x4 y4")
        x, y, width, height, degrees = _read_numbers(
            box, "rotated_bbox_cx rotated_bbox_cy rotated_bbox_w rotated_bbox_h rotated_bbox_theta"
        )
        return compute_rotated_corners(x, y, width, height, math.radians(degrees))
    for box in element.iterate_children("robndbox"):
        return compute_rotated_corners(
            *_read_numbers(box, "cx cy h w angle" if is_rsdd else "cx cy w h angle")
        )
    return None


def _read_rotation(element: Element) -> float:
    """The degrees in CVAT's attribute. Other tools' angles have no agreed unit or sense."""
    for angle in element.find_descendants("angle", "theta", "rotation"):
        if parse_numbers([angle.text.strip() or 0])[0]:
            raise ValueError(
                f"the unit and direction of <{angle.tag}> are unknown; export the box's four corners"
            )
    for attribute in element.find_descendants("attribute"):
        if any(name.text.strip() == "rotation" for name in attribute.iterate_children("name")):
            return _read_numbers(attribute, "value")[0]
    return 0.0


def _read_outline(element: Element) -> list[float]:
    """x, y of the points: as "x,y" texts, as <x> and <y> in each point, or as <x1>, <y1> and so on."""
    points = []
    for outline in element.find_descendants("segm", "points", "polygon"):
        for point in outline.children:
            if point.tag in ("point", "pt"):
                points += (
                    _read_numbers(point, "x y") if point.children else parse_numbers(point.text.split(","))
                )
            elif point.tag[:1] in "xy" and point.tag[1:].isdecimal():
                points += parse_numbers([point.text])
    return points


def _read_numbers(element: Element, tags: str) -> list[float]:
    return parse_numbers(element.get_child(tag).text.strip() for tag in tags.split())


def parse_xml(file: Path) -> Element:
    """ElementTree keeps no line numbers, so build the tree from its parser's events."""
    parser = expat.ParserCreate()
    open_elements = [Element("", 0)]

    def open_element(tag: str, _: object) -> None:
        element = Element(tag.lower(), parser.CurrentLineNumber)
        open_elements[-1].children.append(element)
        open_elements.append(element)

    def append_text(data: str) -> None:
        open_elements[-1].text += data

    parser.StartElementHandler, parser.CharacterDataHandler = open_element, append_text
    parser.EndElementHandler = lambda _: open_elements.pop()
    parser.buffer_text = True
    try:
        parser.Parse(file.read_bytes(), True)
    except expat.ExpatError as error:
        raise ValueError(f"{file}:{error.lineno}: bad XML ({expat.ErrorString(error.code)})") from None
    except (ValueError, LookupError) as error:
        raise ValueError(f"{file}:1: {error}; save it as UTF-8") from None
    return open_elements[0].children[0]
