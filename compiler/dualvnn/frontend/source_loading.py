"""List the image candidates of each kind of source: an ONNX network, a benchmark or a built-in download."""

from functools import partial
from pathlib import Path

from dualvnn.errors import InputError
from dualvnn.files.reading import strip_gz_suffix
from dualvnn.frontend.format_inference import NORMALISE_HINT, open_network
from dualvnn.frontend.image_conversion import convert_benchmark_images
from dualvnn.frontend.instances_csv import find_instances_csv
from dualvnn.frontend.samples import ImageCandidate, LoadedImage
from dualvnn.frontend.spec_images import list_benchmark_candidates
from dualvnn.graphs.network import Network, read_network
from dualvnn.input_format import InputFormat
from dualvnn.options import Options


def list_candidates(resolved_source: str | Path, options: Options) -> list[ImageCandidate]:
    """Return the image candidates of `resolved_source`: a built-in name, or a network or benchmark path."""
    if (
        isinstance(resolved_source, Path)
        and strip_gz_suffix(resolved_source).suffix.lower() == ".onnx"
        and not resolved_source.is_dir()
    ):
        return _list_network_candidates(resolved_source, options)
    if (
        isinstance(resolved_source, Path)
        and not resolved_source.is_dir()
        and strip_gz_suffix(resolved_source).suffix.lower() != ".csv"
    ):
        raise InputError(
            f"cannot compile {resolved_source}. Give an .onnx network, a VNN-COMP directory or its .csv, "
            "or a .toml recipe."
        )
    if options.images or options.classes:
        raise InputError(f"--images and --classes require one .onnx file, and {resolved_source} has its own images.")
    if isinstance(resolved_source, Path):
        return list_benchmark_candidates(find_instances_csv(resolved_source), options)
    from dualvnn.frontend.downloads import BenchmarkDownloader  # pooch and requests are slow to import

    downloader = BenchmarkDownloader.from_name(resolved_source)
    return list_benchmark_candidates(downloader.cache_directory / "instances.csv", options, downloader.fetch_file)


def _list_network_candidates(path: Path, options: Options) -> list[ImageCandidate]:
    """Return the candidates in `options.images` for the ONNX network at `path`."""
    network, input_format = open_network(read_network(path), options)
    images_path = options.images
    if images_path is None:
        raise InputError(f"{path} needs images. Give --images: an image, directory, CSV, .npy or .npz file.")
    if _is_benchmark(images_path):
        if options.classes:
            raise InputError(
                f"--classes requires image files, and the specs in {images_path} contain their own labels."
            )
        return convert_benchmark_images(find_instances_csv(images_path), network, input_format, options)
    if input_format.pixel_max is None and not input_format.raw:
        raise InputError(f"image files do not show how {network.file.name} normalises its input. {NORMALISE_HINT}")
    try:
        return _list_dataset_candidates(images_path, network, input_format, options.classes)
    except InputError:
        is_recognised = input_format.pixel_max is not None and not (options.normalise or options.mean)
        if not (input_format.raw and is_recognised and images_path.suffix.lower() in (".npy", ".npz")):
            raise
    # Treat an array of non-pixel values as the input tensor itself, as for an unrecognised network.
    tensor_format = input_format.model_copy(update={"mean": (0.0,), "std": (1.0,), "pixel_max": None})
    return _list_dataset_candidates(images_path, network, tensor_format, options.classes)


def _is_benchmark(path: Path) -> bool:
    patterns = ("*instances.csv", "*instances.csv.gz", "[12].0/instances.csv")
    return any(path.match(pattern) or any(path.glob(pattern)) for pattern in patterns)


def _list_dataset_candidates(
    path: Path, network: Network, input_format: InputFormat, classes_path: Path | None
) -> list[ImageCandidate]:
    """Return the candidates in the dataset at `path`, with pixels in the range and channel order of `input_format`."""
    from dualvnn.frontend.datasets.collection import DatasetEntry, list_images

    def load_image(entry: DatasetEntry) -> LoadedImage:
        image = entry.load_image()
        pixels = image.pixels
        if input_format.pixel_max is not None:
            pixels = pixels[:: input_format.rgb_step] * input_format.pixel_max
        return LoadedImage(network, input_format, pixels, entry.label, image.conversions)

    entries = list_images(
        path,
        classes_path=classes_path,
        shape=input_format.shape,
        layout=input_format.layout,
        class_count=network.class_count,
        is_input_tensor=input_format.pixel_max is None,
    )
    return [ImageCandidate(entry.name, partial(load_image, entry)) for entry in entries]
