import gzip
import json
import re
import struct
import zipfile
import zlib
from datetime import UTC, datetime
from functools import reduce

import numpy as np
import pytest

from sarcfar.scene._ais.file_reader import check_ais, read_ais
from sarcfar.scene._ais.reports import KNOT, ReportFilter, Vessel

pyais = pytest.importorskip("pyais")

NOON = datetime(2024, 1, 2, 12, tzinfo=UTC).timestamp()
NOAA = (
    "MMSI,BaseDateTime,LAT,LON,SOG,COG,Heading,VesselName,Length\n"
    "219000001,2024-01-02T11:59:10,55.5,3.25,10.0,90.0,511,FIRST,120\n"
    "219000002,2024-01-02T12:00:20,55.75,-0.5,102.3,360.0,511,,\n"
    "219000003,2024-01-02T12:00:20,91,181,0,0,511,NO FIX,\n"
    "219000004,2024-01-02T15:00:20,55.5,3.25,0,0,511,TOO LATE,\n"
    "219000005,2024-01-02T12:00:20,20.5,3.25,0,0,511,TOO FAR,\n"
    "992190001,2024-01-02T12:00:20,55.5,3.25,0,0,511,,\n"
    "2190047,2024-01-02T12:00:20,55.5,3.25,0,0,511,,\n"
)
DANISH = (
    NOAA.replace("MMSI,BaseDateTime,LAT,LON", "MMSI,# Timestamp,Latitude,Longitude")
    .replace("Heading,VesselName", "Type of mobile,Name")
    .replace("2024-01-02T", "02/01/2024 ")
)
TABLE_VARIANTS = {
    "NOAA": NOAA.encode(),
    "Danish, day first": DANISH.encode(),
    "NOAA's newer column names": NOAA.replace(
        "BaseDateTime,LAT,LON", "base_date_time,latitude,longitude"
    ).encode(),
    "BOM and CRLF": NOAA.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16 with tabs": NOAA.replace(",", "\t").encode("utf-16"),
    "semicolons and decimal commas": NOAA.replace(",", ";").replace(".", ",").encode(),
    "a title and empty rows": f"Export\n\n{NOAA},,,,,,,,\n\n  \n".encode(),
    "spaces": NOAA.replace(",", ", ").encode(),
    "UTC offset": NOAA.replace("T11:59:10", " 13:59:10+02:00").replace("T12:00:20", "T12:00:20Z").encode(),
    "UTC suffix": NOAA.replace(":10,", ":10 UTC,").replace(":20,", ":20 UTC,").encode(),
    "separate date and time": NOAA.replace("BaseDateTime", "Date,Time").replace("-02T", "-02,").encode(),
    "UTC offset in the heading": NOAA.replace("BaseDateTime", "Time (UTC-3:30)")
    .replace("T11:59", "T08:29")
    .replace("T12:00", "T08:30")
    .encode(),
    "IANA zone in the heading": NOAA.replace("BaseDateTime", "Time (Europe/Oslo)")
    .replace("T12", "T13")
    .replace("T11", "T12")
    .encode(),
    "format in the heading": NOAA.replace("BaseDateTime", "Time (yyyy-mm-ddThh:mm:ss)").encode(),
    "12-hour times": NOAA.replace("T11:59:10", " 11:59:10 AM")
    .replace("T12:00:20", " 12:00:20 PM")
    .replace("T15:00:20", " 12:00:20 AM")
    .encode(),
    "km/h": NOAA.replace("SOG", "Speed (km/h)").replace("10.0", "18.52").replace("102.3", "").encode(),
    "unclosed quotes": NOAA.replace("FIRST", '"FIRST')
    .replace("NO FIX", '"NO, FIX"')
    .replace("TOO FAR", '"TOO FAR')
    .encode(),
    "distress beacons": NOAA.replace("992190001", "970123456").replace("2190047", "974123456").encode(),
    "Unix milliseconds": reduce(
        lambda text, time: text.replace(time, f"{datetime.fromisoformat(time + 'Z').timestamp() * 1000:.0f}"),
        ["2024-01-02T11:59:10", "2024-01-02T12:00:20", "2024-01-02T15:00:20"],
        NOAA,
    ).encode(),
}


def read_reports(path, time=NOON, bounds=(-1, 55, 4, 56)):
    check_ais([path])
    return read_ais([path], ReportFilter([time], 1800, [bounds]))


def assert_sample_reports(ais_reports):
    expected = [
        (219000001, NOON - 50, 3.25, 55.5, 10 * KNOT, 90),
        (219000002, NOON + 20, -0.5, 55.75, np.nan, np.nan),
    ]
    np.testing.assert_allclose(ais_reports.sort_by_time().tolist(), expected, rtol=0, atol=1e-5)
    assert ais_reports.vessels[219000001] == Vessel("FIRST", 120)


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_table_variants_give_the_same_reports(variant, tmp_path):
    (tmp_path / "a.csv").write_bytes(TABLE_VARIANTS[variant])
    assert_sample_reports(read_reports(tmp_path / "a.csv"))


def test_compressed_files_are_read_and_truncated_ones_raise(tmp_path):
    (tmp_path / "a.csv.GZ").write_bytes(gzip.compress(NOAA.encode()))
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("day/a.csv", NOAA)
        archive.writestr("__MACOSX/._a.csv", "\0")
    for name in ("a.csv.GZ", "a.zip"):
        assert_sample_reports(read_reports(tmp_path / name))
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:100])
        with pytest.raises(ValueError, match=f"{name}: cannot be read as a"):
            read_reports(tmp_path / name)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (NOAA.replace("2024-01-02T", "01/02/2024 "), "day or the month first"),
        (NOAA.replace("55.5", "north"), "lat column"),
        (NOAA.replace("55.5", "6100000"), "must be in degrees"),
        (re.sub(r"21900000\d", "2.19E+08", NOAA), "unrounded"),
        (NOAA.replace("BaseDateTime", "Time (local)"), "unknown time zone"),
        (NOAA.replace("BaseDateTime", "Time [CET]"), "unknown time zone"),
        ('{"mmsi": 219000001, "lat": 55.5}', "has no JSON objects"),
        (NOAA.replace("T12:00:20", "T12:61:20"), "12:61"),
        (NOAA + "219000001,2024-01-02T11\n" * 3, "cannot be read as a table"),
        (NOAA.replace("MMSI", "Ship"), "MMSI"),
        ("", "no header"),
        ("!AIVDM,1,1,,B,14VliT002O0q2DBP:dAu7JRD0<0s,0*31\n", "no timestamps"),
    ],
)
def test_invalid_file_raises_with_path_and_cause(text, expected_message, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(ValueError, match=f"a.csv: .*{expected_message}"):
        read_reports(tmp_path / "a.csv")


@pytest.mark.parametrize("date", ["01/13/2024", "13.01.2024", "1/13/2024"])
def test_day_above_twelve_determines_the_date_order(date, tmp_path):
    (tmp_path / "a.csv").write_text(NOAA.replace("2024-01-02T", f"{date} "))
    time = NOON + 11 * 86400
    assert read_reports(tmp_path / "a.csv", time).sort_by_time()["time"].tolist() == [time - 50, time + 20]


@pytest.mark.parametrize(
    "row",
    [
        "219000009,2024-01-02T12:00:00,97.5,3.25,0,0,511,,",
        "219000009,2024-01-02T12:00:00,55.5,east,0,0,511,,",
        "219000009,2024-01-02T12:61:00,55.5,3.25,0,0,511,,",
        "219000009,yesterday,55.5,3.25,0,0,511,,",
        ",2024-01-02T12:00:00,55.5,3.25,0,0,511,,",
        "219000009,2024-01-02T11",
    ],
)
def test_invalid_first_row_is_skipped_and_counted(row, tmp_path):
    (path := tmp_path / "a.csv").write_text(NOAA.replace("\n", f"\n{row}\n", 1))
    assert_sample_reports(ais_reports := read_reports(path))
    (note,) = ais_reports.notes
    assert note.startswith(f"{path}: skipped 1 invalid row")


def test_windows_1252_name_is_decoded(tmp_path):
    (tmp_path / "a.csv").write_text(NOAA.replace("FIRST", "LÆSØ"), "cp1252")
    assert read_reports(tmp_path / "a.csv").vessels[219000001].name == "LÆSØ"


@pytest.mark.parametrize("encoding", ["columns", "WKB", "geoarrow"])
def test_parquet_gives_the_same_reports(encoding, tmp_path):
    geopandas, pandas = pytest.importorskip("geopandas"), pytest.importorskip("pandas")
    (tmp_path / "a.csv").write_text(NOAA)
    table = pandas.read_csv(tmp_path / "a.csv", parse_dates=["BaseDateTime"]).query("LAT < 90")
    if encoding == "columns":
        table["BaseDateTime"] = table.BaseDateTime.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
        table.to_parquet(tmp_path / "a.parquet")
    else:
        points = geopandas.points_from_xy(table.pop("LON"), table.pop("LAT"), crs=4326).to_crs(3857)
        geopandas.GeoDataFrame(table, geometry=points).to_parquet(
            tmp_path / "a.parquet", geometry_encoding=encoding
        )
    assert_sample_reports(read_reports(tmp_path / "a.parquet"))


def make_aisstream_line(message_type, time, body):
    metadata = {"MMSI": 219000001, "ShipName": "FIRST  ", "latitude": 55.5, "longitude": 3.25}
    metadata["time_utc"] = f"2024-01-02 {time} +0000 UTC"
    return json.dumps({"Message": {message_type: body}, "MessageType": message_type, "MetaData": metadata})


AISHUB_ROW = {"MMSI": 219000001, "TIME": "2024-01-02 11:59:10 GMT", "LONGITUDE": 3.25, "LATITUDE": 55.5}
AISHUB_ROW |= {"COG": 90, "SOG": 10, "IMO": 9118824, "NAME": "FIRST", "CALLSIGN": "OXXL", "TYPE": 70}
AISHUB_ROW |= {"A": 100, "B": 20}
PROVIDER_FILES = {
    "AISHub CSV in AIS units": "MMSI,TSTAMP,LATITUDE,LONGITUDE,COG,SOG,IMO,NAME,CALLSIGN,TYPE,A,B\n"
    f"219000001,{NOON - 50:.0f},33300000,1950000,900,100,9118824,FIRST,OXXL,70,100,20",
    "AISHub JSON": json.dumps([{"ERROR": False, "RECORDS": 1}, [AISHUB_ROW]], indent=1),
    "aisstream": make_aisstream_line(
        "PositionReport", "11:59:10.000000001", {"Cog": 90, "Sog": 10, "Timestamp": 10}
    )
    + "\n"
    + make_aisstream_line(
        "ShipStaticData",
        "12:03:00.5",
        {"CallSign": "OXXL", "Dimension": {"A": 100, "B": 20}, "ImoNumber": 9118824, "Type": 70},
    )
    + '\n{"Message": {"Posi',
    "tenths of a knot": "MMSI,TIMESTAMP,LAT,LON,SPEED,COURSE,SHIPNAME,SHIPTYPE,IMO,LENGTH\n"
    "219000001,2024-01-02T11:59:10,55.5,3.25,100,90,FIRST,70.0,IMO9118824,120",
}


@pytest.mark.parametrize("provider", PROVIDER_FILES)
def test_provider_formats_give_the_report_and_static_data(provider, tmp_path):
    (tmp_path / "a").write_text(PROVIDER_FILES[provider])
    ais_reports = read_reports(tmp_path / "a")
    expected = [(219000001, NOON - 50, 3.25, 55.5, 10 * KNOT, 90)]
    np.testing.assert_allclose(ais_reports.sort_by_time().tolist(), expected, rtol=0, atol=1e-5)
    assert ais_reports.vessels == {219000001: Vessel("FIRST", 120, "70", 9118824)}


@pytest.mark.parametrize(("knots", "reported"), [(3, 30), (3, 3), (45, 45)])
def test_speed_unit_is_inferred_from_positions(knots, reported, tmp_path):
    rows = [f"1,{NOON + 60 * minute},{55.5 + knots * minute / 3600},3,{reported},0" for minute in range(3)]
    (tmp_path / "a.csv").write_text("\n".join(["mmsi,time,lat,lon,speed,course", *rows]))
    np.testing.assert_allclose(read_reports(tmp_path / "a.csv").sort_by_time()["speed"], knots * KNOT, 1e-6)


def test_deflate64_zip_is_read(tmp_path):
    deflater, content = pytest.importorskip("inflate64").Deflater(), NOAA.encode()
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.csv", deflater.deflate(content) + deflater.flush())
    data = bytearray(path.read_bytes())
    for offset in (8, data.rindex(b"PK\x01\x02") + 10):  # the method in the local and central headers
        struct.pack_into("<H", data, offset, 9)
        struct.pack_into("<I", data, offset + 6, zlib.crc32(content))
        struct.pack_into("<I", data, offset + 14, len(content))
    path.write_bytes(data)
    assert_sample_reports(read_reports(path))


def test_talker_id_with_a_digit_and_static_message_are_decoded(tmp_path):
    position = {"type": 1, "mmsi": 219000001, "lon": 3.25, "lat": 55.5}
    static = {"type": 5, "mmsi": 219000001, "ship_type": 70, "imo": 9118824}
    lines = []
    for sentence in (*pyais.encode_dict(position), *pyais.encode_dict(static)):
        body = f"B2VDM{sentence[6:-3]}"
        lines.append(f"{NOON:.0f} !{body}*{reduce(int.__xor__, body.encode()):02X}")
    (tmp_path / "log").write_text("\n".join(lines))
    ais_reports = read_reports(tmp_path / "log")
    assert ais_reports.sort_by_time()["lat"].tolist() == [55.5]
    assert ais_reports.vessels == {219000001: Vessel(vessel_type="70", imo=9118824)}


def get_timestamp_affixes(time, style):
    timestamp = datetime.fromtimestamp(time, UTC)
    return {
        "tag block": (f"\\s:1234567890,c:{time:.0f}*00\\", ""),
        "Gatehouse": (f"$PGHP,1,{timestamp:%Y,%m,%d,%H,%M,%S},0,219,,2190048,1,28*23\r\n", ""),
        "coast guard": ("", f",d-109,S2105,t050056.00,r003669946,{time:.0f},{time - 59:.0f}"),
        "ISO": (f"{timestamp:%Y-%m-%dT%H:%M:%SZ} ", ""),
    }[style]


def make_nmea_log(style):
    messages = [
        (NOON - 50, {"type": 1, "mmsi": 219000001, "lon": 3.25, "lat": 55.5, "speed": 10, "course": 90}),
        (NOON, {"type": 5, "mmsi": 219000001, "shipname": "FIRST", "to_bow": 100, "to_stern": 20}),
        (
            NOON + 20,
            {"type": 18, "mmsi": 219000002, "lon": -0.5, "lat": 55.75, "speed": 102.3, "course": 360},
        ),
        (NOON, {"type": 4, "mmsi": 219000009, "lon": 3.25, "lat": 55.5}),
        (NOON + 9000, {"type": 1, "mmsi": 219000004, "lon": 3.25, "lat": 55.5}),
    ]
    lines = []
    for time, message in messages:
        first, *rest = pyais.encode_dict(message, talker_id="AI", sentence_type="VDM")
        lines += [first.join(get_timestamp_affixes(time, style)), *rest]
    corrupted = lines[0].replace(",1,1,,A,1", ",1,1,,A,3")
    assert corrupted != lines[0]
    return "\r\n".join([*lines, corrupted, "", "noise"]).encode()


@pytest.mark.parametrize("style", ["tag block", "Gatehouse", "coast guard", "ISO"])
def test_nmea_timestamp_styles_give_the_same_reports(style, tmp_path):
    (tmp_path / "log").write_bytes(make_nmea_log(style))
    assert_sample_reports(read_reports(tmp_path / "log"))


def read_corrupted_copies(content, path):
    """Read 150 copies of `content` with 3 bytes overwritten; return the report arrays and errors."""
    rng, report_arrays, messages = np.random.default_rng(0), [], []
    for _ in range(150):
        data = np.frombuffer(content, np.uint8).copy()
        data[rng.integers(len(data), size=3)] = rng.choice(list(b'09,.:"\n\xff\0-e'), 3)
        path.write_bytes(data.tobytes())
        try:
            report_arrays.append(read_reports(path).sort_by_time())
        except ValueError as error:
            messages.append(str(error))
    return report_arrays, messages


def test_corrupted_table_gives_valid_reports_or_an_error_with_path_and_cause(tmp_path):
    report_arrays, messages = read_corrupted_copies(NOAA.encode(), path := tmp_path / "a")
    # Corruption of a name, an unused column or a filtered row must leave the selected reports readable.
    assert sum(reports["mmsi"].tolist() == [219000001, 219000002] for reports in report_arrays) >= 5
    assert all((abs(reports["lat"]) <= 90).all() for reports in report_arrays)
    causes = "cannot be read as a table|has no header|(the )?time |the [a-z]+ column must"
    assert messages and all(re.match(f"{re.escape(str(path))}: ({causes})", message) for message in messages)


def test_corrupted_nmea_sentences_are_skipped_and_never_give_a_wrong_position(tmp_path):
    report_arrays, messages = read_corrupted_copies(make_nmea_log("Gatehouse"), tmp_path / "a")
    assert messages == []
    actual = {row for reports in report_arrays for row in reports[["mmsi", "lon", "lat"]].tolist()}
    assert actual <= {(219000001, 3.25, 55.5), (219000002, -0.5, 55.75), (219000004, 3.25, 55.5)}
    # Three corrupted bytes rarely hit both of the two selected messages.
    assert sum(len(reports) > 0 for reports in report_arrays) >= 120


@pytest.mark.parametrize(
    ("name", "time", "expected_report"),
    [
        ("noaa.csv", "2023-01-11T00:00:00", (367752440, -70.75733, 43.07917)),
        ("dma.csv", "2022-10-15T11:16:01", (219000734, 10.922245, 57.296787)),
        ("pghp.txt", "2013-03-18T09:19:09.499", (309146000, 12.459748, 56.216012)),
        ("tag_blocks.nm4", "2021-11-01T01:58:09", None),
        ("trailing_times.nmea", "2012-01-01T05:01:00", None),
    ],
)
def test_real_files_contain_the_expected_report(name, time, expected_report, real_data):
    time = datetime.fromisoformat(time + "Z").timestamp()
    reports = read_reports(real_data / "ais" / name, time, (-180, -89, 180, 89)).sort_by_time()
    reports_at_time = reports[abs(reports["time"] - time) < 1e-3][["mmsi", "lon", "lat"]].tolist()
    assert expected_report in reports_at_time if expected_report else reports_at_time
