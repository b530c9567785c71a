"""Small classifiers and specs for tests, and a reference implementation that shares no code with the compiler."""

import gzip
import re
from dataclasses import dataclass

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import scipy.ndimage

import dualvnn

CLASS_COUNT = 5
NOISE = 2 / 255
# Every entry of a 3x3 kernel is a variable, so the input is z in row-major order, any padding, then the noise.
FULL_BOX = {"lower": [[-0.25] * 3] * 3, "upper": [[0.25] * 3] * 3, "noise": NOISE, "jobs": 1}
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


@dataclass(frozen=True)
class GroundTruthFormat:
    """The true input format of a test network. `mean` and `std` are in the network's channel order."""

    shape: tuple = (3, 10, 12)
    layout: str = "chw"
    mean: tuple = (0,)
    std: tuple = (1,)
    pixel_max: float = 1
    bgr: bool = False

    def flatten_planes(self, planes):
        return np.einsum(f"chw->{self.layout}", np.broadcast_to(planes, self.shape)).ravel()

    def to_input_tensor(self, image):
        """Return the flat network input for the RGB `image`, shape [C, H, W] with values in [0, 1]."""
        pixels = image[:: -1 if self.bgr else 1] * self.pixel_max
        return self.flatten_planes((pixels - np.reshape(self.mean, (-1, 1, 1))) / np.reshape(self.std, (-1, 1, 1)))

    def to_image(self, input_tensor):
        """Return the [C, H, W] image for the flat `input_tensor`. This inverts `to_input_tensor` for an RGB network."""
        axes = input_tensor.reshape([self.shape["chw".index(axis)] for axis in self.layout])
        planes = np.einsum(f"{self.layout}->chw", axes)
        return (planes * np.reshape(self.std, (-1, 1, 1)) + np.reshape(self.mean, (-1, 1, 1))) / self.pixel_max


def generate_images(shape=GroundTruthFormat.shape, count=2, seed=0):
    """Return `count` smooth, asymmetric 8-bit images in [0, 1]. They include 0 and 1, so their boxes are clipped."""
    field = scipy.ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(count, *shape)), (0, 0, 2, 2))
    field -= field.mean(axis=(2, 3), keepdims=True)
    return np.round(255 * (0.5 + 0.35 * field / field.std(axis=(2, 3), keepdims=True)).clip(0, 1)) / 255


def build_classifier(dims="1,3,10,12", front="h = Flatten(x)", *, size=360, opset=13, ir=8, **parts):
    """Return an ONNX classifier with input shape `dims`.

    `front`, in ONNX text syntax, maps the input x to h, which has `size` features. Two dense layers map h to y.
    """
    element_type, rng = parts.get("kind", "float"), np.random.default_rng(parts.get("seed", 0))
    class_count = parts.get("classes", CLASS_COUNT)
    model = onnx.parser.parse_model(f"""
        <ir_version: {ir}, opset_import: ["": {opset}{parts.get("imports", "")}]>
        net ({element_type}[{dims}] x) => ({parts.get("outputs", f"float[{parts.get('batch', 1)},{class_count}] y")}) {{
            {front}
            a = Gemm <{parts.get("gemm", "transB = 0")}> (h, w1, b1)
            r = Relu(a)
            {parts.get("scores", "y")} = Gemm <{parts.get("gemm", "transB = 0")}> (r, w2, b2)
            {parts.get("back", "")}
        }}
        {parts.get("functions", "")}""")
    weights = {"w1": (size, 16), "b1": (16,), "w2": (16, class_count), "b2": (class_count,), **parts.get("weights", {})}
    for name, shape in weights.items():
        values = shape if isinstance(shape, np.ndarray) else np.float32(rng.normal(size=shape) / shape[0] ** 0.5)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


def build_conv_classifier(dims="1,3,10,12", front="i = Identity(x)", *, channels=3, size=160, **parts):
    """Return a convolutional ONNX classifier. `front`, in ONNX text syntax, maps the input x to the NCHW tensor i."""
    parts["weights"] = {"k": (2, channels, 3, 3), **parts.get("weights", {})}
    body = f"c = Conv(i, k) t = Relu(c) {parts.pop('pool', 'h = Flatten(t)')}"
    return build_classifier(dims, f"{front} {body}", size=size, **parts)


def save_model(model, path):
    """Write `model` to `path`, compressed if the suffix is .gz, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    content = model.SerializeToString()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def make_logits_function(model, shape=None):
    """Return a function from one flat input to the logits of `model`, taken before any final Softmax."""
    model = onnx.load_model_from_string(model.SerializeToString())
    model.ir_version = min(model.ir_version, 10)
    output_name = next((node.input[0] for node in model.graph.node[-2:] if node.op_type == "Softmax"), None)
    if output_name:
        model.graph.output.add(name=output_name)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    input_info = session.get_inputs()[0]
    shape = shape or [size if isinstance(size, int) else 1 for size in input_info.shape]
    output_name = output_name or next(value.name for value in session.get_outputs() if value.type == "tensor(float)")

    def compute_logits(flat_input):  # np.resize repeats the image to fill a fixed batch size
        logits = session.run([output_name], {input_info.name: np.resize(np.float32(flat_input), shape)})[0]
        return logits.reshape(np.prod(shape) // flat_input.size, -1)[0]

    return compute_logits


def parse_input_bounds(text):
    """Return the input bounds in the VNN-LIB 1.0 spec `text`, shape [2, n]."""
    box = np.full((2, len(re.findall(r"declare-const X_", text))), np.nan)
    for sign, index, value in re.findall(r"\(([<>])= X_(\d+) ([^\s()]+)\s*\)", text):
        box[int(sign == "<"), int(index)] = float(value)
    return box


def assert_benchmark_correct(directory, source, input_format, images, *, noise=True):
    """Assert that `directory`, compiled with FULL_BOX, has one instance per image, which computes N(P * K(z) + r).

    N is the logits function `source`, P the image, K(z) the kernel and r the noise.
    """
    rows = [line.split(",") for line in (directory / "instances.csv").read_text().splitlines()]
    assert len(rows) == len(images)
    rng = np.random.default_rng(0)
    for (network, spec, _), image in zip(rows, images, strict=True):
        text, clean = (directory / spec).read_text(), input_format.to_input_tensor(image)
        box, run_compiled = parse_input_bounds(text), make_logits_function(onnx.load(directory / network))
        assert set(re.findall(r"\(>= Y_\d+ Y_(\d+)\)", text)) == {str(source(clean).argmax())}
        radius = input_format.flatten_planes(NOISE * input_format.pixel_max / np.reshape(input_format.std, (-1, 1, 1)))
        if noise:
            np.testing.assert_allclose(box[:, -clean.size :], [-radius, radius], rtol=1e-6)
            assert not box[:, 9 : -clean.size].any()
        for _ in range(2):
            # Multiples of a power of two keep arithmetic on 0..255 exact, which a binarised network requires.
            z, r = rng.integers(-8, 9, 9) / 32, rng.integers(-4, 5, clean.size) / 4 * radius * noise
            kernel = z.reshape(1, 3, 3) + np.pad([[1]], 1)
            blurred = scipy.ndimage.convolve(np.round(image * 255, 6), kernel, mode="nearest") / 255
            expected = source(np.round(input_format.to_input_tensor(blurred) + r, 9))
            s = np.concatenate([z, np.zeros(box.shape[1] - 9 - r.size), r]) if noise else z
            np.testing.assert_allclose(run_compiled(s), expected, rtol=0, atol=5e-5 * max(1, abs(expected).max()))


def compile_from_images(directory, network, images, **options):
    """Compile `network` on `images`, with FULL_BOX overridden by `options`, into `directory`/out."""
    np.save(directory / "source_images.npy", np.uint8(np.round(images * 255)))
    return dualvnn.compile(network, directory / "out", images=directory / "source_images.npy", **FULL_BOX | options)


def render_robustness_spec(lower, upper, label, *, target=None, shape=None):
    """Return a robustness spec in VNN-LIB 1.0, or in 2.0 if the input `shape` is given."""
    if shape:
        input_names = [f"X[{','.join(map(str, index))}]" for index in np.ndindex(*shape)]
        output_names = [f"Y[0,{j}]" for j in range(CLASS_COUNT)]
        lines = [
            "(vnnlib-version <2.0>)",
            f"(declare-network N (declare-input X float32 {list(shape)}) "
            f"(declare-output Y float32 [1, {CLASS_COUNT}]))",
        ]
    else:
        input_names, output_names = [f"X_{i}" for i in range(len(lower))], [f"Y_{j}" for j in range(CLASS_COUNT)]
        lines = [f"(declare-const {name} Real)" for name in input_names + output_names]
    for x, low, high in zip(input_names, lower, upper, strict=True):
        lines += [f"(assert (>= {x} {low:.8f}))", f"(assert (<= {x} {high:.8f}))"]
    if target is None:
        disjuncts = (f"(and (>= {y} {output_names[label]}))" for y in output_names if y != output_names[label])
        lines.append(f"(assert (or {' '.join(disjuncts)}))")
    else:
        lines += [f"(assert (>= {output_names[target]} {y}))" for y in output_names if y != output_names[target]]
    return "\n".join(lines)


def compute_clipped_box(image, input_format, eps=4 / 255):
    """Return the (lower, upper) input bounds of radius `eps` around `image`, clipped to the pixel range [0, 1]."""
    return input_format.to_input_tensor((image - eps).clip(0, 1)), input_format.to_input_tensor(
        (image + eps).clip(0, 1)
    )


def write_source_benchmark(directory, model, specs):
    """Write a VNN-COMP benchmark with `model` and one instance per text in `specs`, and return `directory`."""
    save_model(model, directory / "onnx" / "net.onnx")
    (directory / "vnnlib").mkdir()
    for index, text in enumerate(specs):
        (directory / "vnnlib" / f"spec{index}.vnnlib").write_text(text)
    rows = (f"onnx/net.onnx,vnnlib/spec{index}.vnnlib,60\n" for index in range(len(specs)))
    (directory / "instances.csv").write_text("".join(rows))
    return directory


def write_robustness_benchmark(directory, model, input_format, images, eps=4 / 255, labeller=None, **spec_options):
    """Write a benchmark with one clipped box per image, labelled by `labeller` or, by default, by `model`."""
    compute_logits = make_logits_function(model)
    labeller = labeller or (lambda image: compute_logits(input_format.to_input_tensor(image)).argmax())
    return write_source_benchmark(
        directory,
        model,
        [
            render_robustness_spec(*compute_clipped_box(image, input_format, eps), labeller(image), **spec_options)
            for image in images
        ],
    )
