"""Writes a Llama checkpoint's weights as GGUF. It runs in llama.cpp's environment, not in ours.

The file has no vocabulary: `llama_server.py` uses the checkpoint's own tokenizer, so all peers see the same ids.

usage: to_gguf.py MODEL_FOLDER F16|BF16|Q8_0 OUT
"""

import json
import sys
from pathlib import Path
from typing import Any

import gguf  # type: ignore[import-not-found]
import numpy as np
from safetensors import safe_open


def interleave_rotary_halves(weight: np.ndarray, head_dim: int) -> np.ndarray:
    """transformers rotates element i of a head with i + head_dim / 2, and llama.cpp with its neighbour."""
    head, offset = np.divmod(np.arange(len(weight)), head_dim)
    return weight[head * head_dim + offset // 2 + offset % 2 * (head_dim // 2)]


def metadata(config: dict[str, Any]) -> dict[str, int | float]:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if config.get("model_type") != "llama" or rope.get("rope_type", rope.get("type", "default")) != "default":
        raise SystemExit("only Llama checkpoints without rope scaling can be converted")
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    return {
        "vocab_size": config["vocab_size"],
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config.get("num_key_value_heads", config["num_attention_heads"]),
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": float(config["rms_norm_eps"]),
        "rope.dimension_count": head_dim,
        "rope.freq_base": float(rope.get("rope_theta") or config.get("rope_theta", 10_000)),
    }


def convert(folder: Path, precision: str, out: Path) -> None:
    described = metadata(json.loads((folder / "config.json").read_text()))
    partial = out.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, "llama")
    writer.add_tokenizer_model("no_vocab")
    for key, value in described.items():
        (writer.add_float32 if isinstance(value, float) else writer.add_uint32)(f"llama.{key}", value)

    renamed = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, described["block_count"])
    for shard in sorted(folder.glob("model*.safetensors")):
        with safe_open(shard, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118
                weight = tensors.get_tensor(name).float().numpy()
                if ".q_proj." in name or ".k_proj." in name:
                    weight = interleave_rotary_halves(weight, int(described["rope.dimension_count"]))
                kind = gguf.GGMLQuantizationType[precision if weight.ndim == 2 else "F32"]
                stem, _, suffix = name.rpartition(".")
                writer.add_tensor(f"{renamed[stem]}.{suffix}", gguf.quantize(weight, kind), raw_dtype=kind)
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    partial.replace(out)


if __name__ == "__main__":
    convert(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
