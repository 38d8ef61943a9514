"""What the commands share: errors as one line, progress, and paths."""

import io
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from nsys_diagnose.model.errors import DiagnoseError

if TYPE_CHECKING:
    from rich.console import Console

EXIT_FAILED, EXIT_UNUSABLE, EXIT_BUG, EXIT_INTERRUPTED = 1, 2, 70, 130
_NO_MEMORY = "Error: out of memory; allow more, or choose a part of the trace with --window START:END"
HELP_FLAGS = {"help_option_names": ["-h", "--help"]}
SLOW_S = 2.0  # in a log, progress is only noise until the work has taken this long
PATH = click.Path(path_type=Path, readable=False)


@contextmanager
def plain_errors() -> Iterator[None]:
    """A user's mistake is one line and exit status 2. A kill is handled like Ctrl-C, so that files are cleaned up."""
    endings = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    previous = {
        ending: signal.signal(ending, signal.default_int_handler)
        for ending in endings
        if signal.getsignal(ending) != signal.SIG_IGN  # as under nohup
    }
    try:
        yield
    except DiagnoseError as error:
        click.echo(f"Error: {printable(str(error))}", err=True)
        sys.exit(EXIT_UNUSABLE)
    except KeyboardInterrupt:
        with suppress(OSError):  # after a hang-up there is no terminal
            click.echo("Interrupted.", err=True)
        sys.exit(EXIT_INTERRUPTED)
    except (SystemExit, click.ClickException):
        raise
    except BaseException as error:  # noqa: BLE001 - the edge of the program, and polars' panics are not Exceptions
        if isinstance(error, MemoryError) or str(error) == "can't start new thread":
            click.echo(_NO_MEMORY, err=True)
            sys.exit(EXIT_UNUSABLE)
        # Python's own status would be 1, which a CI job takes for a failed gate.
        traceback.print_exc()
        sys.exit(EXIT_BUG)
    finally:
        for ending, handler in previous.items():
            signal.signal(ending, handler)


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else "?" for char in text)


@contextmanager
def summary(label: str, path: Path) -> Iterator["Console"]:
    """Print on the console, then the path. The work is done by now, so a closed pipe is no failure."""
    from rich.console import Console

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a legacy code page lacks some of our symbols
    console = Console(highlight=False, emoji=False, width=None if sys.stdout.isatty() else 200)
    with console.capture() as captured:
        yield console
        if not discarded(path):
            console.print(f"{label}: {printable(str(path))}", markup=False, soft_wrap=True)
    try:
        click.echo(captured.get(), nl=False)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python tries again as it exits


def discarded(path: Path) -> bool:
    return path == Path(os.devnull)


@contextmanager
def progress(quiet: bool) -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal; elsewhere a line every few seconds."""
    began_s = time.monotonic()

    def log(stage: str) -> None:
        nonlocal began_s
        if not quiet and time.monotonic() - began_s > SLOW_S:
            click.echo(f"{stage}...", err=True)
            began_s = time.monotonic()

    if quiet or not sys.stderr.isatty():
        yield log
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status("Starting") as status:
        yield lambda stage: status.update(Text(stage))
