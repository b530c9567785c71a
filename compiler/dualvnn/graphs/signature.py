"""What an ONNX file declares: its image input, its batch axis, its score outputs and its mode."""

from pathlib import Path

import onnx

from dualvnn.arrays import InputDimensions
from dualvnn.errors import InputError
from dualvnn.graphs import structure
from dualvnn.graphs.activations import trace_tail
from dualvnn.graphs.integer_inputs import INTEGER_INPUT_TYPES
from dualvnn.graphs.ml_operators import find_zip_map


def validate_signature(graph: onnx.GraphProto, path: Path) -> tuple[onnx.ValueInfoProto, list[onnx.ValueInfoProto]]:
    """Return the image input of `graph`, and the outputs whose type allows scores. Raises InputError without them."""
    initializer_names = {tensor.name for tensor in graph.initializer}
    initializer_names |= {tensor.values.name for tensor in graph.sparse_initializer}
    inputs = [value for value in graph.input if value.name not in initializer_names]
    if len(inputs) != 1 or not graph.output:
        names = [", ".join(value.name for value in values[:5]) for values in (inputs, graph.output)]
        raise InputError(
            f"{path} has {len(inputs)} inputs ({names[0]}) and {len(graph.output)} outputs ({names[1]}). "
            "Export it with the image as its only input and the class scores as an output."
        )
    outputs = [
        value
        for value in graph.output
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT or find_zip_map(graph, value.name)
    ] or [value for value in graph.output if not value.HasField("type")]
    is_valid_input = inputs[0].type.tensor_type.elem_type in {onnx.TensorProto.FLOAT, *INTEGER_INPUT_TYPES}
    if not (is_valid_input and outputs):
        role, value = ("output", graph.output[0]) if is_valid_input else ("input", inputs[0])
        raise InputError(
            f"the {role} '{value.name}' of {path} has type {format_type(value.type.tensor_type.elem_type)}, and "
            "verifiers read float32. Export the network in float32, with scores as its output."
        )
    return inputs[0], outputs


def format_type(element_type: int) -> str:
    type_names = {number: name for name, number in onnx.TensorProto.DataType.items()}
    return str(type_names.get(element_type, "unknown").lower())


def list_class_labels(graph: onnx.GraphProto) -> tuple[str, ...]:
    """Return the class labels that an ai.onnx.ml operator of `graph` lists, or () if none does."""
    for node in graph.node:
        for attribute in node.attribute if node.domain == structure.ML_DOMAIN else ():
            if attribute.name in ("classlabels_ints", "classlabels_int64s", "classlabels_strings"):
                return (*map(str, attribute.ints), *(text.decode(errors="replace") for text in attribute.strings))
    return ()


def describe_training_node(model: onnx.ModelProto) -> str | None:
    """Return a description of the first BatchNormalization that uses the statistics of its input, or None."""
    for node in structure.iterate_nodes(model):
        if node.op_type != "BatchNormalization" or not node.output:
            continue
        name = f"BatchNormalization '{node.name or node.output[0]}'"
        if any(attribute.name == "training_mode" and attribute.i for attribute in node.attribute):
            return f"{name} with training_mode=1"
        if any(node.output[1:]):  # before opset 14, further outputs select training mode
            return f"{name} with {len(node.output)} outputs, which means training_mode=1"
    return None


def list_ranked_outputs(graph: onnx.GraphProto) -> tuple[str, ...]:
    """Return the names of the outputs with the values of a TopK, or of a ReduceMax whose ArgMax is also computed.

    Those are the highest scores in descending order, so an index into them is not a class.
    """
    argmax_operands = {name for node in graph.node if node.op_type == "ArgMax" for name in node.input}
    ranked_names = {
        name
        for node in graph.node
        if node.op_type == "TopK" or (node.op_type == "ReduceMax" and argmax_operands.intersection(node.input))
        for name in node.output[:1]
    }
    return tuple(
        value.name
        for value in (graph.output if ranked_names else ())
        if ranked_names & {value.name, *(entry.input_name for entry in trace_tail(graph, value.name))}
    )


def may_have_score_per_row(dims: InputDimensions, score_output: onnx.ValueInfoProto) -> bool:
    """Return whether the static input `dims`, read as one image, could also be a batch with scores for each row.

    Input [8, 196] with output [8] is either one image and 8 classes, or 8 images with one score each.
    """
    row_count = next(iter(structure.get_declared_shape(score_output)), None)
    return len(dims) > 1 and None not in dims and dims[0] != 1 and (not row_count or row_count == dims[0])


def infer_batch_size_and_dims(
    data_input: onnx.ValueInfoProto, score_output: onnx.ValueInfoProto
) -> tuple[int | None, InputDimensions]:
    """Return the batch size, and the input dimensions with batch size 1. None stands for a symbolic size."""
    dims, output_dims = (
        [size or None for size in structure.get_declared_shape(value)] for value in (data_input, score_output)
    )
    if not dims:
        return None, (1, None, None, None)
    # A vector output has one score for each image only if the input is not itself one image.
    is_image = len(dims) == 3 and not {dims[0], dims[2]}.isdisjoint({1, 3})
    has_row_per_image = output_dims[:1] == dims[:1] and (len(output_dims) > 1 or (len(dims) == 3 and not is_image))
    has_zip_map = score_output.type.HasField("sequence_type")  # its input is always [batch, classes]
    has_batch_axis = dims[0] is None or len(dims) == 4 or has_row_per_image or (has_zip_map and len(dims) == 2)
    return (dims[0], (1, *dims[1:])) if has_batch_axis and len(dims) > 1 else (1, tuple(dims))
