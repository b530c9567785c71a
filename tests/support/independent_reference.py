"""Reference semantics of a compiled instance, computed with SciPy. This module imports nothing from dualvnn."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import scipy.ndimage

SCIPY_PADDING_MODES = {"edge": "nearest", "reflect": "mirror", "zero": "constant"}
LAYOUT_AXES = {"chw": (0, 1, 2), "hwc": (1, 2, 0), "cwh": (0, 2, 1), "whc": (2, 1, 0)}

# Sums to 1. It is not square and has no mirror symmetry, so a transposed or flipped kernel makes a test fail.
ASYMMETRIC_KERNEL = np.array([[0.0, 0.05, 0.0, 0.0, 0.2], [0.1, 0.0, 0.3, 0.15, 0.0], [0.0, 0.0, -0.05, 0.25, 0.0]])


def make_identity_kernel(shape):
    kernel = np.zeros(shape)
    kernel[shape[0] // 2, shape[1] // 2] = 1
    return kernel


def make_line_kernel(angle, k):
    """Return the k x k motion blur kernel for `angle`, in degrees.

    It has one nonzero entry per step along the dominant axis, with the offset rounded half away from the centre.
    """
    kernel, radius, slope = np.zeros((k, k)), k // 2, math.tan(math.radians(angle))
    for step in range(-radius, radius + 1):
        offset = step * slope if abs(slope) <= 1 else step / slope
        offset = int(math.copysign(math.floor(abs(offset) + 0.5), offset))
        row, column = (offset, step) if abs(slope) <= 1 else (step, offset)
        kernel[radius + row, radius + column] = 1 / k
    return kernel


def sweep_line_kernels(start, stop, k):
    """Return k x k motion blur kernels from angle `start` to `stop`, about 20 per degree."""
    return [make_line_kernel(angle, k) for angle in np.linspace(start, stop, 20 * int(stop - start) + 2)]


def make_entry_variables(lower, upper, keep_brightness=False):
    """Return (generator, lower, upper) for each variable of the universal family with these per-entry bounds."""
    identity, variables = make_identity_kernel(lower.shape), []
    for index in np.ndindex(lower.shape):
        if (lower[index] or upper[index]) and not (keep_brightness and identity[index]):
            generator = np.zeros(lower.shape)
            generator[index] = 1
            variables.append((generator - identity if keep_brightness else generator, lower[index], upper[index]))
    return variables


def compute_covering_box(kernels, t=1.0):
    """Return the per-entry (lower, upper) bounds that contain 0 and t * (kernel - identity) for each of `kernels`."""
    points = [np.zeros(kernels[0].shape), *(t * (kernel - make_identity_kernel(kernel.shape)) for kernel in kernels)]
    return np.min(points, axis=0), np.max(points, axis=0)


def make_restricted_variables(kernels, t=1.0):
    """Return (generator, lower, upper) for each variable of the restricted family of `kernels` at strength `t`."""
    return [(kernel - make_identity_kernel(kernel.shape), 0, t) for kernel in kernels]


@dataclass(frozen=True)
class ExpectedImage:
    """An 8-bit image and the input format that the network expects."""

    pixel_values: np.ndarray  # 8-bit RGB or grey, [C, H, W]
    mean: tuple = (0.0,)
    std: tuple = (1.0,)
    pixel_max: float = 1.0
    layout: str = "chw"
    channels: str = "rgb"
    raw: bool = False

    def flatten_image(self, image):
        return np.broadcast_to(image, self.pixel_values.shape).transpose(LAYOUT_AXES[self.layout]).ravel()

    def normalise_pixels(self, pixels):
        return (pixels - np.reshape(self.mean, (-1, 1, 1))) / np.reshape(self.std, (-1, 1, 1))

    def to_input_tensor(self, kernel=None, padding="edge"):
        """Return the flat, normalised network input, convolved with `kernel` if one is given."""
        pixels = (self.pixel_values[::-1] if self.channels == "bgr" else self.pixel_values) / 255 * self.pixel_max
        image = self.normalise_pixels(pixels) if self.raw else pixels
        if kernel is not None:
            image = np.stack(
                [scipy.ndimage.convolve(plane, kernel, mode=SCIPY_PADDING_MODES[padding]) for plane in image]
            )
        return self.flatten_image(image if self.raw else self.normalise_pixels(image))

    def compute_noise_bound(self, noise):
        """Return the noise radius of each input element, in normalised units."""
        return self.flatten_image(noise if self.raw else noise * self.pixel_max / np.reshape(self.std, (-1, 1, 1)))


def load_inference_function(path):
    """Return a function from a flat input to the flat output of the ONNX model at `path`."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(str(path), options)
    (input_info,) = session.get_inputs()
    return lambda flat_input: session.run(None, {input_info.name: np.float32(flat_input).reshape(input_info.shape)})[
        0
    ].ravel()


def run_network(path, flat_input):
    return load_inference_function(path)(flat_input)


def read_instance_paths(directory):
    """Return the (ONNX, VNN-LIB) paths of each row of instances.csv in `directory`."""
    lines = (Path(directory) / "instances.csv").read_text().splitlines()
    return [tuple(Path(directory, name) for name in line.split(",")[:2]) for line in lines]


def read_box(spec):
    """Return the input bounds in the VNN-LIB file `spec`, shape [2, n]."""
    text = spec.read_text()
    bound_lists = (re.findall(rf"^\(assert \({sign} X\S+ (-?\d+\.\d+)\)\)$", text, re.M) for sign in (">=", "<="))
    return np.array([[float(number) for number in bounds] for bounds in bound_lists])


def read_label(spec, classes):
    """Return the true class in the VNN-LIB file `spec`, and assert that each other class has one disjunct."""
    pairs = re.findall(r"\(and \(>= Y(?:_|\[0,)(\d+)\]? Y(?:_|\[0,)(\d+)\]?\)\)", spec.read_text())
    label = int(pairs[0][1])
    assert pairs == [(str(j), str(label)) for j in range(classes) if j != label]
    return label


def read_operator_types(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def read_directory_contents(directory):
    """Return the bytes of every file under `directory`, keyed by relative path."""
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def assert_rounded_outward(actual, expected):
    """Assert that the bounds `actual`, shape [2, n], are `expected` rounded outward to float32."""
    np.testing.assert_allclose(actual, expected, rtol=2e-7, atol=1e-15)
    assert (actual[0] <= expected[0] + 1e-15).all() and (actual[1] >= expected[1] - 1e-15).all()
    assert (actual == np.float32(actual)).all()


def assert_instance_matches_reference(paths, source, image, variables, *, padding="edge", noise=0.0, coverage=1.0):
    """Assert the input bounds, the label and M(s) = N(X * K(z) + r) for the (ONNX, VNN-LIB) pair `paths`.

    M is the compiled network, N is `source` and X is `image`. Return the mask of input elements that have noise.
    """
    (run_compiled, run_source), box = map(load_inference_function, (paths[0], source)), read_box(paths[1])
    q, d, n = len(variables), image.pixel_values.size, box.shape[1]
    expected_box = np.zeros((2, n if noise else q))
    expected_box[:, :q] = np.transpose([variable[1:] for variable in variables])
    noise_mask = np.zeros(d, bool)
    if noise:
        assert n >= q + d
        noise_mask = box[1, -d:] > 0
        assert noise_mask.sum() == round(coverage * d)
        expected_box[:, -d:] = np.outer([-1, 1], image.compute_noise_bound(noise) * noise_mask)
    assert box.shape == expected_box.shape
    assert_rounded_outward(box, expected_box)
    clean_logits = run_source(image.to_input_tensor())
    assert read_label(paths[1], clean_logits.size) == clean_logits.argmax()

    rng = np.random.RandomState(1)
    corner = np.where(rng.rand(n) < 0.5, *box)
    for s in (np.zeros(n), *box, corner, rng.uniform(*box), rng.uniform(-0.3, 0.3, n)):
        kernel = make_identity_kernel(variables[0][0].shape) + sum(
            z * v[0] for z, v in zip(s[:q], variables, strict=True)
        )
        expected_logits = run_source(image.to_input_tensor(kernel, padding) + (s[-d:] if noise else 0))
        np.testing.assert_allclose(
            run_compiled(s), expected_logits, rtol=0, atol=1e-5 * max(1, abs(expected_logits).max())
        )
    return noise_mask
