"""The SQLite catalogue of a batch. Each profile is committed as it finishes, so a killed run loses nothing."""

import sqlite3
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Literal

import sqlite_utils

from nsys_diagnose.core.mappings import grouped
from nsys_diagnose.core.units import HOUR
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.errors import OutputError

FORMAT_VERSION = 1
APPLICATION_ID = int.from_bytes(b"nsdg")
REDACTED_MARK = "redacted"  # an empty table, there from the start in the catalogue of a redacted batch
BUSY_S = 30  # to outwait a user's own query on the catalogue

PROFILE_COLUMNS: dict[str, type] = {
    **dict.fromkeys(("key", "name", "path", "status", "error", "report", "sha256", "bottleneck", "gpu"), str),
    **dict.fromkeys(("gpu_count", "window_ns", "step_ns", "recoverable_ns"), int),
    **dict.fromkeys(("idle_share", "speedup", "recoverable_cost"), float),
    **dict.fromkeys(("top_fix", "warnings", "signature"), str),
    **dict.fromkeys(("saving_per_gpu_hour", "top_fix_speedup"), float),
    **dict.fromkeys(("currency", "top_fix_method"), str),
    "plan_fixes": int,
    "tool_version": str,
    "is_current": int,
    **dict.fromkeys(("captured_ns", "modified_ns"), int),
    **dict.fromkeys(("job", "given_job", "labels", "other_sha256s", "speedup_method"), str),
}
_PARTS: dict[str, dict[str, type]] = {
    "causes": {"key": str, "cause": str, "time_ns": int},
    "kernels": {"key": str, "name": str, "count": int, "total_ns": int},
}


def _upgrade(database: sqlite_utils.Database) -> None:
    """The one step for a stored catalogue: it gains the columns that it lacks."""
    table = database.table("profiles")
    missing = {name: kind for name, kind in PROFILE_COLUMNS.items() if name not in table.columns_dict}
    with database.atomic():
        for name, kind in missing.items():
            table.add_column(name, kind)
        if "saving_per_gpu_hour" in missing:
            database.execute("UPDATE profiles SET saving_per_gpu_hour = recoverable_cost * ? / window_ns", [HOUR])


class Catalogue:
    def __init__(self, path: Path, connection: sqlite3.Connection, redacted: bool) -> None:
        self._database = sqlite_utils.Database(connection, execute_plugins=False)
        application = connection.execute("PRAGMA application_id").fetchone()[0]
        version, tables = connection.execute("PRAGMA user_version").fetchone()[0], self._database.table_names()
        if application != APPLICATION_ID and tables:
            raise OutputError(f"{path} is another program's database; choose another output folder")
        if version > FORMAT_VERSION:
            raise OutputError(
                f"{path} is a catalogue of format {version}; upgrade nsys-diagnose, or choose another folder"
            )
        # Even a catalogue with no rows can have names in its free pages, and reports beside it.
        if tables and (REDACTED_MARK in tables) != redacted:
            raise OutputError(
                f"{path.parent} holds an earlier batch that is not redacted; choose another folder"
                if redacted
                else f"{path.parent} holds a redacted batch; add --redact, or choose another folder"
            )
        if application != APPLICATION_ID:
            connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        if redacted:
            self._database.table(REDACTED_MARK).create({"unused": int}, if_not_exists=True)
        self._database.table("profiles").create(PROFILE_COLUMNS, pk="key", if_not_exists=True)
        _upgrade(self._database)
        for table, columns in _PARTS.items():
            self._database.table(table).create(columns, pk=("key", list(columns)[1]), if_not_exists=True)

    def profiles(self) -> list[dict[str, Any]]:
        """The rows, the most recoverable first, and failures last."""
        order = "ORDER BY status != 'ok', recoverable_ns DESC NULLS LAST, name, key"
        return list(self._database.query(f"SELECT * FROM profiles {order}"))

    def forget(self, key: str) -> None:
        with self._database.atomic():
            for table in ("profiles", *_PARTS):
                self._database.table(table).delete_where("key = ?", [key])

    def move(self, key: str, new_key: str) -> None:
        """Keeps a result under another key, as one from an earlier run."""
        with self._database.atomic():
            self.forget(new_key)
            for table in ("profiles", *_PARTS):
                self._database.execute(f"UPDATE {table} SET key = ? WHERE key = ?", [new_key, key])
            changes = {"report": f"reports/{new_key}.html", "is_current": 0, "signature": ""}
            self._database.table("profiles").update(new_key, changes)

    def name_jobs(self, jobs: Mapping[str, str]) -> None:
        """By key."""
        with self._database.atomic():
            self._database.conn.executemany(
                "UPDATE profiles SET job = ?2 WHERE key = ?1 AND job IS NOT ?2", jobs.items()
            )

    def amounts(self, table: Literal["causes", "kernels"]) -> dict[str, dict[str, int]]:
        """By key: the time of each cause, or the launches of each kernel."""
        rows = self._database.execute(f"SELECT {', '.join(list(_PARTS[table])[:3])} FROM {table}")
        return {key: dict(parts) for key, parts in grouped((key, (name, amount)) for key, name, amount in rows).items()}

    def mark_current(self, keys: Collection[str]) -> None:
        """All other rows are kept from earlier runs."""
        with self._database.atomic():
            self._database.execute("UPDATE profiles SET is_current = 0")
            self._database.conn.executemany("UPDATE profiles SET is_current = 1 WHERE key = ?", zip(keys))

    def record(self, row: dict[str, Any], causes: dict[str, int], kernels: list[list[Any]]) -> None:
        """Replace all of a profile's rows in one transaction."""
        key = row["key"]
        with self._database.atomic():
            self.forget(key)
            self._database.table("profiles").insert(row)
            for table, parts in (("causes", causes.items()), ("kernels", kernels)):
                rows = (dict(zip(_PARTS[table], (key, *part), strict=True)) for part in parts)
                self._database.table(table).insert_all(rows)

    def cause_totals(self) -> dict[str, int]:
        """An inconclusive profile's causes are no evidence, so its time counts as unexplained."""
        cause = "CASE bottleneck WHEN 'inconclusive' THEN ? ELSE cause END"
        totals = f"SELECT {cause}, sum(time_ns) FROM causes JOIN profiles USING (key) GROUP BY 1 ORDER BY 1"
        return dict(self._database.execute(totals, [Cause.UNEXPLAINED.value]))

    def top_kernels(self, count: int) -> list[dict[str, Any]]:
        totals = "name, count(*) AS profiles, sum(count) AS count, sum(total_ns) AS total_ns"
        query = f"SELECT {totals} FROM kernels GROUP BY name ORDER BY 4 DESC, name LIMIT ?"
        return list(self._database.query(query, (count,)))


@contextmanager
def open_catalogue(path: Path, redacted: bool = False) -> Iterator[Catalogue]:
    try:
        with closing(sqlite3.connect(path, timeout=BUSY_S)) as connection:
            yield Catalogue(path, connection, redacted)
    except sqlite3.Error as error:
        raise OutputError(
            f"cannot use the catalogue {path} ({error}); free some space, or choose another folder"
        ) from error
