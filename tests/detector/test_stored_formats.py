"""Weights and run directories that the released commits wrote must open in every later release.

If a test here fails, make the code read the old files. They and their regression snapshots never change.
"""

import hashlib
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

import oeyolo
from oeyolo import _checkpoint as checkpoint
from oeyolo.training import train

CHECKSUMS = {"4922bc8": "3c20d5acbaac40e4", "9fa5c5d": "5722a4644c2456fc", "4c4bd0d": "839f1ff449e5ed3a"}


@pytest.fixture(scope="module", params=CHECKSUMS)
def stored(tmp_path_factory, request):
    path = Path(__file__).parent / "stored_formats" / f"{request.param}.tar.xz"
    assert hashlib.sha256(path.read_bytes()).hexdigest()[:16] == CHECKSUMS[request.param]
    directory = tmp_path_factory.mktemp("stored_formats")
    with tarfile.open(path) as archive:
        archive.extractall(directory, filter="data")
    yield directory
    shutil.rmtree(directory)


@pytest.mark.parametrize("model", ["oeyolo-n", "oeyolo", "yolov7-tiny", "yolov3"])
def test_old_weights_reproduce_their_regression_snapshot(stored, model):
    snapshot = json.loads((stored / "answers.json").read_text())[model]
    detector = oeyolo.load(stored / f"{model}.safetensors", "cpu")
    (result,) = detector.predict(stored / "sea.tif")
    assert list(detector.names) == snapshot["names"]
    actual, expected = (
        np.column_stack([result.boxes, result.scores, result.labels])[:5],
        np.array(snapshot["found"]),
    )
    np.testing.assert_allclose(actual[:, :4], expected[:, :4], atol=0.01)
    np.testing.assert_allclose(actual[:, 4:], expected[:, 4:], atol=1e-5)


def test_an_old_run_resumes_from_its_saved_state(stored):
    run = stored / "run"
    before = (run / "results.csv").read_text().splitlines()
    assert oeyolo.load(run / "best.safetensors", "cpu").names == ("ship",)
    train(stored / "data", run, resume=True, device="cpu")
    after = (run / "results.csv").read_text().splitlines()
    assert (after[:2], len(after)) == (before, 3)
    state = checkpoint.read_tensors(run / "state.safetensors")[0]
    assert {float(x) for name, x in state.items() if name.startswith("optimizer.steps.")} == {2}
