"""The `oeyolo` command. It parses and calls; torch is imported only once a command runs."""

import dataclasses
import functools
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from oeyolo._memory import convert_memory_errors
from oeyolo._spec import MODELS, check_imgsz
from sarcfar.support import check_writable, prefix_errors, protect_inputs, require_module, write_text
from sarcfar.support.commands import SearchArguments, add_search_options, console

app = console.create_app("Train and run ship detectors for radar (SAR) images.")

_DEGRADED_FRACTION = 0.75  # as many samples at each lower resolution as at the full one

_TRAIN_ARGUMENTS = ("data", "out", "resume", "device", "body", "log", "progress", "on_epoch")
_NOT_SETTINGS = (*_TRAIN_ARGUMENTS, "seeds", "split", "jobs")

_DATA_HELP = "A VOC, COCO or YOLO data set: its directory, .json or .yaml. Repeat it to join several."
Data = Annotated[list[Path], typer.Option(help=_DATA_HELP)]
Weights = Annotated[
    str | None, typer.Option(metavar="FILE", help="A .safetensors or .onnx file.", show_default="shipped")
]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:N.", show_default="a GPU if one is usable")
]
Conf = Annotated[
    float | None, typer.Option(help="The minimum score to report.", show_default="from the weights")
]
Iou = Annotated[
    float | None,
    typer.Option(
        help="Suppress the lower-scoring of two boxes whose IoU exceeds this.",
        show_default="from the weights",
    ),
]
Resize = Annotated[
    int | None, typer.Option(help="Resize images to this long side.", show_default="as trained")
]
Scale = Annotated[
    str | None, typer.Option(help="What pixels of over 8 bits are: amplitude, intensity or db.")
]
Imgsz = Annotated[int | None, typer.Option(help="Side of a training sample.", show_default="256")]
Epochs = Annotated[int | None, typer.Option(show_default="100")]
Batch = Annotated[int | None, typer.Option(help="Samples in a step, over all processes.", show_default="16")]
Recipe = Annotated[str | None, typer.Option(help="default, or paper for the papers' settings.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Any other training setting.")
]


@app.command()
def train(
    data: Annotated[list[Path] | None, typer.Option(help=_DATA_HELP)] = None,
    out: Annotated[Path, typer.Option("--out", "-o", help="The run directory; never overwritten.")] = Path(
        "runs/train"
    ),
    model: Annotated[str | None, typer.Option(help=f"{', '.join(MODELS)}.", show_default="oeyolo-n")] = None,
    imgsz: Imgsz = None,
    epochs: Epochs = None,
    batch: Batch = None,
    lr: Annotated[float | None, typer.Option(help="Peak learning rate.", show_default="the recipe's")] = None,
    seed: Annotated[int | None, typer.Option(show_default="0")] = None,
    recipe: Recipe = None,
    mcfar: Annotated[bool | None, typer.Option("--mcfar/--no-mcfar", help="The MCFAR channel.")] = None,
    attention: Annotated[
        bool | None, typer.Option("--attention/--no-attention", help="Coordinate attention.")
    ] = None,
    aff: Annotated[bool | None, typer.Option("--aff/--no-aff", help="The AFF neck.")] = None,
    native: Annotated[
        bool | None,
        typer.Option("--native/--resize", help="Crop images, as oeyolo-n does, or resize them."),
    ] = None,
    weights: Annotated[
        str | None, typer.Option(help="Fine-tune this .safetensors file, or 'shipped'.")
    ] = None,
    freeze: Annotated[bool, typer.Option("--freeze", help="Train the last layer only.")] = False,
    degrade: Annotated[
        bool, typer.Option("--degrade", help="Blur and downsample most training images.")
    ] = False,
    scale: Scale = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Resume from the run's last complete epoch.")
    ] = False,
    device: Device = None,
    overrides: Overrides = None,
) -> None:
    """Train a model, and write its weights and results to a directory."""
    network = {"model": model, "mcfar": mcfar, "attention": attention, "aff": aff, "weights": weights}
    samples = {
        "imgsz": imgsz,
        "native": native,
        "scale": scale,
        "degrade": _DEGRADED_FRACTION if degrade else None,
    }
    schedule = {"recipe": recipe, "epochs": epochs, "batch": batch, "lr": lr, "seed": seed}
    settings = _collect_settings(overrides, **network, **samples, **schedule, freeze=freeze or None)
    training = require_module("oeyolo.training", "detector")
    with console.show_progress_bar("Training") as progress:
        training.train(
            data, out, resume=resume, device=device, log=_print_line, progress=progress, **settings
        )


@app.command()
def val(
    data: Data,
    split: Annotated[
        str | None, typer.Option(help="A split, or all.", show_default="val, or the .json's own")
    ] = None,
    weights: Weights = None,
    degrade: Annotated[
        bool, typer.Option("--degrade", help="Also as if every 256 pixels were only 181, 128 or 86.")
    ] = False,
    conf: Conf = None,
    iou: Iou = None,
    imgsz: Resize = None,
    scale: Scale = None,
    pixel_size: Annotated[
        float | None, typer.Option(help="Metres per pixel, to resample images as predict does scenes.")
    ] = None,
    device: Device = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="Also write the figures to this .json.")
    ] = None,
    predictions: Annotated[
        Path | None, typer.Option(help="Write every box to this .json, in COCO's format.")
    ] = None,
    sheet: Annotated[
        Path | None, typer.Option(help="Draw the worst misses and false alarms in this image.")
    ] = None,
) -> None:
    """Score weights on labelled images: precision, recall and AP."""
    evaluation = require_module("oeyolo._evaluation.evaluate", "detector")
    from oeyolo.data import check_output

    if out:
        check_output(out, data)
    check_writable(filter(None, [out, predictions]))
    settings = {"conf": conf, "iou": iou, "imgsz": imgsz, "scale": scale, "pixel_size": pixel_size}
    outputs = {"predictions": predictions, "sheet": sheet}
    report = evaluation.evaluate(weights, data, split, device=device, degrade=degrade, **settings, **outputs)
    print(evaluation.format_report(report))
    if out:
        write_text(out, json.dumps(report, indent=1) + "\n")


def _make_output_optional(command: Callable[..., None]) -> Callable[..., None]:
    """Give the shared --output option a default, since --save-labels may be the only output."""
    signature = inspect.signature(command)
    parameters = dict(signature.parameters)
    parameters["output"] = parameters["output"].replace(default=None)
    command.__signature__ = signature.replace(parameters=list(parameters.values()))  # type: ignore[attr-defined]
    return command


@app.command()
@_make_output_optional
@add_search_options
def predict(
    search: SearchArguments,
    weights: Weights = None,
    conf: Conf = None,
    iou: Iou = None,
    imgsz: Resize = None,
    screen: Annotated[
        bool, typer.Option(help="In scenes and large images, look only where CFAR finds an echo.")
    ] = True,
    save_labels: Annotated[
        Path | None,
        typer.Option(metavar="DIRECTORY", help="Write a YOLO label file per input here, for oeyolo train."),
    ] = None,
    device: Device = None,
) -> None:
    """Find ships in images of any size, rasters and products.

    Besides the outputs of sarcfar detect, -o takes a .json of boxes, or an image or directory for drawings.
    """
    if not (search.output or save_labels):
        raise typer.BadParameter("give an output file, or --save-labels", param_hint="'--output' / '-o'")
    search = dataclasses.replace(search, output=search.output or [])
    torch = require_module("torch", "detector")
    from oeyolo._predict.finder import NetworkFinder, load_shared_network
    from oeyolo._predict.label_files import CLASS_FILE_NAME, create_label_writer
    from oeyolo._predict.loading import resolve_weights_path
    from oeyolo._predict.outputs import create_writers
    from oeyolo._predict.selection import Selection
    from oeyolo._preprocessing.sources import get_reader_defaults
    from sarcfar import get_threads, set_threads
    from sarcfar.support.commands import run_search
    from sarcfar.support.scenes import get_tile_thread_count

    # Bad weights or settings are one error, not one for each input.
    weights_path = resolve_weights_path(weights).absolute()
    with prefix_errors(weights or weights_path):
        spec = load_shared_network(weights_path, "cpu" if search.scheduler else device).spec
    Selection.from_settings(spec, conf, iou)
    if imgsz is not None:
        check_imgsz(imgsz)
    protect_inputs(search.output, [weights_path])
    writers, defaults = create_writers(search.inputs, search.output, spec), get_reader_defaults(spec)
    if save_labels:
        writers[save_labels / CLASS_FILE_NAME] = create_label_writer(search.inputs, save_labels, spec)

    set_threads(search.threads)
    torch.set_num_threads(max(get_threads() // get_tile_thread_count(), 1))  # the cores of one tile
    finder = functools.partial(
        NetworkFinder, weights=weights_path, conf=conf, iou=iou, imgsz=imgsz, screen=screen, device=device
    )
    search = dataclasses.replace(search, band=search.band or defaults.get("band"))
    if not run_search(search, finder, writers=writers, assumed_scale=defaults.get("assumed_scale")):
        raise typer.Exit(1)


@app.command()
def export(
    format: Annotated[str, typer.Option(help="Only onnx.")] = "onnx",
    weights: Weights = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", show_default="beside the weights, or oeyolo-n.onnx")
    ] = None,
    standalone: Annotated[
        bool, typer.Option("--standalone", help="From grey pixels to final boxes, for onnxruntime alone.")
    ] = False,
    conf: Conf = None,
    iou: Iou = None,
) -> None:
    """Write weights as an ONNX file."""
    if format.lower() != "onnx":
        raise ValueError(f"format must be onnx, got {format!r}")
    out = out or Path("oeyolo-n" if weights in (None, "shipped") else str(weights)).with_suffix(".onnx")
    export_onnx = require_module("oeyolo._predict.export", "detector").export_onnx
    export_onnx(weights, out, standalone=standalone, conf=conf, iou=iou)
    print(out)


@app.command()
def ablate(
    data: Data,
    out: Annotated[
        Path, typer.Option("--out", "-o", help="A directory for the runs; give it again to resume.")
    ],
    seeds: int = 3,
    split: Annotated[str, typer.Option(help="The split to report.")] = "test",
    imgsz: Imgsz = None,
    epochs: Epochs = None,
    batch: Batch = None,
    recipe: Recipe = None,
    jobs: Annotated[int, typer.Option(help="Concurrent runs.")] = 1,
    device: Device = None,
    overrides: Overrides = None,
) -> None:
    """Train the five rows of the OE-YOLO paper, and print their table."""
    ablation = require_module("oeyolo.training.ablation", "detector")
    options = {"seeds": seeds, "split": split, "jobs": jobs, "device": device, "log": _print_line}
    settings = _collect_settings(overrides, imgsz=imgsz, epochs=epochs, batch=batch, recipe=recipe)
    print(
        ablation.format_comparison(
            ablation.compare_variants(ablation.PAPER_ABLATION, data, out, **options, **settings)
        )
    )


def _collect_settings(pairs: list[str] | None, **options: Any) -> dict[str, Any]:
    """Return the options that have a value, and the NAME=VALUE `pairs`, which override them."""
    settings = {name: value for name, value in options.items() if value is not None}
    for pair in pairs or ():
        name, equals, text = pair.partition("=")
        name = name.strip().replace("-", "_")
        if not equals or name in _NOT_SETTINGS:
            raise ValueError(f"--set {pair}: give NAME=VALUE, with the name of a training setting")
        try:
            settings[name] = json.loads(text.lower())
        except json.JSONDecodeError:
            settings[name] = text
    return settings


def _print_line(line: str) -> None:
    print(line, flush=True)


@convert_memory_errors("Lower --batch or --imgsz, or use another --device")
def _run_app() -> None:
    app()


def main() -> None:
    console.run_app(_run_app)
