"""Gives a command one option for each field of `Settings`."""

import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from twostroke.cluster.settings import Settings, choices_of, flag_name
from twostroke.deploy.config import FIELDS, load_settings

_MODEL = Annotated[str | None, typer.Argument(metavar="MODEL", help=FIELDS["model"].metadata["help"])]
_CONFIG = Annotated[Path | None, typer.Option(metavar="FILE", help="A YAML file of settings. Flags override it.")]


def settings_command(action: Callable[[Settings], None], leave_out: Collection[str] = ()) -> Callable[..., None]:
    """A typer command that calls `action`. Values arrive as text, so that flags and files share one parser."""

    def command(config: Path | None, **flags: Any) -> None:
        action(load_settings(config, flags))

    names = [name for name in FIELDS if name not in {"model", "secret", *leave_out}]
    annotations = {"model": _MODEL, "config": _CONFIG} | {name: _option(name) for name in names}
    parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in annotations.items()
    ]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = annotations
    command.__doc__ = action.__doc__
    return command


def _option(name: str) -> Any:
    setting, flag = FIELDS[name], flag_name(name)
    kinds, choices = get_args(setting.type) or (setting.type,), choices_of(setting.type)
    text, panel = setting.metadata["help"], setting.metadata["group"]
    if bool in kinds:
        return Annotated[bool | None, typer.Option(flag, help=text, rich_help_panel=panel, show_default=False)]
    if choices:
        text += f" One of: {', '.join(choices)}."
    if setting.default not in (None, ()):
        text += f" Default: {setting.default}."
    metavar = "N" if int in kinds or float in kinds else "TEXT"
    option = typer.Option(flag, metavar=metavar, help=text, rich_help_panel=panel, show_default=False)
    return Annotated[list[str] | None, option] if Ellipsis in kinds else Annotated[str | None, option]
