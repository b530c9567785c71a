"""Loading of one instance: parse the network and the property, build the query, and validate its constraints."""

from __future__ import annotations

import time

import numpy as np
import onnx

from . import checking, properties, reading, scaling


class MarabouInstance:
    """A parsed network and property, with a scaled query whose constraints are validated.

    With `remove_activation`, the query ends before any final activation that leaves the property unchanged.
    """

    def __init__(self, network_path: str, spec_path: str, *, remove_activation: bool) -> None:
        start_time = time.perf_counter()
        model = onnx.load(network_path)
        self.output_names = [tensor.name for tensor in model.graph.output]
        reference_start_time = time.perf_counter()
        self.reference = checking.OnnxRuntimeReference(model)
        input_count = sum(self.reference.input_sizes)
        shapes = {
            name: np.shape(value) for name, value in self.reference.compute_tensors(np.zeros(input_count)).items()
        }
        start_time += time.perf_counter() - reference_start_time  # excluded from the verifier's time

        output_count = sum(int(np.prod(shapes[name])) for name in self.output_names)
        self.spec = properties.read_property(spec_path, input_count, output_count)
        names = self.output_names
        if remove_activation and len(names) == 1 and self.spec.only_compares_outputs:
            opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
            names = [reading.find_logits(model.graph, names[0], shapes, opset)]
        self.parser = reading.MarabouOnnxParser(model.graph, names)
        self.parser.parseGraph()
        self.query = scaling.ScaledQuery(self.parser.query, self.spec)
        self.read_seconds = time.perf_counter() - start_time
        checking.validate_constraints(self.parser, self.reference, self.spec.box)

    def format_witness(self, values: dict[int, float]) -> list[str]:
        """Return the VNN-LIB 1.0 assignments of the inputs and outputs, given the query variables' `values`."""
        inputs = scaling.evaluate_forms(self.query.inputs, values)
        if self.parser.outputNames == self.output_names:
            outputs = scaling.evaluate_forms(self.query.outputs, values)
        else:  # the query ends before the final activation
            outputs = self.reference.compute_tensors(inputs)[self.output_names[0]].ravel()
        return [
            f"({prefix}_{index} {value!r})"
            for prefix, vector in (("X", inputs), ("Y", outputs))
            for index, value in enumerate(vector.tolist())
        ]
