"""The options, the job and the messages that both commands share."""

from sarcfar.cli import console
from sarcfar.cli.options import SearchArguments, add_search_options
from sarcfar.cli.scenes import run_search

__all__ = ["SearchArguments", "add_search_options", "console", "run_search"]
