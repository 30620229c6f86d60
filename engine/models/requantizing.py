"""Which format `--quantize` gives each matrix."""

from twostroke.kernels.quantized import BITS, QuantizedWeight, Weight

# By the end of a matrix's name; joined matrices go by their first. The rest, above all gate and up, have 4 bits.
# In SmolLM2-1.7B, rounding a weight of the output layer or of q, k and v costs 7 to 11 times as much as one of those.
MORE_BITS = {
    "lm_head": "int6",
    "q_proj": "int6",
    "o_proj": "int5",
    "down_proj": "int5",
    # Gated DeltaNet's take the place of attention's, and are many more.
    "in_proj_z": "int5",
    "out_proj": "int5",
    # MLA's are a small part of their models, and every head's keys and values come through them.
    "kv_a_proj_with_mqa": "int6",
    "q_a_proj": "int6",
    "q_b_proj": "int6",
    "kv_b_proj keys": "int6",
    "kv_b_proj values": "int6",
    **dict.fromkeys(("wq_a", "wq_b", "wk", "wkv", "wo_a", "wo_b"), "int6"),  # likewise indexers', and DeepSeek-V4's
}


def format_for(quantize: str | None, name: str, weight: Weight) -> str | None:
    """None keeps the weight as it is stored."""
    if quantize is None or (isinstance(weight, QuantizedWeight) and BITS[weight.format] < 8):
        return None
    ending = name.rpartition(".")[2]
    if quantize == "fp8":  # for the same bytes, int8 gives the logits a quarter of the error, and exact inputs
        return None if isinstance(weight, QuantizedWeight) else "int8" if ending == "lm_head" else "e4m3"
    return "int8" if quantize == "int8" else MORE_BITS.get(ending, "int4")
