"""Load image candidates from a VNN-COMP benchmark: the image in each spec, paired with the network of its row."""

import logging
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np

from dualvnn.arrays import FloatArray, InputDimensions
from dualvnn.errors import InputError
from dualvnn.files.reading import strip_gz_suffix
from dualvnn.frontend.format_inference import NORMALISE_HINT, infer_normalisation, infer_own_layout, open_network
from dualvnn.frontend.image_recovery import RecoveredImage, find_matching_formats, is_parameter_box, recover_image
from dualvnn.frontend.instances_csv import read_instances_csv
from dualvnn.frontend.layouts import find_smoother_layout, format_shape, infer_layout
from dualvnn.frontend.samples import ImageCandidate, LoadedImage
from dualvnn.graphs.network import Network, NetworkFile, read_network
from dualvnn.input_format import InputFormat
from dualvnn.options import Options
from dualvnn.vnnlib.robustness import Spec, read_spec

_OFF_GRID_NOTE = "not on the 8-bit grid, and taken as found"
_MIDPOINT_NOTE = "taken as the midpoint of its box, whose pixels have different radii"
_EXCLUDE_SPECS_HINT = (
    "If only some specs have this problem, copy the instance list to chosen_instances.csv beside it, "
    "delete their rows, and give that file instead of the directory."
)

logger = logging.getLogger(__name__)


def list_benchmark_candidates(
    instances_csv: Path, options: Options, fetch_file: Callable[[Path], Path] = Path
) -> list[ImageCandidate]:
    """Return one candidate for each distinct (network, spec) pair in `instances_csv`.

    `fetch_file` is called with each path before the file is read, and returns the path to read.
    """
    pairs = list(dict.fromkeys((row.network, row.spec) for row in read_instances_csv(fetch_file(instances_csv))))

    @cache
    def has_several_input_shapes() -> bool:
        network_paths = dict.fromkeys(network_path for network_path, _ in pairs)
        input_dims = (dims for path in network_paths if (dims := _read_input_dims(fetch_file(path))))
        first_dims = next(input_dims, None)
        return any(dims != first_dims for dims in input_dims)

    def select_options(file: NetworkFile) -> Options:
        """Return `options`, without --image-shape and --layout if those are for the benchmark's other networks."""
        if not (options.image_shape and _contradicts_own_layout(file, options) and has_several_input_shapes()):
            return options
        return options.model_copy(update={"image_shape": None, "layout": None})

    @cache
    def load_network(path: Path) -> tuple[Network, InputFormat, bool]:
        """Return the network at `path`, its input format, and whether --layout applies to it."""
        file = read_network(fetch_file(path))
        if infer_own_layout(file) is None:  # so that no error suggests an --image-shape for parameters
            spec_path = fetch_file(next(spec for network_path, spec in pairs if network_path == path))
            if first_spec := _try_read_spec(spec_path):
                _reject_parameter_box(spec_path, first_spec, file)
        network_options = select_options(file)
        network, input_format = open_network(file, network_options)
        if input_format.pixel_max is None:
            spec_paths = (fetch_file(spec) for network_path, spec in pairs if network_path == path)
            input_format = infer_normalisation(
                input_format,
                ((spec, read_compatible_spec(spec, network, input_format)) for spec in spec_paths),
                options,
            )
        return network, input_format, network_options.layout is not None

    def load_image(network_path: Path, spec_path: Path) -> LoadedImage:
        network, input_format, is_layout_explicit = load_network(network_path)
        spec = read_compatible_spec(fetch_file(spec_path), network, input_format)
        image = recover_validated_image(spec_path, spec, input_format, is_layout_explicit=is_layout_explicit)
        return to_loaded_image(network, input_format, image.pixels, spec, image)

    return [ImageCandidate(strip_gz_suffix(spec).stem, partial(load_image, network, spec)) for network, spec in pairs]


def _read_input_dims(path: Path) -> InputDimensions | None:
    """Return the input dimensions of the network at `path`, or None if it is invalid, which its own rows report."""
    try:
        return read_network(path).dims
    except InputError:
        return None


def _contradicts_own_layout(file: NetworkFile, options: Options) -> bool:
    """Return whether `file` determines an image shape or a channel position other than those in `options`."""
    own_layout = infer_own_layout(file)
    if own_layout is None:
        return False
    shape, layout = own_layout
    is_channel_axis_moved = shape[0] > 1 and (options.layout or layout).endswith("c") != layout.endswith("c")
    return shape != options.image_shape or is_channel_axis_moved


def _reject_parameter_box(path: Path, spec: Spec, file: NetworkFile) -> None:
    """Raise InputError if the inputs of `spec`, which was read from `path`, are plainly not pixels of `file`."""
    if is_parameter_box(spec, declares_image=infer_layout(file.dims) is not None):
        values, counts = np.unique(((spec.lower + spec.upper) / 2).round(6) + 0.0, return_counts=True)
        centers = ", ".join(f"{count:,} on {value:g}" for value, count in zip(values[:3], counts, strict=False))
        raise InputError(
            f"the spec {path} is not a box around an image: its {spec.lower.size:,} inputs are centred {centers}, so "
            f"{file.path} takes parameters, not pixels. Compile a network that takes the image itself.\n"
            f"{_EXCLUDE_SPECS_HINT}"
        )


def _try_read_spec(path: Path) -> Spec | None:
    """Return the spec at `path`, or None if it is invalid, which its own row reports."""
    try:
        return read_spec(path)
    except InputError:
        return None


def to_loaded_image(
    network: Network, input_format: InputFormat, pixels: FloatArray, spec: Spec, image: RecoveredImage
) -> LoadedImage:
    """Return `pixels` [C, H, W] as a LoadedImage labelled by `spec`, with a note if `image` is inexact."""
    is_off_grid = input_format.pixel_max is not None and not image.is_on_grid
    notes = (_MIDPOINT_NOTE,) if image.has_nonuniform_radius else (_OFF_GRID_NOTE,) if is_off_grid else ()
    return LoadedImage(network, input_format, pixels, spec.label, notes, image.is_on_grid)


def read_compatible_spec(path: Path, network: Network, input_format: InputFormat) -> Spec:
    """Read the spec at `path`. Raise InputError unless its input and output counts match `network`."""
    try:
        spec = read_spec(path)
    except InputError as error:
        raise InputError(f"{error}\n{_EXCLUDE_SPECS_HINT}") from None
    if (spec.lower.size, spec.output_count) != (input_format.element_count, network.class_count):
        raise InputError(
            f"the spec {path} has {spec.lower.size:,} inputs and {spec.output_count:,} outputs, but "
            f"{network.file.name} takes a {format_shape(input_format.shape)} image and gives {network.class_count:,} "
            "scores. "
            f"Use specs that were written for such a network.\n{_EXCLUDE_SPECS_HINT}"
        )
    _reject_parameter_box(path, spec, network.file)
    return spec


def recover_validated_image(
    path: Path, spec: Spec, input_format: InputFormat, *, is_layout_explicit: bool
) -> RecoveredImage:
    """Return the image in `spec`, which was read from `path`, under `input_format`.

    Raise InputError if the bounds are not a box around an image, or if they indicate another normalisation or layout.
    With `is_layout_explicit`, a layout mismatch is only a warning.
    """
    image = recover_image(spec, input_format)
    if input_format.pixel_max is not None and not image.is_on_grid:
        matching_flags = next(iter(find_matching_formats(spec, input_format)), None)
        if matching_flags is not None:
            raise InputError(
                f"the image in {path} is not a valid 8-bit image under this input format, but it is one under "
                f"{matching_flags}. Give that instead."
            )
    if not image.is_in_range:
        raise InputError(
            f"the spec {path} is not a box around an image: its centre leaves the pixel range. "
            f"If it is one, the normalisation is wrong. {NORMALISE_HINT}\n{_EXCLUDE_SPECS_HINT}"
        )
    if image.has_unconstrained_pixels or (image.has_nonuniform_radius and not image.has_unclipped_radius):
        reason = "may take any value" if image.has_unconstrained_pixels else "vary up to an end of the pixel range"
        raise InputError(
            f"the spec {path} is not a box around an image: some pixels {reason}, so the image cannot be recovered. "
            f"Compile the .onnx file, and give the original image files with --images.\n{_EXCLUDE_SPECS_HINT}"
        )
    smoother_layout = find_smoother_layout(input_format, input_format.to_input_tensor(image.pixels))
    if smoother_layout and not is_layout_explicit:
        raise InputError(
            f"the network's input shape suggests layout {input_format.layout}, but the values in {path} form a smooth "
            f"image only in layout {smoother_layout}. "
            f"Give --image-shape {format_shape(input_format.shape)} and the right --layout."
        )
    if smoother_layout:
        logger.warning(
            f"{path.name} is a smoother image in layout {smoother_layout}, or its transpose "
            f"{smoother_layout.replace('hw', 'wh')}, than in {input_format.layout}. Check --layout."
        )
    return image
