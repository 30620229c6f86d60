"""Decides on the fields of a body that its schema lacks."""

import difflib
import re
from typing import Any

from pydantic import BaseModel

from twostroke.router.api import limits
from twostroke.router.api.errors import ApiError, invalid

# Other servers act on these, so ignoring one would give a wrong answer.
_NEUTRAL_WHEN_EMPTY = (
    "allowed_token_ids", "audio", "bad_words", "chat_template", "container", "documents", "dry_multiplier",
    "early_stopping", "echo", "functions", "grammar", "guided_grammar", "guided_whitespace_pattern", "json_schema",
    "logits_processors", "logprobs", "lora_path", "mcp_servers", "mirostat", "moderation", "no_repeat_ngram_size",
    "prompt_embeds", "regex", "return_tokens_as_token_ids", "structural_tag", "suffix", "tools", "top_a",
    "top_logprobs", "truncate_prompt_tokens", "use_beam_search", "web_search_options", "xtc_probability",
)  # fmt: skip
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(_NEUTRAL_WHEN_EMPTY, (False, "", [], {})),
    **dict.fromkeys(("length_penalty", "num_beams", "repeat_penalty", "tfs_z", "typical_p"), (1,)),
    "function_call": ("none", "auto"),
    "include_reasoning": (True,),
    "modalities": (["text"], []),
    "prompt_logprobs": (),
    "tool_choice": ("none", "auto"),
}

# Hints and labels, which don't change an answer.
_HARMLESS = (
    "cache_control", "cache_prompt", "metadata", "prediction", "priority", "prompt_cache_key", "prompt_cache_options",
    "prompt_cache_retention", "request_id", "safety_identifier", "service_tier", "store", "user", "verbosity",
)  # fmt: skip


def check_other_fields(schema: type[BaseModel], body: dict[str, Any]) -> list[str]:
    """Refuse what is unsupported or looks like a typing mistake, and return the names of the unknown rest."""
    known = schema.model_fields
    others = [name for name, value in body.items() if name not in known and name not in _HARMLESS and value is not None]
    if len(others) > limits.UNKNOWN_FIELDS:
        raise ApiError(f"the body has more than {limits.UNKNOWN_FIELDS} unknown fields", code="unknown_parameter")
    unknown = []
    for name in others:
        if name in _NEUTRAL_VALUES:
            if body[name] not in _NEUTRAL_VALUES[name]:
                raise invalid(name, "not supported on this route; leave it out", "unsupported_parameter")
            continue
        plain = re.sub(r"[^\w.-]", "?", name[:64], flags=re.ASCII)  # it goes into a header and a log
        meant = difflib.get_close_matches(plain.lower(), known, n=1, cutoff=0.83)
        if meant and meant[0] not in body:
            raise invalid(name, f"unknown parameter; did you mean {meant[0]}?", "unknown_parameter")
        unknown.append(plain)
    return unknown
