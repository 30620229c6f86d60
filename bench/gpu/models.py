"""The models that the GPU benchmark runs, and what they must cost at the least."""

from dataclasses import dataclass, field
from typing import Any

LLAMA_3_8B: dict[str, Any] = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "torch_dtype": "bfloat16",
}
_COMMON = {"torch_dtype": "bfloat16", "max_position_embeddings": 8192, "rms_norm_eps": 1e-6, "eos_token_id": 2}
# One layer of each kind of attention, at the sizes of DeepSeek-V4-Flash.
DEEPSEEK_V4: dict[str, Any] = _COMMON | {
    "model_type": "deepseek_v4", "vocab_size": 129_280, "hidden_size": 4096, "num_attention_heads": 64,
    "num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "num_hash_layers": 0, "num_nextn_predict_layers": 0,
    "n_routed_experts": 256, "num_experts_per_tok": 6, "moe_intermediate_size": 2048,
}  # fmt: skip
# Three layers of Gated DeltaNet and one of attention, at the sizes of Qwen3.5-35B-A3B.
QWEN3_5: dict[str, Any] = _COMMON | {
    "model_type": "qwen3_5_moe_text", "vocab_size": 248_320, "hidden_size": 2048, "num_attention_heads": 16,
    "num_key_value_heads": 2, "head_dim": 256, "num_hidden_layers": 4, "full_attention_interval": 4,
    "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
}  # fmt: skip


def expert_values(config: dict[str, Any], rows: int) -> float:
    """The weights of the routed experts that a step can be expected to read, if its rows pick at random."""
    experts = config.get("n_routed_experts") or config["num_experts"]
    picked = experts * (1 - (1 - config["num_experts_per_tok"] / experts) ** rows)
    return config["num_hidden_layers"] * picked * 3 * config["hidden_size"] * config["moe_intermediate_size"]


@dataclass(frozen=True)
class Sizes:
    """Counted from a Llama's config. The embedding is left out, since a token reads one row of it."""

    layers: int
    queries: int
    kv: int
    head: int
    layer_weights: int
    output_weights: int

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Sizes":
        hidden, queries, kv = config["hidden_size"], config["num_attention_heads"], config["num_key_value_heads"]
        head = hidden // queries
        layer = hidden * (2 * (queries + kv) * head + 3 * config["intermediate_size"])
        return cls(config["num_hidden_layers"], queries, kv, head, layer, hidden * config["vocab_size"])

    def step_values(self, requests: int, context: float) -> float:
        """Values that one step of decoding must read: every weight once, and each request's KV."""
        kv = requests * context * self.layers * 2 * self.kv * self.head
        return self.layers * self.layer_weights + self.output_weights + kv

    def prompt_flops(self, tokens: int) -> float:
        """With causal attention, and logits for the last token alone."""
        attention = 2 * self.queries * self.head * tokens * (tokens + 1)
        return self.layers * (2 * self.layer_weights * tokens + attention) + 2 * self.output_weights


@dataclass(frozen=True)
class Workload:
    config: dict[str, Any] = field(default_factory=lambda: LLAMA_3_8B | {"max_position_embeddings": 32_768})
    families: dict[str, dict[str, Any]] = field(
        default_factory=lambda: {"deepseek-v4": DEEPSEEK_V4, "qwen3.5": QWEN3_5}
    )
    batches: tuple[int, ...] = (1, 16, 128)
    prompt: int = 512  # tokens of each request that decodes
    output: int = 256  # tokens of each that are timed
    settling: int = 12  # steps before the clock starts
    long_prompt: int = 4096
    long_context: int = 32_000
    beside_long: int = 100  # short requests
    drafts: int = 3
    acceptance: float = 3.01
    runs: int = 3
    flushing_bytes: int = 2**30  # far more than any cache holds
