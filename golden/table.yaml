# Acceptance length (tokens emitted per verification) by draft length.
# Rows whose source is InferenceX carry figures published in golden_al_distribution/ of
# SemiAnalysisAI/InferenceX (Apache-2.0), measured there with vLLM on B300 GPUs.
version: 1
rows:
- model: deepseek-v4-pro-0813
  draft: dspark
  thinking: true
  lengths: {1: 1.84, 2: 2.51, 3: 3.01, 4: 3.36, 5: 3.61, 6: 3.77, 7: 3.73, 8: 3.47}
  temperature: 1.0
  workload: SPEED-Bench coding
  output_len: 4096
  source: InferenceX, https://github.com/SemiAnalysisAI/InferenceX/actions/runs/31742838308
- model: deepseek-v4-pro
  draft: mtp
  thinking: true
  lengths: {1: 1.79, 2: 2.27, 3: 2.49, 4: 2.54, 5: 2.55, 6: 2.55, 7: 2.54, 8: 2.58}
  temperature: 1.0
  workload: SPEED-Bench coding
  output_len: 4096
  source: InferenceX, https://github.com/SemiAnalysisAI/InferenceX/actions/runs/27180633016
- model: deepseek-v4-pro
  draft: mtp
  thinking: false
  lengths: {1: 1.92, 2: 2.61, 3: 2.97, 4: 3.0, 5: 3.1, 6: 3.16, 7: 3.0, 8: 3.11}
  temperature: 1.0
  workload: SPEED-Bench coding
  output_len: 4096
  source: InferenceX, https://github.com/SemiAnalysisAI/InferenceX/actions/runs/27180633016
- model: glm-5.2-fp8
  draft: mtp
  thinking: true
  lengths: {1: 1.84, 2: 2.5, 3: 2.99, 4: 3.33, 5: 3.61, 6: 3.78, 7: 3.91, 8: 4.06}
  temperature: 1.0
  top_p: 0.95
  workload: SPEED-Bench coding
  output_len: 4096
  source: InferenceX, https://github.com/SemiAnalysisAI/InferenceX/actions/runs/28058352479
- model: kimi-k2.5-nvfp4
  draft: eagle3
  thinking: true
  lengths: {1: 1.83, 2: 2.43, 3: 2.88, 4: 3.24, 5: 3.46, 6: 3.62, 7: 3.71, 8: 3.77}
  temperature: 1.0
  top_p: 0.95
  workload: SPEED-Bench coding
  output_len: 4096
  source: InferenceX, https://github.com/SemiAnalysisAI/InferenceX/actions/runs/28122195822
- model: kimi-k2.5-nvfp4
  draft: eagle3
  thinking: false
  lengths: {1: 1.8, 2: 2.33, 3: 2.75, 4: 3.06, 5: 3.25, 6: 3.43, 7: 3.46, 8: 3.51}
  temperature: 0.6
  top_p: 0.95
  workload: SPEED-Bench coding
  output_len: 4096
  source: InferenceX, https://github.com/SemiAnalysisAI/InferenceX/actions/runs/28122195822
- model: kimi-k3
  draft: dspark
  thinking: true
  lengths: {1: 1.84, 2: 2.45, 3: 2.87, 4: 3.22, 5: 3.44, 6: 3.54, 7: 3.78, 8: 3.88}
  temperature: 1.0
  top_p: 0.95
  workload: SPEED-Bench coding
  output_len: 4096
  source: InferenceX, https://github.com/SemiAnalysisAI/InferenceX/actions/runs/30304797750
- model: kimi-k3
  draft: dspark-block
  thinking: true
  lengths: {1: 1.85, 2: 2.51, 3: 3.0, 4: 3.36, 5: 3.62, 6: 3.75, 7: 3.84, 8: 4.0}
  temperature: 1.0
  top_p: 0.95
  workload: SPEED-Bench coding
  output_len: 4096
  source: InferenceX, https://github.com/SemiAnalysisAI/InferenceX/actions/runs/30316471205
- model: minimax-m3
  draft: eagle3
  thinking: true
  lengths: {1: 1.78, 2: 2.38, 3: 2.83, 4: 3.11, 5: 3.35, 6: 3.45, 7: 3.53, 8: 3.74}
  temperature: 1.0
  top_p: 0.95
  top_k: 40
  workload: SPEED-Bench coding
  output_len: 4096
  source: InferenceX, https://github.com/SemiAnalysisAI/InferenceX/actions/runs/28061204145
- model: minimax-m3
  draft: eagle3
  thinking: false
  lengths: {1: 1.84, 2: 2.52, 3: 2.93, 4: 3.41, 5: 3.59, 6: 3.57, 7: 3.85, 8: 4.06}
  temperature: 1.0
  top_p: 0.95
  top_k: 40
  workload: SPEED-Bench coding
  output_len: 4096
  source: InferenceX, https://github.com/SemiAnalysisAI/InferenceX/actions/runs/28061204145
- model: minimax-m3
  draft: eagle3-gqa
  thinking: true
  lengths: {1: 1.79, 2: 2.39, 3: 2.78, 4: 3.02, 5: 3.21, 6: 3.3, 7: 3.52, 8: 3.51}
  temperature: 1.0
  top_p: 0.95
  top_k: 40
  workload: SPEED-Bench coding
  output_len: 4096
  source: InferenceX, https://github.com/SemiAnalysisAI/InferenceX/actions/runs/29784780049
- model: minimax-m3
  draft: eagle3-gqa
  thinking: false
  lengths: {1: 1.83, 2: 2.46, 3: 2.97, 4: 3.29, 5: 3.72, 6: 3.76, 7: 3.75, 8: 3.93}
  temperature: 1.0
  top_p: 0.95
  top_k: 40
  workload: SPEED-Bench coding
  output_len: 4096
  source: InferenceX, https://github.com/SemiAnalysisAI/InferenceX/actions/runs/29784780049
- model: qwen3.5-397b-a17b-nvfp4
  draft: mtp
  thinking: true
  lengths: {1: 1.93, 2: 2.73, 3: 3.39, 4: 3.97, 5: 4.41, 6: 4.8, 7: 5.04, 8: 5.21}
  temperature: 0.6
  top_p: 0.95
  top_k: 20
  presence_penalty: 0.0
  workload: SPEED-Bench coding
  output_len: 4096
  source: InferenceX, https://github.com/SemiAnalysisAI/InferenceX/actions/runs/27317114007
- model: qwen3.5-397b-a17b-nvfp4
  draft: mtp
  thinking: false
  lengths: {1: 1.92, 2: 2.7, 3: 3.33, 4: 3.83, 5: 4.2, 6: 4.48, 7: 4.73, 8: 4.71}
  temperature: 0.7
  top_p: 0.8
  top_k: 20
  presence_penalty: 1.5
  workload: SPEED-Bench coding
  output_len: 4096
  source: InferenceX, https://github.com/SemiAnalysisAI/InferenceX/actions/runs/27317114007
- model: smollm2-135m-instruct
  draft: mtp
  thinking: false
  lengths: {1: 1.56, 2: 1.86, 3: 2.0, 4: 2.09, 5: 2.14, 6: 2.17, 7: 2.19, 8: 2.21}
  temperature: 0.0
  workload: mixed, 64 prompts
  output_len: 128
  source: twostroke golden collect
- model: smollm2-1.7b-instruct
  draft: HuggingFaceTB/SmolLM2-135M-Instruct
  thinking: false
  lengths: {1: 1.74, 2: 2.27, 3: 2.64, 4: 2.88, 5: 3.1}
  temperature: 0.0
  workload: mixed, 24 prompts
  output_len: 128
  source: twostroke golden collect, with --quantize int4
