"""The `Fit` object that `dualvnn.fit` returns, with its text summary and its TOML recipe."""

import math
import textwrap
from dataclasses import dataclass
from pathlib import Path

from dualvnn.arrays import FloatArray
from dualvnn.fitting.estimation import DECIMALS
from dualvnn.fitting.region import CONFIDENCE
from dualvnn.formatting import escape_undecodable, format_count, quote_shell_argument
from dualvnn.options import FitOptions, Padding


@dataclass(frozen=True, eq=False)
class FittedPair:
    """The estimated kernel and noise radius of one image pair, and whether the fitted region covers them."""

    clean: Path
    degraded: Path
    kernel: FloatArray  # K, by least squares
    noise: float  # the noise radius that covers this pair's residual
    held_out: bool
    covered: bool
    is_poor_fit: bool  # the residual is dominated by spatially correlated error


@dataclass(frozen=True, eq=False)
class Fit:
    """The fitted kernel box, noise radius and padding, with the coverage statistics and the path of the recipe."""

    recipe: Path
    options: FitOptions
    lower: FloatArray  # of z = K - Id
    upper: FloatArray
    noise: float
    padding: Padding
    assured: float | None  # the fraction of new pairs covered with 90% confidence; None below MIN_PAIRS_TO_SPLIT pairs
    pairs: list[FittedPair]
    low_detail_images: list[Path]  # the clean images of the skipped pairs
    warnings: list[str]
    preprocessing_counts: dict[str, int]  # the number of pairs to which each image conversion was applied

    @property
    def held_out_coverage(self) -> float | None:
        """The fraction of held-out pairs that the region covers, or None if no pair was held out."""
        covered = [pair.covered for pair in self.pairs if pair.held_out]
        return sum(covered) / len(covered) if covered else None

    def summary(self) -> str:
        """Return the output of the `fit` command: the fit statistics and an example `compile` command."""
        command = f"dualvnn compile {quote_shell_argument(str(self.recipe))} --source NET.onnx --images IMAGES"
        text = "\n".join(
            [
                f"Wrote {self.recipe} from {format_count(len(self.pairs), 'pair')}.",
                *self._format_statistics(),
                *(
                    f"{format_count(count, 'pair')}: {conversion}."
                    for conversion, count in self.preprocessing_counts.items()
                ),
                f"To use it: {command} --normalise NAME --out DIR",
            ]
        )
        return escape_undecodable(text)

    def to_toml(self) -> str:
        """Return the recipe as TOML, with the fit statistics as comments. It contains no paths, so it is portable."""
        comments = [
            f"Learned by dualvnn fit from {format_count(len(self.pairs), 'pair')}. lower and upper bound K - Id.",
            *self._format_statistics(),
            'Name the network with compile\'s --source, or in a line here such as: source = "net.onnx"',
        ]
        lines = [f"# {line}" for comment in comments for line in textwrap.wrap(comment, 110)]
        lines += ["", f'padding = "{self.padding}"', f'noise = "{format_8bit_value(self.noise)}"']
        for name, matrix in (("lower", self.lower), ("upper", self.upper)):
            rows = (", ".join(f"{entry + 0.0:9.{DECIMALS}f}" for entry in row) for row in matrix)
            lines += [f"{name} = [", *(f"  [{row}]," for row in rows), "]"]
        return "\n".join(lines) + "\n"

    def _format_statistics(self) -> list[str]:
        """Return the lines that state the fitted set, its coverage and its limits, for the summary and the recipe."""
        kernel_size, shape, outliers = self.options.kernel_size, self.options.image_shape, self.options.outliers
        lines = [
            f"The set: {kernel_size}x{kernel_size} kernels that sum to between {1 + self.lower.sum():.3f} and "
            f"{1 + self.upper.sum():.3f}, with {self.padding} padding, "
            f"plus noise up to {format_8bit_value(self.noise)}."
        ]
        for held_out, split_description in ((False, "that it was fitted to"), (True, "held out of the fit")):
            if covered := [pair.covered for pair in self.pairs if pair.held_out == held_out]:
                percentage = format_percentage(sum(covered) / len(covered))
                lines.append(
                    f"It covers {sum(covered):,} of {format_count(len(covered), 'pair')} "
                    f"{split_description} ({percentage})."
                )
        if self.assured is None:
            lines.append("Too few pairs to hold any out, so its coverage of new pairs is unknown.")
        else:
            lines.append(
                f"With {format_percentage(CONFIDENCE)} confidence, it covers at least "
                f"{format_percentage(self.assured)} of new pairs like these."
            )
        if outliers:
            lines.append(f"Up to {100 * outliers:g}% of a covered picture's values may lie outside the set.")
        if self.options.skip_border:
            lines.append(
                f"A covered picture's border, {format_count(kernel_size // 2, 'pixel')} deep, may lie outside the set."
            )
        if self.low_detail_images:
            lines.append(
                f"These figures leave out {format_count(len(self.low_detail_images), 'pair')} "
                "too flat to tell the kernel."
            )
        if poor_fit_count := sum(pair.is_poor_fit for pair in self.pairs):
            lines.append(f"Convolution explains {format_count(poor_fit_count, 'pair')} badly, which can widen the set.")
        if shape:
            return [*lines, f"The kernel is in the pixels of a {shape[1]}x{shape[2]} input."]
        return [
            *lines,
            "The kernel is in the images' own pixels. If your network scales them, give fit --image-shape.",
        ]


def format_8bit_value(radius: float) -> str:
    """Return `radius`, a fraction of the pixel range, in 8-bit units such as "2.50/255"."""
    return f"{radius * 255:.2f}/255"


def format_percentage(fraction: float) -> str:
    """Return `fraction` as a percentage, rounded down to 0.1% so that coverage is never overstated."""
    return f"{math.floor(round(1000 * fraction, 6)) / 10:g}%"
