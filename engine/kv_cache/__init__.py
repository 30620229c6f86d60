"""The KV cache: what layers keep, who holds which pages, and the tensors behind them."""
