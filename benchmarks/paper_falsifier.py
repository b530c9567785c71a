"""Measure the fraction of instances with the paper's settings that the falsifier breaks, without a verifier.

    python benchmarks/paper_falsifier.py DATA --only cifar100 --only tinyimagenet

Each image gets one seeded angle, kernel size and noise coverage, in all four types. An instance that the falsifier does
not break may still have a counterexample, so each fraction is a lower bound. The same command resumes.
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

import dualvnn
from dualvnn.benchmark.staging import open_staging_area
from dualvnn.calibration.scalable_instance import ScalableInstance
from dualvnn.compilation.pipeline import CompileRequest
from dualvnn.compilation.planning import SelectedInstance
from dualvnn.falsification.falsifier import falsify_property
from dualvnn.perturbations.configs import expand_grids
from paper_sample import PUBLISHED_SAT_PERCENT, build_grids, sample_parameters
from processes import format_markdown_table
from sampling import create_data_parser


def falsify_images(name: str, arguments: argparse.Namespace) -> dict[str, list[bool]]:
    """Return, for each perturbation type, whether the falsifier breaks it on each sampled image of `name`."""
    outcomes = defaultdict(list)
    cache_directory = arguments.work / "falsifier" / name
    cache_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as directory, open_staging_area(Path(directory, "images")) as staging:
        options = dualvnn.Options(raw=True, count=arguments.size)
        request = CompileRequest(arguments.data / name, staging.output_directory, options, {})
        plan = request.build_plan(staging, progress=False)
        for image in sorted(plan.images, key=lambda image: image.rank)[arguments.shard :: arguments.shards]:
            for config in expand_grids(build_grids("paper", *sample_parameters(image.rank + 1))):
                path = cache_directory / f"{image.id}-{config.perturbation.type}"
                if not path.exists():
                    with open_staging_area(Path(directory, "instance")) as instance_staging:
                        subplan = plan.build_subplan([SelectedInstance(image, config, 1)], options, instance_staging)
                        (record,) = request.write_plan(subplan, instance_staging, progress=False).instances
                        onnx_path = instance_staging.directory / record.onnx.path
                        problem = ScalableInstance(subplan.jobs[0], record, onnx_path, 1).build_falsification_problem(1)
                        path.write_text(falsify_property(problem, attack_device=arguments.device).method or "")
                outcomes[config.perturbation.type].append(bool(path.read_text()))
    return outcomes


def main() -> None:
    parser = create_data_parser(__doc__)
    parser.add_argument("--size", type=int, default=60, help="number of images per benchmark")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--shards", type=int, default=1, help="split the images among this many commands")
    parser.add_argument("--shard", type=int, default=0, help="the index of this command")
    arguments = parser.parse_args()
    rows = [
        [name, kind, f"{sum(flags)} of {len(flags)}", f"{100 * sum(flags) / len(flags):.0f}", str(published[kind])]
        for name in arguments.only or ("cifar100", "tinyimagenet")
        for published in [PUBLISHED_SAT_PERCENT[name]]
        for kind, flags in falsify_images(name, arguments).items()
    ]
    print(format_markdown_table(["Network", "Type", "Falsified", "%", "The paper's SAT, %"], rows))


if __name__ == "__main__":
    main()
