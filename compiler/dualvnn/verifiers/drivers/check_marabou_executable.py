"""Usage: check_marabou_executable.py NETWORK SPEC RESULT

Writes to RESULT why an `unsat` of the Marabou executable would be invalid, or nothing if it would be valid. The
executable gets the original files, so they must need none of the repairs and scaling of run_marabou.py.
"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING


def find_unsoundness_reason(network_path: str, spec_path: str) -> str:
    """Return why the executable's `unsat` could be wrong on this network and spec, or "" if it is reliable."""
    try:
        if TYPE_CHECKING:
            from .marabou_driver.instances import MarabouInstance
        else:  # a script has no parent package
            from marabou_driver.instances import MarabouInstance
    except ImportError as error:
        return f"the instance cannot be checked, because {sys.executable} lacks the module {error.name}"
    try:
        instance = MarabouInstance(network_path, spec_path, remove_activation=False)
    except Exception as error:  # the executable must still run, because its `sat` can be replayed
        return " ".join(str(error).split()) or type(error).__name__
    if instance.query.needs_scaling or instance.query.narrow_count:
        return "the network has intervals or weights on a scale that its absolute tolerance of 1e-5 cannot resolve"
    return next(iter(instance.parser.executable_discrepancies), "")


if __name__ == "__main__":
    Path(sys.argv[3]).write_text(find_unsoundness_reason(sys.argv[1], sys.argv[2]), encoding="utf-8")
