# DeepSeek-V4-Pro on two nodes of 8 GPUs with 288 GB each: one prefill worker, one decode worker, DSpark and a KV store,
# under recorded coding agents. It has only run in miniature, on CPUs. See docs/recipes.md.
#
#     twostroke sweep deploy/recipes/deepseek-v4-pro.yaml --check --gpu-memory 288GB
#     sbatch --nodes=2 --gpus-per-node=8 --cpus-per-task=64 --mem=256G deploy/slurm/sweep.sbatch deploy/recipes/deepseek-v4-pro.yaml
#
# It needs `traces`, a folder of AgentX traces, and `gsm8k.jsonl`, beside this file or where it is run.
version: 1
model: deepseek-ai/DeepSeek-V4-Pro-0813
slurm: true
workers_per_node: 1
start_timeout: 7200
max_model_len: 1M
kv_dtype: fp8
kv_store: kv-store # a folder that both nodes see, or redis://HOST:PORT without the next line
kv_store_bytes: 1500GB

draft: dspark
acceptance: golden # for benchmarks only: the text is not the model's
golden_model: deepseek-v4-pro-0813
thinking: "on"

prompts_per_stream: 10 # enough conversations to fill the hour
bench:
  workload: traces
  duration: 3600
  timeout: 3600
  temperature: 1.0
  extra_body: {chat_template_kwargs: {thinking: true}}

arms:
  - name: TP4 to TP4, length 6
    concurrency: [4]
    prefill_tp: 4
    decode_tp: 4
    draft_length: 6
    max_running: 8
  - name: TP4 to TP8, length 6
    concurrency: [16]
    prefill_tp: 4
    decode_tp: 8
    draft_length: 6
    max_running: 32
  - name: TP4 to TP8, length 3
    concurrency: [32, 48]
    prefill_tp: 4
    decode_tp: 8
    draft_length: 3
    max_running: 64
    gpu_memory_fraction: 0.95 # a TP4 rank holds the window of every running request
  - name: DP attention, length 3
    concurrency: [128, 192, 256]
    prefill_tp: 8
    decode_tp: 8
    dp_attention: true
    prefill_expert_parallel: true
    draft_length: 3
    max_running: 512
    accuracy: gsm8k.jsonl # always checked with real acceptance
    accuracy_max_tokens: 8192
