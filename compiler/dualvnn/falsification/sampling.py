"""Random sampling of an input box, which tells whether an instance is trivially sat."""

from collections.abc import Callable

import numpy as np

from dualvnn.arrays import FloatArray
from dualvnn.reference.replay import compute_margin

TRIVIAL_SAMPLE_COUNT = 1000  # an instance that this many samples falsify is trivial

_MAX_BATCH_SIZE, _MAX_BATCH_VALUES = 50, 2**16


def has_random_counterexample(
    run_batch: Callable[[FloatArray], FloatArray],
    bounds: FloatArray,
    label: int,
    rng: np.random.RandomState,
    sample_count: int = TRIVIAL_SAMPLE_COUNT,
) -> bool:
    """Return whether another class scores at least as high as `label` at any of `sample_count` random inputs.

    Two thirds of the inputs are corners of `bounds`, shape [2, n], and the others are uniform in it. `run_batch` maps
    inputs of shape [batch, n] to logits of shape [batch, classes].
    """
    lower, upper = bounds
    batch_size = int(np.clip(_MAX_BATCH_VALUES // lower.size, 1, _MAX_BATCH_SIZE))
    for start in range(0, sample_count, batch_size):
        indices = np.arange(start, min(sample_count, start + batch_size))
        fractions = rng.random_sample((len(indices), lower.size))
        fractions = np.where(indices[:, None] % 3, fractions.round(), fractions)
        if (compute_margin(run_batch(lower + fractions * (upper - lower)), label) >= 0).any():
            return True
    return False
