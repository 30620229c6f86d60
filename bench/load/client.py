"""The HTTP client of `bench` and `chat`: one OpenAI-compatible server, and what it says about itself."""

import asyncio
import contextlib
import json
import os
import re
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families
from yarl import URL

from twostroke.bench.load import workloads
from twostroke.bench.load.options import BenchOptions
from twostroke.bench.load.sse import EventParser
from twostroke.bench.load.stream import CompletionParser, Outcome, error_message
from twostroke.cluster.errors import UserError
from twostroke.text.prompt_file import Message

ACCEPTANCE_HEADER = "x-twostroke-acceptance"
CHAT_TIMEOUT = 600  # seconds of silence

_NETWORK_ERRORS = (aiohttp.ClientError, OSError, TimeoutError)


class Client:
    def __init__(self, session: aiohttp.ClientSession, root: str, model: str) -> None:
        self.root = root
        self.model = model
        self._session = session

    async def complete(
        self,
        messages: Sequence[Message],
        max_tokens: int,
        seed: int,
        options: BenchOptions,
        into: Outcome | None = None,
    ) -> Outcome:
        """Stream one answer. A failure of any kind comes back in the outcome; pass `into` to watch it fill."""
        url = f"{self.root}/v1/{'chat/' if options.chat else ''}completions"
        body = json.dumps(self._body(messages, max_tokens, seed, options)).encode()
        timeout = aiohttp.ClientTimeout(sock_connect=options.timeout, sock_read=options.timeout)
        outcome = into or Outcome()
        outcome.sent = time.perf_counter()
        parser = CompletionParser(outcome)
        try:
            async with self._session.post(url, data=body, timeout=timeout, allow_redirects=False) as response:
                outcome.synthetic = response.headers.get(ACCEPTANCE_HEADER, "").startswith("synthetic")
                if response.status != 200:
                    outcome.error = f"HTTP {response.status}: {error_message(await response.content.read(2**16))}"
                elif response.content_type == "application/json":
                    outcome.error = "the server answered without streaming"
                else:
                    await _read_stream(response.content, parser)
        except TimeoutError:
            outcome.error = f"nothing arrived for {options.timeout:g} s"
        except _NETWORK_ERRORS as error:
            outcome.error = f"connection failed: {type(error).__name__}"
        parser.close(time.perf_counter())
        return outcome

    async def chat(self, fields: dict[str, Any], on_chunk: Callable[[dict[str, Any]], None]) -> None:
        """Stream one answer to be read, not measured: a failure raises."""
        url, body = f"{self.root}/v1/chat/completions", json.dumps({"model": self.model, **fields}).encode()
        timeout = aiohttp.ClientTimeout(sock_connect=CHAT_TIMEOUT, sock_read=CHAT_TIMEOUT)
        events = EventParser()
        try:
            async with self._session.post(url, data=body, timeout=timeout, allow_redirects=False) as response:
                if response.status != 200:
                    reason = error_message(await response.content.read(2**16)) or response.reason
                    raise UserError(f"the server answered {response.status}: {reason}")
                async for received in response.content.iter_any():
                    for name, data in events.feed(received):
                        if data == b"[DONE]":
                            return
                        if name == b"error" or "error" in (chunk := json.loads(data)):
                            raise UserError(error_message(data))
                        on_chunk(chunk)
        except aiohttp.ClientPayloadError:
            pass
        except (aiohttp.ClientError, TimeoutError) as error:
            raise UserError(f"no answer from {self.root}: {_cause(error)}") from None
        except (ValueError, LookupError, TypeError):
            raise UserError(f"{self.root} is not an OpenAI-compatible server") from None
        raise UserError("the connection closed before the answer was complete")

    async def cluster(self) -> dict[str, Any]:
        """twostroke's `/cluster`; empty for any other server."""
        return await self._described("/cluster")

    async def version(self) -> str | None:
        """twostroke and vLLM tell theirs."""
        version = (await self._described("/version")).get("version")
        return version if isinstance(version, str) else None

    async def context_length(self) -> int | None:
        """twostroke, vLLM and SGLang tell theirs."""
        models = (await self._described("/v1/models")).get("data")
        for model in models if isinstance(models, list) else []:
            if isinstance(model, dict) and model.get("id") == self.model and type(model.get("max_model_len")) is int:
                return int(model["max_model_len"])
        return None

    async def counters(self, names: str = r"vllm:\w+_total") -> dict[str, float]:
        """The samples of `/metrics` whose names match, each summed over its labels; empty where there are none."""
        totals: dict[str, float] = {}
        with contextlib.suppress(*_NETWORK_ERRORS, ValueError):
            _, body = await self._get("/metrics")
            lines = re.findall(rf"(?m)^{names}\b.*\n?", body.decode())
            for family in text_string_to_metric_families("".join(lines)):
                for sample in family.samples:
                    totals[sample.name] = totals.get(sample.name, 0.0) + sample.value
        return totals

    async def first_model(self) -> str:
        try:
            status, body = await self._get("/v1/models")
        except _NETWORK_ERRORS as error:
            raise UserError(f"cannot reach {self.root}: {_cause(error)}") from None
        if status in (401, 403):
            raise UserError(f"{self.root} answered HTTP {status}; give its key with --api-key")
        try:
            return str(json.loads(body)["data"][0]["id"])
        except (ValueError, LookupError, TypeError):
            raise UserError(f"{self.root}/v1/models lists no model (HTTP {status}); name one with --model") from None

    async def _described(self, path: str) -> dict[str, Any]:
        with contextlib.suppress(*_NETWORK_ERRORS, ValueError):
            status, body = await self._get(path)
            if status == 200 and isinstance(described := json.loads(body), dict):
                return described
        return {}

    async def _get(self, path: str) -> tuple[int, bytes]:
        timeout = aiohttp.ClientTimeout(total=30)
        async with self._session.get(self.root + path, timeout=timeout, allow_redirects=False) as response:
            return response.status, await response.read()

    def _body(self, messages: Sequence[Message], max_tokens: int, seed: int, options: BenchOptions) -> dict[str, Any]:
        body = {
            "model": self.model,
            "messages": messages if options.chat else None,
            "prompt": None if options.chat else "\n\n".join(message["content"] for message in messages),
            "max_tokens": max_tokens,
            "temperature": options.temperature,
            "top_p": options.top_p,
            "top_k": options.top_k,
            "seed": seed if options.temperature else None,
            "ignore_eos": workloads.ignores_eos(options) or None,
            "stream": True,
            "stream_options": {"include_usage": True},
            **options.extra_body,
        }
        return {key: value for key, value in body.items() if value is not None}


def _cause(error: Exception) -> str:
    match error:
        case aiohttp.ClientConnectorCertificateError():
            return "its certificate is not trusted, or not for this name; $SSL_CERT_FILE may name one to trust"
        case aiohttp.ClientConnectorSSLError():
            return "the TLS handshake failed; try http://"
        case aiohttp.ClientConnectorError(os_error=ConnectionError(), errno=int(number)):
            return os.strerror(number)  # asyncio says only that the call failed
        case aiohttp.ClientResponseError():
            return "it does not speak HTTP"
        case aiohttp.ServerDisconnectedError():
            return "it closed the connection"
        case TimeoutError():
            return "it timed out"
    return getattr(error, "strerror", None) or str(error)


async def _read_stream(content: aiohttp.StreamReader, parser: CompletionParser) -> None:
    while not parser.done and (chunk := await content.readany()):
        parser.feed(chunk, time.perf_counter())
    if not parser.outcome.error and not content.is_eof():
        # The connection can be reused only once the body has ended, which some servers never let it do.
        with contextlib.suppress(*_NETWORK_ERRORS):
            await asyncio.wait_for(content.wait_eof(), 0.02)


@contextlib.asynccontextmanager
async def connect(url: str, model: str | None = None, api_key: str | None = None) -> AsyncIterator[Client]:
    root = server_root(url)
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
    if api_key:
        if not api_key.isprintable():
            raise UserError("--api-key must be one line of text")
        headers["Authorization"] = f"Bearer {api_key}"
    # No limit on connections, and idle ones go before a server would close them under a new request.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    async with aiohttp.ClientSession(connector=connector, headers=headers) as session:
        client = Client(session, root, model or "")
        client.model = model or await client.first_model()
        yield client


def server_root(url: str) -> str:
    """`host:8000`, `http://host:8000/v1` and a whole route all name the same server."""
    try:
        parsed = URL(url.strip() if "://" in url else f"http://{url.strip()}")
    except ValueError:
        parsed = URL()
    if parsed.scheme not in ("http", "https") or not parsed.host or parsed.query_string:
        raise UserError(f"{url!r} is not a server's URL, such as http://127.0.0.1:8000")
    if parsed.user or parsed.password:
        raise UserError("a URL goes into messages and result files, so it must hold no password; use --api-key")
    return re.sub(r"(/v1(/chat/completions|/completions|/models)?)?/*$", "", str(parsed), count=1)
