"""A tiny checkpoint of each family, made and saved by transformers, so that keys and tensor names are the real ones."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from tests.support.tiny import write_tokenizer

COMMON = {
    "vocab_size": 259,
    "hidden_size": 64,
    "intermediate_size": 104,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
EXPERTS = {"moe_intermediate_size": 24, "num_experts_per_tok": 3}
GROUPED = EXPERTS | {
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
    "num_nextn_predict_layers": 1,
}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True, "num_hidden_layers": 6},
    "mistral": {"sliding_window": 21, "head_dim": 24},
    "qwen2": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 32, "rope_parameters": YARN},
    "qwen3_moe": EXPERTS | {"num_experts": 7, "norm_topk_prob": True, "mlp_only_layers": [1], "head_dim": 32},
    "glm4_moe": GROUPED | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    "deepseek_v3": GROUPED
    | {
        "num_key_value_heads": 4,
        "n_shared_experts": 2,
        "q_lora_rank": 28,
        "kv_lora_rank": 40,
        "qk_nope_head_dim": 20,
        "qk_rope_head_dim": 8,
        "v_head_dim": 12,
        "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.0},
    },
}


def randomise(tensors):
    """Sizes at which every tensor matters. As in `tiny.write_model`, the last token still says most about the next."""
    for name, tensor in tensors.items():
        if tensor.dim() == 1:
            tensor.copy_(0.1 * torch.randn_like(tensor) + ("norm" in name))
        elif "embed_tokens" in name:
            tensor.normal_(std=0.5)
        else:
            tensor.normal_(std=(0.2 if "o_proj" in name or "down_proj" in name else 1.5) / tensor.shape[-1] ** 0.5)


def write_family(folder, family, dtype=torch.float32, shard="1GB", **changes):
    """A family with MTP layers gets one too, unless num_nextn_predict_layers is 0."""
    folder, settings = Path(folder), json.loads(json.dumps(COMMON | FAMILIES[family] | changes))
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    randomise(model.state_dict())
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    write_tokenizer(folder)
    if settings.get("num_nextn_predict_layers"):
        edit_tensors(folder, lambda tensors: tensors.update(stored_mtp(model, dtype)))
    return folder


def load_oracle(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def mtp_oracle(model):
    """transformers' own MTP model, with the weights that `write_family` stores."""
    mtp = MtpModel(model, 1).float().eval()
    torch.manual_seed(1)
    tensors = mtp.layers[0].state_dict()
    randomise(tensors)
    tensors["eh_proj.weight"].mul_(0.2).add_(0.5 * torch.eye(*tensors["eh_proj.weight"].shape))
    return mtp


def stored_mtp(model, dtype):
    """That layer under DeepSeek's names, with its copies of the embedding and the output layer."""
    tensors = {"embed_tokens.weight": model.model.embed_tokens.weight, "shared_head.head.weight": model.lm_head.weight}
    for name, tensor in mtp_oracle(model).layers[0].state_dict().items():
        name = name.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm")
        if name == "mlp.experts.gate_up_proj":
            for index, (gate, up) in enumerate(expert.chunk(2) for expert in tensor):
                tensors |= {f"mlp.experts.{index}.gate_proj.weight": gate, f"mlp.experts.{index}.up_proj.weight": up}
        elif name == "mlp.experts.down_proj":
            tensors |= {f"mlp.experts.{index}.down_proj.weight": down for index, down in enumerate(tensor)}
        else:
            tensors[name] = tensor
    prefix = f"model.layers.{model.config.num_hidden_layers}."
    return {prefix + name: tensor.detach().to(dtype, copy=True) for name, tensor in tensors.items()}


def edit_tensors(folder, change):
    """Let `change` alter the dictionary of an unsharded checkpoint's tensors."""
    path = Path(folder) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, {"format": "pt"})


def edit_config(folder, *removed, **changes):
    path = Path(folder) / "config.json"
    config = {key: value for key, value in json.loads(path.read_text()).items() if key not in removed}
    path.write_text(json.dumps(config | changes))
