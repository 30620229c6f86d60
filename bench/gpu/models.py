"""The model that the GPU benchmark runs, and what it must cost at the least."""

from dataclasses import dataclass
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
    config: dict[str, Any]
    batches: tuple[int, ...] = (1, 16, 128)
    prompt: int = 512  # tokens of each request that decodes
    output: int = 256  # tokens of each that are timed
    settling: int = 12  # steps before the clock starts
    long_prompt: int = 4096
    drafts: int = 3
    acceptance: float = 3.01
    runs: int = 3
    flushing_bytes: int = 2**30  # far more than any cache holds
