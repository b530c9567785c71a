"""A fast import of onnxsim's `simplify`.

`import onnxsim` also imports about 200 modules for quantisation, and torch and SymPy if they are installed. That takes
seconds, and `compile` must not import torch.
"""

import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

_PACKAGE = "onnxsim"
_OPTIONAL_IMPORTS = ("sympy",)  # the simplifier uses it only to describe symbolic shapes


@cache
def import_simplify() -> Callable[..., Any]:
    """Return `onnxsim.simplify`, without running the package's `__init__`. A later `import onnxsim` is unaffected."""
    spec = None if _PACKAGE in sys.modules else importlib.util.find_spec(_PACKAGE)
    if spec:
        blocked_modules: dict[str, Any] = {name: None for name in _OPTIONAL_IMPORTS if name not in sys.modules}
        sys.modules.update(blocked_modules | {_PACKAGE: importlib.util.module_from_spec(spec)})
        try:
            return _import_function(f"{_PACKAGE}.onnx_simplifier")
        except ImportError, AttributeError:
            pass  # another release has other modules
        finally:
            _unload_modules([*blocked_modules, *(name for name in sys.modules if name.partition(".")[0] == _PACKAGE)])
    return _import_function(_PACKAGE)


def _import_function(module_name: str) -> Callable[..., Any]:
    simplify: Callable[..., Any] = importlib.import_module(module_name).simplify
    return simplify


def _unload_modules(names: list[str]) -> None:
    """Remove `names` from `sys.modules`, except extension modules, which cannot be initialised twice."""
    for name in names:
        if not isinstance(getattr(sys.modules[name], "__loader__", None), importlib.machinery.ExtensionFileLoader):
            del sys.modules[name]
