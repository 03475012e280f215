"""Command-line flags from settings classes, and settings from parsed flags."""

import argparse
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic.fields import FieldInfo

from fev4b_vllm.settings import SERVER_ONLY, Settings

S = TypeVar("S", bound=Settings)


class _Once(argparse.Action):
    """Refuses a flag that is given twice. argparse would silently keep the last value."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, *given: Any) -> None:
        if self.dest in namespace:
            raise argparse.ArgumentError(self, "given twice")
        super().__call__(parser, namespace, *given)


class _ValueOnce(_Once, argparse._StoreAction): ...


class _SwitchOnce(_Once, argparse._StoreTrueAction): ...


class _OnOrOffOnce(_Once, argparse.BooleanOptionalAction): ...


def add_flags(parser: argparse.ArgumentParser, *classes: type[Settings], is_server: bool = False) -> None:
    groups: dict[str | None, dict[str, FieldInfo]] = {}
    for settings in classes:
        for name, field in _fields(settings).items():
            title = SERVER_ONLY if SERVER_ONLY in field.metadata else settings.__doc__
            if is_server or title != SERVER_ONLY:
                groups.setdefault(title, {})[name] = field
    parser.set_defaults(fields={name: field for each in groups.values() for name, field in each.items()}, variables={})
    for title, fields in groups.items():
        group = parser.add_argument_group(title)
        for name, field in fields.items():
            kinds = (field.annotation, *get_args(field.annotation))
            options: dict[str, Any] = {"help": field.description, "default": argparse.SUPPRESS, "action": _ValueOnce}
            if bool in kinds:
                options["action"] = _SwitchOnce if field.default is False else _OnOrOffOnce
            elif literal := next((kind for kind in kinds if get_origin(kind) is Literal), None):
                options["choices"] = get_args(literal)
            else:
                word = "N" if int in kinds or float in kinds else name.rpartition("_")[2].upper()
                options["metavar"] = field.title or word
                if get_origin(field.annotation) is list:
                    options["action"] = "append"
            if field.is_required():
                options["help"] += " (required)"
            elif field.default:
                options["help"] += f" (default: {field.default})"
            group.add_argument(f"--{name.replace('_', '-')}", **options)


def given(settings: type[Settings], arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in _fields(settings)}


def read_flags(settings: type[S], arguments: argparse.Namespace) -> S:
    return settings.of(arguments.variables, **given(settings, arguments))


def _fields(settings: type[Settings]) -> dict[str, FieldInfo]:
    return {field.alias or name: field for name, field in settings.model_fields.items()}
