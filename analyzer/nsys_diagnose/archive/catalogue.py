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
        self._connection, self._database = connection, sqlite_utils.Database(connection, execute_plugins=False)
        application, version = (
            connection.execute(f"PRAGMA {name}").fetchone()[0] for name in ("application_id", "user_version")
        )
        if application != APPLICATION_ID and self._database.table_names():
            raise OutputError(f"{path} is another program's database; choose another output folder")
        if version > FORMAT_VERSION:
            raise OutputError(
                f"{path} is a catalogue of format {version}; upgrade nsys-diagnose, or choose another folder"
            )
        if application != APPLICATION_ID:
            connection.executescript(
                f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT_VERSION}"
            )
        self._database.table("profiles").create(PROFILE_COLUMNS, pk="key", if_not_exists=True)
        for table, columns in _PARTS.items():
            self._database.table(table).create(columns, pk=("key", list(columns)[1]), if_not_exists=True)

    def profiles(self) -> list[dict[str, Any]]:
        """The most recoverable first, and failures last."""
        return list(self._database.query("SELECT * FROM profiles ORDER BY recoverable_ns DESC NULLS LAST, name, key"))

    def forget(self, key: str) -> None:
        with self._connection:
            self._delete(key)

    def _delete(self, key: str) -> None:
        for table in ("profiles", *_PARTS):
            self._connection.execute(f"DELETE FROM {table} WHERE key = ?", (key,))

    def record(self, row: dict[str, Any], causes: dict[str, int], kernels: list[list[Any]]) -> None:
        """In one transaction, which sqlite-utils' inserts into several tables would not be."""
        key, execute = row["key"], self._connection.executemany
        with self._connection:
            self._delete(key)
            execute(
                f"INSERT INTO profiles ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})", [list(row.values())]
            )
            execute(
                "INSERT INTO causes (key, cause, time_ns) VALUES (?, ?, ?)", [(key, *item) for item in causes.items()]
            )
            execute(
                "INSERT INTO kernels (key, name, count, total_ns) VALUES (?, ?, ?, ?)", [(key, *own) for own in kernels]
            )

    def cause_totals(self) -> dict[str, int]:
        return dict(self._connection.execute("SELECT cause, sum(time_ns) FROM causes GROUP BY cause ORDER BY cause"))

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
