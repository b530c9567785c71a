"""CSV text that is safe to open in a spreadsheet."""

import csv
import io
import json
from collections.abc import Iterable
from typing import Any


def format_csv_table(column_names: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
    """Return a header of `column_names`, followed by `rows`. None becomes an empty field."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(column_names)
    writer.writerows(map(format_csv_value, row) for row in rows)
    return buffer.getvalue()


def format_csv_value(value: Any) -> Any:
    """Return `value` as a CSV field, with booleans, lists and dictionaries encoded as JSON.

    Prefix an apostrophe to text that starts with `=`, `+`, `-` or `@`, so that a spreadsheet does not evaluate it as a
    formula.
    """
    if isinstance(value, bool | list | dict):
        return json.dumps(value)
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
