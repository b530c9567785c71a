"""Determine a network's input format from the options, its pinned hash and the input bounds in its specs."""

import logging
from collections.abc import Iterable
from pathlib import Path

from dualvnn.arrays import ImageShape
from dualvnn.errors import InputError
from dualvnn.frontend.image_recovery import apply_normalisation, find_matching_formats, recover_image
from dualvnn.frontend.layouts import format_shape, resolve_layout
from dualvnn.frontend.pins import PINNED_BENCHMARKS, identify_benchmark
from dualvnn.graphs.network import Network, NetworkFile
from dualvnn.input_format import InputFormat
from dualvnn.normalisations import NORMALISATIONS
from dualvnn.options import Layout, Options
from dualvnn.vnnlib.robustness import Spec

NORMALISE_HINT = (
    "Give --normalise NAME (none for unnormalised pixels), or --mean and --std; "
    "add --pixel-max 255 for pixels in 0..255."
)
_MIN_PEAK_BRIGHTNESS = 32 / 255  # as a fraction of pixel_max
_MAX_LISTED_LABELS = 10

logger = logging.getLogger(__name__)


def open_network(file: NetworkFile, options: Options) -> tuple[Network, InputFormat]:
    """Return the network in `file` and its input format, as far as `options` and the pinned hashes determine it.

    The `pixel_max` of the format is None if the normalisation is still unknown.
    """
    if file.training_node:
        raise InputError(
            f"{file.path} has {file.training_node}, so it normalises with the statistics of each batch. "
            "Export it in evaluation mode, after model.eval() in PyTorch."
        )
    try:
        input_shape, input_format = _resolve_input_format(file, options)
    except InputError as error:
        raise InputError(f"{file.path}: {error}") from None
    candidate_outputs = [options.output] if options.output else file.score_outputs
    if set(candidate_outputs) <= set(file.ranked_outputs):
        raise InputError(
            f"the output '{candidate_outputs[0]}' of {file.path} contains only the highest scores, from TopK or "
            "ReduceMax, so its indices are not classes. Use an output with one score for each class, or export one."
        )
    network = Network(file, input_shape, options.output)
    if network.decision_threshold is not None:
        logger.info(
            f"{file.name}: read its single score as class 1 above {network.decision_threshold:g}, else class 0."
        )
    if file.class_labels and file.class_labels != tuple(map(str, range(network.class_count))):
        labels = ", ".join(file.class_labels[:_MAX_LISTED_LABELS])
        logger.info(f"{file.name}: classes are numbered from 0, in the order of its labels, which start with {labels}.")
    return network, input_format


def infer_own_layout(file: NetworkFile) -> tuple[ImageShape, Layout] | None:
    """Return the image shape and layout that `file` determines without any option, or None."""
    try:
        return _resolve_file_layout(file, identify_benchmark(file.content), None, None)[1:]
    except InputError:
        return None


def _resolve_file_layout(
    file: NetworkFile, benchmark: str | None, shape: ImageShape | None, layout: Layout | None
) -> tuple[tuple[int, ...], ImageShape, Layout]:
    if benchmark:
        shape, layout = shape or PINNED_BENCHMARKS[benchmark].shape, layout or "chw"
    return resolve_layout(file.input_name, file.dims, shape, layout, file.reshape_target)


def _resolve_input_format(file: NetworkFile, options: Options) -> tuple[tuple[int, ...], InputFormat]:
    """Return the concrete input shape of `file` and its input format."""
    benchmark = identify_benchmark(file.content)
    input_shape, shape, layout = _resolve_file_layout(file, benchmark, options.image_shape, options.layout)
    base_format = InputFormat(shape=shape, layout=layout, channels=options.channels, pixel_max=None, raw=options.raw)
    if file.has_integer_input:
        input_format = _resolve_integer_format(file, base_format, options)
    else:
        input_format = _apply_normalisation_options(base_format, options)
    if benchmark:
        normalisation = PINNED_BENCHMARKS[benchmark].normalisation
        detail = f", normalisation {normalisation}" if input_format.pixel_max is None else ""
        logger.info(f"{file.name}: recognised as a network of {benchmark}: {format_shape(shape)}, {layout}{detail}.")
        if input_format.pixel_max is None:
            input_format = apply_normalisation(base_format, normalisation, options.pixel_max or 1)
    elif not (options.image_shape and options.layout):
        logger.info(f"{file.name}: read input {list(input_shape)} as a {format_shape(shape)} image in layout {layout}.")
    return input_shape, input_format


def _resolve_integer_format(file: NetworkFile, base_format: InputFormat, options: Options) -> InputFormat:
    """Return `base_format` with unnormalised pixels, which are the only values that an integer input can hold.

    The type uint8 implies their range. For a wider type without --pixel-max, the format stays unknown.
    """
    pixel_max = options.pixel_max or (255 if file.has_8bit_input else None)
    is_normalised = options.normalise not in (None, "none") or any(options.mean or ()) or set(options.std or [1]) != {1}
    if pixel_max is None and not (options.normalise or options.mean or options.std):
        return base_format
    if is_normalised or pixel_max is None or pixel_max <= 1 or (file.has_8bit_input and pixel_max > 255):
        raise InputError(
            f"input '{file.input_name}' has an integer type, so it takes unnormalised pixel values. "
            "Give --normalise none and their maximum, for example --pixel-max 255."
        )
    if not options.pixel_max:
        logger.info(f"{file.name}: its input is uint8, so pixels are in 0..255.")
    return apply_normalisation(base_format, "none", pixel_max)


def infer_input_formats(
    base_format: InputFormat, specs: Iterable[tuple[Path, Spec]], pixel_max: float | None = None
) -> tuple[Path | None, dict[str, InputFormat]]:
    """Return the path of the last spec read, and the known formats that put its image on the 8-bit grid.

    The formats are variants of `base_format`, keyed by their command-line flags and restricted to `pixel_max` if it is
    given. `specs` is consumed only until no format matches or exactly one is plausible.
    """
    path, plausible_formats = None, {}
    for path, spec in specs:
        matching_formats = {
            flags: input_format
            for flags, input_format in find_matching_formats(spec, base_format).items()
            if pixel_max in (None, input_format.pixel_max)
        }
        plausible_formats = {
            flags: input_format
            for flags, input_format in matching_formats.items()
            if _has_plausible_brightness(spec, input_format)
        }
        if not matching_formats or len(plausible_formats) == 1:
            return path, plausible_formats
    return path, plausible_formats


def _has_plausible_brightness(spec: Spec, input_format: InputFormat) -> bool:
    """Return whether the image in `spec` reaches `_MIN_PEAK_BRIGHTNESS` under `input_format`.

    Without this check, any small integers, such as 0..16, would match as a dark image in 0..255.
    """
    return bool(recover_image(spec, input_format).pixels.max() >= _MIN_PEAK_BRIGHTNESS * (input_format.pixel_max or 1))


def infer_normalisation(base_format: InputFormat, specs: Iterable[tuple[Path, Spec]], options: Options) -> InputFormat:
    """Return `base_format` with the one known normalisation that puts the images in `specs` on the 8-bit grid.

    If there is not exactly one, return `base_format` under --raw, and otherwise raise InputError.
    """
    path, matching_formats = infer_input_formats(base_format, specs, options.pixel_max)
    if len(matching_formats) == 1:
        flags, input_format = matching_formats.popitem()
        logger.info(f"Inferred {flags}, which puts the image in {path and path.name} on the 8-bit grid.")
        return input_format
    if base_format.raw:
        return base_format
    evidence = f"both {' and '.join(matching_formats)} put" if matching_formats else "no known normalisation puts"
    raise InputError(
        f"cannot determine how images are normalised: {evidence} the image in {path} on the 8-bit grid.\n"
        f"{NORMALISE_HINT} Or give --raw, to perturb the stored values as they are."
    )


def _apply_normalisation_options(base_format: InputFormat, options: Options) -> InputFormat:
    """Validate --normalise, --mean and --std, and return `base_format` with them applied."""
    channels, pixel_max = base_format.shape[0], options.pixel_max or 1.0
    if options.normalise and (options.mean or options.std):
        raise InputError("--normalise sets the mean and std itself. Give it, or --mean and --std, not both.")
    if options.normalise:
        if len(NORMALISATIONS[options.normalise][0]) > channels:
            raise InputError(
                f"--normalise {options.normalise} is for colour images, and this network takes grey ones. "
                "Give --normalise none or mnist, or --mean and --std."
            )
        return apply_normalisation(base_format, options.normalise, pixel_max)
    if not options.mean and not options.std:
        return base_format
    if not options.mean or not options.std:
        raise InputError("--mean and --std must be used together. Give both; --mean 0 and --std 1 change nothing.")
    if not {len(options.mean), len(options.std)} <= {1, channels}:
        raise InputError(
            f"--mean has {len(options.mean)} values and --std has {len(options.std)}, for an image with "
            f"{channels} channels. Give one value, or one for each channel, with decimal points."
        )
    if max(options.mean) > pixel_max or (options.pixel_max is None and max(options.std) > 2):
        raise InputError(
            f"--mean {max(options.mean):g} and --std {max(options.std):g} do not match pixels in 0..{pixel_max:g}. "
            "Give --pixel-max, which is 255 for pixels in 0..255."
        )
    if pixel_max >= 255 and 0 < max(options.mean) < 1 and max(options.std) < 1:
        raise InputError(
            f"--mean {max(options.mean):g} and --std {max(options.std):g} match pixels in 0..1, not in "
            f"0..{pixel_max:g}. Omit --pixel-max: an image file's 0..255 is scaled automatically."
        )
    return base_format.model_copy(
        update={"mean": tuple(options.mean), "std": tuple(options.std), "pixel_max": pixel_max}
    )
