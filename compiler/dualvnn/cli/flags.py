"""Command-line flags generated from the options models, so that each option is defined once."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, get_args, get_origin

import typer

from dualvnn.errors import InputError
from dualvnn.options import FlagHelp, Options, OptionsModel

_COMPILE_PANELS = ("Images", "Input format", "Kernel", "Noise", "Degradations", "Output")


@dataclass(frozen=True)
class FlagSelection:
    """`Annotated` metadata that restricts which fields of an options model get a flag."""

    include: tuple[str, ...] = ()  # empty selects every field
    exclude: tuple[str, ...] = ()
    supports_grids: bool = True  # whether the help says that a repeated flag makes a grid


def expand_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace each parameter of `command` whose type is an options model with one flag per field.

    The returned function parses the flags, and passes the validated models to `command`.
    """
    signature = inspect.signature(command)
    parameters: list[inspect.Parameter] = []
    models: dict[str, tuple[type[OptionsModel], dict[str, FlagHelp]]] = {}
    for parameter in signature.parameters.values():
        is_annotated = get_origin(parameter.annotation) is Annotated
        model, selection = get_args(parameter.annotation) if is_annotated else (parameter.annotation, FlagSelection())
        if not (isinstance(model, type) and issubclass(model, OptionsModel)):
            parameters.append(parameter)
            continue
        fields = _select_fields(model, selection)
        models[parameter.name] = model, fields
        parameters += (_build_parameter(model, name, flag_help, selection) for name, flag_help in fields.items())

    @functools.wraps(command)
    def invoke_command(**arguments: Any) -> None:
        parsed_models = {}
        for parameter_name, (model, fields) in models.items():
            parsed_models[parameter_name] = _parse_flags(model, fields, {name: arguments.pop(name) for name in fields})
        command(**arguments, **parsed_models)

    invoke_command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    invoke_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return invoke_command


def _select_fields(model: type[OptionsModel], selection: FlagSelection) -> dict[str, FlagHelp]:
    """Return the `Help` of each selected field by name, in the order of --help."""
    names = [name for name in selection.include or model.model_fields if name not in selection.exclude]
    fields = [(name, flag_help) for name in names if (flag_help := model.get_help(name))]
    if model is Options:
        fields.sort(key=lambda field: _COMPILE_PANELS.index(field[1].panel))
    return dict(fields)


def _build_parameter(
    model: type[OptionsModel], name: str, flag_help: FlagHelp, selection: FlagSelection
) -> inspect.Parameter:
    """Return the typer parameter for the field `name`. Its values stay strings, which `model` validates."""
    default, flag = model.model_fields[name].default, model.get_flag(name)
    value_type: Any
    flag_default: bool | str | None
    show_default: bool | str
    if isinstance(default, bool):
        value_type, flag_default = bool, not default if _is_negated(flag) else default
        show_default = flag_default
    elif model is Options or flag_help.is_list:
        # An absent flag must leave its field unset, so that a recipe's value applies. `_parse_flags` checks repeats.
        value_type, flag_default, show_default = list[str] | None, None, _format_default(default) or False
    else:
        value_type, flag_default, show_default = str | None, _format_default(default), True
    option = typer.Option(
        flag,
        metavar=flag_help.metavar,
        help=f"{flag_help.text} Repeat for a grid."
        if flag_help.is_grid_axis and selection.supports_grids
        else flag_help.text,
        rich_help_panel=flag_help.panel,
        show_default=show_default,
    )
    annotation = Annotated[value_type, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=flag_default, annotation=annotation)


def _format_default(default: Any) -> str | None:
    """Return a field's `default` as a command-line value, or None if it is None or empty."""
    if isinstance(default, list | tuple):
        default = default[0] if default else None
    if default is None:
        return None
    return "1/255" if default == 1 / 255 else str(default)


def _is_negated(flag: str) -> bool:
    return flag.startswith("--no-")


def _parse_flags(model: type[OptionsModel], fields: dict[str, FlagHelp], values: dict[str, Any]) -> OptionsModel:
    """Validate the `values` of the flags as `model`. None, or a Boolean default, leaves a field unset."""
    explicit_options = {}
    for name, value in values.items():
        flag = model.get_flag(name)
        if isinstance(value, list) and not (fields[name].is_grid_axis or fields[name].is_list):
            if len(set(value)) > 1:
                raise InputError(
                    f"{flag} takes one value, and got {' and '.join(value)}. "
                    "To compile several, give each its own [[grid]] in a recipe."
                )
            value = value[0]
        if _is_negated(flag):
            value = not value
        is_boolean_default = isinstance(value, bool) and value == model.model_fields[name].default
        if value is not None and not is_boolean_default:
            explicit_options[name] = value
    return model.from_mapping(explicit_options)
