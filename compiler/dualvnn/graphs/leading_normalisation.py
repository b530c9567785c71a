"""Passes that remove a normalisation x' = scale * x + offset from the start of a graph.

alpha-beta-CROWN cannot propagate bounds through a broadcast constant once a prefix precedes it, and Marabou has no Div.
The instance's variables stay in the units and the order of the source network's input.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import onnx

from dualvnn.arrays import FloatArray
from dualvnn.graphs.prefix import POINTWISE_CONV_ATTRIBUTES
from dualvnn.graphs.structure import (
    RESHAPE_OPS,
    STANDARD_DOMAINS,
    copy_model,
    find_constant,
    get_attributes,
    infer_tensor_shapes,
    list_operands,
    remove_unused_nodes,
    replace_nodes,
)
from dualvnn.graphs.surgery import NameGenerator, NodeBuilder

_ARITHMETIC_OPS = {"Add", "BatchNormalization", "Div", "Mul", "Neg", "Sub"}
_LAYOUT_OPS = RESHAPE_OPS | {"Transpose"}
_FLOAT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)


@dataclass(frozen=True, eq=False)
class LeadingNormalisation:
    """The chain of elementwise affine, layout and Cast nodes that follows the input of a graph."""

    input_name: str
    nodes: list[onnx.NodeProto]
    scale: FloatArray  # for each flat input element, as is `offset`
    offset: FloatArray
    # For the input and then the output of each layout node: the flat input index of each element of that tensor.
    layouts: list[np.ndarray]
    consumer: onnx.NodeProto | None  # the only node that reads the end of the chain, as its first operand
    shapes: dict[str, tuple[int, ...]]

    @property
    def layout_nodes(self) -> list[onnx.NodeProto]:
        return [node for node in self.nodes if node.op_type in _LAYOUT_OPS]

    def get_channel_parameters(self, layout_index: int) -> tuple[FloatArray, FloatArray] | None:
        """Return the scale and offset of each channel of a layout, or None unless it is NCHW with one of each."""
        indices = self.layouts[layout_index]
        if indices.ndim != 4 or len(indices) != 1:
            return None
        scale, offset = (values[indices].reshape(indices.shape[1], -1) for values in (self.scale, self.offset))
        is_per_channel = (scale == scale[:, :1]).all() and (offset == offset[:, :1]).all()
        return (scale[:, 0], offset[:, 0]) if is_per_channel else None


def fold_normalisation(source: onnx.ModelProto, name_generator: NameGenerator) -> onnx.ModelProto:
    """Return `source` with its leading normalisation folded into the Gemm, MatMul or Conv that follows it.

    Returns `source` if a Conv cannot absorb it: an offset before padding, or a Transpose.
    """
    chain = _find_normalisation(source)
    layer = chain.consumer if chain else None
    if not chain or not layer or layer.op_type not in ("Conv", "Gemm", "MatMul"):
        return source
    operands = [find_constant(source.graph, name) for name in layer.input[1:] if name]
    constants = [operand.astype(float) for operand in operands if operand is not None]
    if len(constants) < len(operands):
        return source
    weights, bias = constants[0], constants[1] if constants[1:] else np.zeros(())
    builder = NodeBuilder(onnx.GraphProto(), name_generator)
    fold = _fold_into_conv if layer.op_type == "Conv" else _fold_into_dense_layer
    if not fold(chain, layer, weights, bias, builder):
        return source
    return replace_leading_nodes(source, [*chain.nodes, layer], builder)


def convert_normalisation_to_conv(source: onnx.ModelProto, name_generator: NameGenerator) -> onnx.ModelProto:
    """Return `source` with its leading normalisation as one Conv over the channels of each pixel.

    That Conv also replaces a Transpose from NHWC to NCHW. Returns `source` unless the normalisation is per channel.
    """
    chain = _find_normalisation(source)
    if chain is None:
        return source
    for layout_index, indices in enumerate(chain.layouts):
        if indices.shape[1:2] not in ((1,), (3,)) or not (parameters := chain.get_channel_parameters(layout_index)):
            continue
        builder, channel_count = NodeBuilder(onnx.GraphProto(), name_generator), indices.shape[1]
        weights, bias = np.diag(parameters[0]).astype(np.float32), parameters[1].astype(np.float32)
        if channel_count > 1 and _is_input_order(indices.transpose(0, 2, 3, 1)):
            x = add_channels_last_conv(chain.input_name, weights, bias, indices.shape, builder)
        else:
            x = _add_layout(chain, layout_index, builder)
            x = builder.add_node("Conv", x, weights[:, :, None, None], bias, **POINTWISE_CONV_ATTRIBUTES)
        _copy_nodes(chain.layout_nodes[layout_index:], x, builder)
        return replace_leading_nodes(source, chain.nodes, builder)
    return source


def add_channels_last_conv(
    input_name: str, weights: FloatArray, bias: FloatArray, output_shape: tuple[int, ...], builder: NodeBuilder
) -> str:
    """Add nodes that apply `weights` [outputs, inputs] and `bias` to each pixel of an NHWC tensor, without a Transpose.

    Returns the name of the result, which has the NCHW `output_shape`.
    """
    channel_count, pixel_count = weights.shape[1], output_shape[2] * output_shape[3]
    pixel_rows = builder.add_node("Reshape", input_name, _to_int64(1, 1, pixel_count, channel_count))
    attributes = POINTWISE_CONV_ATTRIBUTES | {"kernel_shape": [1, channel_count]}
    channel_columns = builder.add_node("Conv", pixel_rows, weights[:, None, None, :], bias, **attributes)
    return builder.add_node("Reshape", channel_columns, _to_int64(*output_shape))


def flatten_normalisation(source: onnx.ModelProto, name_generator: NameGenerator) -> onnx.ModelProto:
    """Return `source` with its leading normalisation as a Mul and an Add on the flat input, which broadcast nothing.

    This form is for what no layer can absorb, such as a mean image before a Conv.
    """
    chain = _find_normalisation(source)
    if chain is None:
        return source
    builder, input_shape = NodeBuilder(onnx.GraphProto(), name_generator), chain.layouts[0].shape
    x, flat_shape = chain.input_name, (1, chain.scale.size)
    if input_shape == flat_shape:
        return source
    x = builder.add_node("Reshape", x, _to_int64(*flat_shape))
    if (chain.scale != 1).any():
        x = builder.add_node("Mul", x, chain.scale.astype(np.float32).reshape(flat_shape))
    x = builder.add_node("Add", x, chain.offset.astype(np.float32).reshape(flat_shape))
    _copy_nodes(chain.layout_nodes, builder.add_node("Reshape", x, _to_int64(*input_shape)), builder)
    return replace_leading_nodes(source, chain.nodes, builder)


def _find_normalisation(model: onnx.ModelProto) -> LeadingNormalisation | None:
    """Return the leading chain of `model`, or None if it contains no arithmetic."""
    graph, consumers = model.graph, defaultdict(list)
    for node in graph.node:
        for operand in list_operands(node):
            consumers[operand].append(node)
    name, candidates = graph.input[0].name, []
    while len(consumers[name]) == 1 and _can_be_in_chain(consumers[name][0]):
        candidates.append(consumers[name][0])
        name = candidates[-1].output[0]
    if not any(node.op_type in _ARITHMETIC_OPS for node in candidates):
        return None
    shapes, name = infer_tensor_shapes(model), graph.input[0].name
    indices = np.arange(np.prod(shapes[name])).reshape(shapes[name])
    nodes, layouts, scale, offset = [], [indices], np.ones(indices.size), np.zeros(indices.size)
    for node in candidates:
        if node.op_type in _LAYOUT_OPS and node.input[0] == name and node.output[0] in shapes:
            is_transpose = node.op_type == "Transpose"
            indices = indices.transpose(get_attributes(node).get("perm")) if is_transpose else indices
            layouts.append(indices := indices.reshape(shapes[node.output[0]]))
        elif shapes.get(node.output[0]) == indices.shape and (
            step := _get_affine_step(node, name, indices.ndim, graph)
        ):
            scale[indices], offset[indices] = scale[indices] * step[0], offset[indices] * step[0] + step[1]
        else:
            break
        nodes.append(node)
        name = node.output[0]
    if not any(node.op_type in _ARITHMETIC_OPS for node in nodes):
        return None
    consumer = consumers[name][0] if len(consumers[name]) == 1 and consumers[name][0].input[0] == name else None
    return LeadingNormalisation(graph.input[0].name, nodes, scale, offset, layouts, consumer, shapes)


def _can_be_in_chain(node: onnx.NodeProto) -> bool:
    if node.domain not in STANDARD_DOMAINS or len(node.output) != 1:
        return False
    if node.op_type == "Cast":
        return get_attributes(node)["to"] in _FLOAT_TYPES
    return node.op_type in {"Identity", *_ARITHMETIC_OPS, *_LAYOUT_OPS}


def _get_affine_step(
    node: onnx.NodeProto, input_name: str, rank: int, graph: onnx.GraphProto
) -> tuple[FloatArray | float, FloatArray | float] | None:
    """Return the factor and the summand that `node` applies to the tensor `input_name`, or None if it is not affine."""
    operands = [find_constant(graph, name) for name in node.input if name != input_name]
    constants = [operand.astype(float) for operand in operands if operand is not None]
    if len(constants) < len(operands):
        return None
    match node.op_type, node.input[0] == input_name, constants:
        case "Cast" | "Identity", _, []:
            return 1, 0
        case "Neg", _, []:
            return -1, 0
        case "Add", _, [summand]:
            return 1, summand
        case "Sub", is_first, [constant]:
            return (1, -constant) if is_first else (-1, constant)
        case "Mul", _, [factor]:
            return factor, 0
        case "Div", True, [divisor] if divisor.all():
            return 1 / divisor, 0
        case "BatchNormalization", True, [*parameters]:
            gain, bias, mean, variance = (values.reshape(-1, *[1] * (rank - 2)) for values in parameters)
            factor = gain / np.sqrt(variance + get_attributes(node).get("epsilon", 1e-5))
            return factor, bias - mean * factor
    return None


def _fold_into_conv(
    chain: LeadingNormalisation, conv: onnx.NodeProto, weights: FloatArray, bias: FloatArray, builder: NodeBuilder
) -> bool:
    """Add one Conv for `chain` and `conv` to `builder`, and return whether that is possible."""
    attributes, parameters = get_attributes(conv), chain.get_channel_parameters(-1)
    is_padded = any(attributes.get("pads", ())) or attributes.get("auto_pad", b"").startswith(b"SAME")
    if parameters is None or (is_padded and parameters[1].any()) or not _is_input_order(chain.layouts[-1]):
        return False
    group_count = attributes.get("group", 1)
    scale, offset = (  # shape [output channels, input channels of a group, 1, 1]
        np.repeat(values.reshape(group_count, -1, 1, 1), len(weights) // group_count, axis=0) for values in parameters
    )
    x = _add_layout(chain, len(chain.layouts) - 1, builder)
    folded_bias = bias + (weights * offset).sum(axis=(1, 2, 3))
    builder.add_node("Conv", x, (weights * scale).astype(np.float32), folded_bias.astype(np.float32), **attributes)
    return True


def _fold_into_dense_layer(
    chain: LeadingNormalisation, layer: onnx.NodeProto, weights: FloatArray, bias: FloatArray, builder: NodeBuilder
) -> bool:
    """Add one Gemm for `chain` and the Gemm or MatMul `layer` to `builder`, and return whether that is possible."""
    attributes, indices = get_attributes(layer), chain.layouts[-1].ravel()
    weights = attributes.get("alpha", 1) * (weights if attributes.get("transB") else weights.T)
    if weights.shape[1:] != indices.shape or chain.layouts[-1].shape[-1] != indices.size or attributes.get("transA"):
        return False
    weights = weights[:, indices.argsort()]  # shape [outputs, inputs], in the order of the graph's input
    folded_bias = attributes.get("beta", 1) * bias.ravel() + weights @ chain.offset
    x, flat_shape, output_shape = chain.input_name, (1, indices.size), chain.shapes[layer.output[0]]
    if chain.layouts[0].shape != flat_shape:
        x = builder.add_node("Reshape", x, _to_int64(*flat_shape))
    x = builder.add_node("Gemm", x, (weights * chain.scale).astype("f4"), folded_bias.astype("f4"), transB=1)
    if output_shape != (1, len(weights)):
        builder.add_node("Reshape", x, _to_int64(*output_shape))
    return True


def _is_input_order(indices: np.ndarray) -> bool:
    return bool((indices.ravel() == np.arange(indices.size)).all())


def _to_int64(*sizes: int) -> np.ndarray:
    return np.array(sizes, np.int64)


def _add_layout(chain: LeadingNormalisation, layout_index: int, builder: NodeBuilder) -> str:
    """Add the nodes that arrange the input as one of the layouts of `chain`, and return the result's name."""
    indices = chain.layouts[layout_index]
    if not _is_input_order(indices):
        return _copy_nodes(chain.layout_nodes[:layout_index], chain.input_name, builder)
    if indices.shape == chain.layouts[0].shape:
        return chain.input_name
    return builder.add_node("Reshape", chain.input_name, _to_int64(*indices.shape))


def _copy_nodes(nodes: list[onnx.NodeProto], input_name: str, builder: NodeBuilder) -> str:
    """Add copies of `nodes` to `builder`, applied in order to `input_name`, and return the result's name."""
    for node in nodes:
        input_name = builder.add_node(node.op_type, input_name, *node.input[1:], **get_attributes(node))
    return input_name


def replace_leading_nodes(
    source: onnx.ModelProto, old_nodes: list[onnx.NodeProto], builder: NodeBuilder
) -> onnx.ModelProto:
    """Return a copy of `source` in which the nodes of `builder` compute the output of the last of `old_nodes`."""
    model = copy_model(source)
    builder.nodes[-1].output[0] = output_name = old_nodes[-1].output[0]
    model.graph.initializer.extend(builder.graph.initializer)
    replace_nodes(
        model.graph,
        (part for node in model.graph.node for part in (builder.nodes if output_name in node.output else [node])),
    )
    remove_unused_nodes(model.graph)
    return model
