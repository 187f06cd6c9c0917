"""Everything that needs a GPU, as three runs of under nine minutes each.

Usage, from the checkout: python -m benchmarks.gpu.check [OUT] [--run measure|tune|train] [--only STAGE ...]

It needs no network and no installed copy; `benchmarks.gpu.pack` gathers the images and packages that it
uses. Absent baselines and tools are skipped. Each run leaves OUT/gpu-RUN.tar.gz, whatever happens.
"""

import argparse
import importlib.util
import os
import re
import signal
import sys
import tempfile
import zipfile
from pathlib import Path

from benchmarks.gpu.pack import PACK_DIRECTORY
from benchmarks.gpu.stages import StageGroup, StageRunner
from benchmarks.paths import ROOT
from sarcfar._base import devices

IMAGE_TYPES = ["uint8", "uint8 with gaps", "uint16", "float32"]
SANITIZERS = ["memcheck", "racecheck", "synccheck", "initcheck"]
TRAINING_TESTS = Path("tests/detector")

# A dry run hides the packages that a bare GPU machine is likely to lack, and extends the timeouts.
_HIDDEN_PACKAGES = ["rasterio", "shapely", "pyproj", "pyogrio", "roaring_landmask", "dask", "pycocotools"]
_DRY_RUN_SLOWDOWN = 10


class RunPlanner:
    """The stages of each run. `temporary_directory` holds the extracted data."""

    def __init__(self, output_directory, temporary_directory, pack_directory, is_dry_run):
        self.output_directory, self.temporary_directory, self.pack_directory, self.is_dry_run = (
            output_directory,
            temporary_directory,
            pack_directory,
            is_dry_run,
        )

    def plan_measure(self):
        """The headline timings, the other timings, and then the tests and the sanitizers.

        Timings run one at a time, on an idle GPU. The first stages have generous timeouts for cold kernel
        caches, and their unused time passes to the later ones.
        """
        kernel_command = self.build_module_command("tests.core.cuda.run_all_kernels", "cuda")
        flags = ["--error-exitcode", "1", "--report-api-errors", "no"]
        checks = {
            tool: self.wrap_command(["compute-sanitizer", "--tool", tool, *flags], kernel_command)
            for tool in SANITIZERS
        }
        for path in list_gpu_test_files():
            if not path.is_relative_to(TRAINING_TESTS):
                worker_count = (
                    4 if path.stem in ("test_cfar", "test_estimators") else 0
                )  # the two with most kernels
                checks["-".join(path.with_suffix("").parts)] = self.build_pytest_command(
                    path, *self.build_worker_options(worker_count)
                )
        headline, baseline_filter = (
            "benchmarks/gpu/bench_kernels.py::test_headline",
            "compile or uniform_filter",
        )
        # Running each benchmark once, side by side, builds the kernels in a fraction of the time.
        untimed = [
            "benchmarks/gpu/bench_kernels.py",
            "-k",
            "not threads and not headline",
            "--benchmark-disable",
            *self.build_worker_options(12),
        ]
        return [
            StageGroup(60, self.build_timing_stage(headline, "headline", "-k", f"not ({baseline_filter})")),
            StageGroup(35, self.build_timing_stage("benchmarks/gpu/bench_peaks.py", "peaks")),
            StageGroup(70, self.build_timing_stage("benchmarks/gpu/bench_detect.py", "detect")),
            StageGroup(45, self.build_timing_stage("benchmarks/gpu/bench_prediction.py", "prediction")),
            StageGroup(55, self.build_timing_stage(headline, "headline_baselines", "-k", baseline_filter)),
            StageGroup(30, {"build": self.build_pytest_command(*untimed)}),
            StageGroup(10, self.build_timing_stage("benchmarks/gpu/bench_kernels.py::test_on_the_device")),
            StageGroup(10, self.build_timing_stage("benchmarks/gpu/bench_kernels.py::test_python_time")),
            StageGroup(25, self.build_timing_stage("benchmarks/gpu/bench_kernels.py::test_mcfar")),
            StageGroup(10, self.build_timing_stage("benchmarks/gpu/bench_kernels.py::test_throughput")),
            StageGroup(15, self.build_timing_stage("benchmarks/gpu/bench_kernels.py::test_every_call")),
            StageGroup(80, checks),
            self.build_bench_group(),
        ]

    def plan_tune(self):
        """The sweep of the sliding-window kernel's shapes, three profiles, and the CPU on 1 to 16 threads."""
        profiler = [
            "ncu",
            "--clock-control",
            "none",
            "--set",
            "full",
            "--kernel-name",
            "regex:sliding_window|integrate",
        ]
        sweeps = {
            f"sweep-{image_type.replace(' ', '-')}": self.build_module_command(
                "benchmarks.gpu.sweep", self.output_directory, "--image-type", image_type
            )
            for image_type in IMAGE_TYPES
        }
        return [
            *(StageGroup(55, {name: command}) for name, command in sweeps.items()),
            StageGroup(
                70,
                {
                    "ncu": self.wrap_command(
                        profiler,
                        self.build_module_command("benchmarks.gpu.sweep", self.output_directory, "--profile"),
                    )
                },
            ),
            StageGroup(80, self.build_timing_stage("benchmarks/gpu/bench_kernels.py::test_cpu_threads")),
            # This one starts processes of its own, which would have no fake GPU.
            StageGroup(
                70,
                {}
                if self.is_dry_run
                else self.build_timing_stage("benchmarks/cpu/bench_start.py::test_first_result"),
            ),
            self.build_bench_group(),
        ]

    def plan_train(self):
        """The speed and profile of a training step, the detector's tests, and training on real chips."""
        tests = [path for path in list_gpu_test_files() if path.is_relative_to(TRAINING_TESTS)]
        sizes = ["--device", "cuda", "--batch", 64, "--epochs", 30, "--set", "val_every=5"]
        if self.is_dry_run:
            sizes = ["--device", "cpu", "--imgsz", 64, "--batch", 2, "--epochs", 1, "--set", "epoch_size=4"]
        training = self.build_module_command(
            "oeyolo",
            "train",
            "--data",
            self.temporary_directory / "chips",
            "-o",
            self.output_directory / "run",
            *sizes,
        )
        return [
            StageGroup(80, self.build_timing_stage("benchmarks/detector/bench_training.py::test_whole_step")),
            StageGroup(
                60,
                self.build_timing_stage(
                    "benchmarks/detector/bench_training.py::test_eager_float32_with_loader_workers"
                ),
            ),
            StageGroup(
                130,
                {
                    f"detector-{path.stem}": self.build_pytest_command(path, *self.build_worker_options(4))
                    for path in tests
                },
            ),
            StageGroup(170, {"training": training}),
            self.build_bench_group(),
        ]

    def build_bench_group(self):
        image_paths = sorted((self.pack_directory / "images").glob("*"))
        return StageGroup(
            80,
            {
                "bench": self.build_module_command(
                    "sarcfar", "bench", *image_paths, "--json", self.output_directory / "bench.json"
                )
            },
        )

    def build_module_command(self, name, *arguments):
        fake = ["tests.fake_gpu"] if self.is_dry_run else []
        return [sys.executable, "-m", *fake, name, *map(str, arguments)]

    def build_pytest_command(self, *arguments):
        plugins = ["-p", "benchmarks.gpu.results_plugin", "-p", "no:cacheprovider"]
        return self.build_module_command("pytest", "-m", "gpu", "-q", "--tb=short", *plugins, *arguments)

    def build_timing_stage(self, node_id, name=None, *options):
        """Run `node_id` in a separate process, so that an illegal address affects no other stage."""
        name = name or node_id.partition("::test_")[2]
        rounds = ["--benchmark-max-time=0.1", f"--benchmark-min-rounds={1 if self.is_dry_run else 5}"]
        timings = f"--timings={self.output_directory / name}.timings.json"
        return {name: self.build_pytest_command(node_id, *options, *rounds, "--benchmark-quiet", timings)}

    def build_worker_options(self, count):
        return ["-n", count] if importlib.util.find_spec("xdist") and not self.is_dry_run else []

    def wrap_command(self, tool, command):
        return command if self.is_dry_run else [*tool, *command]


def list_gpu_test_files():
    """The test files that mark a test `gpu`, or use the fixture that does."""
    paths = sorted((ROOT / "tests").rglob("test_*.py"))
    return [path.relative_to(ROOT) for path in paths if re.search(r"mark\.gpu|\(lib\b", path.read_text())]


def extract_pack(pack_directory, temporary_directory, is_dry_run):
    """Unpack the chips and the wheels, and return the environment in which the stages find them."""
    site = temporary_directory / "site"
    site.mkdir()
    for path in (*pack_directory.glob("*.zip"), *([] if is_dry_run else pack_directory.glob("wheels/*.whl"))):
        with zipfile.ZipFile(path) as archive:
            archive.extractall(site if path.suffix == ".whl" else temporary_directory / path.stem)
    python_path = os.pathsep.join(filter(None, [str(ROOT), str(site), os.environ.get("PYTHONPATH")]))
    environment = {"SARCFAR_CACHE": str(ROOT / "build" / "cache"), **os.environ}
    environment |= {"PYTHONPATH": python_path, "PYTHONUNBUFFERED": "1"}
    if is_dry_run:
        (site / "sitecustomize.py").write_text(
            f"import sys\nsys.modules.update(dict.fromkeys({_HIDDEN_PACKAGES}))\n"
        )
        environment["SARCFAR_REHEARSAL"] = "1"
    return environment


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("out", nargs="?", type=Path, default=ROOT / "build" / "gpu")
    parser.add_argument("--run", choices=["measure", "tune", "train"], default="measure")
    parser.add_argument("--only", nargs="+", metavar="STAGE")
    parser.add_argument(
        "--pack", type=Path, default=PACK_DIRECTORY, help="the directory that benchmarks.gpu.pack wrote"
    )
    parser.add_argument("--rehearse", action="store_true", help="on small images, on a fake GPU")
    options = parser.parse_args(arguments)
    if not (options.rehearse or devices.count_gpus()):
        parser.exit(1, "no CUDA device was found\n")

    with tempfile.TemporaryDirectory() as temporary:
        temporary_directory, pack_directory = Path(temporary), options.pack.resolve()
        (results := temporary_directory / f"gpu-{options.run}").mkdir()
        groups = getattr(
            RunPlanner(results, temporary_directory, pack_directory, options.rehearse), f"plan_{options.run}"
        )()
        names = [name for group in groups for name in group.commands]
        if unknown := set(options.only or ()) - set(names):
            parser.error(f"this run has no stage {min(unknown)}; it has {', '.join(names)}")
        selected, slowdown = options.only or names, _DRY_RUN_SLOWDOWN if options.rehearse else 1
        groups = [
            StageGroup(timeout * slowdown, {name: commands[name] for name in commands if name in selected})
            for timeout, commands in groups
        ]
        archive = options.out.resolve() / f"{results.name}.tar.gz"
        environment = extract_pack(pack_directory, temporary_directory, options.rehearse)
        runner = StageRunner(results, archive, environment, ROOT, max_parallel=1 if options.rehearse else 12)
        passed = runner.run_groups(groups)
        if (bench_log := results / "bench.log").exists():
            print(bench_log.read_text(), end="")
    print(f"logs and results: {archive}")
    return 0 if passed else 1


if __name__ == "__main__":
    signal.signal(
        signal.SIGTERM, lambda index, frame: sys.exit(128 + index)
    )  # so that the archive is finished
    sys.exit(main())
