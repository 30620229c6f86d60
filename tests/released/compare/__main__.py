"""Compare this checkout with another over HTTP. Each runs from its own .venv (`make install`)."""

import argparse
from pathlib import Path

from tests.released.compare import files, speed, text
from tests.released.compare.checkouts import Checkout
from tests.support.checkout import REPOSITORY


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.released.compare", description=__doc__)
    parser.add_argument("other", type=Path, help="the other checkout; for `files`, `.` counts this one alone")
    commands = parser.add_subparsers(required=True)

    def add_command(name, module):
        command = commands.add_parser(name, help=module.__doc__.splitlines()[0], description=module.__doc__)
        command.set_defaults(run=module.run)
        return command

    text.add_arguments(add_command("text", text))
    speed.add_arguments(add_command("speed", speed))
    add_command("files", files)
    options = parser.parse_args()

    checkouts = [Checkout("this", REPOSITORY), Checkout("other", options.other.resolve())]
    for checkout in checkouts:
        if not checkout.command.exists():
            parser.error(f"{checkout.command} is missing: run `make install` in {checkout.root}")
    options.run(checkouts, options)


if __name__ == "__main__":
    main()
