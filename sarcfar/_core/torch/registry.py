"""The functions that are also torch operators: `tracing` registers them, and `operators` defines them."""

from collections.abc import Callable

from sarcfar._base.arrays import Array

FUNCTIONS: dict[str, Callable[..., Array]] = {}
"""The undecorated functions, by name."""
