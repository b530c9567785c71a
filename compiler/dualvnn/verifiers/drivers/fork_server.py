"""Usage: fork_server.py REPLY_DESCRIPTOR SCRIPT [MODULE | -PACKAGE ...]

Import a verifier's dependencies once, then fork one child for each request. The child runs SCRIPT as `__main__`.
Each MODULE is imported too, and the import of each PACKAGE is deferred until a child uses it.

Requests are lines of JSON on standard input, with `argv` and `directory`. Replies are lines of JSON on
REPLY_DESCRIPTOR: `ready` once, then `pid` and `status` for each request. The server runs none of the verifier's code
beyond its imports, so no state passes from one instance to the next, and CUDA stays uninitialised.
"""

from __future__ import annotations

import ast
import atexit
import contextlib
import ctypes
import gc
import importlib
import io
import json
import os
import runpy
import signal
import sys
import threading
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from .deferred_imports import defer_imports
else:
    from deferred_imports import defer_imports

_PR_SET_PDEATHSIG = 1
_LIBC = ctypes.CDLL(None)


def preload_modules(script: Path, module_names: list[str]) -> None:
    """Run the import statements at the start of `script`, then import `module_names`.

    Errors are ignored: a child that needs the module raises them again, into its own log.
    """
    with contextlib.suppress(Exception):
        tree = ast.parse(script.read_bytes())
        for statement in tree.body[1:] if ast.get_docstring(tree) else tree.body:
            if not isinstance(statement, (ast.Import, ast.ImportFrom)):
                break
            exec(compile(ast.Module([statement], []), str(script), "exec"), {})
    # torch's optimisers import torch._dynamo when they are created, which takes a second.
    for name in [*module_names, "torch._dynamo"]:
        if not name.startswith("torch.") or "torch" in sys.modules:  # a verifier without torch must not load it
            with contextlib.suppress(Exception):
                importlib.import_module(name)


def run_script(script: Path) -> int:
    """Run `script` as `__main__`, and return the exit status that the interpreter would give."""
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return request.code or 0
        print(request.code, file=sys.stderr)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def run_child(script: Path, request: dict[str, Any], reply_descriptor: int) -> NoReturn:
    """Serve `request` in a new session, with no access to the server's requests or replies."""
    status = 1
    try:
        os.setsid()
        if sys.platform == "linux":
            _LIBC.prctl(_PR_SET_PDEATHSIG, *map(ctypes.c_ulong, (signal.SIGKILL, 0, 0, 0)))
        send_reply(reply_descriptor, pid=os.getpid())  # before the script can end or stop the server
        os.close(reply_descriptor)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.chdir(request["directory"])
        sys.argv = request["argv"]
        status = run_script(script)
        # These are the steps of interpreter shutdown that have effects. Unloading torch's modules takes a second.
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
    except BaseException:
        traceback.print_exc()
        status = 1
    finally:
        flush_output()
        os._exit(status & 0xFF)


def flush_output() -> None:
    """Flush the standard streams, the files opened since `gc.freeze`, and the C library's output buffers."""
    open_files = [item for item in gc.get_objects() if issubclass(type(item), io.IOBase)]
    for stream in (sys.stdout, sys.stderr, *open_files):
        with contextlib.suppress(Exception):
            stream.flush()
    _LIBC.fflush(None)


def send_reply(descriptor: int, **message: object) -> None:
    """Write `message` to `descriptor` as one line of JSON."""
    os.write(descriptor, json.dumps(message).encode() + b"\n")


def main() -> None:
    """Preload the modules, then serve requests until standard input closes."""
    reply_descriptor, script, module_names = int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]
    os.set_inheritable(reply_descriptor, False)
    sys.argv, sys.path[0] = [str(script)], str(script.resolve().parent)
    gc.disable()
    with defer_imports([name[1:] for name in module_names if name.startswith("-")]):
        preload_modules(script, [name for name in module_names if not name.startswith("-")])
    gc.freeze()  # a collection in a child would write to every inherited object, and so copy its page
    gc.enable()
    flush_output()
    send_reply(reply_descriptor, ready=True)
    for line in sys.stdin.buffer:
        pid = os.fork()
        if pid == 0:
            run_child(script, json.loads(line), reply_descriptor)
        status = os.waitpid(pid, 0)[1]
        send_reply(reply_descriptor, status=-os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status))
    os._exit(0)


if __name__ == "__main__":
    main()
