"""The schema of manifest.json, which describes each instance fully enough to check it and render counterexamples."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, Field, StringConstraints, ValidationError, model_validator

from dualvnn.errors import InputError
from dualvnn.files.reading import read_text
from dualvnn.files.records import MAX_MANIFEST_BYTES, JsonRecord, parse_versioned_json
from dualvnn.formatting import escape_json_strings, escape_undecodable
from dualvnn.input_format import InputFormat
from dualvnn.options import MAX_KERNEL_SIZE, VnnlibVersion
from dualvnn.perturbations.blurs.ranges import BlurRange, format_decimal
from dualvnn.perturbations.configs import MAX_CONFIGS, Perturbation
from dualvnn.perturbations.kernel_boxes import KernelBox

FORMAT_VERSION = 1
MANIFEST_FILENAME, INSTANCES_CSV_FILENAME = "manifest.json", "instances.csv"
SUBDIRECTORIES = ("onnx", "vnnlib", "source")

# Files named by a manifest are read, replaced and deleted, so their paths must not escape the benchmark directory.
SAFE_PATH_PATTERN = rf"^({'|'.join(SUBDIRECTORIES)})/[A-Za-z0-9][A-Za-z0-9_.-]{{0,240}}$"
NonNegativeInt = Annotated[int, Field(ge=0)]
EscapedName = Annotated[str, AfterValidator(escape_undecodable)]  # from a file name, which may not be UTF-8


class FileRecord(JsonRecord):
    """A file's path relative to the benchmark directory, and its SHA-256."""

    path: Annotated[str, StringConstraints(pattern=SAFE_PATH_PATTERN)]
    sha256: str


class NetworkRecord(JsonRecord):
    """A source network: its file, input shape, class count and input format."""

    name: EscapedName
    file: FileRecord
    input_shape: tuple[int, ...]
    classes: int
    format: InputFormat
    # Final operators of `file` that the instances omit. If there are none, the instances give the output of `file`.
    removed_activations: Annotated[tuple[str, ...], Field(exclude_if=lambda operators: not operators)] = ()
    # The output of `file` with the scores, if it has several float outputs.
    output: Annotated[str | None, Field(exclude_if=lambda name: name is None)] = None
    passes: Annotated[tuple[str, ...], Field(exclude_if=lambda names: not names)] = ()  # that changed the graph

    @model_validator(mode="after")
    def _validate_input_format(self) -> Self:
        input_format = self.format
        if min(*input_format.shape, *self.input_shape) < 1 or math.prod(self.input_shape) != input_format.element_count:
            raise ValueError(f"image shape {input_format.shape} does not match input_shape {self.input_shape}")
        if not {len(input_format.mean), len(input_format.std)} <= {1, input_format.shape[0]} or not all(
            input_format.std
        ):
            raise ValueError("mean and std must have 1 value or 1 per channel, and std must be nonzero")
        if not np.isfinite([*input_format.mean, *input_format.std, input_format.pixel_max or 0]).all() or not (
            input_format.raw or input_format.pixel_max
        ):
            raise ValueError("mean, std and pixel_max must be finite, and pixel_max is required unless raw")
        return self


class ImageRecord(JsonRecord):
    """A source image, and the key of the network that classifies it."""

    name: EscapedName
    file: FileRecord  # .npy: the pixels as [C, H, W], in the network's channel order and [0, pixel_max]
    network: str
    true_label: NonNegativeInt | None  # None if the source has no labels


class KernelVariable(JsonRecord):
    """One kernel variable: its bounds, and the nonzero entries of its basis kernel."""

    lower: float
    upper: float
    entries: list[tuple[NonNegativeInt, NonNegativeInt, float]]  # (row, column, weight per unit of the variable)


class KernelBoxRecord(JsonRecord):
    """A serialised KernelBox: the kernel shape, the range of kernel sums and the variables."""

    shape: tuple[
        Annotated[NonNegativeInt, Field(le=MAX_KERNEL_SIZE)], Annotated[NonNegativeInt, Field(le=MAX_KERNEL_SIZE)]
    ]
    sums: tuple[float, float]
    variables: list[KernelVariable]

    @classmethod
    def from_kernel_box(cls, box: KernelBox) -> Self:
        """Return the record of `box`, with each basis kernel stored as its nonzero entries."""
        variables = [
            KernelVariable(
                lower=lower,
                upper=upper,
                entries=[(i, j, basis_kernel[i, j]) for i, j in np.argwhere(basis_kernel).tolist()],
            )
            for basis_kernel, lower, upper in zip(box.basis, box.lower, box.upper, strict=True)
        ]
        return cls(shape=(box.basis.shape[1], box.basis.shape[2]), sums=box.sum_range, variables=variables)

    def to_kernel_box(self) -> KernelBox:
        """Return the kernel box, with the sparse entries expanded to a basis of shape [variables, height, width]."""
        basis = np.zeros((len(self.variables), *self.shape))
        for matrix, variable in zip(basis, self.variables, strict=True):
            for row, column, weight in variable.entries:
                matrix[row, column] = weight
        lower, upper = np.reshape([(variable.lower, variable.upper) for variable in self.variables], (-1, 2)).T
        return KernelBox(basis, lower, upper)

    @model_validator(mode="after")
    def _validate_entries(self) -> Self:
        if any(length % 2 == 0 for length in self.shape):
            raise ValueError(f"kernel shape {self.shape} must have odd dimensions")
        if any(i >= self.shape[0] or j >= self.shape[1] for v in self.variables for i, j, _ in v.entries):
            raise ValueError(f"an entry index is outside the kernel shape {self.shape}")
        return self


class VariableLayout(JsonRecord):
    """The number of variables of each kind, in the order in which they appear in an instance's flat input."""

    kernel: NonNegativeInt
    degradations: NonNegativeInt = 0
    padding: NonNegativeInt
    noise: NonNegativeInt  # the network's input count, or 0

    @property
    def generator_count(self) -> int:
        """The number of kernel and degradation variables, which are the leading inputs."""
        return self.kernel + self.degradations

    @property
    def input_count(self) -> int:
        return self.generator_count + self.padding + self.noise

    @property
    def kernel_slice(self) -> slice:
        return slice(0, self.kernel)

    @property
    def degradation_slice(self) -> slice:
        return slice(self.kernel, self.generator_count)

    @property
    def generator_slice(self) -> slice:
        return slice(0, self.generator_count)

    @property
    def noise_slice(self) -> slice:
        return slice(self.input_count - self.noise, self.input_count)


class TileRange(BlurRange):
    """A range of the parameters of `blur`, which is one part of a `--blur` value."""

    blur: EscapedName
    # For a file of kernels, its copy: .npy, [n, height, width]. The amounts are indexes into it.
    kernels: Annotated[FileRecord | None, Field(exclude_if=lambda file: file is None)] = None

    def format_parameters(self) -> str:
        """Return a description such as "length 2 to 4, angle 0 to 45"."""
        amount_name = "kernel" if self.kernels else self.blur.partition(":")[2].partition("=")[0]
        return ", ".join(
            f"{name} {' to '.join(map(format_decimal, dict.fromkeys(ends)))}"
            for name, ends in ((amount_name, self.amounts), ("angle", self.angles))
            if ends
        )


class TileRecord(JsonRecord):
    """Tile `number`, from 1, of the `count` that cover a `--blur` set. Its kernels are those of all its `ranges`."""

    number: Annotated[int, Field(ge=1)]
    count: Annotated[int, Field(ge=1, le=MAX_CONFIGS)]
    ranges: Annotated[tuple[TileRange, ...], Field(min_length=1)]

    def format_ranges(self) -> str:
        """Return the parameters of each range, separated by semicolons."""
        return "; ".join(tile_range.format_parameters() for tile_range in self.ranges)


class InstanceRecord(JsonRecord):
    """A compiled instance: its files, image, perturbation, encoding and variable layout."""

    name: str
    onnx: FileRecord
    vnnlib: FileRecord
    timeout: int
    image: str
    label: NonNegativeInt
    perturbation: Perturbation
    scale: Annotated[float, Field(gt=0)] = 1  # multiplies the bounds that `perturbation` and `kernel_box` define
    # The smallest scale with a known counterexample, if `scale` was chosen from a table of them.
    falsification_scale: Annotated[float | None, Field(gt=0, exclude_if=lambda scale: scale is None)] = None
    tile: Annotated[TileRecord | None, Field(exclude_if=lambda tile: tile is None)] = None  # for `--blur`
    kernel_box: str
    encoding: Literal["plain", "dense", "split", "fused"]
    variables: VariableLayout
    image_tensor: str | tuple[str, str] | None  # the tensor equal to L(s), or two tensors that sum to it
    centre_misclassified: bool  # evaluated only for a box that has a radius or excludes the clean image
    # .npy: the decoded JPEG as 8-bit [C, H, W], grey or RGB. Stored because Pillow versions may encode differently.
    jpeg: FileRecord | None = None

    @property
    def image_tensor_names(self) -> tuple[str, ...]:
        """The names of the zero, one or two tensors in `image_tensor`."""
        return (self.image_tensor,) if isinstance(self.image_tensor, str) else self.image_tensor or ()

    @model_validator(mode="after")
    def _validate_jpeg_file(self) -> Self:
        if any(degradation.name == "jpeg" for degradation in self.perturbation.also) != bool(self.jpeg):
            raise ValueError("the jpeg file must be present if and only if there is a jpeg degradation")
        return self

    @model_validator(mode="after")
    def _validate_tile(self) -> Self:
        if (self.perturbation.box == "tile") != bool(self.tile):
            raise ValueError("the tile must be present if and only if the perturbation's box is 'tile'")
        return self


class Manifest(JsonRecord):
    """The content of manifest.json. Instances reference images and kernel boxes by key."""

    format: int = FORMAT_VERSION
    generator: Literal["dualvnn"] = "dualvnn"
    recipe: Annotated[dict[str, Any], AfterValidator(escape_json_strings)]
    vnnlib_version: VnnlibVersion
    skipped: dict[str, int]
    networks: dict[str, NetworkRecord]
    images: dict[str, ImageRecord]
    kernel_boxes: dict[str, KernelBoxRecord]
    instances: list[InstanceRecord]

    @model_validator(mode="after")
    def _validate_references(self) -> Self:
        missing_keys = {image.network for image in self.images.values()} - self.networks.keys()
        missing_keys |= {instance.image for instance in self.instances} - self.images.keys()
        missing_keys |= {instance.kernel_box for instance in self.instances} - self.kernel_boxes.keys()
        if missing_keys:
            raise ValueError(f"reference to the undefined key '{min(missing_keys)}'")
        return self

    def list_source_files(self) -> list[FileRecord]:
        """Return the files from which the instances are compiled: networks, images and kernels."""
        ranges = (tile_range for instance in self.instances if instance.tile for tile_range in instance.tile.ranges)
        return [
            *(network.file for network in self.networks.values()),
            *(image.file for image in self.images.values()),
            *dict.fromkeys(tile_range.kernels for tile_range in ranges if tile_range.kernels),
        ]

    def get_file_hashes(self) -> dict[str, str]:
        """Return the SHA-256 of every file that the manifest references, keyed by relative path."""
        instance_files = [
            file for instance in self.instances for file in (instance.onnx, instance.vnnlib, instance.jpeg) if file
        ]
        return {file.path: file.sha256 for file in self.list_source_files() + instance_files}

    def format_instances_csv(self) -> str:
        """Return the text of instances.csv: one "onnx,vnnlib,timeout" row per instance."""
        return "".join(f"{i.onnx.path},{i.vnnlib.path},{i.timeout}\n" for i in self.instances)


def read_manifest(directory: Path) -> Manifest:
    """Read and validate the manifest.json in `directory`. Raise InputError if it is missing or invalid."""
    path = directory / MANIFEST_FILENAME
    try:
        text = read_text(path, "manifest", MAX_MANIFEST_BYTES)
        return Manifest.model_validate(parse_versioned_json(text, path, FORMAT_VERSION, require_generator=True))
    except ValidationError as error:
        first_error = error.errors()[0]
        reason = f"{'.'.join(map(str, first_error['loc']))}: {first_error['msg']}"
    except (ValueError, RecursionError) as error:
        reason = str(error)
    raise InputError(f"{path} is damaged ({reason}). Restore it, or compile into a new directory.")
