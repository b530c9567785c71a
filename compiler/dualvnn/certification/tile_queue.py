"""The order in which open tiles are proved, and the changes to a state as they are split and closed."""

import math

from dualvnn.certification.state import OpenTile, QuestionState
from dualvnn.options.fields import MAX_TIMEOUT
from dualvnn.perturbations.blurs.blur_sets import BlurSet
from dualvnn.perturbations.blurs.ranges import MIN_SPLIT_SIZE, Blur, BlurRange

_MAX_RETRY_COUNT, _MIN_TIMEOUT_FACTOR = 20, 3
_DIFFICULTY_DECREASE, _DIFFICULTY_INCREASE, _TIMEOUT_INCREASE = 0.7, 1.4, 1.2
# Below a counterexample, proofs only refine `certified_up_to`, so they get a coarse grid and part of the budget.
_FALSIFIED_GRID_SIZE, _FALSIFIED_BUDGET_FRACTION = 8, 0.25
_FALSIFIED_CLEARANCE = 0.95  # proofs closer to a counterexample than this fraction of its amount need many tiles


def compute_remaining_seconds(state: QuestionState, budget: float) -> float:
    """Return the part of `budget` that `state` may still spend."""
    return budget * (_FALSIFIED_BUDGET_FRACTION if state.counterexamples else 1) - state.seconds


def compute_timeout(state: QuestionState, tile: OpenTile) -> float:
    """Return the timeout in seconds of the next verifier call on `tile`."""
    return _compute_base_timeout(state) * 2.0**tile.retry_count


def adapt_to_proof(state: QuestionState, difficulty: float, seconds: float) -> QuestionState:
    """Return `state`, allowing harder tiles if one of `difficulty` was proved in well under the timeout."""
    state = state.model_copy(update={"min_proof_seconds": min(seconds, state.min_proof_seconds or math.inf)})
    if state.max_difficulty is None or 2 * seconds > _compute_base_timeout(state):
        return state
    return state.model_copy(update={"max_difficulty": max(state.max_difficulty, _DIFFICULTY_INCREASE * difficulty)})


def adapt_to_failure(state: QuestionState, difficulty: float, seconds: float) -> QuestionState:
    """Return `state` with easier tiles after one of `difficulty` got no verdict, and more time if it ran out."""
    timeout = min(_TIMEOUT_INCREASE * state.timeout, MAX_TIMEOUT) if seconds >= state.timeout else state.timeout
    return state.model_copy(update={"max_difficulty": _DIFFICULTY_DECREASE * difficulty, "timeout": timeout})


def select_tile(state: QuestionState, blur_set: BlurSet) -> OpenTile | None:
    """Return the open tile with the weakest blur, of those that are worth proving, or None."""

    def is_eligible(tile: OpenTile) -> bool:
        (first, last), limit = tile.blur_range.amounts, _compute_proof_limit(state, blur_set, tile.blur_range.part)
        is_below_limit = first < limit or last <= limit or (first == limit and _get_blur(blur_set, tile).is_finite)
        return is_below_limit and tile.retry_count <= _MAX_RETRY_COUNT

    def compute_priority(tile: OpenTile) -> tuple[float, ...]:
        return tuple(amount / (_get_blur(blur_set, tile).max_amount or 1) for amount in tile.blur_range.amounts)

    return min(filter(is_eligible, state.open_tiles), key=compute_priority, default=None)


def cut_at_counterexamples(state: QuestionState, blur_set: BlurSet) -> QuestionState:
    """Return `state` with each open tile split at the amount where the proofs of its blur end, if it spans that."""
    for tile in state.open_tiles:
        (first, last), limit = tile.blur_range.amounts, _compute_proof_limit(state, blur_set, tile.blur_range.part)
        next_amount = limit + _get_blur(blur_set, tile).is_finite
        if first < next_amount and limit < last:
            state = _replace_tile(state, tile, tile.blur_range.split_amounts(limit, next_amount))
    return state


def split_tile(state: QuestionState, blur_set: BlurSet, tile: OpenTile) -> QuestionState:
    """Return `state` with `tile` replaced by its halves, or with `tile` retried if it is too small to split."""
    blur = _get_blur(blur_set, tile)
    if blur.compute_size(tile.blur_range) <= MIN_SPLIT_SIZE:
        return retry_tile(state, tile)
    (first, last), (start, stop) = tile.blur_range.amounts, tile.blur_range.angles or (0, 0)
    if first == 0 and stop - start > 90:  # the short lengths of all angles stay one tile, so that they are proved first
        return _replace_tile(state, tile, tile.blur_range.split_amounts(last / 2, last / 2))
    return _replace_tile(state, tile, blur.split_range(tile.blur_range))


def retry_tile(state: QuestionState, tile: OpenTile) -> QuestionState:
    """Return `state` with twice the timeout for `tile`."""
    return _replace_tile(state, tile, (tile.blur_range,), tile.retry_count + 1)


def close_tile(state: QuestionState, tile: OpenTile) -> QuestionState:
    """Return `state` with `tile` proved."""
    state = _replace_tile(state, tile, ())
    return state.model_copy(update={"proved_ranges": (*state.proved_ranges, tile.blur_range)})


def close_kernel_prefix(state: QuestionState, part: int, kernel_count: int) -> QuestionState:
    """Return `state` with the first `kernel_count` kernels of the finite blur `part` proved."""
    for tile in state.open_tiles:
        first, last = tile.blur_range.amounts
        if tile.blur_range.part == part and first < kernel_count:
            if kernel_count <= last:
                prefix, suffix = tile.blur_range.split_amounts(kernel_count - 1, kernel_count)
                state, tile = _replace_tile(state, tile, (prefix, suffix)), OpenTile(blur_range=prefix)
            state = close_tile(state, tile)
    return state


def find_proved_range(state: QuestionState, part: int, amount: float, angle: float) -> BlurRange | None:
    """Return a proved range of the blur `part` that contains `amount` and `angle`, or None."""
    for blur_range in state.proved_ranges:
        (first, last), (start, stop) = blur_range.amounts, blur_range.angles or (angle, angle)
        if blur_range.part == part and first <= amount <= last and start <= angle <= stop:
            return blur_range
    return None


def _compute_base_timeout(state: QuestionState) -> float:
    """Return a timeout that leaves most of a call for solving, however slowly the verifier loads the network."""
    return max(state.timeout, _MIN_TIMEOUT_FACTOR * (state.min_proof_seconds or 0))


def _get_blur(blur_set: BlurSet, tile: OpenTile) -> Blur:
    return blur_set.parts[tile.blur_range.part]


def _compute_proof_limit(state: QuestionState, blur_set: BlurSet, part: int) -> float:
    """Return the largest amount of the blur `part` to prove, which is negative if there is none."""
    blur, record = blur_set.parts[part], state.counterexamples.get(part)
    if record is None:
        return blur.max_amount
    if blur.is_finite or not record.amount:
        return record.amount - 1
    step_count = math.floor(_FALSIFIED_CLEARANCE * _FALSIFIED_GRID_SIZE * record.amount / blur.max_amount)
    return float(f"{step_count * blur.max_amount / _FALSIFIED_GRID_SIZE:.12g}")


def _replace_tile(
    state: QuestionState, tile: OpenTile, ranges: tuple[BlurRange, ...], retry_count: int = 0
) -> QuestionState:
    index = state.open_tiles.index(tile)
    new_tiles = (OpenTile(blur_range=blur_range, retry_count=retry_count) for blur_range in ranges)
    return state.model_copy(
        update={"open_tiles": (*state.open_tiles[:index], *new_tiles, *state.open_tiles[index + 1 :])}
    )
