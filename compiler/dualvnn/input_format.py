"""The mapping from pixels P in [0, pixel_max] to a network's input X = (P - mean) / std, and its axis order."""

import math

import numpy as np
from pydantic import BaseModel, ConfigDict

from dualvnn.arrays import FloatArray, ImageShape
from dualvnn.options import ChannelOrder, Layout


class InputFormat(BaseModel):
    """The shape, layout and normalisation of a network's input.

    Pixel arrays have shape [C, H, W], and flat inputs have d = C * H * W elements. Pixel arrays, `mean` and `std` use
    the network's channel order.
    """

    model_config = ConfigDict(frozen=True, defer_build=True)

    shape: ImageShape
    layout: Layout
    channels: ChannelOrder = "rgb"
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    pixel_max: float | None = 1.0  # None only if `raw` is set and the pixel range is unknown
    raw: bool = False

    @property
    def element_count(self) -> int:
        """The number d of elements in the network's input."""
        return math.prod(self.shape)

    @property
    def rgb_step(self) -> int:
        """The slice step for which `image[::rgb_step]` converts between the network's channel order and RGB."""
        return -1 if self.channels == "bgr" else 1

    def flatten_images(self, images: FloatArray) -> FloatArray:
        """Flatten `images` from shape [..., C, H, W] to [..., d], in the axis order of `layout`."""
        source_axes = [axis - 3 for axis in map("chw".index, self.layout)]
        return np.moveaxis(images, source_axes, (-3, -2, -1)).reshape(*images.shape[:-3], self.element_count)

    def unflatten_image(self, flat_image: FloatArray) -> FloatArray:
        """Reshape `flat_image` from [d], in the axis order of `layout`, to [C, H, W]."""
        sizes = [self.shape["chw".index(axis)] for axis in self.layout]
        return flat_image.reshape(sizes).transpose([self.layout.index(axis) for axis in "chw"])

    def normalise_pixels(self, pixels: FloatArray) -> FloatArray:
        """Return `(pixels - mean) / std` for `pixels` of shape [..., C, H, W]."""
        return np.asarray((pixels - _to_channel_array(self.mean)) / _to_channel_array(self.std))

    def to_input_tensor(self, pixels: FloatArray) -> FloatArray:
        """Convert `pixels`, shape [..., C, H, W], to the normalised float32 network input, shape [..., d]."""
        return self.flatten_images(self.normalise_pixels(pixels)).astype(np.float32)

    def to_pixels(self, input_tensor: FloatArray) -> FloatArray:
        """Convert `input_tensor`, shape [d], to pixels of shape [C, H, W]; the inverse of `to_input_tensor`."""
        return np.asarray(
            self.unflatten_image(input_tensor) * _to_channel_array(self.std) + _to_channel_array(self.mean)
        )

    def compute_input_range(self) -> FloatArray:
        """Return the network inputs for the pixel values 0 and `pixel_max`, shape [2, d]."""
        assert self.pixel_max is not None
        return self.flatten_images(self.normalise_pixels(np.multiply.outer([0, self.pixel_max], np.ones(self.shape))))

    def to_perturbation_domain(self, pixels: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the image that perturbations apply to, and the divisor that converts its units to input units.

        Both have shape [C, H, W]. They are `pixels` and `std`, or the normalised `pixels` and 1 if `raw` is set.
        """
        return (
            (self.normalise_pixels(pixels), np.ones(self.shape))
            if self.raw
            else (pixels, self._broadcast_to_image_shape(self.std))
        )

    def compute_noise_unit(self) -> FloatArray:
        """Return the noise radius of each input element for `--noise 1`, shape [d], in input units."""
        if self.raw or self.pixel_max is None:
            return np.ones(self.element_count)
        return self.flatten_images(self.pixel_max / self._broadcast_to_image_shape(self.std))

    def _broadcast_to_image_shape(self, values: tuple[float, ...]) -> FloatArray:
        return np.broadcast_to(_to_channel_array(values), self.shape)


def _to_channel_array(values: tuple[float, ...]) -> FloatArray:
    """Return the per-channel `values` with shape [C, 1, 1], which broadcasts against an image."""
    return np.array(values)[:, None, None]
