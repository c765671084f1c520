"""Makes a click command of a function, so that each option is declared once: as `Annotated[type, option(...)]`.

Typer does the same, but it imports pydantic, which takes longer than the analysis of a small model.
"""

import inspect
from collections.abc import Callable
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

import click

Declaration = Callable[..., click.Parameter]  # it still needs what the signature says: a name, a type and a default


def option(*flags: str, help: str, **settings: Any) -> Declaration:
    """The `settings` are those of `click.Option`."""

    def declare(name: str, kind: type, repeats: bool, default: Any) -> click.Option:
        given = {"required": True} if default is inspect.Parameter.empty else {"default": default}
        derived: dict[str, Any] = {"type": kind, "multiple": repeats, "is_flag": kind is bool, **given}
        return click.Option([*flags, name], help=help, show_default=True, **derived | settings)

    return declare


def argument(metavar: str) -> Declaration:
    def declare(name: str, kind: type, repeats: bool, default: Any) -> click.Argument:
        required = default is inspect.Parameter.empty
        return click.Argument([name], type=kind, nargs=-1 if repeats else 1, required=required, metavar=metavar)

    return declare


def command(function: Callable[..., None], name: str | None = None) -> click.Command:
    """Its docstring is the help. An option of a `list` type may be repeated."""
    parameters = list(map(_parameter, inspect.signature(function).parameters.values()))
    return _Command(name or function.__name__, callback=function, params=parameters, help=inspect.getdoc(function))


def _parameter(parameter: inspect.Parameter) -> click.Parameter:
    kind, declare = get_args(parameter.annotation)
    if get_origin(kind) is UnionType:  # with None
        kind = get_args(kind)[0]
    repeats = get_origin(kind) is list
    if repeats:
        kind = get_args(kind)[0]
    if kind is Path:
        kind = click.Path(path_type=Path, readable=False)  # its reader says what is wrong with it
    declared: click.Parameter = declare(parameter.name, kind, repeats, parameter.default)
    return declared


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Refuses to repeat an option that takes one value, as all but the last would be dropped in silence."""
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option in given:
            if given.count(option) > 1 and not option.multiple and not getattr(option, "is_flag", False):
                ctx.fail(f"{option.opts[0]} is given more than once, but `{self.name}` takes one value for it.")
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        """Click collects repeated values in a tuple, where the signature says `list | None`."""
        ctx.params |= {name: list(given) or None for name, given in ctx.params.items() if isinstance(given, tuple)}
        return super().invoke(ctx)
