"""Convert labels, given as indexes or names, to the network's class indexes."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from dualvnn.errors import InputError, format_suggestion
from dualvnn.files.reading import MB, read_csv_rows, read_text

MAX_CLASSES_BYTES = 20 * MB
_FILE_DESCRIPTION = "classes file"
_INDEX_HEADINGS = {"index", "idx", "id", "class index", "class idx", "class id", "label id", "output"}
_NAME_HEADINGS = {"name", "names", "class", "classes", "class name", "label", "labels", "category", "folder"}
_JSON_KEYS = ("class_to_idx", "id2label", "label2id", "classes", "names", "labels")
_MAX_LISTED_NAMES = 5
_MAX_HINT_LENGTH = 200  # characters; avoids listing all of ImageNet's classes in an error

NameIndexPairs = list[tuple[str, int]]


def parse_integer(text: str) -> int | None:
    """Return the integer in `text`, such as "3", "03" or a spreadsheet's "3.0", or None if it is not an integer."""
    match = re.fullmatch(r"([+-]?[0-9]{1,18})(?:[.,]0{1,2})?", normalise_name(text))
    return int(match[1]) if match else None


def normalise_name(name: str) -> str:
    """Return `name` NFKC-normalised, case-folded and stripped, with whitespace and underscore runs as one space."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def resolve_label_indexes(
    labels: Mapping[str, str], classes_path: Path | None, class_count: int, *, are_directory_names: bool = False
) -> dict[str, int]:
    """Return the class index, in [0, class_count), of each label. Raise InputError if one cannot be determined.

    `labels` maps each label to its source location, for error messages. `classes_path` is the --classes file, if any.
    Without it, integers and names may be mixed only if `are_directory_names` is true.
    """
    if classes_path:
        indexes = _look_up_indexes(labels, classes_path, class_count)
    else:
        indexes = {label: number for label in labels if (number := parse_integer(label)) is not None}
        names = [label for label in labels if label not in indexes]
        # Directory names may mix 0-9 and A-Z, but text in a numeric column indicates a corrupt cell.
        if names and indexes and not are_directory_names:
            raise InputError(
                f"the label '{names[0]}' ({labels[names[0]]}) is not an integer, as others are. "
                "Correct it, or map the labels to indexes with --classes FILE."
            )
        if names:
            indexes = _assign_sorted_indexes(labels, names, class_count)
    for label, index in indexes.items():
        if not 0 <= index < class_count:
            raise InputError(
                f"the label {label} ({labels[label]}) is out of range: the network's classes are 0 to "
                f"{class_count - 1}. Count from 0, or map the labels to indexes with --classes FILE."
            )
    return indexes


def read_classes(path: Path, class_count: int) -> NameIndexPairs:
    """Return the (name, index) pairs in the classes file at `path`. A class may have several names.

    The file is JSON, a table or a list. Raise InputError if it is malformed or an index is outside [0, class_count).
    """
    text = read_text(path, _FILE_DESCRIPTION, MAX_CLASSES_BYTES)
    if path.suffix.lower() == ".json" or text.lstrip().startswith(("{", "[")):
        pairs = _parse_json_classes(text, path, class_count)
    else:
        rows = read_csv_rows(path, _FILE_DESCRIPTION)
        pairs = _parse_class_table(rows, path) or _parse_class_list([cells for _, cells in rows], path, class_count)
    for name, index in pairs:
        if not 0 <= index < class_count:
            raise InputError(
                f"the {_FILE_DESCRIPTION} {path} gives '{name}' the index {index}, but the network's classes are 0 to "
                f"{class_count - 1}. Count from 0, and check that the file belongs to this network."
            )
    return pairs


def _assign_sorted_indexes(labels: Mapping[str, str], names: list[str], class_count: int) -> dict[str, int]:
    """Return each label's index in sorted order, as torchvision's ImageFolder assigns it.

    Raise InputError unless there are exactly `class_count` distinct labels, because a missing class shifts the indexes.
    """
    if len(labels) == len({normalise_name(label) for label in labels}) == class_count:
        return {label: index for index, label in enumerate(sorted(labels))}
    listed_names = ", ".join(f"'{name}'" for name in names[:_MAX_LISTED_NAMES])
    if len(names) > _MAX_LISTED_NAMES:
        listed_names += ", ..."
    raise InputError(
        f"cannot determine the class index of {listed_names} (first: {labels[names[0]]}): the labels do not name each "
        f"of the network's {class_count} classes once. Give --classes FILE, with one name per line in the "
        "network's order."
    )


def _look_up_indexes(labels: Mapping[str, str], classes_path: Path, class_count: int) -> dict[str, int]:
    """Return the index of each label in the file `classes_path`, matching exactly or else by normalised name."""
    indexes_by_name: dict[str, set[int]] = defaultdict(set)
    indexes_by_key: dict[str, set[int]] = defaultdict(set)
    for name, index in read_classes(classes_path, class_count):
        indexes_by_name[name].add(index)
        indexes_by_key[_compute_lookup_key(name)].add(index)
    # Where the names are numbers themselves, another number is a missing name and not an index.
    numbers_are_names = any(parse_integer(name) is not None for name in indexes_by_name)

    indexes = {}
    for label, source_location in labels.items():
        matching_indexes = indexes_by_name.get(label) or indexes_by_key.get(_compute_lookup_key(label))
        if not matching_indexes and not numbers_are_names and (number := parse_integer(label)) is not None:
            matching_indexes = {number}
        if not matching_indexes:
            hint = format_suggestion(label, indexes_by_name)
            hint = hint if indexes_by_name and len(hint) < _MAX_HINT_LENGTH else "Add it there, or correct it."
            raise InputError(
                f"the label '{label}' ({source_location}) is not in the {_FILE_DESCRIPTION} {classes_path}. {hint}"
            )
        if len(matching_indexes) > 1:
            raise InputError(
                f"the label '{label}' ({source_location}) names the classes {sorted(matching_indexes)} in "
                f"{classes_path}. "
                "Give each a name of its own, or use the index."
            )
        indexes[label] = min(matching_indexes)
    return indexes


def _compute_lookup_key(name: str) -> str:
    number = parse_integer(name)
    return normalise_name(name) if number is None else str(number)


def _parse_json_classes(text: str, path: Path, class_count: int) -> NameIndexPairs:
    """Return the (name, index) pairs in the JSON `text`: a list of names, or a mapping in either direction."""
    hint = 'Give a list of names, {"name": index, ...} or {"index": "name", ...}.'
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the {_FILE_DESCRIPTION} {path} is not valid JSON: {error}. {hint}") from None
    if isinstance(content, dict):
        content = next((content[key] for key in _JSON_KEYS if isinstance(content.get(key), dict | list)), content)
    if isinstance(content, list):
        _check_class_count(len(content), path, class_count)
        content = {str(index): str(name) if type(name) is int else name for index, name in enumerate(content)}
    if not isinstance(content, dict) or not content:
        raise InputError(f"the {_FILE_DESCRIPTION} {path} names no classes. {hint}")
    pairs = []
    for key, value in content.items():
        index, names = parse_integer(key), value if isinstance(value, list) else [value]
        if type(value) is int:
            pairs.append((key, value))
        elif index is not None and all(isinstance(name, str) for name in names):
            pairs += [(alias, index) for name in names for alias in _expand_aliases(name.split(","))]
        elif (number := parse_integer(str(value))) is not None:
            pairs.append((key, number))
        else:
            raise InputError(f"cannot read the entry '{key}' of the {_FILE_DESCRIPTION} {path}. {hint}")
    return pairs


def _parse_class_table(rows: list[tuple[int, list[str]]], path: Path) -> NameIndexPairs:
    """Return the (name, index) pairs in `rows`, or an empty list if they are not a table with an index column."""
    row_has_integer = [len(cells) > 1 and any(parse_integer(cell) is not None for cell in cells) for _, cells in rows]
    if not any(row_has_integer) or (len(rows) == 1 and len(rows[0][1]) > 2):
        return []
    start_index = row_has_integer.index(True)
    header = [normalise_name(cell) for cell in rows[start_index - 1][1]] if start_index else []
    columns = [column for column, cell in enumerate(rows[start_index][1]) if parse_integer(cell) is not None]
    for line_number, cells in rows[start_index:]:
        columns = [column for column in columns if column < len(cells) > 1 and parse_integer(cells[column]) is not None]
        if not columns:
            raise InputError(
                f"line {line_number} of the {_FILE_DESCRIPTION} {path} is '{','.join(cells)}'. "
                "Give a name and an index on "
                "every line, or only names."
            )
    index_columns = [column for column in columns if column < len(header) and header[column] in _INDEX_HEADINGS]
    if len(index_columns or columns) > 1:
        raise InputError(
            f"the {_FILE_DESCRIPTION} {path} has several columns of numbers. "
            "Add a header that calls one of them 'index'."
        )
    index_column = (index_columns or columns)[0]
    # Other numeric columns are metadata such as counts, unless no column would remain for the names.
    excluded_columns = columns if len(columns) < len(rows[start_index][1]) else [index_column]
    excluded_columns = [
        column
        for column in excluded_columns
        if column >= len(header) or header[column] not in _NAME_HEADINGS or column == index_column
    ]
    return [
        (alias, index)
        for _, cells in rows[start_index:]
        if (index := parse_integer(cells[index_column])) is not None
        for alias in _expand_aliases(
            part for column, cell in enumerate(cells) if column not in excluded_columns for part in cell.split(",")
        )
    ]


def _parse_class_list(rows: list[list[str]], path: Path, class_count: int) -> NameIndexPairs:
    """Return the (name, index) pairs in `rows`, indexed by row order unless each row has an index, as in "3: cat"."""
    if len(rows) == 1:
        rows = [[cell] for cell in rows[0]]
    if len(rows) > class_count:
        rows = [cells for cells in rows if not cells[0].startswith("#")]
    # A header on a list that is one name short would otherwise shift every class by one.
    if rows and normalise_name(rows[0][0]) in _NAME_HEADINGS:
        rows = rows[1:]
    _check_class_count(len(rows), path, class_count)
    lines = [", ".join(cells) for cells in rows]
    for pattern in (
        r"(?P<index>[0-9]{1,9})[\s:.]+(?P<name>.+)",
        r"(?P<name>.*[^\s:])[\s:]+(?P<index>[0-9]{1,9})",
    ):
        matches = [match for line in lines if (match := re.fullmatch(pattern, line))]
        if sorted(int(match["index"]) for match in matches) == list(range(class_count)):
            # The full line maps to its row index, since "class 10" may be a name that sorts before "class 2".
            explicit_pairs = [
                (name, int(match["index"])) for match in matches for name in _expand_aliases(match["name"].split(","))
            ]
            return explicit_pairs + [(line, index) for index, line in enumerate(lines)]
    return [(alias, index) for index, cells in enumerate(rows) for alias in _expand_aliases(cells)]


def _expand_aliases(synonyms: Iterable[str]) -> list[str]:
    """Return all names of the class with `synonyms`.

    For ImageNet's "n01440764 tench, Tinca tinca", these are the full text, the WordNet id and each synonym.
    """
    names = [name.strip() for name in synonyms if name.strip()]
    if names and (match := re.fullmatch(r"(n[0-9]{8})\s+(.+)", names[0])):
        return [", ".join(names), *match.groups(), *names[1:]]
    return [", ".join(names), *names] if names else []


def _check_class_count(name_count: int, path: Path, class_count: int) -> None:
    if name_count != class_count:
        raise InputError(
            f"the {_FILE_DESCRIPTION} {path} lists {name_count} names, but the network has {class_count} classes. "
            "List them all "
            "in the network's order and nothing else, or give lines of name,index."
        )
