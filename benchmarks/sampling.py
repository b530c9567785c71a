"""Shared command-line options and seeded instance sampling for the scripts that run verifiers."""

import argparse
from pathlib import Path

import dualvnn
from dualvnn.benchmark.manifest import InstanceRecord


def create_data_parser(description: str) -> argparse.ArgumentParser:
    """Return an argument parser with the options that locate the source benchmarks and the output directory."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="directory with one subdirectory per source benchmark")
    parser.add_argument(
        "--work", type=Path, default=Path("generated/benchmarks"), help="output directory; a rerun resumes from it"
    )
    parser.add_argument("--only", action="append", metavar="BENCHMARK")
    return parser


def create_verifier_parser(description: str) -> argparse.ArgumentParser:
    """Return the parser of `create_data_parser`, extended with --verifier, --device and --memory."""
    parser = create_data_parser(description)
    parser.add_argument("--verifier", action="append", required=True)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--memory", default="11GB", help="the memory limit of each verifier call")
    return parser


def create_settings(arguments: argparse.Namespace, *, use_verifier_defaults: bool = False) -> dualvnn.Settings:
    """Return the verifier settings for `arguments`, without adapter tuning if `use_verifier_defaults` is true."""
    return dualvnn.Settings(device=arguments.device, memory=arguments.memory, plain=use_verifier_defaults)


def get_grid_recipe(name: str) -> Path:
    """Return the recipe that applies a fixed grid of weak and strong perturbations to the built-in `name`."""
    return Path(__file__).with_name("recipes") / f"{name}.toml"


def compile_sample(
    name: str, arguments: argparse.Namespace, output_directory: Path, size: int
) -> tuple[dualvnn.Benchmark, list[InstanceRecord]]:
    """Compile the grid recipe of `name`, and return the benchmark and `size` of its instances.

    The instances have distinct images and cycle through the recipe's perturbation configs. Only they remain in
    instances.csv.
    """
    source_options = {} if name == "demo" else {"source": arguments.data / name}
    benchmark = dualvnn.compile(
        get_grid_recipe(name), output_directory, dualvnn.Options(count=size, seed=arguments.seed, **source_options)
    )
    image_count = len(benchmark.manifest.images)
    config_count = len(benchmark.instances) // image_count
    selected_instances = [benchmark.instances[n % image_count * config_count + n % config_count] for n in range(size)]
    restrict_instances_csv(benchmark, selected_instances)
    return benchmark, selected_instances


def restrict_instances_csv(benchmark: dualvnn.Benchmark, instances: list[InstanceRecord]) -> None:
    """Rewrite the instances.csv of `benchmark` so that it lists only `instances`."""
    csv_text = benchmark.manifest.model_copy(update={"instances": instances}).format_instances_csv()
    (benchmark.directory / "instances.csv").write_text(csv_text)
