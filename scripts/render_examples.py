"""Render the figure of docs/maths.md: demo digits that are clean, blurred, and at a corner of their dual set.

python scripts/render_examples.py docs/digits.png
"""

import sys
import tempfile

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import dualvnn
from dualvnn.perturbations.kernels import build_motion_kernel
from dualvnn.reference.model import ReferenceModelLoader
from dualvnn.vnnlib.robustness import read_spec

ROW_TITLES = ("clean", "motion blur,\n0° to 45°", "dual: any kernel in\nthe box, plus noise")
DIGIT_COUNT, SIDE, SPACING, MARGIN = 7, 84, 6, 170


def main(output_path: str) -> None:
    """Write the figure to the image file `output_path`."""
    rng = np.random.default_rng(0)
    canvas = Image.new(
        "L", (MARGIN + DIGIT_COUNT * (SIDE + SPACING), SPACING + len(ROW_TITLES) * (SIDE + SPACING)), 255
    )
    for row, title in enumerate(ROW_TITLES):
        center_y = SPACING + row * (SIDE + SPACING) + SIDE // 2
        ImageDraw.Draw(canvas).text((MARGIN - 12, center_y), title, 0, ImageFont.load_default(16), "rm", align="right")
    with tempfile.TemporaryDirectory() as directory:
        benchmark = dualvnn.compile("demo", directory, kernel="motion:0-45", noise="24/255", count=DIGIT_COUNT, seed=3)
        load_reference_model = ReferenceModelLoader(benchmark.directory, benchmark.manifest)
        for column, instance in enumerate(benchmark.instances):
            reference_model, spec = (
                load_reference_model(instance),
                read_spec(benchmark.directory / instance.vnnlib.path),
            )
            corner = np.where(rng.random(spec.lower.size) < 0.5, spec.lower, spec.upper)
            blurred = reference_model.compute_blurred_input(build_motion_kernel(45 * column / (DIGIT_COUNT - 1), 5))
            for row, input_tensor in enumerate(
                (reference_model.pixels, blurred, reference_model.compute_source_input(corner))
            ):
                digit = Image.fromarray(np.round(255 * input_tensor.clip(0, 1)).astype(np.uint8).reshape(28, 28))
                position = (MARGIN + column * (SIDE + SPACING), SPACING + row * (SIDE + SPACING))
                canvas.paste(digit.resize((SIDE, SIDE), Image.Resampling.NEAREST), position)
    canvas.save(output_path, optimize=True)


if __name__ == "__main__":
    main(sys.argv[1])
