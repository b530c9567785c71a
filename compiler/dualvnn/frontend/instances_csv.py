"""Find and parse a VNN-COMP benchmark's instances.csv, whose rows are network, spec and timeout."""

import re
from dataclasses import dataclass
from pathlib import Path

from dualvnn.errors import InputError
from dualvnn.files.reading import read_csv_rows, resolve_gz_path, strip_gz_suffix

_FILE_DESCRIPTION = "instance list"
_ROW_FORMAT = "onnx/NET.onnx,vnnlib/SPEC.vnnlib,TIMEOUT"
# For VNN-LIB 2.0 a cell may name its networks: [('f', 'onnx/a.onnx'), ('g', 'onnx/b.onnx')].
_NAMED_NETWORK_PATTERN = re.compile(r"""\(\s*+['"]\w++['"]\s*+,\s*+['"]([^'"]++)['"]\s*+\)""")
_VERSION_DIRECTORIES = ("1.0", "2.0")


@dataclass(frozen=True)
class InstancesCsvRow:
    """The network and spec paths in one row of instances.csv, with its 1-based line number."""

    network: Path
    spec: Path
    line_number: int


def find_instances_csv(source: Path) -> Path:
    """Return the path of the instances CSV for `source`, a benchmark directory or the CSV itself.

    Raise InputError unless there is exactly one.
    """
    try:
        if not source.is_dir() and resolve_gz_path(source).is_file():
            return resolve_gz_path(source)
        csv_paths = _list_instances_csv_files(source) or [
            instances_csv
            for name in _VERSION_DIRECTORIES
            if (source / name).is_dir()
            for instances_csv in _list_instances_csv_files(source / name)
        ]
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read the benchmark {source}: {reason}. Check the path.") from None
    if not csv_paths:
        raise InputError(
            f"the directory {source} has no instances.csv. Give the directory of one benchmark, or its CSV file."
        )
    if len(csv_paths) > 1:
        names = ", ".join(str(instances_csv) for instances_csv in csv_paths)
        raise InputError(f"the directory {source} has several instance lists. Give one of them: {names}")
    return csv_paths[0]


def read_instances_csv(instances_csv: Path) -> list[InstancesCsvRow]:
    """Return the rows of `instances_csv` in file order, with paths joined to its directory.

    Timeouts are ignored, and the referenced files need not exist.
    """
    rows: list[InstancesCsvRow] = []
    for line_number, cells in read_csv_rows(instances_csv, _FILE_DESCRIPTION):
        if cells[0].startswith("#"):
            continue
        names = [name for cell in cells for name in _NAMED_NETWORK_PATTERN.findall(cell) or [cell]]
        networks = [name for name in names if _has_suffix(name, ".onnx")]
        specs = [cell for cell in cells if _has_suffix(cell, ".vnnlib")]
        if len(networks) == len(specs) == 1:
            rows.append(
                InstancesCsvRow(
                    _resolve_cell_path(instances_csv, networks[0]),
                    _resolve_cell_path(instances_csv, specs[0]),
                    line_number,
                )
            )
        elif rows or networks or specs:  # Otherwise it is a title or a header.
            raise InputError(
                f"line {line_number} of the {_FILE_DESCRIPTION} {instances_csv} does not name one .onnx file and one "
                ".vnnlib file: "
                f"{','.join(cells)[:200]!r}. Write it as {_ROW_FORMAT}."
            )
    if not rows:
        raise InputError(f"the {_FILE_DESCRIPTION} {instances_csv} lists no instances. Write rows as {_ROW_FORMAT}.")
    return rows


def _list_instances_csv_files(directory: Path) -> list[Path]:
    """Return the instances.csv in `directory`, or else its NAME_instances.csv files.

    A .gz file is omitted if its uncompressed version exists.
    """
    files = [
        resolve_gz_path(path)
        for path in sorted({strip_gz_suffix(path) for path in directory.iterdir() if not path.name.startswith(".")})
        if path.name.lower().endswith("instances.csv")
    ]
    return [path for path in files if strip_gz_suffix(path).name.lower() == "instances.csv"] or files


def _has_suffix(cell: str, suffix: str) -> bool:
    return cell.lower().removesuffix(".gz").endswith(suffix)


def _resolve_cell_path(instances_csv: Path, cell: str) -> Path:
    return instances_csv.parent / cell.replace("\\", "/")
