"""Split lines of CSV into cells, such that a stray quote in program output cannot swallow the rows after it."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import polars as pl

BLOCK_BYTES = 4 << 20  # the cells of a block take several times this, and only a few columns of them are kept


def cells_of(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    except csv.Error:
        return []


def key_of(heading: str) -> str:
    return re.sub(r"[\s_]+", " ", heading.strip('\ufeff" ')).lower()


@dataclass(frozen=True)
class Lines:
    """Whole lines of a file in UTF-8, which end in a line feed alone."""

    data: bytes
    start: int
    end: int

    @property
    def content(self) -> bytes:
        return self.data[self.start : self.end]

    @property
    def count(self) -> int:
        """numpy counts several times as fast as `bytes.count`, and lets other threads run."""
        all_but_last = np.frombuffer(self.data, np.uint8)[self.start : self.end - 1]
        return int(np.count_nonzero(all_but_last == ord("\n"))) + 1

    def as_text(self) -> pl.Series:
        """One string, which polars searches several times as fast as Python does."""
        return pl.Series("text", [self.content]).cast(pl.String)

    def texts(self) -> list[str]:
        return self.content.removesuffix(b"\n").decode().split("\n")

    def blocks(self) -> Iterator["Lines"]:
        start = self.start
        while start < self.end:
            end = self.data.find(b"\n", start + BLOCK_BYTES, self.end) + 1 or self.end
            yield Lines(self.data, start, end)
            start = end

    def frame(self, delimiter: str, width: int, wanted: dict[str, int]) -> pl.DataFrame:
        """A row for each line, with the `wanted` of its `width` cells. They may have spaces around them, or be null."""
        content, header = self.content, delimiter.join(map(str, range(width))) + "\n"
        # polars takes no space before an opening quote, and reads on past the end of a line whose quote is not closed.
        if not content.startswith(b" ") and not self.as_text().str.contains(f'{delimiter} "', literal=True).item():
            with suppress(pl.exceptions.PolarsError):
                frame = pl.read_csv(
                    header.encode() + content,
                    separator=delimiter,
                    columns=sorted(wanted.values()),
                    infer_schema=False,
                    truncate_ragged_lines=True,
                )
                if frame.height == self.count:
                    return pl.DataFrame({key: frame[str(place)] for key, place in wanted.items()})
        rows = [cells_of(line, delimiter) + [None] * width for line in self.texts()]
        columns = {key: [cells[place] for cells in rows] for key, place in wanted.items()}
        return pl.DataFrame(columns, dict.fromkeys(wanted, pl.String))
