"""Pack what the GPU runs need on a machine with no network, into under 64 MiB.

Usage: python -m benchmarks.gpu.pack DATA [--python 3.12] [--no-wheels]

DATA is the directory of real SAR data. It writes build/gpu-pack/, with real images, as many training chips
as fit, and the wheels of a baseline; and build/gpu-pack.tar, which is the checkout with that directory in it.
The data keeps its publishers' terms, so the pack is for your own machines.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

from benchmarks.paths import ROOT

PACK_DIRECTORY = ROOT / "build" / "gpu-pack"
MAX_BYTES = 64 * 2**20
RESERVED_BYTES = 4 * 2**20
"""For the tar's headers, the labels, and work on the checkout after packing."""

IMAGE_COUNTS = {"ssdd/JPEGImages/*.jpg": 2, "hrsid/images/val/*": 2, "sar_ship/images/val/*": 2}
PACKAGES = ["kornia", "kornia_rs"]
SPLIT_FRACTIONS = {"train": 0.92, "val": 0.08}


def list_tracked_files():
    listing = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True)
    return [path for name in listing.split("\0") if (path := ROOT / name).is_file()]


def list_files(directory):
    return sorted(path for path in directory.rglob("*") if path.is_file())


def copy_images(data, directory):
    directory.mkdir()
    for pattern, count in IMAGE_COUNTS.items():
        for path in sorted(data.glob(pattern))[:count]:
            shutil.copyfile(path, directory / path.name)


def download_wheels(directory, python_version):
    platforms = [f"--platform=manylinux{tag}_x86_64" for tag in ("_2_28", "_2_17", "2014")]
    target = ["--only-binary=:all:", f"--python-version={python_version}", *platforms]
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", f"--dest={directory}"]
    subprocess.run([*download, *target, *PACKAGES], check=True)


def pack_chips(source, path, available_bytes):
    """Write about `available_bytes` of a seeded sample of a COCO data set. Return each split's count."""
    counts = {}
    with zipfile.ZipFile(path, "w") as archive:
        for split, fraction in SPLIT_FRACTIONS.items():
            labels = json.loads((source / "annotations" / f"{split}.json").read_text())
            selected, remaining_bytes = [], available_bytes * fraction
            for image in random.Random(0).sample(labels["images"], len(labels["images"])):
                name = f"images/{split}/{image['file_name']}"
                remaining_bytes -= (
                    (source / name).stat().st_size + 2 * len(name) + 80
                )  # with the zip's two headers
                if remaining_bytes < 0:
                    break
                archive.write(source / name, name)
                selected.append(image)
            ids = {image["id"] for image in selected}
            boxes = [box for box in labels["annotations"] if box["image_id"] in ids]
            text = json.dumps(labels | {"images": selected, "annotations": boxes})
            archive.writestr(f"annotations/{split}.json", text, zipfile.ZIP_DEFLATED)
            counts[split] = len(selected)
    return counts


def write_pack(data, directory, python_version=None, max_bytes=MAX_BYTES):
    """Write the directory and, beside it, the tar. Returns the tar's path and the chips in each split."""
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    copy_images(data, directory / "images")
    if python_version:
        download_wheels(directory / "wheels", python_version)
    checkout = list_tracked_files()
    available_bytes = (
        max_bytes - RESERVED_BYTES - sum(path.stat().st_size for path in (*checkout, *list_files(directory)))
    )
    counts = pack_chips(data / "sar_ship", directory / "chips.zip", available_bytes)
    if not all(counts.values()):
        raise SystemExit(
            f"the checkout and the wheels leave no space for chips within {max_bytes / 2**20:.0f} MiB"
        )
    with tarfile.open(tar := directory.with_suffix(".tar"), "w") as archive:
        for path in checkout:
            archive.add(path, "sarcfar" / path.relative_to(ROOT))
        archive.add(directory, "sarcfar" / PACK_DIRECTORY.relative_to(ROOT))
    return tar, counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--python", default="3.12", help="the GPU machine's version, for the wheels")
    parser.add_argument("--no-wheels", action="store_true")
    options = parser.parse_args()
    if not (options.data / "sar_ship" / "annotations").is_dir():
        parser.error(f"{options.data} has no sar_ship/annotations, the chips to train on")
    tar, counts = write_pack(options.data, PACK_DIRECTORY, None if options.no_wheels else options.python)
    size = tar.stat().st_size / 2**20
    print(f"{tar}: {size:.1f} MiB, with {counts['train']} chips to train on and {counts['val']} to validate")


if __name__ == "__main__":
    main()
