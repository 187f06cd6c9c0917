import io
import zipfile

import pytest

from sarcfar._base.zip_members import list_data_members, translate_archive_errors


def test_directories_hidden_files_and_macos_metadata_are_not_listed():
    names = ["a.csv", "./b.csv", "d/", "d/c.csv", "d\\", "d/.DS_Store", "d\\._c.csv", "__MACOSX/d/c.csv"]
    with zipfile.ZipFile(io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, "")
        assert [member.filename for member in list_data_members(archive)] == ["a.csv", "./b.csv", "d/c.csv"]


def test_a_truncated_zip_raises_value_error():
    expected = r"cannot be read as a zip \(.+\); its download may be incomplete"
    with pytest.raises(ValueError, match=expected), translate_archive_errors():
        zipfile.ZipFile(io.BytesIO(b"PK\x03\x04"))


def test_a_missing_file_keeps_its_os_error(tmp_path):
    with pytest.raises(FileNotFoundError), translate_archive_errors():
        zipfile.ZipFile(tmp_path / "missing.zip")
