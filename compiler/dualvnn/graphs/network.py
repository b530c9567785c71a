"""Loading a source network, and adapting its interface to one float32 image and one logit for each class.

`check` and witness replay run this form of the network, without the compiler's passes. Each adaptation that replaces
nodes is compared with the file in onnxruntime.
"""

import hashlib
import logging
import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from dualvnn.arrays import FloatArray, InputDimensions
from dualvnn.errors import InputError, format_suggestion
from dualvnn.files.reading import read_bytes, strip_gz_suffix
from dualvnn.graphs import activations, binary_scores, signature, structure
from dualvnn.graphs.activations import LogitsTensor, find_logits
from dualvnn.graphs.external_data import MAX_ONNX_BYTES, embed_weights
from dualvnn.graphs.fixed_batch import is_batch_equivariant, remove_fixed_batch
from dualvnn.graphs.integer_inputs import INTEGER_INPUT_TYPES, convert_integer_input
from dualvnn.graphs.ml_operators import find_zip_map, separate_post_transforms
from dualvnn.graphs.runtime import (
    SCORE_TOLERANCE,
    GraphError,
    OnnxRunner,
    SerializedModel,
    compute_relative_error,
    find_runnable_opset,
)
from dualvnn.graphs.structure import get_opset
from dualvnn.hashing import create_seeded_rng

MAX_INPUTS = 2**24
_MAX_RUNTIME_IR_VERSION = 10  # later versions add only data types, and onnxruntime rejects versions newer than itself
_DEFAULT_OPSET = 13
_MAX_COMPARED_OUTPUTS = 16

# The name in the manifest -> the description in the summary. `canonicalisation.PASSES` follows these.
ADAPTATIONS = {
    "select_output": "kept only the output with the scores",
    "remove_zip_map": "removed the ZipMap",
    "convert_integer_input": "made the integer input float32",
    "remove_fixed_batch": "reduced the batch to one image",
    "split_logit": "made the single logit two classes (class 1 above 0)",
    "split_probability": "made the single probability two classes (class 1 above 0.5)",
}

logger = logging.getLogger(__name__)


class SpatialOutputError(InputError):
    """The selected output has several axes, so it is not a vector of class scores."""


@dataclass(frozen=True, eq=False)
class NetworkFile:
    """The content and signature of a source ONNX file, with any external weights embedded."""

    path: Path
    content: bytes
    sha256: str
    input_name: str
    dims: InputDimensions  # with batch size 1
    batch_size: int | None  # the static batch size in the file, or None if it is symbolic
    reshape_target: tuple[int, ...] | None  # see `find_input_reshape`
    input_type: int  # a TensorProto data type
    score_outputs: tuple[str, ...]  # the outputs whose type allows scores
    ranked_outputs: tuple[str, ...]  # the outputs with the highest scores in descending order
    class_labels: tuple[str, ...]  # in output order, if a ZipMap or a LinearClassifier lists them
    training_node: str | None  # a description of the first node in training mode

    @property
    def name(self) -> str:
        """Return the file name without its .onnx and .gz suffixes."""
        return strip_gz_suffix(self.path).stem

    @property
    def has_integer_input(self) -> bool:
        return self.input_type in INTEGER_INPUT_TYPES

    @property
    def has_8bit_input(self) -> bool:
        return self.input_type == onnx.TensorProto.UINT8


class Network:
    """A classifier without its final order-preserving activations.

    `runner`, `compute_logits` and the model from `load_model` all output logits. `output_name` selects among several
    outputs, and is required unless all that could be the scores have the same class order.
    """

    def __init__(self, file: NetworkFile, input_shape: tuple[int, ...], output_name: str | None = None) -> None:
        if math.prod(input_shape) > MAX_INPUTS:
            raise InputError(f"{file.path} has input shape {list(input_shape)}, which exceeds {MAX_INPUTS:,} inputs.")
        if output_name is not None and output_name not in file.score_outputs:
            raise InputError(
                f"{file.path} has no float32 output '{output_name}' for --output. "
                f"{format_suggestion(output_name, file.score_outputs)}"
            )
        self.file, self.input_shape = file, input_shape
        self.output_name = output_name or _select_output(file, input_shape)
        self.adaptations: list[str] = []  # keys of ADAPTATIONS
        self._adapted_content: bytes | None = None
        self._logits: LogitsTensor | None = None
        self.decision_threshold: float | None = None  # set if the file outputs a single score
        try:
            self.runner = self._locate_logits(self._adapt_model())
        except (GraphError, IndexError, KeyError, ValueError) as error:
            raise InputError(
                f"onnxruntime cannot run {file.path} on one input of shape {list(input_shape)}: {error}\n"
                "Export it again, with standard operators and a batch of 1 or a symbolic one."
            ) from None
        self.class_count = max(math.prod(self._source_shape), 2)
        is_reshaped = self._logits or self.decision_threshold is not None
        self.output_shape: tuple[int, ...] = (1, self.class_count) if is_reshaped else self._source_shape

    @property
    def removed_activations(self) -> tuple[str, ...]:
        """Return the operator types between the logits and the file's output, in execution order."""
        return self._logits.activations if self._logits else ()

    @property
    def selected_output(self) -> str | None:
        """Return `output_name` if the file has several outputs that `--output` can name, otherwise None."""
        return self.output_name if len(self.file.score_outputs) > 1 else None

    def load_model(self) -> onnx.ModelProto:
        """Return a new copy of the model, with one input of static shape and the logits as its only output."""
        if self._logits is None:
            return self.load_source_model()
        return self._cut_at_logits(_try_inline_functions(self._load_adapted_model()), self._logits)

    def load_source_model(self) -> onnx.ModelProto:
        """Return a new copy of the model as `load_model` does, but with the final activations."""
        model = self._load_adapted_model()
        if self.decision_threshold is not None:
            binary_scores.expand_to_two_classes(model.graph, self._source_shape, self.decision_threshold)
        return _try_inline_functions(model) if self._logits else model

    def predict_with_activations(self, input_tensor: FloatArray) -> int:
        """Return the argmax of the file's own output for the flat `input_tensor`. Saturated outputs can tie."""
        return int(self._source_runner(input_tensor).argmax())

    @cached_property
    def _source_runner(self) -> OnnxRunner:
        return OnnxRunner(self.load_source_model()) if self._logits else self.runner

    def list_equivalent_tensors(self) -> set[str]:
        """Return the names of the selected output's tensor and of the earlier tensors that give the same class."""
        model = _try_inline_functions(self._load_adapted_model())
        tail = activations.trace_tail(model.graph)
        runner = OnnxRunner(model, [entry.input_name for entry in tail])
        output, *inputs = runner.compute_outputs(np.zeros(self.input_shape))
        earlier_names = activations.list_equivalent_tensors(tail, inputs, output.size, get_opset(model))
        return {model.graph.output[0].name, *earlier_names}

    def _load_adapted_model(self) -> onnx.ModelProto:
        if self._adapted_content:
            return onnx.load_model_from_string(self._adapted_content)
        return _load_file(self.file, self.output_name, self.input_shape)[0]

    def _adapt_model(self) -> onnx.ModelProto:
        """Return the model for one float32 image, with the logits as a tensor, and record the adaptations."""
        batch_size = self.file.batch_size or 1
        shape = (batch_size, *self.input_shape[1:]) if batch_size > 1 else self.input_shape
        if math.prod(shape) > 8 * MAX_INPUTS:
            raise GraphError(f"its batch size {batch_size:,} is too large to test")
        source, self.adaptations = _load_file(self.file, self.output_name, shape)
        if self.file.batch_size is None and "Squeeze" in structure.get_operator_types(source) and not _can_run(source):
            # A Squeeze without axes also removes a batch axis of size 1, so such a graph runs only larger batches.
            batch_size, shape = 2, (2, *self.input_shape[1:])
            source = _load_file(self.file, self.output_name, shape)[0]
        model = source
        if self.file.has_integer_input:
            model = self._convert_integer_input(source, shape)
        for expose_logits in (separate_post_transforms, binary_scores.replace_complementary_probabilities):
            candidate = expose_logits(model)
            if candidate is not model and _has_same_output(candidate, model, _sample_inputs(self.file, shape)):
                model = candidate
        if batch_size > 1:
            model = self._remove_fixed_batch(model)
        if model is not source:
            self._adapted_content = model.SerializeToString()
        return model

    def _convert_integer_input(self, source: onnx.ModelProto, shape: tuple[int, ...]) -> onnx.ModelProto:
        try:
            model = convert_integer_input(_try_inline_functions(source))
            if not _has_same_output(model, source, _sample_inputs(self.file, shape)):
                raise GraphError("its scores change if that input is float32")
        except GraphError as error:
            raise InputError(
                f"the input '{self.file.input_name}' of {self.file.path} has type "
                f"{signature.format_type(self.file.input_type)}, and {error}. Export the network in float32."
            ) from None
        self.adaptations.append("convert_integer_input")
        return model

    def _remove_fixed_batch(self, model: onnx.ModelProto) -> onnx.ModelProto:
        try:
            model = remove_fixed_batch(
                _try_inline_functions(model), _sample_inputs(self.file, (2, *self.input_shape[1:]))
            )
        except GraphError as error:
            raise InputError(
                f"cannot run {self.file.path} on one image: {error}.\n"
                "Export it again in evaluation mode, with a batch of 1."
            ) from None
        self.adaptations.append("remove_fixed_batch")
        return model

    def _locate_logits(self, model: onnx.ModelProto) -> OnnxRunner:
        """Find the output shape, logits tensor and decision threshold of `model`, and return a logits runner."""
        inlined = _try_inline_functions(model)
        tail = activations.trace_tail(inlined.graph)
        tail = tail if activations.has_removable_operator(tail) else []
        runner = OnnxRunner(inlined if tail else model, [entry.input_name for entry in tail])
        output, *inputs = runner.compute_outputs(np.zeros(self.input_shape))
        self._source_shape: tuple[int, ...] = output.shape
        if not output.size or output.size not in (1, *output.shape):
            raise SpatialOutputError(
                f"{self.file.path} has an output of shape {list(output.shape)}. "
                "dualvnn requires a classifier, which outputs one score for each class."
            )
        self._logits = find_logits(tail, inputs, output.size, get_opset(inlined))
        if output.size == 1:
            self._resolve_threshold(inlined.graph)
        if self._logits:
            return OnnxRunner(self._cut_at_logits(inlined, self._logits))
        return OnnxRunner(self.load_source_model()) if tail or output.size == 1 else runner

    def _resolve_threshold(self, graph: onnx.GraphProto) -> None:
        """Set the decision threshold of the single score of `graph`. Raises InputError if it has none."""
        if softmax := {"LogSoftmax", "Softmax"}.intersection(self.removed_activations):
            raise InputError(
                f"{self.file.path} applies {min(softmax)} to a single score, so its output is constant. "
                "Export it with a Sigmoid, or with no final activation."
            )
        self.decision_threshold = binary_scores.find_decision_threshold(graph)
        if self.decision_threshold is None:
            raise InputError(
                f"{self.file.path} outputs a single score that is neither a logit nor a probability, so its decision "
                "threshold is unknown. Export it with two outputs, for example [threshold, score]."
            )
        if self._logits and not binary_scores.has_threshold_at_zero(self._logits):
            self._logits = None
        self.adaptations.append("split_probability" if self.decision_threshold else "split_logit")

    def _cut_at_logits(self, model: onnx.ModelProto, logits: LogitsTensor) -> onnx.ModelProto:
        """Make `logits` the output of `model`, with two classes for a single logit, and return `model`."""
        activations.replace_output(model.graph, logits)
        if self.decision_threshold is not None:
            binary_scores.expand_to_two_classes(model.graph, (1, 1), 0)
        return model

    def compute_logits(self, input_tensor: FloatArray) -> FloatArray:
        """Return the flat logits for `input_tensor`. Raises InputError if the run fails or a logit is not finite."""
        try:
            logits = self.runner(input_tensor)
        except GraphError as error:
            raise InputError(f"onnxruntime cannot run {self.file.path}: {error}") from None
        if not np.isfinite(logits).all():
            raise InputError(f"{self.file.path} outputs NaN or infinity. Check its weights and the input format.")
        return logits


def load_runner(path: Path) -> OnnxRunner:
    """Return a runner for the unmodified ONNX file at `path`, which may be stored as .gz or have external weights."""
    return OnnxRunner(SerializedModel(read_bytes(path, "network", MAX_ONNX_BYTES), path.parent))


def read_network(path: Path) -> NetworkFile:
    """Read the ONNX file at `path`. Raises InputError unless it has one image input and a float32 output."""
    content = read_bytes(path, "network", MAX_ONNX_BYTES)
    try:
        model = onnx.load_model_from_string(content)
    except DecodeError:
        model = onnx.ModelProto()
    has_opset = get_opset(model) > 0 or all(node.domain == structure.ML_DOMAIN for node in model.graph.node)
    if not model.graph.node or not has_opset or not structure.has_utf8_names(model):
        is_lfs_pointer = content.startswith(b"version https://git-lfs")
        hint = "It is a Git LFS pointer: run git lfs pull." if is_lfs_pointer else "Export or copy it again."
        raise InputError(f"{path} is not a complete ONNX file. {hint}")
    if any(map(onnx.external_data_helper.uses_external_data, structure.iterate_tensors(model))):
        content = _embed_external_weights(content, path)
    data_input, outputs = signature.validate_signature(model.graph, path)
    batch_size, dims = signature.infer_batch_size_and_dims(data_input, outputs[0])
    try:
        reshape_target = structure.find_input_reshape(model.graph, data_input.name)
    except IndexError, ValueError:
        raise InputError(f"{path} is not a complete ONNX file. Export or copy it again.") from None
    file = NetworkFile(
        path=path,
        content=content,
        sha256=hashlib.sha256(content).hexdigest(),
        input_name=data_input.name,
        dims=dims,
        batch_size=batch_size,
        reshape_target=reshape_target,
        input_type=data_input.type.tensor_type.elem_type,
        score_outputs=tuple(dict.fromkeys(value.name for value in outputs)),
        ranked_outputs=signature.list_ranked_outputs(model.graph),
        class_labels=signature.list_class_labels(model.graph),
        training_node=signature.describe_training_node(model),
    )
    if signature.may_have_score_per_row(dims, outputs[0]) and _has_batch_axis(file):
        return replace(file, batch_size=dims[0], dims=(1, *dims[1:]))
    return file


def _load_file(file: NetworkFile, output_name: str, shape: tuple[int, ...]) -> tuple[onnx.ModelProto, list[str]]:
    """Return a new model with input `shape` and only the scores as output, and the adaptations that it needed.

    Its nodes are sorted, and onnxruntime supports its versions.
    """
    model = onnx.load_model_from_string(file.content)
    graph = model.graph
    zip_map = find_zip_map(graph, output_name)
    adaptations = ["select_output"] if len(graph.output) > 1 else []
    if zip_map:
        adaptations.append("remove_zip_map")
    scores_name = zip_map.input[0] if zip_map else output_name
    del graph.input[:], graph.output[:], graph.value_info[:]
    graph.input.append(onnx.helper.make_tensor_value_info(file.input_name, file.input_type, shape))
    graph.output.append(onnx.helper.make_tensor_value_info(scores_name, onnx.TensorProto.FLOAT, None))
    structure.sort_nodes(graph)
    if adaptations:
        structure.remove_unused_nodes(graph)
    model.ir_version = min(max(model.ir_version, 4), _MAX_RUNTIME_IR_VERSION)  # IR 3 lists weights as inputs
    # skl2onnx can import a domain twice, and a graph of only ai.onnx.ml operators need not import the standard one.
    versions = {entry.domain: entry.version for entry in model.opset_import}
    versions |= {} if get_opset(model) else {"": _DEFAULT_OPSET}
    if len(versions) != len(model.opset_import) or not get_opset(model):
        del model.opset_import[:]
        model.opset_import.extend(onnx.helper.make_opsetid(*entry) for entry in versions.items())
    runnable_opset = find_runnable_opset(get_opset(model))
    if runnable_opset == get_opset(model):
        return model, adaptations
    try:
        return onnx.version_converter.convert_version(model, runnable_opset), adaptations
    except Exception as error:  # the converter's C++ exceptions share no base class
        raise GraphError(f"opset {get_opset(model)} can be neither run nor converted ({error})") from None


def _sample_inputs(file: NetworkFile, shape: tuple[int, ...]) -> FloatArray:
    """Return seeded values of `shape`: 8-bit pixel values for an integer input, and otherwise values in [0, 1)."""
    values = create_seeded_rng("batch").random_sample(shape)
    return np.floor(256 * values) if file.has_integer_input else values


def _has_batch_axis(file: NetworkFile) -> bool:
    """Return whether a test run shows that the first axis of the static `file.dims` indexes images."""
    shape = tuple(size or 0 for size in file.dims)
    if math.prod(shape) > MAX_INPUTS:
        return False
    try:
        return is_batch_equivariant(_load_file(file, file.score_outputs[0], shape)[0], _sample_inputs(file, shape))
    except GraphError, IndexError, KeyError, ValueError:
        return False  # `Network` reports the error


def _select_output(file: NetworkFile, input_shape: tuple[int, ...]) -> str:
    """Return the name of the output of `file` with the scores. Raises InputError if several outputs could be them.

    Outputs that give the same class for every input, such as logits and their Softmax, count as one.
    """
    candidates = [name for name in file.score_outputs if name not in file.ranked_outputs] or file.score_outputs[:1]
    names = list(candidates)
    if 1 < len(names) <= _MAX_COMPARED_OUTPUTS:
        equivalent_tensors: dict[str, set[str]] = {}
        errors: list[InputError] = []
        for name in candidates:
            try:
                equivalent_tensors[name] = Network(file, input_shape, name).list_equivalent_tensors()
            except SpatialOutputError as error:
                names.remove(name)
                errors.append(error)
            except InputError as error:
                equivalent_tensors[name] = set()
                errors.append(error)
        if len(errors) == len(candidates):
            raise errors[0]
        if set.intersection(*equivalent_tensors.values()):
            return min(names, key=lambda name: len(equivalent_tensors[name]))  # the one nearest to the logits
    if len(names) > 1:
        raise InputError(
            f"{file.path} has {len(names)} outputs ({', '.join(names[:_MAX_COMPARED_OUTPUTS])}) that could be the "
            f"class scores. Choose one with --output NAME, for example --output {names[0]}."
        )
    return names[0]


def _can_run(model: onnx.ModelProto) -> bool:
    try:
        OnnxRunner(model)(np.zeros(structure.get_declared_shape(model.graph.input[0])))
    except GraphError:
        return False
    return True


def _has_same_output(model: onnx.ModelProto, source: onnx.ModelProto, test_input: FloatArray) -> bool:
    """Return whether `model` runs and matches `source` on `test_input`. Raises GraphError if `source` fails."""
    expected = OnnxRunner(source)(test_input)
    try:
        return compute_relative_error(OnnxRunner(model)(test_input), expected) <= SCORE_TOLERANCE
    except GraphError:
        return False


def inline_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return `model` with its local functions inlined, or `model` itself if it has none."""
    if not model.functions:
        return model
    from onnx.inliner import inline_local_functions

    return inline_local_functions(model)


def _try_inline_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    try:
        return inline_functions(model)
    except Exception as error:  # the inliner's C++ exceptions share no base class, and onnxruntime runs functions
        logger.debug("inline_functions: %s", error)
        return model


def _embed_external_weights(content: bytes, path: Path) -> bytes:
    try:
        return embed_weights(content, path, lambda name: read_bytes(path.parent / name, "weight file", MAX_ONNX_BYTES))
    except InputError as error:
        raise InputError(f"cannot read the external weights of {path}: {error}") from None
