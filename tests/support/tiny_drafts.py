"""Tiny EAGLE-3 and DSpark drafts in their published layouts. Both guess right some of the time."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.tiny import layer_tensors

BODY = {
    "intermediate_size": 72,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 1e-5,
    "rope_theta": 2000.0,
    "max_position_embeddings": 8192,
}
MARKOV_RANK = 48


def scale(size):
    return 1 + 0.1 * torch.randn(size)


def matrix(outputs, inputs, gain=1.0):
    return torch.randn(outputs, inputs) * gain / inputs**0.5


def read_target(model):
    config, tensors = (
        json.loads((Path(model) / "config.json").read_text()),
        load_file(Path(model) / "model.safetensors"),
    )
    embedding = tensors["model.embed_tokens.weight"].float()
    body = BODY | {key: config[key] for key in ("hidden_size", "vocab_size")}
    return body, config["num_hidden_layers"], embedding, tensors.get("lm_head.weight", embedding).float()


def reduced_vocabulary(output):
    token_ids = torch.randperm(len(output))[: len(output) * 9 // 10].sort().values
    members = torch.zeros(len(output), dtype=torch.bool).index_fill_(0, token_ids, True)
    return token_ids, {"d2t": token_ids - torch.arange(len(token_ids)), "t2d": members}


def head_norms(prefix):
    return {f"{prefix}self_attn.{name}_norm.weight": scale(BODY["head_dim"]) for name in "qk"}


def save(folder, config, tensors, dtype):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    stored = {name: t.to(dtype if t.is_floating_point() else t.dtype, copy=True) for name, t in tensors.items()}
    save_file({name: tensor.contiguous() for name, tensor in stored.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_eagle3(folder, model, layout="specforge", dtype=torch.float32, aux_count=3, **changes):
    """`layout` is specforge, speculators or deepspec. `changes` go into its config."""
    torch.manual_seed(2)
    body, layers, embedding, output = read_target(model)
    hidden, prefix = body["hidden_size"], "midlayer." if layout == "specforge" else "layers.0."
    body |= {"num_hidden_layers": 1, "model_type": "qwen3" if layout == "deepspec" else "llama"}
    tensors = layer_tensors(prefix, body, gain=0.3)
    for name in "qkv":
        key = f"{prefix}self_attn.{name}_proj.weight"
        tensors[key] = matrix(len(tensors[key]), 2 * hidden)
    tensors |= {"fc.weight": matrix(hidden, aux_count * hidden), "norm.weight": scale(hidden)}
    tensors[f"{prefix}hidden_norm.weight"] = scale(hidden)
    if layout == "deepspec":
        tensors |= head_norms(prefix) | {"embed_tokens.weight": embedding, "lm_head.weight": output}
        return save(
            folder,
            body | {"architectures": ["Qwen3Eagle3Model"], "num_target_layers": layers} | changes,
            tensors,
            dtype,
        )

    token_ids, maps = reduced_vocabulary(output)
    tensors |= maps | {"lm_head.weight": output[token_ids]}
    if layout == "specforge":
        config = body | {"architectures": ["LlamaForCausalLMEagle3"]}
    else:
        config = {"architectures": ["Eagle3Speculator"], "speculators_model_type": "eagle3"}
        config["transformer_layer_config"] = body
        tensors["embed_tokens.weight"] = embedding + 0.1 * torch.randn_like(embedding)
        if changes.get("norm_before_fc"):
            tensors["input_norm.weight"] = scale(aux_count * hidden)
        if changes.get("fc_norm"):
            tensors |= {f"fc_norm.{index}.weight": scale(hidden) for index in range(aux_count)}
    return save(folder, config | {"draft_vocab_size": len(token_ids)} | changes, tensors, dtype)


def write_dspark(folder, model, layout="deepspec", dtype=torch.float32, **changes):
    """`layout` is deepspec or speculators. It reads the embedding, and the outputs of the first and the last layer."""
    torch.manual_seed(3)
    body, layers, embedding, output = read_target(model)
    hidden, vocab = body["hidden_size"], body["vocab_size"]
    body |= {"num_hidden_layers": 2, "model_type": "qwen3", "layer_types": ["full_attention"] * 2}
    config = {"block_size": 5, "mask_token_id": 0, "markov_rank": MARKOV_RANK, "markov_head_type": "vanilla"}
    config |= {"enable_confidence_head": True, "confidence_head_with_markov": True} | changes
    tensors = {"fc.weight": matrix(hidden, 3 * hidden), "embed_tokens.weight": embedding}
    tensors |= {"hidden_norm.weight": scale(hidden), "norm.weight": scale(hidden)}
    for prefix in ("layers.0.", "layers.1."):
        tensors |= layer_tensors(prefix, body, gain=0.2) | head_norms(prefix)
    token_ids = torch.arange(vocab)
    if layout == "deepspec":
        own = {"architectures": ["Qwen3DSparkModel"], "target_layer_ids": [-1, 0, layers - 1], "num_anchors": 8}
        config = body | own | {"num_target_layers": layers} | config
    else:
        token_ids, maps = reduced_vocabulary(output)
        own = {"speculators_model_type": "dspark", "aux_hidden_state_layer_ids": [0, 1, layers]}
        config = own | {"transformer_layer_config": body, "draft_vocab_size": len(token_ids)} | config
        tensors |= maps
    tensors["lm_head.weight"] = output[token_ids]

    if rank := config["markov_rank"]:
        tensors["markov_head.markov_w1.weight"] = 2 * embedding[:, :rank]
        tensors["markov_head.markov_w2.weight"] = output[token_ids, :rank]
        mixers = {"gated": ("gate_proj", rank, hidden + rank), "rnn": ("joint_proj", 3 * rank, 2 * rank + hidden)}
        if config["markov_head_type"] in mixers:
            name, outputs, inputs = mixers[config["markov_head_type"]]
            tensors[f"markov_head.{name}.weight"] = matrix(outputs, inputs)
            tensors[f"markov_head.{name}.bias"] = 0.3 * torch.randn(outputs)
    if config["enable_confidence_head"]:
        tensors["confidence_head.proj.weight"] = matrix(1, hidden + rank * config["confidence_head_with_markov"])
        tensors["confidence_head.proj.bias"] = torch.tensor([0.4])
    return save(folder, config, tensors, dtype)
