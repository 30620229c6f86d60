"""What one streamed answer amounts to: its text, its counts and its times, or why it failed."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from twostroke.bench.load.sse import EventParser


@dataclass(slots=True)
class Outcome:
    """Times are readings of `time.perf_counter`, and durations are in seconds."""

    sent: float = 0.0
    waited: float = 0.0  # in the client, between being due and being sent
    chunk_times: list[float] = field(default_factory=list)  # of the chunks that carried output
    ended: float = 0.0
    text: str = ""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    synthetic: bool = False
    error: str | None = None

    @property
    def ttft(self) -> float:
        return (self.chunk_times[0] if self.chunk_times else self.ended) - self.sent

    @property
    def latency(self) -> float:
        return self.ended - self.sent

    @property
    def tpot(self) -> float | None:
        return (self.latency - self.ttft) / (self.output_tokens - 1) if self.output_tokens > 1 else None

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.chunk_times)]


Progress = Callable[[Outcome], None]


class CompletionParser:
    """Fills an `Outcome` from the body of a streamed chat or text completion."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self.done = False
        self._events = EventParser()
        self._pieces: list[str] = []
        self._finish_time: float | None = None
        self._counted = False

    def feed(self, chunk: bytes, now: float) -> None:
        try:
            for name, data in self._events.feed(chunk):
                if self.done:
                    return
                if name == b"error":
                    self._fail(f"error event: {error_message(data)}")
                elif data.strip() == b"[DONE]":
                    self.done = True
                elif data:
                    self._read(data, now)
        except (ValueError, TypeError, AttributeError, KeyError, OverflowError, RecursionError) as error:
            self._fail(f"malformed stream: {error}")

    def close(self, now: float) -> None:
        """Judge the stream, once its body has ended."""
        self.feed(b"\n\n", now)  # some servers leave out the last blank line
        outcome = self.outcome
        outcome.text = "".join(self._pieces)
        outcome.ended = max([*outcome.chunk_times[-1:], self._finish_time or 0.0]) or now
        if outcome.error:
            return
        if self._finish_time is None and not (self.done and self._counted):
            self._fail("the stream ended before the answer did")
        elif not self._counted:
            self._fail("the stream had no usage, so its tokens cannot be counted")

    def _read(self, data: bytes, now: float) -> None:
        event = json.loads(data.decode("utf-8", "replace"))
        if event.get("error") or event.get("object") == "error":
            self._fail(f"error event: {error_message(data)}")
            return
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            if text := delta.get("content") or choice.get("text"):
                self._pieces.append(str(text))
            if text or delta.get("reasoning_content") or delta.get("reasoning") or delta.get("tool_calls"):
                self.outcome.chunk_times.append(now)
            if reason := choice.get("finish_reason"):
                self._finish_time = now
                if reason in ("error", "abort"):
                    self._fail(f"finish reason {reason}")
        if usage := event.get("usage"):
            self._count(usage)

    def _count(self, usage: dict[str, Any]) -> None:
        self.outcome.output_tokens = int(usage["completion_tokens"])
        self.outcome.prompt_tokens = int(usage.get("prompt_tokens") or 0)
        self.outcome.cached_tokens = int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)
        self._counted = True

    def _fail(self, reason: str) -> None:
        self.outcome.error, self.done = reason, True


def error_message(body: bytes) -> str:
    """The message of an error body, as one printable line."""
    message: Any = body.decode("utf-8", "replace")
    try:
        parsed = json.loads(message)
        error = parsed.get("error") or parsed
        message = error.get("message", message) if isinstance(error, dict) else error
    except (ValueError, AttributeError, RecursionError):
        pass
    return "".join(char for char in " ".join(str(message)[:300].split()) if char.isprintable())
