"""Drafts copied from the request itself: what followed the last time its text ended this way."""

LONGEST_MATCH = 12  # matches are told apart up to this length


class LookupRecord:
    """How often a match of each length went on to predict the next token, over all requests.

    The text does not depend on drafts, so every emitted token is a trial, whether it was drafted or not.
    """

    WINDOW = 256.0  # trials remembered for each length

    def __init__(self) -> None:
        self._trials = [8.0] * (LONGEST_MATCH + 1)
        self.rates = [length / (length + 3.5) for length in range(LONGEST_MATCH + 1)]

    def observe(self, matched: int, hit: bool) -> None:
        if self._trials[matched] < self.WINDOW:
            self._trials[matched] += 1
        self.rates[matched] += (hit - self.rates[matched]) / self._trials[matched]


class Lookup:
    """Follows one request's tokens with constant work for each, by an index of its 2-grams and 4-grams."""

    __slots__ = ("_after", "_record", "_seen", "_source", "_tokens", "matched")

    def __init__(self, tokens: list[int], record: LookupRecord) -> None:
        """`tokens` is the request's own list: call `catch_up` after it has grown."""
        self._tokens = tokens
        self._record = record
        self._seen = len(tokens)
        self._after: dict[tuple[int, ...], int] = {}  # n-gram -> the position after its latest occurrence
        for size in (2, 4):
            grams = zip(*(tokens[offset:] for offset in range(size)), strict=False)
            self._after.update(zip(grams, range(size, len(tokens)), strict=False))
        self._source = 0  # where the proposal starts
        self.matched = 0  # how many tokens before `_source` equal the text's end
        self._index(len(tokens))

    def catch_up(self) -> None:
        tokens = self._tokens
        for position in range(self._seen, len(tokens)):
            if self.matched:
                hit = tokens[self._source] == tokens[position]
                self._record.observe(self.matched, hit)
                self._source += 1
                self.matched = min(self.matched + 1, LONGEST_MATCH) if hit else 0
            self._index(position + 1)
        self._seen = len(tokens)

    def propose(self, count: int) -> list[int]:
        if not self.matched:
            return []
        draft = self._tokens[self._source : self._source + count]
        while len(draft) < count:  # the match runs into the text's end, so the text is repeating itself
            draft += draft
        return draft[:count]

    def _index(self, end: int) -> None:
        for size in (4, 2):
            if end < size:
                continue
            gram = tuple(self._tokens[end - size : end])
            if self.matched < size and (source := self._after.get(gram)):
                self._source = source
                self.matched = self._measure(source, end, size)
            self._after[gram] = end

    def _measure(self, source: int, end: int, length: int) -> int:
        tokens = self._tokens
        while length < LONGEST_MATCH and length < source and tokens[source - length - 1] == tokens[end - length - 1]:
            length += 1
        return length
