"""Finds strings in a text that arrives in pieces."""


class Matcher:
    """Knuth-Morris-Pratt search for one string: amortised constant work a character, however long the string is."""

    __slots__ = ("_borders", "matched", "pattern")

    def __init__(self, pattern: str) -> None:
        self.pattern = pattern
        self.matched = 0  # the text so far ends with this many characters of the pattern
        self._borders = [0, 0]  # by prefix length; grown only as far as a match has come

    def feed(self, text: str) -> int:
        """Return how many characters of `text` it takes to complete the pattern, or 0 if it stays incomplete."""
        pattern, matched, borders = self.pattern, self.matched, self._borders
        if not matched and pattern[0] not in text:
            return 0
        first_end = 0
        for end, character in enumerate(text, 1):
            while matched and pattern[matched] != character:
                matched = borders[matched]
            if pattern[matched] == character:
                matched += 1
                if matched == len(borders):
                    self._add_border()
                if matched == len(pattern):
                    first_end = first_end or end
                    matched = borders[matched]
        self.matched = matched
        return first_end

    def _add_border(self) -> None:
        character, border = self.pattern[len(self._borders) - 1], self._borders[-1]
        while border and self.pattern[border] != character:
            border = self._borders[border]
        self._borders.append(border + (self.pattern[border] == character))
