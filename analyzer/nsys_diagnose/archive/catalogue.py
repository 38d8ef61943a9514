"""The SQLite catalogue of a batch. Each profile is committed as it finishes, so a killed run loses nothing."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import sqlite_utils

from nsys_diagnose.model.errors import OutputError

FORMAT_VERSION = 1
APPLICATION_ID = int.from_bytes(b"nsdg")
BUSY_S = 30  # to outwait a user's own query on the catalogue

PROFILE_COLUMNS: dict[str, type] = {
    **dict.fromkeys(("key", "name", "path", "status", "error", "report", "sha256", "bottleneck", "gpu"), str),
    **dict.fromkeys(("gpu_count", "window_ns", "step_ns", "recoverable_ns"), int),
    **dict.fromkeys(("idle_share", "speedup", "recoverable_cost"), float),
    **dict.fromkeys(("top_fix", "warnings", "signature"), str),
}
_PARTS: dict[str, dict[str, type]] = {
    "causes": {"key": str, "cause": str, "time_ns": int},
    "kernels": {"key": str, "name": str, "count": int, "total_ns": int},
}


class Catalogue:
    def __init__(self, path: Path, connection: sqlite3.Connection) -> None:
        self._database = sqlite_utils.Database(connection, execute_plugins=False)
        application, version = (
            self._database.execute(f"PRAGMA {name}").fetchone()[0] for name in ("application_id", "user_version")
        )
        if application != APPLICATION_ID and self._database.table_names():
            raise OutputError(f"{path} is another program's database; choose another output folder")
        if version > FORMAT_VERSION:
            raise OutputError(
                f"{path} is a catalogue of format {version}; upgrade nsys-diagnose, or choose another folder"
            )
        if application != APPLICATION_ID:
            self._database.executescript(
                f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT_VERSION}"
            )
        self._database.table("profiles").create(PROFILE_COLUMNS, pk="key", if_not_exists=True)
        for table, columns in _PARTS.items():
            self._database.table(table).create(columns, pk=("key", list(columns)[1]), if_not_exists=True)

    def profiles(self) -> list[dict[str, Any]]:
        """The most recoverable first, and failures last."""
        return list(self._database.query("SELECT * FROM profiles ORDER BY recoverable_ns DESC NULLS LAST, name, key"))

    def forget(self, key: str) -> None:
        with self._database.atomic():
            for table in ("profiles", *_PARTS):
                self._database.table(table).delete_where("key = ?", [key])

    def record(self, row: dict[str, Any], causes: dict[str, int], kernels: list[list[Any]]) -> None:
        """Replace all of a profile's rows in one transaction."""
        key = row["key"]
        with self._database.atomic():
            self.forget(key)
            self._database.table("profiles").insert(row)
            for table, parts in (("causes", causes.items()), ("kernels", kernels)):
                self._database.table(table).insert_all(
                    dict(zip(_PARTS[table], (key, *part), strict=True)) for part in parts
                )

    def cause_totals(self) -> dict[str, int]:
        return dict(self._database.execute("SELECT cause, sum(time_ns) FROM causes GROUP BY cause ORDER BY cause"))

    def top_kernels(self, count: int) -> list[dict[str, Any]]:
        totals = "name, count(*) AS profiles, sum(count) AS count, sum(total_ns) AS total_ns"
        return list(
            self._database.query(f"SELECT {totals} FROM kernels GROUP BY name ORDER BY 4 DESC, name LIMIT ?", (count,))
        )


@contextmanager
def open_catalogue(path: Path) -> Iterator[Catalogue]:
    try:
        with closing(sqlite3.connect(path, timeout=BUSY_S)) as connection:
            yield Catalogue(path, connection)
    except sqlite3.Error as error:
        raise OutputError(
            f"cannot use the catalogue {path} ({error}); free some space, or choose another folder"
        ) from error
