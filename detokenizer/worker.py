"""The detokenizer process's state machine: `Output` from any worker in, `Output` in order out."""

import logging
from collections import OrderedDict, deque
from dataclasses import dataclass, field

import zmq

from twostroke.checkpoint.config import Checkpoint
from twostroke.checkpoint.fingerprint import text_fingerprint
from twostroke.cluster.member import MemberLoop, Outbox
from twostroke.cluster.messages import Cancel, Held, Key, Message, Open, Output, Ping, Stats
from twostroke.cluster.settings import Settings
from twostroke.text.detokenizer import Detokenizer, TokenBytes

log = logging.getLogger(__name__)

WORK_A_STEP = 4096  # tokens and characters; between two steps, new messages are handled
REPLAY_SLICE = 16  # tokens


@dataclass(slots=True)
class _Sequence:
    attempt: int
    detokenizer: Detokenizer
    position: int
    has_stop_strings: bool
    replay: deque[list[int]]  # what is left of the earlier attempts' output, in slices
    characters_sent: int  # of that rest's text
    unsent: str = ""  # replayed text that the router has not had
    ahead: dict[int, Output] = field(default_factory=dict)  # by position

    @property
    def has_work(self) -> bool:
        return bool(self.replay) or self.position in self.ahead


class DetokenizerWorker:
    def __init__(self, vocabulary: TokenBytes, outbox: Outbox) -> None:
        self._vocabulary = vocabulary
        self._outbox = outbox
        self._open: dict[str, _Sequence] = {}
        # A replay, or a search for stop strings, can cost more than the tokens took to make. Such work takes turns.
        self._turns: OrderedDict[str, _Sequence] = OrderedDict()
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
                self._turns.pop(request, None)
            case Ping():
                self._unclaimed_before, self._unclaimed = self._unclaimed, {}

    def step(self) -> None:
        work = 0
        while self._turns and work < WORK_A_STEP:
            request, sequence = self._turns.popitem(last=False)
            work += _replay_slice(sequence) if sequence.replay else self._send_next(request, sequence)
            if sequence.has_work:
                self._turns[request] = sequence

    def timeout(self) -> float | None:
        return 0 if self._turns else None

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
        output = message.output
        replay = deque(output[start : start + REPLAY_SLICE] for start in range(0, len(output), REPLAY_SLICE))
        sequence = _Sequence(
            message.attempt, detokenizer, len(output), bool(options.stop), replay, message.characters_sent
        )
        self._open[message.request] = sequence
        self._turns.pop(message.request, None)
        if replay:
            self._turns[message.request] = sequence
        key = (message.request, message.attempt)
        for tokens in self._unclaimed_before.pop(key, []) + self._unclaimed.pop(key, []):
            self._on_tokens(tokens)

    def _on_tokens(self, tokens: Output) -> None:
        sequence = self._open.get(tokens.request)
        if sequence is None or sequence.attempt < tokens.attempt:
            self._unclaimed.setdefault((tokens.request, tokens.attempt), []).append(tokens)
        elif sequence.attempt == tokens.attempt and tokens.position >= sequence.position:
            sequence.ahead[tokens.position] = tokens
            if not (sequence.replay or sequence.has_stop_strings or tokens.request in self._turns):
                while sequence.has_work:
                    self._send_next(tokens.request, sequence)
            elif sequence.has_work:
                self._turns[tokens.request] = sequence

    def _send_next(self, request: str, sequence: _Sequence) -> int:
        output = sequence.ahead.pop(sequence.position)
        _add_text(sequence, output)
        self._outbox.to_router(output)
        if output.finish is not None:
            sequence.ahead.clear()
            del self._open[request]
        return len(output.tokens) + len(output.text)


def _replay_slice(sequence: _Sequence) -> int:
    text = sequence.detokenizer.feed(sequence.replay.popleft()).text
    sequence.unsent += text[sequence.characters_sent :]
    sequence.characters_sent = max(sequence.characters_sent - len(text), 0)
    return REPLAY_SLICE + len(text)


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
