"""Small ONNX classifiers with seeded random weights, and matching input images."""

import math
from pathlib import Path

import numpy as np
import onnx
import PIL.Image
from onnx import helper, numpy_helper

from independent_reference import run_network

IMAGE_SHAPE = (3, 6, 7)  # all sizes differ, so that swapped axes make a test fail
CLASS_COUNT = 5


class NetworkBuilder:
    """Builder of a sequential ONNX graph with one float32 input of shape `input_shape`."""

    def __init__(self, *input_shape, seed=0):
        self.input_shape, self.rng = input_shape, np.random.RandomState(seed)
        self.nodes, self.weights, self.output_name = [], [], "image"

    def sample_weights(self, *shape, scale=1.0):
        return (scale * self.rng.normal(size=shape)).astype(np.float32)

    def add_node(self, op, *operands, **attributes):
        """Append an `op` node and return self.

        An array in `operands` becomes an initializer, and a string names a tensor. None stands for the previous node's
        output, which is the first operand by default.
        """
        operands = operands if any(operand is None for operand in operands) else (None, *operands)
        inputs = [self._register_operand(operand) for operand in operands]
        self.output_name = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [self.output_name], **attributes))
        return self

    def add_gemm(self, input_count, output_count):
        """Append a Gemm node with random weights of shape [output_count, input_count] and return self."""
        weights = self.sample_weights(output_count, input_count, scale=2 / math.sqrt(input_count))
        return self.add_node("Gemm", weights, self.sample_weights(output_count, scale=0.1), transB=1)

    def save_model(self, path, classes=CLASS_COUNT):
        """Validate the model, whose output has shape [1, classes], write it to `path` and return the path."""
        input_info = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, self.input_shape)
        output_info = helper.make_tensor_value_info(self.output_name, onnx.TensorProto.FLOAT, [1, classes])
        graph = helper.make_graph(self.nodes, "tiny", [input_info], [output_info], self.weights)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
        onnx.checker.check_model(model, full_check=True)
        onnx.save(model, path)
        return Path(path)

    def _register_operand(self, operand):
        if operand is None or isinstance(operand, str):
            return operand or self.output_name
        self.weights.append(numpy_helper.from_array(np.asarray(operand), f"w{len(self.weights)}"))
        return self.weights[-1].name


def build_dense_network(shape=IMAGE_SHAPE, classes=CLASS_COUNT):
    """Return a builder with a two-layer fully connected network, which supports every layout and encoding."""
    return (
        NetworkBuilder(1, *shape)
        .add_node("Flatten")
        .add_gemm(math.prod(shape), 16)
        .add_node("Relu")
        .add_gemm(16, classes)
    )


def build_conv_network(shape=IMAGE_SHAPE, classes=CLASS_COUNT):
    """Return a builder with a Conv, Relu and Gemm network for [C, H, W] images of `shape`."""
    channels, height, width = shape
    builder = NetworkBuilder(1, *shape)
    builder.add_node(
        "Conv", builder.sample_weights(2, channels, 3, 3, scale=0.4), builder.sample_weights(2), kernel_shape=[3, 3]
    )
    return builder.add_node("Relu").add_node("Flatten").add_gemm(2 * (height - 2) * (width - 2), classes)


def save_image(path, shape=IMAGE_SHAPE, seed=0):
    """Write a random 8-bit RGB or greyscale image that includes 0 and 255, and return its pixels, shape [C, H, W]."""
    pixel_values = np.random.RandomState(seed).randint(0, 256, shape).astype(np.uint8)
    pixel_values[0, 0, :2] = 0, 255
    PIL.Image.fromarray(pixel_values[0] if shape[0] == 1 else pixel_values.transpose(1, 2, 0)).save(path)
    return pixel_values


def save_images(directory, count, shape=IMAGE_SHAPE):
    """Create `directory`, write `count` random PNG images to it, and return it."""
    directory.mkdir(parents=True)
    for index in range(count):
        save_image(directory / f"p{index}.png", shape, seed=index)
    return directory


def save_source_benchmark(directory, count, shape=(1, 6, 7)):
    """Write a VNN-COMP benchmark with one network and `count` specs, each a box of radius 2/255 clipped to [0, 1]."""
    (directory / "onnx").mkdir(parents=True)
    (directory / "vnnlib").mkdir()
    network = build_dense_network(shape).save_model(directory / "onnx/net.onnx")
    for index in range(count):
        pixels = np.random.RandomState(index).randint(0, 256, math.prod(shape)) / 255
        label = run_network(network, pixels).argmax()
        lines = [f"(declare-const X_{i} Real)" for i in range(pixels.size)]
        lines += [f"(declare-const Y_{j} Real)" for j in range(CLASS_COUNT)]
        for i, pixel in enumerate(pixels):
            lines += [
                f"(assert (<= X_{i} {min(pixel + 2 / 255, 1)}))",
                f"(assert (>= X_{i} {max(pixel - 2 / 255, 0)}))",
            ]
        disjuncts = " ".join(f"(and (>= Y_{j} Y_{label}))" for j in range(CLASS_COUNT) if j != label)
        (directory / f"vnnlib/p{index}.vnnlib").write_text("\n".join([*lines, f"(assert (or {disjuncts}))\n"]))
    (directory / "instances.csv").write_text("".join(f"onnx/net.onnx,vnnlib/p{i}.vnnlib,60\n" for i in range(count)))
    return directory
