"""Recognise input files by their content."""

import hashlib
from pathlib import Path

from nsys_diagnose.errors import InputError
from nsys_diagnose.readers.sqlite_file import MAGIC

TRACE = "trace"
HEAD_BYTES = 4096
_REPORT_MAGIC = b"NVIDIA Tegra Profiler Report"  # .nsys-rep and .qdrep files still begin with the tool's first name


def shown_name(path: Path) -> str:
    """A file's name as valid, printable text, without the folders that may name a user."""
    name = path.name.encode(errors="replace").decode()
    return "".join(char if char.isprintable() else "?" for char in name)


def kind_of(path: Path) -> str:
    if path.is_dir():
        raise InputError(f"{path} is a folder; give the .sqlite file that nsys export wrote")
    if not path.exists():
        raise InputError(f"{path} does not exist; check the path")
    if not path.is_file():
        raise InputError(f"{path} is not a regular file; save the export to disk first")
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
    if not head:
        raise InputError(f"{path} is empty; the export or the copy did not finish, so make it again")
    if head.startswith(MAGIC):
        return TRACE
    if head.startswith(_REPORT_MAGIC):
        raise InputError(f"{path} is a report, not an export; run: nsys export --type sqlite {path.name}")
    raise InputError(f"{path} is not an SQLite file; make one with: nsys export --type sqlite REPORT.nsys-rep")


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
