"""The prefill worker: it computes prompts, and sends their KV cache on."""
