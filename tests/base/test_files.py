from pathlib import Path

import pytest

from sarcfar._base import files
from sarcfar.cli import console


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    files.write_text(path := tmp_path / "new" / "a.txt", "old")
    with pytest.raises(KeyboardInterrupt), files.create_atomic_path(path) as partial:
        partial.write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "old" and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_an_output_linked_to_an_input_raises(tmp_path, link):
    (source := tmp_path / "a.png").touch()
    link(tmp_path / "b.png", source)
    with pytest.raises(ValueError, match=r"b\.png: is also an input"):
        files.protect_inputs([tmp_path / "c.png", tmp_path / "b.png"], [tmp_path / "absent", source])


def test_outputs_that_cannot_be_created_raise(tmp_path):
    (tmp_path / "file").touch()
    for outputs, reason in [
        (["a", "x/../a"], "two outputs"),
        (["file/a/b"], "directory is required"),
        (["."], "is a directory"),
    ]:
        with pytest.raises((ValueError, OSError), match=reason):
            files.check_writable([tmp_path / name for name in outputs])


def test_each_source_gets_a_unique_output():
    sources = [Path(name) for name in ("a.png", "a.tif", "x/A.png", "a_png.jpg", "b.png")]
    names = [path.name for path in files.resolve_output_paths("out", sources, ".png", [".png"])]
    assert names == ["a_png_2.png", "a_tif.png", "A_png_3.png", "a_png.png", "b.png"]
    with pytest.raises(ValueError, match="pass a directory"):
        files.resolve_output_paths("out.png", sources, ".png", [".png"])


@pytest.mark.parametrize("text", ["=1+1", "+a", "-a", "@a", " =a", "\ta"])
def test_csv_formulas_are_escaped(text):
    assert files.escape_csv_formula(text) == f"'{text}" and files.escape_csv_formula(f"a{text}") == f"a{text}"


def test_expected_errors_are_one_line_and_bugs_keep_their_traceback(capsys):
    with pytest.raises(SystemExit, match="1"):
        console.run_app(Path("absent\n\x1b[0m").read_text)
    assert capsys.readouterr().err == "error: absent ?[0m: no such file or directory\n"
    with pytest.raises(ZeroDivisionError):
        console.run_app(lambda: 1 / 0)
