"""Convert the images in a benchmark's specs (the source) to the input format of another network (the target).

The specs give no information about the target's input format.
"""

import logging
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

from dualvnn.errors import InputError
from dualvnn.files.reading import strip_gz_suffix
from dualvnn.frontend.format_inference import NORMALISE_HINT, infer_input_formats, infer_normalisation
from dualvnn.frontend.image_recovery import recover_image
from dualvnn.frontend.instances_csv import read_instances_csv
from dualvnn.frontend.layouts import find_smoother_layout, format_shape, infer_layout
from dualvnn.frontend.pins import identify_benchmark
from dualvnn.frontend.samples import ImageCandidate, LoadedImage
from dualvnn.frontend.spec_images import read_compatible_spec, recover_validated_image, to_loaded_image
from dualvnn.graphs.network import Network, NetworkFile, read_network
from dualvnn.input_format import InputFormat
from dualvnn.options import Options
from dualvnn.vnnlib.robustness import Spec

logger = logging.getLogger(__name__)


def convert_benchmark_images(
    instances_csv: Path, network: Network, target_format: InputFormat, options: Options
) -> list[ImageCandidate]:
    """Return a candidate for `network` from each distinct spec in `instances_csv`.

    Each image is recovered in the layout and normalisation of its own benchmark, then converted to `target_format`.
    Raise InputError if the normalisation of `target_format` is unknown and cannot be inferred.
    """
    network_path_by_spec = {row.spec: row.network for row in read_instances_csv(instances_csv)}

    def iterate_specs(source_path: Path) -> Iterator[tuple[Path, Spec]]:
        return (
            (path, read_compatible_spec(path, network, target_format))
            for path, network_path in network_path_by_spec.items()
            if network_path == source_path
        )

    @cache
    def read_source_network(source_path: Path) -> NetworkFile | None:
        try:
            return read_network(source_path)
        except InputError:  # Benchmarks often omit large networks, and only the specs are required.
            return None

    def is_target_network(source_path: Path) -> bool:
        return (file := read_source_network(source_path)) is not None and file.sha256 == network.file.sha256

    if target_format.pixel_max is None and (
        matching_path := next(filter(is_target_network, dict.fromkeys(network_path_by_spec.values())), None)
    ):
        target_format = infer_normalisation(target_format, iterate_specs(matching_path), options)
    if target_format.pixel_max is None and not target_format.raw:
        source_path = next(iter(network_path_by_spec.values()))
        source_format = _infer_source_layout(
            read_source_network(source_path), *next(iterate_specs(source_path)), target_format
        )
        inferred_flags = list(infer_input_formats(_to_rgb_format(source_format), iterate_specs(source_path))[1])
        hint = (
            f"The specs are under {inferred_flags[0]}; if the network expects the same, give that.\n"
            if len(inferred_flags) == 1
            else ""
        )
        raise InputError(
            f"the specs of {instances_csv} were written for another network, so they do not show how "
            f"{network.file.name} normalises its input.\n{hint}{NORMALISE_HINT}"
        )

    @cache
    def infer_source_format(source_path: Path) -> InputFormat:
        if is_target_network(source_path):
            return target_format
        path, first_spec = next(iterate_specs(source_path))
        source_format = _infer_source_layout(read_source_network(source_path), path, first_spec, target_format)
        return (
            source_format
            if target_format.pixel_max is None
            else _infer_source_normalisation(source_format, path, first_spec, iterate_specs(source_path))
        )

    def load_image(path: Path) -> LoadedImage:
        source_format, spec = (
            infer_source_format(network_path_by_spec[path]),
            read_compatible_spec(path, network, target_format),
        )
        image = recover_validated_image(
            path,
            spec,
            source_format,
            is_layout_explicit=bool(options.layout) or not is_target_network(network_path_by_spec[path]),
        )
        pixels = image.pixels * ((target_format.pixel_max or 1) / (source_format.pixel_max or 1))
        return to_loaded_image(
            network,
            target_format,
            pixels[:: 1 if source_format.channels == target_format.channels else -1],
            spec,
            image,
        )

    return [ImageCandidate(strip_gz_suffix(path).stem, partial(load_image, path)) for path in network_path_by_spec]


def _infer_source_layout(
    source_network: NetworkFile | None, path: Path, spec: Spec, target_format: InputFormat
) -> InputFormat:
    """Return `target_format` with the layout of the image in `spec`.

    The layout comes from `source_network` or the shape that the spec declares, and otherwise from image smoothness.
    """
    inferred = infer_layout(source_network.dims if source_network else spec.input_shape or ())
    if inferred and inferred[0] != target_format.shape:
        raise InputError(
            f"the spec {path} contains a {format_shape(inferred[0])} image, "
            f"and the network takes a {format_shape(target_format.shape)} one. "
            "Give --images a benchmark of that size, or image files."
        )
    if inferred or (source_network and identify_benchmark(source_network.content)):
        source_format = target_format.model_copy(update={"layout": inferred[1] if inferred else "chw"})
        if not find_smoother_layout(source_format, spec.lower + spec.upper):
            return source_format
    layout = find_smoother_layout(target_format, spec.lower + spec.upper) or target_format.layout
    logger.warning(f"no network shows the layout of {path.name}, so it is read as {layout}. It may be transposed.")
    return target_format.model_copy(update={"layout": layout})


def _to_rgb_format(input_format: InputFormat) -> InputFormat:
    """Return `input_format` in RGB order, which every VNN-COMP benchmark uses for its specs."""
    step = input_format.rgb_step
    return input_format.model_copy(
        update={"channels": "rgb", "mean": input_format.mean[::step], "std": input_format.std[::step]}
    )


def _infer_source_normalisation(
    base_format: InputFormat, path: Path, first_spec: Spec, specs: Iterator[tuple[Path, Spec]]
) -> InputFormat:
    """Return `base_format` in RGB order, with the normalisation of `specs`.

    Fall back to the normalisation of `base_format` if it puts `first_spec` on the 8-bit grid; otherwise raise
    InputError.
    """
    rgb_format = _to_rgb_format(base_format)
    matching_formats = infer_input_formats(rgb_format, specs)[1]
    if len(matching_formats) == 1:
        flags, source_format = matching_formats.popitem()
        logger.info(f"{path.name} stores its image under {flags}; it is renormalised for the network.")
        return source_format
    if not recover_image(first_spec, rgb_format).is_on_grid:
        raise InputError(
            f"cannot determine how the image in {path} is normalised: neither a known normalisation nor the network's "
            "own puts it on the 8-bit grid. Give --images the original image files, or, if these specs match the "
            "network, name it in their instance list and compile that directory."
        )
    return rgb_format
