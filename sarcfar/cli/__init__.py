"""The `sarcfar` command."""

from sarcfar.cli.commands import main

__all__ = ["main"]
