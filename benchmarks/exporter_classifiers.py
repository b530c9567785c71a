"""Small seeded classifiers from PyTorch's two exporters, skl2onnx and a Keras-style NHWC graph, for exporters.py.

Each has a function that computes its logits in its own framework, with no ONNX involved.
"""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import torch
from skl2onnx import to_onnx
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.svm import LinearSVC
from torch import nn
from torch.nn import functional

SIDE, CLASS_COUNT = 8, 5
IMAGE_SHAPE, INPUT_COUNT = (3, SIDE, SIDE), 3 * SIDE * SIDE
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])

# (body, input, normalisation, head)
TORCH_VARIANTS = [
    ("dense", "float", "none", "logits"),
    ("dense", "dynamic", "channel", "softmax"),
    ("dense", "unbatched", "none", "logits"),
    ("dense", "uint8", "scalar", "sigmoid"),
    ("dense", "batch4", "scalar", "logit"),
    ("batchnorm", "float", "none", "logsoftmax"),
    ("batchnorm", "nhwc", "channel", "both"),
    ("conv", "float", "channel", "logits"),
    ("conv", "dynamic", "scalar", "both"),
    ("conv", "unbatched", "channel", "softmax"),
    ("conv", "nhwc", "channel", "logit"),
    ("padded", "float", "channel", "logits"),
    ("padded", "uint8", "channel", "logsoftmax"),
    ("padded", "dynamic", "none", "sigmoid"),
    ("padded", "nhwc", "scalar", "logits"),
    ("squeeze", "batch4", "none", "logits"),
    ("squeeze", "float", "channel", "softmax"),
    ("attention", "batch4", "none", "logits"),
    ("token", "dynamic", "channel", "logits"),
    ("lstm", "batch4", "scalar", "softmax"),
]
# (body, input type, normalisation, head)
KERAS_VARIANTS = [
    ("dense", "float", "none", "softmax"),
    ("dense", "uint8", "channel", "sigmoid"),
    ("dense", "float", "scalar", "logits"),
    ("valid", "float", "none", "logits"),
    ("valid", "float", "scalar", "softmax"),
    ("valid", "uint8", "channel", "logits"),
    ("same", "float", "none", "sigmoid"),
    ("same", "float", "channel", "softmax"),
    ("same", "uint8", "scalar", "logit"),
    ("average", "float", "none", "softmax"),
    ("average", "float", "channel", "logits"),
    ("average", "uint8", "scalar", "sigmoid"),
]
# (estimator, scaler, class count, whether the export has a ZipMap)
SKLEARN_VARIANTS = [
    ("logistic", "none", CLASS_COUNT, True),
    ("logistic", "standard", CLASS_COUNT, False),
    ("logistic", "minmax", 2, True),
    ("logistic", "standard", 2, False),
    ("svc", "none", CLASS_COUNT, False),
    ("svc", "none", 2, False),
    ("mlp", "none", CLASS_COUNT, True),
    ("mlp", "none", CLASS_COUNT, False),
    ("mlp", "standard", CLASS_COUNT, True),
    ("mlp", "minmax", CLASS_COUNT, False),
    ("mlp", "none", 2, True),
    ("mlp", "standard", 2, False),
]


@dataclass(frozen=True)
class ExportedClassifier:
    """A classifier's input format, and the functions that export and evaluate it."""

    exporter: str
    variant: tuple[object, ...]
    layout: str
    pixel_max: int
    export_model: Callable[[Path], None]
    compute_logits: Callable[[np.ndarray], np.ndarray]  # from [C, H, W] in [0, 1]; one logit for a binary classifier

    @property
    def name(self) -> str:
        return "_".join(map(str, (self.exporter, *self.variant)))


def iterate_classifiers() -> Iterator[ExportedClassifier]:
    """Yield all classifiers, in a fixed order."""
    for exporter in ("torchscript", "dynamo"):
        yield from (_build_torch_classifier(exporter, variant, seed) for seed, variant in enumerate(TORCH_VARIANTS))
    yield from (_build_keras_classifier(variant, seed) for seed, variant in enumerate(KERAS_VARIANTS))
    yield from (_build_sklearn_classifier(variant, seed) for seed, variant in enumerate(SKLEARN_VARIANTS))


class TorchClassifier(nn.Module):
    """One of TORCH_VARIANTS."""

    def __init__(self, body: str, input_kind: str, normalisation: str, head: str) -> None:
        super().__init__()
        self.body, self.input_kind, self.normalisation, self.head = body, input_kind, normalisation, head
        self.register_buffer("mean", torch.tensor(MEAN).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(STD).view(3, 1, 1))
        self.dense, self.batchnorm = nn.Linear(INPUT_COUNT, 8), nn.BatchNorm1d(8)
        self.conv, self.padded_conv = nn.Conv2d(3, 2, 4, stride=4), nn.Conv2d(3, 2, 3, padding=1)
        self.wide_conv, self.conv_batchnorm = nn.Conv2d(3, 8, 4, stride=4), nn.BatchNorm2d(2)
        self.attention, self.lstm = nn.MultiheadAttention(8, 2), nn.LSTM(8, 8, batch_first=True)
        self.token = nn.Parameter(torch.randn(1, 1, 8))
        self.last = nn.Linear(8, 1 if head in ("logit", "sigmoid") else CLASS_COUNT)
        for batchnorm in (self.batchnorm, self.conv_batchnorm):
            batchnorm.running_mean.normal_(0, 0.1)
            batchnorm.running_var.uniform_(0.5, 2)

    def forward(self, x: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        if self.input_kind in ("uint8", "nhwc"):
            x = x.float() / 255
        logits = self.compute_logits(x.permute(0, 3, 1, 2) if self.input_kind == "nhwc" else x)
        match self.head:
            case "softmax":
                return logits.softmax(-1)
            case "logsoftmax":
                return logits.log_softmax(-1)
            case "sigmoid":
                return logits.sigmoid()
            case "both":
                return logits.softmax(-1), logits
        return logits

    def compute_logits(self, x: torch.Tensor) -> torch.Tensor:
        """Return the logits for the float image or batch `x`, with channels first and values in [0, 1]."""
        if self.normalisation != "none":
            x = (x - self.mean) / self.std if self.normalisation == "channel" else x * 2 - 1
        match self.body:
            case "dense":
                return self.last(self.dense(x.flatten(-3)).relu())
            case "batchnorm":
                return self.last(self.batchnorm(self.dense(x.flatten(1)).relu()))
            case "conv":
                return self.last(self.conv(x).relu().flatten(-3))
            case "padded":
                features = functional.max_pool2d(self.conv_batchnorm(self.padded_conv(x)).relu(), 4)
                return self.last(features.reshape(features.size(0), -1))
            case "squeeze":
                return self.last(functional.adaptive_avg_pool2d(self.wide_conv(x).relu(), 1).squeeze())
        tokens = self.wide_conv(x).flatten(2).transpose(1, 2)
        if self.body == "lstm":
            return self.last(self.lstm(tokens)[0][:, -1])
        if self.body == "token":
            return self.last(torch.cat([self.token.expand(tokens.size(0), -1, -1), tokens], 1).relu().mean(1))
        sequence = tokens.transpose(0, 1)
        return self.last(self.attention(sequence, sequence, sequence)[0].mean(0))


def _build_torch_classifier(exporter: str, variant: tuple[str, str, str, str], seed: int) -> ExportedClassifier:
    torch.manual_seed(seed)
    model, input_kind = TorchClassifier(*variant).eval().requires_grad_(False), variant[1]
    shapes = {"unbatched": IMAGE_SHAPE, "batch4": (4, *IMAGE_SHAPE), "nhwc": (1, SIDE, SIDE, 3)}
    is_integer, is_dynamic = input_kind in ("uint8", "nhwc"), input_kind == "dynamic"
    example = torch.zeros(shapes.get(input_kind, (1 + is_dynamic, *IMAGE_SHAPE)))

    def export_model(path: Path) -> None:
        options: dict[str, object] = {"dynamo": exporter == "dynamo", "input_names": ["x"]}
        if exporter == "dynamo":
            options |= {"external_data": False, "dynamic_shapes": ({0: "batch"},) if is_dynamic else None}
        elif is_dynamic:
            options["dynamic_axes"] = {"x": {0: "batch"}}
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(model, (example.byte() if is_integer else example,), path, verbose=False, **options)

    def compute_logits(image: np.ndarray) -> np.ndarray:
        return model.compute_logits(torch.tensor(image[None], dtype=torch.float32)).numpy().ravel()

    layout = "hwc" if input_kind == "nhwc" else "chw"
    return ExportedClassifier(exporter, variant, layout, 255 if is_integer else 1, export_model, compute_logits)


def _build_keras_classifier(variant: tuple[str, str, str, str], seed: int) -> ExportedClassifier:
    """Return a classifier in the form that tf2onnx gives a Keras model: NHWC, with a Transpose around each Conv."""
    body, input_type, normalisation, head = variant
    rng, pixel_max = np.random.default_rng(seed), 255 if input_type == "uint8" else 1
    output_count = 1 if head in ("logit", "sigmoid") else CLASS_COUNT
    feature_count = {"dense": INPUT_COUNT, "valid": 36, "same": 64, "average": 4}[body]
    shapes = {"k": (4, 3, 3, 3), "kb": (4,), "w1": (feature_count, 8), "b1": (8,), "w2": (8, output_count)}
    weights = {name: np.float32(rng.normal(size=shape) / shape[0] ** 0.5) for name, shape in shapes.items()}
    weights |= {"b2": np.float32(rng.normal(size=output_count))}
    constants = weights | {
        "gain": np.float32(2 / pixel_max),
        "shift": np.float32(-1),
        "mean": MEAN.reshape(1, 1, 1, 3) * pixel_max,
        "std": STD.reshape(1, 1, 1, 3) * pixel_max,
        "flat": np.int64([-1, feature_count]),
        "spatial": np.int64([2, 3]),
    }
    pixels = "pixels" if input_type == "uint8" else "x"
    normalised = pixels if normalisation == "none" else "n"
    padding = 'auto_pad = "SAME_UPPER"' if body == "same" else "pads = [0, 0, 0, 0]"
    conv = f"""t = Transpose <perm = [0, 3, 1, 2]> ({normalised})
        c = Conv <kernel_shape = [3, 3], strides = [1, 1], dilations = [1, 1], group = 1, {padding}> (t, k, kb)
        a = Relu(c)"""
    pool = """p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (a)
        u = Transpose <perm = [0, 2, 3, 1]> (p) f = Reshape(u, flat)"""
    nodes = [
        "pixels = Cast <to = 1> (x)" if input_type == "uint8" else "",
        {
            "none": "",
            "scalar": f"m = Mul({pixels}, gain) n = Add(m, shift)",
            "channel": f"m = Sub({pixels}, mean) n = Div(m, std)",
        }[normalisation],
        {
            "dense": f"f = Reshape({normalised}, flat)",
            "average": f"{conv} g = GlobalAveragePool(a) f = Squeeze(g, spatial)",
        }.get(body, f"{conv} {pool}"),
        "m1 = MatMul(f, w1) h = Add(m1, b1) r = Relu(h) m2 = MatMul(r, w2) z = Add(m2, b2)",
        {"softmax": "y = Softmax(z)", "sigmoid": "y = Sigmoid(z)"}.get(head, ""),
    ]

    def export_model(path: Path) -> None:
        model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 15]>
            net ({input_type}[N, {SIDE}, {SIDE}, 3] x) => (float[N, {output_count}] {"y" if nodes[-1] else "z"})
            {{ {" ".join(nodes)} }}""")
        operands = {name for node in model.graph.node for name in node.input}
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(np.asarray(constants[name]), name) for name in constants if name in operands
        )
        onnx.save(model, path)

    def compute_logits(image: np.ndarray) -> np.ndarray:
        per_channel = (image - MEAN[:, None, None]) / STD[:, None, None]
        x = torch.tensor({"none": image, "scalar": 2 * image - 1, "channel": per_channel}[normalisation]).float()
        if body != "dense":
            x = functional.conv2d(x, *map(torch.tensor, (weights["k"], weights["kb"])), padding=int(body == "same"))
            x = x.relu().mean((1, 2), keepdim=True) if body == "average" else functional.max_pool2d(x.relu(), 2)
        hidden = np.maximum(x.permute(1, 2, 0).numpy().ravel() @ weights["w1"] + weights["b1"], 0)
        return hidden @ weights["w2"] + weights["b2"]

    return ExportedClassifier("keras", variant, "hwc", pixel_max, export_model, compute_logits)


def _build_sklearn_classifier(variant: tuple[str, str, int, bool], seed: int) -> ExportedClassifier:
    estimator_name, scaler_name, class_count, has_zip_map = variant
    estimator = {
        "logistic": LogisticRegression,
        "svc": LinearSVC,
        "mlp": partial(MLPClassifier, (8,), max_iter=30),
    }[estimator_name](random_state=seed)
    scalers = {"none": [], "standard": [StandardScaler()], "minmax": [MinMaxScaler()]}[scaler_name]
    samples = np.random.default_rng(seed).random((100, INPUT_COUNT))
    with warnings.catch_warnings(action="ignore"):
        pipeline = make_pipeline(*scalers, estimator).fit(samples, np.arange(100) % class_count)

    def export_model(path: Path) -> None:
        options = None if estimator_name == "svc" else {id(estimator): {"zipmap": has_zip_map}}
        onnx.save(to_onnx(pipeline if scalers else estimator, np.float32(samples[:1]), options=options), path)

    def compute_logits(image: np.ndarray) -> np.ndarray:
        if estimator_name == "mlp":
            return np.log(pipeline.predict_proba(image.reshape(1, -1))).ravel()
        scores = pipeline.decision_function(image.reshape(1, -1)).ravel()
        is_mirrored = estimator_name == "logistic" and class_count == 2  # skl2onnx exports its logit z as [-z, z]
        return np.hstack([-scores, scores]) if is_mirrored else scores

    return ExportedClassifier("skl2onnx", variant, "chw", 1, export_model, compute_logits)
