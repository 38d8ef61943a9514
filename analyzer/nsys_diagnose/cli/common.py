"""What the commands share: errors as one line, progress, and paths."""

import io
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from nsys_diagnose.errors import DiagnoseError

if TYPE_CHECKING:
    from rich.console import Console

EXIT_FAILED, EXIT_UNUSABLE, EXIT_INTERRUPTED = 1, 2, 130
HELP_FLAGS = {"help_option_names": ["-h", "--help"]}
SLOW_S = 2.0  # in a log, progress is only noise until the work has taken this long
PATH = click.Path(path_type=Path, readable=False)


@contextmanager
def plain_errors() -> Iterator[None]:
    """A user's mistake is one line and exit status 2. A kill is handled like Ctrl-C, so that files are cleaned up."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except DiagnoseError as error:
        click.echo(f"Error: {printable(str(error))}", err=True)
        sys.exit(EXIT_UNUSABLE)
    except MemoryError:
        click.echo("Error: out of memory; choose a part of the trace with --window START:END", err=True)
        sys.exit(EXIT_UNUSABLE)
    except KeyboardInterrupt:
        click.echo("Interrupted.", err=True)
        sys.exit(EXIT_INTERRUPTED)
    finally:
        signal.signal(signal.SIGTERM, previous)


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else "?" for char in text)


def print_path(label: str, path: Path) -> None:
    console().print(f"{label}: {printable(str(path))}", markup=False, soft_wrap=True)


def console() -> "Console":
    from rich.console import Console

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a legacy code page lacks some of our symbols
    return Console(highlight=False, emoji=False, width=None if sys.stdout.isatty() else 200)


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
