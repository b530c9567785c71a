"""Versioned JSON: objects whose `format` field is a version number."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from dualvnn.errors import InputError
from dualvnn.files.reading import MB, read_text

MAX_MANIFEST_BYTES = 2000 * MB
_MALFORMED_JSON_ERRORS = (ValueError, KeyError, TypeError, AttributeError, RecursionError)


class JsonRecord(BaseModel):
    """The base class of immutable pydantic models that are stored as JSON. NaN and infinity are rejected."""

    model_config = ConfigDict(frozen=True, defer_build=True, allow_inf_nan=False)


def read_record[R: JsonRecord](record_type: type[R], path: Path, hint: str) -> R:
    """Read a `record_type` from the JSON file `path`. If it is malformed, raise InputError ending in `hint`."""
    record = parse_record(record_type, read_text(path, "file", MAX_MANIFEST_BYTES), path)
    if record is None:
        raise InputError(f"{path} is corrupt. {hint}")
    return record


def parse_record[R: JsonRecord](record_type: type[R], text: str | bytes, path: Path) -> R | None:
    """Parse `text`, the content of `path`, as a `record_type`, or return None if it is malformed.

    Raise InputError if its version is newer than the default of the `format` field of `record_type`.
    """
    supported_version = record_type.model_fields["format"].default
    try:
        return record_type.model_validate(parse_versioned_json(text, path, supported_version, accept_older=True))
    except _MALFORMED_JSON_ERRORS:
        return None


def encode_record(record: JsonRecord) -> bytes:
    """Return `record` as indented JSON with a trailing newline."""
    return record.model_dump_json(indent=1).encode() + b"\n"


def parse_versioned_json(
    text: str | bytes,
    path: Path,
    supported_version: int | None,
    *,
    accept_older: bool = False,
    require_generator: bool = False,
) -> Any:
    """Parse `text`, the content of `path`. Malformed content raises one of `_MALFORMED_JSON_ERRORS`.

    Raise InputError unless the `format` field is `supported_version`, or lower with `accept_older`. None accepts any
    version. With `require_generator`, also raise InputError unless the `generator` field is "dualvnn".
    """
    content = json.loads(text)
    if require_generator and not (isinstance(content, dict) and content.get("generator") == "dualvnn"):
        raise InputError(f"{path} was not written by dualvnn. Move it away, or use another directory.")
    version = content.get("format")
    if supported_version is None or version == supported_version or (accept_older and version < supported_version):
        return content
    raise InputError(f"{path} has format {version}, and this dualvnn reads {supported_version}. Upgrade dualvnn.")


def read_optional_json[T](path: Path, supported_version: int | None, convert: Callable[[Any], T]) -> T | None:
    """Return the result of `convert` on the parsed JSON of `path`, a cache or marker file.

    Return None if `path` is unreadable, is malformed, or fails the version check of `parse_versioned_json`.
    """
    try:
        return convert(parse_versioned_json(path.read_bytes(), path, supported_version))
    except (OSError, InputError, *_MALFORMED_JSON_ERRORS):
        return None


def encode_versioned_json(version: int, fields: dict[str, Any]) -> bytes:
    """Return `fields`, preceded by a `format` field of `version`, as one line of JSON without a newline."""
    return json.dumps({"format": version} | fields).encode()
