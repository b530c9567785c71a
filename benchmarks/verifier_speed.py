"""Compare verifier times on dualvnn's default encoding and on the paper's encoding of the same properties.

    python benchmarks/verifier_speed.py DATA --verifier abcrown --verifier marabou

An instance counts as solved if it has a replayed sat or an unsat within its timeout. Times are summed over the
instances solved in either encoding, and an unsolved encoding counts as the timeout.

The first table has the solving time that the verifier reports, which excludes start-up. The second has the wall time
from network to verdicts: the commands `compile` and `run --falsify-first`, against the verifier's own processes on the
paper's encoding, one for each instance. With --plain N, the first N instances of each benchmark also run with the
verifier's default settings.
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import dualvnn
from dualvnn.benchmark.manifest import InstanceRecord
from paper_encoding import write_paper_encoding
from processes import format_markdown_table, measure_process
from sampling import compile_sample, create_settings, create_verifier_parser, get_grid_recipe, restrict_instances_csv

SAMPLE_SIZES = {"mnist_fc": 16, "oval21": 16, "sri_resnet_a": 8}
HEADER = ["Instances", "Solved", "Solving, s", "Ratio"]
END_TO_END_HEADER = ["Instances", "Solved", "Compile, s", "Run, s", "The paper's encoding, s", "Ratio"]


class InstanceTiming(NamedTuple):
    """The times of one verifier call. `verdict` is None if the instance was not solved within its timeout."""

    verdict: str | None
    solve_seconds: float
    wall_seconds: float


def time_verifier(directory: Path, verifier: str, results: Path, settings: dualvnn.Settings) -> list[InstanceTiming]:
    """Run `verifier` on the benchmark in `directory`, and return one timing per instance."""
    run = dualvnn.run(directory, verifier, settings, results=results, redo="none")
    if not run.sound:
        print(run.summary())
    instance_timings = []
    for validated_result in next(iter(run.findings.values())):
        result = validated_result.result
        seconds = result.wall_seconds if result.solve_seconds is None else result.solve_seconds
        if validated_result.outcome in ("sat", "unsat") and seconds <= result.timeout:
            instance_timings.append(InstanceTiming(validated_result.outcome, seconds, result.wall_seconds))
        else:  # count exactly the timeout, both for an overrun and for an early crash
            instance_timings.append(
                InstanceTiming(None, result.timeout, result.timeout + max(result.wall_seconds - seconds, 0))
            )
    return instance_timings


def format_comparison_row(title: str, pairs: list[tuple[InstanceTiming, InstanceTiming]]) -> list[str]:
    """Return the table row that compares solved counts and total times over `pairs` of (dualvnn, baseline) timings."""
    solved_pairs = [pair for pair in pairs if pair[0].verdict or pair[1].verdict]
    row = [f"{title}, {len(pairs)}", " / ".join(str(sum(bool(p[side].verdict) for p in pairs)) for side in (0, 1))]
    seconds, baseline_seconds = (sum(pair[side].solve_seconds for pair in solved_pairs) for side in (0, 1))
    return [
        *row,
        f"{seconds:.1f} / {baseline_seconds:.1f}",
        f"{baseline_seconds / seconds:.1f}x" if solved_pairs else "",
    ]


class EndToEndTiming(NamedTuple):
    """The counts and the wall times of a group of instances, each of which is solved in at least one encoding."""

    instance_count: int
    solved_count: int
    paper_solved_count: int
    compile_seconds: float
    run_seconds: float
    paper_seconds: float

    def format_row(self, title: str) -> list[str]:
        """Return the row of the second table."""
        ratio = self.paper_seconds / (self.compile_seconds + self.run_seconds)
        counts = [f"{title}, {self.instance_count}", f"{self.solved_count} / {self.paper_solved_count}"]
        return [*counts, *(f"{seconds:.1f}" for seconds in self[3:]), f"{ratio:.1f}x"]


def list_verdicts(run: dualvnn.RunResult) -> dict[str, str]:
    """Return the verdict for each spec that the falsifier or the verifier of `run` solved in time."""
    return {
        validated.result.vnnlib: validated.outcome
        for validated_results in run.findings.values()
        for validated in validated_results
        if validated.outcome in ("sat", "unsat") and not validated.result.is_late
    }


def time_end_to_end(
    name: str,
    verifier: str,
    benchmark: dualvnn.Benchmark,
    paper_timings: dict[InstanceRecord, InstanceTiming],
    arguments: argparse.Namespace,
) -> EndToEndTiming:
    """Time `compile` and `run --falsify-first` as new processes, on the instances that either encoding solves."""
    settings, results = create_settings(arguments), arguments.work / "results" / name
    verdicts = list_verdicts(dualvnn.run(benchmark.directory, verifier, settings, results=results, falsify_first=True))
    timings = {
        instance: timing
        for instance, timing in paper_timings.items()
        if timing.verdict or instance.vnnlib.path in verdicts
    }
    with tempfile.TemporaryDirectory(dir=arguments.work) as temporary_directory:
        directory, results = Path(temporary_directory, name), Path(temporary_directory, "results")
        command = [sys.executable, "-m", "dualvnn"]
        sample_options = ["--count", len(benchmark.manifest.images), "--seed", arguments.seed]
        compile_cost = measure_process(
            [
                *command,
                "compile",
                get_grid_recipe(name),
                "--source",
                arguments.data / name,
                *sample_options,
                "--out",
                directory,
            ]
        )
        restrict_instances_csv(replace(benchmark, directory=directory), list(timings))
        run_options = [
            "--results",
            results,
            "--device",
            arguments.device,
            "--memory",
            settings.memory,
            "--falsify-first",
        ]
        run_cost = measure_process([*command, "run", directory, "--verifier", verifier, *run_options])
        verdicts = list_verdicts(
            dualvnn.run(directory, verifier, settings, results=results, redo="none", falsify_first=True)
        )
    for instance, timing in timings.items():
        if {timing.verdict, verdicts.get(instance.vnnlib.path)} == {"sat", "unsat"}:
            print(f"OPPOSITE VERDICTS from {verifier} with --falsify-first on {instance.name}")
    paper_solved_count = sum(bool(timing.verdict) for timing in timings.values())
    paper_seconds = sum(timing.wall_seconds for timing in timings.values())
    return EndToEndTiming(
        len(timings), len(verdicts), paper_solved_count, compile_cost.seconds, run_cost.seconds, paper_seconds
    )


def main() -> None:
    parser = create_verifier_parser(__doc__)
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--size", type=int, help="number of instances per benchmark")
    parser.add_argument("--plain", type=int, default=0, metavar="N")
    arguments = parser.parse_args()
    for verifier in arguments.verifier:
        groups: dict[str, list[tuple[InstanceTiming, InstanceTiming]]] = defaultdict(list)
        settings_pairs: list[tuple[InstanceTiming, InstanceTiming]] = []
        end_to_end: dict[str, EndToEndTiming] = {}
        for name in arguments.only or SAMPLE_SIZES:
            directory, results = arguments.work / "speed" / name, arguments.work / "results" / name
            benchmark, selected_instances = compile_sample(
                name, arguments, directory, arguments.size or SAMPLE_SIZES[name]
            )
            paper_directory = directory.with_name(f"{name}-paper")
            write_paper_encoding(directory, benchmark.manifest, selected_instances, paper_directory)
            dualvnn_timings = time_verifier(directory, verifier, results, create_settings(arguments))
            cold_settings = create_settings(arguments).model_copy(update={"cold": True})
            paper_timings = time_verifier(paper_directory, verifier, results, cold_settings)
            timings_by_instance = dict(zip(selected_instances, paper_timings, strict=True))
            end_to_end[name] = time_end_to_end(name, verifier, benchmark, timings_by_instance, arguments)
            for instance, pair in zip(
                selected_instances, zip(dualvnn_timings, paper_timings, strict=True), strict=True
            ):
                if {pair[0].verdict, pair[1].verdict} == {"sat", "unsat"}:
                    print(f"OPPOSITE VERDICTS from {verifier} on {instance.name}")
                for group in ("all", instance.perturbation.type, name):
                    groups[group].append(pair)
            if arguments.plain:
                restrict_instances_csv(benchmark, selected_instances[: arguments.plain])
                default_timings = time_verifier(
                    directory, verifier, results, create_settings(arguments, use_verifier_defaults=True)
                )
                settings_pairs += zip(dualvnn_timings, default_timings, strict=False)
        rows = [
            format_comparison_row(title, groups[title])
            for title in sorted(groups, key=lambda title: title in SAMPLE_SIZES)
        ]
        print(f"\n{verifier}: dualvnn's encoding / the paper's\n\n{format_markdown_table(HEADER, rows)}", flush=True)
        total = EndToEndTiming(*map(sum, zip(*end_to_end.values(), strict=True)))
        rows = [timing.format_row(title) for title, timing in {"all": total, **end_to_end}.items()]
        print(f"\n{verifier}: from network to verdicts\n\n{format_markdown_table(END_TO_END_HEADER, rows)}", flush=True)
        if settings_pairs:
            table = format_markdown_table(HEADER, [format_comparison_row("all", settings_pairs)])
            print(f"\n{verifier} on dualvnn's encoding: adapter / plain settings\n\n{table}")


if __name__ == "__main__":
    main()
