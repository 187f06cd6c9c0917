import numpy as np
import pytest

from sarcfar._base.user_csv import read_rows


def read_table(path):
    return list(read_rows(path, {"lon", "lat"}.issubset, "lon and lat"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(("separator", "end"), [(",", "\n"), (";", "\r\n"), ("\t", "\r"), ("|", "\n")])
def test_a_table_reads_the_same_however_it_is_saved(tmp_path, encoding, separator, end):
    lines = [
        ["Plateformes repérées"],
        [],
        ["LON (°)", " Lat [deg]", "Site name"],
        ["1", "2 ", "a"],
        [""] * 3,
        ["3", "4"],
    ]
    (path := tmp_path / "a.csv").write_bytes(end.join(map(separator.join, lines)).encode(encoding))
    assert read_table(path) == [
        (4, {"lon": "1", "lat": "2", "site_name": "a"}),
        (6, {"lon": "3", "lat": "4", "site_name": ""}),
    ]


def test_a_quoted_cell_may_span_lines_but_an_unclosed_quote_raises(tmp_path):
    (path := tmp_path / "a.csv").write_text('lon,lat,name\n1,2,"two,\nlines, 3 commas,"\n3,4,B')
    assert [line for line, _ in read_table(path)] == [2, 4]
    for last in ("B", '"B"', 'B"'):
        path.write_text(f'lon,lat,name\n1,2,"A\n3,4,{last}\n')
        with pytest.raises(ValueError, match=r"line 2 .*quotation mark"):
            read_table(path)


def test_corrupt_tables_raise_only_value_errors(tmp_path):
    rng, path, outcomes = np.random.default_rng(0), tmp_path / "a.csv", set()
    for _ in range(200):
        data = np.frombuffer(bytearray(b'lon,lat,name\n1,2,"a"\n3,4,b\n'), np.uint8)
        data[rng.integers(0, data.size, 2)] = rng.choice(list(b'\0\r\n",;\xff\xfe'), 2)
        path.write_bytes(data)
        try:
            outcomes.add(len(read_table(path)))
        except ValueError:
            outcomes.add("rejected")
    assert {"rejected", 2} <= outcomes
