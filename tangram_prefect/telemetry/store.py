"""The files under TANGRAM_HOME: views over logs and Parquet, and compaction of one to the other.

DuckDB lets only one process open a database for writing. So `telemetry.duckdb` holds nothing but
views, and is replaced whole, never opened, when they change.
"""

import glob
import os
import subprocess
import sys
import time
import zlib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ..owner import is_dead
from .schema import FORMAT_VERSION, TABLES, TIME, table_folder

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

DATABASE = "telemetry.duckdb"
# A query that has listed a log must still find it, so a log outlives its Parquet by this long.
LOG_GRACE_SECONDS = 60


def connect(home: Path) -> "DuckDBPyConnection":
    """A private in-memory database with the views. It takes no lock on anything."""
    if not _is_prepared(home):
        _prepare(home)
    connection = _duckdb()
    connection.execute(_view_definitions(home))
    return connection


def prepare_home(home: Path) -> None:
    """Create the folders and `telemetry.duckdb`, unless they are up to date.

    A child process does it, which spares the caller DuckDB's 40 MB and its threads.
    """
    if _is_prepared(home):
        return
    for seed in _seeds(home).values():
        seed.parent.mkdir(parents=True, exist_ok=True)
    program = (
        f"import sys, pathlib; sys.path[:] = sys.argv[2:]; from {__name__} import _prepare; "
        "_prepare(pathlib.Path(sys.argv[1]))"
    )
    command = [sys.executable, "-c", program, str(home), *map(str, sys.path)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(
            done.stderr.strip().rpartition("\n")[2] or f"exit code {done.returncode}"
        )


def _seeds(home: Path) -> dict[str, Path]:
    """A pattern that matches no file is an error in DuckDB, so each table has empty ones."""
    return {table: table_folder(home, table) / "empty.jsonl" for table in TABLES}


def _stamp(home: Path) -> Path:
    return home / "telemetry" / f"views-{zlib.crc32(os.fsencode(_view_definitions(home))):08x}"


def _is_prepared(home: Path) -> bool:
    needed = (_stamp(home), home / DATABASE, *_seeds(home).values())
    return all(path.exists() for path in needed)


def _prepare(home: Path) -> None:
    with _duckdb() as connection:
        for table, seed in _seeds(home).items():
            seed.parent.mkdir(parents=True, exist_ok=True)
            seed.touch()
            _write_parquet(connection, table, seed)
    scratch = _scratch_name(home / DATABASE)
    with _duckdb(str(scratch)) as connection:
        connection.execute(_view_definitions(home))
    scratch.replace(home / DATABASE)
    for outdated in (home / "telemetry").glob("views-*"):
        outdated.unlink(missing_ok=True)
    _stamp(home).touch()


def compact(home: Path, finished: Collection[Path] = ()) -> None:
    """Turn finished logs, and those of dead processes, into Parquet."""
    for table in TABLES:
        for log in table_folder(home, table).glob("*-*.jsonl"):
            parquet = log.with_suffix(".parquet")
            if parquet.exists():
                if time.time() - parquet.stat().st_mtime > LOG_GRACE_SECONDS:
                    with suppress(PermissionError):
                        log.unlink(missing_ok=True)
            elif log in finished or is_dead(log.name.partition("-")[0]):
                with _duckdb() as connection:
                    _write_parquet(connection, table, log)


def _duckdb(database: str = ":memory:") -> "DuckDBPyConnection":
    import duckdb  # A run needs it only as it ends.

    return duckdb.connect(database)


def _write_parquet(connection: "DuckDBPyConnection", table: str, log: Path) -> None:
    target = log.with_suffix(".parquet")
    scratch = _scratch_name(target)
    rows = _read_logs(table, glob.escape(str(log)))
    connection.execute(f"COPY ({rows}) TO {_literal(str(scratch))} (FORMAT parquet)")
    scratch.replace(target)


def _view_definitions(home: Path) -> str:
    views = [f"CREATE VIEW telemetry_format AS SELECT {FORMAT_VERSION} AS version"]
    for table, columns in TABLES.items():
        folder = glob.escape(str(table_folder(home, table)))
        views.append(
            f"CREATE VIEW {table} AS WITH stored AS "
            f"(SELECT * FROM read_parquet({_literal(folder + '/*.parquet')}, "
            "union_by_name = true, hive_partitioning = false)) "
            "SELECT * FROM stored UNION ALL BY NAME "
            f"SELECT * FROM ({_read_logs(table, folder + '/*.jsonl')}) "
            f"ANTI JOIN stored USING ({next(iter(columns))})"
        )
    return ";\n".join(views)


def _read_logs(table: str, pattern: str) -> str:
    columns = TABLES[table]
    stored = ", ".join(
        f"'{name}': '{'DOUBLE' if kind == TIME else kind}'" for name, kind in columns.items()
    )
    shown = ", ".join(
        f'to_timestamp("{name}") AS "{name}"' if kind == TIME else f'"{name}"'
        for name, kind in columns.items()
    )
    # A line that is still being written reads as a row of nulls.
    return (
        f"SELECT {shown} FROM read_json({_literal(pattern)}, format = 'newline_delimited', "
        f"columns = {{{stored}}}, ignore_errors = true, hive_partitioning = false) "
        f"WHERE {next(iter(columns))} IS NOT NULL"
    )


def _scratch_name(path: Path) -> Path:
    return path.with_name(f"scratch_{os.urandom(6).hex()}.tmp")


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
