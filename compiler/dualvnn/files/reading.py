"""Size-limited reading of input files, uncompressed or gzip-compressed, as bytes, text or CSV rows."""

import csv
import gzip
import io
import re
import zlib
from itertools import islice
from pathlib import Path

from dualvnn.errors import InputError

MB = 10**6
_CHUNK_BYTES = 1 << 22

MAX_CSV_BYTES = 100 * MB
_DELIMITERS = "\t;,"  # In order of preference: on a line with a tab or semicolon, a comma is a decimal comma.
_SAMPLE_LINE_COUNT = 100
# Quoted fields, and tabs that only align columns.
_IGNORED_IN_DELIMITER_DETECTION = re.compile(r'"[^"]*"|(?<=[,;])\t+')


def resolve_gz_path(path: Path) -> Path:
    """Return `path` with .gz appended if only that file exists, and otherwise `path`.

    VNN-COMP's instances.csv lists compressed files without their .gz suffix.
    """
    compressed_path = Path(f"{path}.gz")
    return compressed_path if not path.exists() and compressed_path.exists() else path


def strip_gz_suffix(path: Path) -> Path:
    """Return `path` without its .gz suffix, if it has one."""
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path


def read_bytes(path: Path, description: str, max_bytes: int) -> bytes:
    """Return the decompressed content of `path`, or of `path`.gz if only that exists.

    Raise InputError if the file is unreadable, empty or larger than `max_bytes`. `description` names the file in error
    messages, such as "spec".
    """
    chunks, byte_count = [], 0
    try:
        path = resolve_gz_path(path)
        size_error = InputError(f"the {description} {path} contains more than the limit of {max_bytes / MB:,.0f} MB.")
        if path.stat().st_size > max_bytes:
            raise size_error
        with path.open("rb") if strip_gz_suffix(path) == path else gzip.open(path) as file:
            while chunk := file.read(_CHUNK_BYTES):
                chunks.append(chunk)
                byte_count += len(chunk)
                if byte_count > max_bytes:
                    raise size_error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"cannot decompress the {description} {path}: {error}. Get a complete copy of it.") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read the {description} {path}: {reason}. Check the path.") from None
    if not byte_count:
        raise InputError(f"the {description} {path} is empty. Get a complete copy of it.")
    return b"".join(chunks)


def read_text(path: Path, description: str, max_bytes: int) -> str:
    """Return the result of `read_bytes` decoded as UTF-8, without any byte-order mark."""
    try:
        return read_bytes(path, description, max_bytes).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"the {description} {path} is not UTF-8 text. Check the file, or save it as UTF-8.") from None


def read_csv_rows(path: Path, description: str) -> list[tuple[int, list[str]]]:
    """Return the line number and the stripped fields of each non-empty row, without trailing empty fields.

    The delimiter of `path` is detected, and a spreadsheet's `sep=` line is skipped. `description` names the file in
    error messages.
    """
    lines = io.StringIO(read_text(path, description, MAX_CSV_BYTES), newline=None).readlines()
    lines = ["" if line.strip(' "').lower().startswith("sep=") else line for line in lines]
    sample = [
        _IGNORED_IN_DELIMITER_DETECTION.sub("", line.strip())
        for line in islice(filter(str.strip, lines), _SAMPLE_LINE_COUNT)
    ]
    delimiter = max(_DELIMITERS, key=lambda candidate: sum(candidate in line for line in sample))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = []
    try:
        for row in reader:
            fields = [field.strip() for field in row]
            while fields and not fields[-1]:
                fields.pop()
            if fields:
                rows.append((reader.line_num, fields))
    except csv.Error as error:
        raise InputError(
            f"cannot read line {reader.line_num} of the {description} {path}: {error}. Save it as CSV."
        ) from None
    return rows
