"""Rewriting of a graph that was exported for a fixed batch size, so that it takes one image.

Exporters hard-code the example input's batch size in Reshape targets, initial states and broadcast constants.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx
from onnx.helper import make_node

from dualvnn.arrays import FloatArray
from dualvnn.graphs.runtime import SCORE_TOLERANCE, GraphError, OnnxRunner, compute_relative_error, create_logits_runner
from dualvnn.graphs.structure import (
    add_constant,
    copy_model,
    find_data_tensors,
    find_int64_constant,
    get_attributes,
    get_declared_shape,
    remove_unused_nodes,
    set_declared_shape,
)

_BROADCASTING_OPS = {
    *("Add", "Div", "Max", "Mean", "Min", "Mul", "Pow", "PRelu", "Sub", "Sum"),
    *("And", "Concat", "Equal", "Greater", "Less", "Or", "Where"),
}
_RECURRENT_OPS = {"GRU", "LSTM", "RNN"}
_SEQUENCE_LENGTHS_INDEX = 4  # in a recurrent operator's inputs; the initial states follow
_SHAPE_OPERAND_INDICES = {"Expand": 1, "Reshape": 1, "Resize": 3}


class BatchAxis(NamedTuple):
    """The axis of a tensor along which the images of a batch lie."""

    axis: int  # negative, so that it also indexes a broadcast operand
    indices: np.ndarray  # the indices of the first image on that axis
    batch_shape: tuple[int, ...]

    @property
    def single_image_shape(self) -> list[int]:
        shape = list(self.batch_shape)
        shape[self.axis] = len(self.indices)
        return shape


def remove_fixed_batch(source: onnx.ModelProto, images: FloatArray) -> onnx.ModelProto:
    """Return a model that computes for one image what `source` computes for each image of its batch.

    `images` contains two test images. Raises GraphError, with the reason, if no rewrite matches `source` on them.
    """
    batch_size = get_declared_shape(source.graph.input[0])[0]
    runner = create_logits_runner(source, [])
    mixed_outputs = runner.compute_outputs(_build_batch(images, batch_size, 0))
    reason = ""
    rewrites: list[Callable[[], onnx.ModelProto]] = [
        lambda: _divide_reshape_targets(source, batch_size),
        lambda: _slice_traced_tensors(source, images, batch_size),
    ]
    for rewrite in rewrites:
        try:
            model = rewrite()
            single_outputs = map(create_logits_runner(model, []).compute_outputs, images)
            comparisons = zip(mixed_outputs, *single_outputs, strict=True)
            if all(_matches_batch(mixed, first, second, batch_size) for mixed, first, second in comparisons):
                return model
            reason = "the graph for one image gives other scores, so a constant may differ between batch indices"
        except (GraphError, ValueError) as error:
            reason = f"the graph for one image fails ({error})"
    _validate_independence(runner, images, batch_size, mixed_outputs)
    raise GraphError(f"its batch size {batch_size} is built into the graph, and {reason}")


def is_batch_equivariant(model: onnx.ModelProto, batch: FloatArray) -> bool:
    """Return whether rotating `batch` along its first axis rotates the scores of `model` in the same way.

    That holds if the axis indexes images, and not if it indexes the rows or channels of one image.
    """
    runner = create_logits_runner(model, [])
    # Logits are compared if they are a tensor, because saturated activations are equal under any rotation.
    scores, rotated_scores = (runner.compute_outputs(np.roll(batch, shift, axis=0))[-1] for shift in (0, 1))
    if scores.shape[:1] != batch.shape[:1]:
        return False
    return compute_relative_error(rotated_scores, np.roll(scores, 1, axis=0)) <= SCORE_TOLERANCE


def _build_batch(images: FloatArray, batch_size: int, index: int) -> FloatArray:
    """Return a batch with the first of `images` at `index`, and the second at every other index."""
    return np.asarray(images[(np.arange(batch_size) != index).astype(int)])


def _matches_batch(mixed: FloatArray, first: FloatArray, second: FloatArray, batch_size: int) -> bool:
    """Return whether `mixed` consists of `first` and then copies of `second`, along any axis."""
    expected = np.concatenate([first.ravel(), np.tile(second.ravel(), batch_size - 1)])
    return any(
        compute_relative_error(np.moveaxis(mixed, axis, 0), expected) <= SCORE_TOLERANCE for axis in range(mixed.ndim)
    )


def _validate_independence(
    runner: OnnxRunner, images: FloatArray, batch_size: int, mixed_outputs: list[FloatArray]
) -> None:
    """Raise GraphError if the scores are random, or if replacing one image changes the scores of another."""
    second_outputs, repeated_outputs = (runner.compute_outputs(images[[1] * batch_size]) for _ in range(2))
    if not all(np.array_equal(*pair, equal_nan=True) for pair in zip(second_outputs, repeated_outputs, strict=True)):
        raise GraphError("it outputs different scores for the same batch, so it is not in evaluation mode")
    for mixed, second in zip(mixed_outputs, second_outputs, strict=True):
        if (abs(mixed - second) > SCORE_TOLERANCE * abs(second).max()).sum() > mixed.size / batch_size:
            raise GraphError(f"an image's scores depend on the rest of its batch of {batch_size}")


def _copy_with_single_input(source: onnx.ModelProto) -> onnx.ModelProto:
    model = copy_model(source)
    set_declared_shape(model.graph.input[0], (1, *get_declared_shape(model.graph.input[0])[1:]))
    return model


def _divide_reshape_targets(source: onnx.ModelProto, batch_size: int) -> onnx.ModelProto:
    """Divide the first dimension of each constant Reshape target by `batch_size`, where it is a multiple.

    This suffices for most networks, and needs no intermediate tensor of a batch in memory.
    """
    model = _copy_with_single_input(source)
    for node in model.graph.node:
        target = find_int64_constant(model.graph, node.input[-1]) if node.op_type == "Reshape" else None
        sizes = [] if target is None else target.ravel().tolist()
        if sizes and sizes[0] > 0 and sizes[0] % batch_size == 0:
            single_image_target = np.array([sizes[0] // batch_size, *sizes[1:]], np.int64)
            node.input[-1] = add_constant(model.graph, f"{node.output[0]}/one_image", single_image_target)
    return model


def _slice_traced_tensors(source: onnx.ModelProto, images: FloatArray, batch_size: int) -> onnx.ModelProto:
    """Reduce each shape operand and constant of `source` to one image, on the batch axis that test runs show."""
    model = _copy_with_single_input(source)
    graph, data_names = model.graph, find_data_tensors(source.graph)
    data_nodes = [node for node in graph.node if not data_names.isdisjoint(node.output)]
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    computed_names = {name for node in data_nodes for name in node.input if name} - data_names - constants.keys()
    computed_constants = _create_tracer(source, sorted(computed_names))(_build_batch(images, batch_size, 0))
    constants |= computed_constants
    traced_names = [node.output[0] for node in data_nodes if _needs_batch_axis(node, constants, batch_size)]
    batch_axes = _trace_batch_axes(source, traced_names, images, batch_size)
    for node in data_nodes:
        batch_axis = batch_axes.get(node.output[0])
        if batch_axis and node.op_type == "Squeeze":  # without axes, it would also remove a batch axis of size 1
            node.CopyFrom(make_node("Reshape", [node.input[0], ""], list(node.output), node.name))
        for index, name in enumerate(node.input):
            value = _slice_operand(node, index, constants.get(name), batch_axis)
            if value is not None and (value is not constants.get(name) or name in computed_constants):
                node.input[index] = add_constant(graph, f"{max(node.output)}/one_image{index}", value)
    remove_unused_nodes(graph)
    return model


def _needs_batch_axis(node: onnx.NodeProto, constants: dict[str, np.ndarray], batch_size: int) -> bool:
    if node.op_type in {"Squeeze", *_SHAPE_OPERAND_INDICES}:
        return True
    sizes = (size for name in node.input if name in constants for size in constants[name].shape)
    return node.op_type in {"Gemm", "MatMul", *_BROADCASTING_OPS} and any(size % batch_size == 0 for size in sizes)


def _slice_operand(
    node: onnx.NodeProto, index: int, constant: np.ndarray | None, batch_axis: BatchAxis | None
) -> np.ndarray | None:
    """Return the value of operand `index` of `node` for one image. `constant` is its value for the batch, or None."""
    if batch_axis and index == _SHAPE_OPERAND_INDICES.get(node.op_type):
        return np.array(batch_axis.single_image_shape, np.int64)
    if constant is None:
        return None
    if node.op_type in _RECURRENT_OPS and _SEQUENCE_LENGTHS_INDEX <= index <= _SEQUENCE_LENGTHS_INDEX + 2:
        is_batch_first = index == _SEQUENCE_LENGTHS_INDEX or get_attributes(node).get("layout")
        return constant[:1] if is_batch_first else constant[:, :1]
    if batch_axis is None or constant.ndim < -batch_axis.axis:
        return constant
    is_broadcast = (
        node.op_type in _BROADCASTING_OPS
        or (node.op_type, index) == ("Gemm", 2)
        or (node.op_type == "MatMul" and batch_axis.axis < -2)
    )
    has_batch_axis = constant.shape[batch_axis.axis] == batch_axis.batch_shape[batch_axis.axis]
    return constant.take(batch_axis.indices, batch_axis.axis) if is_broadcast and has_batch_axis else constant


def _create_tracer(model: onnx.ModelProto, names: list[str]) -> Callable[[FloatArray], dict[str, np.ndarray]]:
    """Return a function from an input of `model` to the values of the tensors `names`."""
    runner = OnnxRunner(model, names)
    return lambda batch: {
        name: value
        for name, value in zip(names, runner.compute_outputs(batch)[1:], strict=True)
        if isinstance(value, np.ndarray)  # not a sequence
    }


def _trace_batch_axes(
    model: onnx.ModelProto, names: list[str], images: FloatArray, batch_size: int
) -> dict[str, BatchAxis]:
    """Return the batch axis of each tensor in `names` that has one.

    On that axis, replacing the first image and replacing the last image change disjoint sets of indices.
    """
    trace = _create_tracer(model, names)
    baseline = trace(images[[1] * batch_size])
    first_changes, last_changes = (
        {name: value != baseline[name] for name, value in trace(_build_batch(images, batch_size, index)).items()}
        for index in (0, batch_size - 1)
    )
    batch_axes = {}
    for name, first_mask in first_changes.items():
        for axis in range(-first_mask.ndim, 0):
            size = first_mask.shape[axis]
            first, last = (
                np.moveaxis(mask, axis, 0).reshape(size, -1).any(axis=1) for mask in (first_mask, last_changes[name])
            )
            if size % batch_size == 0 and not (first & last).any():
                count = size // batch_size
                indices = np.flatnonzero(first) if first.sum() == count else np.arange(count)
                batch_axes[name] = BatchAxis(axis, indices, first_mask.shape)
                break
    return batch_axes
