"""Turn compressed files and Nsight Systems reports into plain files, in a folder that is removed afterwards."""

import gzip
import lzma
import os
import shlex
import shutil
import subprocess
import tempfile
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pyarrow as pa

from nsys_diagnose.model.errors import InputError
from nsys_diagnose.readers.formats import EXPORT, SNIFF_BYTES, Format

MAX_UNPACKED_BYTES = 64 << 30  # several times the largest trace that fits in a workstation's memory
BLOCK_BYTES = 4 << 20

_DAMAGE = (OSError, EOFError, lzma.LZMAError, zlib.error, pa.ArrowException)

CODECS: dict[Format, Callable[[Any], Any]] = {
    Format.GZIP: gzip.open,
    Format.XZ: lzma.open,
    Format.ZSTD: lambda file: pa.CompressedInputStream(file, "zstd"),
}


def _folder(scratch: ExitStack) -> Path:
    return Path(scratch.enter_context(tempfile.TemporaryDirectory(prefix="nsys-diagnose-", ignore_cleanup_errors=True)))


def head_of(path: Path, kind: Format) -> bytes:
    """The first bytes of a compressed file's content; none if it is damaged, which unpacking will report."""
    try:
        with path.open("rb") as packed, CODECS[kind](packed) as source:
            return bytes(source.read(SNIFF_BYTES))
    except _DAMAGE:
        return b""


def decompress(path: Path, kind: Format, scratch: ExitStack) -> Path:
    target = _folder(scratch) / "unpacked"
    with path.open("rb") as packed, CODECS[kind](packed) as source, target.open("wb", buffering=0) as file:
        while True:
            try:
                block = source.read(BLOCK_BYTES)
            except _DAMAGE as error:
                raise InputError(f"{path} is truncated or damaged ({error}); copy it again") from error
            if not block:
                return target
            if file.tell() > MAX_UNPACKED_BYTES:
                part = f"export a part with: {EXPORT} --times START/END"
                raise InputError(f"{path} unpacks to over {MAX_UNPACKED_BYTES >> 30} GiB; {part}")
            try:
                if file.write(block) != len(block):
                    raise OSError("the disk is full")
            except OSError as error:
                raise InputError(
                    f"no room to unpack {path} in {tempfile.gettempdir()}; set TMPDIR to a larger disk"
                ) from error


def export_report(path: Path, shown: Path, scratch: ExitStack) -> Path:
    """Through the user's own `nsys`: the report format is not public."""
    by_hand = f"{EXPORT} {shlex.quote(shown.name)}"
    if not (nsys := shutil.which(os.environ.get("NSYS", "nsys"))):
        raise InputError(
            f"{shown} is a report, which needs nsys: put it on PATH, set NSYS to it, or elsewhere run: {by_hand}"
        )
    folder = _folder(scratch)
    # nsys goes by the extension, and rewrites an old report beside itself: it gets a copy, under a name of ours.
    report = shutil.copyfile(path, folder / f"report.{'qdrep' if '.qdrep' in shown.suffixes else 'nsys-rep'}")
    target, said = folder / "report.sqlite", ""
    for extra in (["--include-json=true"], []):  # Python samples need the option, and old versions lack it
        command = [nsys, "export", "--type=sqlite", "--force-overwrite=true", *extra, f"--output={target}", str(report)]
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", check=False
        )
        if done.returncode == 0 and target.is_file():
            return target
        said = " ".join(f"{done.stderr} {done.stdout}".replace(str(report), shown.name).split())
    if "version" in said.lower():
        raise InputError(
            f"this nsys is too old for {shown}; install a newer one, or where it was recorded run: {by_hand}"
        )
    raise InputError(f"nsys could not export {shown} ({said[:200]!r}); check that the file is whole")
