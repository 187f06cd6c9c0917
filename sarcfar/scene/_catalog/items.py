"""Conversion of STAC items to the files of their scenes."""

import re
from datetime import datetime
from pathlib import PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import quote, urljoin, urlsplit

from sarcfar._base.errors import format_error
from sarcfar.scene._catalog import transport
from sarcfar.scene._catalog.assets import Asset, AssetDirectory
from sarcfar.scene._catalog.object_storage import GDAL_PREFIXES
from sarcfar.scene._formats.name_parsing import parse_polarisation, parse_time
from sarcfar.scene._io.file_access import File, Url

Json = dict[str, Any]

_POLARISATIONS = ("vv", "hh", "vh", "hv")
_ITEM_PATH = re.compile(r"/collections/[^/]+/items/[^/]+$")
_MEASUREMENT = re.compile(r"/measurement/([^/?]+)\.tiff?(?=\?|$)")


class ItemFiles(NamedTuple):
    """An item's id and the files of its scene: a virtual SAFE directory, or one raster per polarisation."""

    name: str
    parts: tuple[File, ...]


def is_item_document(file: File) -> bool:
    """Return whether `file` is named like a STAC item or a collection of items."""
    if isinstance(file, Url) and _ITEM_PATH.search(str(file.path)):
        return True
    return file.suffix in (".json", ".geojson") and file.is_file()


def read_items(file: File, name: str, accepts_charges: bool) -> list[ItemFiles]:
    """Return the items in `file`. An invalid file or item raises when its scene is opened, not here."""
    base_url = file.address if isinstance(file, Url) else None
    try:
        document = transport.parse_json(transport.fetch_bytes(base_url) if base_url else file.read_metadata())
        items = document.get("features", [document]) if isinstance(document, dict) else document
        if not (items and isinstance(items, list) and all(map(_is_item, items))):
            raise ValueError("contains no STAC items; create it with sarcfar search")
    except (ValueError, OSError) as error:
        return [_create_invalid_item(name, format_error(error))]
    return [_convert_item(item, base_url, accepts_charges) for item in items]


def get_start_time(item: Json) -> datetime | None:
    properties = item["properties"]
    return parse_time(properties.get("start_datetime") or properties.get("datetime") or "")


def _is_item(item: object) -> bool:
    return isinstance(item, dict) and isinstance(item.get("id"), str) and "assets" in item


def _create_invalid_item(name: str, error: str) -> ItemFiles:
    return ItemFiles(name, (AssetDirectory(PurePosixPath(f"{name}.SAFE"), error=error),))


def _convert_item(item: Json, base_url: str | None, accepts_charges: bool) -> ItemFiles:
    try:
        return ItemFiles(item["id"], _ItemConverter(item, base_url, accepts_charges).build_parts())
    except ValueError as error:
        return _create_invalid_item(item["id"], str(error))
    except (KeyError, TypeError, AttributeError) as error:
        return _create_invalid_item(item["id"], f"does not have the structure of a STAC item ({error!r})")


class _ItemConverter:
    def __init__(self, item: Json, base_url: str | None, accepts_charges: bool) -> None:
        self._item, self._accepts_charges = item, accepts_charges
        self._assets = {key.lower().replace("_", "-"): asset for key, asset in item["assets"].items()}
        links = {link["rel"]: link["href"] for link in item.get("links", [])}
        self._base_url = base_url or links.get("self", "")
        self._token_url = None
        service = transport.PLANETARY_COMPUTER_URL
        if any(url.startswith(f"{service}/") for url in (self._base_url, links.get("root", ""))):
            self._token_url = f"{service}/sas/v1/token/{quote(item['collection'], safe='')}"

    def build_parts(self) -> tuple[File, ...]:
        polarisations = [name for name in _POLARISATIONS if name in self._assets]
        if not polarisations:
            raise ValueError(f"has no asset named vv, vh, hh or hv; got {', '.join(self._assets) or 'none'}")
        # An RTC item is in a map projection, so a GRD annotation would not describe its pixels.
        is_rtc = "rtc" in f"{self._item.get('collection')} {self._item['id']}".lower()
        if is_rtc or not any(f"schema-product-{name}" in self._assets for name in polarisations):
            return tuple(map(self._build_raster, polarisations))
        return (self._build_product(polarisations),)

    def _build_raster(self, polarisation: str) -> Asset:
        """Return an asset whose file name has the start time and the polarisation, for the raster reader."""
        path, start = Url(self._get_href(polarisation)).path, get_start_time(self._item)
        words = [f"{start:%Y%m%dT%H%M%S}"] if start else []
        words += [path.stem] if parse_polarisation(path.stem) else [path.stem, polarisation]
        return self._build_asset(polarisation, PurePosixPath(self._item["id"], "_".join(words) + path.suffix))

    def _build_product(self, polarisations: list[str]) -> AssetDirectory:
        """Return a SAFE directory. It needs no manifest, whose asset key differs between catalogs."""
        root = PurePosixPath(f"{self._item['id']}.SAFE")
        images, annotations, calibrations = [], [], []
        for name in polarisations:
            href = self._get_href(name)
            stem = Url(href).path.stem
            stem = stem if parse_polarisation(stem) else f"{stem}-{name}"
            images.append(self._build_asset(name, root / f"measurement/{stem}.tiff"))
            annotation_path = root / f"annotation/{stem}.xml"
            if (key := f"schema-product-{name}") in self._assets and "/rfi" not in self._get_href(key):
                annotations.append(self._build_asset(key, annotation_path))
            elif _MEASUREMENT.search(href):  # some catalogs list the RFI annotation under that key
                href = _MEASUREMENT.sub(r"/annotation/\1.xml", href)
                annotations.append(self._build_asset(name, annotation_path, href))
            if (key := f"schema-calibration-{name}") in self._assets:
                path = root / f"annotation/calibration/calibration-{stem}.xml"
                calibrations.append(self._build_asset(key, path))
        calibration = AssetDirectory(root / "annotation/calibration", tuple(calibrations))
        annotation = AssetDirectory(root / "annotation", (*annotations, calibration))
        return AssetDirectory(root, (annotation, AssetDirectory(root / "measurement", tuple(images))))

    def _get_href(self, key: str) -> str:
        href = urljoin(self._base_url, self._assets[key]["href"])
        if urlsplit(href).scheme not in ("http", "https", *GDAL_PREFIXES):
            raise ValueError(
                f"asset {key} must be an http, https, s3 or az URL, got {href.partition('?')[0]!r}"
            )
        return href

    def _build_asset(self, key: str, path: PurePosixPath, href: str | None = None) -> Asset:
        fields = self._item["properties"] | self._assets[key]
        schemes = [fields.get("storage:schemes", {}).get(name, {}) for name in fields.get("storage:refs", [])]
        is_requester_pays = bool(
            fields.get("storage:requester_pays")
            or (schemes and all(scheme.get("requester_pays") for scheme in schemes))
        )
        href = href or self._get_href(key)
        return Asset(href, path, self._token_url, is_requester_pays, self._accepts_charges)
