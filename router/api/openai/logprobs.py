"""Log-probabilities in OpenAI's two layouts."""

from collections.abc import Iterable, Sequence
from itertools import starmap

from typing_extensions import TypedDict

from twostroke.cluster.sampling import TokenLogprobs
from twostroke.text.detokenizer import Detokenizer, TokenBytes

_IMPOSSIBLE = -9999.0  # JSON has no infinity


class TopLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class ChosenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(TypedDict):
    content: Iterable[ChosenLogprob]  # made as it is written: a million of them would take 400 MB
    refusal: None


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


def chat_logprobs(vocabulary: TokenBytes, tokens: Sequence[int], entries: Sequence[TokenLogprobs]) -> ChatLogprobs:
    def describe(token: int, logprob: float) -> TopLogprob:
        spelled = vocabulary[token]
        return {"token": spelled.decode(errors="replace"), "logprob": _finite(logprob), "bytes": list(spelled)}

    def chosen(token: int, entry: TokenLogprobs) -> ChosenLogprob:
        return {**describe(token, entry.logprob), "top_logprobs": [describe(*alternative) for alternative in entry.top]}

    return {"content": starmap(chosen, zip(tokens, entries, strict=True)), "refusal": None}


class LogprobColumns:
    """Collects the columns of a text completion's logprobs, and counts where in its text each token starts."""

    def __init__(self, vocabulary: TokenBytes) -> None:
        self.offset = 0
        self._vocabulary = vocabulary
        self._columns = self._empty()

    def add(self, tokens: Sequence[int], entries: Iterable[TokenLogprobs | None], ruler: Detokenizer | None) -> None:
        """`ruler` says how many characters each token adds; without one they add none."""
        for token, entry in zip(tokens, entries, strict=True):
            self._columns["tokens"].append(self._name(token))
            self._columns["token_logprobs"].append(None if entry is None else _finite(entry.logprob))
            self._columns["top_logprobs"].append(None if entry is None else self._top(token, entry))
            self._columns["text_offset"].append(self.offset)
            if ruler is not None:
                self.offset += len(ruler.feed((token,)).text)

    def take(self) -> CompletionLogprobs:
        columns, self._columns = self._columns, self._empty()
        return columns

    @staticmethod
    def _empty() -> CompletionLogprobs:
        return {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}

    def _top(self, token: int, entry: TokenLogprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for candidate, logprob in (*entry.top, (token, entry.logprob)):
            top.setdefault(self._name(candidate), _finite(logprob))
        return top

    def _name(self, token: int) -> str:
        spelled = self._vocabulary[token]
        try:
            return spelled.decode()
        except UnicodeDecodeError:  # the names are keys, so pieces of characters must stay apart
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)


def _finite(logprob: float) -> float:
    return logprob if logprob > _IMPOSSIBLE else _IMPOSSIBLE
