"""Measure the falsification scale of every image of a recipe, and write the table that its `scales` key names.

    python scripts/measure_scales.py oval21 --source DIR --jobs 2

The scale of an image and a perturbation set is the smallest at which the falsifier finds a counterexample that
onnxruntime confirms, rounded up. Finished rows are kept in --work, so the same command resumes. It requires the
`attack` extra.
"""

import argparse
import csv
import decimal
import itertools
import json
import logging
import math
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from dualvnn.benchmark.staging import open_staging_area
from dualvnn.calibration.probing import attack_instance
from dualvnn.calibration.scalable_instance import ScalableInstance, compute_max_scale
from dualvnn.compilation.boundary import SIGNIFICANT_DIGITS, TABLE_KEY_COLUMNS, compute_table_key
from dualvnn.compilation.pipeline import CompileRequest
from dualvnn.compilation.planning import SelectedInstance
from dualvnn.falsification.falsifier import falsify_property
from dualvnn.files.writing import write_atomically
from dualvnn.frontend.recipes import resolve_source
from dualvnn.options import Options

ALL_IMAGES = 10**6
MAX_SCALE = 1000
# The attack's batch size and step count. calibrate's own take minutes on a large network.
EFFORT, LARGE_NETWORK_EFFORT, LARGE_NETWORK_RETRY_EFFORT = (9, 20), (3, 14), (3, 50)

logging.getLogger("dualvnn").setLevel(logging.ERROR)


def search_corners_at(instance: ScalableInstance, scale: float) -> float:
    """Return the smallest scale of a counterexample among the corners of the box at `scale`, or infinity."""
    result = falsify_property(instance.build_falsification_problem(scale), attack_device=None)
    minimised = result.method and instance.minimise_witness(result.point, scale)
    return minimised[0] if minimised else math.inf


def measure_scale(instance: ScalableInstance, device: str, is_thorough: bool) -> float:
    """Return the falsification scale of `instance`. Exit if no counterexample is found."""
    has_many_classes = instance.job.image.network.record.classes >= 100
    effort = LARGE_NETWORK_EFFORT if has_many_classes else EFFORT
    candidate = None if is_thorough else attack_instance(instance, device, *effort)
    is_restricted = instance.base_instance.perturbation.type == "restricted"
    if candidate is None and not has_many_classes:
        candidate = attack_instance(instance, device)
    elif candidate is None and not is_restricted:
        candidate = attack_instance(instance, device, *LARGE_NETWORK_RETRY_EFFORT)
    minimised = candidate and instance.minimise_witness(*candidate)
    scale = minimised[0] if minimised else search_corners_at(instance, instance.max_scale)
    if scale == math.inf:
        raise SystemExit(f"no counterexample was found for {instance} up to the scale {instance.max_scale:g}")
    # The attack can converge to a local optimum. That is common in a restricted set, whose kernels are far apart and
    # whose 16 corners are cheap to try.
    if not minimised or is_restricted:
        while (smaller_scale := search_corners_at(instance, 0.98 * scale)) < scale:
            scale = smaller_scale
    return float(decimal.Context(SIGNIFICANT_DIGITS, decimal.ROUND_CEILING).create_decimal(scale))


def measure_shard(arguments: argparse.Namespace, shard_index: int) -> list[dict[str, object]]:
    """Return the table rows of every `arguments.jobs`-th image, starting at `shard_index`."""
    rows = []
    with tempfile.TemporaryDirectory() as directory, open_staging_area(Path(directory, "images")) as staging:
        overrides = {"source": arguments.source, "count": arguments.count, "seed": arguments.seed}
        request = CompileRequest(arguments.recipe, staging.output_directory, None, overrides)
        plan = request.build_plan(staging, progress=False)
        jobs_by_image = [list(jobs) for _, jobs in itertools.groupby(plan.jobs, lambda job: job.image)]
        for jobs in jobs_by_image[shard_index :: arguments.jobs]:
            image, key = jobs[0].image, compute_table_key(jobs)
            row_path = arguments.work / f"{key}.json"
            if not row_path.exists():
                row: dict[str, object] = dict(
                    zip(TABLE_KEY_COLUMNS, (image.network.record.name, image.record.name, key), strict=True)
                )
                with open_staging_area(Path(directory, "instances")) as image_staging:
                    selections = [SelectedInstance(image, job.config, 1) for job in jobs]
                    subplan = plan.build_subplan(selections, request.options, image_staging)
                    records = request.write_plan(subplan, image_staging, progress=False).instances
                    for job, record in zip(jobs, records, strict=True):
                        onnx_path = image_staging.directory / record.onnx.path
                        instance = ScalableInstance(job, record, onnx_path, compute_max_scale(job, MAX_SCALE))
                        row[record.perturbation.type] = measure_scale(instance, arguments.device, arguments.thorough)
                write_atomically(row_path, json.dumps(row).encode())
                print(*row.values(), flush=True)
            rows.append(json.loads(row_path.read_text()))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", help="a built-in name, or a recipe with one set of each type")
    parser.add_argument("--source", type=Path, help="a local copy of the source benchmark")
    parser.add_argument("--count", type=int, default=ALL_IMAGES, help="measure a sample of the images")
    parser.add_argument("--seed", type=int, default=0, help="selects that sample, as for compile")
    parser.add_argument("--device", default="cpu", help="a torch device")
    parser.add_argument("--thorough", action="store_true", help="use calibrate's longer attack, as mnist_fc needs")
    parser.add_argument("--jobs", type=int, default=1, help="number of processes")
    parser.add_argument("--work", type=Path, default=Path("generated/scales"))
    arguments = parser.parse_args()
    table_path = resolve_source(arguments.recipe, Options.merge_overrides(None, {"source": arguments.source}))[1].scales
    if table_path is None:
        parser.error(f'{arguments.recipe} names no table. Add a line such as scales = "scales.csv".')
    arguments.work.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as executor:
        shards = executor.map(measure_shard, [arguments] * arguments.jobs, range(arguments.jobs))
        rows = sorted(itertools.chain(*shards), key=lambda row: (row["network"], row["image"]))
    with table_path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    print(f"Wrote {len(rows)} rows to {table_path}")


if __name__ == "__main__":
    main()
