"""Console output shared by both commands: one-line errors and warnings, and the progress bar."""

import atexit
import gc
import re
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from sarcfar import __version__
from sarcfar._base.errors import EXPECTED_ERRORS, NAMED_SETTING, format_error
from sarcfar._base.files import discard_outputs_and_exit

_INTERRUPT_TIMEOUT_SECONDS = 1.0
_SIGINT_EXIT_STATUS = 130


def print_line(text: str) -> None:
    """Print `text` as one line on standard output, replacing characters that cannot be encoded."""
    encoding = sys.stdout.encoding or "utf-8"
    print(_format_message(text).encode(encoding, "replace").decode(encoding))


def print_warning(text: str) -> None:
    """Print `text` as one line on standard error."""
    print(f"warning: {_format_message(text)}", file=sys.stderr)


def print_error(error: BaseException | str) -> None:
    """Print `error` as one line on standard error."""
    print(f"error: {_format_message(error)}", file=sys.stderr)


def _format_message(message: BaseException | str) -> str:
    """Return `message` on one line, with backticked setting names rewritten as options."""

    def to_option(setting: re.Match[str]) -> str:
        name, value = setting.groups()
        option = "--" + name.replace("_", "-")
        return f"{option} {value}" if value else option

    return NAMED_SETTING.sub(to_option, format_error(message))


def create_app(description: str) -> typer.Typer:
    """Create a Typer application with subcommands, for `run_app`."""
    app = typer.Typer(
        help=description,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )

    @app.callback()
    def parse_common_options(
        version: Annotated[
            bool, typer.Option("--version", callback=_show_version, help="Show the version.")
        ] = False,
    ) -> None:
        pass

    return app


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"sarcfar {__version__}")
        raise typer.Exit


def run_app(app: Callable[[], object]) -> None:
    """Call `app`; print each warning as one line, and an expected error as one line with status 1."""
    # Numba, SciPy and torch create a million objects that live until exit. Garbage collection during their
    # import, and again at exit, would add a third to the run time of a short command.
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    with warnings.catch_warnings():
        warnings.showwarning = lambda text, *_: print_warning(str(text))
        try:
            app()
        except EXPECTED_ERRORS as error:
            print_error(error)
            raise SystemExit(1) from None
        finally:
            gc.set_threshold(*thresholds)
            gc.unfreeze()


def freeze_loaded_objects() -> None:
    """Exclude all objects allocated so far from garbage collection; they live until exit."""
    gc.freeze()


@contextmanager
def enforce_interrupt_timeout() -> Iterator[None]:
    """Within the block, SIGINT ends the process in one second, even if a thread is in a long kernel."""

    def handle_sigint(*_: object) -> None:
        deadline = threading.Timer(_INTERRUPT_TIMEOUT_SECONDS, _force_exit)
        deadline.daemon = True
        deadline.start()
        raise KeyboardInterrupt

    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, handle_sigint)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _force_exit() -> None:
    try:
        sys.stdout.flush()
    finally:
        discard_outputs_and_exit(_SIGINT_EXIT_STATUS)


@contextmanager
def show_progress_bar(description: str) -> Iterator[Callable[..., None]]:
    """Yield ``update(completed, total, description=...)`` for a bar on stderr, if that is a terminal."""
    if not sys.stderr.isatty():
        yield lambda *progress: None
        return
    from rich.console import Console
    from rich.progress import Progress

    settings = {"transient": True, "redirect_stdout": sys.stdout.isatty(), "speed_estimate_period": 600}
    bar = Progress(console=Console(stderr=True), **settings)  # type: ignore[arg-type]
    task = bar.add_task(description, total=None)

    def update_progress(completed: float, total: float, description: str = description) -> None:
        bar.start()  # deferred: in multi-process training only rank 0 reports progress
        bar.update(task, completed=completed, total=total, description=description)

    try:
        yield update_progress
    finally:
        bar.stop()
