"""Generate a submission's instances: a seeded sample of its pool, compiled in both VNN-LIB versions.

The submission's generate_properties.py calls `generate_benchmarks`.
"""

import contextlib
import hashlib
import logging
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from dualvnn.arrays import FloatArray
from dualvnn.benchmark.manifest import MANIFEST_FILENAME, FileRecord, InstanceRecord, read_manifest
from dualvnn.benchmark.staging import StagingArea, open_staging_area
from dualvnn.benchmark.summary import Benchmark
from dualvnn.compilation.pipeline import write_plan
from dualvnn.compilation.planning import CompilePlan, SelectedInstance, prepare_network
from dualvnn.compilation.tiles import PlannedTile, TileConfig
from dualvnn.errors import InputError
from dualvnn.files.numpy_files import load_array
from dualvnn.files.reading import read_bytes
from dualvnn.formatting import format_count
from dualvnn.frontend.samples import LabelledSample, LoadedImage
from dualvnn.graphs.external_data import MAX_ONNX_BYTES
from dualvnn.graphs.network import Network, read_network
from dualvnn.hashing import create_seeded_rng
from dualvnn.options import Options
from dualvnn.perturbations.configs import PerturbationConfig
from dualvnn.perturbations.kernel_boxes import NO_KERNEL, KernelBox

POOL_DIRECTORY = "pool"
# The VNN-COMP organisers expect onnx/, vnnlib/ and instances.csv in the same directory as the script.
VERSION_DIRECTORIES = {"1.0": ".", "2.0": "2.0"}

logger = logging.getLogger(__name__)


def generate_benchmarks(repository: Path, seed: int, count: int) -> list[Benchmark]:
    """Compile `count` pool instances, selected by `seed`, into `repository`.

    Return one benchmark per VNN-LIB version. Log a warning if any compiled file differs from its hash in the pool.
    """
    pool = InstancePool(repository / POOL_DIRECTORY)
    order = create_seeded_rng("draw", seed).permutation(len(pool.manifest.instances))
    sampled_instances = [pool.manifest.instances[index] for index in order[:count]]
    benchmarks = []
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        open_staging_area(Path(temporary_directory) / "images") as image_staging,
    ):
        plan, selections = pool.plan_instances(sampled_instances, image_staging)
        for version, subdirectory in VERSION_DIRECTORIES.items():
            with open_staging_area(repository / subdirectory) as staging:
                subplan = plan.build_subplan(selections, pool.options.model_copy(update={"vnnlib": version}), staging)
                subplan.jobs = [
                    replace(job, falsification_scale=instance.falsification_scale)
                    for job, instance in zip(subplan.jobs, sampled_instances, strict=True)
                ]
                manifest = write_plan(subplan, staging, POOL_DIRECTORY, {}, progress=True)
                manifest = manifest.model_copy(update={"recipe": pool.manifest.recipe | {"vnnlib": version}})
                staging.commit_benchmark(manifest)
            benchmarks.append(Benchmark(repository / subdirectory, manifest, {}))
    _link_duplicate_files(benchmarks)
    (recompiled,) = (b for b in benchmarks if b.manifest.vnnlib_version == pool.manifest.vnnlib_version)
    pairs = zip(sampled_instances, recompiled.instances, strict=True)
    if changed_count := sum(
        (old.onnx.sha256, old.vnnlib.sha256) != (new.onnx.sha256, new.vnnlib.sha256) for old, new in pairs
    ):
        logger.warning(
            f"{format_count(changed_count, 'instance')} compiled to different bytes than in the pool, which a "
            "different CPU or library version can cause. The pool's expected results do not apply to them."
        )
    return benchmarks


def _link_duplicate_files(benchmarks: list[Benchmark]) -> None:
    """Replace each file of `benchmarks` that equals an earlier one with a hard link to it.

    The organisers copy onnx/ with `cp -r`, after which a symlink would dangle. A file system without hard links keeps
    the copies.
    """
    original_paths: dict[str, Path] = {}
    for benchmark in benchmarks:
        with open_staging_area(benchmark.directory) as staging:
            link_path = staging.directory / "onnx/link"  # the next run deletes it if this process is killed
            for relative_path, sha256 in benchmark.manifest.get_file_hashes().items():
                path = benchmark.directory / relative_path
                if not path.samefile(original_paths.setdefault(sha256, path)):
                    with contextlib.suppress(OSError):
                        os.link(original_paths[sha256], link_path)
                        link_path.replace(path)


@dataclass(frozen=True)
class _RecordedPerturbationConfig(PerturbationConfig):
    """A perturbation config whose kernel box is read from the manifest, so that a pool needs no kernel files."""

    box: KernelBox = NO_KERNEL

    def get_kernel_box(self, image_seed: str) -> KernelBox:
        """Return the recorded kernel box, for any `image_seed`."""
        return self.box


class InstancePool:
    """A benchmark's manifest and source files, from which any of its instances can be recompiled."""

    def __init__(self, directory: Path) -> None:
        if not (directory / MANIFEST_FILENAME).is_file():
            raise InputError(
                f"{directory} has no {MANIFEST_FILENAME}. Pass an output directory of dualvnn calibrate or compile."
            )
        self.directory, self.manifest = directory, read_manifest(directory)
        self._networks: dict[str, Network] = {}
        self._read_kernel_file = cache(self.read_source_file)
        excluded_keys = {"source", "images", "classes", "grid"}
        self.options = Options.from_mapping(
            {key: value for key, value in self.manifest.recipe.items() if key not in excluded_keys}
        )

    def read_source_file(self, file: FileRecord) -> bytes:
        """Return the content of `file`. Raise InputError if its SHA-256 differs from the recorded one."""
        content = read_bytes(self.directory / file.path, "source file", MAX_ONNX_BYTES)
        if hashlib.sha256(content).hexdigest() != file.sha256:
            raise InputError(f"{self.directory / file.path} has changed since it was compiled. Restore it.")
        return content

    def load_network(self, key: str) -> Network:
        """Return the network with the manifest key `key`, loading it on first use."""
        if key not in self._networks:
            record = self.manifest.networks[key]
            file = read_network(self._validate_source_file(record.file))
            self._networks[key] = Network(
                replace(file, path=Path(f"{record.name}.onnx")), record.input_shape, record.output
            )
        return self._networks[key]

    def load_pixels(self, key: str) -> FloatArray:
        """Return the clean image with the manifest key `key`, shape [C, H, W]."""
        return np.array(load_array(self._validate_source_file(self.manifest.images[key].file), "clean image"), float)

    def list_changed_networks(self) -> list[str]:
        """Return the names of the networks that this release rewrites differently than when the pool was compiled."""
        return [
            record.name
            for key, record in self.manifest.networks.items()
            if prepare_network(self.load_network(key), record.format)[0] != key
        ]

    def plan_instances(
        self, instances: list[InstanceRecord], staging: StagingArea
    ) -> tuple[CompilePlan, list[SelectedInstance]]:
        """Return a compile plan with the images of `instances`, and one selection per instance, in the same order."""
        image_keys = list(dict.fromkeys(instance.image for instance in instances))
        plan = CompilePlan(self._load_samples(image_keys), [], self.options, staging)
        images = dict(zip(image_keys, plan.images, strict=True))
        boxes = {key: record.to_kernel_box() for key, record in self.manifest.kernel_boxes.items()}
        configs = (self._build_config(i, boxes[i.kernel_box]) for i in instances)
        return plan, [
            SelectedInstance(images[i.image], config, i.scale) for i, config in zip(instances, configs, strict=True)
        ]

    def _build_config(self, instance: InstanceRecord, box: KernelBox) -> PerturbationConfig:
        """Return the config of `instance` with its stored `box`, which for a tile can differ between machines."""
        if instance.tile is None:
            return _RecordedPerturbationConfig(instance.perturbation, box=box)
        files = {r.kernels.path: self._read_kernel_file(r.kernels) for r in instance.tile.ranges if r.kernels}
        return TileConfig(instance.perturbation, tile=PlannedTile(instance.tile, files, lambda _: box))

    def _load_samples(self, image_keys: list[str]) -> Iterator[LabelledSample]:
        """Yield the labelled sample for each of `image_keys`."""
        labels = {instance.image: instance.label for instance in self.manifest.instances}
        for index, key in enumerate(image_keys):
            image = self.manifest.images[key]
            network, input_format = self.load_network(image.network), self.manifest.networks[image.network].format
            loaded_image = LoadedImage(network, input_format, self.load_pixels(key), image.true_label)
            yield LabelledSample(index, image.name, loaded_image, labels[key])

    def _validate_source_file(self, file: FileRecord) -> Path:
        """Return the path of `file`. Raise InputError if its SHA-256 differs from the recorded one."""
        self.read_source_file(file)
        return self.directory / file.path
