"""The ONNX operators that the main verifiers read, from their sources. An attribute can still be refused."""

from collections import defaultdict
from collections.abc import Iterable

# maraboupy/parsers/ONNXParser.py, without Cast and Resize, which it reads only in special cases
_MARABOU_OPERATORS = {
    *("Add", "BatchNormalization", "Concat", "Constant", "Conv", "Dropout", "Flatten", "Gemm", "Identity", "LeakyRelu"),
    *("MatMul", "MaxPool", "Mul", "Relu", "Reshape", "Sigmoid", "Softmax", "Split", "Squeeze", "Sub", "Tanh"),
    *("Transpose", "Unsqueeze"),
}
# onnx2pytorch/convert/operations.py converts each, and auto_LiRPA/operators/ has a class that bounds the result
_NEURALSAT_OPERATORS = _MARABOU_OPERATORS | {
    *("Abs", "Atan", "AveragePool", "Cast", "Clip", "ConstantOfShape", "ConvTranspose", "Cos", "Div", "Equal", "Exp"),
    *("Expand", "Floor", "Gather", "GlobalAveragePool", "Log", "Max", "Min", "Neg", "Not", "Pad", "Pow", "Range"),
    *("Reciprocal", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "Resize", "Shape", "Sign", "Sin", "Slice"),
    *("Softplus", "Sqrt", "Tan", "Upsample", "Where"),
}
READABLE_OPERATORS = {
    # 0.8.1, with later versions of NeuralSAT's two libraries. They list Tile, but trace it to an unsupported If.
    "alpha-beta-CROWN": _NEURALSAT_OPERATORS,
    "NeuralSAT": _NEURALSAT_OPERATORS,  # 0.2.17
    "Marabou": _MARABOU_OPERATORS,  # 2.0.0
}


def describe_unread_operators(operators: Iterable[str]) -> list[str]:
    """Return a phrase for each group of `operators` that the same verifiers, and not all of them, read."""
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for operator in sorted(operators):
        groups[tuple(name for name, readable in READABLE_OPERATORS.items() if operator in readable)].append(operator)
    descriptions = []
    for readers, group in groups.items():
        if others := [name for name in READABLE_OPERATORS if name not in readers]:
            description = f"{_join_names(group)}, which {_join_names(others)} cannot read"
            descriptions.append(f"{description}; {_join_names(readers)} can" if readers else description)
    return descriptions


def _join_names(names: Iterable[str]) -> str:
    *leading_names, last_name = names
    return f"{', '.join(leading_names)} and {last_name}" if leading_names else last_name
