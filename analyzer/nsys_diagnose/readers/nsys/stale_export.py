"""Tell whether an export is of an earlier capture than the report that lies beside it."""

import re
from pathlib import Path

from nsys_diagnose.readers.nsys.export import SETTING
from nsys_diagnose.readers.tables import Tables

HEAD_BYTES = 1 << 20  # a report begins with its session's settings, of which only the environment can be long
_SESSION_ID = re.compile(rb"\$([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})")  # `$` is the length, 36


def is_stale(export: Tables) -> bool:
    """By the session's id, since copying changes the times of files. False if either file has none."""
    report = Path(re.sub(r"(\.sqlite3?(\.(gz|xz|zst))?|_pqtdir)$", ".nsys-rep", str(export.path)))
    try:
        if report == export.path or not report.is_file():
            return False
        with report.open("rb") as file:
            reported = _SESSION_ID.findall(file.read(HEAD_BYTES))
    except OSError:
        return False
    settings = export.read("META_DATA_CAPTURE", SETTING)
    exported = settings.filter(name="PROFILING_SESSION_UUID")["value"].drop_nulls()
    ids = _SESSION_ID.findall("".join(f"${text}" for text in exported).encode())
    return bool(reported and ids) and not set(ids) & set(reported)
