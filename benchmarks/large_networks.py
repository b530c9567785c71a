"""Compile and check dual instances, with full noise, of ImageNet classifiers at 224x224.

    python scripts/export_large_networks.py DIRECTORY
    python benchmarks/large_networks.py DIRECTORY [--network resnet50] [--runs 3]

"Each further" is (time for all n images - time for one image) / (n - 1). Times are medians.
"""

import argparse
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from processes import DUALVNN, format_markdown_table, measure_process

NORMALISATIONS = {"resnet18": "imagenet", "resnet50": "imagenet", "vit_b16": "half"}
HEADER = ["Network", "Source, MB", "ONNX / source", "First, s", "Each further, s", "Compile, MB"]
HEADER += ["Check one, s", "Check, MB", "dense refused, s"]


def time_dense_rejection(command: list[object]) -> float:
    """Return the seconds that `command` takes to reject --encoding dense for exceeding the ONNX size limit."""
    start = time.perf_counter()
    process = subprocess.run([*map(str, command), "--encoding", "dense"], capture_output=True, text=True)
    assert process.returncode == 2 and "limit is 2 GB" in process.stderr, process.stderr
    return time.perf_counter() - start


def measure_network(directory: Path, name: str, run_count: int, output_directory: Path) -> list[str]:
    """Compile and check the network `name` in `directory` `run_count` times, and return its table row."""
    source, photos = directory / f"{name}.onnx", directory / "photos"
    command = [
        DUALVNN,
        "compile",
        source,
        "--images",
        photos,
        "--normalise",
        NORMALISATIONS[name],
        "--out",
        output_directory,
    ]
    seconds, compile_peak, check_peak = [], 0, 0
    for _ in range(run_count):
        all_images = measure_process(command)
        extra_instance_count = len((output_directory / "instances.csv").read_text().splitlines()) - 1
        size = max(path.stat().st_size for path in (output_directory / "onnx").iterdir())
        shutil.rmtree(output_directory)
        one_image, check_measurement = (
            measure_process([*command, "--count", 1]),
            measure_process([DUALVNN, "check", output_directory]),
        )
        shutil.rmtree(output_directory)
        seconds.append(
            (
                one_image.seconds,
                (all_images.seconds - one_image.seconds) / extra_instance_count,
                check_measurement.seconds,
                time_dense_rejection(command),
            )
        )
        compile_peak, check_peak = (
            max(compile_peak, all_images.peak_bytes),
            max(check_peak, check_measurement.peak_bytes),
        )
    first, further, check, rejection = (f"{statistics.median(column):.1f}" for column in zip(*seconds, strict=True))
    sizes = [f"{source.stat().st_size / 1e6:.0f}", f"{size / source.stat().st_size:.3f}"]
    return [name, *sizes, first, further, f"{compile_peak / 1e6:,.0f}", check, f"{check_peak / 1e6:,.0f}", rejection]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--network", action="append", choices=NORMALISATIONS)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        rows = [
            measure_network(args.directory, name, args.runs, Path(temporary_directory, "out"))
            for name in args.network or NORMALISATIONS
        ]
    print(format_markdown_table(HEADER, rows))


if __name__ == "__main__":
    main()
