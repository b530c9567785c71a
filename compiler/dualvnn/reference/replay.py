"""Replay of a witness: on the instance graph by the VNN-COMP rules, then on the source network."""

import math
from collections.abc import Callable
from typing import Annotated

import numpy as np
from pydantic import Field

from dualvnn.arrays import FloatArray
from dualvnn.errors import InputError
from dualvnn.files.records import JsonRecord
from dualvnn.graphs.network import Network
from dualvnn.graphs.runtime import SCORE_TOLERANCE
from dualvnn.input_format import InputFormat
from dualvnn.reference.blurs import stack_centered
from dualvnn.reference.model import ReferenceModel
from dualvnn.vnnlib.properties import VnnlibProperty

# Both are fractions of `Prediction.scale`. Their difference allows for float32 rounding and solver tolerances.
MARGIN_TOLERANCE = SCORE_TOLERANCE
ROBUST_MARGIN = 10 * MARGIN_TOLERANCE  # still exceeds MARGIN_TOLERANCE on another runtime or machine

INPUT_TOLERANCE = 1e-4  # set by the VNN-COMP rules
MAX_8BIT_VALUE = 255
_MAX_ROUNDING_ERROR = 0.5 + 1e-6  # grey levels
_MAX_REPLAYED_BLURS = 64


class Prediction(JsonRecord):
    """A network's predicted class and property margin at one input."""

    margin: float  # above 0 for a counterexample
    scale: float  # the largest output magnitude at this input and at reference inputs of the box
    predicted: int


class WitnessImageMetrics(JsonRecord):
    """The source network's predictions on a witness's perturbed image, before and after clipping and rounding.

    The image is computed by the reference model, not by the instance graph.
    """

    exact: Prediction
    kernel_sum: float
    # The remaining fields are None if the pixel range is not known.
    out_of_range: float | None = None  # the maximum distance of a pixel from the range, as a fraction of the range
    clipped: Prediction | None = None
    rounded: Prediction | None = None  # clipped, then rounded to 8 bits
    survives_clipping: bool | None = None
    survives_rounding: bool | None = None
    rounded_in_set: bool | None = None  # whether some image of the set rounds to that 8-bit image without clipping


class Replay(JsonRecord):
    """The result of evaluating a witness, both as reported and after clipping to the property's input box."""

    outside: float  # the maximum violation of an input bound
    given: Prediction | None  # at the witness as reported; None if `outside` exceeds INPUT_TOLERANCE
    inside: Prediction | None  # at the witness clipped to the box
    picture: WitnessImageMetrics | None = None  # at the clipped witness; None without a manifest
    # For a witness in a tile: the parameters of a real blur that is misclassified with the witness's noise, if found.
    real_blur: Annotated[str | None, Field(exclude_if=lambda description: description is None)] = None

    @property
    def accepted(self) -> bool:
        """Whether VNN-COMP accepts the witness: it is within INPUT_TOLERANCE of the box, with a margin of 0 or more."""
        return self.given is not None and self.given.margin >= 0


def compute_margin(logits: FloatArray, label: int) -> FloatArray:
    """Return the largest logit of any other class minus that of `label`, shape [...], for `logits` [..., classes].

    The margin is positive for a misclassified input.
    """
    return np.asarray(np.delete(logits, label, axis=-1).max(axis=-1) - logits[..., label])


def exceeds_margin_tolerance(prediction: Prediction | None) -> bool:
    """Return whether `prediction` exists and its margin exceeds MARGIN_TOLERANCE times its output scale."""
    return prediction is not None and prediction.margin > MARGIN_TOLERANCE * prediction.scale


def is_confirmed_counterexample(replay: Replay | None) -> bool:
    """Return whether the witness of `replay`, clipped to the input box, has a margin above the tolerance."""
    return replay is not None and exceeds_margin_tolerance(replay.inside)


def replay_witness(
    witness: FloatArray,
    vnnlib_property: VnnlibProperty,
    graph: Callable[[FloatArray], FloatArray],
    model: ReferenceModel | None,
) -> Replay:
    """Evaluate the flat input `witness` on `graph` against `vnnlib_property`, as reported and clipped to the box.

    Image metrics are included if `model` is not None. Raise InputError or GraphError if a network cannot be run.
    """
    clipped_witness = witness.clip(*vnnlib_property.box)
    scale = _measure_output_scale(clipped_witness, vnnlib_property.box, graph)
    inside = _evaluate_graph(clipped_witness, vnnlib_property, graph, 0, scale)
    return Replay(
        outside=vnnlib_property.compute_input_violation(witness),
        given=_evaluate_graph(witness, vnnlib_property, graph, INPUT_TOLERANCE, scale),
        inside=inside,
        picture=_compute_image_metrics(clipped_witness, vnnlib_property.box, model) if model and inside else None,
        real_blur=_find_real_blur(clipped_witness, model, scale) if model and inside and inside.margin > 0 else None,
    )


def quantise_to_8bit(source_input: FloatArray, input_format: InputFormat) -> FloatArray:
    """Return the flat `source_input` as integers from 0 to 255, shape [C, H, W], in the network's channel order."""
    return np.asarray(_to_8bit_scale(source_input, input_format).clip(0, MAX_8BIT_VALUE).round())


def postprocess_input(source_input: FloatArray, input_format: InputFormat, *, rounded: bool) -> FloatArray:
    """Return the flat `source_input` clipped to the pixel range and, if `rounded`, rounded to 8 bits."""
    assert input_format.pixel_max is not None
    pixel_values = (
        quantise_to_8bit(source_input, input_format)
        if rounded
        else _to_8bit_scale(source_input, input_format).clip(0, MAX_8BIT_VALUE)
    )
    return input_format.to_input_tensor(pixel_values * input_format.pixel_max / MAX_8BIT_VALUE)


def evaluate_source_network(network: Network, source_input: FloatArray, label: int) -> Prediction:
    """Return the prediction of `network` on the flat `source_input`, with the margin against the class `label`."""
    logits = network.compute_logits(source_input).astype(float)
    return _build_prediction(float(compute_margin(logits, label)), logits)


def _find_real_blur(s: FloatArray, model: ReferenceModel, reference_scale: float) -> str | None:
    """Return the parameters of a real blur of the tile that is a counterexample in place of the kernel of `s`.

    Only the sampled blurs nearest to that kernel are tried, so None does not show that the tile has none.
    """
    if not model.real_blurs:
        return None
    kernels = stack_centered([model.compute_kernel(s), *(blur.kernel for blur in model.real_blurs)])
    for index in np.linalg.norm(kernels[1:] - kernels[0], axis=(1, 2)).argsort()[:_MAX_REPLAYED_BLURS]:
        blur = model.real_blurs[int(index)]
        logits = model.network.compute_logits(model.compute_source_input(s, blur.kernel)).astype(float)
        margin = float(compute_margin(logits, model.instance.label))
        if math.isfinite(margin) and exceeds_margin_tolerance(_build_prediction(margin, logits, reference_scale)):
            return blur.description
    return None


def _measure_output_scale(point: FloatArray, box: FloatArray, graph: Callable[[FloatArray], FloatArray]) -> float:
    """Return the largest output magnitude at the centre of `box` and at its input nearest to zero.

    Outputs such as [0, logit] vanish on the decision boundary, where witnesses lie, so a witness alone does not show
    the scale of the rounding error. Unbounded inputs take their values from `point`.
    """
    lower, upper = np.where(np.isfinite(box), box, point)
    outputs = np.concatenate([graph((lower + upper) / 2), graph(np.zeros(len(point)).clip(lower, upper))])
    return float(abs(outputs[np.isfinite(outputs)]).max(initial=0))


def _evaluate_graph(
    x: FloatArray,
    vnnlib_property: VnnlibProperty,
    graph: Callable[[FloatArray], FloatArray],
    tolerance: float,
    reference_scale: float,
) -> Prediction | None:
    """Return the prediction of `graph` at `x`, or None if `x` violates the input bounds by more than `tolerance`."""
    if vnnlib_property.compute_input_violation(x) > tolerance:
        return None
    y = graph(x)
    if y.size != vnnlib_property.output_count or not np.isfinite(y).all():
        raise InputError(f"the network does not give the spec's {vnnlib_property.output_count} finite outputs")
    margin = vnnlib_property.compute_margin(x, y, tolerance)
    return _build_prediction(margin, y, reference_scale) if math.isfinite(margin) else None


def _build_prediction(margin: float, y: FloatArray, reference_scale: float = 0) -> Prediction:
    return Prediction(margin=float(margin), scale=max(reference_scale, float(abs(y).max())), predicted=int(y.argmax()))


def _compute_image_metrics(s: FloatArray, box: FloatArray, model: ReferenceModel) -> WitnessImageMetrics:
    """Return the image metrics of the flat instance input `s`, which is within `box`, shape [2, inputs]."""
    input_format, network, label = model.input_format, model.network, model.instance.label
    source_input = model.compute_source_input(s)
    exact, kernel_sum = evaluate_source_network(network, source_input, label), float(model.compute_kernel(s).sum())
    if input_format.pixel_max is None:
        return WitnessImageMetrics(exact=exact, kernel_sum=kernel_sum)

    pixel_values, quantised = _to_8bit_scale(source_input, input_format), quantise_to_8bit(source_input, input_format)
    clipped, rounded = (
        evaluate_source_network(network, postprocess_input(source_input, input_format, rounded=is_rounded), label)
        for is_rounded in (False, True)
    )
    # With the generator variables fixed, each pixel varies independently between its two noise bounds.
    q = model.instance.variables.generator_count
    min_values, max_values = (
        _to_8bit_scale(model.compute_source_input(np.concatenate([s[:q], bound[q:]])), input_format) for bound in box
    )
    return WitnessImageMetrics(
        exact=exact,
        kernel_sum=kernel_sum,
        out_of_range=float(abs(pixel_values - pixel_values.clip(0, MAX_8BIT_VALUE)).max() / MAX_8BIT_VALUE),
        clipped=clipped,
        rounded=rounded,
        survives_clipping=clipped.margin > 0,
        survives_rounding=rounded.margin > 0,
        rounded_in_set=bool(
            ((min_values - _MAX_ROUNDING_ERROR <= quantised) & (quantised <= max_values + _MAX_ROUNDING_ERROR)).all()
        ),
    )


def _to_8bit_scale(source_input: FloatArray, input_format: InputFormat) -> FloatArray:
    """Convert the flat `source_input` to unclipped, unrounded pixel values on a 0 to 255 scale, shape [C, H, W]."""
    assert input_format.pixel_max is not None
    return input_format.to_pixels(source_input) * MAX_8BIT_VALUE / input_format.pixel_max
