"""The detector's experiments that are not one `oeyolo` command.

    python benchmarks/detector/ablations.py mcfar SSDD runs/mcfar [--native]
    python benchmarks/detector/ablations.py switches SSDD runs/switches
    python benchmarks/detector/ablations.py degrade SSDD runs/degrade --model yolov3
    python benchmarks/detector/ablations.py paper SAR-Ship-Dataset runs/paper

All train on `train`, keep the last epoch, and resume where they were stopped. `switches` reports `val`, since
it chose the default recipe, and the others `test`.
"""

import json
from pathlib import Path

import numpy as np
import typer

import oeyolo
from oeyolo._evaluation import evaluate
from oeyolo.data import open_dataset
from oeyolo.training import ablation, train

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def get_common_settings(epochs, batch):
    return {"epochs": epochs, "val_every": epochs, "batch": batch, "amp": True}


@app.command()
def compare_mcfar(
    data: Path,
    output_directory: Path,
    native: bool = False,
    epochs: int = 100,
    batch: int = 16,
    seeds: int = 3,
    jobs: int = 1,
):
    """oeyolo-n without and with the MCFAR channel."""
    variants = {"grey": {"mcfar": False}, "grey-and-mcfar": {"mcfar": True}}
    settings = {"model": "oeyolo-n", "native": native, **get_common_settings(epochs, batch)}
    print(
        ablation.format_comparison(
            ablation.compare_variants(variants, [data], output_directory, seeds=seeds, jobs=jobs, **settings)
        )
    )


@app.command()
def compare_switches(
    data: Path, output_directory: Path, epochs: int = 10, batch: int = 16, seeds: int = 1, jobs: int = 1
):
    """Each of the first paper's changes alone under YOLOv7's loss; then our changes to the recipe."""
    yolov7_settings = {"model": "yolov7-tiny", "pool_levels": False, "optimizer": "adamw", "lr": 0.002}
    pooled = yolov7_settings | {"pool_levels": True}
    variants = {
        "yolov7-tiny": yolov7_settings,
        **{switch: yolov7_settings | {switch: True} for switch in ("mcfar", "attention", "aff")},
        "pooled": pooled,
        "pooled-aff": pooled | {"aff": True},
        "pooled-aff-muon": {"model": "yolov7-tiny", "aff": True},
    }
    settings = {"split": "val", "seeds": seeds, "jobs": jobs, **get_common_settings(epochs, batch)}
    print(
        ablation.format_comparison(ablation.compare_variants(variants, [data], output_directory, **settings))
    )


@app.command()
def run_paper_ablation(
    data: Path,
    output_directory: Path,
    epochs: int = 100,
    batch: int = 16,
    seeds: int = 1,
    jobs: int = 1,
    recipe: str = "default",
    flips: bool = True,
):
    """The first paper's five rows at 256 px, on chips split 70/10/20 whatever splits they come with."""
    chips = output_directory / "chips"
    chips.mkdir(parents=True, exist_ok=True)
    for sample in open_dataset(data).split("all"):
        if not (link := chips / sample.path.name).exists():
            link.symlink_to(sample.path)
        low, high = (sample.boxes.reshape(-1, 2, 2) / sample.shape[::-1]).transpose(1, 0, 2)
        np.savetxt(
            link.with_suffix(".txt"), np.column_stack([sample.labels, (low + high) / 2, high - low]), "%g"
        )
    settings = {
        "imgsz": 256,
        "recipe": recipe,
        "flips": flips,
        "turns": False,
        **get_common_settings(epochs, batch),
    }
    print(
        ablation.format_comparison(
            ablation.compare_variants(
                ablation.PAPER_ABLATION, [chips], output_directory, seeds=seeds, jobs=jobs, **settings
            )
        )
    )


@app.command()
def evaluate_degradation(
    data: Path,
    output_directory: Path,
    model: str = "oeyolo-n",
    epochs: int = 100,
    tuning_epochs: int = 30,
    batch: int = 16,
):
    """The detection rate at each resolution, before and after fine-tuning on degraded images."""
    original = train(
        data,
        output_directory / "original",
        resume=True,
        model=model,
        native=False,
        **get_common_settings(epochs, batch),
    )
    weights = {"original": original}
    for name, freeze in (("last-layer", True), ("all-layers", False)):
        tuning = {
            "weights": original,
            "freeze": freeze,
            "degrade": 0.75,
            **get_common_settings(tuning_epochs, batch),
        }
        weights[name] = train(data, output_directory / name, resume=True, **tuning)
    reports = {
        name: oeyolo.evaluate(oeyolo.load(path), [data], "test", degrade=True)
        for name, path in weights.items()
    }
    (output_directory / "degradation.json").write_text(json.dumps(reports, indent=1) + "\n")
    for name, report in reports.items():
        print(model, name, evaluate.format_report(report))


if __name__ == "__main__":
    app()
