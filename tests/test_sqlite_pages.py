"""Rows decoded from a file's pages must be the rows that SQLite gives."""

import random
import sqlite3
from contextlib import closing

import polars as pl
import pytest

from nsys_diagnose import InputError
from nsys_diagnose.readers.sqlite import file as sqlite_file
from nsys_diagnose.readers.sqlite.file import SqliteFile
from nsys_diagnose.readers.tables import Packed

COLUMNS = {
    "row": ("rowid", pl.Int64),
    "a": ("a", pl.Int64),
    "text": ("text", pl.String),
    "b": ("b", pl.Int32),
    "both": (Packed((("b", 1), ("c", 2**20))), pl.Int64),
    "absent": ("absent", pl.Int64),
}
EDGES = [None, 0, 1, *(sign * 2**bits + off for bits in (7, 15, 23, 31, 47, 62) for sign in (1, -1) for off in (-1, 0))]


def database(path, draw, before="", after="", rows=3000):
    longest = draw.choice([0, 20, 120])
    pools = [draw.sample(EDGES, draw.choice([1, 2, len(EDGES)])), [None, 0, 1, -5, 300], draw.choice([[0, 1], [7]])]
    with closing(sqlite3.connect(path)) as db:
        db.executescript(f"{before}; CREATE TABLE t (a INT, unused, text TEXT, b INT, c INT); CREATE TABLE other (x)")
        for _ in range(rows):
            text = draw.choice([None, "é\0x"[: draw.randrange(4)] * draw.randrange(longest // 2 + 1)])
            a, b, c = map(draw.choice, pools)
            db.execute("INSERT INTO t VALUES (?, ?, ?, ?, ?)", (a, draw.choice([1.5, b"ab", None]), text, b, c))
            db.execute("INSERT INTO other VALUES (zeroblob(?))", (draw.choice([0, 0, 0, 300]),))  # interleaves pages
        db.commit()
        db.executescript(after)
    return SqliteFile(path, path)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(sqlite_file, "CHUNK_BYTES", 16_384)


@pytest.mark.parametrize("seed", range(24))
def test_plain_rows_need_no_query(seed, tmp_path, monkeypatch):
    draw = random.Random(seed)
    before = f"PRAGMA page_size = {[512, 4096, 65536][seed % 3]}; PRAGMA auto_vacuum = {seed % 2}"
    after = draw.choice(["", "DELETE FROM t WHERE rowid % 3 = 0", "UPDATE t SET rowid = rowid * 1000003 + 2e12"])
    file = database(tmp_path / "t.sqlite", draw, before, after, rows=draw.choice([1, 40, 3000]))
    queried = file.read("t", COLUMNS, where="1")
    monkeypatch.delattr(SqliteFile, "_select")
    assert file.read("t", COLUMNS).rows() == queried.rows() != []


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("PRAGMA encoding = 'UTF-16le'", ""),
        ("", "DELETE FROM t"),
        ("", "UPDATE t SET text = hex(zeroblob(5000)) WHERE rowid = 700"),
        ("", "UPDATE t SET text = CAST(x'6bff' AS TEXT) WHERE rowid = 700"),
        ("", "UPDATE t SET text = x'6b6c' WHERE rowid = 700"),
        ("", "UPDATE t SET b = 'text' WHERE rowid = 700"),
        ("", "UPDATE t SET b = 2.5 WHERE rowid = 700"),
        ("", "UPDATE t SET b = 1, c = 1 << 60 WHERE rowid = 700"),
        ("", "UPDATE t SET rowid = -4 WHERE rowid = 700"),
        ("", "ALTER TABLE t ADD COLUMN absent INT DEFAULT 5"),
        ("", "ALTER TABLE t ADD COLUMN absent INT AS (b + 1)"),
        ("", "ALTER TABLE t RENAME TO u; CREATE TABLE t (b INTEGER PRIMARY KEY, c); INSERT INTO t (c) SELECT c FROM u"),
    ],
)
def test_other_rows_are_left_to_sqlite(before, after, tmp_path):
    file = database(tmp_path / "t.sqlite", random.Random(1), before, after)
    wanted = {name: COLUMNS[name] for name in ("row", "text", "b", "both", "absent")}
    assert file.read("t", wanted).rows() == file.read("t", wanted, where="1").rows()


def test_pages_in_the_wrong_order_are_damage(tmp_path):
    path = tmp_path / "t.sqlite"
    first, second = (
        slice((page - 1) * 4096, page * 4096) for page in database(path, random.Random(1))._leaves("t")[1].pages[:2]
    )
    data = bytearray(path.read_bytes())
    data[first], data[second] = data[second], data[first]
    path.write_bytes(data)
    with pytest.raises(InputError, match="is damaged"):
        SqliteFile(path, path).read("t", COLUMNS)


@pytest.mark.parametrize("level", ["root", "leaf"])
@pytest.mark.parametrize("key", ["", "PRIMARY KEY"])
def test_a_page_that_no_longer_lists_all_its_cells_is_damage(tmp_path, level, key):
    path = tmp_path / "t.sqlite"
    with closing(sqlite3.connect(path)) as db, db:
        db.execute(f"CREATE TABLE t (a INTEGER {key}, b)")
        db.executemany("INSERT INTO t VALUES (?, 5)", [(number,) for number in range(3000)])
    data = bytearray(path.read_bytes())
    count_at = {"root": 1, "leaf": 3}[level] * 4096 + 3
    data[count_at : count_at + 2] = b"\0\1"
    path.write_bytes(data)
    with pytest.raises(InputError, match="do not add up"):
        SqliteFile(path, path).read("t", COLUMNS)


def test_damaged_pages_are_refused_or_read_as_sqlite_reads_them(tmp_path):
    path, draw = tmp_path / "t.sqlite", random.Random(5)
    database(path, draw, "PRAGMA page_size = 512", rows=400)
    whole, compared = path.read_bytes(), 0
    for _ in range(300):
        data = bytearray(whole)
        data[draw.randrange(1, len(data) // 512) * 512 + draw.choice([draw.randrange(16), draw.randrange(512)])] ^= (
            1 << draw.randrange(8)
        )
        path.write_bytes(data)
        try:
            found = SqliteFile(path, path).read("t", COLUMNS)["row"].to_list()
            with closing(sqlite3.connect(path)) as db:
                expected = [row for (row,) in db.execute("SELECT rowid FROM t")]
        except (InputError, sqlite3.DatabaseError):
            continue
        assert found == expected
        compared += 1
    assert compared > 100
