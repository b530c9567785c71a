"""Usage: n2v_gaussian.py TIMEOUT INPUT.npz ...

Run n2v's GaussianBlur(sigma 0 to 1).verify on each input, in n2v's own Python, and write INPUT.json beside it.
An input that has its result is skipped. Imports and the conversion of the network are not timed.
"""

import json
import signal
import sys
import time
from functools import cache
from pathlib import Path

import n2v
import numpy as np


class TimeoutInterrupt(BaseException):
    """The timeout has expired. It is no Exception, so that n2v's handlers do not catch it."""


def raise_timeout(*_: object) -> None:
    """Handle SIGALRM."""
    raise TimeoutInterrupt


def main() -> None:
    """Verify each input in `sys.argv` that has no result."""
    signal.signal(signal.SIGALRM, raise_timeout)
    load_network = cache(n2v.NeuralNetwork.from_onnx)
    for path in map(Path, sys.argv[2:]):
        if path.with_suffix(".json").exists():
            continue
        arrays = np.load(path)
        network, start = load_network(str(arrays["network"])), time.perf_counter()
        signal.alarm(int(sys.argv[1]))
        try:
            blur = n2v.perturbations.GaussianBlur(arrays["pixels"], (0, 1), normalize=(arrays["mean"], arrays["std"]))
            verdict = blur.verify(network, label=int(arrays["label"])).verdict
        except TimeoutInterrupt:
            verdict = "TIMEOUT"
        signal.alarm(0)
        path.with_suffix(".json").write_text(json.dumps({"verdict": verdict, "seconds": time.perf_counter() - start}))


if __name__ == "__main__":
    main()
