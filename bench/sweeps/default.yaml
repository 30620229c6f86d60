# twostroke sweep bench/sweeps/default.yaml
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
concurrency: [1, 2, 4, 8, 16, 32]
prompts_per_stream: 3
bench:
  workload: mixed
  output_len: 128
arms:
  - name: no draft
    draft: none
  - name: draft length 3
    draft_length: 3
  - name: auto
    draft_length: auto
  - name: auto, no prefill worker
    draft_length: auto
    prefill: 0
