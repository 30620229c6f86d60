"""Gives a command one option for each field of `Settings`."""

import inspect
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from twostroke.cli.arguments import OTHER_FLAGS, SettingsCommand
from twostroke.cluster.settings import choices_of, flag_name
from twostroke.deploy.config import FIELDS, load_settings

_MODEL = Annotated[str | None, typer.Argument(metavar="MODEL", help=FIELDS["model"].metadata["help"])]
_CONFIG = Annotated[Path | None, typer.Option(metavar="FILE", help="A YAML file of settings. Flags override it.")]
_EPILOG = "vLLM's flags, such as --tensor-parallel-size, are taken too: see docs/from-vllm.md."


def add_settings_command(
    app: typer.Typer,
    name: str,
    action: Callable[..., None],
    leave_out: Collection[str] = (),
    own: Mapping[str, Any] = {},
    panel: str | None = None,
) -> None:
    """A command that calls `action` with the settings, and by name with its `own` options.

    Values arrive as text, so that flags and files share one parser.
    """

    def command(context: typer.Context, config: Path | None, **flags: Any) -> None:
        others = {name: flags.pop(name) for name in own}
        flags["model"] = flags["model"] or None
        action(load_settings(config, flags | context.meta[OTHER_FLAGS]), **others)

    names = [name for name in FIELDS if name not in {"model", "secret", *leave_out}]
    annotations = {"context": typer.Context, "model": _MODEL, "config": _CONFIG, **own}
    annotations |= {name: _option(name) for name in names}
    parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in annotations.items()
    ]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = annotations
    command.__doc__ = action.__doc__
    app.command(name, cls=SettingsCommand, rich_help_panel=panel, epilog=_EPILOG)(command)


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
    metavar = "BYTES" if name.endswith("_bytes") else "N" if int in kinds or float in kinds else "TEXT"
    option = typer.Option(flag, metavar=metavar, help=text, rich_help_panel=panel, show_default=False)
    repeats = Ellipsis in kinds or tuple[str, ...] in kinds
    return Annotated[list[str] | None, option] if repeats else Annotated[str | None, option]
