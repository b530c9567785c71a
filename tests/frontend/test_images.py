"""Tests of decoding image files and adapting them to an input shape."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from dualvnn.errors import InputError
from dualvnn.frontend.datasets.image_files import load_image

rng = np.random.default_rng(0)
RGB = rng.integers(0, 256, (6, 9, 3), np.uint8)
GREY = rng.integers(0, 256, (6, 9), np.uint8)
GREY_16_BIT = rng.integers(0, 65536, (6, 9), np.uint16)


def save_and_load_image(tmp_path, image, shape, name="p.png", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(tmp_path / name, **options)
    return load_image(tmp_path / name, shape)


def assert_pixel_values(loaded_image, expected, max_pixel_value=255):
    assert loaded_image.pixels.dtype == np.float64
    np.testing.assert_array_equal(loaded_image.pixels, np.atleast_3d(expected).transpose(2, 0, 1) / max_pixel_value)


def encode_png(height, width, bit_depth, colour_type, rows):
    """Return PNG bytes with the given header fields and raw `rows`, including variants that Pillow cannot write."""
    header = struct.pack(">IIBBBBB", width, height, bit_depth, colour_type, 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(b"".join(b"\0" + row for row in rows)), b"IEND"
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize("name", ["p.png", "p.BMP", "p.Tiff", "p.webp"])
def test_lossless_formats_decode_to_exact_pixels(tmp_path, name):
    loaded_image = save_and_load_image(tmp_path, RGB, (3, 6, 9), name, lossless=True)
    assert_pixel_values(loaded_image, RGB)
    assert loaded_image.conversions == ()


@pytest.mark.parametrize(("mode", "colour"), [("RGB", (255, 100, 0)), ("CMYK", (0, 155, 255, 0))])
def test_jpeg_decoding_preserves_colour(tmp_path, mode, colour):
    loaded_image = save_and_load_image(tmp_path, Image.new(mode, (9, 6), colour), (3, 6, 9), "p.jpg", quality=100)
    np.testing.assert_allclose(loaded_image.pixels[:, 2, 3] * 255, [255, 100, 0], atol=2)


def test_greyscale_and_rgb_conversions_match_pillow(tmp_path):
    colours = np.random.default_rng(1).integers(0, 256, (200, 300, 3), np.uint8)
    loaded_image = save_and_load_image(tmp_path, colours, (1, 200, 300))
    assert_pixel_values(loaded_image, np.asarray(Image.fromarray(colours).convert("L")))
    assert loaded_image.conversions == ("turned to grey",)
    assert_pixel_values(save_and_load_image(tmp_path, GREY, (3, 6, 9)), np.dstack([GREY] * 3))
    assert_pixel_values(save_and_load_image(tmp_path, GREY > 99, (1, 6, 9)), (GREY > 99) * 255)


def test_palette_image_decodes_colours_and_transparency(tmp_path):
    palette = np.array([[10, 20, 30], [200, 0, 90], [0, 0, 0]], np.uint8)
    image = Image.fromarray(GREY % 3)
    image.putpalette(palette.tobytes())
    assert_pixel_values(save_and_load_image(tmp_path, image, (3, 6, 9)), palette[GREY % 3])
    palette[2] = 255
    assert_pixel_values(save_and_load_image(tmp_path, image, (3, 6, 9), transparency=2), palette[GREY % 3])


@pytest.mark.parametrize("colours", [RGB, RGB[..., :1]])
def test_alpha_is_composited_over_white(tmp_path, colours):
    shape, opacity = (colours.shape[2], 6, 9), GREY[..., None] / 255
    loaded_image = save_and_load_image(tmp_path, np.dstack([colours, GREY]), shape)
    assert_pixel_values(loaded_image, np.rint(colours * opacity + 255 * (1 - opacity)))
    assert loaded_image.conversions == ("laid over white",)
    assert save_and_load_image(tmp_path, np.dstack([colours, GREY | 255]), shape).conversions == ()


@pytest.mark.parametrize(("name", "dtype"), [("p.png", "<u2"), ("p.tif", "<u2"), ("p.tif", ">u2")])
def test_16_bit_grey_is_scaled_and_not_clipped(tmp_path, name, dtype):
    assert_pixel_values(save_and_load_image(tmp_path, GREY_16_BIT.astype(dtype), (1, 6, 9), name), GREY_16_BIT, 65535)
    assert_pixel_values(save_and_load_image(tmp_path, GREY.astype(dtype), (1, 6, 9), name), GREY, 65535)


def test_resizing_preserves_16_bit_quantisation(tmp_path):
    loaded_image = save_and_load_image(tmp_path, np.full((12, 18), 40_001, np.uint16), (1, 6, 9))
    assert_pixel_values(loaded_image, np.full((6, 9), 40_001), 65535)


def test_16_bit_colour_reduction_is_reported(tmp_path):
    rows = [row.tobytes() for row in (RGB.astype(np.uint16) * 257).astype(">u2")]
    (tmp_path / "p.png").write_bytes(encode_png(6, 9, 16, 2, rows))
    loaded_image = load_image(tmp_path / "p.png", (3, 6, 9))
    assert_pixel_values(loaded_image, RGB)
    assert loaded_image.conversions == ("reduced to 8 bits",)


def test_float_tiff_requires_valid_pixel_range(tmp_path):
    assert_pixel_values(save_and_load_image(tmp_path, GREY / np.float32(255), (1, 6, 9), "p.tif"), GREY)
    with pytest.raises(InputError, match="not pixel values"):
        save_and_load_image(tmp_path, GREY - np.float32(99), (1, 6, 9), "p.tif")


@pytest.mark.parametrize("name", ["p.png", "p.tif", "p.webp"])
@pytest.mark.parametrize(
    ("orientation", "expected"),
    [(2, RGB[:, ::-1]), (3, RGB[::-1, ::-1]), (6, np.rot90(RGB, -1)), (8, np.rot90(RGB))],
)
def test_exif_orientation_is_applied_once(tmp_path, name, orientation, expected):
    exif = Image.Exif()
    exif[274] = orientation
    loaded_image = save_and_load_image(tmp_path, RGB, (3, *expected.shape[:2]), name, exif=exif, lossless=True)
    assert_pixel_values(loaded_image, expected)
    assert loaded_image.conversions == ("turned upright",)


@pytest.mark.parametrize(
    ("size", "scaled_size", "crop"),
    [
        ((30, 100), (6, 20), np.s_[:, 6:14]),
        ((50, 20), (20, 8), np.s_[7:13]),
        ((3, 5), (6, 10), np.s_[:, 1:9]),
    ],
)
def test_image_is_resized_and_centre_cropped_to_input_shape(tmp_path, size, scaled_size, crop):
    image = Image.fromarray(np.random.default_rng(2).integers(0, 256, (*size, 3), np.uint8))
    loaded_image = save_and_load_image(tmp_path, image, (3, 6, 8))
    assert_pixel_values(loaded_image, np.asarray(image.resize(scaled_size[::-1], Image.Resampling.BILINEAR))[crop])
    assert loaded_image.conversions == ("scaled and centre-cropped to 6x8",)


def test_dropping_additional_frames_is_reported(tmp_path):
    loaded_image = save_and_load_image(
        tmp_path, RGB, (3, 6, 9), "p.tif", save_all=True, append_images=[Image.fromarray(GREY)]
    )
    assert_pixel_values(loaded_image, RGB)
    assert loaded_image.conversions == ("cut to the first frame",)


@pytest.mark.parametrize("side", [13_000, 100_000])
def test_oversized_image_is_rejected_from_header(tmp_path, side):
    (tmp_path / "p.png").write_bytes(encode_png(side, side, 8, 0, []))
    with pytest.raises(InputError, match="limit of 150,000,000"):
        load_image(tmp_path / "p.png", (1, 6, 9))


def test_resize_exceeding_pixel_limit_is_rejected(tmp_path):
    with pytest.raises(InputError, match="scaled to cover"):
        save_and_load_image(tmp_path, np.zeros((1, 50_000), np.uint8), (1, 224, 224))


@pytest.mark.parametrize("file_format", ["PNG", "JPEG", "BMP", "TIFF", "WEBP"])
@pytest.mark.parametrize("fraction", [0, 0.02, 0.5, 0.8])
def test_truncated_image_is_rejected(tmp_path, file_format, fraction):
    buffer = io.BytesIO()
    Image.fromarray(np.random.default_rng(3).integers(0, 256, (40, 60, 3), np.uint8)).save(buffer, file_format)
    (tmp_path / "p.png").write_bytes(buffer.getvalue()[: int(fraction * buffer.tell())])
    with pytest.raises(InputError, match=r"p\.png.*Get a complete"):
        load_image(tmp_path / "p.png", (3, 6, 9))


def test_unsupported_format_with_supported_suffix_is_rejected(tmp_path):
    with pytest.raises(InputError, match="is not PNG, JPEG"):
        save_and_load_image(tmp_path, RGB, (3, 6, 9), format="GIF")
