"""Train the demo network, and write it and its held-out digits to compiler/dualvnn/data/demo.

The results are committed, so this is only needed to change the demo. It takes about a minute on one
core. Run it in a separate environment, since dualvnn itself does not depend on torch:

    python -m venv demo-env
    demo-env/bin/pip install torch==2.13.0 mlxtend onnx onnxruntime
    demo-env/bin/python scripts/train_demo.py

`--motion-blur 8 --out augmented.onnx` trains a second model with blur augmentation, to compare with `dualvnn certify`.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from mlxtend.data import mnist_data
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn
from torch.nn import functional

OUTPUT_DIRECTORY = Path(__file__).resolve().parents[1] / "compiler" / "dualvnn" / "data" / "demo"
SEED = 0
HELD_OUT_PER_CLASS = 100
EPOCHS = 200
BATCH_SIZE = 100
LEARNING_RATE = 6e-3

# A fraction of the loss uses interval bounds over a small box around each digit. This makes most ReLUs
# stable over the box, and a verifier does not branch on stable ReLUs.
BOX_RADIUS = 2 / 255
INTERVAL_LOSS_WEIGHT = 0.25

# Under blur, a very small weight can leave a neuron with a range that is under 1e-5 wide but not 0. Marabou 2.0
# then returns unsat for any property, so such weights are set to 0 after training.
PRUNING_THRESHOLD = 0.02

MAX_ROTATION = math.radians(10)
MAX_ZOOM = 0.1
MAX_SHIFT = 1.5 / 14  # 1.5 pixels in affine_grid's coordinates, where 14 pixels are 1

Uint8Array = NDArray[np.uint8]


def load_mnist() -> tuple[Uint8Array, Uint8Array]:
    """Return mlxtend's 5,000 MNIST images, shape [5000, 28, 28], and their labels."""
    rows, digits = mnist_data()
    return rows.reshape(-1, 28, 28).astype(np.uint8), digits.astype(np.uint8)


def split_indices(labels: Uint8Array) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the training indices, and the shuffled held-out indices with `HELD_OUT_PER_CLASS` for each label."""
    rng = np.random.default_rng(SEED)
    by_class = [rng.permutation(np.flatnonzero(labels == digit)) for digit in range(10)]
    held_out = rng.permutation(np.concatenate([class_indices[:HELD_OUT_PER_CLASS] for class_indices in by_class]))
    return np.concatenate([class_indices[HELD_OUT_PER_CLASS:] for class_indices in by_class]), held_out


def build_network() -> nn.Sequential:
    """Return an untrained CNN with 216 + 64 + 32 = 312 ReLUs."""
    return nn.Sequential(
        nn.Conv2d(1, 6, kernel_size=8, stride=4),
        nn.ReLU(),
        nn.Conv2d(6, 16, kernel_size=4, stride=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(64, 32),
        nn.ReLU(),
        nn.Linear(32, 10),
    )


def augment_images(images: Tensor) -> Tensor:
    """Apply a small random rotation, zoom and shift to each of `images`, shape [N, 1, 28, 28]."""
    rotation, zoom, shift_x, shift_y = 2 * torch.rand(4, len(images)) - 1
    scale = 1 + MAX_ZOOM * zoom
    cos, sin = scale * torch.cos(MAX_ROTATION * rotation), scale * torch.sin(MAX_ROTATION * rotation)
    transforms = torch.stack([cos, -sin, MAX_SHIFT * shift_x, sin, cos, MAX_SHIFT * shift_y], dim=1).view(-1, 2, 3)
    grid = functional.affine_grid(transforms, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, align_corners=False)


def blur_images(images: Tensor, max_length: float) -> Tensor:
    """Blur each of `images`, shape [N, 1, 28, 28], along a random path of at most `max_length` pixels."""
    radius = math.ceil(max_length / 2)
    lengths, angles = torch.rand(2, len(images), 1) * torch.tensor([max_length, math.pi])[:, None, None]
    positions, offsets = lengths * torch.linspace(-0.5, 0.5, 33), torch.arange(-radius, radius + 1)
    row_weights, column_weights = (
        (1 - (offsets - (positions * component)[:, :, None]).abs()).relu() for component in (angles.sin(), angles.cos())
    )
    kernels = row_weights.mT @ column_weights / positions.shape[1]
    padded = functional.pad(images, [radius] * 4, "replicate").transpose(0, 1)
    return functional.conv2d(padded, kernels[:, None], groups=len(images)).transpose(0, 1)


def compute_worst_case_logits(network: nn.Sequential, images: Tensor, labels: Tensor, radius: float) -> Tensor:
    """Return interval bounds on the logits, shape [N, 10], over the box of `radius` around each of `images`.

    The entry of the true class is its lower bound, and every other entry is an upper bound.
    """
    centre, half_width = images, torch.full_like(images, radius)
    for layer in network:
        if isinstance(layer, nn.ReLU):
            lower, upper = layer(centre - half_width), layer(centre + half_width)
            centre, half_width = (upper + lower) / 2, (upper - lower) / 2
        elif isinstance(layer, nn.Conv2d):
            centre, half_width = layer(centre), functional.conv2d(half_width, layer.weight.abs(), stride=layer.stride)
        elif isinstance(layer, nn.Linear):
            centre, half_width = layer(centre), functional.linear(half_width, layer.weight.abs())
        else:
            centre, half_width = layer(centre), layer(half_width)
    return centre + half_width * (1 - 2 * functional.one_hot(labels, 10))


def train_network(
    network: nn.Sequential, digits: Uint8Array, classes: Uint8Array, epochs: int = EPOCHS, max_blur_length: float = 0
) -> None:
    """Train `network` in place on `digits` and their labels `classes` for `epochs` epochs.

    A `max_blur_length` above 0 adds motion blur to the augmentation.
    The schedule is fixed and the final weights are used, so no validation set is required.
    """
    images, labels = torch.tensor(digits[:, None]) / 255, torch.tensor(classes).long()
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    step_count = epochs * math.ceil(len(images) / BATCH_SIZE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, LEARNING_RATE, total_steps=step_count)
    for epoch in range(epochs):
        # Ramp the radius up from 0: at the full radius, the interval loss would collapse an untrained network.
        radius = BOX_RADIUS * min(1, 2 * epoch / epochs)
        for batch in torch.randperm(len(images)).split(BATCH_SIZE):
            x, y = augment_images(images[batch]), labels[batch]
            if max_blur_length > 0:
                x = blur_images(x, max_blur_length)
            clean_loss = functional.cross_entropy(network(x), y)
            interval_loss = functional.cross_entropy(compute_worst_case_logits(network, x, y, radius), y)
            optimiser.zero_grad()
            torch.lerp(clean_loss, interval_loss, INTERVAL_LOSS_WEIGHT).backward()
            optimiser.step()
            schedule.step()


def prune_weights(network: nn.Sequential) -> None:
    """Set every parameter of `network` with a magnitude below `PRUNING_THRESHOLD` to 0."""
    with torch.no_grad():
        for weights in network.parameters():
            weights[weights.abs() < PRUNING_THRESHOLD] = 0


def to_onnx(network: nn.Sequential) -> onnx.ModelProto:
    """Convert `network` to an ONNX model with one node per layer.

    torch's exporters are not used, because they select newer opsets and add Reshape nodes.
    """
    nodes, weights = [], []
    tensors = ["image", *(f"hidden{index}" for index in range(1, len(network))), "logits"]
    for index, layer in enumerate(network):
        layer_weights = [
            numpy_helper.from_array(value.detach().numpy(), f"{name}{index}")
            for name, value in layer.named_parameters()
        ]
        weights += layer_weights
        node_arguments = (
            [tensors[index], *(weight.name for weight in layer_weights)],
            [tensors[index + 1]],
            f"layer{index}",
        )
        if isinstance(layer, nn.Conv2d):
            window_attributes = {"kernel_shape": layer.kernel_size, "strides": layer.stride}
            nodes.append(
                helper.make_node("Conv", *node_arguments, **window_attributes, pads=[0] * 4, dilations=[1, 1], group=1)
            )
        elif isinstance(layer, nn.Linear):
            nodes.append(helper.make_node("Gemm", *node_arguments, alpha=1.0, beta=1.0, transB=1))
        elif isinstance(layer, nn.Flatten):
            nodes.append(helper.make_node("Flatten", *node_arguments, axis=1))
        else:
            nodes.append(helper.make_node("Relu", *node_arguments))
    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 1, 28, 28])
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, [1, 10])
    graph = helper.make_graph(nodes, "demo", [image], [logits], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
    onnx.checker.check_model(model, full_check=True)
    return model


def from_onnx(path: Path) -> nn.Sequential:
    """Return the torch network with the weights in `path`, which must contain a model from `to_onnx`."""
    network = build_network()
    for weights, initializer in zip(network.parameters(), onnx.load(path).graph.initializer, strict=True):
        weights.data = torch.tensor(numpy_helper.to_array(initializer))
    return network


def compute_accuracy(path: Path, images: Uint8Array, labels: Uint8Array) -> float:
    """Return the fraction of `images` that the ONNX file `path` classifies correctly under onnxruntime."""
    session = onnxruntime.InferenceSession(path)
    inputs = (images / 255).astype(np.float32).reshape(-1, 1, 1, 28, 28)
    predictions = [np.argmax(session.run(None, {"image": x})[0]) for x in inputs]
    return float(np.mean(predictions == labels))


def main() -> None:
    """Train and prune the demo network, write it with its held-out digits, and print its accuracy."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--motion-blur", type=float, default=0, metavar="LENGTH", help="the longest blur, in pixels")
    parser.add_argument(
        "--out", type=Path, metavar="FILE.onnx", help="write only the network, and leave the demo as is"
    )
    arguments = parser.parse_args()
    if arguments.motion_blur and not arguments.out:
        parser.error("--motion-blur needs --out, because the demo itself is trained without blur")
    torch.set_num_threads(1)
    torch.manual_seed(SEED)
    images, labels = load_mnist()
    training, held_out = split_indices(labels)

    network = build_network()
    train_network(network, images[training], labels[training], max_blur_length=arguments.motion_blur)
    prune_weights(network)

    network_path = arguments.out or OUTPUT_DIRECTORY / "demo.onnx"
    network_path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(to_onnx(network), network_path)
    if not arguments.out:
        np.savez_compressed(OUTPUT_DIRECTORY / "digits.npz", images=images[held_out], labels=labels[held_out])
    for name, indices in ("training", training), ("held-out", held_out):
        accuracy = compute_accuracy(network_path, images[indices], labels[indices])
        print(f"{accuracy:.1%} of {len(indices):,} {name} digits are classified correctly")


if __name__ == "__main__":
    main()
