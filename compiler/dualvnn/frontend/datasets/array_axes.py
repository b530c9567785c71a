"""Infer the batch, height, width and channel axes of an image array."""

import math
from typing import Any

from numpy.typing import NDArray

from dualvnn.arrays import ImageShape
from dualvnn.errors import InputError
from dualvnn.options import Layout

_CHANNEL_COUNTS = (1, 3, 4)
_MAX_ASPECT_RATIO = 4
_MIN_FLAT_IMAGE_SIZE = 28 * 28


def to_nhwc(array: NDArray[Any], shape: ImageShape, layout: Layout, source: str, is_input_tensor: bool) -> NDArray[Any]:
    """Return a view of `array` with shape [N, H, W, C], for a network with image `shape` (C, H, W) and `layout`.

    An axis order that matches `shape` exactly is preferred, then one with the same channel count, then any other. With
    `is_input_tensor`, only an exact match is accepted. Raise InputError, naming `source`, unless exactly one order
    ranks highest.
    """
    channels, height, width = shape
    if array.ndim == 5 and array.shape[1] == 1:  # a stack of batches of one
        array = array[:, 0]
    orders = {2: ["hw"], 3: ["hwc", "chw", "nhw"], 4: ["nhwc", "nchw"]}.get(array.ndim, [])
    if is_input_tensor and "wh" in layout:  # The input tensor is width-first, with its channel axis as in `layout`.
        transposed_orders = [order.replace("hw", "wh") for order in orders]
        orders = [order for order in transposed_orders if "c" not in order or order.endswith(layout)]
    views = {order: _transpose_to_nhwc(array, order) for order in orders}
    if array.ndim == 3 and len(array) == 1:  # One channel and one image are equivalent interpretations.
        del views[orders[-1]]

    matching_views = {order: view for order, view in views.items() if view.shape[1:] == (height, width, channels)}
    if not matching_views and _is_flat(array.shape, math.prod(shape)):
        axis_sizes = dict(zip("chw", shape, strict=True))
        return _transpose_to_nhwc(array.reshape(-1, *(axis_sizes[axis] for axis in layout)), f"n{layout}")
    if not matching_views and not is_input_tensor:
        plausible_views = {
            order: view for order, view in views.items() if _is_plausible_order(order, view.shape, shape)
        }
        matching_views = {
            order: view for order, view in plausible_views.items() if view.shape[3] == channels
        } or plausible_views
    if len(matching_views) == 1:
        return next(iter(matching_views.values()))

    array_description = f"{source}, with shape {list(array.shape)},"
    if matching_views:
        problem = f"{array_description} could be {' or '.join(order.upper() for order in matching_views)}"
    elif is_input_tensor:
        problem = f"{array_description} does not match the input, and --raw neither scales nor converts it"
    else:
        problem = f"cannot determine the axes of {array_description.removesuffix(',')}"
    raise InputError(
        f"{problem}. The network takes {channels}x{height}x{width} (channels, height, width). Save it flat "
        f"as [N, {math.prod(shape)}] in the network's order, or as [N, height, width, channels]."
    )


def _transpose_to_nhwc(array: NDArray[Any], order: str) -> NDArray[Any]:
    """Return `array`, whose axes are in `order`, as [N, H, W, C], with size 1 for each missing axis."""
    missing_axes = "".join(axis for axis in "nhwc" if axis not in order)
    return array[(None,) * len(missing_axes)].transpose([(missing_axes + order).index(axis) for axis in "nhwc"])


def _is_flat(axis_sizes: tuple[int, ...], size: int) -> bool:
    return axis_sizes == (size,) or [axis_size for axis_size in axis_sizes[1:] if axis_size != 1] == [size]


def _is_plausible_order(order: str, axis_sizes: tuple[int, ...], shape: ImageShape) -> bool:
    """Return whether `axis_sizes` (N, H, W, C), read in `order`, are plausibly images to adapt to `shape`."""
    image_count, height, width, channels = axis_sizes
    if channels not in (*_CHANNEL_COUNTS, shape[0]):
        return False
    if (height, width) == shape[1:]:
        return True
    if min(height, width) <= max(_CHANNEL_COUNTS):
        return False
    if order == "hw":  # It may be flat images of another size, or with a column of labels.
        sizes = [(width - label_column_count) / plane_count for label_column_count in (0, 1) for plane_count in (1, 3)]
        is_square_when_flat = any(math.sqrt(size).is_integer() for size in sizes)
        is_elongated = max(height, width) > _MAX_ASPECT_RATIO * min(height, width)
        return not (is_elongated or (is_square_when_flat and width >= _MIN_FLAT_IMAGE_SIZE))
    return order != "nhw" or (image_count, height) != shape[1:]  # MATLAB puts the batch axis last.
