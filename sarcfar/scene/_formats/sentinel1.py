"""Reader for Sentinel-1 GRD products, in ESA's SAFE layout or with cloud providers' shorter file names."""

import dataclasses
import functools
from xml.etree import ElementTree

import numpy as np
from numpy.typing import ArrayLike

from sarcfar.scene._formats import gdal_rasters, name_parsing
from sarcfar.scene._formats.sentinel1_annotation import Annotation, parse_calibration, translate_xml_errors
from sarcfar.scene._georeferencing.interpolation_grid import Grid
from sarcfar.scene._io.file_access import File, LocalFile
from sarcfar.scene._scene import Channel, OpenRequest, Scene

_IMAGE_SUFFIXES = (".tif", ".tiff")


def matches_format(file: File) -> bool:
    return _find_product_directory(file) is not None


def list_files(file: File) -> list[File]:
    directory = _find_product_directory(file)
    assert directory
    return [file, *directory.list_descendants()] if file.is_file() else directory.list_descendants()


def open_file(file: File, request: OpenRequest) -> Scene:
    """Open a product, or only one polarisation if `file` is a measurement file."""
    directory = _find_product_directory(file)
    assert directory
    annotations, images = (
        _list_files_by_stem(directory, "annotation", ".xml"),
        _list_files_by_stem(directory, "measurement", *_IMAGE_SUFFIXES),
    )
    stems = sorted(
        annotations.keys() & images.keys(),
        key=lambda stem: (name_parsing.parse_polarisation(stem) in ("VH", "HV"), stem),
    )
    if not stems:
        raise ValueError("is not a Sentinel-1 product: it has no measurement file with an annotation")
    notes = [
        f"{stem} has no measurement file and is not searched" for stem in annotations if stem not in images
    ]
    notes += [f"{stem} has no annotation and is not searched" for stem in images if stem not in annotations]
    if file.suffix in _IMAGE_SUFFIXES:
        stems, notes = [_resolve_measurement_link(file).path.stem.lower()], []
    elif set(request.bands) <= set(map(name_parsing.parse_polarisation, stems)):
        # A polarisation that is not requested need not be readable.
        stems = [stem for stem in stems if name_parsing.parse_polarisation(stem) in request.bands] or stems

    xml = annotations[stems[0]].read_metadata()
    with translate_xml_errors(f"its annotation {annotations[stems[0]].path.name}"):
        annotation = Annotation(ElementTree.fromstring(xml))
        geo = annotation.build_geolocator(request.sea_height)
        acquisition = annotation.build_acquisition(geo)
    calibrations = _list_files_by_stem(directory.find_child("annotation"), "calibration", ".xml")
    return Scene(
        shape=annotation.shape,
        channels=tuple(
            _open_image(images[stem], annotation.shape, calibrations.get(f"calibration-{stem}"))
            for stem in stems
        ),
        geo=geo,
        pixel_size=annotation.spacing,
        product=(directory.path.resolve() if isinstance(directory, LocalFile) else directory.path).stem,
        start_time=annotation.start,
        row_seconds=annotation.interval,
        notes=tuple(notes),
        acquisition=acquisition,
        terrain=(annotation.points.lons, annotation.points.lats, annotation.points.heights),
    )


@dataclasses.dataclass
class _Calibration:
    """A calibration file, parsed lazily on the first measurement of a ship."""

    file: File

    @functools.cached_property
    def _factors(self) -> Grid:
        xml = self.file.read_metadata()
        with translate_xml_errors(f"its calibration {self.file.path.name}"):
            return parse_calibration(ElementTree.fromstring(xml))

    def __call__(self, rows: ArrayLike, cols: ArrayLike) -> np.ndarray:
        return self._factors(rows, cols)


def _find_product_directory(file: File) -> File | None:
    """Return the product directory for a product, its manifest or an annotated measurement file."""
    if file.path.name.lower() == "manifest.safe":
        return file.parent
    if file.suffix in _IMAGE_SUFFIXES:
        file = _resolve_measurement_link(file)
        return file.parent.parent if _is_annotated(file) else None
    if not file.is_dir():
        return None
    if file.suffix == ".safe":
        nested = [child for child in file.list_children() if child.suffix == ".safe" and child.is_dir()]
        return nested[0] if len(nested) == 1 else file  # extraction often nests the directory in itself
    is_product = (file / "manifest.safe").is_file() and (file / "annotation").is_dir()
    return file if is_product or any(map(_is_annotated, (file / "measurement").list_children())) else None


def _is_annotated(image: File) -> bool:
    if image.path.parent.name.lower() != "measurement":
        return False
    return image.path.stem.lower() in _list_files_by_stem(image.parent.parent, "annotation", ".xml")


def _resolve_measurement_link(image: File) -> File:
    """Return the target of `image` if it is a link from outside the product; otherwise `image`."""
    if isinstance(image, LocalFile) and image.path.is_symlink() and not _is_annotated(image):
        return LocalFile(image.path.resolve())
    return image


def _list_files_by_stem(directory: File, name: str, *suffixes: str) -> dict[str, File]:
    """Return the files with `suffixes` in the subdirectory `name`, keyed by lower-case stem."""
    return {
        file.path.stem.lower(): file
        for file in directory.find_child(name).list_children()
        if file.suffix in suffixes
    }


def _open_image(image: File, shape: tuple[int, int], calibration: File | None) -> Channel:
    try:
        scene = gdal_rasters.open_file(image, OpenRequest(georeference=False), "GTiff")
        if scene.shape != shape:
            raise ValueError(f"has shape {scene.shape}, but its annotation specifies {shape}")
    except ValueError as error:
        raise ValueError(f"{image.path.name} {error}") from None
    return scene.channels[0]._replace(
        polarisation=name_parsing.parse_polarisation(image.path.stem),
        scale="amplitude",
        calibration=_Calibration(calibration) if calibration else None,
    )
