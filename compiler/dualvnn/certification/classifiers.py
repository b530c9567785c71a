"""A source network as each worker uses it: in batches, with gradients, and as the body of tile instances."""

import logging
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING

import numpy as np

from dualvnn.arrays import FloatArray
from dualvnn.compilation.planning import sample_probe_inputs
from dualvnn.errors import InputError, format_exception_line
from dualvnn.files.writing import write_atomically
from dualvnn.graphs.network import Network, read_network
from dualvnn.graphs.prepared_network import PreparedNetwork
from dualvnn.graphs.runtime import GraphError, OnnxRunner, SerializedModel
from dualvnn.input_format import InputFormat

if TYPE_CHECKING:
    from dualvnn.graphs.torch_conversion import TorchNetwork

_LOAD_LOCK = Lock()

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StagedNetwork:
    """A copy of a source network that every worker can read, and the format of its input."""

    path: Path
    input_shape: tuple[int, ...]
    input_format: InputFormat
    output_name: str | None  # if the file has several outputs


class Classifier:
    """The loaded form of a `StagedNetwork`. Threads may share it."""

    def __init__(self, staged: StagedNetwork) -> None:
        self.input_format = input_format = staged.input_format
        self.network = Network(read_network(staged.path), staged.input_shape, staged.output_name)
        probes = sample_probe_inputs(input_format)
        self._test_inputs, self.prepared = np.stack(probes), PreparedNetwork(self.network, probes)
        self._simplified_path = staged.path.with_suffix(".simplified")
        self._batch_runner = OnnxRunner(SerializedModel(b"".join(self.prepared.standalone_model), staged.path.parent))
        self._torch_networks: dict[str, TorchNetwork | None] = {}

    def compute_batch_logits(self, inputs: FloatArray) -> FloatArray:
        """Return the simplified network's logits, shape [n, classes], for the flat `inputs`, shape [n, d]."""
        try:
            logits = self._batch_runner.run_batch(inputs)
        except GraphError as error:
            raise InputError(f"onnxruntime cannot run {self.network.file.name}: {error}") from None
        if not np.isfinite(logits).all():
            raise InputError(f"{self.network.file.name} outputs NaN or infinity on a blurred image. Check the kernels.")
        return logits

    def get_torch_network(self, device: str) -> TorchNetwork | None:
        """Return the network as a torch function on `device`, or None, with one warning, if it cannot be converted."""
        with _LOAD_LOCK:
            if device not in self._torch_networks:
                self._torch_networks[device] = self._convert_to_torch(device)
            return self._torch_networks[device]

    def _convert_to_torch(self, device: str) -> TorchNetwork | None:
        try:
            from dualvnn.graphs.torch_conversion import load_torch_network  # torch is optional

            write_atomically(self._simplified_path, b"".join(self.prepared.standalone_model))
            return load_torch_network(self._simplified_path, self._test_inputs, device)
        except (GraphError, ImportError, OSError) as error:
            reason = format_exception_line(error)[:200]
            logger.warning(f"cannot attack {self.network.file.name}: {reason}. Only the verifier searches its noise.")
            return None


_load_cached_classifier = lru_cache(maxsize=4)(Classifier)


def load_classifier(staged: StagedNetwork) -> Classifier:
    """Return the classifier for `staged`, which each process loads once."""
    with _LOAD_LOCK:
        return _load_cached_classifier(staged)


def unload_classifiers() -> None:
    """Release the classifiers that this process has loaded."""
    _load_cached_classifier.cache_clear()
