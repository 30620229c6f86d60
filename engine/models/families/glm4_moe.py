"""GLM-4.5 and its successors: half of each head is rotated, and the experts and MTP layer are DeepSeek's."""

from dataclasses import replace

from twostroke.engine.models.config import Config
from twostroke.engine.models.families import deepseek_v3, llama
from twostroke.engine.models.spec import Architecture


def describe(config: Config) -> Architecture:
    config = config.with_defaults(partial_rotary_factor=0.5, rms_norm_eps=1e-5, first_k_dense_replace=1)
    attention = replace(llama.attention(config), out_bias=False, qk_norm=config.switch("use_qk_norm"))
    return deepseek_v3.with_experts(config, attention)
