"""The additional files that GDAL reads for a raster: sidecars and VRT sources. All must be local."""

from __future__ import annotations

import re
from pathlib import Path, PurePath
from typing import TYPE_CHECKING
from xml.etree import ElementTree

from sarcfar._base import gdal
from sarcfar._base.errors import prefix_errors
from sarcfar.scene._io import tiff_pages
from sarcfar.scene._io.file_access import TRUNCATED_MESSAGE, File, LocalFile
from sarcfar.scene._io.gdal_stores import get_stored_dtype

if TYPE_CHECKING:
    from rasterio.io import DatasetReader

HEADER_BYTES = 1024
"""The number of leading bytes from which GDAL identifies a format."""

_MAX_VRT_DEPTH = 8
_REMOTE = re.compile(r"://|^\s*/vsi|[:\"]/vsi")
_SUBDATASET_NAME = re.compile(r'(?:NETCDF|HDF5):"([^"]+)":.*|GTIFF_DIR:\d+:(.+)', re.IGNORECASE)
_FILE_NAME_KEYS = ("sourcefilename", "sourcedataset")


def is_vrt(header: bytes) -> bool:
    """Return whether a file that starts with `header` is a GDAL virtual raster."""
    return b"<VRTDataset" in header


def list_sidecars(file: File) -> list[File]:
    """Return the sidecars of a raster: header, mask, projection, world file and ``.aux.xml``."""
    name, stem, suffix = file.path.name, file.path.stem, file.path.suffix
    world_file = f"{stem}{suffix[:2]}{suffix[-1:]}w"
    names = [f"{name}{extension}" for extension in (".aux.xml", ".msk", ".hdr")]
    names += [*(f"{stem}{extension}" for extension in (".hdr", ".prj", ".wld")), world_file]
    directory = file.parent
    return [sidecar for sidecar in (directory / name for name in names) if sidecar.is_file()]


def list_vrt_sources(file: File, validate: bool = False, depth: int = 0) -> list[File]:
    """Return the source files of a VRT, recursively; an empty list for any other raster.

    Raises `ValueError` if a source is missing or remote. With `validate`, each source must also open with a
    driver that reads only local data.
    """
    for extension in (".msk", ".ovr") if validate else ():
        sidecar = file.parent / (file.path.name + extension)
        if sidecar.is_file() and not sidecar.read_head(4).startswith(
            tiff_pages.MAGIC
        ):  # GDAL accepts any format
            raise ValueError(f"{sidecar.path.name} is not a TIFF")
    if not is_vrt(file.read_head(HEADER_BYTES)):
        return []
    if depth == _MAX_VRT_DEPTH:
        raise ValueError(f"refers to itself, or nests VRTs more than {_MAX_VRT_DEPTH} deep")
    sources = []
    for source, is_raster in _parse_vrt_sources(file).items():
        sources += [source, *list_vrt_sources(source, validate, depth + 1)]
        if validate and is_raster and isinstance(source, LocalFile):
            with source.open_raster(gdal.list_local_drivers()) as dataset, prefix_errors(source.path.name):
                check_raw_file_size(source, dataset)
    return sources


def check_raw_file_size(file: File, dataset: DatasetReader) -> None:
    """Reject a truncated raw binary file, which GDAL would pad with zeros."""
    header = dataset.tags(ns="ENVI")
    is_raw = dataset.driver in ("ENVI", "EHdr") and header.get("file_compression", "0") == "0"
    if is_raw or (dataset.driver == "netCDF" and file.read_head(3) == b"CDF"):
        pixel_bytes = sum(get_stored_dtype(dataset, number).itemsize for number in dataset.indexes)
        data_bytes = pixel_bytes * dataset.width * dataset.height
        if file.get_size() < int(header.get("header_offset", 0)) + data_bytes:
            raise ValueError(TRUNCATED_MESSAGE)


def resolve_link_with_sidecars(file: File) -> File:
    """Return the target of the link `file` if only the target has sidecars; otherwise `file`."""
    if isinstance(file, LocalFile) and file.path.is_symlink() and not list_sidecars(file):
        target = LocalFile(file.path.resolve())
        return target if list_sidecars(target) else file
    return file


def _parse_vrt_sources(vrt: File) -> dict[File, bool]:
    """Map each source file of `vrt` to True for a raster, or False for raw binary data."""
    try:
        root = ElementTree.fromstring(vrt.read_metadata())
    except (ElementTree.ParseError, LookupError) as error:
        raise ValueError(f"cannot be read as a VRT ({error})") from None
    sources: dict[File, bool] = {}
    for parent in root.iter():
        for element in parent:
            tag, text = element.tag.rpartition("}")[2].lower(), element.text or ""
            # GDAL treats an attribute like a child element of the same name.
            attributes = {key.lower(): value for key, value in element.attrib.items()}
            is_label = tag in ("mdi", "description") and not attributes.get("key", "").endswith("_DATASET")
            names = [value for key, value in [(tag, text), *attributes.items()] if key in _FILE_NAME_KEYS]
            if any(map(_REMOTE.search, names)) or (_REMOTE.search(text) and not is_label and "[" not in text):
                raise ValueError("refers to data that is not a local file; pass a URL as a separate input")
            for name in names:
                source = _resolve_vrt_source(name, vrt, attributes.get("relativetovrt", "0") != "0")
                sources[source] = parent.get("subClass") != "VRTRawRasterBand"
    return sources


def _resolve_vrt_source(name: str, vrt: File, is_relative: bool) -> File:
    if part := _SUBDATASET_NAME.fullmatch(name):
        name = part[1] or part[2]
    is_vrt_relative = is_relative and not PurePath(name).is_absolute()
    candidates = [vrt.parent / name if is_vrt_relative else LocalFile(Path(name).absolute())]
    if is_vrt_relative and isinstance(vrt, LocalFile):  # GDAL resolves the name against a link's target
        candidates.insert(0, LocalFile(vrt.path.resolve().parent / name))
    for candidate in candidates:
        if candidate.is_file():
            return candidate
    raise ValueError(f"refers to {name}, which is missing")
