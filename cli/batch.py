"""`twostroke batch`."""

from pathlib import Path
from typing import Annotated

import typer

from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings

OPTIONS = {
    "requests": Annotated[Path | None, typer.Argument(metavar="IN.jsonl", help="Requests, in OpenAI's batch format.")],
    "out": Annotated[
        Path | None, typer.Option("--out", "--output-file", "-o", metavar="OUT.jsonl", help="Where their results go.")
    ],
    "input_file": Annotated[Path | None, typer.Option("--input-file", "-i", hidden=True)],  # as in `vllm run-batch`
}
# Only this command talks to its cluster.
LEFT_OUT = (
    "host",
    "port",
    "api_key",
    "cors_origins",
    "ssl_certfile",
    "ssl_keyfile",
    "address_file",
    "worker_id",
    "rank_hosts",
)


def batch(settings: Settings, requests: Path | None, out: Path | None, input_file: Path | None) -> None:
    """Answer a file of requests with MODEL. It resumes, and exits with 1 if any line failed."""
    from twostroke.cli.batch_run import run_batch

    if requests and input_file:
        raise UserError("the requests are given twice, as IN.jsonl and with --input-file")
    requests = requests or input_file
    if requests is None or out is None:
        raise UserError("give the model, the requests and a file for results: batch MODEL IN.jsonl --out OUT.jsonl")
    if not run_batch(settings, requests.expanduser(), out.expanduser()):
        raise typer.Exit(1)
