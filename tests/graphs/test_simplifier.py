"""Constant folding imports neither torch nor the rest of onnxsim."""

import subprocess
import sys

import numpy as np

from networks import build_conv_network, save_image

SCRIPT = """
import sys, dualvnn
benchmark = dualvnn.compile("net.onnx", "out", images="p.png", normalise="none")
assert "folded constants" in benchmark.summary() and dualvnn.check("out").passed
assert not sys.modules.keys() & {"onnxsim", "sympy", "torch"}
sys.modules["torch"] = None  # only to save time
import onnx, onnxsim
assert onnxsim.simplify(onnx.load("net.onnx"))[1]
"""


def test_folding_imports_no_optional_package_and_leaves_onnxsim_importable():
    build_conv_network().add_node("Identity").add_node("Mul", np.float32(2)).save_model("net.onnx")
    save_image("p.png")
    process = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
