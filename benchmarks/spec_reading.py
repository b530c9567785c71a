"""Time the VNN-LIB parser at four input sizes, to show that it scales linearly.

python benchmarks/spec_reading.py
"""

import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np

from dualvnn.vnnlib.robustness import read_spec

INPUT_COUNTS = (3_072, 15_052, 150_528, 1_505_280)


def render_untargeted_spec(input_count: int, version: str) -> str:
    """Return an untargeted spec in VNN-LIB `version`, with the 17-digit bounds that real benchmarks have."""
    if version == "1.0":
        format_input, format_output = "X_{}".format, "Y_{}".format
        lines = [f"(declare-const {format_input(i)} Real)" for i in range(input_count)]
        lines += [f"(declare-const {format_output(j)} Real)" for j in range(10)]
    else:
        format_input, format_output = "X[0,{}]".format, "Y[0,{}]".format
        lines = [
            "(vnnlib-version <2.0>)",
            f"(declare-network N (declare-input X float32 [1, {input_count}]) (declare-output Y float32 [1, 10]))",
        ]
    for i, centre in enumerate(np.random.default_rng(0).normal(size=input_count).tolist()):
        lines += [
            f"(assert (<= {format_input(i)} {centre + 0.01}))",
            f"(assert (>= {format_input(i)} {centre - 0.01}))",
        ]
    lines += ["(assert (or", *(f"(and (>= {format_output(j)} {format_output(0)}))" for j in range(1, 10)), "))"]
    return "\n".join(lines)


def main() -> None:
    print(f"{'version':>7} {'inputs':>10} {'MB':>6} {'best ms':>9} {'us/input':>9}")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "spec.vnnlib"
        for version in ("1.0", "2.0"):
            for input_count in INPUT_COUNTS:
                megabytes = path.write_text(render_untargeted_spec(input_count, version)) / 1e6
                repeat = max(2, 100_000 // input_count)
                best_seconds = min(timeit.repeat(partial(read_spec, path), "gc.enable()", number=1, repeat=repeat))
                microseconds_per_input = best_seconds / input_count * 1e6
                print(
                    f"{version:>7} {input_count:>10,} {megabytes:>6.1f} "
                    f"{best_seconds * 1e3:>9.1f} {microseconds_per_input:>9.2f}"
                )


if __name__ == "__main__":
    main()
