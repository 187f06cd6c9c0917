"""Formats other than the plain GeoTIFF, and arrays."""

from datetime import UTC, datetime
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from sarcfar import simulate
from sarcfar.scene import Window, open_scene
from sarcfar.scene._inputs.discovery import find_sources
from sarcfar.scene._inputs.whole_files import read_bands
from tests.scene import synthetic
from tests.scene.synthetic import EARTH, UTM, Radar, rasterio, read_all_bands, write_raster

copy_raster = pytest.importorskip("rasterio.shutil").copy
POWER = synthetic.simulate_sea_power((120, 160), 0)
COUNTS = simulate.to_uint16(POWER)
DRIVERS = {
    "a.vrt": "VRT",
    "a.img": "ENVI",
    "a.dat": "ENVI",
    "b.img": "HFA",
    "a.nc": "netCDF",
    "a.ntf": "NITF",
    "a.jp2": "JP2OpenJPEG",
    "a.png": "PNG",
}


@pytest.mark.parametrize(("name", "driver"), DRIVERS.items())
def test_gdal_format_round_trips_pixels_and_position(tmp_path, name, driver):
    options = {"reversible": "yes", "quality": 100} if name == "a.jp2" else {}
    original = write_raster(tmp_path / "original.tif", COUNTS.astype("i2" if name == "a.nc" else "u2"), **UTM)
    (directory := tmp_path / "in").mkdir()
    copy_raster(original, directory / name, driver=driver, **options)
    (source,) = find_sources([directory])
    scene = open_scene(source)
    np.testing.assert_array_equal(read_all_bands(scene)[0], COUNTS)
    assert EARTH.inv(*scene.geo.lonlat(50, 70), *synthetic.utm_pixel_to_lonlat(50, 70))[2] < 1
    assert set(source.list_files()) >= {*directory.iterdir(), *[original] * (driver == "VRT")}


@pytest.mark.parametrize(("name", "driver"), DRIVERS.items())
def test_truncated_file_raises_error(tmp_path, name, driver):
    original = write_raster(tmp_path / "original.img", COUNTS.astype("i2") // 2, driver="ENVI", **UTM)
    if driver in ("PNG", "JP2OpenJPEG"):
        original = write_raster(tmp_path / "original.tif", COUNTS, **UTM)
    copy_raster(original, tmp_path / name, driver=driver)
    truncated = original if driver == "VRT" else tmp_path / name
    truncated.write_bytes(truncated.read_bytes()[: truncated.stat().st_size * 3 // 4])
    with pytest.raises(ValueError, match=r"cannot be read|end of file"):
        read_all_bands(open_scene(tmp_path / name))


def test_linked_envi_file_uses_header_of_its_target(tmp_path):
    (tmp_path / "link.img").symlink_to(write_raster(tmp_path / "in" / "a.img", COUNTS, driver="ENVI"))
    for name in ("link.img", "in/a.hdr"):
        np.testing.assert_array_equal(read_all_bands(open_scene(tmp_path / name))[0], COUNTS)


def test_duplicate_polarisation_bands_are_selected_once(tmp_path):
    names = ["Amplitude_VV", "Intensity_VV", "Phase_VV", "Sigma0_VH", "Sigma0_VH_db"]
    path = write_raster(tmp_path / "a.tif", np.stack([*[POWER] * 4, 10 * np.log10(POWER)]), names)
    assert [band.name for band in open_scene(path).channels] == ["Amplitude_VV", "Sigma0_VH"]
    assert [band.name for band in open_scene(path, band="sigma0_vh_db,vv").channels] == names[::-4]
    path = write_raster(tmp_path / "a.tif", np.stack([POWER] * 2), ["Sigma0_VV"] * 2)
    with pytest.raises(ValueError, match="has 2 bands called Sigma0_VV; pass `band`"):
        open_scene(path)


def test_vrt_replaces_its_sources_and_fails_without_them(tmp_path):
    copy_raster(original := write_raster(tmp_path / "a.tif", COUNTS, **UTM), tmp_path / "b.vrt", driver="VRT")
    assert [source.name for source in find_sources([tmp_path])] == [tmp_path / "b.vrt"]
    original.unlink()
    with pytest.raises(ValueError, match=r"refers to a\.tif, which is missing"):
        open_scene(tmp_path / "b.vrt")


def test_netcdf_variables_become_bands(tmp_path):
    netcdf_file = pytest.importorskip("scipy.io").netcdf_file
    lons, lats = Radar().plane(*10.0 * np.indices(POWER.shape)[::-1], inverse=True)
    variables = {"lon": lons, "lat": lats, "incidence": lats, "Sigma0_VV": POWER, "Sigma0_VH": POWER / 9}
    with netcdf_file(tmp_path / "a.nc", "w") as file:
        file.time_coverage_start = "2024-01-02T03:04:05Z"
        for name, side in zip("yx", POWER.shape, strict=True):
            file.createDimension(name, side)
        for name, values in variables.items():
            file.createVariable(name, values.dtype, ("y", "x"))[:] = values
    scene = open_scene(tmp_path / "a.nc", band="VV,VH")
    actual = read_all_bands(scene)
    row, col = np.unravel_index(actual[0].argmax(), POWER.shape)  # GDAL may flip the rows
    assert scene.geo.lonlat(row, col) == pytest.approx((lons.flat[POWER.argmax()], lats.flat[POWER.argmax()]))
    np.testing.assert_allclose(actual[0], 9 * actual[1], rtol=1e-6)
    assert len(open_scene(tmp_path / "a.nc").channels) == 2 and scene.start_time.hour == 3


def test_largest_tiff_pages_become_bands(tmp_path):
    pages = [Image.fromarray(pixels) for pixels in (COUNTS[:9, :9], COUNTS, COUNTS * 2)]
    pages[0].save(tmp_path / "a.tif", save_all=True, append_images=pages[1:])
    scene = open_scene(tmp_path / "a.tif")
    np.testing.assert_array_equal(read_all_bands(scene), [COUNTS, COUNTS * 2])
    assert "pages of 160 x 120" in scene.notes[0]


def build_band_info_xml(*bands):
    return "".join(
        f"""<Spectral_Band_Info><BAND_INDEX>{k}</BAND_INDEX><BAND_NAME>{name}</BAND_NAME>
        <PHYSICAL_UNIT>{unit}</PHYSICAL_UNIT><VIRTUAL_BAND>{str(name.startswith("Int")).lower()}</VIRTUAL_BAND>
        <NO_DATA_VALUE_USED>true</NO_DATA_VALUE_USED><NO_DATA_VALUE>0.0</NO_DATA_VALUE></Spectral_Band_Info>"""
        for k, (name, unit) in enumerate(bands)
    )


def build_dimap_xml(bands, extra_xml=""):
    return f"""<Dimap_Document><METADATA_PROFILE>BEAM-DATAMODEL-V1</METADATA_PROFILE><Production>
        <PRODUCT_SCENE_RASTER_START_TIME>02-JAN-2024 03:04:05.5</PRODUCT_SCENE_RASTER_START_TIME></Production>
        <Image_Interpretation>{build_band_info_xml(*bands)}</Image_Interpretation>{extra_xml}</Dimap_Document>"""


def write_snap_tiff(path, pixels, document, rows, cols, lons, lats):
    """Write a TIFF in radar geometry as SNAP does: with tie points, and a pixel size that misleads GDAL."""
    tie_points = np.column_stack([cols + 0.5, rows + 0.5, 0 * rows, lons, lats, 0 * rows]).ravel()
    keys = (1, 1, 2, 3, 1024, 0, 1, 2, 1025, 0, 1, 1, 2048, 0, 1, 4326)
    tags = [
        (33550, "d", 3, (1e-4, 1e-4, 0)),
        (33922, "d", tie_points.size, tie_points.tolist()),
        (34735, "H", 16, keys),
    ]
    pytest.importorskip("tifffile").imwrite(
        path,
        pixels.astype("f4"),
        byteorder=">",
        photometric="minisblack",
        planarconfig="separate" if pixels.ndim == 3 else None,
        extratags=[*tags, (65000, "s", 0, document)],
    )
    return path


@pytest.mark.parametrize("radar", [Radar(), Radar(179.995, -10, 193)], ids=["plain", "across 180"])
def test_snap_tiff_in_radar_geometry_uses_tie_points_and_metadata(tmp_path, radar):
    rows, cols = (axis.ravel() for axis in np.meshgrid(np.linspace(0, 119, 36), np.linspace(0, 159, 36)))
    lonlats = np.vectorize(radar.lonlat)(rows, cols, 0)
    document = build_dimap_xml(
        [("Sigma0_VH", "intensity"), ("Sigma0_VV_db", "intensity_db"), ("Intensity_VV", "")]
    )
    pixels = np.stack([POWER, 10 * np.log10(POWER) + 30])
    scene = open_scene(write_snap_tiff(tmp_path / "a.tif", pixels, document, rows, cols, *lonlats))
    assert [(band.polarisation, band.scale) for band in scene.channels] == [("VH", "intensity"), ("VV", "db")]
    assert EARTH.inv(*scene.geo.lonlat(100, 33), *radar.lonlat(100, 33, 0))[2] < 0.5
    assert scene.start_time == datetime(2024, 1, 2, 3, 4, 5, 500_000, UTC)
    assert scene.cross_section(2.0, 0, 0) == pytest.approx(200, rel=0.01)


def test_snap_subset_is_projected_to_sea_level_by_embedded_annotation(tmp_path):
    def to_snap_xml(element):
        if len(element):
            return f'<MDElem name="{element.tag}">{"".join(map(to_snap_xml, element))}</MDElem>'
        return f'<MDATTR name="{element.tag}" type="ascii">{element.text}</MDATTR>'

    radar = Radar()
    annotation = to_snap_xml(
        ElementTree.fromstring(radar.build_annotation_xml((900, 1200), heights=(500, 500)))
    )
    original = f"""<Dataset_Sources><MDElem name="Original_Product_Metadata"><MDElem name="annotation">
        <MDElem name="vv.xml">{annotation}</MDElem></MDElem></MDElem></Dataset_Sources>"""
    rows, cols = (axis.ravel() for axis in np.meshgrid(np.linspace(0, 119, 6), np.linspace(0, 159, 6)))
    lonlats = np.vectorize(radar.lonlat)(300 + 2 * rows, 100 + 2 * cols, 500)
    document = build_dimap_xml([("Sigma0_VV", "intensity")], original)
    scene = open_scene(write_snap_tiff(tmp_path / "a.tif", POWER, document, rows, cols, *lonlats))
    assert EARTH.inv(*scene.geo.lonlat(50, 60), *radar.lonlat(400, 220))[2] < 2
    product = open_scene(synthetic.write_product(tmp_path, {"VV": np.ones((900, 1200), "u2")}))
    assert abs((scene.time_at(50) - product.time_at(400)).total_seconds()) < 1e-3
    ghost = scene.acquisition.compute_ghost_offset(50, 60)[0]
    assert ghost == pytest.approx(product.acquisition.compute_ghost_offset(400, 220)[0] / 2, rel=1e-3)


@pytest.mark.parametrize("is_projected", [True, False])
def test_beam_dimap_reads_complex_band_and_georeferencing(tmp_path, is_projected):
    images = {"i_VV": POWER, "q_VV": -POWER}
    lons, lats = np.vectorize(synthetic.utm_pixel_to_lonlat)(*np.mgrid[0:121:40, 0:161:80])
    for name, pixels in (
        images | {"tie_point_grids/longitude": lons, "tie_point_grids/latitude": lats}
    ).items():
        write_raster(tmp_path / "a.data" / f"{name}.img", pixels, driver="ENVI")
    files = "".join(
        f'<Data_File><DATA_FILE_PATH href="a.data\\{name}.hdr"/><BAND_INDEX>{k}</BAND_INDEX></Data_File>'
        for k, name in enumerate(images)
    )
    georeferencing_xml = f"""<Coordinate_Reference_System><WKT>{rasterio.CRS.from_epsg(32631).to_wkt()}</WKT>
        </Coordinate_Reference_System><Geoposition>
        <IMAGE_TO_MODEL_TRANSFORM>10.0,0.0,0.0,-10.0,500000.0,6100000.0</IMAGE_TO_MODEL_TRANSFORM>
        </Geoposition>"""
    if not is_projected:
        georeferencing_xml = ""
        for k, name in enumerate(("longitude", "latitude")):
            files += f"""<Tie_Point_Grid_File>
                <TIE_POINT_GRID_FILE_PATH href="a.data/tie_point_grids/{name}.hdr"/>
                <TIE_POINT_GRID_INDEX>{k}</TIE_POINT_GRID_INDEX></Tie_Point_Grid_File>"""
            georeferencing_xml += f"""<Tie_Point_Grids><Tie_Point_Grid_Info>
                <TIE_POINT_GRID_INDEX>{k}</TIE_POINT_GRID_INDEX>
                <TIE_POINT_GRID_NAME>{name}</TIE_POINT_GRID_NAME>
                <OFFSET_X>0.5</OFFSET_X><OFFSET_Y>0.5</OFFSET_Y>
                <STEP_X>80</STEP_X><STEP_Y>40</STEP_Y></Tie_Point_Grid_Info></Tie_Point_Grids>"""
    bands = [("i_VV", "real"), ("q_VV", "imaginary"), ("Intensity_VV", "intensity")]
    (tmp_path / "a.dim").write_text(
        build_dimap_xml(bands, f"<Data_Access>{files}</Data_Access>{georeferencing_xml}")
    )
    for path in (tmp_path, tmp_path / "a.dim", tmp_path / "a.data"):
        scene = open_scene(path, band="VV")
        np.testing.assert_array_equal(read_all_bands(scene), [POWER - 1j * POWER])
        assert EARTH.inv(*scene.geo.lonlat(50, 70), *synthetic.utm_pixel_to_lonlat(50, 70))[2] < 0.5
    (tmp_path / "a.data" / "q_VV.img").unlink()
    with pytest.raises(ValueError, match=r"a\.data/q_VV is missing"):
        open_scene(tmp_path / "a.dim")


def test_rpc_raster_is_geolocated_at_sea_height(tmp_path):
    terms = np.eye(20)
    rpcs = rasterio.rpc.RPC(
        *(0, 100, 40, 0.01, terms[0].tolist(), (-terms[2]).tolist(), 60, 60, -30, 0.01),
        *(terms[0].tolist(), (terms[1] + terms[3] / 8).tolist(), 80, 80),
    )
    geo = open_scene(write_raster(tmp_path / "a.tif", COUNTS, rpcs=rpcs), sea_height=100).geo
    assert geo.lonlat(30, 130) == pytest.approx((-29.995, 40.005), abs=1e-6)


@pytest.mark.parametrize("name", ["sicd_full_range.nitf", "sicd_50x50.nitf"])
def test_sicd_position_satisfies_range_and_doppler_equations(real_data, name):
    """For this zero-Doppler product, a pixel's range is that of the SCP plus its row offset."""
    with rasterio.open(path := real_data / "formats" / name) as dataset:
        root = ElementTree.fromstring(dataset.tags(ns="xml:DES")["xml:DES"]).find(".//{*}SICD")

    def get_number(path):
        return float(root.findtext("/".join("{*}" + part for part in path.split("/"))))

    scene, times = open_scene(path, sea_height=40), np.linspace(-10, 20, 60_001)
    polynomials = [[float(term.text) for term in axis] for axis in root.find("{*}Position/{*}ARPPoly")]
    orbit = np.column_stack([np.polynomial.polynomial.polyval(times, terms) for terms in polynomials])
    to_ecef = synthetic.pyproj.Transformer.from_crs(4979, 4978, always_xy=True)
    for row in (0, scene.shape[0] // 3, scene.shape[0] - 1):
        ranges = np.linalg.norm(orbit - to_ecef.transform(*scene.geo.lonlat(row, 3), 40), axis=1)
        row_offset = row + get_number("ImageData/FirstRow") - get_number("ImageData/SCPPixel/Row")
        expected = get_number("RMA/INCA/R_CA_SCP") + row_offset * get_number("Grid/Row/SS")
        assert ranges.min() == pytest.approx(expected, abs=1)
        col_offset = 3 + get_number("ImageData/FirstCol") - get_number("ImageData/SCPPixel/Col")
        time_terms = [float(term.text) for term in root.find("{*}RMA/{*}INCA/{*}TimeCAPoly")]
        expected = np.polynomial.polynomial.polyval(col_offset * get_number("Grid/Col/SS"), time_terms)
        assert times[ranges.argmin()] == pytest.approx(expected, abs=5e-4)  # 3.5 m


@pytest.mark.parametrize(("crop_offset", "expected_lon"), [(0, -29.995), (20, -29.99375)])
def test_rpcs_override_control_points_only_if_they_agree(tmp_path, crop_offset, expected_lon):
    terms = np.eye(20)
    rpcs = rasterio.rpc.RPC(
        *(0, 100, 40, 0.01, terms[0].tolist(), (-terms[2]).tolist(), 60, 60, -30, 0.01),
        *(terms[0].tolist(), (terms[1] + terms[3] / 8).tolist(), 80, 80),
    )
    gcps = [
        rasterio.control.GroundControlPoint(
            row + 0.5,
            col + 0.5,
            -30 + (col + crop_offset - 90) / 8000,
            40 - (row - 60) / 6000,
            100,
        )
        for row in (0, 119)
        for col in (0, 159)
    ]
    path = write_raster(tmp_path / "a.tif", COUNTS, rpcs=rpcs, gcps=gcps, crs="EPSG:4326")
    geo = open_scene(path, sea_height=0).geo
    assert geo.lonlat(30, 120) == pytest.approx((expected_lon, 40.005), abs=1e-6)


def test_capella_time_and_polarisation_are_read_from_description_or_name(tmp_path):
    description = """{"collect": {"start_timestamp": "2025-03-14T17:30:20.010153366Z",
        "radar": {"transmit_polarization": "H", "receive_polarization": "H"}}}"""
    scene = open_scene(
        write_raster(tmp_path / "a.tif", COUNTS, tags={"TIFFTAG_IMAGEDESCRIPTION": description})
    )
    assert scene.start_time == datetime(2025, 3, 14, 17, 30, 20, 10153, UTC)
    assert scene.channels[0].polarisation == "HH"
    path = write_raster(tmp_path / "CAPELLA_C14_SP_GEO_HH_20250314173020_20250314173049.tif", COUNTS)
    assert open_scene(path).start_time == datetime(2025, 3, 14, 17, 30, 20, tzinfo=UTC)


def test_real_products_of_other_sensors_give_expected_metadata(real_data):
    sicd = open_scene(real_data / "formats" / "sicd_50x50.nitf")
    assert read_all_bands(sicd)[0, 0, 0] == pytest.approx(0.3160465 - 0.2584479j)
    assert sicd.start_time == datetime(2019, 10, 28, 22, 43, 39, tzinfo=UTC) and sicd.channels[0].polarisation
    radarsat = open_scene(real_data / "formats" / "radarsat2")
    assert [band.polarisation for band in radarsat.channels] == [
        "HH",
        "HV",
    ] and radarsat.start_time.year == 2009
    assert radarsat.geo.lonlat(0, 0) == pytest.approx((2, 49))
    iceye = open_scene(next(real_data.glob("formats/ICEYE*")))
    assert iceye.start_time.minute == 51 and iceye.channels[0].polarisation == "VV"
    first_point = open_scene(next(real_data.glob("formats/ICEYE*")), sea_height=88.523).geo.lonlat(0, 0)
    assert EARTH.inv(*first_point, -6.2818338, 37.4170053)[2] < 1  # its control point, at that height
    hatteras = open_scene(real_data / "formats" / "hatteras")
    assert [(band.polarisation, band.scale) for band in hatteras.channels] == [
        ("VV", "amplitude"),
        ("VH", "amplitude"),
    ]


@pytest.fixture
def array():
    return pytest.importorskip("xarray").DataArray(
        np.stack([POWER, POWER / 9])[None],
        dims=("time", "band", "y", "x"),
        coords={
            "time": [np.datetime64("2024-01-02T03:04:05")],
            "band": ["vv", "vh"],
            "y": 6_099_995 - 10 * np.arange(120),
            "x": 500_005 + 10 * np.arange(160),
            "spatial_ref": ((), 0, {"crs_wkt": rasterio.CRS.from_epsg(32631).to_wkt()}),
        },
        attrs={"units": "power", "nodata": POWER[3, 4]},
    )


def test_data_array_gives_bands_time_and_georeferencing(array):
    for variant in (array, array.transpose("x", "y", ...), array.chunk(50)):
        scene = open_scene(variant)
        assert [band.polarisation for band in scene.channels] == ["VV", "VH"] and scene.start_time.second == 5
        assert scene.geo.lonlat(50, 70) == pytest.approx(synthetic.utm_pixel_to_lonlat(50, 70), abs=1e-9)
        np.testing.assert_array_equal(
            scene.chip(Window(0, 9, 0, 9)), np.where(POWER[3, 4] == POWER, np.nan, POWER)[:9, :9]
        )
    subset = open_scene(array.sel(band="vh")[..., ::-2, 10:])
    assert subset.channels[0].polarisation == "VH" and subset.pixel_size == pytest.approx((20, 10), rel=1e-3)
    assert subset.geo.lonlat(1, 1) == pytest.approx(synthetic.utm_pixel_to_lonlat(117, 11), abs=1e-9)


def test_invalid_data_array_raises_error_or_adds_note(array):
    with pytest.raises(ValueError, match="select one image"):
        open_scene(array.isel(time=[0, 0]))
    with pytest.raises(ValueError, match="x is not evenly spaced"):
        open_scene(array.isel(x=[0, 1, 2, 9]))
    assert "no CRS" in open_scene(array.drop_vars("spatial_ref")).notes[0]


def test_read_bands_keeps_all_bands_and_masks_fill(tmp_path):
    bands = np.stack([np.roll(simulate.to_uint8(POWER), k) for k in range(4)])
    actual = read_bands(write_raster(tmp_path / "four.tif", bands))  # which GDAL marks as RGBA
    np.testing.assert_array_equal(actual.pixels, bands, strict=True)
    assert actual.valid is None and actual.scale == "amplitude"
    floats = np.where(POWER < 0.5, -5, np.stack([POWER] * 3))
    actual = read_bands(write_raster(tmp_path / "a.tif", floats, nodata=-5))
    assert (
        actual.pixels.shape == floats.shape
        and actual.scale is None
        and (actual.valid == (POWER >= 0.5)).all()
    )


def test_chips_and_overview_match_reference_power(tmp_path):
    pixels = np.where(np.arange(160) < 8, 0, COUNTS)
    scene = open_scene(write_raster(tmp_path / "a.tif", pixels))
    power = np.where(pixels, pixels.astype("f4") ** 2, np.nan)
    corners = np.random.default_rng(0).integers(-50, 170, (30, 2))
    chips = scene.chips([Window(top, top + 20, left, left + 30) for top, left in corners])
    padded = np.pad(power, 100, constant_values=np.nan)
    np.testing.assert_array_equal(
        chips, [padded[top : top + 20, left : left + 30] for top, left in corners + 100]
    )
    overview, step = scene.overview(20)
    np.testing.assert_allclose(overview, power.reshape(15, 8, 20, 8).mean((1, 3)), rtol=1e-5)
    assert step == 8
