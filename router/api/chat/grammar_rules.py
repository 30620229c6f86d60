"""Collects the rules of a Lark grammar, and spells a format's marks as the model's tokenizer has them."""

import re
from collections.abc import Iterable

from tokenizers import Tokenizer

from twostroke.router.api.chat.call_format import INDEX, MARK, NAME
from twostroke.router.api.grammar import quote

ANY = "/(?s:.*)/"


class Rules:
    def __init__(self, tokenizer: Tokenizer, marks: Iterable[str]) -> None:
        # llguidance lets no text match these tokens: a grammar must name them.
        added = [
            (token, id)
            for id, token in tokenizer.get_added_tokens_decoder().items()
            if token.special or (token.content.startswith("<") and token.content.endswith(">"))
        ]
        self._tokens = {token.content: id for token, id in added}
        self._ordinary = {token.content: id for token, id in added if not token.special}
        # A token may be only a part of a mark, as `｜DSML｜` is.
        joined = "\n".join(marks)
        inside = sorted((token for token in self._tokens if token in joined), key=len, reverse=True)
        self._inside = re.compile(f"({'|'.join(map(re.escape, inside)) or '(?!)'})")
        self._rules: dict[str, str] = {}

    def add(self, name: str, body: str) -> str:
        self._rules[name] = body
        return name

    def named(self, body: str) -> str:
        """A name for a part that is used more than once."""
        return self.add(f"part_{len(self._rules)}", body)

    def after(self, body: str) -> str:
        return with_rules(body, self._rules)

    def has_token(self, mark: str) -> bool:
        return any(piece in self._tokens for piece in self._pieces(mark))

    def text_tokens(self, reserved: Iterable[str]) -> list[int]:
        """The tokens that free text may hold although no pattern matches them."""
        taken = {piece for mark in reserved for piece in self._pieces(mark)}
        return sorted(id for token, id in self._ordinary.items() if token not in taken)

    def literal(self, text: str) -> str:
        return self._lexemes((piece, literally(piece)) for piece in self._pieces(text))

    def text(self, text: str, *names: str) -> str:
        """Part of a frame, with one of `names` for NAME. It may lack any white space but that before a word."""

        def pattern(piece: str) -> str:
            spaced = re.sub(r" (?!\w)", " ?", literally(piece)).replace(literally("\n"), r"\n?")
            return spaced.replace(INDEX, "[0-9]{1,6}").replace(NAME, f"({'|'.join(map(literally, names))})")

        return self._lexemes((piece, pattern(piece)) for piece in self._pieces(text))

    def up_to(self, mark: str, terminal: str, name: str) -> str:
        """A rule for what `terminal` matches, or nothing, and then `mark`."""
        if not self.has_token(mark):
            self._rules[f"{name}[lazy]"] = f"{terminal}? {quote(mark)}"
            return name
        lead = mark[: mark.index(next(piece for piece in self._pieces(mark) if piece in self._tokens))]
        # The terminal alone would take in the text before the token.
        before = self.add(f"{name.upper()}_LEAD", f"{terminal}? {quote(lead)}") if lead else f"{terminal}?"
        return self.add(name, f"{before} {self.literal(mark[len(lead) :])}")

    def _pieces(self, text: str) -> list[str]:
        parts = self._inside.split(text)
        split = ([part] if part in self._tokens else re.split(f"({MARK.pattern})", part) for part in parts)
        return [piece for pieces in split for piece in pieces if piece]

    def _lexemes(self, patterns: Iterable[tuple[str, str]]) -> str:
        """What stands between tokens is one lexeme, to outlast free text that starts alike."""
        parts, joined = [], ""
        for piece, pattern in patterns:
            if piece in self._tokens:
                parts += [joined and f"/{joined}/", f"<[{self._tokens[piece]}]>"]
                joined = ""
            else:
                joined += pattern
        return " ".join(filter(None, [*parts, joined and f"/{joined}/"]))


def text_without(marks: Iterable[str]) -> str:
    return f"/(?s:.+)/ & ~({ANY} {any_of(map(quote, marks))} {ANY})"


def literally(text: str) -> str:
    return re.sub(r'[^A-Za-z0-9_ ",:<>=]', lambda other: rf"\x{{{ord(other[0]):x}}}", text)


def any_of(alternatives: Iterable[str]) -> str:
    joined = " | ".join(alternatives)
    return joined and f"({joined})"


def with_rules(body: str, rules: dict[str, str]) -> str:
    return "\n".join([body, *(f"{name}: {rule}" for name, rule in rules.items() if rule)])
