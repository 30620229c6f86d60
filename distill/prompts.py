"""The training prompts: a user's file, or draws from the templates in tasks.yaml, subjects.yaml and stems.yaml."""

import hashlib
import json
import random
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from twostroke.cluster import files
from twostroke.text.prompt_file import read_prompts

Conversation = list[dict[str, str]]

_SLOT = re.compile(r"\$(=?)([a-z]+(?:_[a-z]+)*)")
_CHOICE = re.compile(r"\{([^{}\n]*\|[^{}\n]*)\}")
_NUMBERS = {"small": (2, 9), "medium": (10, 95), "large": (100, 990)}
_SYSTEM_PROMPT_SHARE = 0.06
_FOLLOW_UP_SHARE = 0.08
_SAMPLED_EVERY = 8
_USUAL_COUNT = 4352


class PromptSource(Protocol):
    """Numbered prompts. The same number always gives the same prompt, which is what lets a run resume."""

    name: str  # it changes when the prompts do
    usual_count: int

    def is_sampled(self, index: int) -> bool:
        """Whether prompt `index` gets a sampled answer, not the greedy one."""

    def opening(self, index: int) -> Conversation:
        """The conversation that prompt `index` asks the model to continue."""

    def stem(self, index: int) -> str | None:
        """The first words of a prompt that the model is to finish itself, and that then replaces `opening(index)`."""

    def follow_up(self, index: int, answer: str, asked: Conversation | None = None) -> Conversation | None:
        """A further prompt built on the answer to prompt `index` (as `asked`), if there is one."""


def message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def whole_sentences(text: str) -> str:
    """Without a last sentence that was cut short, unless it is the only one."""
    ends = [match.end() for match in re.finditer(r"[.?!](?=\s|$)", text)]
    return (text[: ends[-1]] if ends else text).strip()


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]


class FilePrompts:
    """A file's prompts in shuffled order, so that any first part is a fair sample. Later rounds are sampled."""

    def __init__(self, path: Path, seed: int) -> None:
        unique = {json.dumps(prompt.messages): list(prompt.messages) for prompt in read_prompts(path)}
        self._conversations = list(unique.values())
        self.name = f"file {_digest(self._conversations)}"
        self.usual_count = len(self._conversations)
        random.Random(seed).shuffle(self._conversations)

    def is_sampled(self, index: int) -> bool:
        return index >= len(self._conversations)

    def opening(self, index: int) -> Conversation:
        return self._conversations[index % len(self._conversations)]

    def stem(self, index: int) -> str | None:
        return None

    def follow_up(self, index: int, answer: str, asked: Conversation | None = None) -> Conversation | None:
        return None


def _read(name: str) -> dict[str, Any]:
    return dict(files.read_yaml(Path(__file__).with_name(name)))


def _weighted(groups: dict[str, Any], rng: random.Random) -> list[str]:
    """The templates of one group, drawn by its weight."""
    return list(rng.choices(list(groups.values()), [group["weight"] for group in groups.values()])[0]["templates"])


class BuiltInPrompts:
    """An endless series of chat, writing, maths and coding prompts, with few repeats."""

    def __init__(self, seed: int, invented: float = 0.0) -> None:
        """`invented` is the share of prompts that the model finishes itself."""
        self._seed, self._invented = seed, invented
        self._templates = _read("tasks.yaml")
        self._slots: dict[str, list[str]] = _read("subjects.yaml")["slots"] | self._templates["slots"]
        self._random = random.Random(seed)
        self._openings: list[Conversation] = []
        self._asked: set[str] = set()
        self.name = f"built-in {_digest([self._templates, self._slots])}"
        stems = _read("stems.yaml")
        if invented:
            self.name += f", {invented:g} invented from {_digest(stems)}"
        self._stems, self._slots = stems["stems"], self._slots | stems["slots"]
        self.usual_count = _USUAL_COUNT

    def is_sampled(self, index: int) -> bool:
        return index % _SAMPLED_EVERY == _SAMPLED_EVERY - 1

    def opening(self, index: int) -> Conversation:
        while len(self._openings) <= index:
            self._openings.append(self._draw_opening())
        return self._openings[index]

    def stem(self, index: int) -> str | None:
        rng = random.Random(f"{self._seed}/{index}/stem")
        return self._fill(_weighted(self._stems, rng), rng) if rng.random() < self._invented else None

    def follow_up(self, index: int, answer: str, asked: Conversation | None = None) -> Conversation | None:
        rng = random.Random(f"{self._seed}/{index}")
        if rng.random() >= _FOLLOW_UP_SHARE or not answer.strip():
            return None
        if rng.random() < 0.5:
            reply = self._fill(self._templates["replies"], rng)
            return [*(asked or self.opening(index)), message("assistant", answer), message("user", reply)]
        return [message("user", self._fill(self._templates["passages"], rng).replace("$passage", answer))]

    def _draw_opening(self) -> Conversation:
        rng = self._random
        templates = _weighted(self._templates["tasks"], rng)
        for _ in range(10):  # a repeated prompt would only repeat its answer
            text = self._fill(templates, rng).strip()
            if text not in self._asked:
                break
        self._asked.add(text)
        if rng.random() < _SYSTEM_PROMPT_SHARE:
            return [message("system", self._fill(self._slots["system"], rng)), message("user", text)]
        return [message("user", text)]

    def _fill(self, templates: Sequence[str], rng: random.Random) -> str:
        """Pick a template and fill its slots and choices."""
        remembered: dict[str, str] = {}

        def draw(match: re.Match[str]) -> str:
            repeat, slot = match.groups()
            if slot == "passage":
                return match[0]
            if slot in _NUMBERS:
                return str(rng.randint(*_NUMBERS[slot]))
            value = self._fill(self._slots[slot], rng)
            return remembered.setdefault(slot, value) if repeat else value

        text = _SLOT.sub(draw, rng.choice(templates))
        return _CHOICE.sub(lambda match: rng.choice(match[1].split("|")), text)
