"""The `dualvnn certify` command line that asks a `verify` request's question about real blur."""

import math
from collections.abc import Iterator
from os import PathLike
from pathlib import Path

from dualvnn.arrays import ImageShape
from dualvnn.formatting import quote_shell_argument
from dualvnn.options import CERTIFY_SOURCE_OPTIONS, MAX_KERNEL_SIZE, Grid, Options, Settings
from dualvnn.perturbations.blurs.ranges import format_decimal
from dualvnn.perturbations.configs import PerturbationConfig
from dualvnn.perturbations.kernels import NamedKernel

_DEFAULT_LENGTH = 4


def format_certify_command(
    source: str | Path,
    image: str | PathLike[str] | None,
    options: Options,
    verifier: str | None,
    settings: Settings,
    grid: Grid,
    output_directory: Path,
) -> str:
    """Return the shell-quoted command for the blurs, the noise and the padding of `grid`.

    `source`, `image`, `options`, `verifier` and `settings` are the arguments of `verify`.
    """
    is_ambiguous = str(source).startswith("-") or (isinstance(source, Path) and str(source).isidentifier())
    arguments = ["dualvnn", "certify", f"./{source}" if is_ambiguous else str(source)]
    explicit_options = options.get_explicit_options() | ({"images": image} if image is not None else {})
    if not explicit_options.get("images"):
        explicit_options["count"] = 1
    for name, value in explicit_options.items():
        if name not in CERTIFY_SOURCE_OPTIONS or value is None or value is False:
            continue
        arguments.append(Options.get_flag(name))
        if value is not True:
            arguments.append(",".join(map(str, value)) if isinstance(value, list | tuple) else str(value))
    flags = [
        *(("--blur", blur) for blur in grid.blur or ()),
        *(("--noise", _format_noise(noise)) for noise in grid.noise),
        ("--padding", None if grid.padding == "edge" else grid.padding),
        ("--verifier", verifier),
        ("--verifiers-file", settings.verifiers_file),
        ("--out", output_directory),
    ]
    arguments += (str(part) for flag in flags if flag[1] is not None for part in flag)
    return " ".join(map(quote_shell_argument, arguments))


def suggest_real_blur(config: PerturbationConfig, image_shape: ImageShape) -> str:
    """Return the `--blur` value that corresponds to the named kernels of `config`, and fits in `image_shape`."""
    max_radius = (min(*image_shape[1:], MAX_KERNEL_SIZE) - 1) // 2
    size = config.perturbation.kernel_size or 1
    blurs = [blur for kernel in config.kernels for blur in _convert_kernel(kernel, size, max_radius)]
    return "+".join(dict.fromkeys(blurs)) or f"motion:length={min(_DEFAULT_LENGTH, 2 * max_radius)}"


def _convert_kernel(kernel: NamedKernel, size: int, max_radius: int) -> Iterator[str]:
    """Yield the real blur that the `size` x `size` `kernel` approximates, if there is one."""
    if kernel.kind == "motion":
        is_half_turn = kernel.values[-1] - kernel.values[0] >= 180
        angle_text = "" if is_half_turn else f",angle={'-'.join(map(format_decimal, kernel.values))}"
        yield f"motion:length={min(size, 2 * max_radius)}{angle_text}"
    elif kernel.kind == "gaussian":
        sigma = kernel.values[0] if kernel.values else (size - 1) / 4
        yield f"gaussian:sigma={format_decimal(min(sigma, math.floor(100 * max_radius / 3) / 100))}"
    elif kernel.kind in ("box", "defocus"):
        yield f"defocus:radius={size // 2}"


def _format_noise(noise: float) -> str:
    """Return `noise` as a fraction of 255 if that is short and exact, and otherwise as a decimal."""
    level_count = round(noise * 255, 3)
    return f"{format_decimal(level_count)}/255" if noise and level_count / 255 == noise else format_decimal(noise)
