"""Resolution of `NAME` or `NAME=PATH`, and of the user's settings, to installed verifiers."""

import os
import re
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dualvnn.errors import InputError, format_suggestion
from dualvnn.options import Settings, to_absolute_path
from dualvnn.verifiers.adapter import InstallLocation, find_managed_python
from dualvnn.verifiers.adapters import ADAPTERS, canonicalize_name
from dualvnn.verifiers.config import CONFIG_FILE_NAME, VerifierConfig, expand_path, load_verifier_configs
from dualvnn.verifiers.records import Verifier

_INTERPRETER_PATHS = (".venv/bin/python", "venv/bin/python", "bin/python")

_PREFERENCE_ORDER = ("abcrown", "neuralsat", "nnenum", "marabou", "venus", "vibecheck")


@dataclass(frozen=True)
class VerifierStatus:
    """The result of searching for one verifier."""

    name: str
    verifier: Verifier | None
    hint: str = ""  # if `verifier` is None: what is missing and how to install it


def locate(choice: str, file: Path | None = None) -> Verifier:
    """Return the installed verifier for `choice`, which is `NAME` or `NAME=PATH`.

    `file` replaces the default verifiers.toml files. Raise InputError if the verifier is unknown or not installed.
    """
    configs = _load_configs_with_defaults(file)
    requested_name, has_path, path = choice.partition("=")
    name = canonicalize_name(requested_name)
    if name not in configs:
        raise InputError(f"unknown verifier '{requested_name}'. {format_suggestion(requested_name, configs)}")
    config = configs[name]
    if not has_path:
        return _resolve_config(name, config)
    if not path:
        raise InputError(f"'{choice}' has no path. Give {name}=PATH, or {name} alone.")
    # An explicit path is a different installation, so the configured interpreter does not apply.
    install_path = expand_path(path, Path.cwd())
    verifier = _resolve_config(name, replace(config, path=install_path, python=None))
    if name == verifier.adapter and ADAPTERS[name].is_generic:  # distinct names in the results
        return replace(verifier, name=f"{name}-{re.sub(r'[^A-Za-z0-9_.-]', '_', install_path.name)}")
    return verifier


def list_verifiers(file: Path | None = None) -> list[VerifierStatus]:
    """Return the status of each built-in or configured verifier. `file` replaces the default verifiers.toml."""
    statuses = []
    for name, config in _load_configs_with_defaults(file).items():
        try:
            statuses.append(VerifierStatus(name, _resolve_config(name, config)))
        except InputError as error:
            statuses.append(VerifierStatus(name, None, str(error)))
    return statuses


def _load_configs_with_defaults(file: Path | None) -> dict[str, VerifierConfig]:
    user_configs = {canonicalize_name(name): config for name, config in load_verifier_configs(file).items()}
    return dict.fromkeys(ADAPTERS, VerifierConfig()) | user_configs


def _resolve_config(name: str, config: VerifierConfig) -> Verifier:
    """Validate `config` and return its installed verifier. Raise InputError with a hint on failure."""
    adapter_name = canonicalize_name(config.adapter or name)
    source_location = f"under [{name}] in {config.source_file or CONFIG_FILE_NAME}"
    if adapter_name not in ADAPTERS:
        raise InputError(
            f"no adapter is called '{adapter_name}'. Set 'adapter' {source_location}. "
            f"{format_suggestion(adapter_name, ADAPTERS)}"
        )
    adapter = ADAPTERS[adapter_name]
    if config.config and not adapter.accepts_config:
        raise InputError(f"{adapter_name} takes no settings file. Replace 'config' with 'args' {source_location}.")
    vnnlib = config.vnnlib or adapter.vnnlib_versions[0]
    if vnnlib not in adapter.vnnlib_versions:
        versions = " or ".join(adapter.vnnlib_versions)
        raise InputError(
            f"{adapter_name} reads VNN-LIB {versions}, not '{vnnlib}'. Correct 'vnnlib' {source_location}."
        )
    for key, path in (("path", config.path), ("python", config.python), ("config", config.config)):
        if path and not path.exists():
            raise InputError(f"the {key} of {name}, {path}, does not exist. Correct it, or install {name} there.")
    if config.python and not (config.python.is_file() and os.access(config.python, os.X_OK)):
        raise InputError(f"cannot run {config.python}. Set 'python' {source_location} to an interpreter's own file.")

    location = _select_install_location(config, adapter_name)
    entry_point = adapter.find_entry_point(location)
    if entry_point is None:
        if adapter.is_generic and config.path is None:
            raise InputError(f"{name} needs a path. {adapter.install_hint}")
        search_scope = f"in {config.path or config.python}" if config.path or config.python else "on this machine"
        raise InputError(f"cannot find {name} {search_scope}. {adapter.install_hint}")
    return Verifier(
        name,
        adapter_name,
        entry_point,
        location.python,
        vnnlib,
        config.args,
        config.config,
        config.tuned,
        vnnlib_pinned=config.vnnlib is not None,
    )


def _select_install_location(config: VerifierConfig, adapter_name: str) -> InstallLocation:
    """Return the path and the interpreter to search.

    The interpreter is, in order of precedence: `config.python`, the one under `config.path`, the one that
    `install_verifier` made for `adapter_name`, and dualvnn's own.
    """
    path, python = config.path, config.python
    if path is None and python is None and (managed_python := find_managed_python(adapter_name)):
        return InstallLocation(None, managed_python)
    if path and path.is_file() and re.fullmatch(r"python[\d.]*", path.name):
        return InstallLocation(None, python or path)
    if python is None and path and path.is_dir():
        python = next((path / name for name in _INTERPRETER_PATHS if (path / name).is_file()), None)
    return InstallLocation(path, python or Path(sys.executable))


def resolve_verifiers(choices: Sequence[str | Verifier], settings: Settings) -> list[Verifier]:
    """Return the distinct verifiers for `choices`, with the overrides in `settings` applied.

    Raise InputError if there is none, if two have the same name, or if an override does not apply.
    """
    file = to_absolute_path(settings.verifiers_file)
    settings_file, args = to_absolute_path(settings.config), settings.args
    verifiers = list(
        dict.fromkeys(choice if isinstance(choice, Verifier) else locate(choice, file) for choice in choices)
    )
    if not verifiers:
        raise InputError("no verifier was named. Give --verifier NAME; dualvnn verifiers lists them.")
    for name, count in Counter(verifier.name for verifier in verifiers).items():
        if count > 1:
            raise InputError(f"{count} different verifiers are called {name}. Name each in verifiers.toml.")
    if (args or settings_file) and len(verifiers) > 1:
        raise InputError(
            "--verifier-arg and --verifier-config need a single verifier. For several, use verifiers.toml."
        )
    if settings_file and not ADAPTERS[verifiers[0].adapter].accepts_config:
        raise InputError(f"{verifiers[0].name} takes no settings file. Use --verifier-arg.")
    return [
        replace(
            verifier,
            args=(*verifier.args, *args),
            config=settings_file or verifier.config,
            tuned=verifier.tuned and not settings.plain,
        )
        for verifier in verifiers
    ]


def locate_preferred_verifier(file: Path | None) -> Verifier:
    """Return the first installed verifier in order of preference. Raise InputError if none is installed."""
    for name in _PREFERENCE_ORDER:
        try:
            return locate(name, file)
        except InputError:
            continue
    for status in list_verifiers(file):
        if status.verifier:
            return status.verifier
    raise InputError(
        f"no verifier is installed. Marabou is lightweight. {ADAPTERS['marabou'].install_hint}\n"
        "dualvnn verifiers shows how to install the others."
    )
