"""`twostroke chat`."""

from typing import Annotated

import typer
from typer import Option


def chat(
    url: Annotated[str, typer.Argument(help="The server.")] = "http://127.0.0.1:8000",
    message: Annotated[str | None, Option("--message", "-m", help="Answer this one message, and exit.")] = None,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    temperature: Annotated[float | None, Option(help="0 is greedy. Default: the model's.")] = None,
    max_tokens: Annotated[int | None, Option(help="Most tokens in an answer. Default: all that fit.")] = None,
    seed: Annotated[int | None, Option(help="Makes sampled answers repeat.")] = None,
    drafts: Annotated[bool, Option("--drafts", help="Colour the text that came from accepted drafts.")] = False,
    model: Annotated[str | None, Option(help="Default: the first that the server lists.")] = None,
    api_key: Annotated[str | None, Option(envvar="TWOSTROKE_API_KEY", help="The server's key.")] = None,
) -> None:
    """Chat with a running server. /new starts afresh, Ctrl-C stops an answer, and Ctrl-D or /exit ends."""
    from twostroke.cli.chat_session import ChatSession

    fields = {
        "temperature": temperature,
        "max_tokens": max_tokens,
        "seed": seed,
        "return_draft_characters": drafts or None,
    }
    given = {name: value for name, value in fields.items() if value is not None}
    session = ChatSession(url, model, api_key, given, system)
    if message is None:
        session.converse()
    else:
        session.ask(message)
