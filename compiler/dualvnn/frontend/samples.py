"""Select the images to compile from a source's lazily loaded candidates, and label each with the predicted class."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from dualvnn.arrays import FloatArray
from dualvnn.errors import InputError
from dualvnn.graphs.network import Network
from dualvnn.hashing import compute_digest, create_seeded_rng
from dualvnn.input_format import InputFormat

MISCLASSIFIED, TIED, REPEATED = "misclassified", "with tied scores", "repeated"
# Number of images to classify before a small sample's errors are attributed to the input format.
_MIN_FORMAT_CHECK_IMAGES = 20
# Number of misclassifications that triggers the accuracy check early, to avoid reading all of a large source.
_EARLY_FORMAT_CHECK_ERRORS = 250


@dataclass(frozen=True, eq=False)
class LoadedImage:
    """An image with the network that classifies it.

    `pixels` has shape [C, H, W] and follows the range and channel order of `input_format`.
    """

    network: Network
    input_format: InputFormat
    pixels: FloatArray
    true_label: int | None
    notes: tuple[str, ...] = ()  # for the summary, such as "turned to grey"
    is_exact: bool = True  # False for an image that was recovered from a box and is not on the 8-bit grid


@dataclass(frozen=True)
class ImageCandidate:
    """A named image in a source, which is read only when `load_image` is called."""

    name: str
    load_image: Callable[[], LoadedImage]


@dataclass(frozen=True, eq=False)
class LabelledSample:
    """A selected image, with the class that the network predicts for it as `label`."""

    source_index: int
    name: str
    image: LoadedImage
    label: int


def sample_image_order(image_count: int, seed: int) -> list[int]:
    """Return the indices of `image_count` images in the order in which `seed` selects them."""
    return list(create_seeded_rng("images", seed).permutation(image_count).tolist())


class SampleSelector:
    """An iterable over `count` candidates in an order set by `seed`, or over all in source order if `count` is None.

    The selection for a larger `count` includes that for a smaller one. Duplicate, misclassified and tied images are
    skipped and counted in `skip_counts`.
    """

    def __init__(self, candidates: list[ImageCandidate], count: int | None, seed: int) -> None:
        self._candidates, self._count, self._seed = candidates, count, seed
        self.skip_counts: Counter[str] = Counter()
        self.note_counts: Counter[str] = Counter()
        self._seen_digests: set[str] = set()
        self._inexact_tensors: dict[str, list[FloatArray]] = defaultdict(list)
        # One item per labelled image: a description of its misclassification, or None if the prediction is correct.
        self._prediction_errors: dict[Network, list[str | None]] = defaultdict(list)

    def __iter__(self) -> Iterator[LabelledSample]:
        candidate_count, selected_count = len(self._candidates), 0
        order = sample_image_order(candidate_count, self._seed) if self._count else range(candidate_count)
        for source_index in order:
            is_complete = selected_count == self._count
            if is_complete and not any(
                _is_majority_misclassified(errors) and len(errors) < _MIN_FORMAT_CHECK_IMAGES
                for errors in self._prediction_errors.values()
            ):
                break
            # Once the selection is complete, further images are classified only for the accuracy check.
            outcome = self._label_candidate(source_index)
            if isinstance(outcome, LabelledSample) and not is_complete:
                selected_count += 1
                self.note_counts.update(outcome.image.notes)
                yield outcome
            elif isinstance(outcome, str) and not is_complete:
                self.skip_counts[outcome] += 1
            if self.skip_counts[MISCLASSIFIED] == _EARLY_FORMAT_CHECK_ERRORS and outcome == MISCLASSIFIED:
                self._validate_accuracy()
        self._validate_accuracy()
        if not selected_count:
            raise InputError(
                "no image has a unique prediction: the two highest scores are equal. "
                "Check the network and the input format."
            )

    def _label_candidate(self, source_index: int) -> LabelledSample | str:
        """Load and classify the candidate at `source_index`. Return the sample, or the reason for skipping it."""
        name, image = self._candidates[source_index].name, self._candidates[source_index].load_image()
        if self._register_image(image):
            return REPEATED
        logits = image.network.compute_logits(image.input_format.to_input_tensor(image.pixels))
        label = int(logits.argmax())
        if image.true_label is not None:
            is_correct = logits[image.true_label] == logits[label]
            error = f"{name} is class {image.true_label}, predicted as {label}"
            self._prediction_errors[image.network].append(None if is_correct else error)
            if not is_correct:
                return MISCLASSIFIED
        return TIED if (logits == logits[label]).sum() > 1 else LabelledSample(source_index, name, image, label)

    def _register_image(self, image: LoadedImage) -> bool:
        """Record `image`, and return whether it duplicates an earlier image of the same network."""
        network, key = image.network.file.sha256, compute_digest(image.network.file.sha256, image.pixels)
        is_duplicate = key in self._seen_digests
        self._seen_digests.add(key)
        if not image.is_exact:  # Images recovered from different boxes around one image differ by rounding.
            input_tensor = image.input_format.to_input_tensor(image.pixels)
            tolerance = 1e-5 * abs(input_tensor).max(initial=1)
            is_duplicate = is_duplicate or any(
                abs(input_tensor - other).max() < tolerance for other in self._inexact_tensors[network]
            )
            self._inexact_tensors[network].append(input_tensor)
        return is_duplicate

    def _validate_accuracy(self) -> None:
        """Raise InputError if most labelled images are misclassified, which indicates a wrong input format."""
        all_errors = [error for errors in self._prediction_errors.values() for error in errors]
        groups = [
            (network.file.name, errors)
            for network, errors in self._prediction_errors.items()
            if len(errors) >= _MIN_FORMAT_CHECK_IMAGES
        ]
        for network_name, errors in [*groups, ("the network", all_errors)]:
            if _is_majority_misclassified(errors):
                misclassifications = [error for error in errors if error]
                raise InputError(
                    f"{network_name} misclassifies {len(misclassifications)} of {len(errors)} images "
                    f"({misclassifications[0]}), so the input "
                    "format is probably wrong.\nCheck --normalise or --mean and --std, --pixel-max, --layout, "
                    "--channels and --classes. If they are right, give only images that it classifies correctly."
                )


def _is_majority_misclassified(prediction_errors: list[str | None]) -> bool:
    return prediction_errors.count(None) * 2 < len(prediction_errors)
