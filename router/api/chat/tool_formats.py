"""How each family of models writes a tool call. The names are those of vLLM's `--tool-call-parser`."""

import re

from twostroke.router.api.chat.braced_arguments import Braces
from twostroke.router.api.chat.call_format import (
    CallSink,
    Frame,
    Notation,
    ToolFormat,
    expect,
    read_call,
    read_json_calls,
    read_name,
    skip_each,
)
from twostroke.router.api.chat.element_arguments import NAMESPACE, Elements
from twostroke.router.api.chat.harmony import HARMONY
from twostroke.router.api.chat.json_arguments import Malformed
from twostroke.router.api.chat.scanner import Scanner, Scanning
from twostroke.router.api.chat.tagged_arguments import KEY, Tags, unquoted

_FENCE = "```"
_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_GLM_TAGS = Tags("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
_QWEN_TAGS = Tags("<parameter=", ">", "", "</parameter>", padding="\n")


def _read_hermes_inside(scanner: Scanner, calls: CallSink) -> Scanning[None]:
    fenced = (yield from scanner.skips(_FENCE + "json")) or (yield from scanner.skips(_FENCE))
    yield from read_json_calls(scanner, calls, (_CLOSE, _OPEN, _FENCE))
    yield from skip_each(scanner, *[_FENCE] * fenced, _CLOSE)


def _read_hermes(scanner: Scanner, calls: CallSink) -> Scanning[None]:
    yield from expect(scanner, _OPEN)
    yield from _read_hermes_inside(scanner, calls)


def _read_glm(scanner: Scanner, calls: CallSink) -> Scanning[None]:
    yield from expect(scanner, _OPEN)
    if name := (yield from read_name(scanner)):
        yield from read_call(scanner, calls, name, (_CLOSE, _OPEN), _GLM_TAGS)
        yield from scanner.skips(_CLOSE)
    else:
        yield from _read_hermes_inside(scanner, calls)


def _read_qwen_coder(scanner: Scanner, calls: CallSink) -> Scanning[None]:
    marked = yield from scanner.skips(_OPEN)
    if not (yield from scanner.skips(_FUNCTION)):
        yield from _read_hermes_inside(scanner, calls)
        return
    while True:
        name = yield from read_name(scanner)
        if not marked and name not in calls.tools:
            raise Malformed
        yield from expect(scanner, ">")
        yield from read_call(scanner, calls, name, (_FUNCTION_END, _CLOSE, _FUNCTION, _OPEN), _QWEN_TAGS)
        yield from scanner.skips(_FUNCTION_END)
        if (yield from scanner.skips(_CLOSE)) or not (yield from scanner.skips(_FUNCTION)):
            return


_PYTHON_TAG = "<|python_tag|>"


def _read_llama(scanner: Scanner, calls: CallSink) -> Scanning[None]:
    yield from expect(scanner, _PYTHON_TAG)
    yield from read_json_calls(scanner, calls, (_PYTHON_TAG,))


_TOOL_CALLS = "[TOOL_CALLS]"


def _read_mistral(scanner: Scanner, calls: CallSink) -> Scanning[None]:
    yield from expect(scanner, _TOOL_CALLS)
    if name := (yield from read_name(scanner)):
        if (yield from scanner.skips("[CALL_ID]")):
            yield from read_name(scanner)
        yield from scanner.skips("[ARGS]")
        yield from read_call(scanner, calls, name, (_TOOL_CALLS,))
    else:
        yield from read_json_calls(scanner, calls, (_TOOL_CALLS,))


_CALLS_BEGIN, _CALLS_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_CALL_BEGIN, _SEPARATOR, _CALL_END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"


def _read_deepseek(scanner: Scanner, calls: CallSink) -> Scanning[None]:
    yield from scanner.skips(_CALLS_BEGIN)
    yield from expect(scanner, _CALL_BEGIN)
    name = yield from read_name(scanner)
    if (yield from scanner.skips(_SEPARATOR)) and name == "function":  # V3 puts the name behind the separator
        name = (yield from read_name(scanner)) or name
    fenced = (yield from scanner.skips(_FENCE + "json")) or (yield from scanner.skips(_FENCE))
    yield from read_call(scanner, calls, name, (_CALL_END, _CALLS_END, _CALL_BEGIN, _FENCE))
    yield from skip_each(scanner, *[_FENCE] * fenced, _CALL_END, _CALLS_END)


def _deepseek_frames(head: str, tail: str) -> tuple[Frame, ...]:
    return (
        Frame(_CALLS_BEGIN, _CALL_BEGIN + head, tail + _CALL_END, between="\n", end=_CALLS_END),
        Frame(_CALL_BEGIN, head, tail + _CALL_END),
    )


_SECTION_BEGIN, _SECTION_END = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
_KIMI_BEGIN, _KIMI_ARGUMENTS, _KIMI_END = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"
_KIMI_HEAD = f"functions.NAME:INDEX{_KIMI_ARGUMENTS}"
_KIMI_FRAMES = (
    Frame(_SECTION_BEGIN, _KIMI_BEGIN + _KIMI_HEAD, _KIMI_END, between="", end=_SECTION_END),
    Frame(_KIMI_BEGIN, _KIMI_HEAD, _KIMI_END),
)


def _read_kimi(scanner: Scanner, calls: CallSink) -> Scanning[None]:
    yield from scanner.skips(_SECTION_BEGIN)
    yield from expect(scanner, _KIMI_BEGIN)
    name = re.sub(r":[0-9]+$", "", (yield from read_name(scanner)).removeprefix("functions."))
    yield from scanner.skips(_KIMI_ARGUMENTS)
    yield from read_call(scanner, calls, name, (_KIMI_END, _SECTION_END, _KIMI_BEGIN))
    yield from skip_each(scanner, _KIMI_END, _SECTION_END)


_GEMMA_OPEN, _GEMMA_CLOSE, _BRACES = "<|tool_call>", "<tool_call|>", Braces()


def _read_gemma(scanner: Scanner, calls: CallSink) -> Scanning[None]:
    yield from expect(scanner, _GEMMA_OPEN)
    yield from expect(scanner, "call:")
    yield from read_call(scanner, calls, (yield from read_name(scanner)), (_GEMMA_CLOSE, _GEMMA_OPEN), _BRACES)
    yield from scanner.skips(_GEMMA_CLOSE)


def _invoking(name: str, tag: str, block: str, notation: Notation) -> ToolFormat:
    """A format whose calls are `invoke` elements within a `block`. `tag` starts a tag, with {} for a closing slash."""
    opening, closing = tag.format(""), tag.format("/")
    block_start, block_end = f"{opening}{block}>", f"{closing}{block}>"
    start, end = f"{opening}invoke name=", f"{closing}invoke>"

    def read(scanner: Scanner, calls: CallSink) -> Scanning[None]:
        marked = yield from scanner.skips(block_start)
        yield from expect(scanner, start)
        while True:
            called = unquoted((yield from scanner.run(KEY)))
            if not marked and called not in calls.tools:
                raise Malformed
            yield from expect(scanner, ">")
            yield from read_call(scanner, calls, called, (end, block_end, start, block_start), notation)
            yield from scanner.skips(end)
            if (yield from scanner.skips(block_end)) or not (yield from scanner.skips(start)):
                return

    # The line break between calls is in the tail: before the next tag, it would start two lexemes of a grammar.
    head, tail = '"NAME">' + "\n" * isinstance(notation, Tags), end + "\n"
    frames = (Frame(block_start, start + head, tail, "\n", "", block_end), Frame(start, head, tail))
    return ToolFormat(name, frames, read, notation)


_DSML_TAGS = Tags("<｜DSML｜parameter name=", ">", "", "</｜DSML｜parameter>", keys="typed")
_MINIMAX_TAGS = Tags("<parameter name=", ">", "", "</parameter>", keys="quoted")
_JSON_HEAD = '{"name": "NAME", "arguments": '
_LLAMA_HEADS = ('{"name": "NAME", "parameters": ', '{"type": "function", "name": "NAME", "parameters": ')
_QWEN_FRAMES = (
    Frame(_OPEN, "\n<function=NAME>\n", f"{_FUNCTION_END}\n{_CLOSE}"),
    Frame(_FUNCTION, "NAME>\n", _FUNCTION_END),
)
_MISTRAL_FRAMES = (Frame(_TOOL_CALLS, _JSON_HEAD, "}", "[", ", ", "]"), Frame(_TOOL_CALLS, "NAME[ARGS]"))
_LLAMA_FRAMES = tuple(Frame(opener, head, "}", between="; ") for opener in ("", _PYTHON_TAG) for head in _LLAMA_HEADS)

# The last is for a template that shows no other.
TOOL_FORMATS = (
    HARMONY,
    _invoking("deepseek_v32", "<{}｜DSML｜", "function_calls", _DSML_TAGS),
    _invoking("deepseek_v4", "<{}｜DSML｜", "tool_calls", _DSML_TAGS),
    _invoking("minimax_m2", "<{}", "minimax:tool_call", _MINIMAX_TAGS),
    _invoking("minimax_m3", NAMESPACE + "<{}", "tool_call", Elements()),
    ToolFormat("kimi_k2", _KIMI_FRAMES, _read_kimi),
    ToolFormat("gemma4", (Frame(_GEMMA_OPEN, "call:NAME", _GEMMA_CLOSE),), _read_gemma, _BRACES),
    ToolFormat("glm45", (Frame(_OPEN, "NAME\n", _CLOSE),), _read_glm, _GLM_TAGS),
    ToolFormat("qwen3_coder", _QWEN_FRAMES, _read_qwen_coder, _QWEN_TAGS),
    ToolFormat("mistral", _MISTRAL_FRAMES, _read_mistral),
    ToolFormat("deepseek_v3", _deepseek_frames(f"function{_SEPARATOR}NAME\n```json\n", "\n```"), _read_deepseek),
    ToolFormat("deepseek_v31", _deepseek_frames(f"NAME{_SEPARATOR}", ""), _read_deepseek),
    ToolFormat("llama3_json", _LLAMA_FRAMES, _read_llama),
    ToolFormat("hermes", (Frame(_OPEN, "\n" + _JSON_HEAD, "}\n" + _CLOSE),), _read_hermes),
)
