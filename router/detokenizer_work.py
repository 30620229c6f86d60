"""The detokenizer process's state machine: `Tokens` from any worker in, `Text` in order out."""

import logging
from dataclasses import dataclass, field

from twostroke.cluster.messages import Cancel, Held, Key, Message, Open, Ping, Stats, Text, Tokens
from twostroke.cluster.work import Outbox
from twostroke.router.detokenizer import Detokenizer
from twostroke.router.vocabulary import Vocabulary

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Sequence:
    attempt: int
    detokenizer: Detokenizer
    position: int
    unsent: str  # replayed text that the router has not had
    ahead: dict[int, Tokens] = field(default_factory=dict)  # by position


class DetokenizerWork:
    def __init__(self, vocabulary: Vocabulary, outbox: Outbox) -> None:
        self._vocabulary = vocabulary
        self._outbox = outbox
        self._open: dict[str, _Sequence] = {}
        # Tokens can overtake their `Open`, which comes another way. Late ones look the same, so they last two pings.
        self._unclaimed: dict[Key, list[Tokens]] = {}
        self._unclaimed_before: dict[Key, list[Tokens]] = {}

    def handle(self, message: Message) -> None:
        match message:
            case Tokens():
                self._on_tokens(message)
            case Open():
                self._on_open(message)
            case Cancel(request, attempt) if request in self._open and self._open[request].attempt == attempt:
                del self._open[request]
            case Ping():
                self._unclaimed_before, self._unclaimed = self._unclaimed, {}

    def step(self) -> None:
        """Everything is done as it arrives."""

    def patience(self) -> None:
        return None

    def held(self) -> list[Held]:
        return [Held(request, sequence.attempt, sequence.position) for request, sequence in self._open.items()]

    def held_count(self) -> int:
        return len(self._open)

    def stats(self) -> Stats:
        return Stats({}, {})

    def _on_open(self, message: Open) -> None:
        known = self._open.get(message.request)
        if known is not None and known.attempt >= message.attempt:
            return
        log.debug("request %s: attempt %d opened", message.request, message.attempt)
        options, params = message.options, message.params
        detokenizer = Detokenizer(
            self._vocabulary,
            message.prompt_tail if options.continues_prompt else (),
            stop=options.stop,
            stop_token_ids=params.stop_token_ids,
            min_tokens=params.min_tokens,
            include_stop=options.include_stop,
            skip_special=options.skip_special_tokens,
        )
        unsent = detokenizer.feed(message.output).text[message.characters_sent :]
        self._open[message.request] = _Sequence(message.attempt, detokenizer, len(message.output), unsent)
        key = (message.request, message.attempt)
        for tokens in self._unclaimed_before.pop(key, []) + self._unclaimed.pop(key, []):
            self._on_tokens(tokens)

    def _on_tokens(self, tokens: Tokens) -> None:
        sequence = self._open.get(tokens.request)
        if sequence is None or sequence.attempt < tokens.attempt:
            self._unclaimed.setdefault((tokens.request, tokens.attempt), []).append(tokens)
        elif sequence.attempt == tokens.attempt and tokens.position >= sequence.position:
            sequence.ahead[tokens.position] = tokens
            while (following := sequence.ahead.pop(sequence.position, None)) is not None:
                text = _to_text(sequence, following)
                self._outbox.to_router(text)
                if text.finish is not None:
                    del self._open[tokens.request]
                    return


def _to_text(sequence: _Sequence, tokens: Tokens) -> Text:
    piece = sequence.detokenizer.feed(tokens.tokens, last=tokens.finish is not None)
    text, sequence.unsent = sequence.unsent + piece.text, ""
    sequence.position += piece.used
    return Text(
        tokens.request,
        tokens.attempt,
        tokens.position,
        tokens.tokens[: piece.used],
        text,
        tokens.finish if piece.stop is None else "stop",
        piece.stop if isinstance(piece.stop, str) else None,
        tokens.drafted,
        min(tokens.accepted, piece.used),
        tokens.logprobs and tokens.logprobs[: piece.used],
        tokens.prompt_logprobs,
        tokens.cached_tokens,
    )
