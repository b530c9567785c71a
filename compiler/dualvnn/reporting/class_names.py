"""The names under which a page shows classes."""

from pathlib import Path

from dualvnn.frontend.datasets.labels import read_classes


def read_class_names(path: Path | None, class_count: int) -> dict[int, str]:
    """Return the shortest name in `path` for each class index, ignoring WordNet IDs. If `path` is None, return {}."""
    names: dict[int, str] = {}
    for name, index in sorted(read_classes(path, class_count) if path else [], key=lambda pair: len(pair[0])):
        if not name.removeprefix("n").isdigit():
            names.setdefault(index, name)
    return names
