"""Runs a benchmark module as a command."""

import sys
from collections.abc import Callable

import typer

from twostroke.cluster.errors import USER_ERROR_STATUS, UserError


def run_script(name: str, main: Callable[..., None]) -> None:
    try:
        typer.run(main)
    except UserError as error:
        print(f"{name}: {error}", file=sys.stderr)
        sys.exit(USER_ERROR_STATUS)
