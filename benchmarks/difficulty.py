"""Measure how many instances of each built-in benchmark are trivial, falsified by construction, and provable.

    python benchmarks/difficulty.py DATA --verifier abcrown --verifier neuralsat --only oval21

An instance is trivial if 1,000 random corners and points falsify it, or if one pass of CROWN proves it. The first
--verifier must be alpha-beta-CROWN, which makes that pass and then runs the whole sample. Any others run the first
--second-size instances. With --grid, the instances are those of the fixed grids in recipes/. The exit status is 1 if
two answers conflict, or if an instance with a known counterexample is proved.
"""

import argparse
import math
import sys
from collections import Counter
from pathlib import Path

import numpy as np

import dualvnn
from dualvnn.benchmark.manifest import InstanceRecord, Manifest
from dualvnn.falsification.sampling import has_random_counterexample
from dualvnn.graphs.network import load_runner
from dualvnn.hashing import create_seeded_rng
from dualvnn.vnnlib.robustness import read_spec
from processes import format_markdown_table
from sampling import create_settings, create_verifier_parser, get_grid_recipe, restrict_instances_csv

BENCHMARKS = ("mnist_fc", "oval21", "sri_resnet_a", "cifar100", "tinyimagenet")
ONE_CROWN_PASS = ("--complete_verifier", "skip", "--bound_prop_method", "crown", "--pgd_order", "skip")
CROWN_TIMEOUT_SECONDS = 600
HEADER = ["Benchmark", "Known counterexample, of all", "Sample", "Sampling falsifies", "One pass proves", "Not trivial"]
HEADER += ["Pass failed to run", "Verifiers: unsat / sat / neither"]


def has_known_counterexample(instance: InstanceRecord, built_in: Manifest) -> bool:
    """Return whether the box of `instance` contains a box at a falsification scale that `built_in` records."""
    actual = instance.perturbation.scale_magnitudes(instance.scale)
    falsified_sets = [
        other.perturbation.scale_magnitudes(other.falsification_scale)
        for other in built_in.instances
        if other.image == instance.image
    ]
    return any(
        actual.noise >= falsified.noise
        and (not falsified.has_kernel or (actual.kernel == falsified.kernel and actual.strength >= falsified.strength))
        for falsified in falsified_sets
    )


def is_falsified_by_sampling(directory: Path, instance: InstanceRecord, cache_directory: Path) -> bool:
    """Return whether random sampling falsifies `instance`, and cache the answer in `cache_directory`."""
    path = cache_directory / instance.name
    if not path.exists():
        spec, runner = read_spec(directory / instance.vnnlib.path), load_runner(directory / instance.onnx.path)
        bounds, rng = np.stack([spec.lower, spec.upper]), create_seeded_rng("difficulty", instance.name)
        cache_directory.mkdir(parents=True, exist_ok=True)
        path.write_text(str(has_random_counterexample(runner.run_batch, bounds, instance.label, rng)))
    return path.read_text() == "True"


def measure_benchmark(name: str, arguments: argparse.Namespace) -> tuple[list[str], bool]:
    """Return the table row of the benchmark `name`, and whether its answers are consistent."""
    work_directory = arguments.work / "difficulty" / f"{name}-{'grid' if arguments.grid else 'built-in'}"
    options = dualvnn.Options(seed=arguments.seed, **({} if name == "demo" else {"source": arguments.data / name}))
    benchmark = built_in = dualvnn.compile(name, work_directory / "benchmark", options)
    if arguments.grid:
        benchmark = dualvnn.compile(get_grid_recipe(name), built_in.directory, options)
    order = create_seeded_rng("difficulty", arguments.seed).permutation(len(benchmark.instances))
    sample = [benchmark.instances[index] for index in order[: arguments.size]]
    falsified = {i for i in benchmark.instances if has_known_counterexample(i, built_in.manifest)}
    answers: dict[InstanceRecord, dict[str, str]] = {instance: {} for instance in sample}

    def run_verifier(title: str, verifier: str, instances: list[InstanceRecord], timeout: float | None, **update):
        restrict_instances_csv(benchmark, instances)
        settings = create_settings(arguments).model_copy(update=update)
        run_options = {"results": work_directory / title, "timeout": timeout, "jobs": arguments.jobs, "redo": "none"}
        (validated_results,) = dualvnn.run(benchmark.directory, verifier, settings, **run_options).findings.values()
        for instance, validated in zip(instances, validated_results, strict=True):
            outcome = "timeout" if validated.result.is_late else validated.outcome
            answers[instance][title] = f"{outcome} in {validated.result.wall_seconds:.1f} s"

    def count_outcomes(title: str) -> Counter[str]:
        return Counter(row[title].split()[0] for row in answers.values() if title in row)

    titles = [verifier.partition("=")[0] for verifier in arguments.verifier]
    if "sample" in arguments.steps or "trivial" in arguments.steps:
        for instance in sample:
            if is_falsified_by_sampling(benchmark.directory, instance, work_directory / "sampling"):
                answers[instance]["sampling"] = "sat"
    if "trivial" in arguments.steps:
        crown_settings = {"args": ONE_CROWN_PASS, "plain": True, "device": arguments.crown_device}
        if open_instances := [i for i in sample if i not in falsified and "sampling" not in answers[i]]:
            run_verifier("crown", arguments.verifier[0], open_instances, CROWN_TIMEOUT_SECONDS, **crown_settings)
    if "verify" in arguments.steps:
        selected = [i for i in sample if i.scale <= arguments.max_fraction * (i.falsification_scale or math.inf)]
        run_verifier(titles[0], arguments.verifier[0], selected, arguments.timeout)
    if "second" in arguments.steps:
        for title, verifier in zip(titles[1:], arguments.verifier[1:], strict=True):
            run_verifier(title, verifier, sample[: arguments.second_size], arguments.second_timeout)

    is_consistent = True
    for instance, row in answers.items():
        fraction = f"{instance.scale / instance.falsification_scale:.3f}" if instance.falsification_scale else "-"
        print(name, instance.perturbation.type, fraction, row, flush=True)
        outcomes = {answer.split()[0] for answer in row.values()} | ({"sat"} if instance in falsified else set())
        is_consistent &= not (outcomes >= {"sat", "unsat"} or "unsound" in outcomes)
    sampled_count, proved_count = count_outcomes("sampling")["sat"], count_outcomes("crown")["unsat"]
    trivial_counts = [sampled_count, proved_count, len(sample) - sampled_count - proved_count]
    trivial_counts.append(count_outcomes("crown")["error"])
    verifier_cells = [
        f"{title} {counts['unsat']} / {counts['sat']} / {counts.total() - counts['unsat'] - counts['sat']}"
        for title in titles
        if (counts := count_outcomes(title))
    ]
    row = [name, f"{len(falsified)} of {len(benchmark.instances)}", str(len(sample))]
    row += [str(count) if "trivial" in arguments.steps else "" for count in trivial_counts]
    return [*row, "; ".join(verifier_cells)], is_consistent


def main() -> None:
    parser = create_verifier_parser(__doc__)
    steps = ["sample", "trivial", "verify", "second"]  # "trivial" includes "sample", which needs no verifier
    parser.add_argument("--steps", nargs="+", choices=steps, default=steps)
    parser.add_argument("--grid", action="store_true")
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--size", type=int, default=30)
    parser.add_argument("--second-size", type=int, default=8)
    parser.add_argument("--timeout", type=float, help="seconds per instance (default: the benchmark's)")
    parser.add_argument("--second-timeout", type=float, default=30)
    parser.add_argument(
        "--max-fraction",
        type=float,
        default=math.inf,
        help="verify only up to this fraction of the falsification scale",
    )
    parser.add_argument("--crown-device", default="cpu", help="the device for the single pass of CROWN")
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    rows, consistency = zip(*(measure_benchmark(name, arguments) for name in arguments.only or BENCHMARKS), strict=True)
    print(format_markdown_table(HEADER, list(rows)))
    if not all(consistency):
        sys.exit("Two answers conflict: see the rows above.")


if __name__ == "__main__":
    main()
