"""URLs are read by window, and nothing else accesses the network. The tests start their own server."""

import logging
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest

from sarcfar.scene import Window, open_scene
from sarcfar.scene._inputs.discovery import find_sources
from sarcfar.scene._io import http_ranges
from sarcfar.scene._io.file_access import LocalFile
from tests.scene import synthetic
from tests.scene.synthetic import UTM, write_raster

COUNTS = np.tile(synthetic.simulate_sea_counts(), (4, 3))
# The server runs in a subprocess, so it responds even while this process holds the GIL.
SERVER = """
import http.server, pathlib, re, sys

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        file = pathlib.Path(self.path.partition("?")[0][1:])
        data = file.read_bytes() if file.is_file() else b""
        byte_range = re.fullmatch(r"bytes=(\\d+)-(\\d+)", self.headers.get("Range", ""))
        byte_range = None if file.stem == "no_range" else byte_range
        if (status_file := file.with_suffix(".status")).exists():
            return self.send_error(int(status_file.read_text()), self.path)
        start, stop = 0, len(data)
        if byte_range:
            start, stop = int(byte_range[1]), min(int(byte_range[2]) + 1, len(data))
        body = data[start:stop] if self.command == "GET" else b""
        with open("requests.log", "a") as log:
            print(len(body), file=log)
        self.send_response(404 if not data else 206 if byte_range else 200)
        self.send_header("Content-Length", stop - start if data else 0)
        self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{len(data)}")
        self.end_headers()
        self.wfile.write(body)

    do_HEAD = do_GET

server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
"""


class Server(NamedTuple):
    url: str
    log: object

    def pop_response_sizes(self):
        """Return the size of each response since the last call."""
        sizes = list(map(int, self.log.read_text().split()))
        self.log.write_text("")
        return sizes


@pytest.fixture(scope="module")
def server_process(tmp_path_factory):
    directory = tmp_path_factory.mktemp("served")
    for name in ("a_VV.tif", "a_VH.tif"):
        write_raster(directory / name, COUNTS, driver="COG", blocksize=256, overviews="none", **UTM)
    command = [sys.executable, "-c", SERVER]
    with subprocess.Popen(
        command, cwd=directory, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        yield Server(f"http://127.0.0.1:{int(process.stdout.readline())}", directory / "requests.log")
        process.kill()


@pytest.fixture
def server(server_process, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server_process.log.write_text("")
    return server_process


def test_remote_cog_window_downloads_only_part_of_file(server):
    scene = open_scene(f"{server.url}/a_VV.tif?token=secret", scale="amplitude")
    chip = scene.chip(Window(600, 620, 900, 930))
    np.testing.assert_array_equal(chip, COUNTS[600:620, 900:930].astype("f4") ** 2)
    assert 0 < sum(server.pop_response_sizes()) < COUNTS.nbytes / 10
    assert scene.geo.lonlat(5, 7) == pytest.approx(synthetic.utm_pixel_to_lonlat(5, 7))


def test_urls_of_one_acquisition_are_grouped_and_token_is_hidden(server):
    (source,) = find_sources([f"{server.url}/a_{name}.tif?token=secret" for name in ("VH", "VV")])
    assert str(source) == f"{server.url}/a_VV.tif" and "secret" not in repr(source)
    assert [channel.polarisation for channel in open_scene(source).channels] == ["VV", "VH"]
    with pytest.raises(ValueError, match=r"absent\.tif: .*404") as caught:
        open_scene(f"{server.url}/absent.tif?token=secret")
    assert "secret" not in str(caught.value)


def read_whole_band(scene):
    return scene.chip(Window.from_shape(scene.shape))


def test_reopened_url_is_not_served_from_cache(server):
    path, (source,) = server.log.with_name("replaced.tif"), find_sources([f"{server.url}/replaced.tif"])
    with pytest.raises(ValueError, match="HTTP 404"):
        open_scene(source)
    for gain in (1, 2):
        write_raster(path, COUNTS[:200, :200] * gain, **UTM)
        np.testing.assert_array_equal(read_whole_band(open_scene(source)), (COUNTS[:200, :200] * gain) ** 2.0)


@pytest.mark.parametrize(
    ("status", "message"), [(403, "HTTP 403.*expired"), (503, "HTTP 503"), (0, "changed")]
)
def test_failure_during_read_names_cause_and_hides_token(server, caplog, monkeypatch, status, message):
    monkeypatch.setattr(http_ranges, "_RETRY_DELAYS_S", (0, 0))
    path = write_raster(server.log.with_name(f"fails_{status}.tif"), COUNTS, tiled=True, **UTM)
    with caplog.at_level(logging.DEBUG):
        scene = open_scene(f"{server.url}/{path.name}?sig=ab/secret", scale="amplitude")
        if status:
            path.with_suffix(".status").write_text(str(status))
        else:
            write_raster(path, COUNTS[1:], **UTM)
        with pytest.raises(ValueError, match=message) as caught:
            read_whole_band(pickle.loads(pickle.dumps(scene)))
    assert "secret" not in str(caught.value) + caplog.text


@pytest.mark.parametrize(
    ("name", "part", "message"),
    [
        ("no_range", slice(None), "range requests"),
        ("header", slice(60), "cannot be read"),
        ("half", slice(900_000), "truncated"),
        ("other_format", slice(1, None), "is not a TIFF"),
    ],
)
def test_unreadable_url_names_cause_and_hides_token(server, name, part, message):
    server.log.with_name(f"{name}.tif").write_bytes(server.log.with_name("a_VV.tif").read_bytes()[part])
    with pytest.raises(ValueError, match=message) as caught:
        open_scene(f"{server.url}/{name}.tif?sig=ab/secret")
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "profile"),
    [
        ("strips.tif", {}),
        ("one_strip.tif", {"blockysize": 1200, "compress": "deflate"}),
        ("image.ntf", {"driver": "NITF"}),
        ("image.jp2", {"driver": "JP2OpenJPEG", "reversible": True, "quality": 100}),
    ],
)
def test_remote_formats_are_read(server, name, profile):
    write_raster(server.log.with_name(name), COUNTS[:600], **profile)
    chip = open_scene(f"{server.url}/{name}", scale="amplitude").chip(Window(400, 420, 900, 930))
    np.testing.assert_array_equal(chip, COUNTS[400:420, 900:930].astype("f4") ** 2)


def test_local_raster_on_main_thread_does_not_affect_other_threads(server):
    def read_corner(top):
        scene = open_scene(f"{server.url}/a_VV.tif", scale="amplitude")
        assert synthetic.rasterio.env.get_gdal_config("GDAL_HTTP_PROXY") is None and scene.geo
        return scene.chip(Window(top, top + 1, 0, 1)).item()

    local_file = LocalFile(server.log.with_name("a_VH.tif"))
    with local_file.open_raster(["GTiff"], GDAL_GEOREF_SOURCES="PAM"), ThreadPoolExecutor(8) as pool:
        assert list(pool.map(read_corner, range(0, 1200, 50))) == (COUNTS[::50, 0] ** 2.0).tolist()


def build_vrt_xml(source):
    return f"""<VRTDataset rasterXSize="64" rasterYSize="64"><VRTRasterBand dataType="UInt16" band="1">
        <SimpleSource>{source}<SourceBand>1</SourceBand></SimpleSource></VRTRasterBand></VRTDataset>"""


WMS = """<GDAL_WMS><Service name="TMS"><ServerUrl>URL/${z}/${x}/${y}.tif</ServerUrl></Service><DataWindow>
    <UpperLeftX>0</UpperLeftX><UpperLeftY>1</UpperLeftY>
    <LowerRightX>1</LowerRightX><LowerRightY>0</LowerRightY>
    <TileLevel>0</TileLevel><TileCountX>1</TileCountX><TileCountY>1</TileCountY></DataWindow>
    <BandsCount>1</BandsCount></GDAL_WMS>"""
REMOTE = {
    "vsicurl": build_vrt_xml("<SourceFilename>/vsicurl/URL/a_VV.tif</SourceFilename>"),
    "a bare URL": build_vrt_xml("<SourceFilename>URL/a_VV.tif</SourceFilename>"),
    "in lower case": build_vrt_xml("<sourcefilename>URL/a_VV.tif</sourcefilename>"),
    "NetCDF": build_vrt_xml('<SourceFilename>NETCDF:"URL/a.nc":band</SourceFilename>'),
    "warped": """<VRTDataset rasterXSize="64" rasterYSize="64" subClass="VRTWarpedDataset">
        <GDALWarpOptions><SourceDataset>URL/a_VV.tif</SourceDataset></GDALWarpOptions></VRTDataset>""",
    "a map service": WMS,
}


@pytest.mark.parametrize("text", REMOTE.values(), ids=REMOTE)
def test_local_file_with_remote_reference_makes_no_request(tmp_path, server, text):
    (tmp_path / "inner.xml").write_text(text.replace("URL", server.url))
    (tmp_path / "outer.vrt").write_text(
        build_vrt_xml('<SourceFilename relativeToVRT="1">inner.xml</SourceFilename>')
    )
    write_raster(tmp_path / "a.tif", COUNTS[:64, :64])
    (tmp_path / "a.tif.msk").symlink_to("inner.xml")
    for name in ("inner.xml", "outer.vrt", "a.tif"):
        with pytest.raises(ValueError, match=name):
            synthetic.read_all_bands(open_scene(tmp_path / name))
    assert not server.pop_response_sizes()


def test_product_header_with_remote_image_makes_no_request(tmp_path, server):
    (tmp_path / "a.ers").write_text(
        f"""DatasetHeader Begin\nDataFile = "/vsicurl/{server.url}/a_VV.tif"\nDataSetType = Translated
        RasterInfo Begin\nCellType = Unsigned16BitInteger\nNrOfLines = 64\nNrOfCellsPerLine = 64
        NrOfBands = 1\nRasterInfo End\nDatasetHeader End\n"""
    )
    with pytest.raises(ValueError, match=r"a\.ers"):
        open_scene(tmp_path / "a.ers")
    assert not server.pop_response_sizes()
