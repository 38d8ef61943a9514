"""Write files whole or not at all, and never over an input."""

import os
import secrets
import shutil
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from nsys_diagnose.model.errors import OutputError
from nsys_diagnose.readers.formats import MAGIC, SNIFF_BYTES, is_kineto_text, is_ncu_text

# Nobody means to replace a profile with a report, even one that this run does not read.
_PROFILE_HEADS = tuple(MAGIC)
PERFETTO_HEAD = b'{"otherData":{"tool":"nsys-diagnose"'  # tells our own earlier output from a profile
GZIP_WINDOW_BITS = zlib.MAX_WBITS + 16  # how zlib is asked for gzip's header


def _same(one: Path, other: Path) -> bool:
    return os.path.realpath(one) == os.path.realpath(other) or (one.exists() and other.exists() and one.samefile(other))


def _holds_profile(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(SNIFF_BYTES)
    with suppress(zlib.error):
        if zlib.decompressobj(GZIP_WINDOW_BITS).decompress(head, len(PERFETTO_HEAD)) == PERFETTO_HEAD:
            return False
    if head.startswith(PERFETTO_HEAD):
        return False
    return head.startswith(_PROFILE_HEADS) or is_ncu_text(head) or is_kineto_text(head)


def check_outputs(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Refuse before the work starts, so that a typo does not cost the wait."""
    inputs, seen = list(inputs), list[Path]()
    for path in outputs:
        try:
            folder = Path(os.path.realpath(path)).parent
            if any(_same(path, source) for source in inputs):
                raise OutputError(f"{path} is an input, and inputs are never overwritten; choose another output")
            if any(_same(folder, source) for source in inputs):
                raise OutputError(f"{path} lies inside an input, and inputs are never changed; choose another output")
            if any(_same(path, other) for other in seen):
                raise OutputError(f"{path} is given for two outputs; give each its own file")
            if path.exists() and not path.is_file():
                raise OutputError(
                    f"{path} is {'a folder' if path.is_dir() else 'not a regular file'}; give a file name"
                )
            if not folder.is_dir():
                raise OutputError(f"cannot write {path}: the folder {path.parent} does not exist; create it first")
            if not os.access(folder, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
                raise OutputError(f"cannot write {path}: permission denied; choose a place that you can write to")
            if path.is_file() and _holds_profile(path):
                raise OutputError(f"{path} holds a profile or database, which would be lost; choose another output")
        except OSError as error:
            raise OutputError(f"cannot write {path}: {error.strerror}; choose another output") from error
        seen.append(path)


def write_outputs(contents: Mapping[Path, str | bytes | Iterator[bytes]]) -> None:
    """All files are written beside their targets first, so a full disk leaves earlier results as they were."""
    staged: dict[Path, Path] = {}
    path = Path()
    try:
        for path, content in contents.items():
            staged[path] = Path(os.path.realpath(path)).with_name(f".nsys-diagnose-{secrets.token_hex(6)}.tmp")
            if path.is_file():  # a report that was kept private stays so, from its first byte
                staged[path].touch()
                with suppress(PermissionError):  # some file systems have no modes
                    shutil.copymode(path, staged[path])
            data = content.encode(errors="replace") if isinstance(content, str) else content
            with staged[path].open("wb") as file:
                file.writelines([data] if isinstance(data, bytes) else data)
        for path, temporary in staged.items():
            temporary.replace(os.path.realpath(path))
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror}; free some space or choose another place") from error
    finally:
        for temporary in staged.values():
            if temporary.exists():
                temporary.unlink()
