"""How names from the user's program appear in results and errors. All go through here, so they can be withheld."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from nsys_diagnose.model.errors import DiagnoseError

MAX_LABEL_CHARS = 100  # of a name inside a sentence or a table cell
REDACTED = "(redacted)"
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""  # as `repr` writes it


def clipped(name: str) -> str:
    return name if len(name) <= MAX_LABEL_CHARS else name[: MAX_LABEL_CHARS - 1] + "\u2026"


class Names:
    """With `redact`, each distinct name becomes its kind and a number. A hash would let a reader test guesses."""

    def __init__(self, redact: bool) -> None:
        self.redact = redact
        self._numbers: defaultdict[str, dict[str, int]] = defaultdict(dict)

    def of(self, kind: str, name: str) -> str:
        if not self.redact:
            return clipped(name)
        numbers = self._numbers[kind]
        return f"{kind} {numbers.setdefault(name, len(numbers) + 1)}"

    def range(self, name: str) -> str:
        return self.of("range", name)

    def call(self, name: str) -> str:
        """The names of CUDA, OS and MPI calls are public, but the profiler's `dlopen(FILE)` names a file."""
        return clipped(name.partition("(")[0] if self.redact else name)


def _without_names(message: str, files: Mapping[str, str]) -> str:
    paths = [rf"{re.escape(path)}(?!\w)" for path in sorted(filter(None, files), key=len, reverse=True)]
    # In one pass, because a path can hold quotes, and a quotation a path.
    private = "|".join([*paths, rf"\({_QUOTED}\)", rf"{_QUOTED}(?:, {_QUOTED})*"])
    message = re.sub(rf"(?<!\w)(?:{private})", lambda match: files.get(match[0], REDACTED), message)
    return f"{message}; run without --redact to see the names" if REDACTED in message else message


@contextmanager
def redacted_errors(redact: bool, files: Mapping[str, str]) -> Iterator[None]:
    """With `redact`, an error that leaves the block loses all that it quotes. `files` has a label for each path."""
    try:
        yield
    except DiagnoseError as error:
        if not redact:
            raise
        error.args = (_without_names(str(error), files),)
        # A traceback would print the causes' own messages. Their kind still tells a batch whether to try again.
        passing = (kind() for kind in (OSError, MemoryError) if isinstance(error.__cause__, kind))
        error.__cause__, error.__context__ = next(passing, None), None
        raise
