"""A client's GBNF and Lark grammars take the strings that they should, and no others."""

import itertools
import re

import pytest

from tests.support.plain_http import send
from tests.support.replies import grammar_matcher


def balanced(text):
    while "()" in text:
        text = text.replace("()", "")
    return not text


def is_sum(text):
    while (shorter := re.sub(r"\(1\)|1\+1|11", "1", text, count=1)) != text and not re.search(r"[1)]\(|\)1", text):
        text = shorter
    return text == "1"


# A grammar, an alphabet, and the same language as a regular expression or a function.
LANGUAGES = [
    ('root ::= [a-c]+ "ab"', "abd", "[a-c]+ab"),  # a greedy lexer would never reach the end
    ('root ::= word "b" root?\nword ::= [ab]+', "abc", "[ab]+b"),
    ('root ::= ("(" root ")")*', "()", balanced),
    ('root ::= term ("+" term)*\nterm ::= [1]+ | "(" root ")"', "1+()", is_sum),
    ("root ::= " + "(" * 24 + '"a" root?' + ")" * 24, "ab", "a+"),
    ('root ::= root "a" | "b"', "ab", "ba*"),
    ('root ::= "a"{2} "b"{1,2} "c"{ 1, }', "abc", "a{2}b{1,2}c+"),
    ('root ::= ("ab"){0,2} ("a" | ("b")){0} "ba"?', "ab", "(ab){0,2}(ba)?"),
    ('root ::= | "a" ( | "b") "" | ("c" |) "b"', "abc", "|ab?|c?b"),
    ('root ::= ("a"+)? ("b"*)? ("c"+)*', "abc", "a*b*c*"),
    (r"root ::= [^a\]] [-a] [\x61-\u0062/]?", "a]-/", r"[^a\]][-a][ab/]?"),
    (r'root ::= "\"" ("\\" | "\n" | "\u5929" | "#.") .', '"\\\n天#.', r'(?s)"(\\|\n|天|#\.).'),
    ("root ::= [天-夫&&~]+ [ ^]", "天太&~ ^", "[天-夫&~]+[ ^]"),
    (
        '\ufeff# a ::= b\r\n root ::= A-a # "c"\r\n\r\n | start\r\n A-a ::= "a"\r\nstart::=\r\n"b"\r\n',
        "abc",
        "a|b",
    ),
    ('start: "(" start ")" start |', "()", balanced),
    ('?start: item ("," item)*\n?item: INT | "a"\n%import common.INT', "1a,", "(1+|a)(,(1+|a))*"),
    ('\ufeff// a ::= b\r\nstart: answer\r\n\r\nanswer: "a" | "::=" | /b+/\r\n', "ab:=", "a|::=|b+"),
]


@pytest.mark.parametrize(("grammar", "alphabet", "language"), LANGUAGES, ids=range(len(LANGUAGES)))
def test_every_short_string_is_judged_as_the_language_has_it(scripted, grammar, alphabet, language):
    scripted.chat(extra_body={"structured_outputs": {"grammar": grammar}})
    fresh, taken = grammar_matcher(scripted), 0
    belongs = language if callable(language) else re.compile(language).fullmatch
    for length in range(max(9 - len(alphabet), 4)):
        for text in map("".join, itertools.product(alphabet, repeat=length)):
            matcher = fresh.deep_copy()
            allowed = matcher.consume_tokens(scripted.model.encode(text, "text", False)) and matcher.is_accepting()
            assert allowed == bool(belongs(text)), text
            taken += allowed
    assert taken > 1


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('start ::= "a"', "needs a rule named root"),
        ("root ::= word", "rule 'root': 'word' is not defined"),
        ('root ::= "a"\nroot ::= "b"', "line 2: 'root' is defined twice"),
        ('root ::= "a"\nb ::= "b', "line 2: this is not GBNF"),
        ('root ::= ("a"', "parentheses"),
        ('root ::= "a") ("b"', "parentheses"),
        ("root ::= *", "* must follow a literal"),
        ('root ::= "a"*?', "? must follow a literal"),
        (r"root ::= [\d]", r"\d is not an escape"),
        ("root ::= [z-a]", "range"),
        ('root ::= "a"{3,2}', "range"),
        ("root ::= root", "nothing fits it"),
        pytest.param("root ::= " + "(" * 20_000 + '"a"' + ")" * 20_000, "nest", id="deep"),
        pytest.param('root ::= "a"' + " " * 2**20, "longer than the limit", id="long"),
        ('answer: "a"', "start"),
        ("start: word", "word"),
        ('start: a\na: "b"\nc: "d" ]', "line 3: expecting"),
        ("Say yes or no", "line 1: Expected"),
    ],
)
def test_a_bad_grammar_is_a_400_that_names_the_cause(scripted, grammar, cause):
    reply = send(scripted.url, "/v1/completions", {"prompt": "a", "guided_grammar": grammar})
    assert reply.status == 400 and reply.json["error"]["param"] == "guided_grammar"
    assert cause in reply.json["error"]["message"]
