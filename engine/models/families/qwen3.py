"""Qwen3: each head's queries and keys are normalised."""

from dataclasses import replace

from twostroke.engine.models.config import Config
from twostroke.engine.models.families import llama, qwen2
from twostroke.engine.models.spec import Architecture


def describe(config: Config) -> Architecture:
    return qwen2.dense(config, replace(llama.attention(config.with_defaults(head_dim=128)), qk_norm=True))
