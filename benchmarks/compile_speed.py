"""Compare the process time of `dualvnn compile` with that of the paper's code, on the same workloads.

    python benchmarks/compile_speed.py DATA --reference PATH [--reference-python PYTHON]

DATA has one subdirectory per source benchmark. PATH is a checkout of the paper's code, and PYTHON an
interpreter with its requirements. Without --reference only dualvnn is timed.

A workload is the first rows of a benchmark under a 5x5 motion blur from 0 to 30 degrees, with noise on none,
half and all of the inputs. The programs alternate, and each time is the median of the repeats.
The paper's code takes minutes and writes gigabytes, so by default it runs once.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from dualvnn.files.reading import read_bytes
from dualvnn.frontend.instances_csv import find_instances_csv, read_instances_csv
from processes import DUALVNN, ProcessMeasurement, format_markdown_table, measure_process

IMAGE_COUNTS = {"mnist_fc": 10, "oval21": 10, "sri_resnet_a": 10, "cifar100": 10, "tinyimagenet": 3}
GRID = "--kernel motion:0-30 --kernel-size 5 --noise 0.005 --coverage 0 --coverage 0.5 --coverage 1"
REFERENCE_GRID = "--kernel_types fixed --kernel_sizes 5 --kernels 0-30 --perturb_ratios 0.0 0.5 1.0"
REFERENCE_NAME = "the paper's"
COLUMNS = [
    "Workload, instances",
    "Program",
    "Seconds",
    "Speed-up",
    "CPU seconds",
    "Speed-up",
    "Written, MB",
    "Peak, MB",
]


def copy_first_rows(source: Path, count: int, directory: Path) -> None:
    """Copy the first `count` instances of `source` to `directory`, uncompressed so that both programs can read them."""
    lines = []
    for row in read_instances_csv(find_instances_csv(source))[:count]:
        for path, subdirectory in ((row.network, "onnx"), (row.spec, "vnnlib")):
            (directory / subdirectory).mkdir(parents=True, exist_ok=True)
            (directory / subdirectory / path.name).write_bytes(read_bytes(path, subdirectory, 2**31))
        lines.append(f"onnx/{row.network.name},vnnlib/{row.spec.name},30\n")
    (directory / "instances.csv").write_text("".join(lines))


def measure_compile(
    command: list[object], output_directory: Path, expected_count: int, cwd: Path | None
) -> tuple[ProcessMeasurement, int]:
    """Run `command`, and return its measurement and output size in bytes. Delete `output_directory` afterwards.

    Exit with an error unless it wrote `expected_count` instances.
    """
    result = measure_process(command, cwd)
    actual_count = sum(len(csv_path.read_text().splitlines()) for csv_path in output_directory.rglob("instances.csv"))
    if actual_count != expected_count:
        sys.exit(f"expected {expected_count} instances and found {actual_count}, from {command}")
    written_bytes = sum(path.stat().st_size for path in output_directory.rglob("*") if path.is_file())
    shutil.rmtree(output_directory)
    return result, written_bytes


def measure_workload(name: str, arguments: argparse.Namespace, temporary_directory: Path) -> list[list[str]]:
    """Time each program on the benchmark `name`, and return one table row per program."""
    count, output_directory = IMAGE_COUNTS[name], temporary_directory / "out"
    copy_first_rows(arguments.data / name, count, temporary_directory / name)
    dualvnn_command = [DUALVNN, "compile", temporary_directory / name, "--out", output_directory, *GRID.split()]
    programs = {"dualvnn": (dualvnn_command, None), "dualvnn, dense": ([*dualvnn_command, "--encoding", "dense"], None)}
    if arguments.reference:
        reference_command = [
            arguments.reference_python,
            "-m",
            "spec.generate_veridou_benchmarks",
            *REFERENCE_GRID.split(),
        ]
        reference_command += [
            "--output_dir",
            output_directory,
            "--benchmarks_dir",
            temporary_directory,
            "--benchmark_names",
            name,
        ]
        programs[REFERENCE_NAME] = ([*reference_command, "--num_instances", count], arguments.reference)
    runs: dict[str, list[tuple[ProcessMeasurement, int]]] = {program: [] for program in programs}
    for index in range(max(arguments.repeats, arguments.reference_repeats)):
        for program, (command, cwd) in programs.items():
            if index < (arguments.reference_repeats if program == REFERENCE_NAME else arguments.repeats):
                runs[program].append(measure_compile(command, output_directory, 3 * count, cwd))

    def format_time_cells(program: str, field_name: str) -> list[str]:
        seconds = {key: statistics.median(getattr(m, field_name) for m, _ in results) for key, results in runs.items()}
        speed_up = f"{seconds[REFERENCE_NAME] / seconds[program]:.1f}x" if REFERENCE_NAME in seconds else ""
        return [f"{seconds[program]:.2f}", speed_up]

    return [
        [
            f"{name}, {3 * count}",
            program,
            *format_time_cells(program, "seconds"),
            *format_time_cells(program, "cpu_seconds"),
            f"{results[0][1] / 1e6:,.0f}",
            f"{max(m.peak_bytes for m, _ in results) / 1e6:,.0f}",
        ]
        for program, results in runs.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--reference", type=Path)
    parser.add_argument("--reference-python", type=lambda text: Path(text).absolute(), default=sys.executable)
    parser.add_argument("--only", choices=IMAGE_COUNTS, action="append")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--reference-repeats", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        rows = [
            row
            for name in arguments.only or IMAGE_COUNTS
            for row in measure_workload(name, arguments, Path(temporary_directory))
        ]
    print(format_markdown_table(COLUMNS, rows))


if __name__ == "__main__":
    main()
