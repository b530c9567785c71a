"""Read recipes, which are options in a TOML file. A built-in name refers to a recipe bundled with the package."""

import logging
import tomllib
from pathlib import Path
from typing import Any

from dualvnn.errors import InputError, format_suggestion
from dualvnn.files.reading import MB, read_text, resolve_gz_path
from dualvnn.frontend.pins import DATA_DIRECTORY, PINNED_BENCHMARKS
from dualvnn.options import Grid, Options, expand_user_path
from dualvnn.perturbations.kernel_files import is_kernel_file, split_kernels

BUILT_IN_NAMES = ("demo", *PINNED_BENCHMARKS)
MAX_RECIPE_BYTES = 10 * MB

_KERNEL_AND_NOISE_OPTIONS = {"grid", "scales", "provable", *Grid.model_fields} - {"also", "clip"}
# Setting any option of a group discards the recipe's values for the whole group.
_OPTION_GROUPS = ({"normalise", "mean", "std"}, {"images", "classes"})
_DEPENDENT_OPTIONS = {"classes", "provable"}

logger = logging.getLogger(__name__)


def resolve_source(source: str | Path, options: Options) -> tuple[str | Path, Options]:
    """Return the resolved source and the options, with `options` overriding the recipe that `source` names, if any.

    The resolved source is a path, or the name of a downloadable benchmark.
    """
    explicit_options, resolved_source = options.get_explicit_options(), _locate_source(source)
    if isinstance(resolved_source, Path) and resolved_source.suffix.lower() == ".toml":
        recipe = read_recipe(resolved_source)
        explicit_options = _merge_options(recipe, explicit_options, _OPTION_GROUPS)
        if explicit_options.get("source") is None:
            raise InputError(
                f"the recipe {resolved_source} names no source. Give one, such as --source demo or --source net.onnx, "
                'or add a line such as source = "demo".'
            )
        # A local copy replaces a download, and the built-in recipe's options still apply.
        is_local_copy = recipe.get("source") in PINNED_BENCHMARKS and explicit_options["source"] not in BUILT_IN_NAMES
        resolved_source = recipe["source"] if is_local_copy else _locate_source(explicit_options.pop("source"))
    if isinstance(resolved_source, str):
        if Path(resolved_source).is_dir():
            logger.info(
                f"'{resolved_source}' is the built-in benchmark. For the directory of that name, "
                f"write ./{resolved_source}"
            )
        explicit_options = _merge_options(
            read_recipe(DATA_DIRECTORY / "recipes" / f"{resolved_source}.toml"),
            explicit_options,
            (*_OPTION_GROUPS, _KERNEL_AND_NOISE_OPTIONS),
        )
        configured_source = explicit_options.pop("source")
        resolved_source = (
            resolved_source
            if configured_source == resolved_source and resolved_source in PINNED_BENCHMARKS
            else _locate_source(Path(configured_source))
        )
    if "source" in explicit_options:
        raise InputError(f"--source requires a built-in name or a recipe, and {source} is neither. Omit --source.")
    return resolved_source, Options.from_mapping(explicit_options)


def read_recipe(path: Path) -> dict[str, Any]:
    """Return the options that the recipe at `path` sets, with relative paths joined to the recipe's directory."""
    try:
        table = tomllib.loads(read_text(path, "recipe", MAX_RECIPE_BYTES))
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"the recipe {path} is not valid TOML: {str(error)[:200]}.\n"
            'Put text and fractions in straight quotes, as in noise = "1/255", and write paths with /.'
        ) from None
    options = Options.from_mapping(table, recipe=path)
    explicit_options = _rebase_paths(options, path.parent)
    if options.grid:
        explicit_options["grid"] = [Grid(**_rebase_paths(grid, path.parent)) for grid in options.grid]
    return explicit_options


def _rebase_paths(options: Grid, directory: Path) -> dict[str, Any]:
    """Return the explicitly set fields of `options`, with relative paths joined to `directory`."""

    def rebase_path(path: str | Path) -> Path:
        return directory / expand_user_path(str(path).replace("\\", "/"))

    explicit_options = {name: getattr(options, name) for name in options.model_fields_set}
    for name in explicit_options.keys() & {"source", "images", "classes", "scales"}:
        if name != "source" or explicit_options[name] not in BUILT_IN_NAMES:
            explicit_options[name] = rebase_path(explicit_options[name])
    for name in explicit_options.keys() & {"kernel", "blur"}:
        explicit_options[name] = [
            "+".join(
                str(rebase_path(part).absolute()) if is_kernel_file(part) else part for part in split_kernels(text)
            )
            for text in explicit_options[name]
        ]
    return explicit_options


def _merge_options(recipe: dict[str, Any], overrides: dict[str, Any], groups: tuple[set[str], ...]) -> dict[str, Any]:
    """Return `recipe` updated with `overrides`.

    Overriding any option in one of `groups`, other than _DEPENDENT_OPTIONS, discards the recipe's values for the group.
    """
    overridden_names = {name for group in groups if group & overrides.keys() - _DEPENDENT_OPTIONS for name in group}
    retained_options = {name: value for name, value in recipe.items() if name not in overridden_names}
    if "grid" in retained_options:
        retained_options["grid"] = [
            Grid(**grid.model_dump(exclude_unset=True, exclude=set(overrides))) for grid in retained_options["grid"]
        ]
    return retained_options | overrides


def _locate_source(source: str | Path) -> str | Path:
    """Return `source` as a built-in name or an existing path. Raise InputError if it is neither."""
    if isinstance(source, str) and source in BUILT_IN_NAMES:
        return source
    path = resolve_gz_path(expand_user_path(source))
    if not str(source) or not path.exists():
        # Test the last component, because a recipe's source has already been joined to its directory.
        may_be_misspelt = path.name.isidentifier() and path.name not in BUILT_IN_NAMES
        hint = f" Or, for a built-in: {format_suggestion(path.name, BUILT_IN_NAMES)}" if may_be_misspelt else ""
        raise InputError(f"'{source}' is no file, directory or built-in name. Check the path.{hint}")
    return path
