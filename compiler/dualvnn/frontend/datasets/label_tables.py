"""Parse CSV files that list image paths, with optional labels."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from dualvnn.errors import InputError
from dualvnn.files.reading import read_csv_rows
from dualvnn.frontend.datasets.image_files import IMAGE_SUFFIXES
from dualvnn.frontend.datasets.labels import normalise_name

_FILE_DESCRIPTION = "image list"
_LABEL_HEADINGS = (  # in order of preference: an index needs no --classes
    *("label id", "label index", "label idx", "class id", "classid", "class index", "class idx"),
    *("label", "labels", "target", "y", "class", "category", "true label", "ground truth"),
    *("label name", "class name", "classname"),
)
_ROW_NUMBER_HEADINGS = {"", "#", "id", "index", "unnamed: 0"}
_MISSING_LABEL_VALUES = {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null"}

CsvRows = list[tuple[int, list[str]]]


@dataclass(frozen=True)
class ImageListEntry:
    """An image's relative path, and its label text or None."""

    relative_path: PurePosixPath
    label: str | None
    source_location: str  # where the label was found, for error messages


def read_image_list(path: Path) -> list[ImageListEntry]:
    """Return the images that the CSV at `path` lists, in file order and without duplicates.

    Raise InputError if a row is malformed or an image has conflicting labels.
    """
    rows = [row for row in read_csv_rows(path, _FILE_DESCRIPTION) if not _is_comment(row[1], path.parent)]
    start_index = next(
        (row_index for row_index, (_, cells) in enumerate(rows) if any(map(_is_image_path, cells))), None
    )
    if start_index is None:
        raise InputError(
            f"the {_FILE_DESCRIPTION} {path} lists no images. Give one per line, with its extension and an optional "
            "label, such as cats/1.png,3."
        )
    header = next((cells for _, cells in reversed(rows[:start_index]) if len(cells) > 1), [])
    rows = [row for row in rows[start_index:] if row[1] != header]
    path_column, label_column = _find_columns(header, rows, path)

    entries: dict[PurePosixPath, ImageListEntry] = {}
    for line_number, cells in rows:
        source_location = f"line {line_number} of {path}"
        cell_by_column = dict(enumerate(cells))
        if not _is_image_path(cell_by_column.get(path_column, "")) or len(cells) > len(header) > 0:
            raise InputError(
                f"{source_location} is '{','.join(cells)}', which does not match the other lines. Give an image path "
                f"in column {path_column + 1}, and quote any value that contains a comma."
            )
        relative_path = PurePosixPath(cell_by_column[path_column].replace("\\", "/"))
        label = "" if label_column is None else cell_by_column.get(label_column, "")
        entry = ImageListEntry(relative_path, None if label in _MISSING_LABEL_VALUES else label, source_location)
        first_entry = entries.setdefault(relative_path, entry)
        if first_entry.label != entry.label:
            raise InputError(
                f"{relative_path} has the label '{first_entry.label or ''}' on {first_entry.source_location}, "
                f"and '{label}' on "
                f"line {line_number}. Keep one of them."
            )
    return list(entries.values())


def _is_image_path(cell: str) -> bool:
    _, dot, extension = cell.rpartition(".")
    return (dot + extension).lower() in IMAGE_SUFFIXES


def _is_comment(cells: list[str], directory: Path) -> bool:
    """Return whether the row `cells` starts with # and is neither a header nor an existing image in `directory`."""
    if not cells[0].startswith("#") or any(normalise_name(cell) in _LABEL_HEADINGS for cell in cells[1:]):
        return False
    return not (_is_image_path(cells[0]) and (directory / cells[0]).is_file())


def _find_columns(header: list[str], rows: CsvRows, path: Path) -> tuple[int, int | None]:
    """Return the indexes of the path column and the label column; the latter is None if there are no labels."""
    line_number, first_row = rows[0]
    path_columns = [column for column, cell in enumerate(first_row) if _is_image_path(cell)]
    if len(path_columns) > 1:
        raise InputError(f"line {line_number} of {path} names {len(path_columns)} images. Keep one column of paths.")
    headings = [normalise_name(cell) for cell in header]
    for heading in _LABEL_HEADINGS:
        columns = [column for column, cell in enumerate(headings) if cell == heading and column != path_columns[0]]
        if len(columns) > 1:
            raise InputError(f"the {_FILE_DESCRIPTION} {path} has {len(columns)} columns named '{heading}'. Keep one.")
        if columns:
            return path_columns[0], columns[0]
    other_columns = {column for _, cells in rows for column, cell in enumerate(cells) if cell} - {path_columns[0]}
    other_columns -= {column for column, heading in enumerate(headings) if heading in _ROW_NUMBER_HEADINGS}
    if len(other_columns) > (0 if header else 1):
        raise InputError(
            f"cannot determine which column of {path} contains the labels: it starts with "
            f"'{','.join(header or first_row)}'. Name that column 'label', or keep only the paths."
        )
    return path_columns[0], min(other_columns, default=None)
