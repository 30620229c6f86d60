version: 1
model: model
prefill: 0
threads: 1
prefix-cache-tokens: 0
draft: head-v2
draft-length: 3
concurrency: [1, 2]
bench: {workload: prompts.txt, output_len: 12, num_prompts: 4, warmup: 0, goodput: "ttft:60000"}
arms:
  - {name: forced, acceptance: 2.5, concurrency: 1}
  - {name: real, accuracy: questions.jsonl}
