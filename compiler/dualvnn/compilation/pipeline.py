"""The `compile` pipeline: source -> samples -> affine sets -> graphs and specs -> output directory."""

import logging
from contextlib import closing
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from dualvnn.benchmark.manifest import Manifest
from dualvnn.benchmark.staging import StagingArea, open_staging_area
from dualvnn.benchmark.summary import COMPETITION_TIME_LIMIT_SECONDS, Benchmark
from dualvnn.compilation.boundary import place_at_boundary, read_scale_table
from dualvnn.compilation.emission import build_manifest, write_instances
from dualvnn.compilation.planning import CompilePlan
from dualvnn.compilation.tiles import expand_tiles
from dualvnn.errors import InputError
from dualvnn.formatting import escape_undecodable, format_byte_size, format_count, track_progress
from dualvnn.frontend.recipes import BUILT_IN_NAMES, resolve_source
from dualvnn.frontend.samples import SampleSelector
from dualvnn.frontend.source_loading import list_candidates
from dualvnn.options import Options, expand_user_path
from dualvnn.perturbations.configs import PerturbationConfig, expand_grids, validate_range_ends

MAX_INSTANCES = 1_000_000

logger = logging.getLogger(__name__)


def compile(
    source: str | PathLike[str],
    out: str | PathLike[str],
    options: Options | None = None,
    *,
    progress: bool = False,
    **keywords: Any,
) -> Benchmark:
    """Write a VNN-COMP benchmark to the directory `out`, or raise InputError and leave that directory unchanged.

    `source` is a built-in name, a VNN-COMP directory or its CSV, an .onnx file or a .toml recipe. Pass options as an
    `Options`, which can be type-checked, or as `keywords` with the same names. `progress` enables progress bars.
    """
    output_directory = expand_user_path(out)
    request = CompileRequest(source, output_directory, options, keywords)
    with open_staging_area(output_directory) as staging:
        plan = request.build_scaled_plan(staging, progress=progress)
        total_bytes = staging.count_written_bytes() + plan.estimated_bytes
        logger.info(f"Compiling {format_count(len(plan.jobs), 'instance')}, about {format_byte_size(total_bytes)}.")
        manifest = request.write_plan(plan, staging, progress=progress)
        staging.commit_benchmark(manifest)
    return Benchmark(output_directory, manifest, dict(request.selection.note_counts))


class CompileRequest:
    """A resolved source and its validated options. No image is read until `build_plan` is called."""

    def __init__(
        self, source: str | PathLike[str], output_directory: Path, options: Options | None, keywords: dict[str, Any]
    ) -> None:
        overrides = Options.merge_overrides(options, keywords)
        resolved_source, options = resolve_source(source if isinstance(source, str) else Path(source), overrides)
        self.resolved_source, self.options = resolved_source, options
        self._configs = [_escape_kernel_name(config) for config in expand_grids(options.resolve_grids())]
        validate_range_ends(self._configs)
        candidates = list_candidates(resolved_source, options)
        self._image_count = min(len(candidates), options.count or len(candidates))
        self._configs = expand_tiles(self._configs, self._image_count)
        if self._image_count * len(self._configs) > MAX_INSTANCES:
            raise InputError(
                f"{self._image_count:,} images times {len(self._configs):,} perturbations exceed the limit of "
                f"{MAX_INSTANCES:,} instances. Give a lower --count or a smaller grid."
            )
        self._has_built_in_timeout = source in BUILT_IN_NAMES and "timeout" not in overrides.model_fields_set
        if (
            isinstance(resolved_source, Path)
            and output_directory.resolve()
            == (resolved_source.parent if resolved_source.suffix == ".csv" else resolved_source).resolve()
        ):
            raise InputError(f"{output_directory} is the source itself. Give --out another directory.")
        self.selection = SampleSelector(candidates, options.count, options.seed)

    def build_plan(self, staging: StagingArea, *, progress: bool) -> CompilePlan:
        """Read the selected images into `staging`, and return the plan of their instances."""
        return CompilePlan(
            track_progress(self.selection, "Reading", self._image_count, enabled=progress),
            self._configs,
            self.options,
            staging,
        )

    def build_scaled_plan(self, staging: StagingArea, *, progress: bool) -> CompilePlan:
        """Return the plan of `build_plan`, placed at the boundaries in the table `options.scales` if that is set.

        A built-in's own timeout is then reduced, if necessary, so that the total is within VNN-COMP's limit.
        """
        plan = self.build_plan(staging, progress=progress)
        if self.options.scales:
            place_at_boundary(plan, read_scale_table(self.options.scales))
            if self._has_built_in_timeout:
                timeout = min(self.options.timeout, max(1, COMPETITION_TIME_LIMIT_SECONDS // len(plan.jobs)))
                self.options = plan.options = self.options.model_copy(update={"timeout": timeout})
        return plan

    def write_plan(self, plan: CompilePlan, staging: StagingArea, *, progress: bool) -> Manifest:
        """Write the instances of `plan` to `staging`, and return their manifest for this request's source."""
        return write_plan(plan, staging, self.resolved_source, dict(+self.selection.skip_counts), progress=progress)


def _escape_kernel_name(config: PerturbationConfig) -> PerturbationConfig:
    """Return `config` with any undecodable bytes in its kernel name escaped.

    A perturbation is serialised as UTF-8, but the name of a kernel file may not be valid UTF-8.
    """
    kernel_name = config.perturbation.kernel
    if kernel_name is None or (escaped_name := escape_undecodable(kernel_name)) == kernel_name:
        return config
    return replace(config, perturbation=config.perturbation.model_copy(update={"kernel": escaped_name}))


def write_plan(
    plan: CompilePlan, staging: StagingArea, resolved_source: str | Path, skip_counts: dict[str, int], *, progress: bool
) -> Manifest:
    """Write the instances of `plan` to `staging` and return their manifest, which the caller commits.

    `resolved_source` and `skip_counts` are recorded in the manifest. Raise InputError if disk space is insufficient.
    """
    staging.require_disk_space(plan.estimated_bytes)
    with closing(write_instances(plan, staging)) as records:
        instances = list(track_progress(records, "Writing", len(plan.jobs), enabled=progress))
    return build_manifest(plan, instances, resolved_source, skip_counts)
