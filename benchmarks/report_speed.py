"""Time `dualvnn report`, without LPIPS, on as many results as the paper has, and on a tenth of them.

    python benchmarks/report_speed.py [SOURCE]

SOURCE is demo, or a VNN-COMP directory with at least 30 images. The benchmark is compiled, but no verifier runs:
the results are synthetic, and half of them are `sat`, each with a distinct witness at a random corner of its box.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import dualvnn
from dualvnn.benchmark.instances import read_instance_file, read_instances
from dualvnn.reference.replay import Prediction, Replay, WitnessImageMetrics
from dualvnn.verification.results import StoredResult, VerifierIdentity
from dualvnn.verification.store import ResultStore
from dualvnn.vnnlib.properties import VnnlibProperty
from processes import DUALVNN, format_markdown_table, measure_process

IMAGE_COUNTS = {1_434: 3, 14_340: 30}  # result count: image count that yields at least as many instances
KERNELS = {
    "kernel": [f"motion:{angle}" for angle in range(0, 91, 15)] + ["motion:0-30", "motion:30-60", "motion:60-90"],
    "kernel_size": [5, 7, 9],
    "strength": [0.1, 0.2, 0.5, 1],
}
GRIDS = [KERNELS | {"family": "restricted", "noise": 0}, KERNELS | {"noise": [0, 0.04], "coverage": [0.5, 1]}]
VERIFIER_IDENTITY = VerifierIdentity(
    name="none", adapter="", entry="", vnnlib="1.0", args=(), config_sha256=None, tuned=True, device="cpu"
)


def generate_fake_results(benchmark: Path, store: ResultStore, result_count: int) -> None:
    """Save a seeded random result to `store` for each of the first `result_count` instances of `benchmark`."""
    rng, prediction = np.random.default_rng(0), Prediction(margin=1, scale=1, predicted=0)
    for instance in read_instances(benchmark)[:result_count]:
        verdict, witness_fields = rng.choice(["sat", "sat", "sat", "unsat", "unsat", "timeout"]), {}
        if verdict == "sat":
            lower, upper = VnnlibProperty(read_instance_file(benchmark / instance.vnnlib).decode(), instance.vnnlib).box
            rounding_flags = dict.fromkeys(("survives_rounding", "rounded_in_set"), rng.random() < 0.5)
            image_metrics = WitnessImageMetrics(exact=prediction, kernel_sum=1, rounded=prediction, **rounding_flags)
            witness_fields = {
                "witness": store.save_witness(np.where(rng.random(lower.size) < 0.5, lower, upper)),
                "replay": Replay(outside=0, given=prediction, inside=prediction, picture=image_metrics),
            }
        file_fields = {name: getattr(instance, name) for name in ("onnx", "vnnlib", "onnx_sha256", "vnnlib_sha256")}
        verdict_fields = {
            "verdict": str(verdict),
            "wall_seconds": 30 if verdict == "timeout" else rng.lognormal(1, 0.7),
        }
        store.save_result(
            StoredResult(
                attempt=1,
                verifier=VERIFIER_IDENTITY,
                timeout=30,
                finished="",
                **file_fields,
                **verdict_fields,
                **witness_fields,
            )
        )


def time_report(benchmark: Path, results: Path) -> str:
    """Run `dualvnn report` on `benchmark` and `results`, and return its wall and CPU seconds as a table cell."""
    measurement = measure_process([DUALVNN, "report", benchmark, "--results", results, "--no-lpips"])
    return f"{measurement.seconds:.1f} ({measurement.cpu_seconds:.1f} of CPU)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", nargs="?", default="demo")
    source, rows = parser.parse_args().source, []
    for result_count, image_count in IMAGE_COUNTS.items():
        with tempfile.TemporaryDirectory() as name:
            benchmark, results = Path(name, "benchmark"), Path(name, "results")
            dualvnn.compile(source, benchmark, count=image_count, grid=GRIDS)
            generate_fake_results(benchmark, ResultStore(results), result_count)
            after_run = time_report(benchmark, results)
            after_move = time_report(
                benchmark := benchmark.rename(Path(name, "moved")), results
            )  # the new path has no cached hashes
            benchmark_bytes = sum(path.stat().st_size for path in benchmark.rglob("*"))
            page_bytes = (results / "report/report.html").stat().st_size
            rows.append(
                [f"{result_count:,}", f"{benchmark_bytes / 1e6:,.0f}", after_run, after_move, f"{page_bytes / 1e6:.1f}"]
            )
    print(
        format_markdown_table(
            ["Results", "Benchmark, MB", "Seconds after a run", "Seconds with every file hashed", "Page, MB"], rows
        )
    )


if __name__ == "__main__":
    main()
