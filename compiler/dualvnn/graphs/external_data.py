"""ONNX external data: listing a network's weight files, and embedding them into a single file."""

import os
from collections.abc import Callable
from pathlib import Path, PurePath

import onnx
from google.protobuf.message import DecodeError, EncodeError

from dualvnn.errors import InputError
from dualvnn.graphs.structure import iterate_tensors

MAX_ONNX_BYTES = 2**31 - 1  # protobuf's message size limit


def list_weight_files(content: bytes, path: Path) -> tuple[str, ...]:
    """Return the weight files of the network at `path`, relative to its directory, or () if `content` is not ONNX."""
    if b"location" not in content:  # the key of every external tensor; this avoids parsing most networks
        return ()
    try:
        model = onnx.load_model_from_string(content)
    except DecodeError:
        return ()
    return tuple(sorted({_get_location(tensor, path) for tensor in _find_external_tensors(model)}))


def embed_weights(content: bytes, path: Path, read_file: Callable[[str], bytes]) -> bytes:
    """Return the ONNX `content` of `path` with its external tensors embedded.

    `read_file` takes a name from `list_weight_files`. onnx's loader is not used because it supports neither .gz files
    nor symbolic links, and benchmarks use both.
    """
    model = onnx.load_model_from_string(content)
    files = {location: read_file(location) for location in list_weight_files(content, path)}
    size_error = InputError(f"the weights of {path} exceed 2 GB, the limit of a single ONNX file.")
    total_bytes = len(content)
    for tensor in _find_external_tensors(model):
        location, entries = _get_location(tensor, path), {entry.key: entry.value for entry in tensor.external_data}
        data = files[location]
        try:
            offset = int(entries.get("offset", 0))
            length = int(entries.get("length", len(data) - offset))
        except ValueError:
            offset = length = -1
        if not 0 <= offset <= offset + length <= len(data):
            raise InputError(
                f"tensor '{tensor.name}' of {path} has offset {entries.get('offset', 0)} and length "
                f"{entries.get('length')} in {location}, which has {len(data):,} bytes. Get a whole copy of both files."
            )
        if (total_bytes := total_bytes + length) > MAX_ONNX_BYTES:
            raise size_error
        tensor.raw_data = data[offset : offset + length]
        tensor.data_location = tensor.DEFAULT
        tensor.ClearField("external_data")
    try:
        return bytes(model.SerializeToString())
    except EncodeError:
        raise size_error from None


def _find_external_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    sparse = [part for tensor in model.graph.sparse_initializer for part in (tensor.values, tensor.indices)]
    return [tensor for tensor in (*iterate_tensors(model), *sparse) if tensor.data_location == tensor.EXTERNAL]


def _get_location(tensor: onnx.TensorProto, path: Path) -> str:
    """Return the external location of `tensor`. Raises InputError if it is outside the directory of `path`."""
    location = os.fsdecode(next((entry.value for entry in tensor.external_data if entry.key == "location"), ""))
    normalised = PurePath(os.path.normpath(location))
    if normalised.is_absolute() or normalised.parts[:1] in ((), ("..",)):
        raise InputError(
            f"tensor '{tensor.name}' of {path} has the external location '{location}', and ONNX requires a path "
            "inside the network's directory. Export the network again."
        )
    return str(normalised)
