"""`tangram sql`."""

import json as json_module
from datetime import date, time, timedelta
from decimal import Decimal
from math import isfinite
from typing import Any

from ..errors import ConfigError
from ..telemetry.schema import TABLES, tangram_home
from ..telemetry.store import connect
from .output import JsonFlag, Report, table

MAX_ROWS_SHOWN = 1000


def sql(query: str, /, *, json: JsonFlag = False) -> Report:
    """Query telemetry with DuckDB's SQL, also while runs are writing it.

    Parameters
    ----------
    query
        Such as "SELECT name, avg(act_s) FROM actions GROUP BY name".
    """
    import duckdb

    try:
        with connect(tangram_home()) as connection:
            if not connection.extract_statements(query):
                raise ConfigError("the query is empty")
            cursor = connection.execute(query)
            columns = [(column[0], str(column[1])) for column in cursor.description or ()]
            rows = cursor.fetchall() if json else cursor.fetchmany(MAX_ROWS_SHOWN + 1)
    except (duckdb.Error, OverflowError) as error:
        problem = " ".join(str(error).partition("\n\n")[0].splitlines()[:2])
        views = f" The views are {', '.join(TABLES)}." if "Table with name" in problem else ""
        raise ConfigError(problem + views) from None
    names = _distinct([name for name, _ in columns])
    if json:
        kinds = [kind for _, kind in columns]
        return Report(
            {"rows": [dict(zip(names, map(_plain, row, kinds), strict=True)) for row in rows]}
        )
    report = Report({}, [table((list(map(_cell, row)) for row in rows[:MAX_ROWS_SHOWN]), names)])
    if len(rows) > MAX_ROWS_SHOWN:
        report.parts.append(f"These are the first {MAX_ROWS_SHOWN} rows; --json gives all.")
    return report


def _distinct(names: list[str]) -> list[str]:
    distinct: list[str] = []
    for name in names:
        while name in distinct:
            name += "_"
        distinct.append(name)
    return distinct


def _plain(value: Any, kind: str = "") -> Any:
    if kind == "JSON" and value is not None:
        return json_module.loads(value, parse_constant=lambda _: None)
    if isinstance(value, float | Decimal):
        return float(value) if isfinite(value) else None
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return value.total_seconds()
    return value if isinstance(value, str | int | None) else str(value)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1000 else f"{value:.1f}"
    return "NULL" if value is None else str(value)
