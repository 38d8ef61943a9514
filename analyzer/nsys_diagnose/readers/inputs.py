"""Recognise input files by their content, and read each with its reader."""

import hashlib
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from nsys_diagnose.core import units
from nsys_diagnose.core.text import printable
from nsys_diagnose.model.errors import InputError
from nsys_diagnose.model.profile import Profile
from nsys_diagnose.model.result import DataWarning, Input
from nsys_diagnose.model.trace import Trace
from nsys_diagnose.readers import unpack
from nsys_diagnose.readers.formats import EXPORT, EXPORT_AGAIN, Format, files_of, format_of, reading
from nsys_diagnose.readers.kineto.trace import read_kineto
from nsys_diagnose.readers.ncu.csv_file import read_csv
from nsys_diagnose.readers.ncu.launches import read_report
from nsys_diagnose.readers.ncu.profiles import to_profiles
from nsys_diagnose.readers.nsys.capture import is_stale
from nsys_diagnose.readers.nsys.parquet_folder import ParquetFolder
from nsys_diagnose.readers.nsys.trace import read_trace
from nsys_diagnose.readers.sqlite.file import SqliteFile
from nsys_diagnose.readers.tables import Tables

# tensorboard_trace_handler names its files HOST_PID.TIME.pt.trace.json.
_HOST_IN_NAME = re.compile(r"^(?!rank_).+(?=_\d+\.\d{13,}\.pt\.trace\.json)")
_STALE_EXPORT = DataWarning(
    code="stale_export",
    message="The .nsys-rep of the same name beside the export is of another capture, so this may be an earlier run. "
    f"To diagnose that capture, {EXPORT_AGAIN}",
)


@dataclass
class LoadedInputs:
    """All that was read, apart from the traces."""

    inputs: list[Input] = field(default_factory=list)
    profiles: list[Profile] = field(default_factory=list)
    warnings: list[DataWarning] = field(default_factory=list)

    @property
    def trace_names(self) -> list[str]:
        return [source.name for source in self.inputs if source.kind == "trace"]


class ReadFile(NamedTuple):
    source: Input
    trace: Trace | None
    profiles: list[Profile]
    warnings: list[DataWarning]


Reader = Callable[[Sequence[Path], ExitStack], Iterator[ReadFile]]
"""Gives the files in their order."""


def shown_name(path: Path) -> str:
    """A file's name as valid, printable text, without the folders that may name a user, or the name of a host."""
    return printable(_HOST_IN_NAME.sub("worker", path.name or path.resolve().name))


@contextmanager
def _unchanging(path: Path) -> Iterator[None]:
    """A file that is being written can read as damaged, or as a shorter run."""

    def stamps() -> list[tuple[int, int]]:
        return [(status.st_size, status.st_mtime_ns) for status in map(Path.stat, files_of(path))]

    def check() -> None:
        if stamps() != before:
            raise InputError(f"{path} changed while it was read; wait until it is written") from BlockingIOError()

    before = stamps()
    try:
        yield
    except InputError:
        check()
        raise
    check()


def _fingerprint(path: Path, abandoned: threading.Event) -> tuple[int, str]:
    """Size and SHA-256: of a file, or of a folder's tables one after another in name order."""
    digest, size_bytes = hashlib.sha256(), 0
    for part in files_of(path):
        with part.open("rb") as file:
            while not abandoned.is_set() and (block := file.read(unpack.BLOCK_BYTES)):
                digest.update(block)
            size_bytes += file.tell()
    return size_bytes, digest.hexdigest()


def _plain(path: Path, scratch: ExitStack) -> tuple[Path, Format]:
    plain = unpack.plain_file(path, scratch)
    kind = format_of(plain, shown=path)
    return (unpack.export_report(plain, path, scratch), Format.SQLITE) if kind == Format.NSYS_REPORT else (plain, kind)


def _tables(plain: Path, kind: Format, path: Path) -> Tables:
    return SqliteFile(plain, path) if kind == Format.SQLITE else ParquetFolder(plain)


def open_tables(path: Path, scratch: ExitStack) -> Tables:
    """Of an Nsight Systems export or report that has been read before."""
    with reading(path):
        return _tables(*_plain(path, scratch), path)


def _content(path: Path, scratch: ExitStack) -> tuple[Trace | None, list[Profile], list[DataWarning]]:
    plain, kind = _plain(path, scratch)
    if kind in (Format.SQLITE, Format.PARQUET):
        tables = _tables(plain, kind, path)
        return read_trace(tables), [], [_STALE_EXPORT] * is_stale(tables)
    if kind == Format.JSON:
        return read_kineto(plain, path), [], []
    if kind == Format.RESULT:
        raise InputError(
            f"{path} is {kind.value}, not a profile; give its trace, or give it alone with a limit such as --max-idle, "
            "or use it with: nsys-diagnose compare"
        )
    if kind not in (Format.TEXT, Format.NCU_REPORT):
        raise InputError(f"{path} is {kind.value}, not a profile; give an export made with: {EXPORT}")
    try:
        profiles, failed = to_profiles(path, (read_csv if kind == Format.TEXT else read_report)(plain, path))
    except MemoryError as error:
        fewer = "export fewer launches with ncu's --launch-count, or the smaller raw page with --page raw"
        raise InputError(f"{path} does not fit in memory; allow more, or {fewer}") from error
    launches = units.count(failed, "launch", "launches")
    message = f"An ncu file has {launches} with no measurements, which went unused."
    return None, profiles, [DataWarning(code="ncu_failed_launches", message=message)] * bool(failed)


def read_file(path: Path, scratch: ExitStack) -> ReadFile:
    """Unpacked copies live until `scratch` closes, because call stacks are read from them on demand."""
    abandoned = threading.Event()
    with ThreadPoolExecutor(1) as hasher, ExitStack() as leaving:
        leaving.callback(abandoned.set)  # so that a refusal or Ctrl-C need not wait for the hash
        fingerprint = hasher.submit(_fingerprint, path, abandoned)
        with reading(path), _unchanging(path):
            trace, profiles, warnings = _content(path, scratch)
            size_bytes, sha256 = fingerprint.result()
    source = Input(name=shown_name(path), kind="trace" if trace else "ncu", size_bytes=size_bytes, sha256=sha256)
    return ReadFile(source, trace, profiles, warnings)


def read_here(paths: Sequence[Path], scratch: ExitStack) -> Iterator[ReadFile]:
    return (read_file(path, scratch) for path in paths)


def load(paths: Sequence[Path], scratch: ExitStack, read: Reader = read_here) -> tuple[list[Trace], LoadedInputs]:
    """The traces, or one empty trace if there is none; and the rest."""
    traces, loaded, hashes = list[Trace](), LoadedInputs(), set[str]()
    for path in paths:
        with reading(path):
            format_of(path)  # refuses a pipe, on which hashing would wait for ever
    for path, (source, trace, profiles, warnings) in zip(paths, read(paths, scratch), strict=True):
        if source.sha256 in hashes:
            raise InputError(f"{path} is given twice, or is a copy of another input; give it once")
        hashes.add(source.sha256)
        traces += filter(None, [trace])
        loaded.inputs.append(source)
        loaded.profiles += profiles
        loaded.warnings += [own for own in warnings if own != _STALE_EXPORT or own not in loaded.warnings]
    if len({trace.capture.profiler for trace in traces}) > 1:
        raise InputError(
            "the traces come from two profilers, so are not one job; diagnose each, or use: nsys-diagnose compare"
        )
    return traces or [read_trace(ParquetFolder(None))], loaded
