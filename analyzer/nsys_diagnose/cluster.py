"""A Dask cluster that the user names: connecting to it, and reading the files of one job on its workers."""

import hashlib
import pickle
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from functools import cache
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any

import polars as pl

from nsys_diagnose._version import __version__
from nsys_diagnose.model.errors import DiagnoseError, InputError, OptionError
from nsys_diagnose.readers.inputs import ReadFile
from nsys_diagnose.readers.portable import read_to_send, received
from nsys_diagnose.report.assets import PACKAGE, TEMPLATES

CONNECT_S = 15  # a wrong address should fail while the user still watches
STALL_S = 1800  # for one file; long, so that a large file on a slow worker is not taken for a hang
AHEAD = 2  # files for each of the cluster's threads, so that none is idle while its last is fetched


@cache
def build_id() -> str:
    """Tells this build from any other of its version, by a hash of the code, its data files and the templates."""
    digest = hashlib.sha256()
    for folder, pattern in ((PACKAGE, "*.py"), (PACKAGE, "*.toml"), (TEMPLATES, "*.*")):
        for path in sorted(folder.rglob(pattern)):
            digest.update(path.read_bytes())
    return f"{__version__}+{digest.hexdigest()[:12]}"


def connect(address: str) -> Any:
    try:
        distributed = import_module("distributed")
    except ImportError:
        raise OptionError("--scheduler needs Dask; install it with: pip install distributed") from None
    if "://" in address and not address.startswith(("tcp://", "tls://")):
        raise OptionError(f"cannot use the scheduler address {address!r}; write tcp://HOST:PORT or tls://HOST:PORT")
    try:
        return distributed.Client(address, timeout=CONNECT_S, set_as_default=False)
    except (OSError, ValueError, RuntimeError, TypeError) as error:
        raise OptionError(
            f"no Dask scheduler answers at {address}; check the address, and that it is running"
        ) from error


def _versions() -> str:
    """Groups and signatures are told apart by polars' hashes, which differ between its versions."""
    return f"nsys-diagnose {build_id()} and polars {pl.__version__}"


def _read_on_worker(path: Path, versions: str) -> bytes:
    if versions != _versions():
        raise OptionError(f"a worker has {_versions()}, not {versions}; install the same on both")
    if not path.exists():
        raise InputError(f"a worker cannot see {path}; put the traces where every node has them under the same path")
    return pickle.dumps(read_to_send(path), pickle.HIGHEST_PROTOCOL)


def _fetched(future: Any, path: Path) -> ReadFile:
    try:
        read: ReadFile = pickle.loads(future.result(STALL_S))
    except DiagnoseError:
        raise
    except TimeoutError as error:
        raise OptionError("the cluster stopped making progress; check its workers, and run again") from error
    except Exception as error:  # Dask has no base class for what a cluster can do wrong
        raise InputError(f"the cluster failed to read {path} ({str(error)[:150]!r}); run again") from error
    return read


def read_on_cluster(address: str, paths: Sequence[Path], scratch: ExitStack) -> Iterator[ReadFile]:
    """A `Reader`. Files wait on the workers, and are fetched one at a time, so that memory here stays bounded."""
    client = scratch.enter_context(closing(connect(address)))
    futures = (client.submit(_read_on_worker, path.absolute(), _versions(), pure=False) for path in paths)
    pending = deque(islice(futures, AHEAD * max(sum(client.nthreads().values()), 1)))
    for path in paths:
        pending.extend(islice(futures, 1))
        yield received(_fetched(pending.popleft(), path), scratch)
