"""Checks that an instance matches its manifest entry: the label, the input bounds, and M(s) = N(L(s)).

M is the compiled network, N is the source network, and L maps an instance input s to an input of N. Each check yields
one message for each discrepancy.
"""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dualvnn.arrays import FloatArray
from dualvnn.graphs.runtime import SCORE_TOLERANCE, OnnxRunner, compute_relative_error
from dualvnn.hashing import compute_digest, create_seeded_rng
from dualvnn.input_format import InputFormat
from dualvnn.reference.model import ReferenceModel
from dualvnn.vnnlib.robustness import Spec

IMAGE_TOLERANCE = 1e-5
_ROUNDING_TOLERANCE = 2.0**-22  # two float32 ULPs
_MIN_SCALE_RATIO = 0.1  # a fraction of the median logit magnitude on random images
_COMPARISON_PATTERN = re.compile(r"\(and \(>= (Y[^\s()]++) (Y[^\s()]++)\)\)")


@dataclass
class ErrorStatistics:
    """The maximum relative errors over all compared points, and the number of those points."""

    max_score_error: float = 0.0
    max_image_error: float | None = None
    point_count: int = 0

    def merge_statistics(self, other: ErrorStatistics) -> None:
        """Add the points of `other`."""
        self.max_score_error = max(self.max_score_error, other.max_score_error)
        if other.max_image_error is not None:
            self.max_image_error = max(self.max_image_error or 0, other.max_image_error)
        self.point_count += other.point_count


class SourceReference:
    """The source network's outputs, and an error metric that is invariant to the scale of the logits.

    Where all logits cancel to nearly 0, their rounding error does not. Each tensor therefore has a minimum scale,
    measured on random images.
    """

    def __init__(self, runner: OnnxRunner, input_format: InputFormat) -> None:
        self.compute_tensors = runner.compute_outputs
        images = create_seeded_rng("reference").random_sample((3, *input_format.shape)) * (input_format.pixel_max or 1)
        magnitudes = [
            [abs(tensor).max() for tensor in runner.compute_outputs(input_format.to_input_tensor(image))]
            for image in images
        ]
        self._min_scales = _MIN_SCALE_RATIO * np.median(np.nan_to_num(np.array(magnitudes, float), posinf=0), axis=0)

    def measure_error(self, actual: list[FloatArray], expected: list[FloatArray]) -> float:
        """Return the maximum relative error between corresponding tensors of `actual` and `expected`."""
        return max(map(compute_relative_error, actual, expected, self._min_scales.tolist(), strict=False))


def check_label(model: ReferenceModel, predicted: int, spec: Spec, text: str) -> Iterator[str]:
    """Yield a message if the manifest or `spec` has another label than `predicted`, the clean image's class.

    Also yield one if the output condition in `text`, the spec's source, is not misclassification of that class.
    """
    if not predicted == model.instance.label == spec.label:
        yield (
            f"the source network predicts class {predicted} for the clean image, the manifest has "
            f"{model.instance.label}, and the spec has {'no single class' if spec.label is None else spec.label}"
        )
    elif not _is_misclassification_condition(text, predicted, spec.output_count):
        yield f"the spec does not compare class {predicted} with each other class once, in one disjunction"


def _is_misclassification_condition(text: str, label: int, class_count: int) -> bool:
    """Return whether the spec `text` has one disjunction, with Y_j >= Y_label once for each other class j."""
    text = re.sub(";.*", "", text)
    comparisons = _COMPARISON_PATTERN.findall(text)
    class_indices = {
        name: index
        for index, name in enumerate(sorted({name for pair in comparisons for name in pair}, key=_parse_indices))
    }
    pairs = sorted((class_indices[target_class], class_indices[true_class]) for target_class, true_class in comparisons)
    expected_pairs = [(target_class, label) for target_class in range(class_count) if target_class != label]
    return pairs == expected_pairs and text.count("(and") == len(expected_pairs) and text.count("(or") == 1


def _parse_indices(name: str) -> list[int]:
    return [int(index) for index in re.findall(r"\d+", name)]


def check_input_bounds(model: ReferenceModel, spec: Spec, seed: object) -> Iterator[str]:
    """Yield a message if the input bounds of `spec` differ from those that `model` computes from the manifest.

    The bounds may be rounded outward to float32. `seed` is the recipe's seed, which determines the noise mask.
    """
    layout, perturbation, input_format = model.instance.variables, model.instance.perturbation, model.input_format
    actual = np.stack([spec.lower, spec.upper])
    generator_bounds, kernel_count = model.compute_generator_bounds(), len(model.box.variables)
    counts = (
        kernel_count,
        generator_bounds.shape[1] - kernel_count,
        input_format.element_count if perturbation.noise else 0,
    )
    manifest_counts = (layout.kernel, layout.degradations, layout.noise)
    if counts != manifest_counts or actual.shape[1] != layout.input_count:
        yield f"the spec has {actual.shape[1]:,} inputs, which is not what the manifest describes"
        return
    expected = np.zeros_like(actual)
    expected[:, layout.generator_slice] = generator_bounds
    excludes_zero = ((expected[0] > 0) | (expected[1] < 0)).any()
    center = expected.mean(axis=0) if excludes_zero else 0
    expected += (model.instance.scale - 1) * (expected - center)
    if perturbation.noise:
        noise = actual[:, layout.noise_slice]
        free_mask = noise[0] < noise[1]
        if free_mask.sum() != (expected_count := round((perturbation.coverage or 0) * input_format.element_count)):
            yield (
                f"{free_mask.sum():,} inputs have noise, "
                f"and coverage {perturbation.coverage} requires {expected_count:,}"
            )
            return
        mask = compute_noise_mask(seed, model.pixels, perturbation.coverage or 0)
        if (unexpected := np.flatnonzero(free_mask & ~mask) + layout.noise_slice.start).size:
            yield (
                f"the noise mask is not the one that seed {seed} and coverage {perturbation.coverage} select: "
                f"it differs in {unexpected.size:,} of its {expected_count:,} inputs, "
                f"and input {unexpected[0]} must have no noise"
            )
            return
        expected[:, layout.noise_slice] = _compute_noise_bounds(model, mask)
    outward_tolerance = _ROUNDING_TOLERANCE * abs(expected) + 1e-12
    inward_error = (actual - expected) * [[1], [-1]]
    mismatches = np.argwhere((inward_error > 1e-12 * (1 + abs(expected))) | (inward_error < -outward_tolerance))
    if len(mismatches):
        side, index = mismatches[0]
        bound = ("lower", "upper")[side]
        yield f"the {bound} bound of input {index} is {actual[side, index]:.9g}, not {expected[side, index]:.9g}"


def _compute_noise_bounds(model: ReferenceModel, free_mask: np.ndarray) -> FloatArray:
    """Return the expected bounds of the noise variables, shape [2, d], with noise only where `free_mask` is set."""
    input_format = model.input_format
    unit = 1.0 if input_format.raw else (input_format.pixel_max or 1) / np.reshape(input_format.std, (-1, 1, 1))
    radius = (
        input_format.flatten_images(np.full(input_format.shape, model.instance.perturbation.noise) * unit) * free_mask
    )
    box: FloatArray = np.stack([-radius, radius]) * model.instance.scale
    if model.instance.encoding != "plain":
        return box
    clean_input = input_format.to_input_tensor(model.pixels)
    if input_format.raw:
        return np.asarray(clean_input + box)
    min_input, max_input = input_format.compute_input_range()
    return np.asarray(
        np.clip(clean_input + box, np.minimum(min_input, clean_input), np.maximum(max_input, clean_input))
    )


def check_equivalence(
    model: ReferenceModel,
    spec: Spec,
    compiled: OnnxRunner,
    lower_outputs: list[FloatArray],
    source: SourceReference,
    statistics: ErrorStatistics,
) -> Iterator[str]:
    """Yield a message for the first test point s at which M(s) differs from N(L(s)), and update `statistics`.

    Both `compiled` and `source` return the scores, then any logits. `compiled` then returns the tensors that sum to its
    perturbed image, if the graph has any. `lower_outputs` is its result at the lower corner, the first point.
    """
    is_clipped, part_count = model.instance.perturbation.clip, len(model.instance.image_tensor_names)
    descriptions, points = zip(*_sample_test_points(model, spec), strict=True)
    # Each stage runs on all points in turn, so that its weights stay in the CPU's cache.
    actual_outputs = [list(lower_outputs), *map(compiled.compute_outputs, points[1:])]
    images = list(map(model.compute_source_input, points))
    expected_outputs = list(map(source.compute_tensors, images))
    for description, s, image, actual, expected in zip(
        descriptions, points, images, actual_outputs, expected_outputs, strict=True
    ):
        if part_count:
            graph_image = np.sum([actual.pop() for _ in range(part_count)], axis=0)
            error = compute_relative_error(graph_image, image, min_scale=1)
            if is_clipped:
                # The rounding error is proportional to the magnitude of the image before clipping.
                error /= max(1, float(abs(model.compute_unclipped_input(s)).max() / abs(image).max(initial=1)))
            statistics.max_image_error = max(statistics.max_image_error or 0, error)
            if error > IMAGE_TOLERANCE:
                yield f"at {description}, its image differs from SciPy's by {error:.2g}"
                return
        if not np.isfinite(expected[0]).all() and _is_outside_box(s, spec):
            continue  # the network need not be defined there, as with Sqrt or Log
        error = source.measure_error(actual, expected)
        if error > SCORE_TOLERANCE and part_count == 1:
            # A discontinuous operator such as Sign amplifies rounding errors. The graph's image is within
            # tolerance, so compare the scores on that image.
            error = source.measure_error(actual, source.compute_tensors(graph_image))
        elif SCORE_TOLERANCE < error < np.inf:
            # No tensor contains the complete image, so the first layer's rounding differs from the source's.
            error = max(error - _estimate_rounding_error(source, image, expected), 0)
        statistics.max_score_error, statistics.point_count = (
            max(statistics.max_score_error, error),
            statistics.point_count + 1,
        )
        if error > SCORE_TOLERANCE:
            yield f"at {description}, its scores differ from the source network's on SciPy's image by {error:.2g}"
            return


def _is_outside_box(s: FloatArray, spec: Spec) -> bool:
    return bool(((s < spec.lower.astype(np.float32)) | (s > spec.upper.astype(np.float32))).any())


def _estimate_rounding_error(source: SourceReference, image: FloatArray, expected: list[FloatArray]) -> float:
    """Return the maximum relative change from `expected` when each value of `image` changes by a few float32 ULPs."""
    rng = create_seeded_rng("rounding")
    perturbed_images = (image * (1 + 4 * _ROUNDING_TOLERANCE * rng.uniform(-1, 1, image.shape)) for _ in range(16))
    errors = (source.measure_error(source.compute_tensors(perturbed), expected) for perturbed in perturbed_images)
    return max((error for error in errors if error < np.inf), default=0)


def _sample_test_points(model: ReferenceModel, spec: Spec) -> Iterator[tuple[str, FloatArray]]:
    """Return (description, flat float32 input) pairs: corners, interior points and points far outside the box."""
    # A Generator is several times cheaper to seed and to sample than the RandomState of `create_seeded_rng`.
    rng, lower, upper = np.random.default_rng(int(compute_digest(model.instance.name), 16)), spec.lower, spec.upper
    points: list[tuple[str, FloatArray]] = [("the lower corner", lower), ("the upper corner", upper)]
    for _ in range(2):
        points.append(("a random corner", np.where(rng.random(lower.size) < 0.5, lower, upper)))
        points.append(("a point inside", lower + rng.random(lower.size) * (upper - lower)))
    layout = model.instance.variables

    def replace_variables(indices: slice, values: FloatArray) -> FloatArray:
        point = upper.astype(float)
        point[indices] = values
        return point

    if layout.kernel:
        # Test outside the box too: in a small box, the error of an incorrect generator is within tolerance.
        kernel = rng.normal(0, 0.5 / layout.kernel**0.5, layout.kernel)
        points.append(("a large kernel", replace_variables(layout.kernel_slice, kernel)))
    if layout.degradations:
        degradations = rng.normal(0, 0.5, layout.degradations)
        points.append(("large degradations", replace_variables(layout.degradation_slice, degradations)))
    if layout.noise and model.instance.encoding != "plain":
        radius = 0.1 * abs(model.input_format.to_input_tensor(model.pixels)).max(initial=1)
        noise = rng.uniform(-radius, radius, layout.noise)
        points.append(("large noise", replace_variables(layout.noise_slice, noise)))
    if model.instance.perturbation.clip:
        large_values = rng.uniform(1, 2, layout.generator_count)
        for sign in (1, -1):
            points.append(
                ("a point that needs clipping", replace_variables(layout.generator_slice, sign * large_values))
            )
    return ((description, point.astype(np.float32)) for description, point in points)


def compute_noise_mask(seed: object, pixels: FloatArray, coverage: float) -> np.ndarray:
    """Return whether each input has noise, shape [d], in the network's flat order.

    `pixels` is the clean image, shape [C, H, W]. This implements the formula in docs/maths.md and shares no code with
    the compiler.
    """
    if coverage == 1:
        return np.ones(pixels.size, bool)
    image_key = _hash_parts(str(seed).encode(), str(pixels.shape).encode() + pixels.astype("<f8").tobytes())
    state = np.frombuffer(_hash_parts(b"mask", image_key.hex().encode()), "<u4")
    ranks = np.random.RandomState(state).permutation(pixels.size).argsort()
    return np.asarray(ranks < round(coverage * pixels.size))


def _hash_parts(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()
