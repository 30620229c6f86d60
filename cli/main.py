"""The `twostroke` command."""

import importlib.metadata
import io
import sys
from typing import Annotated

import typer

from twostroke.cli import batch, bench, chat, draft, golden, inspect, roles, scale, sweep
from twostroke.cli.options import add_settings_command
from twostroke.cli.serve import serve
from twostroke.cluster.errors import USER_ERROR_STATUS, UserError

# A traceback with local variables could show a key or a prompt.
app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        print("twostroke", importlib.metadata.version("twostroke"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """An LLM server whose two strokes, prefill and decode, run in separate workers."""


add_settings_command(app, "serve", serve, leave_out=["worker_id", "rank_hosts"])
add_settings_command(app, "inspect", inspect.inspect, leave_out=["worker_id"], own=inspect.OPTIONS)
add_settings_command(app, "batch", batch.batch, leave_out=batch.LEFT_OUT, own=batch.OPTIONS)
app.command("scale")(scale.scale)
app.command("chat")(chat.chat)
app.command("bench")(bench.bench)
app.command("sweep")(sweep.sweep)
app.add_typer(golden.app, name="golden")
app.add_typer(draft.app, name="draft")
for role in roles.DESCRIPTIONS:
    add_settings_command(app, role, roles.role_command(role), leave_out=roles.LAUNCHER_ONLY, panel="Single roles")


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
