"""Determine the shape and axis order (layout) of the image in a network's input. Ambiguous inputs are rejected."""

import logging
import math

import numpy as np

from dualvnn.arrays import FloatArray, ImageShape, InputDimensions
from dualvnn.errors import InputError
from dualvnn.input_format import InputFormat
from dualvnn.options import Layout

logger = logging.getLogger(__name__)


def infer_layout(dims: InputDimensions) -> tuple[ImageShape, Layout] | None:
    """Return the image shape (C, H, W) and layout that the input dimensions `dims` imply, or None if ambiguous.

    Axes of size 1 are ignored. The spatial axes are height, then width; a channel axis of size 3 precedes or follows
    them.
    """
    match [size for size in dims if size != 1]:
        case [int(height), int(width)] if min(height, width) > 3:
            return (1, height, width), "chw"
        case [3, int(height), int(width)] if width != 3:
            return (3, height, width), "chw"
        case [int(height), int(width), 3] if height != 3:
            return (3, height, width), "hwc"
    return None


def resolve_layout(
    input_name: str,
    dims: InputDimensions,
    shape: ImageShape | None,
    layout: Layout | None,
    reshape_target: tuple[int, ...] | None = None,
) -> tuple[tuple[int, ...], ImageShape, Layout]:
    """Return the concrete input shape, the image shape (C, H, W) and the layout for an input with dimensions `dims`.

    `shape` and `layout` are the user's options, or None. `reshape_target` is the shape to which the graph first
    reshapes its input, if it does; `dims` may then not reflect the real axis order. Raise InputError if the layout is
    ambiguous or contradicts `dims`.
    """
    input_description = f"input '{input_name}' with shape [{', '.join(str(size or '?') for size in dims)}]"
    if None in dims:
        if shape is None:
            raise InputError(f"{input_description} has no fixed size. Give one, for example --image-shape 3x224x224.")
        dims = _resolve_symbolic_dims(dims, shape, layout, input_description)
    input_shape = tuple(size or 0 for size in dims)
    inferred = infer_layout(input_shape)
    if inferred and reshape_target is not None:
        if shape and layout and math.prod(shape) == math.prod(input_shape):
            if not _is_same_axis_order((shape, layout), inferred):
                logger.warning(
                    f"{input_description} implies {format_shape(inferred[0])} in layout {inferred[1]}. "
                    "The options override that."
                )
            return input_shape, shape, layout
        reshape_inferred = infer_layout(tuple(size for size in reshape_target if size > 0))
        if reshape_inferred and reshape_inferred[0] == inferred[0] and reshape_inferred[1] != inferred[1]:
            raise InputError(
                f"cannot determine the image layout of {input_description}: "
                f"the graph reshapes it to {list(reshape_target)}.\n"
                f"Give its shape and order, for example --image-shape {format_shape(reshape_inferred[0])} --layout "
                f"{reshape_inferred[1]}."
            )
    if shape is None and inferred and layout in (None, inferred[1]):
        return input_shape, *inferred
    if shape is None and inferred and layout:  # Reinterpret the same axes in the order of --layout.
        sizes = [size for size in input_shape if size != 1]
        sizes = sizes if len(sizes) == 3 else [*sizes, 1] if layout.endswith("c") else [1, *sizes]
        channels, height, width = (sizes[layout.index(axis)] for axis in "chw")
        shape = (channels, height, width) if channels in (1, 3) else inferred[0]
    if shape is None or not (layout or inferred):
        raise InputError(
            f"cannot determine the image layout of {input_description}.\n{_format_layout_hint(input_shape, shape)}"
        )
    layout = layout or (inferred[1] if inferred else "chw")
    axis_sizes = [size for size in _order_axis_sizes(shape, layout) if size != 1]
    if math.prod(shape) != math.prod(input_shape) or (
        inferred and axis_sizes != [size for size in input_shape if size != 1]
    ):
        hint = f"It implies --image-shape {format_shape(inferred[0])} --layout {inferred[1]}." if inferred else None
        raise InputError(
            f"a {format_shape(shape)} image in layout {layout} does not match {input_description}.\n"
            f"{hint or _format_layout_hint(input_shape, None)}"
        )
    return input_shape, shape, layout


def find_smoother_layout(input_format: InputFormat, input_tensor: FloatArray) -> Layout | None:
    """Return another layout in which the flat `input_tensor` has a much lower total variation, or None.

    A graph may declare one axis order and reshape to another. Its outputs cannot reveal that, but the smoothness of the
    image can.
    """
    channels, height, width = input_format.shape
    if channels == 1 or min(height, width) < 8:
        return None
    other_layout: Layout = "chw" if input_format.layout.endswith("c") else "hwc"
    current_variation, other_variation = (
        _compute_total_variation(candidate.unflatten_image(input_tensor))
        for candidate in (input_format, input_format.model_copy(update={"layout": other_layout}))
    )
    return other_layout if other_variation < current_variation / 1.5 else None


def format_shape(shape: ImageShape) -> str:
    """Return `shape` in the syntax of --image-shape, such as "3x32x32"."""
    return "x".join(map(str, shape))


def _is_same_axis_order(first: tuple[ImageShape, Layout], second: tuple[ImageShape, Layout]) -> bool:
    is_same_grey_order = first[0][0] == 1 and first[1].replace("c", "") == second[1].replace("c", "")
    return first[0] == second[0] and (is_same_grey_order or first[1] == second[1])


def _compute_total_variation(image: FloatArray) -> float:
    """Return the mean absolute difference of adjacent pixels in `image` [C, H, W], summed over both spatial axes."""
    return float(sum(np.abs(np.diff(image, axis=axis)).mean() for axis in (1, 2)))


def _order_axis_sizes(shape: ImageShape, layout: Layout) -> list[int]:
    return [shape["chw".index(axis)] for axis in layout]


def _resolve_symbolic_dims(
    dims: InputDimensions, shape: ImageShape, layout: Layout | None, input_description: str
) -> InputDimensions:
    """Return `dims` with each symbolic size (None) replaced by the value that the image `shape` implies."""
    matching_shapes = set()
    layouts: list[Layout] = [layout] if layout else ["chw", "hwc"]
    for order in layouts:
        ordered_sizes = _order_axis_sizes(shape, order)
        for sizes in (ordered_sizes, [size for size in ordered_sizes if size != 1], [math.prod(shape)]):
            resolved = (1,) * (len(dims) - len(sizes)) + tuple(sizes)
            if len(resolved) == len(dims) and all(
                declared in (None, size) for declared, size in zip(dims, resolved, strict=True)
            ):
                matching_shapes.add(resolved)
                break
    if len(matching_shapes) > 1:
        raise InputError(f"cannot determine the image layout of {input_description}. Add --layout chw or --layout hwc.")
    if not matching_shapes:
        raise InputError(
            f"a {format_shape(shape)} image does not match {input_description}. Correct --image-shape or --layout."
        )
    return matching_shapes.pop()


def _format_layout_hint(dims: tuple[int, ...], shape: ImageShape | None) -> str:
    """Return the hint for a layout error, with an example --image-shape if `shape` or a square image matches `dims`."""
    size = math.prod(dims)
    square_shapes = [(c, side, side) for c in (1, 3) if c * (side := math.isqrt(size // c)) ** 2 == size and side > 3]
    if shape is None and (not square_shapes or sum(size > 1 for size in dims) > 2):
        return (
            f"It has {size:,} values, and dualvnn supports only grey and colour image classifiers. "
            "If this is one, give its --image-shape CxHxW and its --layout."
        )
    return (
        f"Give its shape and order, for example --image-shape {format_shape(shape or square_shapes[0])} --layout chw. "
        "PyTorch flattens as chw, Keras as hwc and MATLAB as cwh; VNN-COMP's cora is whc."
    )
