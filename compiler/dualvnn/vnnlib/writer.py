"""Rendering of robustness specs as VNN-LIB.

A spec asserts the negation of robustness: some other class scores at least as high as the true class.
"""

import math
from functools import lru_cache
from itertools import product

import numpy as np

from dualvnn.arrays import FloatArray
from dualvnn.options import VnnlibVersion
from dualvnn.templating import load_template

Shape = tuple[int, ...]


def render_spec(version: VnnlibVersion, bounds: FloatArray, label: int, input_shape: Shape, output_shape: Shape) -> str:
    """Return the text of a robustness spec for the true class `label`, in the VNN-LIB `version`.

    `bounds` has shape [2, n], where n is the product of `input_shape`, and is rounded outward to float32.
    """
    inputs, outputs = _format_indices(version, input_shape), _format_indices(version, output_shape)
    lower, upper = _format_decimals(round_outward(bounds))
    return load_template(f"vnnlib_{version}.j2").render(
        label=label,
        input_shape=input_shape,
        output_shape=output_shape,
        inputs=inputs,
        outputs=outputs,
        bounds=zip(inputs, lower, upper, strict=True),
        true_class=outputs[label],
        target_classes=outputs[:label] + outputs[label + 1 :],
    )


def estimate_spec_bytes(version: VnnlibVersion, input_shape: Shape, output_shape: Shape) -> int:
    """Return a slight overestimate of the size in bytes of the spec that `render_spec` returns."""
    index_length = len(_format_indices(version, input_shape)[-1])
    declaration_bytes = 24 + index_length if version == "1.0" else 0
    bytes_per_input = 2 * (40 + index_length) + declaration_bytes
    return bytes_per_input * math.prod(input_shape) + 70 * math.prod(output_shape) + 300


def round_outward(bounds: FloatArray) -> FloatArray:
    """Return the tightest float32 bounds that contain `bounds`, shape [2, n]."""
    rounded = bounds.astype(np.float32)
    outward_directions = np.array([[-np.inf], [np.inf]], np.float32)
    is_rounded_inward = np.stack([rounded[0] > bounds[0], rounded[1] < bounds[1]])
    return np.where(is_rounded_inward, np.nextafter(rounded, outward_directions), rounded)


def _format_decimals(values: FloatArray) -> list[list[str]]:
    """Format `values`, shape [2, n], as positional decimals with full float64 precision.

    A float32 value formatted this way parses to the same number as float32 and as float64.
    """
    unique_values, inverse_indices = np.unique(values.astype(float) + 0.0, return_inverse=True)
    texts = [np.format_float_positional(value, trim="0") for value in unique_values]
    rows: list[list[str]] = np.array(texts, object)[inverse_indices.reshape(values.shape)].tolist()
    return rows


@lru_cache(maxsize=8)
def _format_indices(version: VnnlibVersion, shape: Shape) -> list[str]:
    """Return the index text of each element in row-major order: "i,j" for VNN-LIB 2.0, a flat index for 1.0."""
    axes = shape if version == "2.0" else (math.prod(shape),)
    return [",".join(index) for index in product(*(map(str, range(size)) for size in axes))]
