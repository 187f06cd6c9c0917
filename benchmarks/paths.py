"""Locations in the checkout, for benchmark modules at any depth."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"
