"""Planning of a benchmark: the name, kernel box and encoding of every instance, before any instance is written."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dualvnn.arrays import FloatArray, encode_npy
from dualvnn.benchmark import naming
from dualvnn.benchmark.manifest import ImageRecord, NetworkRecord, TileRecord
from dualvnn.benchmark.staging import StagingArea
from dualvnn.compilation.tiles import PlannedTile, TileConfig
from dualvnn.errors import InputError
from dualvnn.frontend.samples import LabelledSample
from dualvnn.graphs.encodings import Encoding, select_encoding, validate_dense_size
from dualvnn.graphs.network import Network
from dualvnn.graphs.prepared_network import PreparedNetwork
from dualvnn.hashing import compute_digest, compute_image_seed, create_seeded_rng
from dualvnn.input_format import InputFormat
from dualvnn.options import Options
from dualvnn.perturbations.affine_set import AffineSet
from dualvnn.perturbations.configs import PerturbationConfig
from dualvnn.perturbations.kernel_boxes import KernelBox
from dualvnn.perturbations.lowering import list_graph_key_parts, lower_perturbation, validate_config
from dualvnn.vnnlib.writer import estimate_spec_bytes


@dataclass(frozen=True, eq=False)
class PlannedNetwork:
    """A staged source network, with its manifest key and record."""

    id: str
    record: NetworkRecord
    prepared: PreparedNetwork


@dataclass(frozen=True, eq=False)
class PlannedImage:
    """A staged clean image, with its manifest key and record."""

    id: str
    record: ImageRecord
    network: PlannedNetwork
    rank: int  # its position in the order of selection, from 0
    label: int
    seed: str  # seeds its random kernels and its noise mask
    path: Path  # pixels are loaded on demand, so memory use does not grow with the image count

    def load_pixels(self) -> FloatArray:
        """Read the clean image from the staging directory, shape [C, H, W]."""
        return np.asarray(np.load(self.path))


@dataclass(frozen=True, eq=False)
class CompileJob:
    """The parameters for writing one instance."""

    name: str
    onnx_name: str
    writes_onnx: bool  # instances with the same graph share its file, and the first one writes it
    image: PlannedImage
    config: PerturbationConfig
    box: KernelBox
    encoding: Encoding
    scale: float = 1  # the factor applied to all input bounds
    falsification_scale: float | None = None  # the smallest scale with a known counterexample

    @property
    def tile(self) -> TileRecord | None:
        """The tile that `box` contains, if the config is from `--blur`."""
        return self.config.tile.record if isinstance(self.config, TileConfig) else None

    def build_affine_set(self) -> AffineSet:
        """Load the image and return its perturbation set at `scale`."""
        image, input_format = self.image, self.image.network.record.format
        return lower_perturbation(
            self.config.perturbation, self.box, image.load_pixels(), input_format, image.seed, self.scale
        )


class SelectedInstance(NamedTuple):
    """An image, a perturbation config and a box scale, selected for `CompilePlan.build_subplan`."""

    image: PlannedImage
    config: PerturbationConfig
    scale: float


def sample_probe_inputs(input_format: InputFormat) -> list[FloatArray]:
    """Return the flat inputs on which rewrites are tested. They are seeded, so a graph is independent of the images."""
    pixels = create_seeded_rng("probes").random_sample((3, *input_format.shape)) * (input_format.pixel_max or 1)
    return [
        input_format.to_input_tensor(image * brightness) for image, brightness in zip(pixels, (1, 1, 0.25), strict=True)
    ]


def prepare_network(network: Network, input_format: InputFormat) -> tuple[str, PreparedNetwork]:
    """Return the manifest key of `network`, which ends in a digest of its rewrites, and its prepared form."""
    prepared = PreparedNetwork(network, sample_probe_inputs(input_format))
    digest = compute_digest(network.file.sha256, input_format.model_dump_json(), *prepared.digest_parts)
    return naming.build_name(_get_network_stem(network), digest=digest), prepared


def _get_network_stem(network: Network) -> str:
    file = network.file
    return naming.to_slug(file.name.removesuffix(f"_{file.sha256[: naming.DIGEST_LENGTH]}"))


class CompilePlan:
    """One compile job for each distinct pair of sample and config.

    Construction writes the source networks and clean images to `staging`.
    """

    def __init__(
        self,
        samples: Iterable[LabelledSample],
        configs: list[PerturbationConfig],
        options: Options,
        staging: StagingArea,
    ) -> None:
        self._configs, self.options, self._staging = configs, options, staging
        self._networks: dict[str, PlannedNetwork] = {}
        self._encodings: dict[tuple[str, int, bool, bool], Encoding] = {}
        self._onnx_names: set[str] = set()
        self._tile_boxes: dict[tuple[str, PlannedTile], KernelBox] = {}
        images_by_index = {sample.source_index: self._stage_image(sample, rank) for rank, sample in enumerate(samples)}
        self.images = [images_by_index[index] for index in sorted(images_by_index)]
        jobs: dict[str, CompileJob] = {}
        for job in (self._plan_job(image, config) for image in self.images for config in configs):
            jobs.setdefault(job.name, job)  # different kernel files can produce the same box and name
        self.jobs = list(jobs.values())

    def build_subplan(
        self, selections: Sequence[SelectedInstance], options: Options, staging: StagingArea
    ) -> CompilePlan:
        """Return a plan of `selections`, in order and with opaque names, for another staging area.

        The source files are copied to `staging`, and no network is loaded again.
        """
        plan = CompilePlan([], [], options, staging)
        plan._encodings = self._encodings
        plan.images = list(dict.fromkeys(selection.image for selection in selections))
        for path in {file.path for image in plan.images for file in (image.record.file, image.network.record.file)}:
            (self._staging.directory / path).copy(staging.directory / path)
        for image, config, scale in selections:
            job = plan._plan_job(image, config)
            name, onnx_name = naming.build_opaque_name(job.name, float(scale)), naming.build_opaque_name(job.onnx_name)
            plan.jobs.append(replace(job, name=name, onnx_name=onnx_name, scale=scale))
        return plan

    @cached_property
    def estimated_bytes(self) -> int:
        """The estimated size of the graphs, specs and manifest that remain to be written."""
        return sum(
            (job.encoding.size_bytes if job.writes_onnx else 0)
            + estimate_spec_bytes(
                self.options.vnnlib, job.encoding.input_shape, job.image.network.prepared.output_shape
            )
            + 1500  # the manifest entry
            for job in self.jobs
        )

    def _stage_network(self, sample: LabelledSample) -> PlannedNetwork:
        """Validate every config against the network of `sample`, and write that network to the staging area."""
        network, input_format = sample.image.network, sample.image.input_format
        for config in self._configs:
            try:
                validate_config(config, input_format)
            except InputError as error:
                raise InputError(f"{network.file.path}: {error}") from None
            generator_count = len(config.default_kernel_box) + config.perturbation.degradation_variable_count
            validate_dense_size(self.options.encoding, network, generator_count, noise=bool(config.perturbation.noise))
        file = network.file
        network_id, prepared = prepare_network(network, input_format)
        file_record = self._staging.write_file(
            f"source/{naming.build_name(_get_network_stem(network), digest=file.sha256)}.onnx", [file.content]
        )
        record = NetworkRecord(
            name=file.name,
            file=file_record,
            input_shape=network.input_shape,
            classes=network.class_count,
            format=input_format,
            removed_activations=network.removed_activations,
            output=network.selected_output,
            passes=prepared.pass_names,
        )
        return PlannedNetwork(network_id, record, prepared)

    def _stage_image(self, sample: LabelledSample, rank: int) -> PlannedImage:
        """Write the image of `sample`, and its network on first use, to the staging area."""
        image = sample.image
        key = compute_digest(image.network.file.sha256, image.input_format.model_dump_json())
        if key not in self._networks:
            self._networks[key] = self._stage_network(sample)
        network = self._networks[key]
        name_tokens = naming.format_image_tokens(network.record.name, sample.name)
        name = naming.build_name(*name_tokens, digest=compute_digest(network.id, image.pixels))
        file = self._staging.write_file(f"source/{name}.npy", [encode_npy(image.pixels.astype("<f8"))])
        record = ImageRecord(name=sample.name, file=file, network=network.id, true_label=image.true_label)
        image_seed = compute_image_seed(self.options.seed, image.pixels)
        return PlannedImage(name, record, network, rank, sample.label, image_seed, self._staging.directory / file.path)

    def _stage_tile(self, image: PlannedImage, tile: PlannedTile) -> KernelBox:
        """Write the kernel files of `tile` to the staging area, and return its box on `image`."""
        for path, content in tile.kernel_files.items():
            if not (self._staging.directory / path).exists():
                self._staging.write_file(path, [content])
        if (image.id, tile) not in self._tile_boxes:
            pixels, scale = image.network.record.format.to_perturbation_domain(image.load_pixels())
            self._tile_boxes[image.id, tile] = tile.build_box(pixels / scale)
        return self._tile_boxes[image.id, tile]

    def _plan_job(self, image: PlannedImage, config: PerturbationConfig) -> CompileJob:
        """Return the job for `config` on `image`, with its encoding selected and its names derived from digests."""
        network, perturbation = image.network, config.perturbation
        tokens, tile_parts = naming.format_perturbation_tokens(perturbation), []
        if isinstance(config, TileConfig):
            box, tile = self._stage_tile(image, config.tile), config.tile.record
            tokens.append(f"tile{tile.number}of{tile.count}")
            tile_parts.append(tile.model_dump_json())
        else:
            box = config.get_kernel_box(image.seed)
        generator_count = len(box) + perturbation.degradation_variable_count
        key = (network.id, generator_count, bool(perturbation.noise), perturbation.clip)
        if key not in self._encodings:
            self._encodings[key] = select_encoding(
                self.options.encoding,
                network.prepared,
                generator_count,
                noise=bool(perturbation.noise),
                clip=perturbation.clip,
            )
        encoding = self._encodings[key]
        name_tokens = naming.format_image_tokens(network.record.name, image.record.name)
        onnx_name = network.id
        if generator_count:
            key_parts = list_graph_key_parts(perturbation, image.load_pixels, network.record.format)
            graph_digest = compute_digest(
                image.id, box.basis_id, perturbation.padding, encoding.name, encoding.input_shape, *key_parts
            )
            onnx_name = naming.build_name(*name_tokens, encoding.name, digest=graph_digest)
        mask_seed = image.seed if perturbation.coverage not in (None, 1) else None
        instance_digest = compute_digest(
            image.id, onnx_name, perturbation.model_dump_json(), box.id, mask_seed, self.options.vnnlib, *tile_parts
        )
        name = naming.build_name(*name_tokens, *tokens, digest=instance_digest)
        writes_onnx = onnx_name not in self._onnx_names
        self._onnx_names.add(onnx_name)
        return CompileJob(name, onnx_name, writes_onnx, image, config, box, encoding)
