"""A static scan of shell scripts, and of the scripts that they name, for commands that must not run.

The scan is lexical and evaluates no variable, so it cannot detect a command or a path that is assembled at run time.
"""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from dualvnn.files.reading import MB, read_bytes

_QUOTED = r"""\\.|'[^']*'|"(?:\\.|[^"\\])*+\""""
# A `#` starts a comment only at the start of a word: not in `$#` or `${name##*/}`.
_QUOTED_OR_COMMENT = re.compile(rf"({_QUOTED})|(?<![^\s;&|(])#.*")
# An echo or printf whose output goes to no pipe or file.
_QUOTED_OR_MESSAGE = re.compile(
    rf"{_QUOTED}|((?:^|;|&&|\|\|)\s*+(?:(?:then|else|do|\{{)\s++)?(?:echo|printf)\s"
    rf"""(?:{_QUOTED}|>&2|[^\\"';&|<>()])*+(?=$|;|&&|\|\|))"""
)
_SHELL_INVOCATION = re.compile(r"(?:^|[\s;&|({/])(?:source|\.|(?:ba|da|k|z)?sh)\s")
_SHELL_SHEBANG = re.compile(rb"#!.*\b(?:ba|da|k|z)?sh\b")
_WORD = re.compile(rf"""(?:{_QUOTED}|[^\s;&|()<>`=:"'\\])+""")
_BARE_WORD = re.compile(r"[^\s;&|()<>`=:]+")
_THROUGH_LAST_EXPANSION = re.compile(r".*(?:\$\w+|[})`])/*")
_COMMAND_SUBSTITUTION = re.compile(r"\$\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)|`[^`]*`")
_HOME_DIRECTORY = re.compile(r"^(?:~|\$HOME|\$\{HOME\})(?=/)")
_HEADER_BYTES = 1024

_Language = Literal["shell", "other"]


@dataclass(frozen=True)
class ScriptLine:
    """One logical line of a script, with continuation lines joined."""

    path: Path
    number: int
    text: str
    code: str  # `text` without its comment and, in a shell script, without printed messages
    is_shell: bool

    def mentions_program(self, name: str) -> bool:
        """Return whether the line has `name` as a word, with or without a directory.

        Any position counts in a shell script, since `env`, `xargs`, `sh -c` and variables all run their argument.
        In another language, only a string literal that is a command line counts.
        """
        pattern = rf"(?<![\w.$])(?<![\w-]-){name}(?![\w./=-])"
        if self.is_shell:
            return bool(re.search(pattern, _remove_quotes(self.code)))
        return bool(re.search(rf"""["'`](?:[^"']*[;&|(])?\s*(?:[^\s"']*/)?{pattern}""", self.code))


def scan_scripts(scripts: Sequence[Path], working_directory: Path) -> Iterator[ScriptLine]:
    """Yield the lines of the shell `scripts` and, recursively, of every script that a shell script names."""
    pending: list[tuple[Path, _Language]] = [(path, "shell") for path in scripts]
    visited = {path.resolve() for path in scripts}
    directories = {working_directory.resolve()}
    while pending:
        path, language = pending.pop(0)
        directories |= {path.parent.resolve(), path.resolve().parent}
        for line in _read_lines(path, language):
            yield line
            if not line.is_shell:
                continue
            for target in _resolve_paths(line.code, directories):
                if target.is_dir():  # it may be the argument of `cd`, or the value of a variable
                    directories.add(target)
                elif target not in visited and (target_language := _detect_language(target, line.code)):
                    visited.add(target)
                    pending.append((target, target_language))


def _read_lines(path: Path, language: _Language) -> Iterator[ScriptLine]:
    content = read_bytes(path, "script", 10 * MB).decode(errors="replace") if path.stat().st_size else ""
    continuation = ""
    for number, text in enumerate([*content.split("\n"), ""], start=1):
        code = _QUOTED_OR_COMMENT.sub(lambda match: match[1] or "", continuation + text)
        if code.endswith("\\"):
            continuation = code[:-1]
            continue
        text, continuation = (continuation + text).strip(), ""
        if language == "shell":
            code = _QUOTED_OR_MESSAGE.sub(_remove_message, code)
        yield ScriptLine(path, number, text, code, language == "shell")


def _remove_message(match: re.Match[str]) -> str:
    has_substitution = "$(" in match[0] or "`" in match[0]
    return "" if match[1] and not has_substitution else match[0]


def _remove_quotes(code: str) -> str:
    return re.sub(r"""["'\\]""", "", code)


def _resolve_paths(code: str, directories: set[Path]) -> list[Path]:
    """Return the existing paths that the words of `code` can denote. An expansion matches any of `directories`."""
    # Quotes contain either one path with spaces or a nested command, so both interpretations are tried.
    code_variants = {code, _COMMAND_SUBSTITUTION.sub("${_}", code)}
    words = {_remove_quotes(word) for variant in code_variants for word in _WORD.findall(variant)}
    words |= {word for variant in code_variants for word in _BARE_WORD.findall(_remove_quotes(variant))}
    paths: set[Path] = set()
    for word in words:
        word = _HOME_DIRECTORY.sub(lambda _: os.environ.get("HOME", ""), word)
        name = _THROUGH_LAST_EXPANSION.sub("", word)
        if "\0" in name or not re.search(r"\w|\.\.", name):
            continue
        for directory in directories:
            paths.add(directory / name)
            if "*" in name:
                matches = glob.glob(name, root_dir=directory)  # noqa: PTH207 (Path.glob refuses an absolute pattern)
                paths.update(filter(Path.is_file, (directory / match for match in matches)))
    return sorted({path.resolve() for path in paths if path.exists()})


def _detect_language(path: Path, code: str) -> _Language | None:
    """Return the language of `path`, which the line `code` names, or None if it is not a readable script."""
    if not path.is_file():
        return None
    try:
        with path.open("rb") as file:
            header = file.read(_HEADER_BYTES)
    except OSError:
        return None
    if b"\0" in header:
        return None
    if _SHELL_SHEBANG.match(header) or path.suffix in (".sh", ".bash"):
        return "shell"
    if header.startswith(b"#!") or path.suffix == ".py":
        return "other"
    # A shell also runs a file without a shebang, if it is sourced or executable.
    return "shell" if _SHELL_INVOCATION.search(code) or (not path.suffix and os.access(path, os.X_OK)) else None
