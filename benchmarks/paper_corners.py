"""Measure the fraction of the paper's universal boxes that have a counterexample at a corner, without a verifier.

    python benchmarks/paper_corners.py DATA

Each image gets all 21 boxes, from 7 angles and 3 sizes. A box has at most 512 corners, and all are evaluated. A
counterexample may also lie inside a box, so the fraction is a lower bound.
"""

import itertools
from collections import defaultdict
from pathlib import Path

import numpy as np

import dualvnn
from dualvnn.benchmark.manifest import InstanceRecord
from dualvnn.graphs.inspection import GraphFile
from dualvnn.vnnlib.robustness import read_spec
from paper_sample import ANGLES, PUBLISHED_SAT_PERCENT, SIZES, SMALL_BENCHMARKS
from processes import format_markdown_table
from sampling import create_data_parser

PAPER_OPTIONS = {"box": "paper", "raw": True, "padding": "zero", "noise": 0}


def has_corner_counterexample(directory: Path, instance: InstanceRecord) -> bool:
    """Return whether the network of `instance` misclassifies any corner of its input box."""
    spec = read_spec(directory / instance.vnnlib.path)
    compute_logits = GraphFile(directory / instance.onnx.path).create_runner(())
    corners = itertools.product(*zip(spec.lower, spec.upper, strict=True))
    return any(compute_logits(np.array(s)).argmax() != instance.label for s in corners)


def main() -> None:
    parser = create_data_parser(__doc__)
    parser.add_argument("--size", type=int, default=60, help="maximum number of images per benchmark")
    arguments = parser.parse_args()
    kernels, rows = [f"motion:{angle}" for angle in ANGLES], []
    for name in arguments.only or SMALL_BENCHMARKS:
        grid = {"kernel": kernels, "kernel_size": list(SIZES), "count": arguments.size}
        benchmark = dualvnn.compile(arguments.data / name, arguments.work / "corners" / name, **grid, **PAPER_OPTIONS)
        falsified_by_image: dict[str, list[bool]] = defaultdict(list)
        for instance in benchmark.instances:
            falsified_by_image[instance.image].append(has_corner_counterexample(benchmark.directory, instance))
        fractions = np.array([np.mean(falsified) for falsified in falsified_by_image.values()])
        statistics = (
            len(fractions),
            np.count_nonzero(fractions),
            round(100 * fractions.mean()),
            PUBLISHED_SAT_PERCENT[name]["universal"],
        )
        rows.append([name, *map(str, statistics)])
    print(
        format_markdown_table(["Network", "Images", "With any box falsified", "Boxes falsified, %", "Paper, %"], rows)
    )


if __name__ == "__main__":
    main()
