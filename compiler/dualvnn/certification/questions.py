"""The questions of a run, one for each model, image and set, and the selection of their images."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dualvnn.arrays import encode_npy
from dualvnn.certification.classifiers import StagedNetwork
from dualvnn.errors import InputError
from dualvnn.formatting import escape_undecodable, format_count, track_progress
from dualvnn.frontend.recipes import resolve_source
from dualvnn.frontend.samples import LoadedImage, sample_image_order
from dualvnn.frontend.source_loading import list_candidates
from dualvnn.hashing import compute_digest
from dualvnn.options import CertifyOptions, Options, Padding
from dualvnn.perturbations.blurs.blur_sets import BlurSet, parse_blur_set
from dualvnn.perturbations.lowering import validate_noise_radius
from dualvnn.reference.replay import compute_margin

MAX_QUESTIONS = 1_000_000

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CertificationSet:
    """A blur set with its noise radius and padding."""

    blur_set: BlurSet
    noise: float
    padding: Padding

    @property
    def needs_verifier(self) -> bool:
        """Whether the set is infinite. A finite one is evaluated exactly."""
        return bool(self.noise) or not all(blur.is_finite for blur in self.blur_set.parts)


@dataclass(frozen=True, eq=False)
class SelectedModel:
    """A network under the unique name that the results give it."""

    name: str
    staged: StagedNetwork
    class_count: int
    removed_activations: tuple[str, ...]
    classes_path: Path | None


@dataclass(frozen=True, eq=False)
class SelectedImage:
    """An image that `model` has classified. Its pixels stay on disk, so memory does not grow with the image count."""

    model: SelectedModel
    name: str
    digest: str  # of the network, its input format, the pixels and the label
    label: int
    has_true_label: bool
    pixels_path: Path | None  # None if the image is misclassified


@dataclass(frozen=True, eq=False)
class Question:
    """Whether the model of `image` predicts its label on all of `certification_set`."""

    image: SelectedImage
    certification_set: CertificationSet
    key: str  # names its stored state


def parse_sets(options: CertifyOptions) -> list[CertificationSet]:
    """Return the distinct combinations of `options.blur` and `options.noise`. Raise InputError for an invalid blur."""
    blur_sets = dict.fromkeys(map(parse_blur_set, options.blur))
    for name, count in Counter(map(str, blur_sets)).items():
        if count > 1:
            raise InputError(f"{count} different blur sets are called {name}. Give their files different names.")
    noise_radii = dict.fromkeys(options.noise)
    return [CertificationSet(blur_set, noise, options.padding) for blur_set in blur_sets for noise in noise_radii]


def build_questions(images: list[SelectedImage], sets: list[CertificationSet], verifier_key: str) -> list[Question]:
    """Return a question for each of `images` and `sets`. Proofs are stored separately for each `verifier_key`."""
    set_digests = [
        compute_digest(item.blur_set.parts, item.noise, item.padding, verifier_key if item.needs_verifier else "")
        for item in sets
    ]
    return [
        Question(image, certification_set, compute_digest(image.digest, set_digest)[:32])
        for image in images
        for certification_set, set_digest in zip(sets, set_digests, strict=True)
    ]


class ImageSelector:
    """Selects and classifies the images of `sources`, including those that are misclassified.

    Construction resolves and validates the sources, and reads no image.
    """

    def __init__(self, sources: list[str | Path], options: Options, sets: list[CertificationSet]) -> None:
        self._sources, self._sets = sources, sets
        resolved_sources = [resolve_source(source, options) for source in sources]
        self.options = [source_options for _, source_options in resolved_sources]
        self._candidates = [list_candidates(*resolved) for resolved in resolved_sources]
        self._image_counts = [
            min(len(candidates), source_options.count or len(candidates))
            for candidates, source_options in zip(self._candidates, self.options, strict=True)
        ]
        if sum(self._image_counts) * len(sets) > MAX_QUESTIONS:
            raise InputError(
                f"{sum(self._image_counts):,} images times {format_count(len(sets), 'set')} exceed the limit of "
                f"{MAX_QUESTIONS:,} rows. Give a lower --count or fewer sets."
            )
        self._models: dict[tuple[int, str], SelectedModel] = {}
        self.note_counts: Counter[str] = Counter()

    def stage_images(self, directory: Path, *, progress: bool) -> list[SelectedImage]:
        """Copy the networks and the correctly classified images to `directory`, and return the images by model."""
        indexed_images = []
        for source_index, image_count in enumerate(self._image_counts):
            stream = track_progress(self._load_images(source_index), "Classifying", image_count, enabled=progress)
            for image_index, name, loaded in stream:
                model = self._stage_model(source_index, loaded, directory)
                self.note_counts.update(loaded.notes)
                indexed_images.append(
                    (source_index, model.name, image_index, _stage_image(model, name, loaded, directory))
                )
        return [image for *_, image in sorted(indexed_images, key=lambda entry: entry[:3])]

    def _load_images(self, source_index: int) -> Iterator[tuple[int, str, LoadedImage]]:
        """Yield the index, name and content of each selected image, in the seeded order that `compile` uses."""
        candidates, options = self._candidates[source_index], self.options[source_index]
        seen_digests: set[str] = set()
        selected_count = 0
        for index in sample_image_order(len(candidates), options.seed):
            loaded = candidates[index].load_image()
            if options.images is None:  # a benchmark can have several specs around one image
                if (digest := compute_digest(loaded.network.file.sha256, loaded.pixels)) in seen_digests:
                    continue
                seen_digests.add(digest)
            yield index, candidates[index].name, loaded
            selected_count += 1
            if selected_count == options.count:
                return

    def _stage_model(self, source_index: int, loaded: LoadedImage, directory: Path) -> SelectedModel:
        """Return the model of `loaded`. On first use, validate the sets against it and copy it to `directory`."""
        network, input_format = loaded.network, loaded.input_format
        key = source_index, compute_digest(network.file.sha256, input_format.model_dump_json())
        if key in self._models:
            return self._models[key]
        for item in self._sets:
            item.blur_set.validate_image_shape(input_format.shape)
            validate_noise_radius(item.noise, input_format)
        path = directory / str(len(self._models)) / f"{network.file.name}.onnx"
        path.parent.mkdir()
        path.write_bytes(network.file.content)
        self._models[key] = SelectedModel(
            self._select_model_name(source_index, network.file.name),
            StagedNetwork(path, network.input_shape, input_format, network.selected_output),
            network.class_count,
            network.removed_activations,
            self.options[source_index].classes,
        )
        return self._models[key]

    def _select_model_name(self, source_index: int, network_name: str) -> str:
        """Return `network_name`, or the source's path if other sources have the same file name, made unique."""
        source = self._sources[source_index]
        is_ambiguous = sum(Path(other).name == Path(source).name for other in self._sources) > 1
        name = base_name = escape_undecodable(str(source).removesuffix(".onnx") if is_ambiguous else network_name)
        used_names = {model.name for model in self._models.values()}
        for number in range(2, len(used_names) + 2):
            name = f"{base_name} ({number})" if name in used_names else name
        return name


def _stage_image(model: SelectedModel, name: str, loaded: LoadedImage, directory: Path) -> SelectedImage:
    """Classify `loaded`, and write its pixels to `directory` unless it is misclassified. A tie is misclassified."""
    network, input_format = loaded.network, loaded.input_format
    clean_input = input_format.to_input_tensor(loaded.pixels)
    logits = network.compute_logits(clean_input)
    label = int(logits.argmax()) if loaded.true_label is None else loaded.true_label
    network_parts = network.file.sha256, *filter(None, [network.selected_output])
    digest = compute_digest(*network_parts, input_format.model_dump_json(), loaded.pixels, label)
    is_correct = compute_margin(logits, label) < 0 and network.predict_with_activations(clean_input) == label
    pixels_path = directory / f"{digest}.npy" if is_correct else None
    if pixels_path:
        pixels_path.write_bytes(encode_npy(np.asarray(loaded.pixels, float)))
    return SelectedImage(model, escape_undecodable(name), digest, label, loaded.true_label is not None, pixels_path)
