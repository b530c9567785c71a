"""A network prepared for prefixes: canonicalised, split into subgraphs and serialised once for all instances."""

import logging
from copy import copy
from dataclasses import dataclass
from functools import cached_property

import onnx
import onnx_graphsurgeon as gs

from dualvnn.arrays import FloatArray
from dualvnn.errors import InputError
from dualvnn.graphs import surgery
from dualvnn.graphs.affine_layers import LeadingAffineLayers, find_leading_affine_nodes
from dualvnn.graphs.canonicalisation import DISCONTINUOUS_OPS, canonicalise_network
from dualvnn.graphs.network import Network
from dualvnn.graphs.prefix import Chunks, PrefixBuilder, encode_model
from dualvnn.graphs.structure import get_declared_shape, get_operator_types, get_opset
from dualvnn.graphs.verifier_operators import describe_unread_operators

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SerializedSubgraph:
    """A serialised graph without inputs. A prefix must produce the tensors `input_names`."""

    content: bytes
    input_names: tuple[str, ...]


class PreparedNetwork:
    """A canonicalised network, with the cached subgraphs to which the encodings prepend a prefix.

    The flat `test_inputs` are used to check that the network is deterministic and that each pass preserves its
    outputs.
    """

    def __init__(self, network: Network, test_inputs: list[FloatArray]) -> None:
        if any(
            (network.compute_logits(test_input) != network.compute_logits(test_input)).any()
            for test_input in test_inputs[:1]
        ):
            raise InputError(
                f"{network.file.path} outputs different scores for the same image. "
                "Export it in evaluation mode, without dropout or random operators."
            )
        self.network = network
        canonical = canonicalise_network(network, test_inputs)
        self._model = model = canonical.model
        self._name_generator = canonical.name_generator
        self._exported_operators: set[str] = set()
        self.pass_names = (*network.adaptations, *(graph_pass.name for graph_pass in canonical.passes))
        # Together with the source file and the input format, these determine the graph.
        self.digest_parts = (
            *network.removed_activations,
            *filter(None, [network.selected_output]),
            *(graph_pass.name for graph_pass in canonical.passes if graph_pass.changes_file_names),
        )
        # A pass can add a batch axis to either, but keeps the flat order of their elements.
        self.input_shape, self.output_shape = map(get_declared_shape, (model.graph.input[0], model.graph.output[0]))
        self.discontinuous_ops = sorted(get_operator_types(model) & DISCONTINUOUS_OPS)
        domains = {"", *(node.domain for node in model.graph.node)}
        opset_imports = [entry for entry in model.opset_import if entry.domain in domains or model.functions]
        self._header = onnx.ModelProto(
            ir_version=model.ir_version,
            producer_name="dualvnn",
            opset_import=opset_imports or [onnx.helper.make_opsetid("", get_opset(model))],
            functions=model.functions,
        ).SerializeToString()

    @cached_property
    def standalone_model(self) -> Chunks:
        """Return the ONNX file of the network without a prefix."""
        graph, name_generator = self._import_canonical_graph()
        surgery.move_activations_before_reshapes(graph, name_generator)
        return encode_model(self._header, [self._export_graph(graph, name_generator).SerializeToString()])

    @cached_property
    def image_subgraph(self) -> SerializedSubgraph:
        """Return the complete network as a subgraph whose input is the flat image."""
        graph, name_generator = self._import_canonical_graph()
        return self._extract_subgraph(graph, [graph.inputs[0]], self.input_shape, name_generator)

    @cached_property
    def two_input_subgraph(self) -> SerializedSubgraph:
        """Return a subgraph whose inputs, the flat image and the flat noise, are added after the first Conv."""
        assert self.affine_layers is not None and self.affine_layers.is_rectified_conv
        graph, name_generator = self._import_canonical_graph()
        noise_input = surgery.add_noise_branch(graph, find_leading_affine_nodes(graph), name_generator)
        return self._extract_subgraph(graph, [graph.inputs[0], noise_input], self.input_shape, name_generator)

    @cached_property
    def affine_layers(self) -> LeadingAffineLayers | None:
        """Return the network's leading affine layers, or None if it has none."""
        layers = find_leading_affine_nodes(self._import_canonical_graph()[0])
        return LeadingAffineLayers(layers, self.input_shape, get_opset(self._model)) if layers else None

    @cached_property
    def post_affine_subgraph(self) -> SerializedSubgraph:
        """Return the subgraph after `affine_layers`, whose input is their flat output."""
        assert self.affine_layers is not None
        graph, name_generator = self._import_canonical_graph()
        return self._extract_subgraph(
            graph, [find_leading_affine_nodes(graph)[-1].outputs[0]], self.affine_layers.output_shape, name_generator
        )

    def create_prefix(self, variable_count: int) -> PrefixBuilder:
        """Return an empty prefix with `variable_count` inputs, whose names cannot collide with the network's."""
        return PrefixBuilder(self._name_generator.name_prefix, variable_count)

    def serialize_model(self, prefix: PrefixBuilder, subgraph: SerializedSubgraph) -> Chunks:
        """Return the ONNX file that consists of `prefix` followed by `subgraph`."""
        return encode_model(self._header, [*prefix.serialize_graph(subgraph.input_names), subgraph.content])

    def _import_canonical_graph(self) -> tuple[gs.Graph, surgery.NameGenerator]:
        return surgery.import_graph(self._model), copy(self._name_generator)

    def _extract_subgraph(
        self, graph: gs.Graph, tensors: list[gs.Variable], shape: tuple[int, ...], name_generator: surgery.NameGenerator
    ) -> SerializedSubgraph:
        """Serialise the part of `graph` after `tensors`, each of `shape`, with one flat input per tensor."""
        graph.inputs = [surgery.replace_with_flat_input(graph, tensor, shape, name_generator) for tensor in tensors]
        surgery.move_activations_before_reshapes(graph, name_generator)
        result = self._export_graph(graph, name_generator)
        input_names = tuple(value.name for value in result.input)
        del result.input[:]
        return SerializedSubgraph(result.SerializeToString(), input_names)

    def _export_graph(self, graph: gs.Graph, name_generator: surgery.NameGenerator) -> onnx.GraphProto:
        """Return `graph` as a GraphProto, and warn once of each operator that a main verifier does not read."""
        result = surgery.export_graph(graph, name_generator)
        operators = {node.op_type for node in result.node} - self._exported_operators
        self._exported_operators |= operators
        for description in describe_unread_operators(operators):
            logger.warning(f"{self.network.file.name} keeps {description}.")
        return result
