"""The shapes of real models, cut to a layer or two, and steps such as a busy server makes."""

from twostroke.engine.runner.plan import Plan, PlanEntry

COMMON = {"torch_dtype": "bfloat16", "max_position_embeddings": 8192, "rms_norm_eps": 1e-6, "eos_token_id": 2}
DEEPSEEK_V3 = COMMON | {
    "architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "vocab_size": 129280, "hidden_size": 7168,
    "intermediate_size": 18432, "moe_intermediate_size": 2048, "num_hidden_layers": 1, "first_k_dense_replace": 0,
    "num_nextn_predict_layers": 1, "num_attention_heads": 128, "num_key_value_heads": 128, "q_lora_rank": 1536,
    "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "n_routed_experts": 256,
    "n_shared_experts": 1, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "norm_topk_prob": True,
    "routed_scaling_factor": 2.5, "rope_theta": 10000,
}  # fmt: skip
QWEN3_MOE = COMMON | {
    "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048,
    "intermediate_size": 6144, "moe_intermediate_size": 768, "num_hidden_layers": 1, "num_attention_heads": 32,
    "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True,
    "rope_theta": 1000000,
}  # fmt: skip
QWEN3_5 = COMMON | {
    "architectures": ["Qwen3_5MoeForCausalLM"], "model_type": "qwen3_5_moe_text", "vocab_size": 248320,
    "hidden_size": 4096, "moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024, "num_experts": 16,
    "num_experts_per_tok": 10, "num_hidden_layers": 2, "full_attention_interval": 2, "num_attention_heads": 32,
    "num_key_value_heads": 2, "linear_num_value_heads": 64,
}  # fmt: skip
DEEPSEEK_V4 = COMMON | {
    "model_type": "deepseek_v4", "num_hidden_layers": 2, "compress_ratios": [4, 128], "num_hash_layers": 1,
    "n_routed_experts": 8,
}  # fmt: skip
DSPARK = {
    "dspark_block_size": 5,
    "dspark_noise_token_id": 9,
    "dspark_target_layer_ids": [0, 1],
    "compress_ratios": [4, 128, 0],
}
GLM_5 = COMMON | {
    "model_type": "glm_moe_dsa", "num_hidden_layers": 2, "indexer_types": ["full", "shared"],
    "index_share_for_mtp_iteration": True, "first_k_dense_replace": 1, "n_routed_experts": 8,
}  # fmt: skip
GEMMA_4 = COMMON | {
    "model_type": "gemma4_text", "num_hidden_layers": 2, "final_logit_softcapping": 30.0, "enable_moe_block": True,
    "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 704, "sliding_window": 1024,
}  # fmt: skip
MINIMAX_M3 = COMMON | {
    "model_type": "minimax_m3", "num_hidden_layers": 1, "layer_types": ["indexed_attention"], "num_local_experts": 8,
}  # fmt: skip
GPT_OSS = COMMON | {"model_type": "gpt_oss", "num_hidden_layers": 2, "num_local_experts": 8}


def random_plans(draw, limits, count):
    """Decoding with ragged drafts, now and then beside prompt chunks."""
    for _ in range(count):
        requests = min(int(limits.slots ** draw.random()), limits.rows // (2 * limits.drafts + 2))
        depth = draw.randint(0, limits.drafts)
        entries = [PlanEntry(slot, 1, draw.choice([depth, draw.randint(0, depth)])) for slot in range(requests)]
        drafting = [entry.slot for entry in entries if entry.drafts]
        for slot in range(requests, min(requests + draw.choice([0, 0, 1, 2]), limits.slots)):
            entries.append(PlanEntry(slot, int((limits.rows // 4) ** draw.random()), sample=draw.random() < 0.5))
        yield Plan(entries, drafting, max(entry.drafts for entry in entries))
