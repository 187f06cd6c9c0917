"""The docs' tables against the stored results."""

import pytest

from benchmarks import report


def test_docs_contain_the_stored_results():
    page, stored = report.PAGE.read_text(), report.load_results()
    assert stored
    for name, results in stored.items():
        assert all(text in page for text in report.render_blocks(name, results).values())


def test_gpu_results_are_rendered_into_the_page():
    entries = [
        {"table": "gpu-mcfar", "case": "chip", "tool": "sarcfar", "pixels": 10**6, "seconds": 1e-4},
        {"table": "gpu-mcfar", "case": "chip", "tool": "cupyx", "pixels": 10**6, "seconds": 7e-4},
        {"table": "gpu-throughput", "case": "batch", "tool": "no mask", "pixels": 10**9, "seconds": 0.05},
    ]
    results = {"machine": {"cuda": "a test device"}, "entries": entries}
    page = report.fill_page(report.PAGE.read_text(), report.render_blocks("gpu", results))
    for line in ("| chip | 0.1 ms | 0.7 ms (7.0×) |", "| batch | 20 Gpx/s |", "cuda a test device"):
        assert line in page


def test_merge_keeps_unmeasured_entries_only_on_the_same_hardware():
    def summarize_benchmarks(cuda, *benchmarks):
        entries = [{"name": name, "extra_info": info, "stats": {"median": 0.5}} for name, info in benchmarks]
        return report.summarize_run(
            {"machine_info": {"cpu": {}, "sarcfar": {"cuda": cuda}}, "benchmarks": entries}
        )

    chip = {"table": "gpu-mcfar", "case": "chip", "tool": "sarcfar"}
    first = summarize_benchmarks("one", ("mcfar", chip | {"pixels": 1}), ("step", {"images_per_s": 5000}))
    merged = report.merge_results(first, summarize_benchmarks("one", ("mcfar", chip | {"pixels": 2})))
    assert [entry.get("pixels") for entry in merged["entries"]] == [2, None]
    assert "| step | 5,000 images/s |" in report.render_blocks("gpu", merged)["training"]
    assert len(report.merge_results(first, summarize_benchmarks("another", ("mcfar", chip)))["entries"]) == 1


@pytest.mark.parametrize(
    ("table", "tools", "expected"),
    [
        ("gpu-headline", ["torch.compile", "sarcfar"], "0.2 ms, 328 Gpx/s | 2 ms (10.0×)"),
        ("gpu-peaks", ["CPU", "CuPy"], "2,000 µs | 200 µs"),
        ("gpu-detect", ["CuPy", "CPU"], "2 ms | 0.2 ms (0.1×)"),
        ("gpu-predict", ["NumPy", "tensor"], "500,000 images/s | 5,000,000 images/s"),
    ],
)
def test_headline_tables_use_the_unit_of_their_target(table, tools, expected):
    entries = [
        {"table": table, "case": "case", "tool": tool, "pixels": 1000 * 256**2, "seconds": seconds}
        for tool, seconds in zip(tools, (2e-3, 2e-4), strict=True)
    ]
    assert report.format_table(entries).endswith(f"| case | {expected} |")
