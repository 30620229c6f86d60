"""The prompts of a run. No tokenizer is needed: lengths are aimed at here, and counted by the server."""

import functools
import itertools
import os
import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from twostroke.bench.load.options import TRACE_OPTIONS, BenchOptions
from twostroke.cluster.errors import UserError
from twostroke.cluster.values import flag_name
from twostroke.text.prompt_file import FilePrompt, Message, read_prompts

DEFAULT_OUTPUT_LEN = 128
CHARS_PER_TOKEN = 4.3  # of `_paragraphs`, under SmolLM2's tokenizer

# Each is one token, after a space, in the common tokenizers.
WORDS = """
time year people way day man thing woman life child world school state family student group country problem hand
part place case week company system program question work number night point home water room mother area money story
fact month lot right study book eye job word business issue side kind head house service friend father power hour
game line end member law car city name team minute idea body back face level office door
""".split()  # noqa: SIM905

_READING_TASKS = (
    "Summarize the text above for a beginner.",
    "What are the main points of the text above?",
    "Explain in your own words what the text above describes.",
    "Which part of the text above is the hardest to understand? Explain it.",
)


@dataclass(frozen=True)
class Conversation:
    """One request, then one more for each follow-up, with the server's own answers as their history."""

    messages: tuple[Message, ...]
    max_tokens: int
    follow_ups: tuple[str, ...] = ()

    @property
    def requests(self) -> int:
        return 1 + len(self.follow_ups)


def build(options: BenchOptions) -> list[Conversation]:
    """`num_prompts` requests in all, from conversation `skip` of the workload's endless sequence onward."""
    if misplaced := [name for name in TRACE_OPTIONS if name in options.recorded()]:
        raise UserError(f"{flag_name(misplaced[0])} is only for traces, and workload {options.workload} is not one")
    conversations, left = [], options.num_prompts
    for whole in itertools.islice(_sequence(options), options.skip, None):
        conversations.append(Conversation(whole.messages, whole.max_tokens, whole.follow_ups[: left - 1]))
        left -= conversations[-1].requests
        if not left:
            break
    return conversations


def warm_ups(options: BenchOptions, measured: Sequence[Conversation]) -> list[Conversation]:
    """As long as a measured prompt, but sharing no opening with any, so the prefix cache learns nothing of them."""
    sizes = sorted(sum(len(message["content"]) for message in each.messages) for each in measured)
    tokens = max(1, sizes[len(sizes) // 2] // 6)
    rng = random.Random(f"warm-up {options.seed} {options.skip}")
    max_tokens = min(16, measured[0].max_tokens)
    return [Conversation(_ask(f"Warm-up {n}: {_words(rng, tokens)}"), max_tokens) for n in range(options.warmup)]


def sampling_seed(options: BenchOptions, conversation: int) -> int:
    return (options.seed * 1_000_003 + options.skip + conversation) % 2**31


def ignores_eos(options: BenchOptions) -> bool:
    return options.workload.lower() in ("random", "agentic") if options.ignore_eos is None else options.ignore_eos


def is_built_in(workload: str) -> bool:
    return workload.lower() in _BUILT_IN


def _sequence(options: BenchOptions) -> Iterator[Conversation]:
    rng = random.Random(options.seed)
    if is_built_in(options.workload):
        return _BUILT_IN[options.workload.lower()](options, rng)
    if not os.path.exists(os.path.expanduser(options.workload)):
        raise UserError(f"workload {options.workload} is neither a file nor one of {', '.join(_BUILT_IN)}")
    return _cycle(read_prompts(options.workload), options, rng)


def _cycle(prompts: list[FilePrompt], options: BenchOptions, rng: random.Random) -> Iterator[Conversation]:
    """Shuffled. From the second pass on a prompt opens with its number, or the prefix cache would hold all of it."""
    rng.shuffle(prompts)
    for number, prompt in enumerate(itertools.cycle(prompts)):
        first, *rest = prompt.messages
        if number >= len(prompts):
            first = {**first, "content": f"{number + 1}. {first['content']}"}
        yield Conversation((first, *rest), options.output_len or prompt.max_tokens or DEFAULT_OUTPUT_LEN)


def _shipped(*names: str) -> Callable[[BenchOptions, random.Random], Iterator[Conversation]]:
    def sequence(options: BenchOptions, rng: random.Random) -> Iterator[Conversation]:
        paths = (Path(__file__).with_name(f"{name}_prompts.txt") for name in names)
        return _cycle([prompt for path in paths for prompt in read_prompts(path)], options, rng)

    return sequence


def _long(options: BenchOptions, rng: random.Random) -> Iterator[Conversation]:
    starts = rng.sample(range(len(_paragraphs())), len(_paragraphs()))
    for number, start in enumerate(itertools.cycle(starts)):
        passage = _passage(start, _vary(options.input_len or 1000, options, rng))
        prompt = f"Text {number + 1}:\n\n{passage}\n\n{rng.choice(_READING_TASKS)}"
        yield Conversation(_ask(prompt), _output_len(options, rng))


def _random(options: BenchOptions, rng: random.Random) -> Iterator[Conversation]:
    prefix = _words(rng, options.prefix_len or 0)
    while True:
        words = _words(rng, _vary(options.input_len or 1000, options, rng))
        yield Conversation(_ask(f"{prefix} {words}".lstrip()), _output_len(options, rng))


def _agentic(options: BenchOptions, rng: random.Random) -> Iterator[Conversation]:
    """Every conversation shares one long system prompt, and each turn adds a tool's result to its own history."""

    def passage(tokens: int) -> str:
        return _passage(rng.randrange(len(_paragraphs())), tokens)

    manual = passage(2000 if options.prefix_len is None else options.prefix_len)
    system = {"role": "system", "content": f"You are a programming agent. Follow this manual.\n\n{manual}"}
    for number in itertools.count(1):
        first, *later = (
            f"Task {number}, step {step + 1}. The search tool returned:\n\n"
            f"{passage(_vary(options.input_len or 200, options, rng))}\n\nSay what you learned and what to do next."
            for step in range(options.turns)
        )
        yield Conversation((system, *_ask(first)), _output_len(options, rng), tuple(later))


_BUILT_IN = {
    "chat": _shipped("chat"),
    "coding": _shipped("coding"),
    "mixed": _shipped("chat", "coding"),
    "long": _long,
    "random": _random,
    "agentic": _agentic,
}


def _ask(text: str) -> tuple[Message, ...]:
    return ({"role": "user", "content": text},)


def _words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(WORDS, k=count))


def _vary(length: int, options: BenchOptions, rng: random.Random) -> int:
    spread = int(length * options.range_ratio)
    return rng.randint(length - spread, length + spread)


def _output_len(options: BenchOptions, rng: random.Random) -> int:
    return _vary(options.output_len or DEFAULT_OUTPUT_LEN, options, rng)


@functools.cache
def _paragraphs() -> list[str]:
    """Natural English that every Python carries: the prose of its own language reference."""
    from pydoc_data.topics import topics

    blocks = (block for name in sorted(topics) for block in topics[name].split("\n\n"))
    prose = (" ".join(block.split()) for block in blocks if re.match(r"[A-Z]", block) and len(block) > 200)
    return list(dict.fromkeys(prose))


def _passage(start: int, tokens: int) -> str:
    paragraphs, size = _paragraphs(), int(tokens * CHARS_PER_TOKEN)
    taken: list[str] = []
    length = 0
    while length <= size:
        taken.append(paragraphs[(start + len(taken)) % len(paragraphs)])
        length += len(taken[-1]) + 2
    return "\n\n".join(taken)[:size].rsplit(" ", 1)[0]
