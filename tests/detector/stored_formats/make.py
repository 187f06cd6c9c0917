"""Writes an archive: `python make.py COMMIT.tar.xz`, with that commit on the path. Never rewrite one.

The imports are those of the newest archived commit.

That release writes every byte. Only the tensors' values are replaced, by a short repeating pattern, so that
340 MB of weights pack into a few kilobytes.
"""

import json
import os
import sys
import tarfile
import tempfile
import zlib
from pathlib import Path

import numpy as np
import torch

import oeyolo
from oeyolo import _checkpoint as checkpoint
from oeyolo._spec import MODELS, Scaling, Spec
from oeyolo.training import train
from sarcfar import pictures, simulate
from tests.detector.simulated import seas, write_yolo

PATTERN = torch.from_numpy(np.random.default_rng(0).permutation(np.arange(-50, 51)) / 32).float()


def fill_with_pattern(name, tensor):
    if not tensor.is_floating_point() or name.endswith("anchors") or ".steps." in name:
        return tensor
    values = PATTERN[(torch.arange(tensor.numel()) + zlib.crc32(name.encode())) % 101].view(tensor.shape)
    if name.startswith("optimizer"):
        return values.abs() / 1024
    if tensor.ndim > 1:
        return values * 2.0 ** -round(np.log2(tensor[0].numel()) / 2 + 0.5)
    return values / 8 + name.endswith(("running_var", "norm.weight", "gain"))


def stop_after_one_epoch(line):
    if line.startswith("epoch"):
        raise KeyboardInterrupt


def main():
    write = checkpoint.write_tensors
    checkpoint.write_tensors = lambda path, tensors, metadata: write(
        path, {name: fill_with_pattern(name, tensor) for name, tensor in tensors.items()}, metadata
    )
    out = Path(sys.argv[1]).absolute()
    os.chdir(tempfile.mkdtemp())
    sea = simulate.sea((50, 60), 1, length_px=(12, 22)).image
    pictures.write_picture("sea.tif", simulate.to_uint16(sea))
    answers = {}
    for model in MODELS:
        network = oeyolo.build(model, 1 if model == "yolov3" else 2)
        network.head.anchors *= 0.5
        names = ("ship", "plateforme pétrolière")[: network.architecture.classes]
        spec = Spec(network.architecture, names, 64, model == "oeyolo-n", 80, (Scaling("amplitude", 900.0),))
        spec.mcfar["pfa"] = 0.1
        checkpoint.save(f"{model}.safetensors", network, spec)
        (result,) = oeyolo.load(f"{model}.safetensors", "cpu").predict("sea.tif")
        answers[model] = {"names": names, "found": np.column_stack(tuple(result))[:5].tolist()}
    Path("answers.json").write_text(json.dumps(answers))

    write_yolo(Path("data"), {"train": seas(2, (32, 32), 1), "val": seas(1, (32, 32), 1, 9)})
    try:
        train("data", "run", imgsz=64, batch=2, epochs=2, device="cpu", log=stop_after_one_epoch)
    except KeyboardInterrupt:
        Path("run/batch.png").unlink()
    with tarfile.open(out, "w:xz") as archive:
        for path in sorted(Path().iterdir()):
            archive.add(path)


if __name__ == "__main__":
    main()
