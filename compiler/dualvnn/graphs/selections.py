"""Passes that replace indexing operators, which Marabou does not read, with a Reshape or a Conv."""

import math

import numpy as np
import onnx

from dualvnn.arrays import FloatArray
from dualvnn.graphs.leading_normalisation import add_channels_last_conv, replace_leading_nodes
from dualvnn.graphs.prefix import POINTWISE_CONV_ATTRIBUTES
from dualvnn.graphs.runtime import OnnxRunner, compute_relative_error
from dualvnn.graphs.structure import (
    RESHAPE_OPS,
    STANDARD_DOMAINS,
    add_constant,
    copy_model,
    find_data_tensors,
    get_attributes,
    infer_tensor_shapes,
    list_operands,
    remove_unused_nodes,
)
from dualvnn.graphs.surgery import NameGenerator, NodeBuilder
from dualvnn.hashing import create_seeded_rng

_MIXING_OPS = {"Concat", "Expand", "Gather", "ReduceMean", "ReduceSum", "Slice", "Split", "Tile"}
_AFFINE_IN_ALL_OPERANDS = {"Add", "Concat", "Sub", "Sum"}
_AFFINE_IN_FIRST_OPERAND = {"BatchNormalization", "Div", "Identity", "Neg", "Transpose", *_MIXING_OPS, *RESHAPE_OPS}
_PROBE_VALUE = 2.0**16  # large, so that the rounding error of an offset does not reach the weights
_MIXING_TOLERANCE = 1e-5  # relative to the largest magnitude of the mixed image


def replace_trivial_gathers(source: onnx.ModelProto, name_generator: NameGenerator) -> onnx.ModelProto:
    """Return `source` with a Reshape for each Gather of the only index of an axis, as in `scores[0]`."""
    if not any(node.op_type == "Gather" for node in source.graph.node):
        return source
    shapes, data_names = infer_tensor_shapes(source), find_data_tensors(source.graph)
    indices = [
        index
        for index, node in enumerate(source.graph.node)
        if node.op_type == "Gather"
        and node.input[0] in data_names
        and shapes.keys() >= {*node.input, *node.output}
        and shapes[node.input[0]][get_attributes(node).get("axis", 0)] == math.prod(shapes[node.input[1]]) == 1
    ]
    if not indices:
        return source
    model = copy_model(source)
    for node in (model.graph.node[index] for index in indices):
        target = add_constant(model.graph, name_generator("shape"), np.array(shapes[node.output[0]], np.int64))
        node.CopyFrom(onnx.helper.make_node("Reshape", [node.input[0], target], list(node.output), node.name))
    remove_unused_nodes(model.graph)
    return model


def convert_channel_mixing_to_conv(source: onnx.ModelProto, name_generator: NameGenerator) -> onnx.ModelProto:
    """Return `source` with one Conv for leading nodes that reorder, repeat or combine the channels of each pixel.

    Examples are RGB to BGR, grey to colour, and a normalisation of each channel followed by a Concat.
    """
    if not any(node.op_type in _MIXING_OPS for node in source.graph.node):
        return source
    shapes = infer_tensor_shapes(source)
    nodes, output_names = _find_affine_nodes(source.graph, shapes)
    if len(output_names) != 1 or not any(node.op_type in _MIXING_OPS for node in nodes):
        return source
    input_name, output_name = source.graph.input[0].name, output_names.pop()
    last_node = next(node for node in nodes if output_name in node.output)
    output_shape = shapes[output_name]
    channel_count, remainder = divmod(math.prod(shapes[input_name]), math.prod(output_shape[2:]))
    is_image = len(output_shape) == 4 and output_shape[:2] in ((1, 1), (1, 3))
    if not is_image or remainder or channel_count not in (1, 3) or len(last_node.output) != 1:
        return source
    runner = _create_subgraph_runner(source, output_name)
    for is_channels_last in (False, True):
        if not (mixing := _measure_mixing(runner, channel_count, output_shape[1], is_channels_last=is_channels_last)):
            continue
        builder, (weights, bias) = NodeBuilder(onnx.GraphProto(), name_generator), mixing
        if is_channels_last:
            add_channels_last_conv(input_name, weights, bias, output_shape, builder)
        else:
            x, image_shape = input_name, (1, channel_count, *output_shape[2:])
            if shapes[input_name] != image_shape:
                x = builder.add_node("Reshape", x, np.array(image_shape, np.int64))
            builder.add_node("Conv", x, weights[:, :, None, None], bias, **POINTWISE_CONV_ATTRIBUTES)
        return replace_leading_nodes(source, [last_node], builder)
    return source


def _find_affine_nodes(
    graph: onnx.GraphProto, shapes: dict[str, tuple[int, ...]]
) -> tuple[list[onnx.NodeProto], set[str]]:
    """Return the leading nodes that are affine in the input and keep two spatial axes, and what later nodes read."""
    data_names, affine_names = find_data_tensors(graph), {graph.input[0].name}
    nodes, read_names = [], {graph.output[0].name}
    for node in graph.node:
        if data_names.isdisjoint(node.output):
            continue
        operands = [name for name in list_operands(node) if name in data_names]
        is_spatial = all(len(shapes.get(name, ())) > 2 for name in node.output)
        if is_spatial and affine_names.issuperset(operands) and _is_affine(node, operands):
            nodes.append(node)
            affine_names.update(node.output)
        else:
            read_names.update(operands)
    return nodes, affine_names & read_names


def _is_affine(node: onnx.NodeProto, data_operands: list[str]) -> bool:
    if node.domain not in STANDARD_DOMAINS:
        return False
    if node.op_type == "Cast":
        return bool(get_attributes(node)["to"] == onnx.TensorProto.FLOAT)
    return (
        node.op_type in _AFFINE_IN_ALL_OPERANDS
        or (node.op_type == "Mul" and len(data_operands) == 1)
        or (node.op_type in _AFFINE_IN_FIRST_OPERAND and data_operands == node.input[:1])
    )


def _create_subgraph_runner(source: onnx.ModelProto, output_name: str) -> OnnxRunner:
    model = copy_model(source)
    del model.graph.output[:]
    model.graph.output.add(name=output_name)
    remove_unused_nodes(model.graph)
    return OnnxRunner(model)


def _measure_mixing(
    runner: OnnxRunner, input_channels: int, output_channels: int, *, is_channels_last: bool
) -> tuple[FloatArray, FloatArray] | None:
    """Return the float32 weights [outputs, inputs] and bias that the affine `runner` applies to every pixel.

    Returns None if they do not reproduce its output on a random image, as for a spatial flip or the other layout.
    """
    image = create_seeded_rng("channel mixing").random_sample(math.prod(runner.input_shape))
    image = image.reshape(input_channels, -1)

    def mix_channels(planes: FloatArray) -> FloatArray:
        planes = np.broadcast_to(planes, image.shape)
        return runner(planes.T if is_channels_last else planes).reshape(output_channels, -1).astype(float)

    bias = mix_channels(np.zeros(1))[:, :1]
    responses = [mix_channels(probe[:, None])[:, :1] for probe in _PROBE_VALUE * np.eye(input_channels)]
    weights = (np.hstack(responses) - bias) / _PROBE_VALUE
    # Both pixel ranges are tested, so that neither the weights nor the bias can hide an error in the other.
    for planes in (image, 255 * image):
        if compute_relative_error(weights @ planes + bias, mix_channels(planes)) > _MIXING_TOLERANCE:
            return None
    return weights.astype(np.float32), bias.ravel().astype(np.float32)
