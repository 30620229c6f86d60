version: 1
rows:
- model: pinned
  draft: head-v1
  thinking: false
  lengths: {1: 1.69, 2: 2.15, 3: 2.54}
  temperature: 0.0
  workload: prompts.txt, 16 prompts
  output_len: 32
  source: twostroke golden collect
- model: pinned
  draft: head-v2
  thinking: false
  lengths: {1: 1.68, 2: 2.12, 3: 2.5}
  temperature: 0.0
  workload: prompts.txt, 16 prompts
  output_len: 32
  source: twostroke golden collect
