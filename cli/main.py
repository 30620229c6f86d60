"""The `twostroke` command."""

import importlib.metadata
import io
import sys
from typing import Annotated

import typer

from twostroke.cli import bench, chat, draft, golden, roles, scale, sweep
from twostroke.cli.options import settings_command
from twostroke.cli.serve import serve
from twostroke.cluster.errors import USER_ERROR_STATUS, UserError

# A traceback with local variables could show a key or a prompt.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(asked: bool) -> None:
    if asked:
        print("twostroke", importlib.metadata.version("twostroke"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """An LLM server whose two strokes, prefill and decode, run in separate workers."""


app.command("serve")(settings_command(serve, leave_out=["worker_id"]))
app.command("scale")(scale.scale)
app.command("chat")(chat.chat)
app.command("bench")(bench.bench)
app.command("sweep")(sweep.sweep)
app.add_typer(golden.app, name="golden")
app.add_typer(draft.app, name="draft")
for role in roles.DESCRIPTIONS:
    app.command(role, rich_help_panel="Single roles")(roles.role_command(role))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may lack a character of some name
    try:
        app(prog_name="twostroke")
    except UserError as error:
        print(f"twostroke: {error}", file=sys.stderr)
        sys.exit(USER_ERROR_STATUS)


if __name__ == "__main__":
    main()
