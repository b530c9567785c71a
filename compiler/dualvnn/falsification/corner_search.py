"""Search the corners of a property's input box for a counterexample, using forward passes only."""

from collections.abc import Callable, Iterator

import numpy as np

from dualvnn.arrays import FloatArray
from dualvnn.errors import InputError
from dualvnn.graphs.runtime import OnnxRunner
from dualvnn.hashing import create_seeded_rng
from dualvnn.reference.replay import ROBUST_MARGIN
from dualvnn.vnnlib.properties import VnnlibProperty

MAX_ENUMERATED_VARIABLES = 13  # a 5x5 defocus or sharpen kernel has 13 entries, which make 8,192 corners
_MAX_QUICK_VARIABLES, _RANDOM_CORNER_COUNT = 5, 61
_MAX_GREEDY_GROUPS = 1024
_MAX_GREEDY_EVALUATIONS = 2048
_MAX_TARGET_CLASSES = 10
_MAX_BATCH_SIZE, _MAX_BATCH_VALUES = 256, 2**18


def search_corners(
    graph: OnnxRunner, vnnlib_property: VnnlibProperty, kernel_variable_count: int, check_cancelled: Callable[[], None]
) -> Iterator[FloatArray]:
    """Yield the flat input with the largest margin so far: after a few corners, and again after the whole search.

    `kernel_variable_count` is the number of leading inputs that are not noise, or 0 if that is not known. Raises
    GraphError or InputError if the network cannot be run or the box is unbounded. `check_cancelled` is called before
    each batch, and may raise to end the search.

    The inputs are the centre and seeded corners; every corner of the free variables, or else of the free kernel
    variables, if there are at most MAX_ENUMERATED_VARIABLES; and, unless that covered the box, the steps of a greedy
    search. The search stops after the first batch with a margin of ROBUST_MARGIN times the largest output magnitude.
    """
    if not np.isfinite(vnnlib_property.box).all():
        raise InputError("the spec does not bound every input")
    search = _CornerSearch(graph, vnnlib_property, check_cancelled)
    free_indices = search.free_indices
    if len(free_indices) <= MAX_ENUMERATED_VARIABLES:
        search.enumerate_corners(free_indices[:_MAX_QUICK_VARIABLES])
        yield search.best_point
        if len(free_indices) > _MAX_QUICK_VARIABLES:
            search.enumerate_corners(free_indices)
    else:
        kernel_indices = free_indices[free_indices < kernel_variable_count]
        sampled_corners = search.sample_corners()
        yield search.best_point
        if 0 < len(kernel_indices) <= MAX_ENUMERATED_VARIABLES:
            search.enumerate_corners(kernel_indices)
        search.run_greedy_ascent(sampled_corners, len(kernel_indices))
    yield search.best_point


class _CornerSearch:
    """Evaluates batches of inputs and tracks the one with the largest margin."""

    def __init__(self, graph: OnnxRunner, vnnlib_property: VnnlibProperty, check_cancelled: Callable[[], None]) -> None:
        self._check_cancelled = check_cancelled
        self._graph, self._property = graph, vnnlib_property
        self._lower, self._upper = vnnlib_property.box
        self._center = (self._lower + self._upper) / 2
        self._batch_size = int(np.clip(_MAX_BATCH_VALUES // vnnlib_property.input_count, 1, _MAX_BATCH_SIZE))
        self.free_indices = np.flatnonzero(self._lower < self._upper)
        self.best_point: FloatArray = self._center
        self._best_margin = -np.inf
        self._best_output_scale = 0.0
        self._center_output_scale = float(abs(self._evaluate_points(self._center[None])[1]).max())

    @property
    def _has_counterexample(self) -> bool:
        return self._best_margin > ROBUST_MARGIN * max(self._center_output_scale, self._best_output_scale)

    def enumerate_corners(self, indices: np.ndarray) -> None:
        """Evaluate every combination of bounds for the inputs at `indices`, with the others at their centres."""
        for numbers in self._split_batches(2 ** len(indices)):
            if self._has_counterexample:
                return
            points = np.tile(self._center, (len(numbers), 1))
            at_upper = (numbers[:, None] >> np.arange(len(indices))) & 1
            points[:, indices] = np.where(at_upper, self._upper[indices], self._lower[indices])
            self._evaluate_points(points)

    def sample_corners(self) -> FloatArray:
        """Evaluate the lower, the upper and seeded random corners, and return them, largest margin first."""
        at_upper = create_seeded_rng("corners").random_sample((_RANDOM_CORNER_COUNT, len(self._center))) < 0.5
        corners = np.vstack([self._lower, self._upper, np.where(at_upper, self._upper, self._lower)])
        return np.asarray(corners[np.argsort(-self._evaluate_points(corners)[0])])

    def run_greedy_ascent(self, restarts: FloatArray, kernel_variable_count: int) -> None:
        """Take greedy steps from the best point, then from each of `restarts`, until the evaluation budget is spent.

        Kernel variables move one at a time. The others move in groups of neighbours if there are too many.
        """
        single_count = min(kernel_variable_count, _MAX_GREEDY_GROUPS // 2)
        singles, others = self.free_indices[:single_count], self.free_indices[single_count:]
        group_count = min(len(others), _MAX_GREEDY_GROUPS - single_count)
        groups = [*singles[:, None], *(np.array_split(others, group_count) if group_count else [])]
        remaining_steps = _MAX_GREEDY_EVALUATIONS // (len(groups) + _MAX_TARGET_CLASSES)
        for point in [self.best_point, *restarts]:
            while remaining_steps and not self._has_counterexample:
                remaining_steps -= 1
                improved_point = self._take_greedy_step(point, groups)
                if improved_point is None:
                    break
                point = improved_point

    def _take_greedy_step(self, point: FloatArray, groups: list[np.ndarray]) -> FloatArray | None:
        """Return a point with a larger margin than `point`, or None.

        Each group is moved to its opposite bounds alone. The moves that raise the margin, or that raise one of the
        highest other outputs against the highest, are then applied together.
        """
        opposite = np.where(point > self._center, self._lower, self._upper)
        starts_inside = (self._lower < point) & (point < self._upper)
        retained = np.where(starts_inside, self._lower, point)  # if raising a variable fails, lower it

        def flip_groups(base: FloatArray, group_indices: np.ndarray) -> FloatArray:
            moved = base.copy()
            for index in group_indices:
                moved[groups[index]] = opposite[groups[index]]
            return moved

        (margin,), (output,) = self._evaluate_points(point[None])
        batches = [
            self._evaluate_points(np.stack([flip_groups(point, index) for index in indices[:, None]]))
            for indices in self._split_batches(len(groups))
        ]
        margins, outputs = (np.concatenate(parts) for parts in zip(*batches, strict=True))
        top_class, *target_classes = np.argsort(-output)[:_MAX_TARGET_CLASSES]
        changes = outputs - output
        selections = [margins > margin, *(changes[:, j] > changes[:, top_class] for j in target_classes)]
        candidates = np.stack(
            [flip_groups(point, margins.argmax()[None])]
            + [flip_groups(retained, np.flatnonzero(selection)) for selection in selections]
        )
        candidate_margins = self._evaluate_points(candidates)[0]
        return candidates[candidate_margins.argmax()] if candidate_margins.max() > margin else None

    def _split_batches(self, count: int) -> Iterator[np.ndarray]:
        for start in range(0, count, self._batch_size):
            self._check_cancelled()
            yield np.arange(start, min(count, start + self._batch_size))

    def _evaluate_points(self, points: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the margins, shape [n], and the outputs, shape [n, outputs], of `points`, shape [n, inputs]."""
        outputs = np.concatenate([self._graph.run_batch(points[rows]) for rows in self._split_batches(len(points))])
        if outputs.size != len(points) * self._property.output_count or not np.isfinite(outputs).all():
            raise InputError(f"the network does not give the spec's {self._property.output_count} finite outputs")
        margins = self._property.compute_margins_in_box(points, outputs)
        if margins.max() > self._best_margin:
            self.best_point, self._best_margin = points[margins.argmax()], float(margins.max())
            self._best_output_scale = float(abs(outputs[margins.argmax()]).max())
        return margins, outputs
