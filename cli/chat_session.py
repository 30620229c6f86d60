"""A conversation in the terminal. Answers go to standard output, and all else to standard error."""

import contextlib
import http.client
import json
import re
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from typing import Any

import typer

from twostroke.bench.load.sse import EventParser
from twostroke.cluster.errors import UserError

Json = dict[str, Any]

_SILENCE_SECONDS = 600
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """A model's output must not steer the terminal."""
    return _CONTROL_CHARACTERS.sub("\ufffd", text.replace("\r", ""))


class Server:
    def __init__(self, url: str, api_key: str | None) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        if not self.url.lower().startswith(("http://", "https://")):
            raise UserError(f"{url} is not an HTTP address")
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def first_model(self) -> str:
        with self._open("/v1/models", None) as response:
            return str(json.load(response)["data"][0]["id"])

    def chunks(self, body: Json) -> Iterator[Json]:
        parser = EventParser()
        with self._open("/v1/chat/completions", body) as response:
            while received := response.read1():
                for _, data in parser.feed(received):
                    if data == b"[DONE]":
                        return
                    chunk = json.loads(data)
                    if "error" in chunk:
                        raise UserError(printable(chunk["error"]["message"]))
                    yield chunk
        raise UserError("the connection closed before the answer was complete")

    @contextlib.contextmanager
    def _open(self, path: str, body: Json | None) -> Iterator[http.client.HTTPResponse]:
        try:
            request = urllib.request.Request(
                self.url + path, json.dumps(body).encode() if body else None, self._headers
            )
            with self._opener.open(request, timeout=_SILENCE_SECONDS) as response:
                yield response
        except urllib.error.HTTPError as error:
            reason = error.reason
            with error, contextlib.suppress(ValueError, LookupError, TypeError):
                reason = json.load(error)["error"]["message"]
            raise UserError(printable(f"the server answered {error.code}: {reason}")) from None
        except (OSError, http.client.HTTPException) as error:
            raise UserError(f"no answer from {self.url}: {getattr(error, 'reason', error)}") from None
        except (ValueError, LookupError, TypeError):
            raise UserError(f"{self.url} is not an OpenAI-compatible server") from None


class ChatSession:
    def __init__(self, server: Server, fields: Json, system: str | None) -> None:
        self._server = server
        self._fields = fields | {"stream": True, "stream_options": {"include_usage": True}}
        self._opening = [{"role": "system", "content": system}] if system else []
        self._messages = list(self._opening)
        self._in_reasoning = False

    def converse(self) -> None:
        interactive = sys.stdin.isatty()
        if interactive:
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401  # gives input() its editing and history
            _note(f"{self._fields['model']}. /new starts afresh, Ctrl-C stops an answer, Ctrl-D ends.")
        while True:
            try:
                line = input("> " if interactive else "").lstrip("\ufeff").strip()
            except (EOFError, KeyboardInterrupt):
                return
            if line in ("/exit", "/quit"):
                return
            if line == "/new":
                self._messages = list(self._opening)
            elif line:
                try:
                    self.ask(line)
                except UserError as error:
                    if not interactive:
                        raise
                    typer.secho(str(error), fg="red", err=True)

    def ask(self, question: str) -> None:
        asked = [*self._messages, {"role": "user", "content": question}]
        answer, usage, started = "", None, time.monotonic()
        try:
            for chunk in self._server.chunks(self._fields | {"messages": asked}):
                usage = chunk.get("usage")
                for choice in chunk["choices"]:
                    self._show(choice)
                    answer += choice["delta"].get("content") or ""
        except KeyboardInterrupt:
            pass
        finally:
            self._end_reasoning()
            if answer:
                typer.echo()
        self._messages = [*asked, {"role": "assistant", "content": answer}]
        if usage and sys.stderr.isatty():
            tokens = usage["completion_tokens"]
            accepted = (usage.get("completion_tokens_details") or {}).get("accepted_prediction_tokens") or 0
            _note(f"{tokens} tokens, {accepted} from drafts, {tokens / (time.monotonic() - started):.0f} tokens/s")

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
