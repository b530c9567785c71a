"""Rank the demo against a blur-augmented model with `certify` and with a scan, and measure how `certify` scales.

    python scripts/train_demo.py --motion-blur 8 --out augmented.onnx
    python benchmarks/certify_demo.py --verifier abcrown ranking augmented.onnx
    python benchmarks/certify_demo.py --verifier abcrown scaling

The exit status is 1 if the scan breaks a certified image, or if it ranks the models differently.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import dualvnn
from dualvnn.frontend.pins import DATA_DIRECTORY
from processes import DUALVNN, format_markdown_table, measure_process

DEMO_OPTIONS = {"images": DATA_DIRECTORY / "demo" / "digits.npz", "normalise": "none"}


def compare_rankings(arguments: argparse.Namespace) -> bool:
    """Print each model's counts from `certify` and from a scan, and return whether they agree."""
    from certify_audit import load_row_images, scan_image  # imports torch, whose memory `measure_scaling` would count

    networks = [DATA_DIRECTORY / "demo" / "demo.onnx", arguments.augmented]
    options = {
        "blur": arguments.blur,
        "noise": 0,
        "count": arguments.count,
        "verifier": arguments.verifier,
    }
    certification = dualvnn.certify(
        networks, arguments.work / "certify-demo", budget=arguments.budget, **options, **DEMO_OPTIONS
    )
    table, broken_count = [], 0
    for network, accuracy in zip(networks, certification.comparisons[0].accuracies, strict=True):
        images = load_row_images(network, accuracy.rows, **DEMO_OPTIONS)
        survivals = [scan_image(image, row, "edge")[0] < 0 for image, row in zip(images, accuracy.rows, strict=True)]
        broken_count += sum(
            row.status == "certified" and not ok for row, ok in zip(accuracy.rows, survivals, strict=True)
        )
        counts = (value.image_count for value in (accuracy.clean, accuracy.certified, accuracy.unfalsified))
        table.append([accuracy.model, *counts, sum(survivals), round(sum(row.seconds for row in accuracy.rows))])
    header = ["Model", "Clean", "Certified", "Unfalsified", "Survive the scan", "Seconds"]
    print(format_markdown_table(header, [list(map(str, row)) for row in table]))
    (_, _, plain_certified, _, plain_scan, _), (_, _, augmented_certified, _, augmented_scan, _) = table
    return not broken_count and (plain_certified < augmented_certified) == (plain_scan < augmented_scan)


def measure_scaling(arguments: argparse.Namespace) -> bool:
    """Print the time and memory of the whole command on 50 and on 500 digits."""
    table = []
    for count in (50, 500):
        with tempfile.TemporaryDirectory() as directory:
            options = ["--blur", arguments.blur, "--noise", 0, "--count", count, "--verifier", arguments.verifier]
            usage = measure_process(
                [DUALVNN, "certify", "demo", "--out", directory, *options, "--budget", arguments.budget]
            )
        cells = usage.seconds, usage.cpu_seconds, usage.peak_bytes / 1e6, os.getloadavg()[0]
        table.append([str(count), *(f"{cell:.1f}" for cell in cells)])
    print(format_markdown_table(["Images", "Seconds", "CPU seconds", "Largest process, MB", "Load"], table))
    return True


def main() -> None:
    """Run the measurement that the command line selects."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--verifier", required=True)
    parser.add_argument("--work", type=Path, default=Path("generated/benchmarks"), help="a ranking resumes from it")
    parser.add_argument("--budget", type=float, default=60)
    subparsers = parser.add_subparsers(required=True)
    ranking_parser, scaling_parser = subparsers.add_parser("ranking"), subparsers.add_parser("scaling")
    ranking_parser.add_argument("augmented", type=Path)
    ranking_parser.add_argument("--blur", default="motion:length=6")
    ranking_parser.add_argument("--count", type=int, default=50)
    ranking_parser.set_defaults(measure=compare_rankings)
    scaling_parser.add_argument("--blur", default="gaussian:sigma=1")
    scaling_parser.set_defaults(measure=measure_scaling)
    arguments = parser.parse_args()
    sys.exit(not arguments.measure(arguments))


if __name__ == "__main__":
    main()
