"""Defer the import of packages that a verifier imports at start-up but rarely uses, until their first use."""

from __future__ import annotations

import contextlib
import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Iterator


class _DeferringImporter(MetaPathFinder, Loader):
    """Answers imports of `package_names` and their submodules with placeholder modules, until it is uninstalled."""

    def __init__(self, package_names: list[str]) -> None:
        self._package_names = package_names
        self._placeholder_names: list[str] = []

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        is_deferred = fullname.partition(".")[0] in self._package_names
        return ModuleSpec(fullname, self, is_package=True) if is_deferred else None

    def exec_module(self, module: ModuleType) -> None:
        self._placeholder_names.append(module.__name__)
        vars(module)["__getattr__"] = lambda name: self._get_attribute(module.__name__, name)

    def uninstall(self) -> None:
        """Remove this importer and its placeholders, so that later imports load the real modules."""
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        while self._placeholder_names:
            del sys.modules[self._placeholder_names.pop()]

    def _get_attribute(self, module_name: str, name: str) -> Any:
        """Return the real attribute or, while installed, a function that imports and calls it."""
        if name.startswith("__"):  # inspect.getmodule looks for __file__ in every module
            raise AttributeError(name)

        def load_attribute() -> Any:
            self.uninstall()
            return getattr(importlib.import_module(module_name), name)

        is_installed = self in sys.meta_path
        return (lambda *args, **keywords: load_attribute()(*args, **keywords)) if is_installed else load_attribute()


@contextlib.contextmanager
def defer_imports(package_names: list[str]) -> Iterator[None]:
    """Give the block placeholders for `package_names`. A name that it imports from one of them must be a function."""
    importer = _DeferringImporter(package_names)
    sys.meta_path.insert(0, importer)
    try:
        yield
    finally:
        importer.uninstall()
