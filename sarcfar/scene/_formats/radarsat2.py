"""Reader for RADARSAT-2 products: a `product.xml` and one TIFF for each polarisation."""

from sarcfar.scene._formats import gdal_rasters
from sarcfar.scene._io.file_access import File
from sarcfar.scene._scene import OpenRequest, Scene


def matches_format(file: File) -> bool:
    header = _get_header_file(file)
    return (
        header.path.name.lower() == "product.xml" and header.is_file() and b"/rs2" in header.read_head(1024)
    )


def list_files(file: File) -> list[File]:
    return _get_header_file(file).parent.list_descendants()


def open_file(file: File, request: OpenRequest) -> Scene:
    return gdal_rasters.open_file(_get_header_file(file), request, "RS2")


def _get_header_file(file: File) -> File:
    return file if file.suffix == ".xml" else file / "product.xml"
