"""Passes on node attributes. alpha-beta-CROWN and NeuralSAT refuse unknown attributes, and assume no defaults."""

import math
from collections.abc import Callable
from typing import Any

import onnx

from dualvnn.graphs.structure import STANDARD_DOMAINS, copy_model, get_attributes, infer_tensor_shapes, set_attributes
from dualvnn.graphs.surgery import NameGenerator

# Operator -> attribute -> its default value, or the default of each element of a list. The other defaults stay,
# because the verifiers' readers require some and assume other values for some.
_REFUSED_DEFAULTS: dict[str, dict[str, object]] = {
    "AveragePool": {"dilations": 1},
    "BatchNormalization": {"spatial": 1, "training_mode": 0},
    "Cast": {"saturate": 1},
    **{
        operator: {"noop_with_empty_axes": 0}
        for operator in ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum")
    },
}
_WINDOW_OPS = {"AveragePool", "Conv", "MaxPool"}


def remove_default_attributes(model: onnx.ModelProto, name_generator: NameGenerator) -> onnx.ModelProto:
    """Return `model` without the attributes in `_REFUSED_DEFAULTS` that have their default values."""

    def list_changes(node: onnx.NodeProto) -> dict[str, Any]:
        defaults = _REFUSED_DEFAULTS.get(node.op_type)
        return {
            name: None
            for name, value in (get_attributes(node) if defaults else {}).items()
            if defaults and name in defaults and set(value if isinstance(value, list) else [value]) == {defaults[name]}
        }

    return _change_attributes(model, list_changes)


def remove_storage_order(model: onnx.ModelProto, name_generator: NameGenerator) -> onnx.ModelProto:
    """Return `model` without the `storage_order` of each MaxPool that has no indices output, where it has no effect."""

    def list_changes(node: onnx.NodeProto) -> dict[str, Any]:
        is_unused = node.op_type == "MaxPool" and len(node.output) == 1 and "storage_order" in get_attributes(node)
        return {"storage_order": None} if is_unused else {}

    return _change_attributes(model, list_changes)


def write_explicit_attributes(model: onnx.ModelProto, name_generator: NameGenerator) -> onnx.ModelProto:
    """Return `model` with `kernel_shape`, `strides` and `pads` on each window operator that leaves one implicit."""

    def is_implicit(node: onnx.NodeProto) -> bool:
        if node.op_type not in _WINDOW_OPS:
            return False
        attributes = get_attributes(node)
        return "kernel_shape" not in attributes or attributes.get("auto_pad", b"NOTSET") != b"NOTSET"

    def list_changes(node: onnx.NodeProto) -> dict[str, Any]:
        if not is_implicit(node) or not all(name in shapes for name in node.input[:2]):
            return {}
        attributes = get_attributes(node)
        kernel_shape = attributes.get("kernel_shape") or list(shapes[node.input[1]][2:])
        attributes = {"kernel_shape": kernel_shape, "strides": [1] * len(kernel_shape)} | attributes
        pads = _compute_pads(attributes, shapes[node.input[0]][2:])
        return {"auto_pad": None, "kernel_shape": kernel_shape, "strides": attributes["strides"], "pads": pads}

    if not any(map(is_implicit, model.graph.node)):
        return model
    shapes = infer_tensor_shapes(model)
    return _change_attributes(model, list_changes)


def _compute_pads(attributes: dict[str, Any], input_sizes: tuple[int, ...]) -> list[int]:
    """Return the `pads` that `attributes` state or imply through `auto_pad`, for the spatial `input_sizes`."""
    mode, rank = attributes.get("auto_pad", b"NOTSET"), len(input_sizes)
    if mode not in (b"SAME_LOWER", b"SAME_UPPER"):
        return list(attributes.get("pads", [0] * 2 * rank))
    axes = zip(
        input_sizes,
        attributes["kernel_shape"],
        attributes["strides"],
        attributes.get("dilations", [1] * rank),
        strict=True,
    )
    totals = [
        max((math.ceil(size / stride) - 1) * stride + (kernel - 1) * dilation + 1 - size, 0)
        for size, kernel, stride, dilation in axes
    ]
    smaller, larger = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return smaller + larger if mode == b"SAME_UPPER" else larger + smaller


def _change_attributes(
    source: onnx.ModelProto, list_changes: Callable[[onnx.NodeProto], dict[str, Any]]
) -> onnx.ModelProto:
    """Return a copy of `source` with the values from `list_changes` set on each node, or `source` without any."""
    changes = [list_changes(node) if node.domain in STANDARD_DOMAINS else {} for node in source.graph.node]
    if not any(changes):
        return source
    model = copy_model(source)
    for node, values in zip(model.graph.node, changes, strict=True):
        set_attributes(node, **values)
    return model
