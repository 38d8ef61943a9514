"""Find the profiles under some paths, each with the Nsight Compute files that belong to it."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from nsys_diagnose.model.errors import InputError
from nsys_diagnose.readers import unpack
from nsys_diagnose.readers.formats import (
    SNIFF_BYTES,
    Format,
    files_of,
    is_kineto_text,
    is_ncu_text,
    is_parquet_export,
    magic_format,
)

CATALOGUE_NAME = "catalogue.sqlite"
MAX_STEM_CHARS = 60  # keeps a report's name within any file system's limit

REPORT_NAME = re.compile(r"\.(nsys-rep|qdrep|ncu-rep)")  # reading one takes a tool of NVIDIA's
_PACKED = r"(\.(gz|xz|zst|zstd))?$"
# A damaged profile no longer looks like one, so its name has to count too: it must be listed, not passed over.
_TRACE_NAME = re.compile(rf"\.(sqlite3?|nsys-rep|qdrep|pt\.trace\.json){_PACKED}", re.I)
_NCU_NAME = re.compile(rf"(\.ncu-rep|ncu[^/]*\.csv){_PACKED}", re.I)
_SUFFIXES = re.compile(rf"\.(sqlite3?|db|nsys-rep|qdrep|ncu-rep|csv|(pt\.trace\.)?json){_PACKED}", re.I)


@dataclass(frozen=True)
class Item:
    paths: tuple[Path, ...]
    """Absolute: the profile, then its ncu files."""
    name: str
    """The profile's path below the folder that was searched."""
    redacted: bool = False

    def numbered(self, number: int) -> "Item":
        """With a number for a name. A hash of its path would let a reader test guesses."""
        return Item(self.paths, f"profile {number}", redacted=True)

    @property
    def key(self) -> str:
        """Names the item's outputs. Equal names in different folders differ in their hash."""
        if self.redacted:
            return self.name.replace(" ", "-")
        stem = re.sub(r"[^A-Za-z0-9_-]+", "_", _stem(self.paths[0]))[:MAX_STEM_CHARS].strip("_-") or "profile"
        return f"{stem}-{hashlib.sha256(os.fsencode(self.paths[0])).hexdigest()[:10]}"

    @property
    def stamps(self) -> list[tuple[str, int, int]]:
        """The name, size and time of each file, to tell whether any has changed. If redacted, the inode names it."""
        files = [file for path in self.paths for file in files_of(path)]
        try:
            stats = [(file.name, file.stat()) for file in files]
        except OSError:
            return []
        return [(str(stat.st_ino) if self.redacted else name, stat.st_size, stat.st_mtime_ns) for name, stat in stats]


def _stem(path: Path) -> str:
    return _SUFFIXES.sub("", path.name)


def _role(path: Path) -> str | None:
    if _TRACE_NAME.search(path.name):
        return "trace"
    if _NCU_NAME.search(path.name):
        return "ncu"
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            head = file.read(SNIFF_BYTES)
    except OSError:
        return None
    kind = magic_format(head)
    if is_kineto_text(unpack.head_of(path, kind) if kind in unpack.CODECS else head):
        return "trace"
    if kind == Format.NSYS_REPORT or (kind == Format.SQLITE and (b"StringIds" in head or path.suffix == ".db")):
        return "trace"
    return "ncu" if kind == Format.NCU_REPORT or (kind is None and is_ncu_text(head)) else None


def _without_duplicate_forms(paths: list[Path]) -> list[Path]:
    """A report, its export and a compressed copy are one profile: take the form that is quickest to read."""

    def read_cost(path: Path) -> tuple[bool, bool]:
        return bool(REPORT_NAME.search(path.name)), bool(re.search(r"\.(gz|xz|zst|zstd)$", path.name))

    quickest = {_stem(path): read_cost(path) for path in sorted(paths, key=read_cost, reverse=True)}
    return [path for path in paths if read_cost(path) == quickest[_stem(path)]]


def _with_ncu_files(traces: list[Path], ncu_paths: list[Path]) -> Iterator[tuple[Path, ...]]:
    """An ncu file belongs to the trace whose name is a prefix of its name, or to the only trace in its folder."""
    ncu_by_trace: dict[Path, list[Path]] = {trace: [] for trace in _without_duplicate_forms(traces)}
    for path in _without_duplicate_forms(ncu_paths):
        owners = [trace for trace in ncu_by_trace if re.match(rf"{re.escape(_stem(trace))}($|[._-])", _stem(path))]
        owners = owners or (list(ncu_by_trace) if len(ncu_by_trace) == 1 else [])
        if owners:
            ncu_by_trace[max(owners, key=lambda trace: len(_stem(trace)))].append(path)
        else:
            yield (path,)
    yield from ((trace, *ncu_files) for trace, ncu_files in ncu_by_trace.items())


def _walk(root: Path, output: Path) -> Iterator[tuple[Path, ...]]:
    unreadable: list[OSError] = []
    for folder, folders, files in os.walk(root, onerror=unreadable.append):
        here = Path(folder)
        exports = [here / name for name in sorted(folders) if is_parquet_export(here / name)]
        is_output = here == output or (CATALOGUE_NAME in files and "index.html" in files)
        ours = {"reports"} if is_output else set()
        folders[:] = sorted(
            name for name in folders if not name.startswith(".") and here / name not in exports and name not in ours
        )
        roles = {
            here / name: _role(here / name)
            for name in sorted(files)
            if not name.startswith(".") and not (is_output and name == CATALOGUE_NAME)
        }
        yield from _with_ncu_files(
            [*exports, *(path for path, role in roles.items() if role == "trace")],
            [path for path, role in roles.items() if role == "ncu"],
        )
    yield from ((Path(error.filename),) for error in unreadable)  # they fail as items, and so get listed


def find_items(paths: Iterable[Path], output: Path) -> list[Item]:
    items: dict[Path, Item] = {}
    roots = [Path(os.path.realpath(path)) for path in paths]
    for root in roots:
        if not root.exists():
            raise InputError(f"{root} does not exist; check the path")
        if root.is_dir() and not is_parquet_export(root):
            base = root if len(roots) == 1 else root.parent
            for group in _walk(root, Path(os.path.realpath(output))):
                items.setdefault(group[0], Item(group, group[0].relative_to(base).as_posix()))
    files = [root for root in dict.fromkeys(roots) if not root.is_dir() or is_parquet_export(root)]
    for folder in dict.fromkeys(file.parent for file in files):
        here = [file for file in files if file.parent == folder]
        ncu_paths = [file for file in here if _role(file) == "ncu"]
        for group in _with_ncu_files([file for file in here if file not in ncu_paths], ncu_paths):
            items.setdefault(group[0], Item(group, f"{folder.name}/{group[0].name}"))
    return sorted(items.values(), key=lambda item: item.paths)
