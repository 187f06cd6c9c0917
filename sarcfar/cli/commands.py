"""The `sarcfar` command: parse, call the library, report."""

import functools
import os
from pathlib import Path
from typing import Annotated

import typer

from sarcfar import set_threads
from sarcfar._base.errors import format_count
from sarcfar.cli import bench, console, sites
from sarcfar.cli.evaluate import run_evaluate
from sarcfar.cli.options import (
    Bands,
    Inputs,
    Nodata,
    Scale,
    SearchArguments,
    Stretch,
    Threads,
    add_search_options,
    make_option,
)
from sarcfar.cli.search import run_catalog_search

app = console.create_app("CFAR and ship detection in radar images.")

Device = Annotated[str, make_option(metavar="cpu|cuda|cuda:N|auto", help="Device that runs CFAR.")]


@app.command("detect")
@add_search_options
def run_detect(
    search: SearchArguments,
    pfa: Annotated[float, make_option(help="False-alarm probability of the CFAR prescreen.")] = 1e-6,
    looks: Annotated[
        float | None, make_option(help="Equivalent number of looks; estimated by default.")
    ] = None,
    guard: Annotated[
        float | None, make_option(help="Guard width: 400 m, or 96 pixels without a pixel size.")
    ] = None,
    train: Annotated[
        float | None, make_option(help="Ring width: 200 m, or 32 pixels without a pixel size.")
    ] = None,
    device: Device = "cpu",
) -> None:
    """Detect, measure and geolocate ships."""
    from sarcfar import scene
    from sarcfar._base import devices
    from sarcfar.cli.scenes import run_search

    limits = search.min_length, search.max_length, search.min_contrast_db
    criteria = scene.Criteria(pfa, guard, train, looks, *limits)
    # On a cluster, the workers resolve the device.
    device = device if search.scheduler else devices.choose_device(device)
    finder = functools.partial(scene.ShipFinder, criteria=criteria, device=device)
    if not run_search(search, finder, allow_fork=device == "cpu"):
        raise typer.Exit(1)


app.command("search")(run_catalog_search)
app.command("evaluate")(run_evaluate)
app.command("sites")(sites.run_sites)
app.command("bench")(bench.run_bench)


@app.command("mcfar")
def run_mcfar(
    inputs: Inputs,
    output: Annotated[
        Path, make_option("--output", "-o", help="Directory, or a .png or .tif for one input.")
    ],
    overlay: Annotated[
        bool, make_option("--overlay", help="Also write the input with the mask in red.")
    ] = False,
    pfa: Annotated[float, make_option(help="False-alarm probability per pixel, before morphology.")] = 0.04,
    guard: Annotated[int, make_option(help="Guard width per side, in pixels.")] = 20,
    train: Annotated[int, make_option(help="Training ring width per side, in pixels.")] = 10,
    open_radius: Annotated[
        int, make_option(help="Radius of the opening that removes speckle; 0 skips it.")
    ] = 1,
    close_radius: Annotated[int, make_option(help="Radius of the closing that fills holes; 0 skips it.")] = 1,
    looks: Annotated[float, make_option(help="Equivalent number of looks.")] = 1.0,
    method: Annotated[str, make_option(metavar="ca|go|so|os", help="Clutter level estimator.")] = "ca",
    clutter: Annotated[
        str,
        make_option(metavar="NAME", help="Distribution: rayleigh, gaussian, lognormal, weibull, k or g0."),
    ] = "rayleigh",
    rank: Annotated[float, make_option(help="Quantile for --method os.")] = 0.75,
    factor: Annotated[float | None, make_option(help="Fixed threshold multiplier; overrides --pfa.")] = None,
    band: Bands = None,
    scale: Scale = None,
    stretch: Stretch = None,
    nodata: Nodata = None,
    device: Device = "cpu",
    threads: Threads = None,
) -> None:
    """Write MCFAR masks: CFAR, then an opening and a closing."""
    from sarcfar.cli.scenes import to_scene_options
    from sarcfar.scene._jobs.mask_job import write_mcfar_masks

    console.freeze_loaded_objects()
    set_threads(threads)
    written_count, failure_count = 0, 0
    options = to_scene_options({"band": band, "scale": scale, "stretch": stretch, "nodata": nodata})
    with console.enforce_interrupt_timeout(), console.show_progress_bar("MCFAR") as progress:
        for outcome in write_mcfar_masks(
            inputs,
            output,
            options,
            overlay=overlay,
            device=device,
            progress=progress,
            pfa=pfa,
            guard=guard,
            train=train,
            open_radius=open_radius,
            close_radius=close_radius,
            looks=looks,
            method=method.lower(),
            clutter=clutter.lower(),
            rank=rank,
            factor=factor,
        ):
            if isinstance(outcome, str):
                console.print_error(outcome)
                failure_count += 1
            else:
                written_count += 1
    if written_count:
        line = f"wrote {format_count(written_count, 'mask')} to {output}"
        console.print_line(f"{line}; {failure_count} failed" if failure_count else line)
    if failure_count:
        raise typer.Exit(1)


@app.command("info")
def print_info() -> None:
    """Show versions, backends and threads."""
    from sarcfar._base import devices

    for name, value in devices.describe_environment().items():
        print(f"{name + ':':10} {value}")


@app.command("demo")
def run_demo(
    output: Annotated[Path, make_option("--output", "-o", help="Output directory.")] = Path("demo"),
) -> None:
    """Run MCFAR and ship detection on simulated data, and render the results."""
    from sarcfar.cli.demo import write_demo

    for line in write_demo(output):
        console.print_line(line)


def main() -> None:
    """The entry point."""
    # Nothing here multiplies large matrices, and idle BLAS threads spin on the cores that the kernels need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    console.run_app(app)
