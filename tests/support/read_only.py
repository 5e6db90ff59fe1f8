"""Checks that a read-only token changes nothing, on every route that a gateway's OpenAPI document has."""

import re
import sqlite3
from contextlib import closing


def list_operations(api, path_values):
    """Return (method, path template, path). A parameter that `path_values` lacks for its template is 1."""
    return [
        (method.upper(), template, re.sub(r"{\w+}", "1", path_values.get(template, template)))
        for template, operations in api.get("/openapi.json").json()["paths"].items()
        for method in operations
    ]


def dump_databases(directory, skipped_tables=()):
    dumps = {}
    for path in sorted(directory.glob("*.sqlite")):
        with closing(sqlite3.connect(path)) as connection:
            for (table,) in connection.execute("SELECT name FROM sqlite_schema WHERE type = 'table'").fetchall():
                if table not in skipped_tables:
                    dumps[path.name, table] = connection.execute(f"SELECT * FROM {table}").fetchall()
    return dumps


def assert_read_only_changes_nothing(api, directory, path_values=None, bodies=None, skipped_tables=()):
    """`api` has an operator's token. `bodies` is by (method, path template)."""
    token = api.post("/api/users", json={"name": "viewer", "role": "read-only"}).json()["token"]
    operations, expected_dump = list_operations(api, path_values or {}), dump_databases(directory, skipped_tables)
    for method, template, path in operations:
        body = None if method == "GET" else (bodies or {}).get((method, template), {})
        response = api.request(method, path, json=body, headers={"Authorization": f"Bearer {token}"})
        expected_codes = (200, 403, 404, 503 if path == "/readyz" else 200) if method == "GET" else (403,)
        assert response.status_code in expected_codes, (method, path, response.text)
    assert dump_databases(directory, skipped_tables) == expected_dump
    return operations
