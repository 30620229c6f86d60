"""From the names that a family's tensors are published or saved with, to those that the shared layers ask for."""

import re
from collections.abc import Callable

from twostroke.checkpoint.wrappers import text_name

# What torch.compile, FSDP, activation checkpointing, DDP, PEFT and TRL add to a name when their wrapper is saved.
_WRAPPERS = re.compile(
    r"^((_orig_mod|_fsdp_wrapped_module|module|base_model\.model|pretrained_model)\.)+"
    r"|\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_layer)\."
)
_NUMBERED = {r"\.w1\.": ".gate_proj.", r"\.w2\.": ".down_proj.", r"\.w3\.": ".up_proj."}
# transformers' own names for DeepSeek-V4's, which it undoes only in part when it saves
_V4_IN_TRANSFORMERS = {
    r"\.self_attn\.": ".attn.",
    r"\.compressor\.indexer\.(?:scorer\.)?(q_b_proj|weights_proj)": r".indexer.\1",
    r"\.compressor\.indexer\.": ".indexer.compressor.",
    r"compressor\.kv_norm": "compressor.norm",
    r"compressor\.gate_proj": "compressor.wgate",
    r"\.attn\.norm\.": ".attn.kv_norm.",
    r"\.([qo]_[ab]|kv)_proj\.": r".w\1.",
    r"\.q_a_norm\.": ".q_norm.",
    r"\.position_bias$": ".ape",
    r"\.sinks$": ".attn_sink",
    r"\.(attn|ffn)_hc\.": r".hc_\1_",
    r"hc_head\.hc_": "hc_head_",
}
_V4 = {
    r"^(model\.)?embed\.": "model.embed_tokens.",
    r"^head\.": "lm_head.",
    r"^(?=layers\.|norm\.|hc_head|embed_tokens\.)": "model.",
    r"\.emb\.tok_emb\.": ".embed_tokens.",
    r"\.attn_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.ffn\.": ".mlp.",
    r"\.gate\.bias$": ".gate.e_score_correction_bias",
}
_MINIMAX = _NUMBERED | {r"\.block_sparse_moe\.": ".mlp.", r"\.mlp\.e_score": ".mlp.gate.e_score"}
_RENAMES = {
    "deepseek_v4": _V4_IN_TRANSFORMERS | _V4 | _NUMBERED,
    "minimax_m2": _MINIMAX,
    "minimax_m3_vl_text": _MINIMAX | {r"\.index_([qk])_": r".indexer.\1_"},
    "gpt_oss": {r"\.router\.": ".gate."},
    "gemma4_text": {r"\.router\.(proj\.)?": ".mlp.gate.", r"(?<=\d)\.experts\.": ".mlp.experts."},
}


def renamer(family: str) -> Callable[[str], str | None]:
    """It gives None for a tensor that text doesn't go through."""
    rules = [(re.compile(pattern), new) for pattern, new in _RENAMES.get(family, {}).items()]

    def rename(stored: str) -> str | None:
        name = text_name(_WRAPPERS.sub("", stored))
        for pattern, new in rules:
            name = name and pattern.sub(new, name)
        return name

    return rename
