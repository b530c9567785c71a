"""Generate the inputs that commands.py times. They are seeded random data, so that no command is tuned to them.

Each `prepare_*` function writes the inputs of one command, at a given size, to the working directory.
"""

import json
import math
import sys
from pathlib import Path

import numpy as np
import onnx
import skimage.data
from onnx import numpy_helper
from PIL import Image

import camera_shake_pairs
import dualvnn
from dualvnn.verification.store import ResultStore
from dualvnn.verifiers import locate
from report_speed import generate_fake_results

IMAGE_SIZE = 32
# Fused, so that Marabou's tableau has no row for each pixel.
ONE_SET = 'kernel = "motion:20-50"\nkernel_size = 3\nstrength = 0.2\nnoise = 0\nencoding = "fused"\ntimeout = 10\n'
TEN_SETS = """
[[grid]]
kernel = "none"
noise = ["2/255", "6/255"]

[[grid]]
kernel = ["motion:20-50", "defocus"]
kernel_size = [3, 7]
noise = [0, "2/255"]
"""
# The perturbation grid for 30 images of a VNN-COMP benchmark, by instance count.
SOURCE_GRIDS = {
    30: 'kernel = "motion:0-45"\n',
    720: 'kernel = ["motion:0-45", "motion:45-90", "gaussian", "defocus"]\n'
    'kernel_size = [3, 5, 7]\nnoise = [0, "1/255"]\n',
}


def generate_pairs(count: int, image_size: int) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Return `count` (clean, degraded, kernel) triples for square crops of `image_size` pixels per side."""
    photos = [skimage.data.astronaut(), skimage.data.coffee(), skimage.data.chelsea()]
    return list(camera_shake_pairs.generate_crop_pairs(photos, count, image_size, 5, np.random.default_rng(image_size)))


def write_source_files(image_count: int, perturbation_toml: str, image_size: int = IMAGE_SIZE) -> None:
    """Write `image_count` images, a CNN with random weights, and a recipe that ends with `perturbation_toml`.

    The CNN has only 12 ReLUs, so that Marabou solves its instances quickly.
    """
    rng, window = np.random.default_rng(0), image_size // 2
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 13]>
        net (float[1, 3, {image_size}, {image_size}] x) => (float[1, 4] y) {{
            a = Conv <kernel_shape = [{window}, {window}], strides = [{window}, {window}]> (x, w0, b0)
            b = Relu (a)
            c = Flatten <axis = 1> (b)
            d = Gemm <transB = 1> (c, w1, b1)
            e = Relu (d)
            y = Gemm <transB = 1> (e, w2, b2)
        }}""")
    for index, shape in enumerate([(2, 3, window, window), (4, 8), (4, 4)]):
        weights = rng.normal(scale=math.sqrt(2 / math.prod(shape[1:])), size=shape)
        for name, values in (f"w{index}", weights), (f"b{index}", rng.normal(scale=0.1, size=shape[0])):
            model.graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), name))
    onnx.save(model, "net.onnx")
    Path("images").mkdir()
    for index, (clean, _, _) in enumerate(generate_pairs(image_count, image_size)):
        Image.fromarray(clean).save(f"images/{index}.png")
    Path("recipe.toml").write_text(
        f'source = "net.onnx"\nimages = "images"\nnormalise = "imagenet"\n{perturbation_toml}'
    )


def prepare_compile_inputs(instance_count: int, source_directory: str | None = None) -> None:
    """Write a recipe for `instance_count` instances of `source_directory`, or of generated source files."""
    if source_directory:
        quoted_directory = json.dumps(source_directory, ensure_ascii=False)
        Path("recipe.toml").write_text(
            f"source = {quoted_directory}\ncount = 30\n{SOURCE_GRIDS[instance_count]}", "utf-8"
        )
    else:
        write_source_files(instance_count // 10, TEN_SETS)


def prepare_check_inputs(instance_count: int, source_directory: str | None = None) -> None:
    """Compile a benchmark of `instance_count` instances to benchmark/."""
    prepare_compile_inputs(instance_count, source_directory)
    dualvnn.compile("recipe.toml", "benchmark")


def prepare_report_inputs(result_count: int) -> None:
    """Write a benchmark and `result_count` synthetic results."""
    prepare_check_inputs(result_count)
    generate_fake_results(Path("benchmark"), ResultStore(Path("results")), result_count)


def prepare_calibrate_inputs(image_count: int) -> None:
    """Write a recipe with `image_count` images and one perturbation set."""
    write_source_files(image_count, ONE_SET)


def prepare_certify_inputs(image_count: int) -> None:
    """Write a recipe with `image_count` images and no perturbation."""
    write_source_files(image_count, "")


def prepare_run_inputs(instance_count: int) -> None:
    """Compile `instance_count` instances with one perturbation set to benchmark/."""
    write_source_files(instance_count, ONE_SET)
    dualvnn.compile("recipe.toml", "benchmark")


def prepare_verify_inputs(pixel_count: int) -> None:
    """Write a recipe for one square image of `pixel_count` pixels."""
    write_source_files(1, ONE_SET, math.isqrt(pixel_count))


def prepare_verifiers_inputs(entry_count: int) -> None:
    """Write a verifiers.toml with `entry_count` entries for the installed Marabou."""
    marabou = locate("marabou")
    entry = f'adapter = "marabou"\npython = "{marabou.python}"\n'
    Path("verifiers.toml").write_text("".join(f"[verifier{index}]\n{entry}" for index in range(entry_count)))


def prepare_fit_inputs(pair_count: int) -> None:
    """Write `pair_count` image pairs to clean/ and degraded/."""
    for index, (clean, degraded, _) in enumerate(generate_pairs(pair_count, 96)):
        camera_shake_pairs.save_image_pair(Path(), str(index), clean, degraded)


if __name__ == "__main__":
    globals()[sys.argv[1]](int(sys.argv[2]), *sys.argv[3:])
