"""Canonicalisation: the list of passes that rewrite a source network into a form that verifiers read.

A pass returns a new model, or its argument if it does not apply. The result is kept only if it is valid ONNX and its
outputs match those of the source network in onnxruntime.
"""

import contextlib
import io
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx

from dualvnn.arrays import FloatArray
from dualvnn.errors import InputError, format_exception_line
from dualvnn.graphs.attributes import remove_default_attributes, remove_storage_order, write_explicit_attributes
from dualvnn.graphs.batch_axis import add_batch_axis, broadcast_concat_constants, make_reshapes_batch_agnostic
from dualvnn.graphs.biases import flatten_biases
from dualvnn.graphs.leading_normalisation import (
    convert_normalisation_to_conv,
    flatten_normalisation,
    fold_normalisation,
)
from dualvnn.graphs.ml_operators import lower_ml_operators
from dualvnn.graphs.network import ADAPTATIONS, Network, inline_functions
from dualvnn.graphs.opsets import MAX_IR_VERSION, MAX_OPSET, convert_opset, override_opset
from dualvnn.graphs.runtime import SCORE_TOLERANCE, compute_relative_error, create_logits_runner
from dualvnn.graphs.selections import convert_channel_mixing_to_conv, replace_trivial_gathers
from dualvnn.graphs.simplifier import import_simplify
from dualvnn.graphs.structure import get_operator_types, get_opset, has_supported_subgraph_types, set_declared_shape
from dualvnn.graphs.surgery import NameGenerator

# At a discontinuity, rounding determines the result, so the arithmetic before these operators must not change.
DISCONTINUOUS_OPS = {
    "ArgMax",
    "ArgMin",
    "Ceil",
    "DynamicQuantizeLinear",
    "Floor",
    "Greater",
    "GreaterOrEqual",
    "Hardmax",
    "Less",
    "LessOrEqual",
    "QuantizeLinear",
    "Round",
    "Sign",
    "ThresholdedRelu",
}
_BASIC_OPS = {"Add", "Conv", "Flatten", "Gemm", "MaxPool", "Relu", "Reshape", "Sigmoid", "Tanh"}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class GraphPass:
    """A rewrite of a model, and its description in the summary of `compile`."""

    transform: Callable[[onnx.ModelProto, NameGenerator], onnx.ModelProto]
    description: str
    changes_file_names: bool = True  # False for a pass that the digests in stored benchmarks already imply
    changes_rounding: bool = False  # if so, it is skipped for a model with one of `DISCONTINUOUS_OPS`

    @property
    def name(self) -> str:
        """The name of the pass in the manifest."""
        return self.transform.__name__.lstrip("_")


@dataclass(frozen=True, eq=False)
class CanonicalModel:
    """The result of `canonicalise_network`."""

    model: onnx.ModelProto
    passes: list[GraphPass]  # those that changed the model, in order
    name_generator: NameGenerator  # its further names occur nowhere in `model`


def _inline_functions(model: onnx.ModelProto, name_generator: NameGenerator) -> onnx.ModelProto:
    return inline_functions(model)


def _fold_constants(model: onnx.ModelProto, name_generator: NameGenerator) -> onnx.ModelProto:
    """Return `model` simplified by onnxsim, unless the result has a new or a discontinuous operator type."""
    initializer_names = {tensor.name for tensor in model.graph.initializer}
    is_foldable = any(
        node.op_type not in _BASIC_OPS
        or node.input[0] in initializer_names
        or (node.op_type == "Add" and node.input[1] in initializer_names)
        for node in model.graph.node
    )
    if not is_foldable:  # onnxsim takes longer to import than a small benchmark takes to compile
        return model
    skipped_optimizers = [] if "Gemm" in get_operator_types(model) else ["fuse_matmul_add_bias_into_gemm"]
    with contextlib.redirect_stdout(io.StringIO()):
        result: onnx.ModelProto = import_simplify()(model, skipped_optimizers=skipped_optimizers)[0]
    is_acceptable = get_operator_types(result) - {"Constant"} <= get_operator_types(model) - DISCONTINUOUS_OPS
    return result if is_acceptable else model


PASSES = (
    GraphPass(_inline_functions, "inlined the local functions", changes_file_names=False),
    GraphPass(lower_ml_operators, "replaced the ai.onnx.ml operators with standard ones"),
    GraphPass(_fold_constants, "folded constants", changes_file_names=False),
    GraphPass(convert_opset, f"converted to opset {MAX_OPSET}", changes_file_names=False),
    GraphPass(override_opset, f"lowered the operators to opset {MAX_OPSET}", changes_file_names=False),
    GraphPass(replace_trivial_gathers, "replaced each Gather on an axis of size 1 with a Reshape"),
    GraphPass(add_batch_axis, "added a batch axis"),
    GraphPass(convert_channel_mixing_to_conv, "made the leading channel mixing one Conv", changes_rounding=True),
    GraphPass(broadcast_concat_constants, "made each concatenated constant accept any batch size"),
    GraphPass(write_explicit_attributes, "wrote out implicit kernel shapes and padding"),
    GraphPass(fold_normalisation, "folded the leading normalisation into the first layer", changes_rounding=True),
    GraphPass(convert_normalisation_to_conv, "made the leading normalisation one Conv", changes_rounding=True),
    GraphPass(flatten_normalisation, "applied the leading normalisation to the flat input", changes_rounding=True),
    GraphPass(flatten_biases, "made each bias a vector"),
    GraphPass(remove_default_attributes, "dropped default attributes that verifiers refuse"),
    GraphPass(remove_storage_order, "dropped MaxPool's unused storage_order", changes_file_names=False),
    GraphPass(make_reshapes_batch_agnostic, "made each Reshape accept any batch size", changes_file_names=False),
)


def describe_pass(name: str) -> str:
    """Return the description of the adaptation or pass `name`, or `name` itself if this release has no such pass."""
    return (ADAPTATIONS | {graph_pass.name: graph_pass.description for graph_pass in PASSES}).get(name, name)


def canonicalise_network(network: Network, test_inputs: list[FloatArray]) -> CanonicalModel:
    """Apply `PASSES` to the model of `network`. Raises InputError if the model is invalid.

    A pass is skipped if it fails or changes the outputs for the flat `test_inputs`.
    """
    # Sessions are large, so the expected outputs are computed once, and only one session exists at a time.
    compute_expected_outputs = cache(lambda: _compute_outputs(network.load_model(), test_inputs))

    def try_pass(graph_pass: GraphPass, model: onnx.ModelProto) -> onnx.ModelProto:
        if graph_pass.changes_rounding and get_operator_types(model) & DISCONTINUOUS_OPS:
            return model
        try:
            result = graph_pass.transform(model, name_generator)
            if result is model:
                return model
            onnx.checker.check_model(result)
            pairs = zip(_compute_outputs(result, test_inputs), compute_expected_outputs(), strict=False)
            if (error := max(compute_relative_error(*pair) for pair in pairs)) <= SCORE_TOLERANCE / 4:
                return result
            logger.debug("%s changes the outputs by %.2g", graph_pass.name, error)
        except Exception as error:  # onnx's and onnxsim's C++ exceptions share no base class; passes are optional
            logger.debug("%s: %s", graph_pass.name, error)
        return model

    model = network.load_model()
    set_declared_shape(model.graph.output[0], network.output_shape)
    model.graph.name = model.graph.name or "network"
    _validate_model(model, network)
    name_generator, applied_passes = NameGenerator(model), []
    for graph_pass in PASSES:
        result = try_pass(graph_pass, model)
        if result is not model and _summarise_structure(result) != _summarise_structure(model):
            applied_passes.append(graph_pass)
        model = result
    if get_opset(model) > MAX_OPSET:
        logger.warning(
            f"{network.file.name} cannot be converted from opset {get_opset(model)} down to {MAX_OPSET}, "
            "so older verifiers may reject its instances."
        )
    else:
        model.ir_version = min(model.ir_version, MAX_IR_VERSION)
    return CanonicalModel(model, applied_passes, name_generator)


def _compute_outputs(model: onnx.ModelProto, test_inputs: list[FloatArray]) -> list[FloatArray]:
    """Return the output, then the input of any remaining final activation, each stacked over `test_inputs`."""
    outputs = map(create_logits_runner(model, []).compute_outputs, test_inputs)
    return [np.stack(tensors) for tensors in zip(*outputs, strict=True)]


def _summarise_structure(model: onnx.ModelProto) -> object:
    """Return a value that differs between two models if their opsets, input types or nodes differ."""
    nodes = Counter((node.op_type, *node.input, len(node.attribute)) for node in model.graph.node)
    attribute_names = Counter(attribute.name for node in model.graph.node for attribute in node.attribute)
    return get_opset(model), model.graph.input[0].type.SerializeToString(), nodes, attribute_names


def _validate_model(model: onnx.ModelProto, network: Network) -> None:
    """Raise InputError if `model` has errors that onnxruntime tolerates but graph surgery and verifiers do not."""
    if not has_supported_subgraph_types(model):
        raise InputError(f"{network.file.path} has a subgraph value that is not a tensor. Export it by tracing.")
    try:
        onnx.checker.check_model(model)
    except (onnx.checker.ValidationError, ValueError) as error:
        reason = format_exception_line(error)[:200]
        raise InputError(f"{network.file.path} is not valid ONNX: {reason}\nExport or copy it again.") from None
