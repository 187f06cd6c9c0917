"""Exception types for invalid input, and their formatting as single-line messages."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

from sarcfar._base.extras import MissingExtraError

EXPECTED_ERRORS = (ValueError, OSError, MemoryError, MissingExtraError)
"""Raised by invalid input or a missing dependency. Any other exception is a bug and keeps its traceback."""

NAMED_SETTING = re.compile(r"`([a-z][a-z0-9_]*)(?:=([^`]+))?`")
"""Matches a setting in a message: a keyword in backticks, with or without a value."""


class SettingError(ValueError):
    """A setting is invalid, or is required to read the input and is missing.

    The message names the keyword in backticks, as in "pass `pixel_size`" or "pass `land=none`". The command
    lines print that as their option: "pass --pixel-size", "pass --land none". Notes may do the same.
    """


@contextmanager
def prefix_errors(path: str | PathLike[str]) -> Iterator[None]:
    """Prefix the message of each `ValueError` raised in the block with `path`, once and unresolved."""
    try:
        yield
    except ValueError as error:
        reason = str(error)
        for name in (path, Path(path).absolute(), Path(path).resolve()):
            reason = reason.removeprefix(f"{name}: ")
        error_type = SettingError if isinstance(error, SettingError) else ValueError
        raise error_type(f"{path}: {reason}") from None


def format_error(error: BaseException | str) -> str:
    """Return the message of `error` on one line, free of terminal control characters."""
    if isinstance(error, OSError) and error.filename is not None and error.strerror:
        text = f"{error.filename}: {error.strerror.lower()}"
    elif isinstance(error, MemoryError):
        text = f"out of memory. {error}"
    else:
        text = str(error) or type(error).__name__
    text = " ".join(text.split())
    return text if text.isprintable() else "".join(c if c.isprintable() else "?" for c in text)


def format_count(count: int, noun: str) -> str:
    """Format `count` and `noun`, as in "1 ship" or "2 ships"."""
    return f"{count} {noun}{'s' * (count != 1)}"


def format_path_error(path: object, error: BaseException | str) -> str:
    """Return `error` as one line that starts with `path`."""
    start = format_error(f"{path}:")
    return f"{start} {format_error(error).removeprefix(start).lstrip()}"
