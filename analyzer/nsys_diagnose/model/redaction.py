"""How names from the user's program appear in a result. Every such name goes through here, so it can be withheld."""

from collections import defaultdict

MAX_LABEL_CHARS = 100  # of a name inside a sentence or a table cell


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
