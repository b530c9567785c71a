"""Terminal output: counts, sizes, tables, progress bars, and escaping of file names that are not UTF-8.

Python represents the undecodable bytes of a file name as lone surrogates, which cannot be encoded as UTF-8.
"""

import codecs
import io
import re
import shlex
import sys
from collections.abc import Iterable
from typing import Any

_ERROR_HANDLER = "dualvnn.escape"
_ESCAPED_BYTES = re.compile("[\udc80-\udcff]+")


def format_count(count: int, noun: str) -> str:
    """Return `count` with thousands separators, followed by `noun`, which gets an "s" unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_byte_size(byte_count: int) -> str:
    """Return `byte_count` in decimal MB, or in GB from 1 GB upward."""
    return f"{byte_count / 1e6:,.1f} MB" if byte_count < 1e9 else f"{byte_count / 1e9:,.2f} GB"


def format_table(rows: list[list[str]]) -> list[str]:
    """Return one line for each of `rows`, with the first column left-aligned and the others right-aligned."""
    first_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join([name.ljust(first_width), *map(str.rjust, cells, widths, strict=True)]).rstrip()
        for name, *cells in rows
    ]


def track_progress[T](items: Iterable[T], description: str, total: int | None, *, enabled: bool) -> Iterable[T]:
    """Wrap `items`, of length `total`, in a progress bar on stderr if `enabled` and stderr is a terminal."""
    if not enabled or not sys.stderr.isatty():
        return items
    from rich.console import Console
    from rich.progress import track

    return track(items, description, total=total, console=Console(stderr=True), transient=True)


def escape_undecodable(text: str) -> str:
    r"""Return `text` with each byte that is not UTF-8 escaped as `\xNN`. Valid text is unchanged."""
    return _ESCAPED_BYTES.sub(
        lambda match: match[0].encode(errors="surrogateescape").decode(errors="backslashreplace"), text
    )


def escape_json_strings(value: Any) -> Any:
    """Apply `escape_undecodable` to every string value in nested lists and dictionaries."""
    if isinstance(value, dict):
        return {key: escape_json_strings(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escape_json_strings(item) for item in value]
    return escape_undecodable(value) if isinstance(value, str) else value


def quote_shell_argument(text: str) -> str:
    """Quote `text` like `shlex.quote`, but with `$'...'` quoting if it contains bytes that are not UTF-8."""
    if not _ESCAPED_BYTES.search(text):
        return shlex.quote(text)
    return "$'" + escape_undecodable(re.sub(r"(['\\])", r"\\\1", text)) + "'"


def configure_standard_streams() -> None:
    """Make stdout and stderr escape what their encoding cannot represent, instead of raising UnicodeEncodeError."""
    codecs.register_error(_ERROR_HANDLER, _handle_encoding_error)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=_ERROR_HANDLER)


def _handle_encoding_error(error: UnicodeError) -> tuple[str | bytes, int]:
    if isinstance(error, UnicodeEncodeError) and (match := _ESCAPED_BYTES.match(error.object, error.start)):
        return escape_undecodable(match[0]).encode(), match.end()
    return codecs.backslashreplace_errors(error)
