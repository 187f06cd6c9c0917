"""The docs' examples run, and their relative links resolve.

A page's ``python`` and ``sh`` blocks run in order in an empty directory. Commands that need real data, a GPU
or a long time are in ``console`` blocks, and Python that needs a GPU in ``py`` blocks, which run on one.
"""

import doctest
import importlib
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "CONTRIBUTING.md",
    *sorted((ROOT / "docs").glob("*.md")),
]


def find_code_blocks(page, *languages):
    matches = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), flags=re.M | re.S)
    return [(language, code) for language, code in matches if language in languages]


CASES = [
    pytest.param(page, ("python", "sh"), id=page.name)
    for page in PAGES
    if find_code_blocks(page, "python", "sh")
]
CASES += [
    pytest.param(page, ("py",), id=f"{page.name} on a GPU", marks=pytest.mark.gpu)
    for page in PAGES
    if find_code_blocks(page, "py")
]


@pytest.mark.parametrize(("page", "languages"), CASES)
def test_page_examples_run(page, languages, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    namespace = {"__name__": "example"}
    for language, code in find_code_blocks(page, *languages):
        if language == "sh":
            subprocess.run(["bash", "-euc", code], check=True)
        else:
            exec(compile(code, str(page), "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    targets = re.findall(
        r"\]\((?!https?:|#)([^)#\s]+)[^)\s]*\)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    )
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("module", re.findall(r"automodule:: (\S+)", (ROOT / "docs" / "api.md").read_text()))
def test_public_functions_have_passing_examples(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module, runner = importlib.import_module(module), doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    names = {name: getattr(module, name) for name in module.__all__}
    for name, public in names.items():
        if inspect.isfunction(public):
            assert ">>>" in public.__doc__, f"{name} has no example"
        if callable(public):
            for test in doctest.DocTestFinder().find(public, name, module=False, globs=names | {"np": np}):
                runner.run(test)
    assert not runner.failures
