"""Golden-file tests of the specs and graphs for a 4x4 image."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import dualvnn
from independent_reference import read_instance_paths
from networks import build_dense_network, save_image

GOLDEN_DIRECTORY = Path(__file__).parents[1] / "data" / "golden"
OPTIONS_BY_GOLDEN_FILE = {
    "dual_1.0.vnnlib": {"coverage": 0.5},
    "dual_2.0.vnnlib": {"coverage": 0.5, "vnnlib": "2.0"},
    "noise_2.0.vnnlib": {"kernel": "none", "vnnlib": "2.0"},
    "dense.txt": {"encoding": "dense"},
    "split.txt": {"encoding": "split"},
    "fused.txt": {"encoding": "fused"},
}


def format_graph(path):
    """Return the ONNX graph at `path` as text, with one line for each node and float weights reduced to shapes."""
    model = onnx.load(path)
    shapes = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    shapes = {name: a.tolist() if a.dtype == np.int64 else f"weights{list(a.shape)}" for name, a in shapes.items()}
    lines = [f"input {onnx.helper.printable_value_info(value)}" for value in model.graph.input]
    for node in model.graph.node:
        attributes = [f"{a.name}={onnx.helper.get_attribute_value(a)}" for a in node.attribute]
        operands = ", ".join([*(str(shapes.get(name, name)) for name in node.input), *attributes])
        lines.append(f"{node.output[0]} = {node.op_type}({operands})")
    return "\n".join([*lines, f"output {onnx.helper.printable_value_info(model.graph.output[0])}\n"])


def render_golden_text(name, directory):
    """Compile into `directory` with the options of the golden file `name`, and return the spec or graph text."""
    save_image(directory / "p.png", (1, 4, 4))
    network = build_dense_network((1, 4, 4), classes=3).save_model(directory / "net.onnx", classes=3)
    options = {"kernel": "motion:45", "kernel_size": 3, "strength": 0.75, "noise": 0.1} | OPTIONS_BY_GOLDEN_FILE[name]
    dualvnn.compile(network, directory / "out", images=directory / "p.png", normalise="half", **options)
    ((graph, spec),) = read_instance_paths(directory / "out")
    return spec.read_bytes().decode() if name.endswith(".vnnlib") else format_graph(graph)


@pytest.mark.parametrize("name", OPTIONS_BY_GOLDEN_FILE)
def test_compile_output_matches_golden_file(tmp_path, name):
    assert render_golden_text(name, tmp_path) == (GOLDEN_DIRECTORY / name).read_text()
