"""English descriptions of perturbation sets. The text is written into submissions."""

import re
import statistics
from collections.abc import Callable, Sequence

from dualvnn.perturbations.configs import Perturbation
from dualvnn.perturbations.degradations import Degradation


def format_perturbation(
    perturbation: Perturbation,
    sum_range: tuple[float, float],
    *,
    raw: bool,
    scales: Sequence[float] = (1,),
    tile_text: str = "each tile",
) -> str:
    """Return a one-line description of `perturbation`, with magnitudes in input tensor units if `raw`.

    `sum_range` is the minimum and maximum kernel sum, which shows how much wider the box is than the blurs that it
    contains. `scales` are those of the instances. The strength, the sums and the noise are stated after scaling if
    the set is proportional to them, and the scales are stated otherwise. For `--blur`, `tile_text` names the tiles.
    """
    parts, scale_note = [], ""
    if set(scales) != {1}:
        if perturbation.also or perturbation.box in ("radius", "bounds"):
            scale_note, scales = f"; the box is scaled by {_format_range(scales, '{:.3g}'.format)}", (1,)
        sum_range = 1 + max(scales) * (sum_range[0] - 1), 1 + max(scales) * (sum_range[1] - 1)
    if perturbation.has_kernel:
        minimum, maximum = (f"{round(value, 3) + 0.0:g}" for value in sum_range)
        sum_text = minimum if minimum == maximum else f"{minimum} to {maximum}"
        strength, digit_count = perturbation.strength or 0, 6 if set(scales) == {1} else 3
        strength_text = _format_range(scales, lambda scale: f"{scale * strength:.{digit_count}g}")
        kernel_text = _format_kernels(perturbation, strength_text, tile_text)
        parts.append(f"{kernel_text}, {perturbation.padding} padding; kernels sum to {sum_text}")
    parts += [_format_degradation(degradation, perturbation, raw=raw) for degradation in perturbation.also]
    if perturbation.noise:
        coverage_text = (
            "every input" if perturbation.coverage == 1 else f"{100 * (perturbation.coverage or 0):g}% of the inputs"
        )
        range_note = ", within the pixel range" if perturbation.type == "noise" and not raw else ""
        radius_text = _format_range(scales, lambda scale: _format_magnitude(scale * perturbation.noise, raw=raw))
        parts.append(f"noise up to {radius_text} on {coverage_text}{range_note}")
    clip_note = "; all clipped to the pixel range" if perturbation.clip else ""
    return f"{perturbation.type}: {'; plus '.join(parts)}{clip_note}{scale_note}"


def _format_range(values: Sequence[float], format_value: Callable[[float], str]) -> str:
    """Return the only value in `values`, or else their range and median."""
    minimum, maximum, median = map(format_value, (min(values), max(values), statistics.median(values)))
    return minimum if minimum == maximum else f"{minimum} to {maximum} (median {median})"


def _format_magnitude(magnitude: float, *, raw: bool) -> str:
    return f"{magnitude:g} in stored units" if raw else f"{magnitude * 255:.3g}/255"


def _format_degradation(degradation: Degradation, perturbation: Perturbation, *, raw: bool) -> str:
    amount, padding = degradation.amount, perturbation.padding
    percentage = f"{100 * amount:g}%"
    return {
        "brightness": f"brightness up or down by up to {_format_magnitude(amount, raw=raw)}",
        "contrast": f"contrast up or down by up to {percentage}",
        "cast": f"a colour cast of up to {percentage} in each channel",
        "haze": f"up to {percentage} of white haze",
        "bias": f"a smooth bias field of up to {percentage}",
        "shift": f"a box that holds every shift of up to {amount:g} pixel along each axis, {padding} padding",
        "jpeg": f"any blend towards the JPEG of quality {amount:g}",
    }[degradation.name]


def _format_kernels(perturbation: Perturbation, strength_text: str, tile_text: str) -> str:
    if perturbation.box == "tile":
        return f"a box around {tile_text} of the real blur {perturbation.kernel}"
    size = f" ({perturbation.kernel_size}x{perturbation.kernel_size})" if perturbation.kernel_size else ""
    kernel_text = f"{perturbation.kernel}{size} at strength {strength_text}"
    if perturbation.family == "restricted":
        has_range = re.search(r"motion:[\d.]+-", perturbation.kernel or "")
        range_ends_note = ", a range by its two ends only" if has_range else ""
        return f"blends of the image with {kernel_text}{range_ends_note}"
    paper_note = "" if perturbation.keep_brightness else ", which holds no true blur"
    text = {
        "cover": f"a box of kernels that holds the clean image and all of {kernel_text}",
        "paper": f"the paper's box on the cells of {kernel_text}{paper_note}",
        "radius": f"every kernel within {perturbation.radius} an entry of {kernel_text}",
        "bounds": f"every kernel between the given bounds, times {perturbation.strength:g}",
    }[perturbation.box or "cover"]
    return f"{text}, brightness kept" if perturbation.keep_brightness else text
