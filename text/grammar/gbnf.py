"""Translates GBNF, the EBNF of llama.cpp and xgrammar, into llguidance's Lark.

GBNF has no lexer, while llguidance's is greedy and never goes back: as two lexemes, `[a-z]+ "ing"` could never end.
llguidance's own converter cuts a grammar so. Here a grammar without recursion becomes one lexeme, and one with it is
parsed character by character.
"""

import graphlib
import re
from itertools import pairwise
from typing import NamedTuple

from twostroke.text.grammar.launcher import GrammarError

_NESTING = 24  # llguidance takes 30, and some of those go to wrapping
_DEFINITION = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
_TOKEN = re.compile(
    r"""(?P<blank>\s+|\#[^\n]*)
    |(?P<rule>[\w-]++)\s*::=
    |(?P<name>[\w-]+)
    |"(?P<text>(?:[^"\\]|\\.)*+)"
    |\[(?P<set>(?:[^\]\\]|\\.)*+)\]
    |(?P<repeat>[*+?]|\{\s*[0-9]{1,9}\s*(?:,\s*[0-9]{0,9}\s*)?\})
    |(?P<mark>[()|])
    |(?P<any>\.)
    |(?P<other>.)""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|.", re.DOTALL)
_CONTROLS = dict(zip("abefnrtv0", "\a\b\x1b\f\n\r\t\v\0"))


class _Token(NamedTuple):
    kind: str
    text: str


def is_gbnf(grammar: str) -> bool:
    return _DEFINITION.search(grammar) is not None


def as_lark(grammar: str) -> str:
    rules = _rules(grammar)
    one_lexeme = not _is_recursive(rules)
    names = {name: f"RULE_{index}" if one_lexeme else f"rule_{index}" for index, name in enumerate(rules)}
    lines = [f"start: {names['root']}"]
    for name, tokens in rules.items():
        try:
            lines.append(f"{names[name]}: {' '.join(_expression(tokens, names, one_lexeme))}")
        except GrammarError as error:
            raise GrammarError(f"rule {name!r}: {error}") from None
    return "\n".join(lines)


def _rules(grammar: str) -> dict[str, list[_Token]]:
    rules: dict[str, list[_Token]] = {}
    tokens = None
    for found in _TOKEN.finditer(grammar):
        kind = str(found.lastgroup)
        if kind == "blank":
            continue
        if kind == "rule" and found[kind] not in rules:
            tokens = rules[found[kind]] = []
        elif kind in ("rule", "other") or tokens is None:
            line, rest = grammar.count("\n", 0, found.start()) + 1, grammar[found.start() :][:30].partition("\n")[0]
            problem = f"{found[kind]!r} is defined twice" if kind == "rule" else f"this is not GBNF: {rest!r}"
            raise GrammarError(f"line {line}: {problem}")
        else:
            tokens.append(_Token(kind, found[kind]))
    if "root" not in rules:
        raise GrammarError("a GBNF grammar needs a rule named root")
    return rules


def _is_recursive(rules: dict[str, list[_Token]]) -> bool:
    uses = {name: [text for kind, text in tokens if kind == "name"] for name, tokens in rules.items()}
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError:
        return True
    return False


def _expression(tokens: list[_Token], names: dict[str, str], in_lexeme: bool) -> list[str]:
    words: list[str] = []
    groups: list[int] = []  # where each open one starts in `words`
    start: int | None = None  # and where the last item does, unless the alternative has none yet
    for before, (kind, text) in pairwise([_Token("", ""), *tokens]):
        if kind == "repeat":
            if start is None or before.kind == "repeat":
                raise GrammarError(f"{text} must follow a literal, a set, a name or parentheses")
            if _most_repeats(text := re.sub(r"\s", "", text)) == 0:  # which llguidance refuses
                words[start:] = ['""']
            else:
                words.append(text)
        elif kind != "mark":
            start = len(words)
            words.append(_item(kind, text, names, in_lexeme))
        elif text == ")" and not groups:
            raise GrammarError("its parentheses don't match")
        else:
            if text == "(":
                groups.append(len(words))
                if len(groups) > _NESTING:
                    raise GrammarError(f"its parentheses are nested more than {_NESTING} deep")
            elif start is None:
                words.append('""')
            words.append(text)
            start = groups.pop() if text == ")" else None
    if groups:
        raise GrammarError("its parentheses don't match")
    return [*words, '""'] if start is None else words


def _most_repeats(repeat: str) -> int | None:
    if not repeat.startswith("{") or repeat.endswith(",}"):
        return None
    counts = [int(count) for count in repeat[1:-1].split(",")]
    if counts[0] > counts[-1]:
        raise GrammarError(f"the range {repeat} is empty")
    return counts[-1]


def _item(kind: str, text: str, names: dict[str, str], in_lexeme: bool) -> str:
    if kind == "name":
        if text not in names:
            raise GrammarError(f"{text!r} is not defined")
        return names[text]
    if kind == "text":
        characters = [_escaped(each) for each in _CHARACTER.findall(text)]
        return f"(/{('' if in_lexeme else '/ /').join(characters)}/)" if text else '""'
    return _character_set(text) if kind == "set" else "/(?s:.)/"


def _character_set(text: str) -> str:
    negated, members = "^" * text.startswith("^"), _CHARACTER.findall(text.removeprefix("^"))
    if not members:
        if not negated:
            raise GrammarError("[] matches nothing")
        return "/(?s:.)/"
    parts, at = [], 0
    while at < len(members):
        is_range = at + 2 < len(members) and members[at + 1] == "-"
        parts.append("-".join(map(_escaped, members[at : at + 3 : 2] if is_range else members[at : at + 1])))
        at += 3 if is_range else 1
    return f"/[{negated}{''.join(parts)}]/"


def _escaped(character: str) -> str:
    """One character of a literal or a set, as a regular expression spells it."""
    if len(character) > 2:
        return rf"\x{{{character[2:]}}}"
    if len(character) == 2:
        if character[1].isalnum() and character[1] not in _CONTROLS:
            raise GrammarError(f"{character} is not an escape of GBNF")
        character = _CONTROLS.get(character[1], character[1])
    return character if character.isalnum() else rf"\x{{{ord(character):x}}}"
