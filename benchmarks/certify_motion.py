"""Measure how many images `certify` decides under motion blur, and how many the paper's box proves.

    python benchmarks/certify_motion.py DATA --verifier abcrown --only oval21

The paper's box has one interval for each kernel entry, here the tightest that contains the same blurs, and gets the
budget as its timeout. Every row is audited. The exit status is 1 if an audit fails.
"""

import argparse
import os
import statistics
import sys
from collections import Counter
from typing import NamedTuple

import dualvnn
from certify_audit import count_audit_failures
from dualvnn.perturbations.blurs.blur_sets import parse_blur_set
from dualvnn.perturbations.kernel_boxes import compute_cover_bounds
from processes import format_markdown_table
from sampling import create_settings, create_verifier_parser

HEADER = ["Benchmark", "Length", "Noise", "Images", "Certified", "Falsified", "Unknown", "Median proof, s"]
HEADER += ["Longest proof, s", "Median calls", "The box proves", "Audit failures", "Load"]


class MotionCase(NamedTuple):
    """One benchmark with its blur length, noise in grey levels, image count and budget in seconds."""

    benchmark: str
    length: int
    noise_levels: int
    image_count: int
    budget: int


CASES = {  # by the name that --only takes
    "oval21": MotionCase("oval21", 4, 0, 30, 60),
    "oval21-noise": MotionCase("oval21", 4, 1, 30, 60),
    "sri_resnet_a": MotionCase("sri_resnet_a", 2, 0, 16, 120),
    "cifar100": MotionCase("cifar100", 2, 0, 16, 120),
}


def count_box_proofs(case: MotionCase, arguments: argparse.Namespace, settings: dualvnn.Settings) -> int:
    """Return the number of images that the verifier proves in the entrywise box around the blurs of `case`."""
    blur_set = parse_blur_set(f"motion:length={case.length}")
    lower, upper = compute_cover_bounds(blur_set.parts[0].compute_enclosure(*blur_set.list_full_ranges()).samples, 1)
    directory = arguments.work / f"box-{case.benchmark}-{case.noise_levels}"
    options = {"noise": case.noise_levels / 255, "count": case.image_count, "timeout": case.budget}
    dualvnn.compile(arguments.data / case.benchmark, directory / "benchmark", lower=lower, upper=upper, **options)
    run = dualvnn.run(
        directory / "benchmark", arguments.verifier[0], settings, results=directory / "results", falsify_first=True
    )
    return sum(validated.outcome == "unsat" for row in run.findings.values() for validated in row)


def measure_case(case: MotionCase, arguments: argparse.Namespace) -> list[str]:
    """Certify and audit `case`, and return its table row."""
    source, settings = arguments.data / case.benchmark, create_settings(arguments)
    certification = dualvnn.certify(
        source,
        arguments.work / f"certify-{case.benchmark}-{case.noise_levels}",
        blur=f"motion:length={case.length}",
        noise=case.noise_levels / 255,
        count=case.image_count,
        budget=case.budget,
        verifier=arguments.verifier[0],
        settings=settings,
    )
    load = os.getloadavg()[1]
    counts = Counter(row.status for row in certification.rows)
    proofs = [row for row in certification.rows if row.status == "certified"]
    seconds, call_counts = [row.seconds for row in proofs] or [0], [row.verifier_call_count for row in proofs] or [0]
    return [
        *(case.benchmark, str(case.length), f"{case.noise_levels}/255", str(len(certification.rows))),
        *(str(counts[status]) for status in ("certified", "falsified", "unknown")),
        *(f"{statistics.median(seconds):.1f}", f"{max(seconds):.1f}", f"{statistics.median(call_counts):g}"),
        "" if arguments.skip_box else str(count_box_proofs(case, arguments, settings)),
        str(count_audit_failures(source, certification)),
        f"{load:.1f}",
    ]


def main() -> None:
    """Print one table row for each selected case. The load is the machine's five-minute average."""
    parser = create_verifier_parser(__doc__)
    parser.set_defaults(memory="6GB")
    parser.add_argument("--skip-box", action="store_true", help="do not run the paper's box")
    arguments = parser.parse_args()
    rows = [measure_case(CASES[name], arguments) for name in arguments.only or CASES]
    print(format_markdown_table(HEADER, rows))
    sys.exit(any(row[HEADER.index("Audit failures")] != "0" for row in rows))


if __name__ == "__main__":
    main()
