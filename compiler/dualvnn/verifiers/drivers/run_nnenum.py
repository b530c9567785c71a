"""Run nnenum with the arguments of `python -m nnenum.nnenum`, and add the counterexample to the result file."""

import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from nnenum import nnenum as front_end


def main() -> None:
    """Run nnenum's front end on `sys.argv`, print the solve time, and complete the result file."""
    results = []
    enumerate_network = front_end.enumerate_network

    def enumerate_and_record(*args: Any, **kwargs: Any) -> Any:
        results.append(enumerate_network(*args, **kwargs))
        return results[-1]

    front_end.enumerate_network = enumerate_and_record
    start_time = time.perf_counter()
    front_end.main()
    print(f"\nSolving took {time.perf_counter() - start_time} s")

    result_path = Path(sys.argv[4])
    if result_path.read_text() == "none":
        result_path.write_text("unknown")
    elif results and results[-1].result_str == "unsafe":  # "unsafe (unconfirmed)" has no counterexample
        lines = ["sat"]
        for prefix, values in (("X", results[-1].cinput), ("Y", results[-1].coutput)):
            lines += [f"({prefix}_{index} {float(value)!r})" for index, value in enumerate(np.ravel(values))]
        result_path.write_text("\n".join(lines))


if __name__ == "__main__":
    main()
