"""Passes that let a graph for one image run on a batch, as alpha-beta-CROWN and NeuralSAT require."""

from collections.abc import Callable, Iterable

import numpy as np
import onnx
from onnx.helper import make_node

from dualvnn.graphs.activations import SINGLE_AXIS_SOFTMAX_OPSET
from dualvnn.graphs.structure import (
    RESHAPE_OPS,
    add_constant,
    copy_model,
    find_constant,
    find_data_tensors,
    get_attributes,
    get_operator_types,
    get_opset,
    infer_tensor_shapes,
    remove_unused_nodes,
    replace_nodes,
    set_attributes,
    set_declared_shape,
)
from dualvnn.graphs.surgery import NameGenerator, NodeBuilder

type TensorShape = tuple[int, ...]

_BROADCASTING_OPS = {
    *("Add", "Div", "Max", "Min", "Mul", "Pow", "PRelu", "Sub", "Sum"),
    *("Abs", "Cast", "Clip", "Erf", "Exp", "Identity", "Log", "Neg", "Reciprocal", "Sign", "Sqrt"),
    *("Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Selu", "Sigmoid", "Softplus", "Softsign", "Tanh"),
}
_DEFAULT_AXES = {"Concat": 0, "Gather": 0, "LayerNormalization": -1, "LogSoftmax": -1, "Softmax": -1, "Split": 0}
_REDUCTION_OPS = {"ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"}


def add_batch_axis(source: onnx.ModelProto, name_generator: NameGenerator) -> onnx.ModelProto:
    """Return `source` with a leading axis of size 1 on each image-dependent tensor that lacks one.

    Such tensors come from an input without a batch axis, from a Squeeze, and from attention. Raises
    NotImplementedError if one is an operand of an operator that cannot take a further axis.
    """
    shapes, data_names = infer_tensor_shapes(source), find_data_tensors(source.graph)
    if not data_names <= shapes.keys():
        return source
    data_nodes = (node for node in source.graph.node if not data_names.isdisjoint(node.output))
    if all(_has_batch_axis(shapes[name]) for name in data_names) and not any(
        _moves_first_axis(node, source.graph, shapes) for node in data_nodes
    ):
        return source
    model = copy_model(source)
    _BatchAxisRewriter(model, shapes, data_names, name_generator).rewrite_graph()
    return model


def _has_batch_axis(shape: TensorShape) -> bool:
    return len(shape) > 1 and shape[0] == 1


def _moves_first_axis(node: onnx.NodeProto, graph: onnx.GraphProto, shapes: dict[str, TensorShape]) -> bool:
    """Return whether `node` shows that the first axis of its input is no batch axis, as for a grey image [1, H, W]."""
    match node.op_type:
        case "Flatten":
            return get_attributes(node).get("axis") in (0, -len(shapes[node.input[0]]))
        case "Transpose":
            return bool(get_attributes(node).get("perm", [-1])[0])
        case "Squeeze" | "Unsqueeze":
            axes = find_constant(graph, node.input[1]) if node.input[1:] else get_attributes(node).get("axes")
            rank = max(len(shapes[node.input[0]]), len(shapes[node.output[0]]))
            return axes is None or not (np.array(axes) % rank).all()
    return False


class _BatchAxisRewriter:
    """The state of `add_batch_axis`. Every tensor keeps the flat order of its elements, so only its shape changes."""

    def __init__(
        self,
        model: onnx.ModelProto,
        shapes: dict[str, TensorShape],
        data_names: set[str],
        name_generator: NameGenerator,
    ) -> None:
        self._graph, self._opset, self._shapes, self._data_names = model.graph, get_opset(model), shapes, data_names
        self._builder, self._name_generator = NodeBuilder(model.graph, name_generator), name_generator
        # The source tensor's name -> the new tensors with its elements, by shape. The first is the computed one.
        self._views: dict[str, dict[TensorShape, str]] = {}

    def rewrite_graph(self) -> None:
        """Rewrite the nodes, the input and the output of the graph in place."""
        (data_input,), (output,) = self._graph.input, self._graph.output
        input_shape, output_shape = (
            shape if _has_batch_axis(shape) else (1, *shape)
            for shape in (self._shapes[data_input.name], self._shapes[output.name])
        )
        self._views[data_input.name] = {input_shape: data_input.name}
        for node in self._graph.node:
            self._rewrite_node(node)
        output.name = self._get_view(output.name, output_shape)
        set_declared_shape(data_input, input_shape)
        set_declared_shape(output, output_shape)
        replace_nodes(self._graph, self._builder.nodes)
        remove_unused_nodes(self._graph)

    def _get_view(self, name: str, shape: TensorShape) -> str:
        """Return a tensor of `shape` with the elements of the source tensor `name`. The first call adds a Reshape."""
        views = self._views[name]
        if shape not in views:
            views[shape] = self._builder.add_node("Reshape", next(iter(views.values())), np.array(shape, np.int64))
        return views[shape]

    def _rewrite_node(self, node: onnx.NodeProto) -> None:
        data_shapes = [self._shapes[name] for name in (*node.input, *node.output) if name in self._data_names]
        if node.op_type in RESHAPE_OPS and node.input[0] in self._data_names:
            self._views[node.output[0]] = self._views[node.input[0]]
        elif not data_shapes or (
            all(map(_has_batch_axis, data_shapes)) and not _moves_first_axis(node, self._graph, self._shapes)
        ):
            self._append_node(node, lambda shape: shape)
        elif node.op_type in ("Gemm", "MatMul"):
            self._rewrite_product(node)
        elif node.op_type in _BROADCASTING_OPS:
            self._append_broadcasting_node(node)
        else:
            self._shift_axes(node)
            self._append_node(node, lambda shape: (1, *shape))

    def _append_node(self, node: onnx.NodeProto, convert_shape: Callable[[TensorShape], TensorShape]) -> None:
        """Append `node`, with `convert_shape` applied to each image-dependent input and output."""
        for index, name in enumerate(node.input):
            if name in self._data_names:
                node.input[index] = self._get_view(name, convert_shape(self._shapes[name]))
        for name in self._data_names.intersection(node.output):
            self._views[name] = {convert_shape(self._shapes[name]): name}
        self._builder.nodes.append(node)

    def _append_broadcasting_node(self, node: onnx.NodeProto) -> None:
        rank = 1 + len(self._shapes[node.output[0]])
        self._append_node(node, lambda shape: (1,) * (rank - len(shape)) + shape)

    def _rewrite_product(self, node: onnx.NodeProto) -> None:
        attributes, (left, right) = get_attributes(node), node.input[:2]
        left_shape, right_shape = self._shapes[left], self._shapes[right]
        is_weight_first = left not in self._data_names
        weights = find_constant(self._graph, left if is_weight_first else right)
        if node.op_type == "MatMul" and weights is None and min(len(left_shape), len(right_shape)) > 1:
            self._append_broadcasting_node(node)
            return
        is_column_product = node.op_type == "MatMul" and right_shape[1:] in ((), (1,))
        if (
            weights is None
            or weights.ndim > 2
            or attributes.get("transA")
            or (is_weight_first and not is_column_product)
        ):
            raise NotImplementedError(f"{node.op_type} '{node.output[0]}' has no constant matrix of weights")
        if is_weight_first:
            x, matrix = self._get_view(right, (1, right_shape[0])), weights.reshape(-1, right_shape[0]).T
            row_shape: TensorShape = (1,)
        else:
            x, matrix = self._get_view(left, (1, *left_shape)), weights.T if attributes.get("transB") else weights
            matrix, row_shape = matrix.reshape(left_shape[-1], -1), (1, *left_shape[:-1])
        result = self._builder.add_node("MatMul", x, np.asarray(attributes.get("alpha", 1) * matrix, weights.dtype))
        if any(node.input[2:]):
            if (bias := find_constant(self._graph, node.input[2])) is None:
                raise NotImplementedError(f"Gemm '{node.output[0]}' has no constant bias")
            result = self._builder.add_node("Add", result, np.asarray(attributes.get("beta", 1) * bias, bias.dtype))
        self._views[node.output[0]] = {(*row_shape, matrix.shape[1]): result}

    def _shift_axes(self, node: onnx.NodeProto) -> None:
        """Change the axes that `node` names to those of an operand with one more leading axis."""
        attributes, rank = get_attributes(node), len(self._shapes[node.input[0]])

        def shift_axes(axes: Iterable[int]) -> list[int]:
            return [axis % rank + 1 for axis in axes]

        def shift_operand(index: int, default_axes: range) -> None:
            node.input.extend([""] * (index + 1 - len(node.input)))
            axes = find_constant(self._graph, node.input[index]) if node.input[index] else np.array(default_axes)
            if axes is None:
                raise NotImplementedError(f"{node.op_type} '{node.output[0]}' has no constant axes")
            shifted_axes = np.array(shift_axes(axes.tolist()), np.int64)
            node.input[index] = add_constant(self._graph, self._name_generator("axes"), shifted_axes)

        data_operands = [name for name in node.input if name in self._data_names]
        if data_operands != node.input[: None if node.op_type == "Concat" else 1]:
            raise NotImplementedError(f"{node.op_type} '{node.output[0]}' has unsupported operands")
        if node.op_type == "Transpose":
            set_attributes(node, perm=[0, *shift_axes(attributes.get("perm", range(rank)[::-1]))])
        elif node.op_type in _DEFAULT_AXES:
            is_old_softmax = node.op_type.endswith("Softmax") and self._opset < SINGLE_AXIS_SOFTMAX_OPSET
            axis = attributes.get("axis", 1 if is_old_softmax else _DEFAULT_AXES[node.op_type])
            set_attributes(node, axis=shift_axes([axis])[0])
        elif node.op_type in _REDUCTION_OPS and any(node.input[1:]):
            shift_operand(1, range(rank))
        elif node.op_type in _REDUCTION_OPS:
            set_attributes(node, axes=shift_axes(attributes.get("axes", range(rank))))
        elif node.op_type == "Slice" and len(node.input) > 1:
            shift_operand(3, range(self._shapes[node.input[1]][0]))
        else:
            raise NotImplementedError(f"{node.op_type} '{node.output[0]}' cannot take a further axis")


def broadcast_concat_constants(source: onnx.ModelProto, name_generator: NameGenerator) -> onnx.ModelProto:
    """Return `source` with each constant c that a Concat joins to an image-dependent tensor x as 0 * x[:1] + c.

    Concat does not broadcast, so a constant such as a transformer's class token would fix the batch size at 1.
    """
    data_names = find_data_tensors(source.graph)

    def is_mixed_concat(node: onnx.NodeProto) -> bool:
        return node.op_type == "Concat" and node.output[0] in data_names and not data_names.issuperset(node.input)

    if not any(map(is_mixed_concat, source.graph.node)):
        return source
    model, shapes = copy_model(source), infer_tensor_shapes(source)
    builder = NodeBuilder(model.graph, name_generator)
    for node in model.graph.node:
        for index, name in enumerate(node.input if is_mixed_concat(node) else ()):
            constant, axis = find_constant(model.graph, name), get_attributes(node)["axis"]
            if constant is not None and _has_batch_axis(shapes.get(node.output[0], ())):
                x = next(operand for operand in node.input if operand in data_names)
                x = builder.add_node("Slice", x, *np.array([[0], [1], [axis % constant.ndim]], np.int64))
                node.input[index] = builder.add_node("Add", builder.add_node("Mul", x, np.zeros_like(constant)), name)
        builder.nodes.append(node)
    if len(builder.nodes) == len(source.graph.node):
        return source
    replace_nodes(model.graph, builder.nodes)
    return model


def make_reshapes_batch_agnostic(source: onnx.ModelProto, name_generator: NameGenerator) -> onnx.ModelProto:
    """Return `source` with each Reshape from and to a batch of 1 as a Flatten or a Reshape to [-1, ...].

    alpha-beta-CROWN runs batches, and crashes on a target of [1, ...].
    """
    if "Reshape" not in get_operator_types(source):
        return source
    shapes = infer_tensor_shapes(source)
    indices = [
        index
        for index, node in enumerate(source.graph.node)
        if node.op_type == "Reshape"
        and find_constant(source.graph, node.input[1]) is not None
        and shapes.get(node.input[0], ())[:1] == shapes.get(node.output[0], ())[:1] == (1,)
        and len(shapes[node.output[0]]) > 1
    ]
    if not indices:
        return source
    model = copy_model(source)
    for node in (model.graph.node[index] for index in indices):
        shape = shapes[node.output[0]]
        if len(shape) == 2:
            node.CopyFrom(make_node("Flatten", node.input[:1], list(node.output), node.name, axis=1))
        else:
            del node.attribute[:]
            node.input[1] = add_constant(model.graph, name_generator("shape"), np.array([-1, *shape[1:]], np.int64))
    remove_unused_nodes(model.graph)
    return model
