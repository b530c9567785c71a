"""Encodings: the ONNX graphs that prepend L(s) = s W + X to a network N.

For q generators, d network inputs and n variables in s, the encodings are:

plain   s -> N                                             noise only: s is the image itself
dense   s -> Gemm -> Reshape -> N                          (q + d) d weights
fused   s -> Gemm -> [Relu -> Reshape] -> rest of N        W multiplied into N's leading affine layers
split   s -> Flatten -+-> Gemm (selects z) -> Gemm (W_C, X) ----------+-> Add -> Reshape -> N      about 2 q d weights
                      +-> Reshape -> 1x1 Conv (selects r) -> Flatten -+

If N starts with a Conv and a Relu, that Conv is applied to both branches of split, and the Add follows it.

In dense and split, clipping is inserted between the flat image x and the Reshape. Each Conv has a Reshape and Flatten:

clip    x -> 1x1 Conv (x, x) -> Add (-lo, -hi) -> Relu -> 1x1 Conv (1, -1) -> Add lo
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from dualvnn.arrays import FloatArray
from dualvnn.errors import InputError
from dualvnn.graphs.external_data import MAX_ONNX_BYTES
from dualvnn.graphs.network import Network
from dualvnn.graphs.prefix import Chunks, PrefixBuilder
from dualvnn.graphs.prepared_network import PreparedNetwork
from dualvnn.options import EncodingChoice
from dualvnn.perturbations.affine_set import AffineSet

EncodingName = Literal["plain", "dense", "split", "fused"]

_MAX_ENCODING_BYTES = MAX_ONNX_BYTES - 2**16


@dataclass(frozen=True)
class Encoding:
    """An encoding for one network, applicable to any affine set with the same generator count and use of noise."""

    name: EncodingName
    input_shape: tuple[int, ...]
    size_bytes: int  # the ONNX file size, excluding the prefix's node definitions
    build_model: Callable[[AffineSet], Chunks]
    image_tensor: str | tuple[str, str] | None = None  # the tensor that equals L(s), or two that sum to it
    padding: int = 0  # the number of variables fixed to 0, between the generator and noise variables

    def compute_input_bounds(self, affine_set: AffineSet) -> FloatArray:
        """Return the lower and upper bounds of s for `affine_set`, shape [2, n]."""
        noise_bounds = np.zeros((2, 0)) if affine_set.noise_bounds is None else affine_set.noise_bounds
        if self.name == "plain":
            return np.asarray(affine_set.clean_input + noise_bounds)
        return np.hstack([affine_set.bounds, np.zeros((2, self.padding)), noise_bounds])


def select_encoding(
    choice: EncodingChoice, prepared: PreparedNetwork, q: int, *, noise: bool, clip: bool = False
) -> Encoding:
    """Return the encoding that `choice` selects for `prepared` and `q` generators.

    `noise` and `clip` state whether the perturbation has noise and clipping. Raises InputError if the encoding does not
    apply to the network or exceeds the ONNX file size limit.
    """
    if q == 0:
        return _make_plain_encoding(prepared)
    # `auto` fuses only fully connected layers, even without noise. After a fused convolution, alpha-beta-CROWN and
    # NeuralSAT must expand their bounds from patches to matrices, and they branch several times slower.
    fusion_error = (
        None if choice in ("dense", "split") else _get_fusion_error(prepared, noise=noise or choice == "auto")
    )
    fusion_error = "clipping must be applied before its first layers" if clip else fusion_error
    if choice == "fused" and fusion_error:
        raise InputError(
            f"the fused encoding does not apply to {prepared.network.file.name}: {fusion_error}. Use --encoding auto."
        )
    make_split_encoding = partial(_make_split_encoding, clip=clip)
    factories: dict[str, list[Callable[[PreparedNetwork, int, bool], Encoding]]] = {
        "dense": [_make_dense_encoding],
        "split": [make_split_encoding],
        "fused": [_make_fused_encoding],
        "auto": [make_split_encoding] if fusion_error else [_make_fused_encoding, make_split_encoding],
    }
    for make_encoding in factories[choice]:
        encoding = make_encoding(prepared, q, noise)
        encoding = replace(
            encoding, size_bytes=encoding.size_bytes + 3 * 4 * math.prod(prepared.network.input_shape) * clip
        )
        if encoding.size_bytes < _MAX_ENCODING_BYTES:
            return encoding
    raise _make_size_error(
        encoding.name,
        prepared.network,
        encoding.size_bytes,
        splittable=noise and make_encoding is not make_split_encoding,
    )


def validate_dense_size(choice: EncodingChoice, network: Network, q: int, *, noise: bool) -> None:
    """Raise InputError if `choice` is "dense" and that encoding of `q` generators exceeds the ONNX file size limit.

    Only the input size is needed, so this can run before a large network is simplified or more images are read.
    """
    d = math.prod(network.input_shape)
    if choice == "dense" and q and (size_bytes := _compute_gemm_bytes(q + d * noise, d)) >= _MAX_ENCODING_BYTES:
        raise _make_size_error("dense", network, size_bytes, splittable=noise)


def _compute_gemm_bytes(input_count: int, output_count: int) -> int:
    return 4 * (input_count + 1) * output_count


def _make_size_error(name: EncodingName, network: Network, size_bytes: int, *, splittable: bool) -> InputError:
    hint = "Use --encoding split." if splittable else "Use a smaller kernel."
    return InputError(
        f"the {name} encoding of {network.file.name} would take {size_bytes / 1e9:,.1f} GB, "
        f"and the ONNX file size limit is 2 GB. {hint}"
    )


def _get_fusion_error(prepared: PreparedNetwork, *, noise: bool) -> str | None:
    """Return the reason why the fused encoding does not apply to `prepared`, or None if it applies."""
    if prepared.discontinuous_ops:
        operator = prepared.discontinuous_ops[0]
        return f"it has a discontinuous operator ({operator}), whose result depends on rounding that fusing changes"
    if prepared.affine_layers is None:
        return "it does not start with a chain of affine layers"
    if noise and not prepared.affine_layers.is_fully_connected:
        return "its first layers are not fully connected, so with noise their matrix would be too large"
    return None


def _make_plain_encoding(prepared: PreparedNetwork) -> Encoding:
    chunks = prepared.standalone_model
    return Encoding("plain", prepared.input_shape, sum(map(len, chunks)), lambda _: chunks)


def _make_dense_encoding(prepared: PreparedNetwork, q: int, noise: bool) -> Encoding:
    subgraph, d = prepared.image_subgraph, math.prod(prepared.network.input_shape)
    n = q + d * noise

    def build_model(affine_set: AffineSet) -> Chunks:
        weights = np.zeros((d, n), np.float32)
        weights[:, :q] = affine_set.generators.T
        np.fill_diagonal(weights[:, q:], 1)
        prefix = prepared.create_prefix(n)
        _add_clipping(
            prefix, prefix.add_gemm(prefix.input_name, weights, affine_set.clean_input), affine_set.clip_bounds
        )
        return prepared.serialize_model(prefix, subgraph)

    return Encoding(
        "dense", (1, n), len(subgraph.content) + _compute_gemm_bytes(n, d), build_model, subgraph.input_names[0]
    )


def _make_fused_encoding(prepared: PreparedNetwork, q: int, noise: bool) -> Encoding:
    subgraph, affine_layers = prepared.post_affine_subgraph, prepared.affine_layers
    assert affine_layers is not None
    noise_rows = [affine_layers.matrix] if noise else []
    n = q + math.prod(prepared.network.input_shape) * noise

    def build_model(affine_set: AffineSet) -> Chunks:
        prefix = prepared.create_prefix(n)
        prefix.add_gemm(
            prefix.input_name,
            np.vstack([affine_layers.apply_linear_part(affine_set.generators), *noise_rows]).T,
            affine_layers.runner(affine_set.clean_input),
        )
        return prepared.serialize_model(prefix, subgraph)

    return Encoding(
        "fused",
        (1, n),
        len(subgraph.content) + _compute_gemm_bytes(n, math.prod(affine_layers.output_shape)),
        build_model,
    )


def _make_split_encoding(prepared: PreparedNetwork, q: int, noise: bool, *, clip: bool) -> Encoding:
    if not noise:
        return _make_dense_encoding(prepared, q, noise)
    # Venus supports two branches only if they start at one node (the Flatten) and join directly before a Relu.
    adds_after_conv = (
        not clip
        and not prepared.discontinuous_ops
        and prepared.affine_layers is not None
        and prepared.affine_layers.is_rectified_conv
    )
    subgraph = prepared.two_input_subgraph if adds_after_conv else prepared.image_subgraph
    d = math.prod(prepared.network.input_shape)
    row_length = _select_row_length(q, d)
    kernel_row_count, noise_row_count = math.ceil(q / row_length), d // row_length
    row_count = kernel_row_count + noise_row_count
    n = row_count * row_length

    def build_model(affine_set: AffineSet) -> Chunks:
        prefix = prepared.create_prefix(n)
        s = prefix.add_node("Flatten", prefix.input_name, axis=1)
        z = prefix.add_gemm(s, np.eye(q, n, dtype=np.float32), np.zeros(q))
        blurred = prefix.add_gemm(z, affine_set.generators.T, affine_set.clean_input)
        r = prefix.add_pointwise_conv(
            s, np.eye(noise_row_count, row_count, kernel_row_count, np.float32), _get_row_shape(row_length)
        )
        if not adds_after_conv:
            _add_clipping(prefix, prefix.add_node("Add", blurred, r), affine_set.clip_bounds)
        return prepared.serialize_model(prefix, subgraph)

    size_bytes = len(subgraph.content) + 4 * (q * n + (q + 1) * d + row_count * noise_row_count)
    image_tensor = (subgraph.input_names[0], subgraph.input_names[1]) if adds_after_conv else subgraph.input_names[0]
    return Encoding("split", (1, n), size_bytes, build_model, image_tensor, padding=n - q - d)


def _add_clipping(prefix: PrefixBuilder, x: str, clip_bounds: FloatArray | None) -> None:
    """Append lo + relu(x - lo) - relu(x - hi) to `prefix`, unless `clip_bounds` (lo and hi, shape [2, d]) is None.

    The nodes form one sequence of flat tensors. Two branches would be incorrect in Marabou, whose Python reader adds
    constants in place, so that `x` would receive both. alpha-beta-CROWN crashes if the Add and the Relu have the shape
    of the Convs.
    """
    if clip_bounds is None:
        return
    clip_bounds, d = clip_bounds.astype(np.float32), clip_bounds.shape[1]
    duplicated = prefix.add_pointwise_conv(x, np.ones((2, 1)), (d, 1))
    excess = prefix.add_node("Relu", prefix.add_node("Add", duplicated, -clip_bounds.reshape(1, -1)))
    prefix.add_node("Add", prefix.add_pointwise_conv(excess, np.array([[1.0, -1.0]]), (d, 1)), clip_bounds[:1])


def _select_row_length(q: int, d: int) -> int:
    """Return the divisor of `d` that minimises the overhead of the split encoding with `q` generators.

    Long rows need many padding variables, and short rows need a large Conv.
    """
    divisors = [divisor for pair in _list_factor_pairs(d) for divisor in pair]
    return min(divisors, key=lambda divisor: ((d // divisor) ** 2 + (-q % divisor) * (q + 8), divisor))


def _get_row_shape(row_length: int) -> tuple[int, int]:
    """Return the factor pair of `row_length` that is closest to square.

    Venus removes each axis of length 1 from a Reshape, and then cannot parse the Conv that follows.
    """
    return _list_factor_pairs(row_length)[-1]


def _list_factor_pairs(number: int) -> list[tuple[int, int]]:
    return [(number // factor, factor) for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
