"""Imports of optional dependencies, with install instructions on failure."""

import importlib
from types import ModuleType


class MissingExtraError(ImportError):
    """An optional dependency is not installed."""


def format_install_hint(extra: str) -> str:
    """Return the install instructions for `extra`."""
    return f"run pip install 'sarcfar[{extra}]', or in the sarcfar checkout: pip install '.[{extra}]'"


def require_module(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise `MissingExtraError` with the install command for `extra`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(f"{error.name} is not installed; {format_install_hint(extra)}") from None


def require_cupy() -> ModuleType:
    """Import CuPy, or raise `MissingExtraError` with the install commands."""
    try:
        return require_module("cupy", "cuda13")
    except MissingExtraError as error:
        raise MissingExtraError(f"{error} (for CUDA 12, the extra is cuda12)") from None
