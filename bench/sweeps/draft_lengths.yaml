# The planner against fixed draft lengths. Without a prefix cache these arms share one cluster and take turns on it.
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
prefix_cache_tokens: 0
concurrency: [1, 4, 16, 32]
prompts_per_stream: 2
rounds: 3
bench: {workload: mixed, output_len: 96, ignore_eos: true, warmup: 1}
arms:
  - {name: auto}
  - {name: K=0, bench: {extra_body: {draft_length: 0}}}
  - {name: K=1, bench: {extra_body: {draft_length: 1}}}
  - {name: K=2, bench: {extra_body: {draft_length: 2}}}
  - {name: K=3, bench: {extra_body: {draft_length: 3}}}
  - {name: K=5, bench: {extra_body: {draft_length: 5}}}
