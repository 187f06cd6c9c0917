"""Turn pytest-benchmark's JSON into the stored results, and those into the docs' tables and plot.

Usage: python -m benchmarks.report [cpu=RAW.json] [gpu=RAW.json]

A run replaces only the entries that it measured. Results from another kind of machine replace them all.
"""

import json
import re
import sys
from pathlib import Path

from benchmarks.paths import RESULTS, ROOT
from sarcfar._base.files import write_text
from sarcfar._bench.formatting import format_time

PAGE = ROOT / "docs" / "benchmarks.md"
PLOT = ROOT / "docs" / "images" / "speed.png"

# Tables whose first column is compared with each of the others, and those that show a rate.
RATIO_TABLES = {
    "mcfar",
    "window",
    "masks",
    "morphology",
    "sums",
    "module",
    "looks",
    "commands",
    "halves",
    "laws",
    "ordered",
    "dask",
    "avx2",
    "gpu-headline",
    "gpu-detect",
    "gpu-mcfar",
}
RATE_TABLES = {"gpu-throughput", "gpu-calls", "gpu-device", "gpu-threads"}
PREDICTION_TABLES = {"gpu-predict", "gpu-predict-stages"}
PREDICTION_IMAGE_PIXELS = 256 * 256
RESULT_NAMES = ("cpu", "gpu")


def summarize_run(raw):
    """The hardware and each entry's median."""
    machine = raw["machine_info"]
    entries = [
        _get_default_keys(entry) | entry["extra_info"] | {"seconds": float(f"{entry['stats']['median']:.4g}")}
        for entry in raw["benchmarks"]
    ]
    return {
        "machine": {"processor": machine["cpu"].get("brand_raw"), **machine["sarcfar"]},
        "entries": entries,
    }


def _get_default_keys(entry):
    """A benchmark that names no table, such as one of training, is kept under its own name."""
    if "table" in entry["extra_info"]:
        return {}
    return {
        "table": "training" if "images_per_s" in entry["extra_info"] else "other",
        "case": entry["name"],
        "tool": "sarcfar",
    }


def merge_results(earlier, results):
    """`results`, with the earlier entries that they do not replace, if the hardware is the same."""
    hardware = [
        [run["machine"].get(key) for key in ("processor", "cuda")] for run in (earlier or results, results)
    ]
    if not earlier or hardware[0] != hardware[1]:
        return results
    entries = {
        tuple(entry.get(key) for key in ("table", "case", "tool", "column")): entry
        for entry in (*earlier["entries"], *results["entries"])
    }
    return results | {"entries": list(entries.values())}


def format_cell(entry, reference):
    if entry is None:
        return ""
    seconds = entry["seconds"]
    if "megabytes" in entry:
        return f"{entry['megabytes']:.0f} MB"
    if entry["table"] in RATE_TABLES:
        return f"{entry['pixels'] / seconds / 1e9:.{0 if entry['pixels'] > 1e10 * seconds else 1}f} Gpx/s"
    if entry["table"] == "gpu-headline" and entry["tool"] == "sarcfar":
        return f"{format_time(seconds)}, {entry['pixels'] / seconds / 1e9:.0f} Gpx/s"
    if entry["table"] == "gpu-peaks":
        return f"{seconds * 1e6:,.0f} µs"
    if entry["table"] in PREDICTION_TABLES:
        return f"{entry['pixels'] / PREDICTION_IMAGE_PIXELS / seconds:,.0f} images/s"
    if "images_per_s" in entry:
        return f"{entry['images_per_s']:,.0f} images/s"
    return format_time(
        seconds, reference["seconds"] if entry["table"] in RATIO_TABLES and entry is not reference else None
    )


def format_markdown_table(header, rows):
    """A table whose rows start with their name."""
    lines = [f"| | {' | '.join(header)} |", "|---|" + "---:|" * len(header)]
    return "\n".join([*lines, *(f"| {' | '.join(row)} |" for row in rows)])


def format_matrix(entries):
    """A table whose cells each hold sarcfar's time and its baseline's ratio."""
    seconds = {(e["case"], e["column"], e["tool"] == "sarcfar"): e["seconds"] for e in entries}
    cases, columns = (list(dict.fromkeys(e[key] for e in entries)) for key in ("case", "column"))

    def format_pair(*key):
        sarcfar_seconds, baseline_seconds = seconds.get((*key, True)), seconds.get((*key, False))
        return (
            f"{sarcfar_seconds * 1e3:.3g} ({baseline_seconds / sarcfar_seconds:.1f}×)"
            if sarcfar_seconds and baseline_seconds
            else ""
        )

    rows = [[case, *(format_pair(case, column) for column in columns)] for case in cases]
    return format_markdown_table([f"`{column}`" for column in columns], rows)


def format_table(entries):
    if "column" in entries[0]:
        return format_matrix(entries)
    # Ratios refer to a row's first entry, and baselines may come from a stage that is merged earlier.
    entries = sorted(entries, key=lambda entry: entry["tool"] != "sarcfar")
    tools, rows = list(dict.fromkeys(entry["tool"] for entry in entries)), []
    for case in dict.fromkeys(entry["case"] for entry in entries):
        row = {entry["tool"]: entry for entry in entries if entry["case"] == case}
        reference = next(iter(row.values()))
        rows.append([case, *(format_cell(row.get(tool), reference) for tool in tools)])
    return format_markdown_table(tools, rows)


def render_blocks(name, results):
    """The Markdown for each ``<!-- name -->`` marker that these results fill."""
    description = ", ".join(
        f"{key} {value}" for key, value in results["machine"].items() if value != "not installed"
    )
    entries = results["entries"]
    tables = dict.fromkeys(entry["table"] for entry in entries if entry["table"] != "other")
    return {f"{name}-machine": f"Measured with: {description}."} | {
        title: format_table([entry for entry in entries if entry["table"] == title]) for title in tables
    }


def fill_page(page, blocks):
    for name, text in blocks.items():
        page = re.sub(
            rf"(<!-- {name} -->\n).*?(<!-- end -->)", lambda m, t=text: f"{m[1]}{t}\n{m[2]}", page, flags=re.S
        )
    return page


def write_plot(stored):
    from matplotlib.figure import Figure

    panels = [
        ("cpu", "mcfar", ["sarcfar", "OpenCV", "SciPy"]),
        ("gpu", "gpu-mcfar", ["sarcfar", "torch + kornia", "cupyx"]),
    ]
    measured = {entry["table"] for results in stored.values() for entry in results["entries"]}
    panels = [panel for panel in panels if panel[1] in measured]
    figure = Figure(figsize=(6 * len(panels), 3.6), layout="constrained")
    for axes, (name, title, tools) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True
    ):
        entries = [
            e for e in stored[name]["entries"] if e["table"] == title and e["case"].startswith("uint8")
        ]
        cases = list(dict.fromkeys(entry["case"] for entry in entries))
        for index, (tool, color) in enumerate(zip(tools, ["#0b6e99", "#999999", "#cccccc"], strict=True)):
            tool_entries = [entry for entry in entries if entry["tool"] == tool]
            positions = [cases.index(entry["case"]) + 0.27 * (index - 1) for entry in tool_entries]
            bars = axes.bar(
                positions,
                [e["pixels"] / e["seconds"] / 1e9 for e in tool_entries],
                0.27,
                label=tool,
                color=color,
            )
            axes.bar_label(bars, fmt=lambda rate: f"{rate:.0f}" if rate >= 10 else f"{rate:.2g}", fontsize=8)
        machine = stored[name]["machine"]
        hardware = (
            machine["cuda"] if name == "gpu" else f"{machine['threads']} cores of {machine['processor']}"
        )
        axes.set_xticks(range(len(cases)), [case.removeprefix("uint8, ") for case in cases])
        axes.set(title=f"MCFAR on uint8, {hardware}", ylabel="Gpx/s")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="upper left")
    figure.savefig(PLOT, dpi=90)


def load_results():
    return {
        name: json.loads(path.read_text())
        for name in RESULT_NAMES
        if (path := RESULTS / f"{name}.json").exists()
    }


def main(arguments):
    for name, _, path in (argument.partition("=") for argument in arguments):
        if name not in RESULT_NAMES:
            raise SystemExit(__doc__)
        results = merge_results(load_results().get(name), summarize_run(json.loads(Path(path).read_text())))
        lines = ",\n  ".join(json.dumps(entry, ensure_ascii=False) for entry in results["entries"])
        RESULTS.mkdir(exist_ok=True)
        write_text(
            RESULTS / f"{name}.json",
            f'{{"machine": {json.dumps(results["machine"])},\n "entries": [\n  {lines}\n]}}\n',
        )
    stored, page = load_results(), PAGE.read_text()
    for name, results in stored.items():
        page = fill_page(page, render_blocks(name, results))
    PAGE.write_text(page)
    write_plot(stored)


if __name__ == "__main__":
    main(sys.argv[1:])
