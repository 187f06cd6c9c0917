"""Searching a STAC API for Sentinel-1 scenes."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl, urlsplit

import numpy as np

from sarcfar._base.errors import SettingError, prefix_errors
from sarcfar._base.extras import require_module
from sarcfar._base.files import StrPath, check_writable, protect_inputs, write_text
from sarcfar.scene._catalog import transport
from sarcfar.scene._catalog.items import Json, get_start_time
from sarcfar.scene._formats.name_parsing import to_utc
from sarcfar.scene._io.file_access import Url
from sarcfar.scene._regions import region_inputs
from sarcfar.scene._regions.spherical_geometry import explode_shapes, repair_shapes, split_at_antimeridian

if TYPE_CHECKING:
    from shapely import Geometry

CATALOG_URLS = {
    "planetary-computer": f"{transport.PLANETARY_COMPUTER_URL}/stac/v1",
    "copernicus": "https://stac.dataspace.copernicus.eu/v1",
    "earth-search": "https://earth-search.aws.element84.com/v1",
}
_PAGE_SIZE = 100
_SECRET_PARAMETER = re.compile(r"[?&][\w-]*(sig|signature|token|key)=|://[^/?]*@", re.IGNORECASE)


@dataclass(frozen=True)
class CatalogItem:
    """A scene in a catalog. `coverage` is the fraction of the area of interest inside its footprint."""

    id: str
    time: datetime
    mode: str
    polarisations: tuple[str, ...]
    coverage: float
    stac: Json = field(repr=False, compare=False)
    """The STAC item as the catalog returned it, without any credentials in its URLs."""


def search_catalog(
    aoi: object,
    start: date | str,
    end: date | str | None = None,
    output: StrPath | None = None,
    *,
    catalog: str = "planetary-computer",
    collection: str = "sentinel-1-grd",
) -> list[CatalogItem]:
    """Return the scenes in a STAC catalog that intersect `aoi`, oldest first.

    Parameters
    ----------
    aoi : path, box or shapes
        A vector file, (west, south, east, north) in degrees, or shapely or GeoPandas polygons.
    start, end : date, datetime or ISO 8601 text
        In UTC unless they have a time zone. A date as `end` includes that day; the default is now.
    output : path, optional
        A .json file for the items, which `detect_scenes` takes as an input.
    catalog : str
        "planetary-computer", "copernicus", "earth-search" or the URL of a STAC API.
    collection : str
        The collection's id. Planetary Computer also has "sentinel-1-rtc".

    Examples
    --------
    >>> box = 3.0, 51.8, 3.3, 52.0
    >>> items = search_catalog(box, "2024-01-01", "2024-01-31", "items.json")  # doctest: +SKIP
    >>> report = detect_scenes("items.json", "ships.gpkg", aoi=box)  # doctest: +SKIP
    """
    url = CATALOG_URLS.get(catalog.lower(), catalog)
    if not re.match(r"https?://", url):
        raise SettingError(f"`catalog` must be a URL or one of {', '.join(CATALOG_URLS)}, got {catalog!r}")
    interval = _parse_time(start, "start"), _parse_time(end or datetime.now(UTC), "end")
    if interval[0] > interval[1]:
        raise SettingError(f"`start` must not be after `end`, got {start} and {end or 'now'}")
    region = region_inputs.normalize_region(aoi, "aoi")
    if region_inputs.is_raster(region):
        raise SettingError(f"`aoi` must be a vector file or a box, got the raster {region}")
    region_inputs.check_region(region, "aoi")
    area = _merge_polygons(region_inputs.read_shapes(region))
    if output:
        if not str(output).lower().endswith((".json", ".geojson")):
            raise ValueError(f"{output}: the output must end in .json or .geojson")
        check_writable([output])
        protect_inputs([output], region_inputs.list_region_files(region))
    with prefix_errors(str(Url(url))):
        try:
            items_by_id = {item["id"]: item for item in _request_items(url, collection, area, interval)}
            items = [_summarize_item(item, area) for item in items_by_id.values()]
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"the response is not a page of STAC items ({error!r})") from None
    items = sorted((item for item in items if item.coverage > 0), key=lambda item: (item.time, item.id))
    if output:
        write_text(output, json.dumps({"type": "FeatureCollection", "features": [i.stac for i in items]}))
    return items


def _parse_time(value: date | str, name: str) -> datetime:
    try:
        time = to_utc(datetime.fromisoformat(text := str(value).strip()))
    except ValueError:
        raise SettingError(f"`{name}` must be an ISO 8601 date, such as 2024-01-31, got {value!r}") from None
    is_date = len(text) <= len("2024-01-31")
    return time + timedelta(days=1, microseconds=-1) if is_date and name == "end" else time


def _merge_polygons(shapes: np.ndarray) -> Geometry:
    """Return the union of the polygons in `shapes`, within ±180° of longitude."""
    shapely = require_module("shapely", "geo")
    parts = explode_shapes(repair_shapes(explode_shapes(shapes)))
    return shapely.union_all([split_at_antimeridian(part) for part in parts if part.area])


def _request_items(
    url: str, collection: str, area: Geometry, interval: tuple[datetime, ...]
) -> Iterator[Json]:
    client, shapely = require_module("pystac_client", "geo"), require_module("shapely", "geo")
    parts = urlsplit(url)
    stac_io = client.stac_api_io.StacApiIO(
        parameters=dict(parse_qsl(parts.query)),
        timeout=transport.TIMEOUT_SECONDS,
        max_retries=transport.create_retry_policy(),
    )
    path = parts.path.rstrip("/").removesuffix("/search") + "/search"
    # Servers limit the size of a request, so send one box per hemisphere; the caller filters the items.
    halves = shapely.intersection(area, shapely.box([-180, 0], -90, [0, 180], 90))
    try:
        for half in halves[shapely.area(halves) > 0]:
            yield from client.ItemSearch(
                parts._replace(path=path, query="").geturl(),
                stac_io=stac_io,
                collections=[collection],
                bbox=half.bounds,
                datetime="/".join(time.isoformat().replace("+00:00", "Z") for time in interval),
                limit=_PAGE_SIZE,
            ).items_as_dicts()
    except client.exceptions.APIError as error:  # its message may contain the URL's query
        raise ValueError(transport.describe_status(getattr(error, "status_code", None))) from None
    except json.JSONDecodeError:
        raise ValueError("the response is not JSON; `catalog` must be the root URL of a STAC API") from None
    finally:
        stac_io.session.close()


def _summarize_item(item: Json, area: Geometry) -> CatalogItem:
    shapely, properties = require_module("shapely", "geo"), item["properties"]
    geometry = item["geometry"]
    polygons = geometry["coordinates"] if geometry["type"] == "MultiPolygon" else [geometry["coordinates"]]
    rings = [np.array(polygon[0], float)[:, :2] for polygon in polygons if polygon]
    for ring in rings:  # some catalogs do not split a footprint at the antimeridian
        ring[:, 0] = np.unwrap(ring[:, 0], period=360)
    covered = shapely.intersection(area, _merge_polygons(np.array([shapely.Polygon(ring) for ring in rings])))
    if (time := get_start_time(item)) is None:
        raise KeyError("datetime")
    for link in item.get("links", []):
        link["href"] = _remove_credentials(link["href"])
    for asset in item["assets"].values():
        for entry in (asset, *asset.get("alternate", {}).values()):
            if entry["href"] != (href := _remove_credentials(entry["href"])):
                warnings.warn(
                    "signed asset URLs are stored unsigned; detect from each item's URL", stacklevel=2
                )
                entry["href"] = href
    return CatalogItem(
        item["id"],
        time,
        properties.get("sar:instrument_mode", ""),
        tuple(properties.get("sar:polarizations", ())),
        min(_compute_equal_area(covered) / _compute_equal_area(area), 1.0),
        item,
    )


def _remove_credentials(href: str) -> str:
    return str(Url(href)) if _SECRET_PARAMETER.search(href) else href


def _compute_equal_area(shape: Geometry) -> float:
    """Return the area of `shape` in a cylindrical equal-area projection, in arbitrary units."""
    shapely = require_module("shapely", "geo")
    return shapely.transform(
        shapely.segmentize(shape, 0.1), lambda points: np.c_[points[:, 0], np.sin(np.radians(points[:, 1]))]
    ).area
