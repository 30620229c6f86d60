"""Conversations as the model's tokens, and back, for tools that run an engine with no cluster around it."""

import functools

import jinja2

from twostroke.checkpoint.config import Checkpoint
from twostroke.text.chat_template import ChatTemplate
from twostroke.text.templates import shipped_templates
from twostroke.text.tokenizer import load_spec


class PromptEncoder:
    def __init__(self, checkpoint: Checkpoint) -> None:
        spec = load_spec(checkpoint.folder)
        self._tokenizer = spec.build()
        source = (spec.chat_templates or shipped_templates(checkpoint.config)).get("default")
        self._template = ChatTemplate(source, spec.special_tokens, str(checkpoint.folder)) if source else None

    def encode(self, conversation: list[dict[str, str]]) -> list[int]:
        """A model with no chat template continues the bare text."""
        if self._template is None:
            return list(self._tokenizer.encode("\n\n".join(turn["content"] for turn in conversation)).ids)
        text = self._template.render({"messages": conversation, "add_generation_prompt": True})
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def encode_unfinished(self, stem: str) -> list[int] | None:
        """A conversation that breaks off in the user's first turn, after `stem`. None if the template can't do that."""
        if self._template is None:
            return self.encode([{"role": "user", "content": stem}])
        mark = "\N{OBJECT REPLACEMENT CHARACTER}"
        messages = [{"role": "user", "content": stem + mark}]
        try:
            text = self._template.render({"messages": messages, "add_generation_prompt": True})
        except jinja2.TemplateError:
            return None
        before, found, _ = text.partition(mark)
        return list(self._tokenizer.encode(before, add_special_tokens=False).ids) if found else None

    @functools.cached_property
    def question_ends(self) -> tuple[int, ...]:
        """The tokens of a question mark and of a line's end."""
        encoded = (self._tokenizer.encode(f"word{end}", add_special_tokens=False).ids for end in "?\n")
        return tuple(ids[-1] for ids in encoded)

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens))
