"""Feeds a model's reply to the parser, whole and in pieces, and to the grammar of a scripted request."""

import llguidance
import pytest

from twostroke.router.api.chat.reasoning import ANALYSIS, ReasoningTags
from twostroke.router.api.chat.reply_parser import ReplyForm, ReplyParser
from twostroke.router.api.chat.tool_formats import TOOL_FORMATS

FORMATS = {tool_format.name: tool_format for tool_format in TOOL_FORMATS}
THINK = ReasoningTags("<think>", "</think>")
SCHEMAS = {"count": {"properties": {"n": {"type": "integer"}, "s": {"type": "string"}}}, "ping": {}}
BEGIN, END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
CALL, SEP, CLOSE = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
NS = "]<]minimax[>["
SPECIAL_MARKS = [
    *("｜DSML｜", NS, "<minimax:tool_call>", "</minimax:tool_call>", "<mm:think>", "</mm:think>"),
    *(f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "call", "return")),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<turn|>", "<|tool_response>"),
    *FORMATS["kimi_k2"].marks(),
]
# For tests that start a router for each format. test_model_formats.py covers these more cheaply.
_LONG = ("deepseek_v32", "deepseek_v4", "gemma4", "kimi_k2", "minimax_m2", "minimax_m3", "openai")
ROUTED_FORMATS = [pytest.param(name, marks=[pytest.mark.long] * (name in _LONG)) for name in FORMATS]


def reasoning_of(name):
    return ANALYSIS if name == "openai" else THINK


def thought(name):
    """Reasoning that the reply goes on behind."""
    return "Hm.".join(reasoning_of(name).marks) + ("<|start|>assistant" if name == "openai" else "\n")


def said(name, text):
    return "<|channel|>final<|message|>" * (name == "openai") + text


def form_of(name, schemas=SCHEMAS, **more):
    return ReplyForm(tool_format=FORMATS[name], bare_calls=FORMATS[name].bare, schemas=schemas, **more)


def joined(form, pieces, cut=False):
    parser, parts = ReplyParser(form), []
    for index, piece in enumerate(pieces, 1):
        for kind, text in parser.feed(piece, index == len(pieces), cut and index == len(pieces)):
            if parts and parts[-1][0] == kind != "call":
                text = parts.pop()[1] + text
            parts.append((kind, text))
    return parts


def parse(form, text, cut=False):
    """The parts of the whole text, after checking that every way to split it gives the same."""
    whole = joined(form, [text], cut)
    for pieces in ([*text, ""], *([text[:at], text[at:]] for at in range(len(text) + 1))):
        assert joined(form, pieces, cut) == whole, pieces
    return whole


def grammar_matcher(scripted):
    tokenizer = llguidance.LLTokenizer(scripted.model.tokenizer.to_str(), eos_token=2)
    matcher = llguidance.LLMatcher(tokenizer, scripted.requests[0].params.grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def grammar_allows(scripted, text):
    matcher = grammar_matcher(scripted)
    return matcher.consume_tokens(scripted.model.encode(text, "text", False)) and matcher.is_accepting()
