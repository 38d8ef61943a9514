"""Text files in whatever encoding a shell, an editor or a spreadsheet gave them."""

import codecs
from contextlib import suppress

import chardet

# What shells, editors and spreadsheets save. Given every encoding, a guess from one accented letter is often wrong.
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_CHECKED_BYTES = 1 << 20


def decode(data: bytes) -> str:
    """Never fails: `data` may be binary, or the head of a file that is cut in mid-character.

    One encoding serves the whole file. Without a byte-order mark, UTF-16 that starts with few letters can be misjudged.
    """
    guess = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=ENCODINGS, no_match_encoding="utf-8")
    return data.decode(guess["encoding"] or "utf-8", errors="replace")


def as_utf8(data: bytes) -> bytes:
    """`data` itself if it is in UTF-8, which spares a large file the guess and two copies."""
    check = codecs.getincrementaldecoder("utf-8")()
    if b"\0" not in data:  # UTF-16 of plain letters is valid UTF-8 too
        with suppress(UnicodeDecodeError):
            for start in range(0, len(data), _CHECKED_BYTES):
                check.decode(data[start : start + _CHECKED_BYTES], final=start + _CHECKED_BYTES >= len(data))
            return data.removeprefix(codecs.BOM_UTF8)
    return decode(data).encode(errors="replace")
