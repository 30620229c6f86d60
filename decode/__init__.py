"""The decode worker: it receives prompts' KV cache, and generates with speculative drafts."""
