"""The search for the weakest real blur that changes the prediction: scans of kernels, and an attack on the noise."""

import math
from collections.abc import Callable
from itertools import groupby

import numpy as np

from dualvnn.arrays import FloatArray
from dualvnn.certification.blurred_images import COUNTEREXAMPLE_MARGIN, BlurPoint, BlurredImage
from dualvnn.perturbations.blurs.ranges import Blur, BlurRange

# Takes blurred inputs, shape [n, d], and returns adversarial noise for each.
type NoiseAttack = Callable[[FloatArray], FloatArray]

_MIN_ROUNDED_AMOUNT = 1e-9
_SCAN_AMOUNT_COUNT = 16
_SCAN_ARC_STEP = 0.2  # pixels that the end of a motion path moves between two scanned angles
_MAX_SCAN_ANGLE_COUNT = 90
_ASCENT_ROUND_COUNT, _MIN_ASCENT_MARGIN = 5, -0.02
_ZOOM_ROUND_COUNT, _ZOOM_FACTOR = 4, 8
_ATTACK_FRACTIONS = (0, 0.3, 0.55, 0.75, 0.87, 0.95, 1)  # of the largest amount that is not yet falsified
_ATTACK_ROUND_COUNT, _ATTACK_BATCH_SIZE = 3, 14


def scan_blur(image: BlurredImage, blur: Blur) -> BlurPoint | None:
    """Return the weakest counterexample without noise on a grid over `blur`, or None."""
    if blur.is_finite:
        return evaluate_kernel_stack(image, blur)[1]
    amounts = np.linspace(0, blur.max_amount, _SCAN_AMOUNT_COUNT + 1)[1:]
    worst_margin, worst_point = -math.inf, BlurPoint(0)
    for amount_group in np.split(_round_amounts(blur, amounts), 4):
        points = [point for amount in amount_group for point in _list_angle_points(blur, amount)]
        margins = image.compute_point_margins(blur, points)
        if counterexample := _select_weakest_counterexample(image, blur, points, margins):
            return _minimise_counterexample(image, blur, counterexample)
        if margins.max() > worst_margin:
            worst_margin, worst_point = float(margins.max()), points[margins.argmax()]
    return search_from_points(image, blur, [worst_point])


def search_from_points(image: BlurredImage, blur: Blur, points: list[BlurPoint]) -> BlurPoint | None:
    """Return a minimised counterexample from `points`, or from a local ascent that starts at their worst, or None.

    The ascent varies the kernel and keeps the noise. It leaves a region whose margins are too near 0 to count.
    """
    amount_step = blur.max_amount / _SCAN_AMOUNT_COUNT
    for _ in range(_ASCENT_ROUND_COUNT):
        margins = image.compute_point_margins(blur, points)
        if counterexample := _select_weakest_counterexample(image, blur, points, margins):
            return _minimise_counterexample(image, blur, counterexample)
        if blur.is_finite or margins.max() < _MIN_ASCENT_MARGIN:
            break
        worst = points[margins.argmax()]
        amounts = worst.amount + amount_step * np.array([-1, 0, 1])
        points = _list_neighbours(blur, worst, amounts, math.degrees(amount_step / (worst.amount or 1)))
        amount_step /= 2
    return None


def evaluate_kernel_stack(image: BlurredImage, blur: Blur) -> tuple[int, BlurPoint | None]:
    """Run the source network on each kernel of the finite `blur`, without noise, up to the first counterexample.

    Return the number of leading kernels that keep the label by a clear margin, and that counterexample or None.
    """
    proved_count = 0
    for index in range(int(blur.max_amount) + 1):
        (blurred_input,) = image.compute_inputs(blur, [BlurPoint(index)])
        margin = image.replay_input(blurred_input)
        if margin > COUNTEREXAMPLE_MARGIN and image.is_counterexample(blurred_input):
            return proved_count, BlurPoint(index)
        if proved_count == index and margin < -COUNTEREXAMPLE_MARGIN:
            proved_count += 1
    return proved_count, None


def attack_blur(image: BlurredImage, blur: Blur, max_amount: float, attack: NoiseAttack) -> BlurPoint | None:
    """Return the weakest counterexample that `attack` finds at the worst kernels up to `max_amount`, or None."""
    weakest = None
    for _ in range(_ATTACK_ROUND_COUNT):
        if blur.is_finite:
            groups = [[BlurPoint(index) for index in range(int(max_amount) + 1)]]
        else:
            amounts = np.unique(_round_amounts(blur, max_amount * np.array(_ATTACK_FRACTIONS)))
            groups = [_list_angle_points(blur, amount, arc_step=2 * _SCAN_ARC_STEP) for amount in amounts.tolist()]
        count = _ATTACK_BATCH_SIZE // len(groups)
        candidates = [point for group in groups for point in select_worst_points(image, blur, group, count)]
        counterexample = attack_points(image, blur, candidates, attack)
        if counterexample is None or (weakest and counterexample.amount >= weakest.amount):
            break
        weakest, max_amount = counterexample, counterexample.amount
    return weakest


def attack_points(image: BlurredImage, blur: Blur, points: list[BlurPoint], attack: NoiseAttack) -> BlurPoint | None:
    """Run `attack` at the kernels of `points`, and return the minimised weakest counterexample, or None."""
    noise_rows = attack(image.compute_inputs(blur, points))
    noisy_points = [
        BlurPoint(point.amount, point.angle, noise) for point, noise in zip(points, noise_rows, strict=True)
    ]
    return search_from_points(image, blur, noisy_points)


def select_worst_points(image: BlurredImage, blur: Blur, points: list[BlurPoint], count: int) -> list[BlurPoint]:
    """Return the `count` of `points` with the largest margins."""
    return [points[index] for index in np.argsort(-image.compute_point_margins(blur, points))[:count]]


def list_range_points(blur: Blur, blur_range: BlurRange, noise: FloatArray | None = None) -> list[BlurPoint]:
    """Return a small grid of real kernels over `blur_range`, including its corners, each with `noise`."""
    first, last = blur_range.amounts
    amounts = np.arange(first, last + 1) if blur.is_finite else np.unique(np.linspace(first, last, 3))
    start, stop = blur_range.angles or (0.0, 0.0)
    angles = np.unique(np.linspace(start, stop, 5))
    return [BlurPoint(amount, angle, noise) for amount in amounts.tolist() for angle in angles.tolist()]


def _select_weakest_counterexample(
    image: BlurredImage, blur: Blur, points: list[BlurPoint], margins: FloatArray
) -> BlurPoint | None:
    """Return the counterexample in `points` with the smallest amount that replays on the source network, or None."""
    ranked_indexes = sorted(
        np.flatnonzero(margins > COUNTEREXAMPLE_MARGIN), key=lambda index: (points[index].amount, -margins[index])
    )
    for _, (index, *_) in groupby(ranked_indexes, key=lambda index: points[index].amount):
        if image.is_counterexample(image.compute_inputs(blur, [points[index]])[0]):
            return points[index]
    return None


def _minimise_counterexample(image: BlurredImage, blur: Blur, point: BlurPoint) -> BlurPoint:
    """Return `point`, or a counterexample with the same noise, a nearby angle and a smaller amount."""
    if blur.is_finite:
        points = [BlurPoint(index, noise=point.noise) for index in range(int(point.amount) + 1)]
        return _select_weakest_counterexample(image, blur, points, image.compute_point_margins(blur, points)) or point
    amount_span, angle_span = point.amount, math.degrees(2 * _SCAN_ARC_STEP / max(point.amount, 1))
    for _ in range(_ZOOM_ROUND_COUNT):
        amounts = point.amount - amount_span * np.linspace(0, 1, _ZOOM_FACTOR + 1)
        points = _list_neighbours(blur, point, amounts, angle_span)
        weakest = _select_weakest_counterexample(image, blur, points, image.compute_point_margins(blur, points))
        point = weakest if weakest and weakest.amount <= point.amount else point
        amount_span, angle_span = amount_span / _ZOOM_FACTOR, angle_span / 2
    return point


def _list_neighbours(blur: Blur, point: BlurPoint, amounts: FloatArray, angle_step: float) -> list[BlurPoint]:
    """Return points of `blur` with the noise of `point`, at `amounts` and within `angle_step` of its angle."""
    angles = (point.angle + angle_step * np.array([-1, 0, 1])).round(2).clip(*blur.angles or (0, 0)) + 0.0
    return [
        BlurPoint(amount, angle, point.noise)
        for amount in np.unique(_round_amounts(blur, amounts)).tolist()
        for angle in np.unique(angles).tolist()
    ]


def _list_angle_points(blur: Blur, amount: float, arc_step: float = _SCAN_ARC_STEP) -> list[BlurPoint]:
    """Return points of `blur` at `amount`, at angles whose path ends are about `arc_step` pixels apart."""
    start, stop = blur.angles or (0, 0)
    interval_count = min(4 * math.ceil(amount / 2 * math.radians(stop - start) / arc_step / 4), _MAX_SCAN_ANGLE_COUNT)
    angles = np.linspace(start, stop, interval_count + 1).round(2).clip(start, stop)
    return [BlurPoint(float(amount), angle) for angle in angles.tolist()]


def _round_amounts(blur: Blur, amounts: FloatArray) -> FloatArray:
    """Round `amounts` to the fourth digit of `blur.max_amount`, so that results are short and exact, and clip them."""
    decimal_count = 3 - math.floor(math.log10(max(blur.max_amount, _MIN_ROUNDED_AMOUNT)))
    return np.asarray(amounts.round(decimal_count).clip(0, blur.max_amount) + 0.0)
