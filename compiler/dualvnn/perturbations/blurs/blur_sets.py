"""The set that one `--blur` value names: its parsing and its validation against an image."""

import re
from dataclasses import dataclass

from dualvnn.arrays import ImageShape
from dualvnn.errors import InputError, format_suggestion
from dualvnn.options import MAX_KERNEL_SIZE, expand_user_path
from dualvnn.perturbations.blurs.isotropic import DefocusBlur, GaussianBlur
from dualvnn.perturbations.blurs.motion import ALL_ANGLES, MotionBlur
from dualvnn.perturbations.blurs.ranges import Blur, BlurRange
from dualvnn.perturbations.blurs.stacks import read_kernel_stack
from dualvnn.perturbations.kernel_files import split_kernels

_NUMBER_PATTERN = r"-?(?:\d{1,9}(?:\.\d*)?|\.\d+)"
_BLUR_SYNTAX: dict[str, tuple[type[MotionBlur | GaussianBlur | DefocusBlur], str]] = {
    "motion": (MotionBlur, "motion:length=4 or motion:length=4,angle=0-45, in pixels and degrees"),
    "gaussian": (GaussianBlur, "gaussian:sigma=1, in pixels"),
    "defocus": (DefocusBlur, "defocus:radius=2, in pixels"),
}
_MAX_ANGLE = 360


@dataclass(frozen=True)
class BlurSet:
    """The union of the blurs in `parts`. Its `str` is the canonical `--blur` text."""

    parts: tuple[Blur, ...]

    def __str__(self) -> str:
        return "+".join(map(str, self.parts))

    def list_full_ranges(self) -> list[BlurRange]:
        """Return the whole parameter range of each part."""
        return [
            BlurRange(part=index, amounts=(0, blur.max_amount), angles=blur.angles)
            for index, blur in enumerate(self.parts)
        ]

    def validate_image_shape(self, image_shape: ImageShape) -> None:
        """Raise InputError if a kernel is higher or wider than images of `image_shape`."""
        _, height, width = image_shape
        for blur in self.parts:
            rows, columns = blur.kernel_shape
            if rows > height or columns > width:
                raise InputError(
                    f"--blur {blur} needs a {rows}x{columns} kernel, which is larger than the {height}x{width} image. "
                    "Give a smaller blur, in the network's pixels."
                )


def parse_blur_set(text: str) -> BlurSet:
    """Return the set of a `--blur` value such as `motion:length=4+gaussian:sigma=1`, or raise InputError."""
    return BlurSet(tuple(dict.fromkeys(_parse_blur(part) for part in split_kernels(text))))


def _parse_blur(text: str) -> Blur:
    if text.lower().endswith(".npy"):
        return read_kernel_stack(expand_user_path(text))
    kind, _, argument_text = "".join(text.lower().split()).partition(":")
    if kind not in _BLUR_SYNTAX:
        raise InputError(f"there is no blur '{text}'. {format_suggestion(kind, [*_BLUR_SYNTAX, 'FILE.npy'])}")
    blur_type, example = _BLUR_SYNTAX[kind]
    pairs = [argument.partition("=")[::2] for argument in argument_text.split(",")]
    arguments = dict(pairs)
    has_duplicates = len(arguments) < len(pairs)
    amount_text = arguments.pop(blur_type.amount_name, "")
    angle_text = arguments.pop("angle", "0-180") if blur_type is MotionBlur else "0-180"
    angle_match = re.fullmatch(f"({_NUMBER_PATTERN})(?:-({_NUMBER_PATTERN}))?", angle_text)
    if has_duplicates or arguments or not angle_match or not re.fullmatch(_NUMBER_PATTERN, amount_text):
        raise InputError(f"cannot read --blur {text}. Write it as {example}.")
    amount = float(amount_text) + 0.0
    if amount < 0:
        raise InputError(f"--blur {text} has a negative {blur_type.amount_name}. Give 0 or more, as in {example}.")
    angles = _validate_angles(float(angle_match[1]), float(angle_match[2] or angle_match[1]), text)
    blur = MotionBlur(amount, angles) if blur_type is MotionBlur else blur_type(amount)
    if (side := blur.kernel_shape[0]) > MAX_KERNEL_SIZE:
        raise InputError(
            f"--blur {text} needs a {side}x{side} kernel, more than the limit of {MAX_KERNEL_SIZE}x{MAX_KERNEL_SIZE}. "
            f"Give a smaller {blur.amount_name}."
        )
    return blur


def _validate_angles(start: float, stop: float, text: str) -> tuple[float, float]:
    """Return the angles from `start` to `stop` of the blur `text`, or ALL_ANGLES if they span a half turn."""
    if max(abs(start), abs(stop)) > _MAX_ANGLE:
        raise InputError(f"--blur {text} has an angle outside -{_MAX_ANGLE} to {_MAX_ANGLE}. Give degrees.")
    if stop < start:
        raise InputError(
            f"the angles of --blur {text} are reversed. Write angle={stop:g}-{start:g}, "
            "or, for a range that wraps around at 180, as in angle=170-190."
        )
    return ALL_ANGLES if stop - start >= 180 else (start + 0.0, stop + 0.0)
