"""Writing of a plan's instance files and construction of their manifest."""

import os
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from dualvnn.arrays import encode_npy
from dualvnn.benchmark.manifest import FileRecord, InstanceRecord, KernelBoxRecord, Manifest, VariableLayout
from dualvnn.benchmark.staging import StagingArea
from dualvnn.compilation.planning import CompileJob, CompilePlan
from dualvnn.options import Grid, Options
from dualvnn.perturbations.configs import KERNEL_OPTIONS
from dualvnn.perturbations.degradations import compute_decoded_jpeg
from dualvnn.perturbations.kernel_files import split_kernels
from dualvnn.perturbations.kernels import parse_kernels
from dualvnn.vnnlib.writer import render_spec


class WrittenGraph(NamedTuple):
    """The files of one graph: its ONNX model and, for a jpeg degradation, the decoded JPEG."""

    onnx: FileRecord
    jpeg: FileRecord | None


class WrittenInstance(NamedTuple):
    """The output of one compile job. `graph` is None if an earlier job writes the shared graph."""

    graph: WrittenGraph | None
    vnnlib: FileRecord
    centre_misclassified: bool


def write_instances(plan: CompilePlan, staging: StagingArea) -> Generator[InstanceRecord]:
    """Write the files of every job in `plan` to `staging`, and yield their records in plan order.

    Jobs run in threads, because numpy, onnxruntime, hashing and file I/O all release the GIL.
    """
    options = plan.options
    graphs: dict[str, WrittenGraph] = {}
    executor = ThreadPoolExecutor(options.jobs or min(os.process_cpu_count() or 1, 4))
    try:
        results = executor.map(lambda job: _write_instance(job, options, staging), plan.jobs)
        for job, written in zip(plan.jobs, results, strict=True):
            if written.graph:
                graphs[job.onnx_name] = written.graph
            perturbation, input_format = job.config.perturbation, job.image.network.record.format
            yield InstanceRecord(
                name=job.name,
                onnx=graphs[job.onnx_name].onnx,
                vnnlib=written.vnnlib,
                timeout=options.timeout,
                image=job.image.id,
                label=job.image.label,
                perturbation=perturbation,
                scale=job.scale,
                falsification_scale=job.falsification_scale,
                tile=job.tile,
                kernel_box=job.box.id,
                encoding=job.encoding.name,
                variables=VariableLayout(
                    kernel=len(job.box),
                    degradations=perturbation.degradation_variable_count,
                    padding=job.encoding.padding,
                    noise=input_format.element_count if perturbation.noise else 0,
                ),
                image_tensor=job.encoding.image_tensor,
                centre_misclassified=written.centre_misclassified,
                jpeg=graphs[job.onnx_name].jpeg,
            )
    finally:
        executor.shutdown(cancel_futures=True)


def _write_instance(job: CompileJob, options: Options, staging: StagingArea) -> WrittenInstance:
    image, encoding = job.image, job.encoding
    network = image.network.prepared.network
    affine_set = job.build_affine_set()
    graph = None
    if job.writes_onnx:
        graph = WrittenGraph(
            staging.write_file(f"onnx/{job.onnx_name}.onnx", encoding.build_model(affine_set)),
            _write_jpeg(job, staging),
        )
    text = render_spec(
        options.vnnlib,
        encoding.compute_input_bounds(affine_set),
        image.label,
        encoding.input_shape,
        image.network.prepared.output_shape,
    )
    vnnlib = staging.write_file(f"vnnlib/{job.name}.vnnlib", [text.encode()])
    is_off_center = job.config.perturbation.box == "radius" or not job.box.contains_identity
    is_misclassified = is_off_center and network.compute_logits(affine_set.compute_center()).argmax() != image.label
    return WrittenInstance(graph, vnnlib, bool(is_misclassified))


def _write_jpeg(job: CompileJob, staging: StagingArea) -> FileRecord | None:
    """Write the decoded JPEG of `job` to `staging` and return its record, or None without a jpeg degradation."""
    if not job.config.perturbation.also:
        return None
    decoded_jpeg = compute_decoded_jpeg(
        job.config.perturbation.also, job.image.load_pixels(), job.image.network.record.format
    )
    if decoded_jpeg is None:
        return None
    return staging.write_file(f"source/{job.onnx_name}.jpeg.npy", [encode_npy(decoded_jpeg)])


def build_manifest(
    plan: CompilePlan, instances: list[InstanceRecord], source: str | Path, skip_counts: dict[str, int]
) -> Manifest:
    """Return the manifest of `instances`, which were written from `plan`.

    `source` is recorded in the recipe, and `skip_counts` maps each reason to the number of images skipped for it.
    """
    boxes = {job.box.id: job.box for job in plan.jobs}
    return Manifest(
        recipe=_build_recipe(source, plan.options),
        vnnlib_version=plan.options.vnnlib,
        skipped=skip_counts,
        networks={image.network.id: image.network.record for image in plan.images},
        images={image.id: image.record for image in plan.images},
        kernel_boxes={key: KernelBoxRecord.from_kernel_box(box) for key, box in boxes.items()},
        instances=instances,
    )


def _build_recipe(source: str | Path, options: Options) -> dict[str, Any]:
    """Return `source` and `options` as JSON values, with each path reduced to its file name.

    The manifest is then byte-identical regardless of the directory that contains the inputs.
    """
    grids = [grid.model_dump(mode="json", exclude_none=True) for grid in options.resolve_grids()]
    for grid in grids:
        if "blur" in grid:
            grid["blur"] = ["+".join(Path(part).name for part in split_kernels(text)) for text in grid["blur"]]
            for name in grid.keys() & KERNEL_OPTIONS:
                del grid[name]
            continue
        grid["kernel"] = ["+".join(map(str, parse_kernels(text))) or "none" for text in grid["kernel"]]
        if "lower" in grid:
            del grid["kernel"], grid["kernel_size"]
    paths = {"source": source, "images": options.images, "classes": options.classes, "scales": options.scales}
    other_options = options.model_dump(mode="json", exclude_none=True, exclude={*Grid.model_fields, *paths, "jobs"})
    file_names = {key: Path(os.path.abspath(path)).name for key, path in paths.items() if path}  # noqa: PTH100 - keep symlinks
    return file_names | other_options | {"grid": grids}
