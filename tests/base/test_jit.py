"""The kernels' disk cache recovers from corrupt and stale files."""

import importlib.util
import pathlib
import sys

import pytest

from sarcfar._base import jit


@pytest.fixture
def load_kernel(tmp_path, monkeypatch):
    """A function that returns the kernel as a new process would load it."""
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    source, constants = tmp_path / "doubling.py", tmp_path / "package" / "constants.py"
    constants.parent.mkdir()
    source.write_text("def double(x):\n    return 2 * x\n")
    constants.write_text("one")

    def import_kernel(dependency=constants):
        spec = importlib.util.spec_from_file_location("doubling", source)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "doubling", module)
        spec.loader.exec_module(module)
        jit._hash_sources.cache_clear()
        return jit.compile_kernel(module.double, sources=[dependency])

    return import_kernel


def is_cache_miss(kernel, value):
    """Whether calling `kernel` with `value` triggers a compilation."""
    before = kernel.stats.cache_misses.total()
    assert kernel(value) == 2 * value
    return kernel.stats.cache_misses.total() > before


CORRUPTIONS = {
    "emptied": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "zeroed range": lambda content: content[:900] + bytes(500) + content[1400:],
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_cache_file_is_replaced(load_kernel, tmp_path, corruption):
    assert is_cache_miss(load_kernel(), 3)
    assert not is_cache_miss(load_kernel(), 3)
    (file,) = tmp_path.rglob("*.nbc")
    file.write_bytes(CORRUPTIONS[corruption](file.read_bytes()))
    assert is_cache_miss(load_kernel(), 3)
    assert not is_cache_miss(load_kernel(), 3)


def test_swapped_variant_files_are_cache_misses(load_kernel, tmp_path):
    assert is_cache_miss(load_kernel(), 3)
    assert is_cache_miss(load_kernel(), 1.25)
    one, other = tmp_path.rglob("*.nbc")
    contents = one.read_bytes(), other.read_bytes()
    one.write_bytes(contents[1])
    other.write_bytes(contents[0])
    kernel = load_kernel()
    assert is_cache_miss(kernel, 1.25)
    assert is_cache_miss(kernel, 3)


@pytest.mark.parametrize("dependency", ["package/constants.py", "package"])
def test_changed_dependency_invalidates_the_cache(load_kernel, tmp_path, dependency):
    assert is_cache_miss(load_kernel(tmp_path / dependency), 3)
    (tmp_path / "package" / "constants.py").write_text("two")
    assert is_cache_miss(load_kernel(tmp_path / dependency), 3)
    assert len(list(tmp_path.rglob("*.nbc"))) == 1


def test_kernel_runs_when_the_disk_is_full(load_kernel, tmp_path, monkeypatch):
    def raise_disk_full(path, content):
        path.touch()
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(pathlib.Path, "write_bytes", raise_disk_full)
    assert is_cache_miss(load_kernel(), 3)
    assert not list(tmp_path.rglob("*.partial"))
