"""Rewrite a compiled benchmark's instances in the encoding that the paper's code uses.

That encoding is one dense layer with a variable for every kernel entry and every input element. Unused variables are
fixed to 0. The classifier is unchanged, so only the prefix differs.
"""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from dualvnn.benchmark.manifest import InstanceRecord, Manifest
from dualvnn.graphs.encodings import select_encoding
from dualvnn.graphs.network import Network, read_network
from dualvnn.graphs.prepared_network import PreparedNetwork
from dualvnn.perturbations.kernel_boxes import KernelBox
from dualvnn.perturbations.lowering import lower_perturbation
from dualvnn.vnnlib.writer import render_spec

KERNEL_SIZE = 5  # of the unused kernel in a noise instance


def write_paper_encoding(
    directory: Path, manifest: Manifest, instances: list[InstanceRecord], output_directory: Path
) -> None:
    """Write `instances` of the benchmark in `directory` to `output_directory`, in the paper's encoding."""

    @cache
    def prepare_network(key: str) -> PreparedNetwork:
        record = manifest.networks[key]
        network = Network(read_network(directory / record.file.path), record.input_shape)
        return PreparedNetwork(network, [np.ones(record.format.element_count)])

    for subdirectory in ("onnx", "vnnlib"):
        (output_directory / subdirectory).mkdir(parents=True, exist_ok=True)
    rows = []
    for instance in instances:
        perturbation, image = instance.perturbation, manifest.images[instance.image]
        assert perturbation.coverage in (None, 1) and not perturbation.keep_brightness
        prepared_network, input_format = prepare_network(image.network), manifest.networks[image.network].format
        pixels = np.load(directory / image.file.path)
        recorded_box = manifest.kernel_boxes[instance.kernel_box].to_kernel_box()
        box = recorded_box if perturbation.family == "restricted" else _expand_to_all_entries(recorded_box)
        noise = lower_perturbation(perturbation, recorded_box, pixels, input_format, "").noise_bounds
        affine = replace(
            lower_perturbation(perturbation, box, pixels, input_format, ""),
            noise_bounds=np.zeros((2, input_format.element_count)) if noise is None else noise,
        )
        dense_encoding = select_encoding("dense", prepared_network, len(box), noise=True)
        spec = render_spec(
            "1.0",
            dense_encoding.compute_input_bounds(affine),
            instance.label,
            dense_encoding.input_shape,
            prepared_network.network.output_shape,
        )
        (output_directory / f"onnx/{instance.name}.onnx").write_bytes(b"".join(dense_encoding.build_model(affine)))
        (output_directory / instance.vnnlib.path).write_text(spec)
        rows.append(f"onnx/{instance.name}.onnx,{instance.vnnlib.path},{instance.timeout}\n")
    (output_directory / "instances.csv").write_text("".join(rows))


def _expand_to_all_entries(box: KernelBox) -> KernelBox:
    """Return `box` with one variable per kernel entry. Entries that `box` does not vary are fixed to 0."""
    shape = box.basis.shape[1:] if len(box) else (KERNEL_SIZE, KERNEL_SIZE)
    entry_count = shape[0] * shape[1]
    flat_basis = box.basis.reshape(len(box), entry_count)
    return KernelBox(np.eye(entry_count).reshape(entry_count, *shape), box.lower @ flat_basis, box.upper @ flat_basis)
