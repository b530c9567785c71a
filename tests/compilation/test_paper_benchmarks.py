"""Tests that the paper's benchmarks compile without input-format options."""

import gzip
import re

import numpy as np
import pytest

import dualvnn
from independent_reference import (
    ExpectedImage,
    assert_instance_matches_reference,
    compute_covering_box,
    make_entry_variables,
    read_instance_paths,
    sweep_line_kernels,
)

FORMATS = {
    "mnist_fc": {},
    "oval21": {"mean": (0.485, 0.456, 0.406), "std": (0.225,)},
    "sri_resnet_a": {"mean": (0.4914, 0.4822, 0.4465), "std": (0.2023, 0.1994, 0.2010)},
}


def read_source_bounds(directory, name):
    """Return the input bounds of the spec `name` in the benchmark `directory`, shape [2, inputs]."""
    (path,) = (directory / "vnnlib").glob(f"{name}.vnnlib*")
    text = (gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()).decode()
    return np.array([re.findall(rf"\({sign} X_\d+ ([^)]+)\)", text) for sign in (">=", "<=")], float)


@pytest.mark.parametrize("encoding", ["dense", "split", "fused"])
@pytest.mark.parametrize("name", FORMATS)
def test_paper_benchmark_matches_reference_in_every_encoding(data_directory, tmp_path, name, encoding):
    noise = 0 if encoding == "fused" and name != "mnist_fc" else 1 / 255
    source_directory, output_directory = data_directory / "paper" / name, tmp_path / "out"
    benchmark = dualvnn.compile(
        source_directory, output_directory, count=1, strength=0.2, noise=noise, encoding=encoding
    )
    manifest = benchmark.manifest
    (instance,), (image,), (network,) = manifest.instances, manifest.images.values(), manifest.networks.values()
    assert instance.encoding == encoding and benchmark.conversion_counts == {}
    assert dualvnn.check(output_directory).problems == []

    pixel_values = np.load(output_directory / image.file.path) * 255
    np.testing.assert_allclose(pixel_values, pixel_values.round(), rtol=0, atol=1e-4)
    expected_image = ExpectedImage(pixel_values.round(), **FORMATS[name])
    lower, upper = read_source_bounds(source_directory, image.name)
    unclipped = upper - lower > (upper - lower).max() * 0.9999
    np.testing.assert_allclose(expected_image.to_input_tensor()[unclipped], (lower + upper)[unclipped] / 2, atol=1e-4)
    assert (lower - 1e-5 <= expected_image.to_input_tensor()).all() and (
        expected_image.to_input_tensor() <= upper + 1e-5
    ).all()
    assert_instance_matches_reference(
        read_instance_paths(output_directory)[0],
        output_directory / network.file.path,
        expected_image,
        make_entry_variables(*compute_covering_box(sweep_line_kernels(0, 45, 5), 0.2)),
        noise=noise,
    )
    read_instance_paths(output_directory)[0][0].unlink()  # a dense CIFAR graph takes 38 MB


def test_raw_preserves_input_tensor_of_recognised_network(data_directory, tmp_path):
    network = min((data_directory / "paper" / "oval21" / "onnx").iterdir())
    tensor = np.random.default_rng(0).normal(size=(3, 32, 32))
    np.save(tmp_path / "x.npy", tensor)
    benchmark = dualvnn.compile(network, tmp_path / "out", images=tmp_path / "x.npy", raw=True)
    ((record,), (image,)) = benchmark.manifest.networks.values(), benchmark.manifest.images.values()
    np.testing.assert_array_equal(
        record.format.to_input_tensor(np.load(benchmark.directory / image.file.path)), np.float32(tensor).ravel()
    )
