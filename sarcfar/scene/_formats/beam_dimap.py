"""Reader for SNAP's BEAM-DIMAP: a `.dim` header and a `.data` directory with one ENVI file per band."""

import dataclasses
from xml.etree.ElementTree import Element

import numpy as np

from sarcfar._base.extras import require_module
from sarcfar._base.tiles import Window
from sarcfar.scene._formats import gdal_rasters, snap_metadata
from sarcfar.scene._formats.sentinel1_annotation import translate_xml_errors
from sarcfar.scene._georeferencing.geolocation import AffineGeolocator, get_wgs84_transformer
from sarcfar.scene._io.file_access import File
from sarcfar.scene._scene import OpenRequest, Scene


def matches_format(file: File) -> bool:
    return (
        file.suffix in (".dim", ".data")
        and _get_header_file(file).is_file()
        and b"BEAM" in _get_header_file(file).read_head(1024)
    )


def list_files(file: File) -> list[File]:
    return [_get_header_file(file), *(file.parent / f"{file.path.stem}.data").list_descendants()]


def open_file(file: File, request: OpenRequest) -> Scene:
    document = snap_metadata.Document(_get_header_file(file).read_metadata())
    images = _list_headers(file, document.root, "Data_File", "DATA_FILE_PATH", "BAND_INDEX")
    bands = [band for band in document.bands if band.number in images]
    if not bands:
        raise ValueError("lists no band that has a file")
    scenes = [_open_image(images[band.number]) for band in bands]
    if len(shapes := {scene.shape for scene in scenes}) > 1:
        raise ValueError(f"its bands differ in shape, {sorted(shapes)}; deburst or resample it in SNAP")
    merged = dataclasses.replace(scenes[0], channels=tuple(scene.channels[0] for scene in scenes))
    scene = document.annotate_scene(merged, bands)
    return _add_geolocator(scene, file, document, request) if request.georeference else scene


def _add_geolocator(
    scene: Scene, file: File, document: snap_metadata.Document, request: OpenRequest
) -> Scene:
    root = document.root
    matrix, crs = (
        root.findtext("*/IMAGE_TO_MODEL_TRANSFORM"),
        root.findtext("Coordinate_Reference_System/WKT"),
    )
    if matrix and crs:
        rasterio = require_module("rasterio", "geo")
        with translate_xml_errors("its map geometry"):
            a, d, b, e, c, f = map(float, matrix.split(","))  # Java lists a matrix in column-major order
            geo = AffineGeolocator(
                scene.shape, rasterio.Affine(a, b, c, d, e, f), rasterio.CRS.from_wkt(crs.strip())
            )
        return dataclasses.replace(scene, geo=geo)
    images = _list_headers(
        file, root, "Tie_Point_Grid_File", "TIE_POINT_GRID_FILE_PATH", "TIE_POINT_GRID_INDEX"
    )
    grids = {grid.findtext("TIE_POINT_GRID_NAME"): grid for grid in root.iterfind("*/Tie_Point_Grid_Info")}
    if not {"longitude", "latitude"} <= grids.keys():
        return scene
    with translate_xml_errors("its tie-point grid"):
        lons, lats = (
            _read_tie_point_grid(images[grids[name].findtext("TIE_POINT_GRID_INDEX", "").strip()])
            for name in ("longitude", "latitude")
        )
        rows, cols = (
            float(grids["latitude"].findtext(f"OFFSET_{axis}", ""))
            - 0.5
            + float(grids["latitude"].findtext(f"STEP_{axis}", "")) * steps.ravel()
            for axis, steps in zip("YX", np.indices(lats.shape), strict=True)
        )
        lons = lons.reshape(lats.shape)
    return snap_metadata.georeference_by_tie_points(
        scene,
        (rows, cols),
        (lons.ravel(), lats.ravel()),
        get_wgs84_transformer("EPSG:4326"),
        document,
        request,
    )


def _get_header_file(file: File) -> File:
    return file if file.suffix == ".dim" else file.parent / f"{file.path.stem}.dim"


def _list_headers(file: File, root: Element, tag: str, path_tag: str, index_tag: str) -> dict[str, File]:
    """Return the ENVI headers that the `tag` elements list, keyed by index."""
    return {
        entry.findtext(index_tag, "").strip(): file.parent / path.get("href", "").replace("\\", "/")
        for entry in root.iterfind(f"Data_Access/{tag}")
        for path in entry.iterfind(path_tag)
    }


def _open_image(header: File) -> Scene:
    image = header.parent / f"{header.path.stem}.img"
    if not (header.is_file() and image.is_file()):
        raise ValueError(f"{header.path.parent.name}/{header.path.stem} is missing")
    return gdal_rasters.open_file(image, OpenRequest(georeference=False), "ENVI")


def _read_tie_point_grid(header: File) -> np.ndarray:
    scene = _open_image(header)
    return scene.channels[0].read_patch(Window.from_shape(scene.shape))[0].astype(float)
