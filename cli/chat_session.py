"""A conversation in the terminal. Answers go to standard output, and all else to standard error."""

import contextlib
import re
import sys
import time
from typing import Any

import typer
import uvloop

from twostroke.bench.load.client import connect
from twostroke.cluster.errors import UserError

Json = dict[str, Any]

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """A model's output must not steer the terminal."""
    return _CONTROL_CHARACTERS.sub("\ufffd", text.replace("\r", ""))


class ChatSession:
    def __init__(self, url: str, model: str | None, api_key: str | None, fields: Json, system: str | None) -> None:
        self._url, self._api_key = url, api_key
        self._model = model or uvloop.run(self._first_model())
        self._fields = fields | {"stream": True, "stream_options": {"include_usage": True}}
        self._opening = [{"role": "system", "content": system}] if system else []
        self._messages = list(self._opening)
        self._in_reasoning = False

    def converse(self) -> None:
        interactive = sys.stdin.isatty()
        if interactive:
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401  # gives input() its editing and history
            _note(f"{self._model}. /new starts afresh, Ctrl-C stops an answer, Ctrl-D ends.")
        while True:
            try:
                line = input("> " if interactive else "").lstrip("\ufeff").strip()
            except (EOFError, KeyboardInterrupt):
                return
            except UnicodeDecodeError:
                raise UserError(f"standard input is not {sys.stdin.encoding} text") from None
            if line in ("/exit", "/quit"):
                return
            if line == "/new":
                self._messages = list(self._opening)
            elif line:
                try:
                    self.ask(line)
                except KeyboardInterrupt:
                    pass
                except UserError as error:
                    if not interactive:
                        raise
                    typer.secho(printable(str(error)), fg="red", err=True)
                    _note("The question was left out of the conversation.")

    def ask(self, question: str) -> None:
        """The history takes a question only with its answer: a whole one, or what Ctrl-C has left of it."""
        asked = [*self._messages, {"role": "user", "content": question}]
        answer, usage, finish, started = "", None, None, time.monotonic()

        def take(chunk: Json) -> None:
            nonlocal answer, usage, finish
            usage = chunk.get("usage")
            for choice in chunk["choices"]:
                answer += choice["delta"].get("content") or ""
                finish = choice.get("finish_reason") or finish
                self._show(choice)

        async def stream() -> None:
            async with connect(self._url, self._model, self._api_key) as client:
                await client.chat(self._fields | {"messages": asked}, take)

        interrupted = False
        try:
            uvloop.run(stream())
        except KeyboardInterrupt:
            interrupted = True
        finally:
            self._end_reasoning()
            if answer:
                typer.echo()
        if finish == "length" and (sys.stderr.isatty() or not answer):
            _note("Cut at the token limit.")
        if answer:
            self._messages = [*asked, {"role": "assistant", "content": answer}]
        else:
            _note("No answer, so the question was left out of the conversation.")
        if interrupted:
            raise KeyboardInterrupt
        if usage and sys.stderr.isatty():
            tokens = usage["completion_tokens"]
            accepted = (usage.get("completion_tokens_details") or {}).get("accepted_prediction_tokens") or 0
            _note(f"{tokens} tokens, {accepted} from drafts, {tokens / (time.monotonic() - started):.0f} tokens/s")

    async def _first_model(self) -> str:
        async with connect(self._url, api_key=self._api_key) as client:
            return client.model

    def _show(self, choice: Json) -> None:
        delta = choice["delta"]
        reasoning = delta.get("reasoning") or delta.get("reasoning_content") or ""
        if reasoning:
            self._in_reasoning = True
            typer.secho(printable(reasoning), dim=True, nl=False, err=True)
        if content := delta.get("content"):
            self._end_reasoning()
            drafted = max(choice.get("draft_characters", 0) - len(reasoning), 0)
            coloured = typer.style(printable(content[:drafted]), fg="green") if drafted else ""
            typer.echo(coloured + printable(content[drafted:]), nl=False)

    def _end_reasoning(self) -> None:
        if self._in_reasoning:
            self._in_reasoning = False
            typer.echo(err=True)


def _note(text: str) -> None:
    typer.secho(printable(text), dim=True, err=True)
