"""The detokenizer process's state machine: `Output` from any worker in, `Output` in order out."""

import logging
from dataclasses import dataclass, field

import zmq

from twostroke.checkpoint.config import Checkpoint
from twostroke.checkpoint.fingerprint import text_fingerprint
from twostroke.cluster.member import MemberLoop, Outbox
from twostroke.cluster.messages import Cancel, Held, Key, Message, Open, Output, Ping, Stats
from twostroke.cluster.settings import Settings
from twostroke.text.detokenizer import Detokenizer, TokenBytes

log = logging.getLogger(__name__)

REPLAYED_A_STEP = 2048  # tokens of earlier attempts; between two such steps, the other sequences go on


@dataclass(slots=True)
class _Sequence:
    attempt: int
    detokenizer: Detokenizer
    position: int
    replay: list[int]  # what is left of the earlier attempts' output
    characters_sent: int  # of that rest's text
    unsent: str = ""  # replayed text that the router has not had
    ahead: dict[int, Output] = field(default_factory=dict)  # by position


class DetokenizerWorker:
    def __init__(self, vocabulary: TokenBytes, outbox: Outbox) -> None:
        self._vocabulary = vocabulary
        self._outbox = outbox
        self._open: dict[str, _Sequence] = {}
        self._replaying: dict[str, _Sequence] = {}  # they take turns
        # Tokens can overtake their `Open`, which comes another way. Late ones look the same, so they last two pings.
        self._unclaimed: dict[Key, list[Output]] = {}
        self._unclaimed_before: dict[Key, list[Output]] = {}

    def handle(self, message: Message) -> None:
        match message:
            case Output():
                self._on_tokens(message)
            case Open():
                self._on_open(message)
            case Cancel(request, attempt) if request in self._open and self._open[request].attempt == attempt:
                del self._open[request]
                self._replaying.pop(request, None)
            case Ping():
                self._unclaimed_before, self._unclaimed = self._unclaimed, {}

    def step(self) -> None:
        """Replay a slice. Everything else is done as it arrives."""
        room = REPLAYED_A_STEP
        while self._replaying and room:
            request = next(iter(self._replaying))
            sequence = self._replaying.pop(request)
            tokens, sequence.replay = sequence.replay[:room], sequence.replay[room:]
            room -= len(tokens)
            text = sequence.detokenizer.feed(tokens).text
            sequence.unsent += text[sequence.characters_sent :]
            sequence.characters_sent = max(sequence.characters_sent - len(text), 0)
            if sequence.replay:
                self._replaying[request] = sequence
            else:
                self._send_in_order(request, sequence)

    def timeout(self) -> float | None:
        return 0 if self._replaying else None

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
        sequence = _Sequence(message.attempt, detokenizer, len(message.output), message.output, message.characters_sent)
        self._open[message.request] = sequence
        self._replaying.pop(message.request, None)
        if sequence.replay:
            self._replaying[message.request] = sequence
        key = (message.request, message.attempt)
        for tokens in self._unclaimed_before.pop(key, []) + self._unclaimed.pop(key, []):
            self._on_tokens(tokens)

    def _on_tokens(self, tokens: Output) -> None:
        sequence = self._open.get(tokens.request)
        if sequence is None or sequence.attempt < tokens.attempt:
            self._unclaimed.setdefault((tokens.request, tokens.attempt), []).append(tokens)
        elif sequence.attempt == tokens.attempt and tokens.position >= sequence.position:
            sequence.ahead[tokens.position] = tokens
            if not sequence.replay:
                self._send_in_order(tokens.request, sequence)

    def _send_in_order(self, request: str, sequence: _Sequence) -> None:
        while (following := sequence.ahead.pop(sequence.position, None)) is not None:
            _add_text(sequence, following)
            self._outbox.to_router(following)
            if following.finish is not None:
                del self._open[request]
                return


def _add_text(sequence: _Sequence, output: Output) -> None:
    piece = sequence.detokenizer.feed(output.tokens, last=output.finish is not None)
    output.text, sequence.unsent = sequence.unsent + piece.text, ""
    sequence.position += piece.used
    if piece.stop is not None:
        output.finish, output.stop = "stop", piece.stop if isinstance(piece.stop, str) else None
    output.tokens, output.accepted = output.tokens[: piece.used], min(output.accepted, piece.used)
    output.logprobs = output.logprobs and output.logprobs[: piece.used]


def run(settings: Settings) -> None:
    loop = MemberLoop(settings, "detokenizer")
    inbox = loop.network.socket(zmq.PULL)
    address = loop.network.bind(inbox)
    checkpoint = Checkpoint.open(settings.model, weights=False)
    work = DetokenizerWorker(TokenBytes.load(checkpoint.folder), loop)
    loop.run(work, loop.introduction(text_fingerprint(checkpoint), (address,)), inbox)
