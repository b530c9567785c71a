"""Parsing of verifiers.toml, which has one table per verifier with its location and settings."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dualvnn.errors import InputError, format_suggestion
from dualvnn.files.reading import MB, read_text
from dualvnn.options import expand_user_path

CONFIG_FILE_NAME = "verifiers.toml"
_STRING_TYPE = (str, "a quoted string")
_KEY_TYPES: dict[str, tuple[type, str]] = {
    "adapter": _STRING_TYPE,
    "path": _STRING_TYPE,
    "python": _STRING_TYPE,
    "config": _STRING_TYPE,
    "vnnlib": _STRING_TYPE,
    "args": (list, 'a list of strings, such as ["--batch", "64"]'),
    "tuned": (bool, "true or false"),
}


@dataclass(frozen=True)
class VerifierConfig:
    """One table of verifiers.toml, with absolute paths."""

    adapter: str | None = None
    path: Path | None = None
    python: Path | None = None
    config: Path | None = None
    vnnlib: str | None = None
    args: tuple[str, ...] = ()
    tuned: bool = True
    source_file: Path | None = None  # the TOML file that contains the table


def load_verifier_configs(file: Path | None) -> dict[str, VerifierConfig]:
    """Return the tables of `file` by lower-case verifier name.

    If `file` is None, merge the user's file and the working directory's file, which takes precedence.
    """
    if file is not None:
        return _read_config_file(file)
    default_paths = [expand_path(f"~/.config/dualvnn/{CONFIG_FILE_NAME}", Path.cwd()), Path.cwd() / CONFIG_FILE_NAME]
    existing_paths = [path for path in default_paths if path.is_file() and path.stat().st_size]
    return {name: config for path in existing_paths for name, config in _read_config_file(path).items()}


def expand_path(text: str, base: Path) -> Path:
    """Return `text` as an absolute path, with `~` expanded and a relative path starting at `base`.

    Symbolic links are not resolved: a virtual environment's interpreter is one, and works only through its own path.
    """
    return base.absolute() / expand_user_path(text)


def _read_config_file(file: Path) -> dict[str, VerifierConfig]:
    try:
        tables = tomllib.loads(read_text(file, "verifier configuration", MB))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{file} is not valid TOML: {error}. Correct that line.") from None
    return {name.lower(): _parse_table(name, table, file) for name, table in tables.items()}


def _parse_table(name: str, table: Any, file: Path) -> VerifierConfig:
    """Convert the table `name` of `file`. Raise InputError for an invalid name, key or value type."""
    if not isinstance(table, dict):
        raise InputError(f"'{name}' in {file} is not a table. Put it under a heading such as [abcrown].")
    if not name[:1].isalnum() or not all(character.isalnum() or character in "-_." for character in name):
        raise InputError(f"cannot use the name '{name}' in {file}. Use letters, digits, '-', '_' and '.'.")
    for key, value in table.items():
        if key not in _KEY_TYPES:
            raise InputError(f"unknown key '{key}' under [{name}] in {file}. {format_suggestion(key, _KEY_TYPES)}")
        expected_type, description = _KEY_TYPES[key]
        strings = value if isinstance(value, list) else [value] if isinstance(value, str) else []
        if not isinstance(value, expected_type) or not all(
            isinstance(string, str) and "\0" not in string for string in strings
        ):
            raise InputError(f"'{key}' under [{name}] in {file} is {value!r}. Give {description}.")
    paths = {key: expand_path(table[key], file.parent) for key in ("path", "python", "config") if key in table}
    return VerifierConfig(**{**table, **paths, "args": tuple(table.get("args", ())), "source_file": file})
