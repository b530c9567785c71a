"""Serialise and write report.html, report.csv and report.json. Only an earlier report's files are replaced."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dualvnn.errors import InputError
from dualvnn.files.csv_tables import format_csv_table
from dualvnn.files.writing import write_atomically
from dualvnn.formatting import escape_json_strings, escape_undecodable
from dualvnn.reporting.rows import Row

JSON_FORMAT_VERSION = 1
HTML_FILENAME, CSV_FILENAME, JSON_FILENAME = "report.html", "report.csv", "report.json"
HTML_SIGNATURE = b'<meta name="generator" content="dualvnn">'
_FILE_SIGNATURES = {  # bytes in the first 500 of each file that identify it as dualvnn's output
    HTML_FILENAME: HTML_SIGNATURE,
    CSV_FILENAME: b"instance,network,image,label,true_label,",
    JSON_FILENAME: b'"generator": "dualvnn"',
}


def validate_output_directory(directory: Path, signatures: Mapping[str, bytes] = _FILE_SIGNATURES) -> None:
    """Raise InputError if `directory` is a file, or if a file named in `signatures` exists and lacks its signature."""
    if os.path.lexists(directory) and not directory.is_dir():
        raise InputError(f"{directory} is a file. Give --out a directory.")
    for filename, signature in signatures.items():
        if os.path.lexists(directory / filename) and signature not in _read_file_prefix(directory / filename):
            raise InputError(f"{directory / filename} exists, and dualvnn did not write it. Move it, or change --out.")


def write_report(directory: Path, text_by_filename: dict[str, str]) -> None:
    """Write each file of `text_by_filename` atomically in `directory`. Raise InputError if a write fails."""
    try:
        for filename, text in text_by_filename.items():
            write_atomically(directory / filename, escape_undecodable(text).encode(errors="replace"))
    except OSError as error:
        raise InputError(
            f"cannot write the report in {directory}: {error.strerror}. Give --out another directory."
        ) from None


def format_csv(rows: list[dict[str, Any]]) -> str:
    """Return the text of report.csv for `rows`, each of which is the result of `Row.flat`."""
    return format_csv_table(Row.get_column_names(), (row.values() for row in rows))


def format_json(content: dict[str, Any]) -> str:
    """Return the text of report.json: the format version and generator name, followed by `content`."""
    return json.dumps({"format": JSON_FORMAT_VERSION, "generator": "dualvnn"} | escape_json_strings(content)) + "\n"


def _read_file_prefix(path: Path) -> bytes:
    """Return the first 500 bytes of `path`, or no bytes if it cannot be read."""
    try:
        with path.open("rb") as file:
            return file.read(500)
    except OSError:
        return b""
