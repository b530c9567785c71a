"""Tests of compilation for an ImageNet-sized input and the operators of a ResNet exported by PyTorch."""

import numpy as np
import onnx
import pytest

import dualvnn
from dualvnn.compilation import planning
from independent_reference import read_instance_paths
from networks import CLASS_COUNT, NetworkBuilder, save_image

SHAPE = (3, 224, 224)
INPUT_COUNT = int(np.prod(SHAPE))


@pytest.fixture
def benchmark_compiler(tmp_path):
    """Return a function that compiles a convolutional network on one 224x224 image with the given options."""
    builder = NetworkBuilder(1, *SHAPE)
    builder.add_node(
        "Conv",
        builder.sample_weights(2, 3, 7, 7, scale=0.1),
        builder.sample_weights(2),
        kernel_shape=[7, 7],
        strides=[7, 7],
    )
    builder.add_node("Relu").add_node("MaxPool", kernel_shape=[8, 8], strides=[8, 8], storage_order=0)
    network = builder.add_node("Flatten").add_gemm(32, CLASS_COUNT).save_model(tmp_path / "net.onnx")
    save_image(tmp_path / "p.png", SHAPE)
    defaults = {"images": tmp_path / "p.png", "normalise": "imagenet"}
    return lambda **options: dualvnn.compile(network, tmp_path / "out", **defaults | options)


def test_dual_instance_has_linear_graph_size_and_passes_check(benchmark_compiler):
    benchmark = benchmark_compiler()
    ((graph, _),) = read_instance_paths(benchmark.directory)
    assert graph.stat().st_size < 4 * INPUT_COUNT * (2 * benchmark.instances[0].variables.kernel + 2)
    assert dualvnn.check(benchmark.directory).problems == []


def test_max_pool_storage_order_is_removed_for_alpha_beta_crown(benchmark_compiler):
    ((graph, _),) = read_instance_paths(benchmark_compiler(noise=0).directory)
    (pool,) = [node for node in onnx.load(graph).graph.node if node.op_type == "MaxPool"]
    assert {attribute.name for attribute in pool.attribute} == {"kernel_shape", "strides"}


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, r"90\.6 GB.*--encoding split"), ({"noise": 0, "kernel": "box", "kernel_size": 63}, "2.4 GB.*smaller kernel")],
)
def test_oversized_dense_encoding_is_rejected_before_simplification(benchmark_compiler, monkeypatch, options, message):
    monkeypatch.delattr(planning, "PreparedNetwork")
    with pytest.raises(dualvnn.InputError, match=message):
        benchmark_compiler(encoding="dense", **options)
