"""Tell file formats apart by their first bytes, never by their names."""

import re
from enum import Enum
from pathlib import Path

from nsys_diagnose.model.errors import InputError
from nsys_diagnose.readers.text import decode

HEAD_BYTES = 4096
SNIFF_BYTES = 256 * 1024  # program output can precede an ncu table by hundreds of lines


class Format(Enum):
    SQLITE = "an SQLite database"
    PARQUET = "a Parquet export"
    NSYS_REPORT = "an Nsight Systems report"
    NCU_REPORT = "an Nsight Compute report"
    GZIP = "a gzip file"
    XZ = "an xz file"
    ZSTD = "a zstd file"
    ARCHIVE = "an archive of files"
    JSON = "a JSON file"
    TEXT = "text"


MAGIC = {
    b"SQLite format 3\0": Format.SQLITE,
    b"NVIDIA Tegra Profiler Report": Format.NSYS_REPORT,  # .nsys-rep and .qdrep keep the tool's first name
    b"NVR\0": Format.NCU_REPORT,
    b"\x1f\x8b": Format.GZIP,
    b"\xfd7zXZ\0": Format.XZ,
    b"\x28\xb5\x2f\xfd": Format.ZSTD,
    b"PK\x03\x04": Format.ARCHIVE,
}
_NCU_TEXT = re.compile(r'^"?(ID|Process ID)"?[,;\t].*Kernel Name|^ID,\d+\s*$|^==PROF==', re.M)
_TAR_MAGIC = slice(257, 262)


def is_parquet_export(path: Path) -> bool:
    return (path / "StringIds.parquet").is_file()


def is_ncu_text(head: bytes) -> bool:
    return bool(_NCU_TEXT.search(decode(head)))


def is_json(head: bytes) -> bool:
    """Whether this begins a JSON object, and not a line of JSON that a profiled program printed before its CSV."""
    text = decode(head).lstrip()
    return text.startswith("{") and ('"schema_version"' in text or bool(re.match(r'\{\s*\n\s*"', text)))


def format_of(path: Path, shown: Path | None = None) -> Format:
    """Anything unknown is TEXT, which the CSV reader will then take or refuse."""
    shown = shown or path
    if path.is_dir():
        if is_parquet_export(path):
            return Format.PARQUET
        raise InputError(f"{shown} is a folder, and not a Parquet export; give a file, or use: nsys-diagnose batch")
    if not path.exists():
        raise InputError(f"{shown} does not exist; check the path")
    if not path.is_file():
        raise InputError(f"{shown} is not a regular file; save the export to disk first")
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
    if not head:
        raise InputError(f"{shown} is empty; the export or the copy did not finish, so make it again")
    if head[_TAR_MAGIC] == b"ustar":
        return Format.ARCHIVE
    if head.startswith(b"PAR1"):
        raise InputError(f"{shown} is a single Parquet table; give the export's whole folder")
    if is_json(head):
        return Format.JSON
    return next((kind for magic, kind in MAGIC.items() if head.startswith(magic)), Format.TEXT)
