"""The base class, field types and validators that the options models share."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from dualvnn.errors import InputError, format_suggestion

DEFAULT_KERNEL_SIZE = 5
MAX_KERNEL_SIZE = 63
MAX_MAGNITUDE = 1e9
MAX_TIMEOUT = 999_999_999

Padding = Literal["edge", "reflect", "zero"]


@dataclass(frozen=True)
class FlagHelp:
    """Field metadata that describes the field's command-line flag. A field without it has no flag."""

    panel: str | None  # the panel of --help; None is the default panel
    metavar: str
    text: str
    is_grid_axis: bool = False  # repeated values form one axis of a grid
    is_list: bool = False  # repeated values are collected in one list
    flag: str | None = None  # by default, the field's name with hyphens
    hint: str = ""  # a sentence that is appended to the field's validation errors


class OptionsModel(BaseModel):
    """An immutable set of options. An invalid value raises InputError, which names the option's flag."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    if not TYPE_CHECKING:  # type checkers use the signature that is generated from the fields

        def __init__(self, /, **values: Any) -> None:
            try:
                super().__init__(**values)
            except ValidationError as error:
                raise InputError(self._format_error(error, None)) from None

        # Otherwise pydantic calls __init__ for each nested grid, and errors lose their location in the recipe.
        __init__.__pydantic_base_init__ = True

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any], recipe: Path | None = None) -> Self:
        """Validate `values` and return the model. Raise InputError for the first invalid value.

        The message names the option's key if `values` come from the file `recipe`, and otherwise its flag.
        """
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InputError(cls._format_error(error, recipe)) from None

    @classmethod
    def get_help(cls, name: str) -> FlagHelp | None:
        """Return the `Help` metadata of the field `name`, or None if there is no such field or it has no flag."""
        metadata = cls.model_fields[name].metadata if name in cls.model_fields else []
        return next((item for item in metadata if isinstance(item, FlagHelp)), None)

    @classmethod
    def get_flag(cls, name: str) -> str:
        """Return the command-line flag of the field `name`, such as --kernel-size."""
        flag_help = cls.get_help(name)
        return flag_help.flag if flag_help and flag_help.flag else f"--{name.replace('_', '-')}"

    @classmethod
    def _format_error(cls, error: ValidationError, recipe: Path | None) -> str:
        """Describe the first failure in `error`, by its key if it comes from `recipe` and otherwise by its flag."""
        failure = error.errors()[0]
        location = [part for part in failure["loc"] if isinstance(part, str)] or ["options"]
        in_grid = location[0] == "grid" and len(location) > 1
        name = location[1] if in_grid else location[0]
        prefix = f"{recipe}: " if recipe else ""
        if failure["type"] == "extra_forbidden":
            return prefix + cls._format_unknown_option(name, in_grid=in_grid, in_recipe=recipe is not None)
        reason = failure["msg"].removeprefix("Value error, ").replace("Input should", "it must").rstrip(".")
        option = f"{name.replace('_', '-')} =" if recipe else cls.get_flag(name)
        terminator = "" if reason.endswith("?") else "."
        flag_help = cls.get_help(name)
        hint = f" {flag_help.hint}" if flag_help and flag_help.hint else ""
        return f"{prefix}cannot use {option} {str(failure['input'])[:80]}: {reason}{terminator}{hint}"

    @classmethod
    def _format_unknown_option(cls, name: str, *, in_grid: bool, in_recipe: bool) -> str:
        """Return the error message for `name`, which is not a field. `in_grid` means that a nested grid has it."""
        key = name.replace("_", "-")
        valid_keys = (field.replace("_", "-") for field in cls.model_fields)
        return f"there is no option '{key}'. {format_suggestion(key, valid_keys)}"


def expand_user_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` with a leading ~ or ~user expanded. An unknown user, as in ~draft.csv, is left unchanged."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path.expanduser raises for an unknown user


def to_absolute_path(path: str | os.PathLike[str] | None) -> Path | None:
    """Return `path` as an absolute path with ~ expanded, or None if it is None."""
    return None if path is None else expand_user_path(path).absolute()


def _to_builtin(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value  # NumPy arrays and scalars


def _require_non_blank(value: Any) -> Any:
    if isinstance(value, str) and not value.strip():
        raise ValueError("it is empty. Give a path, or omit the option")
    return value


def parse_number(value: Any) -> float:
    """Parse `value` as a decimal or a fraction such as 1/255.

    Raise ValueError unless the result is finite and its magnitude is at most `MAX_MAGNITUDE`.
    """
    numerator, slash, denominator = str(value).partition("/")
    try:
        number = float(numerator) / (float(denominator) if slash else 1)
    except ValueError, ZeroDivisionError:
        number = math.nan
    if not abs(number) <= MAX_MAGNITUDE:
        raise ValueError(f"give a finite number, such as 0.004 or 1/255, of at most {MAX_MAGNITUDE:g}")
    return number + 0.0  # converts -0.0 to 0.0


def _parse_integer(value: Any) -> int:
    if not re.fullmatch(r"\s*[-+]?\d{1,20}(\.0*)?\s*", str(value)):
        raise ValueError("give an integer")
    return int(str(value).partition(".")[0])


def _to_non_empty_list(value: Any) -> list[Any]:
    value = _to_builtin(value)
    values = list(value) if isinstance(value, list | tuple | range) else [value]
    if not values:
        raise ValueError("give at least one value")
    return values


def _parse_channel_values(value: Any) -> list[Any]:
    return _to_non_empty_list(re.split(r"[,\s]+", value.strip("[]() ")) if isinstance(value, str) else value)


def _require_odd_size(size: int) -> int:
    if size % 2 == 0:
        raise ValueError(f"a kernel needs a centre, so give an odd size, such as {size + 1}")
    return size


def _parse_image_shape(value: Any) -> list[int]:
    parts = re.split(r"\s*[xX,\u00d7]\s*", value.strip()) if isinstance(value, str) else _to_non_empty_list(value)
    sizes = [_parse_integer(part) for part in parts]
    if len(sizes) != 3 or sizes[0] not in (1, 3) or min(sizes) < 1:
        raise ValueError("give channels (1 or 3), height and width, such as 3x32x32, regardless of the layout")
    return sizes


def _validate_kernel_matrix(rows: list[list[float]]) -> list[list[float]]:
    widths = {len(row) for row in rows}
    if len(widths) != 1 or any(side % 2 == 0 or side > MAX_KERNEL_SIZE for side in (len(rows), *widths)):
        raise ValueError(f"give rows of equal length, with an odd height and width of at most {MAX_KERNEL_SIZE}")
    return rows


def require_choice(*choices: str) -> BeforeValidator:
    """Return a case-insensitive validator that accepts one of `choices` and otherwise suggests the closest."""

    def parse_choice(value: Any) -> str:
        normalised_value = str(value).strip().lower()
        for candidate in (normalised_value, f"{normalised_value}.0"):  # accepts "2" for version "2.0"
            if candidate in choices:
                return candidate
        raise ValueError(format_suggestion(normalised_value, choices))

    return BeforeValidator(parse_choice)


Number = Annotated[float, BeforeValidator(parse_number)]
Integer = Annotated[int, BeforeValidator(_parse_integer)]
NonNegativeNumber = Annotated[float, Field(ge=0), BeforeValidator(parse_number)]
PositiveInteger = Annotated[int, Field(ge=1), BeforeValidator(_parse_integer)]
KernelMatrix = Annotated[list[list[Number]], BeforeValidator(_to_builtin), AfterValidator(_validate_kernel_matrix)]
AS_LIST = BeforeValidator(_to_non_empty_list)
NOT_BLANK = BeforeValidator(_require_non_blank)
PER_CHANNEL = BeforeValidator(_parse_channel_values)
AbsolutePath = Annotated[Path, AfterValidator(to_absolute_path)]
ImageShapeOption = Annotated[tuple[int, int, int], BeforeValidator(_parse_image_shape)]
JobCount = Annotated[PositiveInteger, Field(le=1024)]
KernelSize = Annotated[PositiveInteger, Field(le=MAX_KERNEL_SIZE), AfterValidator(_require_odd_size)]
UserPath = Annotated[Path, NOT_BLANK, AfterValidator(expand_user_path)]
