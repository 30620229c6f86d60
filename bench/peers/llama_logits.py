"""Writes llama.cpp's logits for the answers of some texts. It runs in llama.cpp's environment, not in ours.

usage: llama_logits.py GGUF OUT_FOLDER < [[tokens, prompt length], ...]
"""

import json
import os
import sys
from pathlib import Path

import llama_cpp as llama  # type: ignore[import-not-found]
import numpy as np


def write_logits(gguf: str, texts: list[tuple[list[int], int]], out: Path) -> None:
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(gguf.encode(), llama.llama_model_default_params())
    if not model:
        raise SystemExit(f"llama.cpp cannot load {gguf}")
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    params = llama.llama_context_default_params()
    params.n_ctx = params.n_batch = max(len(tokens) for tokens, _ in texts)
    params.n_threads = params.n_threads_batch = len(os.sched_getaffinity(0))
    context, batch = llama.llama_init_from_model(model, params), llama.llama_batch_init(params.n_batch, 0, 1)
    for number, (tokens, prompt_length) in enumerate(texts):
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        batch.n_tokens = len(tokens) - 1
        scored = range(prompt_length - 1, batch.n_tokens)
        for row, token in enumerate(tokens[:-1]):
            batch.token[row], batch.pos[row], batch.logits[row] = token, row, row in scored
            batch.seq_id[row][0], batch.n_seq_id[row] = 0, 1
        if status := llama.llama_decode(context, batch):
            raise SystemExit(f"llama_decode returned {status}")
        rows = [np.ctypeslib.as_array(llama.llama_get_logits_ith(context, row), (vocabulary,)) for row in scored]
        np.save(out / f"{number}.npy", np.stack(rows))


if __name__ == "__main__":
    write_logits(sys.argv[1], json.load(sys.stdin), Path(sys.argv[2]))
