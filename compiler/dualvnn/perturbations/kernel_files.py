"""Reading of kernel matrices from .npy and .csv files."""

import re
from pathlib import Path

import numpy as np

from dualvnn.arrays import FloatArray
from dualvnn.errors import InputError
from dualvnn.files.numpy_files import load_array
from dualvnn.files.reading import read_csv_rows
from dualvnn.options import MAX_KERNEL_SIZE, MAX_MAGNITUDE

_BUILTIN_KERNEL_PATTERN = re.compile(
    r"(motion|box|defocus|gaussian|sharpen|random|identity|none)\s*(:[^/\\]*)?", re.IGNORECASE
)


def is_kernel_file(text: str) -> bool:
    """Return whether `text` has the suffix .npy or .csv, ignoring case."""
    return text.lower().endswith((".npy", ".csv"))


def split_kernels(text: str) -> list[str]:
    """Split the `--kernel` value `text` at each `+` that is not inside a path such as `c++/shake.npy`."""
    parts: list[str] = []
    tokens = text.split("+")
    last_file_index = max((index for index, token in enumerate(tokens) if is_kernel_file(token.strip())), default=0)
    for index, token in enumerate(tokens):
        previous_part = parts[-1].strip() if parts else ""
        if (
            0 < index <= last_file_index
            and not is_kernel_file(previous_part)
            and not _BUILTIN_KERNEL_PATTERN.fullmatch(previous_part)
        ):
            parts[-1] += f"+{token}"
        else:
            parts.append(token)
    return [part.strip() for part in parts]


def read_kernel(path: Path) -> FloatArray:
    """Return the matrix in the .npy or .csv file at `path` as float64.

    Raise InputError unless its sides are odd and at most MAX_KERNEL_SIZE, and its entries are real numbers of magnitude
    at most MAX_MAGNITUDE.
    """
    array = load_array(path, "kernel") if path.suffix.lower() == ".npy" else _read_csv_kernel(path)
    if array.ndim != 2 or any(side % 2 == 0 or side > MAX_KERNEL_SIZE for side in array.shape):
        raise InputError(
            f"the kernel {path} has shape {list(array.shape)}. "
            f"Give a matrix whose height and width are odd and at most {MAX_KERNEL_SIZE}."
        )
    if array.dtype.kind not in "biuf" or not (np.abs(array.astype(float)) <= MAX_MAGNITUDE).all():
        raise InputError(f"the kernel {path} must contain only finite real numbers, up to {MAX_MAGNITUDE:g}.")
    return array.astype(float)


def _read_csv_kernel(path: Path) -> FloatArray:
    rows: list[list[float]] = []
    for line_number, fields in read_csv_rows(path, "kernel"):
        if re.match(r"#+(\s|$|[a-z])", fields[0]):  # skip comments, but not spreadsheet errors: #DIV/0!, #N/A
            continue
        try:  # numpy.savetxt delimits fields with spaces
            rows.append([_parse_entry(field) for field in (fields[0].split() if len(fields) == 1 else fields)])
        except ValueError, ZeroDivisionError:
            raise InputError(
                f"line {line_number} of the kernel {path} is not a row of numbers: {fields[:5]}. "
                "Give numbers such as 0.25 or 1/4, with no title, header or row names."
            ) from None
        if len(rows[-1]) != len(rows[0]):
            raise InputError(
                f"line {line_number} of the kernel {path} has {len(rows[-1])} entries, but the first row has "
                f"{len(rows[0])}. Give every entry, including those that are 0."
            )
    if rows and len(rows) % 2 == 0 and len(rows[0]) > 2 and rows[0] == list(range(len(rows[0]))):
        raise InputError(
            f"the first row of the kernel {path} is 0, 1, 2, ..., like a header. Save it without one "
            "(pandas: header=False, index=False), or as .npy if that row is kernel data."
        )
    return np.array(rows)


def _parse_entry(field: str) -> float:
    # A comma that remains after CSV parsing is a decimal separator.
    numerator, slash, denominator = field.replace(",", ".").replace("\u2212", "-").partition("/")
    return float(numerator) / (float(denominator) if slash else 1)
