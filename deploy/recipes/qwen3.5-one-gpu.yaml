# Qwen3.5-27B on one GPU of 80 GB, with its own MTP layer and real acceptance. It has never run on a GPU.
# See docs/recipes.md.
#
#     twostroke sweep deploy/recipes/qwen3.5-one-gpu.yaml --check --gpu-memory 80GB
#     twostroke sweep deploy/recipes/qwen3.5-one-gpu.yaml
version: 1
model: Qwen/Qwen3.5-27B
prefill: 0 # a prefill worker would need a second copy of the weights
max_model_len: 32K
max_running: 32
step_tokens: 2048 # the logits of 4,096 rows would take 4 GB

concurrency: [1, 2, 4, 8, 16, 32]
bench:
  workload: agentic
  output_len: 512

arms:
  - name: no draft
    draft: none
  - name: MTP, length 3
    draft: mtp
    draft_length: 3
  - name: MTP, by the planner
    draft: mtp
  - name: MTP, by the planner, FP8
    draft: mtp
    quantize: fp8
    kv_dtype: fp8
