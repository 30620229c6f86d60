"""Tiny checkpoints with random weights, saved as real ones are."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from twostroke.engine.models.weights import fingerprint

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\n' + m['content'] + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 259,
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "torch_dtype": "float32",
}


def write_tokenizer(folder):
    """One token for each byte, after three special ones."""
    vocab = {token: i for i, token in enumerate(SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": SPECIAL[2], "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def layer_tensors(prefix, config, gain):
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    size = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries, kv = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    shapes = {
        "self_attn.q_proj": (queries, hidden, 1),
        "self_attn.k_proj": (kv, hidden, 1),
        "self_attn.v_proj": (kv, hidden, 1),
        "self_attn.o_proj": (hidden, queries, gain),
        "mlp.gate_proj": (inner, hidden, 1),
        "mlp.up_proj": (inner, hidden, 1),
        "mlp.down_proj": (hidden, inner, gain),
    }
    tensors = {name: torch.randn(n, k) * scale / k**0.5 for name, (n, k, scale) in shapes.items()}
    tensors |= {name: 1 + 0.1 * torch.randn(hidden) for name in ("input_layernorm", "post_attention_layernorm")}
    return {f"{prefix}{name}.weight": tensor for name, tensor in tensors.items()}


def write_model(folder, seed=0, **changes):
    """A Llama whose next token depends mostly on the last one, so that a head can guess it about half the time."""
    folder, config = Path(folder), CONFIG | changes
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(seed)
    vocab, hidden = config["vocab_size"], config["hidden_size"]
    tensors = {"model.embed_tokens.weight": torch.randn(vocab, hidden), "model.norm.weight": torch.ones(hidden)}
    if not config["tie_word_embeddings"]:
        tensors["lm_head.weight"] = torch.randn(vocab, hidden) * 2 / hidden**0.5
    for index in range(config["num_hidden_layers"]):
        tensors |= layer_tensors(f"model.layers.{index}.", config, gain=0.3)
    dtype = getattr(torch, config["torch_dtype"])
    save_file({name: t.to(dtype) for name, t in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    return folder


def write_head(folder, model, seed=1, useless=False, version=2):
    """An MTP head for `model`. It mostly passes the embedding on, so some drafts are accepted, unless `useless`."""
    folder, target = Path(folder), json.loads((Path(model) / "config.json").read_text())
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(seed)
    hidden, vocab = target["hidden_size"], target["vocab_size"]
    projection = torch.randn(hidden, 2 * hidden) / (2 * hidden) ** 0.5
    tensors = layer_tensors("", target, gain=0.1)
    tensors["eh_proj.weight"] = projection if useless else torch.eye(hidden, 2 * hidden) + 0.1 * projection
    tensors |= {f"{name}.weight": 1 + 0.05 * torch.randn(hidden) for name in ("enorm", "hnorm", "shared_head.norm")}
    tensors = {name: tensor.bfloat16() for name, tensor in tensors.items()}
    tensors["draft_token_ids"] = torch.randperm(vocab)[: min(vocab * 9 // 10, 8192)].sort().values.int()
    if version >= 2:
        tensors["recall.gate.weight"] = (0.1 * torch.randn(9, hidden) / hidden**0.5).bfloat16()
        tensors["recall.bias"] = torch.linspace(0.1, 1, 9).bfloat16()
    save_file(tensors, folder / "model.safetensors")
    config = {
        "format": "twostroke-draft",
        "version": version,
        "kind": "mtp",
        "target": {"name": Path(model).name, "fingerprint": fingerprint(Path(model))},
        "intermediate_size": target["intermediate_size"],
        "draft_vocab_size": len(tensors["draft_token_ids"]),
    } | ({"recall": True} if version >= 2 else {})
    (folder / "config.json").write_text(json.dumps(config))
    return folder
