"""Regions from vector files, point tables and in-memory geometry."""

import json
import zipfile

import numpy as np
import pytest

from sarcfar.scene import Options
from sarcfar.scene._regions.vector_files import read_vectors
from tests.scene.synthetic import write_geojson

shapely = pytest.importorskip("shapely")
pyogrio = pytest.importorskip("pyogrio")

KML = '<?xml version="1.0"?><kml xmlns="http://www.opengis.net/kml/2.2"><Document>{}</Document></kml>'
PLACEMARK = "<Placemark><Point><coordinates>{}</coordinates></Point></Placemark>"
POINT = {"type": "Point", "coordinates": [1, 2]}
RING = [[0, 0], [1, 0], [1, 1], [0, 0]]


def read_coordinates(path):
    return shapely.get_coordinates(read_vectors(path)).round(6).tolist()


def write_points(path, points, **columns):
    values = [np.array(column) for column in columns.values()]
    pyogrio.raw.write(
        path,
        shapely.to_wkb(shapely.points(points)),
        values,
        list(columns),
        crs="EPSG:4326",
        geometry_type="Point",
    )
    return path


@pytest.mark.parametrize(
    "text",
    [
        "Latitude (deg)\tLongitude (deg)\n10.5\t-3.25",
        "decimal_latitude;decimal_longitude\n10,5;\N{MINUS SIGN}3,25",
        "lat,N/S,lon,E/W\n10.5,N,3.25,W",
        "lat_dir,lon_dir,name,lat,lon\nnorth,West,A,10.5,3.25",
        "lat,,lon,\n10.5,N,3.25,W",
        "lat,hem,lon,hem\n10.5,N,3.25,W",
        "Lat (°N),Lon (°W)\n10.5,3.25",
        "lat_n,lon_w\n10.5,-3.25",
        "lat,lon\n10.5N,W 3.25",
        "lat,lon\n10°30'00\"N,3° 15.0' W",
        "lat,lon\n10-30-00N,-3:15",
        "lat_deg,lat_min,lat_hem,lon_deg,lon_min,lon_hem\n10,30,N,3,15,W",
        "Lat (deg),Lat (min),Lon (deg),Lon (min)\n10,30,-3,15",
        "x,y,lon,lat,name,size\n500000,6100000,-3.25,10.5,A,S",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-16", "utf-8"])
def test_point_is_parsed_in_every_notation(tmp_path, text, encoding):
    (path := tmp_path / "a.txt").write_text(text, encoding)
    assert read_coordinates(path) == [[-3.25, 10.5]]


@pytest.mark.parametrize(
    "row", ["10.5,", "95,3", "10.5,3.25 N", "10.5,-3 E", "10 75,3", "10.5 30,3", "nan,3", "1,2,3"]
)
def test_invalid_row_error_names_its_line(tmp_path, row):
    (path := tmp_path / "a.csv").write_text(f"lat,lon\n1,2\n{row}\n")
    with pytest.raises(ValueError, match="line 3"):
        read_vectors(path)


def test_zipped_shapefiles_and_kmz_are_read(tmp_path):
    write_points(tmp_path / "a.shp", [[1, 2]])
    write_points(tmp_path / "b.shp", [[3, 4]])
    with zipfile.ZipFile(tmp_path / "rigs.zip", "w") as archive:
        for file in sorted(tmp_path.glob("[ab].*")):
            archive.write(file, f"rigs 2024/{file.name.upper()}")
            archive.writestr(f"__MACOSX/rigs 2024/._{file.name}", "resource fork")
    with zipfile.ZipFile(tmp_path / "rigs.kmz", "w") as archive:
        archive.writestr(
            "doc.kml", KML.format(PLACEMARK.format("1,2,0") + f"<Folder>{PLACEMARK.format('3, 4')}</Folder>")
        )
    assert (
        read_coordinates(tmp_path / "rigs.zip") == read_coordinates(tmp_path / "rigs.kmz") == [[1, 2], [3, 4]]
    )


@pytest.mark.parametrize(
    "geometry",
    [
        None,
        {"type": "Circle", "coordinates": [1, 2]},
        {"type": "Point", "coordinates": None},
        {"type": "MultiPolygon", "coordinates": [[RING], [[[0, 0], ["a", 1], [2, 2], [0, 0]]]]},
        {"type": "GeometryCollection", "geometries": [POINT, {"type": "Point"}]},
    ],
)
def test_invalid_feature_error_names_its_number(tmp_path, geometry):
    with pytest.raises(ValueError, match="feature 2 has no geometry"):
        read_vectors(write_geojson(tmp_path / "a.geojson", POINT, geometry))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (KML.format(PLACEMARK.format("x,3")), "not lon,lat"),
        (KML.format(PLACEMARK.format("1,2") + "<Placemark><name>A</name></Placemark>"), "feature 2"),
        (KML.format("<NetworkLink><Link><href>b.kml</href></Link></NetworkLink>"), "other files"),
        ("<OGRVRTDataSource><!-- <kml> --></OGRVRTDataSource>", "header does not match"),
    ],
)
def test_kml_that_gdal_would_misread_is_rejected(tmp_path, text, message):
    (path := tmp_path / "a.kml").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_vectors(path)


def test_corrupt_geojson_raises_only_value_errors(tmp_path):
    rng, rejected_count = np.random.default_rng(0), 0
    text = write_geojson(
        tmp_path / "a.json", POINT, {"type": "Polygon", "coordinates": [RING]}, crs="EPSG:4258"
    ).read_text()
    for k in range(150):
        root = member = json.loads(text)
        while isinstance(member, dict | list) and member and (member is root or rng.random() < 0.8):
            parent = member
            keys = list(parent) if isinstance(parent, dict) else range(len(parent))
            key = keys[rng.integers(len(keys))]
            member = parent[key]
        parent[key] = [None, "a", 7, [], {}, [[]], True][k % 7]
        (path := tmp_path / f"{k}.json").write_text(json.dumps(root))
        try:
            assert shapely.is_valid(read_vectors(path)).all()
        except ValueError:
            rejected_count += 1
    assert 50 < rejected_count < 150


@pytest.mark.parametrize("name", ["sites.geojson", "sites.gpkg", "sites.csv"])
def test_site_file_gives_only_fixed_sites(tmp_path, name):
    path = tmp_path / name
    if path.suffix == ".csv":
        path.write_text("lon,lat,seen,covered,first,last,fixed\n1,2,1,5,,,false\n3,4,5,5,,,TRUE\n")
    else:
        write_points(path, [[1, 2], [3, 4]], seen=[1, 5], fixed=[False, True])
    assert read_coordinates(path) == [[3, 4]]


def test_in_memory_geometry_is_converted_to_lonlat():
    geopandas = pytest.importorskip("geopandas")
    points = shapely.points([[1, 2], [3, 4]])
    frame = geopandas.GeoDataFrame({"fixed": [True, True]}, geometry=points, crs=4326)
    for value in (
        list(points),
        points,
        shapely.multipoints(points),
        frame.to_crs(3857),
        frame.geometry.to_crs(32631),
    ):
        (region,) = Options(exclude=value).exclude
        np.testing.assert_allclose(shapely.get_coordinates(region.geometry), [[1, 2], [3, 4]])
    assert Options(aoi=(1, 2, 3, 4), water=[1, 2, 3, 4]) == Options(
        aoi="1.0,2.0,3.0,4.0", water="1.0,2.0,3.0,4.0"
    )
    with pytest.raises(ValueError, match="`aoi` must be"):
        Options(aoi=7)
