"""Rewrites a `pattern` from JavaScript's or Python's syntax into Rust's, which is the one that llguidance reads."""

import re
from collections.abc import Iterator

from greenery.parse import NoMatch, parse

_ESCAPE = r"\\(?:[pPu]\{[^}]*\}|u[dD][89abAB]\w\w\\u\w{4}|u\w{4}|x\w\w|c[a-zA-Z]|0[0-7]{0,2}|.)"
_TOKEN = re.compile(
    rf"""(?P<set>\[(?:\\.|[^\]\\])*\])
    | (?P<group>\((?:\?(?::|P?<\w+>))?(?!\?))
    | (?P<repeat>[*+?]|\{{(?:\d+,?\d*|,\d+)\}})\??
    | (?P<syntax>\(\?(?:<?[=!]|[a-z-]+:|[a-z-]+(?=\)))|[).|^$])
    | {_ESCAPE} | .""",
    re.VERBOSE | re.DOTALL,
)
_MEMBER = re.compile(rf"({_ESCAPE}|.)(?:-(?!\\[dDsSwWpP])({_ESCAPE}|.))?", re.DOTALL)
_ANCHORS = {r"\A": "^", r"\Z": "$", r"\z": "$"}
_ANYTHING = r"[\s\S]*"
_GREENERY_SETS = {".": r"[\s\S]", "[]": r"[^\s\S]"}  # of every character, and of none
_LOOKAHEADS = ("(?=", "(?!")
_COMPLEMENT_STATES = 24  # the expression for an automaton can grow exponentially with them
# pydantic counts a Decimal's digits with a lookahead in the middle, which means the same at the start.
_DECIMAL = re.compile(r"(\^\(\?!\^\[-\+\.\]\*\$\))(\[\+-\]\?0\*)(\(\?:[^|]+\|)\(\?=([^)]+)\)([^$]+)\$\)")


def rust_patterns(pattern: str) -> list[str]:
    """Patterns that a string must all match. Lookaheads at the start become patterns of their own.

    Raises a ValueError, or leaves in them what llguidance will refuse, if that can't be done.
    """
    if decimal := _DECIMAL.fullmatch(pattern):
        pattern = decimal.expand(r"\1(?=\2\4)\2\3\5)$")
    tokens, patterns = list(_tokens(pattern)), []
    rest = tokens[1:] if tokens[:1] == ["^"] else tokens
    while rest and rest[0] in _LOOKAHEADS:
        end = next((index for index, depth in enumerate(_depths(rest)) if depth == 0), None)
        if end is None or len(_alternatives(rest)) > 1:
            raise ValueError("a lookahead doesn't stand before the whole pattern")
        ahead = _from_the_start(rest[1:end])
        patterns.append(f"^(?:{ahead if rest[0] == '(?=' else _complement(ahead)})$")
        rest = rest[end + 1 :]
    return [f"^(?:{_from_the_start(rest)})$", *patterns] if patterns else ["".join(tokens)]


def _tokens(pattern: str) -> Iterator[str]:
    for match in _TOKEN.finditer(pattern):
        if match["set"]:
            yield _set(match[0][1:-1])
        elif match["group"]:
            yield "(?:"
        elif match["repeat"]:
            yield match["repeat"].replace("{,", "{0,")
        else:
            yield match["syntax"] or _ANCHORS.get(match[0]) or _character(match[0])


def _set(members: str) -> str:
    if members == "^":
        return r"[\s\S]"
    text = negation = "^" * members.startswith("^")
    for first, last in _MEMBER.findall(members.removeprefix(negation)):
        text += r"\x08" if first == r"\b" else _character(first)
        if last:
            text += (r"\x2d" if re.match(r"\\[dDsSwWpP]", first) else "-") + _character(last)
    return f"[{text}]"


def _character(token: str) -> str:
    """A character or its escape, spelled so that it means the same in a set and outside, in every syntax."""
    if token.startswith(r"\u{"):
        token = chr(int(token[3:-1], 16))
    elif token.startswith(r"\u"):
        token = bytes.fromhex(token.replace(r"\u", "")).decode("utf-16-be")
    elif token.startswith(r"\0"):
        token = chr(int(token[1:], 8))
    elif token.startswith(r"\c"):
        token = chr(ord(token[-1]) % 32)
    elif len(token) > 1 and token[1].isascii() and token[1].isalnum():
        return token
    character = token[-1]
    return rf"\x{ord(character):02x}" if character.isascii() and not character.isalnum() else character


def _depths(tokens: list[str]) -> Iterator[int]:
    """How many groups are open behind each token."""
    depth = 0
    for token in tokens:
        depth += token.startswith("(") - (token == ")")
        yield depth


def _alternatives(tokens: list[str]) -> list[list[str]]:
    alternatives: list[list[str]] = [[]]
    for token, depth in zip(tokens, _depths(tokens), strict=True):
        if token == "|" and depth == 0:
            alternatives.append([])
        else:
            alternatives[-1].append(token)
    return alternatives


def _from_the_start(tokens: list[str]) -> str:
    """An expression for the whole of each string whose start these tokens match."""
    spelled = []
    for alternative in _alternatives(tokens):
        inner = alternative[alternative[:1] == ["^"] :]
        inner = inner[:-1] if inner[-1:] == ["$"] else [*inner, _ANYTHING]
        if {"^", "$"} & set(inner):
            raise ValueError("an anchor stands within a group, beside a lookahead")
        spelled.append("".join(r"[^\n]" if token == "." else token for token in inner))
    return "|".join(spelled)


def _complement(expression: str) -> str:
    try:
        unwanted = parse(expression)
    except NoMatch as error:
        raise ValueError("a negative lookahead has more than plain expressions in it") from error
    if len(unwanted.to_fsm().reduce().states) > _COMPLEMENT_STATES:
        raise ValueError("a negative lookahead is too long")
    return "".join(_GREENERY_SETS.get(token, token) for token in _tokens(str(unwanted.everythingbut())))
