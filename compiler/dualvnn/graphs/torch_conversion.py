"""Convert an ONNX classifier to a batched torch function with onnx2pytorch. Requires the `attack` extra."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import onnx
import torch

from dualvnn.arrays import FloatArray
from dualvnn.errors import format_exception_line
from dualvnn.graphs.canonicalisation import DISCONTINUOUS_OPS
from dualvnn.graphs.runtime import SCORE_TOLERANCE, GraphError, OnnxRunner, SerializedModel, compute_relative_error
from dualvnn.graphs.structure import get_operator_types

Tensor = Any  # torch is an optional dependency, so its types may be unavailable
_TORCHVISION_NAMES = ("decode_image", "ImageReadMode", "deform_conv2d", "roi_align", "roi_pool")


@contextlib.contextmanager
def _substitute_torchvision() -> Iterator[None]:
    """Replace torchvision with placeholders in the block, unless it is loaded, and suppress ImportError.

    torchvision takes as long to import as torch, and onnx2pytorch needs it only for object detection operators.
    """
    module_names = () if "torchvision" in sys.modules else ("torchvision", "torchvision.io", "torchvision.ops")
    for name in module_names:
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(dict.fromkeys(_TORCHVISION_NAMES))
    try:
        with contextlib.suppress(ImportError):
            yield
    finally:
        for name in module_names:
            del sys.modules[name]


with _substitute_torchvision():
    import onnx2pytorch
import onnx2pytorch  # noqa: E402 - with the real torchvision, if a later release needs other names from it


class TorchNetwork:
    """A differentiable function from [batch, inputs] to [batch, outputs], on `device`."""

    def __init__(self, model: onnx.ModelProto, input_shape: tuple[int, ...], device: str) -> None:
        self.device, self._input_shape = device, input_shape
        # The conversion initialises layers randomly before it loads their weights, so the RNG state is restored.
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            self._module = onnx2pytorch.ConvertModel(model, experimental=True).eval().requires_grad_(False).to(device)

    def __call__(self, inputs: Tensor) -> Tensor:
        # onnx2pytorch's Slice uses deprecated indexing. TF32 would exceed the tolerance against onnxruntime.
        with warnings.catch_warnings(action="ignore"), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            # The graph fixes a batch size of 1, as in the operands of Reshape, so vmap adds the batch dimension.
            return torch.vmap(self._run_single_input)(inputs)

    def _run_single_input(self, flat_input: Tensor) -> Tensor:
        return self._module(flat_input.reshape(self._input_shape)).flatten()


def load_torch_network(path: Path, test_inputs: FloatArray, device: str = "cpu") -> TorchNetwork:
    """Return the ONNX file at `path` as a torch function on `device`, or on the CPU if this torch has no CUDA.

    Raises GraphError if it has a discontinuous operator, cannot be converted, or differs from onnxruntime on
    `test_inputs`, shape [n, inputs].
    """
    model = onnx.load_model_from_string(content := path.read_bytes())
    runner = OnnxRunner(SerializedModel(content, path.parent))
    if discontinuous_operators := sorted(get_operator_types(model) & DISCONTINUOUS_OPS):
        raise GraphError(f"it has no gradient for {', '.join(discontinuous_operators)}")
    try:
        network = TorchNetwork(
            model, runner.input_shape, device if device == "cpu" or torch.cuda.is_available() else "cpu"
        )
        inputs = torch.tensor(test_inputs, dtype=torch.float32, device=network.device, requires_grad=True)
        outputs = network(inputs)
        torch.autograd.grad(outputs.sum(), inputs)  # raises for an operator without a backward pass
    except Exception as error:  # onnx2pytorch's errors share no base class
        raise GraphError(f"torch cannot run it: {format_exception_line(error)[:200]}") from None
    expected_outputs = np.stack([runner(test_input) for test_input in test_inputs])
    relative_error = compute_relative_error(outputs.numpy(force=True), expected_outputs)
    if relative_error > SCORE_TOLERANCE:
        raise GraphError(f"torch and onnxruntime differ on it by {relative_error:.2g}")
    return network
