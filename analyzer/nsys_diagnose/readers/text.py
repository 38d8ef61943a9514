"""Text files in whatever encoding a shell, an editor or a spreadsheet gave them."""

import chardet

# What shells, editors and spreadsheets save. Given every encoding, a guess from one accented letter is often wrong.
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")


def decode(data: bytes) -> str:
    """Never fails: `data` may be binary, or the head of a file that is cut in mid-character.

    One encoding serves the whole file. Without a byte-order mark, UTF-16 that starts with few letters can be misjudged.
    """
    guess = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=ENCODINGS, no_match_encoding="utf-8")
    return data.decode(guess["encoding"] or "utf-8", errors="replace")
