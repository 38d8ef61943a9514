"""Read-only, columnar access to an SQLite file that may be damaged or not what it claims."""

import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import adbc_driver_manager
import adbc_driver_sqlite
import polars as pl
import pyarrow as pa

from nsys_diagnose import parallel
from nsys_diagnose.errors import InputError
from nsys_diagnose.readers.tables import EXPORT_AGAIN, Columns, Shape, selected, typed, unchanged

HEADER_BYTES = 100
MIN_ROW_BYTES = 16
CHUNK_ROWS = 100_000  # a read cannot be cancelled, so each must be short enough for Ctrl-C to feel prompt
MAX_READ_THREADS = 16  # beyond this the disk is the limit


def _check_whole(path: Path, shown: Path) -> None:
    """SQLite reads a file cut inside its last page without complaint, so compare the size with the header's."""
    with path.open("rb") as file:
        header = file.read(HEADER_BYTES)
    page_bytes = int.from_bytes(header[16:18])
    expected_bytes = (65536 if page_bytes == 1 else page_bytes) * int.from_bytes(header[28:32])
    size_bytes = path.stat().st_size
    if size_bytes < HEADER_BYTES or (header[24:28] == header[92:96] and size_bytes < expected_bytes):
        raise InputError(f"{shown} is truncated at {size_bytes:,} bytes; copy it again, or {EXPORT_AGAIN}")
    log = Path(f"{path.resolve()}-wal")
    if log.is_file() and log.stat().st_size:
        raise InputError(f"{shown} has unmerged changes in {log.name}; close the program that is writing it")


class SqliteFile:
    """Implements `Tables`. `shown` is the path that the user gave, which differs for an unpacked copy."""

    def __init__(self, path: Path, shown: Path) -> None:
        _check_whole(path, shown)
        self.path, self._size_bytes = shown, path.stat().st_size
        self._columns: dict[str, frozenset[str]] = {}
        # `immutable` keeps SQLite from leaving -wal and -shm files beside the input.
        self._uri = path.resolve().as_uri() + "?mode=ro&immutable=1"
        with self._connection() as connection:
            listed = connection.execute(
                "SELECT name, type, sql FROM sqlite_master WHERE type IN ('table', 'view')"
            ).fetchall()
        # Reading a view or a virtual table runs code of the file's choosing, which need never end.
        self._computed = frozenset(
            name for name, kind, sql in listed if kind == "view" or not re.match(r"\s*CREATE\s+TABLE", str(sql), re.I)
        )
        self.tables = frozenset(name for name, _, _ in listed) - self._computed

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self._uri, uri=True)) as connection:
                connection.text_factory = lambda raw: raw.decode(errors="replace")
                yield connection
        except (sqlite3.Error, UnicodeDecodeError) as error:
            raise InputError(f"{self.path} is damaged ({error}); {EXPORT_AGAIN}") from error

    def columns(self, table: str) -> frozenset[str]:
        if table in self._computed:
            raise InputError(f"{self.path} has a view in place of the table {table}; {EXPORT_AGAIN}")
        if table not in self.tables:
            return frozenset()
        if table not in self._columns:
            with self._connection() as connection:
                self._columns[table] = frozenset(row[1] for row in connection.execute(f'PRAGMA table_info("{table}")'))
        return self._columns[table]

    def count(self, table: str, where: str | None = None) -> int:
        if not self.columns(table):
            return 0
        with self._connection() as connection:
            # Exports number their rows without holes, so the ends give the count with no scan. Damaged ones may not.
            low, high = (
                connection.execute(f'SELECT {end}(rowid) FROM "{table}"').fetchone()[0] or 0 for end in ("min", "max")
            )
            if where is None and (high - low) * MIN_ROW_BYTES <= self._size_bytes:
                return int(high - low + 1)
            return int(connection.execute(f'SELECT count(*) FROM "{table}" WHERE {where or 1}').fetchone()[0])

    def read(self, table: str, columns: Columns, shape: Shape = unchanged, where: str | None = None) -> pl.DataFrame:
        ranges = self._row_ranges(table) if self.columns(table) else []
        conditions = [f"rowid BETWEEN {low} AND {high} AND ({where or 1})" for low, high in ranges]
        return self._select(table, columns, shape, conditions)

    def lookup(self, table: str, columns: Columns, key: str, values: Iterable[int]) -> pl.DataFrame:
        listed = ",".join(str(int(value)) for value in sorted(set(values)))
        usable = listed and key in self.columns(table) | {"rowid"}
        return self._select(table, columns, unchanged, [f"{key} IN ({listed}) LIMIT {CHUNK_ROWS}"] if usable else [])

    def _select(self, table: str, columns: Columns, shape: Shape, conditions: list[str]) -> pl.DataFrame:
        wanted = selected(columns, self.columns(table))
        if not wanted or not conditions:
            return shape(typed(None, columns))
        # The prefix keeps our names for columns from shadowing the table's own in a condition.
        listed = ", ".join(f'{sql} AS "our {name}"' for name, sql in wanted.items())

        def fetch(condition: str) -> pl.DataFrame:
            chunk = self._fetch(f'SELECT {listed} FROM "{table}" WHERE {condition}')
            return shape(typed(chunk.rename(lambda name: name.removeprefix("our ")), columns))

        return pl.concat(parallel.each(fetch, conditions, MAX_READ_THREADS))

    def _row_ranges(self, table: str) -> list[tuple[int, int]]:
        """Ranges of at most CHUNK_ROWS row ids, skipping the holes of a sparse table."""
        ranges: list[tuple[int, int]] = []
        with self._connection() as connection:
            first = connection.execute(f'SELECT min(rowid) FROM "{table}"').fetchone()[0]
            while first is not None:
                last = min(first + CHUNK_ROWS, 2**63) - 1
                ranges.append((first, last))
                first = connection.execute(f'SELECT min(rowid) FROM "{table}" WHERE rowid > ?', (last,)).fetchone()[0]
                if first is not None and first <= last:
                    raise sqlite3.DatabaseError(f"the rows of {table} are out of order")
        return ranges

    def _fetch(self, query: str) -> pl.DataFrame:
        try:
            with (
                adbc_driver_sqlite.connect(self._uri) as database,
                adbc_driver_manager.AdbcConnection(database) as connection,
                adbc_driver_manager.AdbcStatement(connection) as statement,
            ):
                # The driver infers types from the first batch, so the whole range must be one batch.
                statement.set_options(**{"adbc.sqlite.query.batch_rows": str(CHUNK_ROWS + 1)})
                statement.set_sql_query(query)
                stream, _ = statement.execute_query()
                table = pa.RecordBatchReader.from_stream(stream).read_all()
            table.validate(full=True)
            if not any(pa.types.is_binary(field.type) for field in table.schema):
                return pl.DataFrame(table)
        except (adbc_driver_manager.Error, pa.ArrowException, OSError, UnicodeDecodeError):
            pass  # The slow path either copes (broken UTF-8, blobs) or names the damage.
        return self._fetch_as_text(query)

    def _fetch_as_text(self, query: str) -> pl.DataFrame:
        def text(value: object) -> str | None:
            if isinstance(value, bytes):
                return value.decode(errors="replace")
            return None if value is None else str(value)

        with self._connection() as connection:
            cursor = connection.execute(query)
            schema = {column[0]: pl.String for column in cursor.description}
            return pl.DataFrame([[text(value) for value in row] for row in cursor], schema=schema, orient="row")
