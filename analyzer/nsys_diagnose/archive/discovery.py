"""Find the profiles under some paths, each with the Nsight Compute files that belong to it."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from nsys_diagnose.core.mappings import grouped
from nsys_diagnose.model.errors import InputError
from nsys_diagnose.readers import formats, unpack
from nsys_diagnose.readers.formats import Format, is_parquet_export
from nsys_diagnose.readers.inputs import shown_name
from nsys_diagnose.readers.nsys.capture import reports_beside

CATALOGUE_NAME = "catalogue.sqlite"
MAX_STEM_CHARS = 60  # keeps a report's name within any file system's limit

REPORT_NAME = re.compile(r"\.(nsys-rep|qdrep|ncu-rep)")  # reading one takes a tool of NVIDIA's
_PACKED = f"{formats.PACKED_ENDING}?$"
# A damaged profile no longer looks like one, so its name has to count too: it must be listed, not passed over.
_TRACE_NAME = re.compile(rf"\.(sqlite3?|nsys-rep|qdrep|pt\.trace\.json){_PACKED}", re.I)
_NCU_NAME = re.compile(rf"(\.ncu-rep|ncu[^/]*\.csv){_PACKED}", re.I)
# A comparison has the same first keys, and then no inputs.
_RESULT_START = re.compile(
    rb'\W*\{\s*"schema_version".{0,2000}?"ticket":\s*(?:null|"(?:[^"\\]|\\.)*"),\s*"inputs"', re.S
)
_RESULT_SOURCE = re.compile(rb'"inputs":\s*\[\s*\{\s*"name":\s*"([^"]*)".*?"size_bytes":\s*(\d+)', re.S)
_RANK = re.compile(r"(?i)(rank[_-]?)(\d{1,9})(\.\d{10,})?")  # PyTorch's handler adds each rank's own time
_SUFFIXES = re.compile(rf"\.(sqlite3?|db|nsys-rep|qdrep|ncu-rep|csv|(pt\.trace\.)?json){_PACKED}|_pqtdir$", re.I)


@dataclass(frozen=True)
class Item:
    paths: tuple[Path, ...]
    """Absolute: the profile or the ranks of one capture, then their ncu files."""
    name: str
    """The profile's path below the folder that was searched."""
    redacted: bool = False

    def numbered(self, number: int) -> "Item":
        """This item with a number for a name. A hash of its path would let a reader test guesses."""
        return Item(self.paths, f"profile {number}", redacted=True)

    @property
    def key(self) -> str:
        """Names the item's outputs. Equal names in different folders differ in their hash."""
        if self.redacted:
            return self.name.replace(" ", "-")
        safe = re.sub(r"[^A-Za-z0-9_-]+", "_", _stem(Path(shown_name(self.paths[0]))))
        stem = safe[:MAX_STEM_CHARS].strip("_-") or "profile"
        return f"{stem}-{hashlib.sha256(os.fsencode(self.paths[0])).hexdigest()[:10]}"

    def key_of(self, sha256: str) -> str:
        """For a run that this path held earlier."""
        return f"{self.key.rpartition('-')[0]}-{sha256[:16]}"

    @property
    def modified_ns(self) -> int | None:
        return next((stat.st_mtime_ns for stat in _stats(self.paths[:1])), None)

    @property
    def size_bytes(self) -> int:
        return sum(stat.st_size for stat in _stats(self.paths))

    @property
    def stamps(self) -> list[tuple[int, ...]]:
        """Numbers that change whenever a file does. A copy can keep a size and a date, but not the time of the inode.

        The reports beside an export count, since one of another capture makes the export stale.
        """
        stats = _stats([*self.paths, *reports_beside(self.paths[0])])
        return [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]


def _stats(paths: Iterable[Path]) -> list[os.stat_result]:
    try:
        return [file.stat() for path in paths for file in formats.files_of(path)]
    except OSError:
        return []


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
            head = file.read(formats.SNIFF_BYTES)
    except OSError:
        return None
    kind = formats.magic_format(head)
    text = unpack.head_of(path, kind) if kind in unpack.CODECS else head
    if _RESULT_START.match(text):
        return "result"
    if formats.is_kineto_text(text):
        return "trace"
    if kind == Format.NSYS_REPORT or (kind == Format.SQLITE and (b"StringIds" in head or path.suffix == ".db")):
        return "trace"
    return "ncu" if kind == Format.NCU_REPORT or (kind is None and formats.is_ncu_text(head)) else None


def _without_duplicate_forms(paths: list[Path]) -> list[Path]:
    """The paths less compressed copies, and reports that have an export. A shared name alone proves nothing."""
    by_stem: dict[str, list[Path]] = {}
    for path in sorted(paths, key=lambda path: (bool(REPORT_NAME.search(path.name)), _is_packed(path))):
        kept = by_stem.setdefault(_stem(path), [])
        is_exported = any(path in reports_beside(other) for other in kept)
        is_exported |= ".ncu-rep" in path.name and any(".csv" in other.name.lower() for other in kept)
        is_copy = _is_packed(path) and any(_is_copy(path, other) for other in kept)
        kept += [] if is_exported or is_copy else [path]
    return [path for path in paths if path in by_stem[_stem(path)]]


def _is_packed(path: Path) -> bool:
    return path.name.lower().endswith(formats.PACKED_ENDINGS)


def _is_copy(path: Path, other: Path) -> bool:
    return os.path.isfile(path) and os.path.isfile(other) and unpack.have_same_content(path, other)  # noqa: PTH113


def _captures(traces: list[Path]) -> list[list[Path]]:
    """Files whose names differ only in a rank's number are one capture."""
    alike = grouped((_RANK.sub(r"\1/", path.name), path) for path in traces)
    captures: list[list[Path]] = []
    for paths in alike.values():
        by_rank = {int(rank[2]): path for path in paths if (rank := _RANK.search(path.name))}
        captures += (
            [[by_rank[rank] for rank in sorted(by_rank)]] if len(by_rank) == len(paths) else [[own] for own in paths]
        )
    return captures


def _with_ncu_files(traces: list[Path], ncu_paths: list[Path]) -> Iterator[tuple[Path, ...]]:
    """An ncu file belongs to the trace whose name is a prefix of its name, or to the only capture in its folder."""
    captures = _captures(_without_duplicate_forms(traces))
    ncu_by_trace: dict[Path, list[Path]] = {trace: [] for ranks in captures for trace in ranks}
    for path in _without_duplicate_forms(ncu_paths):
        owners = [trace for trace in ncu_by_trace if re.match(rf"{re.escape(_stem(trace))}($|[._-])", _stem(path))]
        owners = owners or (captures[0][:1] if len(captures) == 1 else [])
        longest = max((len(_stem(trace)) for trace in owners), default=0)
        for owner in (trace for trace in owners if len(_stem(trace)) == longest):
            ncu_by_trace[owner].append(path)
        if not owners:
            yield (path,)
    yield from ((*ranks, *(path for trace in ranks for path in ncu_by_trace[trace])) for ranks in captures)


def _real(path: Path | str) -> Path:
    return Path(os.path.realpath(path))


def _walk(root: Path, output: Path, seen: set[Path]) -> Iterator[tuple[Path, ...]]:
    """`seen` has the real folders that were searched. Linked ones come last, so that a folder keeps its own name."""
    unreadable: list[OSError] = []
    links: list[Path] = []
    for folder, folders, files in os.walk(root, onerror=unreadable.append):
        here = Path(folder)
        if _real(here) in seen:
            folders.clear()
            continue
        seen.add(_real(here))
        is_output = _real(here) == output or (CATALOGUE_NAME in files and "index.html" in files)
        ours = {"reports", CATALOGUE_NAME} if is_output else set()
        folders[:] = sorted(name for name in folders if name[0] != "." and name not in ours)
        files = sorted(name for name in files if name[0] != "." and name not in ours)
        exports = [here / name for name in folders if is_parquet_export(here / name)]
        folders[:] = [name for name in folders if here / name not in exports]
        links += [here / name for name in folders if (here / name).is_symlink()]
        roles = {here / name: _role(here / name) for name in files}
        yield from _with_ncu_files(
            [*exports, *(path for path, role in roles.items() if role == "trace")],
            [path for path, role in roles.items() if role == "ncu"],
        )
        yield from ((path,) for path, role in roles.items() if role == "result")
        # A link to a share that is not mounted fails as an item, and so gets listed.
        yield from ((path,) for path in roles if not path.suffix and os.path.islink(path) and not os.path.exists(path))  # noqa: PTH110, PTH114
    yield from ((Path(error.filename),) for error in unreadable)  # so does a folder that cannot be read
    for link in links:
        if not _real(link.parent).is_relative_to(_real(link)):  # one that leads upwards is a way out, not a folder
            yield from _walk(link, output, seen)


def _named(group: tuple[Path, ...], base: Path) -> Item:
    return Item(group, (group[0].parent / shown_name(group[0])).relative_to(base).as_posix())


def _with_distinct_names(items: list[Item]) -> Iterator[Item]:
    counts: Counter[str] = Counter()
    for item in items:
        counts[item.name] += 1
        yield item if counts[item.name] == 1 else replace(item, name=f"{item.name} ({counts[item.name]})")


def _without_results_of(items: list[Item]) -> list[Item]:
    """A saved result adds nothing while its own trace is there."""
    present = {(shown_name(item.paths[0]), sum(stat.st_size for stat in _stats(item.paths[:1]))) for item in items}

    def is_redundant(path: Path) -> bool:
        if path.suffix.lower() != ".json" or _role(path) != "result":
            return False
        with path.open("rb") as file:
            source = _RESULT_SOURCE.search(file.read(formats.SNIFF_BYTES))
        return bool(source and (source[1].decode(errors="replace"), int(source[2])) in present)

    return [item for item in items if not is_redundant(item.paths[0])]


def find_items(paths: Iterable[Path], output: Path) -> list[Item]:
    found: list[Item] = []
    roots, seen = list(dict.fromkeys(map(_real, paths))), set[Path]()
    for root in roots:
        if not root.exists():
            raise InputError(f"{root} does not exist; check the path")
        if root.is_dir() and not is_parquet_export(root):
            base = root if len(roots) == 1 else root.parent
            found += (_named(group, base) for group in _walk(root, _real(output), seen))
    files = [root for root in roots if not root.is_dir() or is_parquet_export(root)]
    # A file's folder may be somebody's home, so it is named only where files need it to be told apart.
    is_ambiguous = len({file.name for file in files}) < len(files)
    for folder in dict.fromkeys(file.parent for file in files):
        here = [file for file in files if file.parent == folder]
        ncu_paths = [file for file in here if _role(file) == "ncu"]
        groups = _with_ncu_files([file for file in here if file not in ncu_paths], ncu_paths)
        found += (_named(group, folder.parent if is_ambiguous else folder) for group in groups)
    by_file: dict[Path, Item] = {}
    for item in sorted(found, key=lambda item: _real(item.paths[0]) != item.paths[0]):  # a file before links to it
        by_file.setdefault(_real(item.paths[0]), item)
    return list(_with_distinct_names(sorted(_without_results_of(list(by_file.values())), key=lambda item: item.paths)))
