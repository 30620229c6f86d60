"""A thin OpenAI front over llama.cpp's C API, greedy only. It runs in llama.cpp's environment, not in ours.

llama-cpp-python's own server takes one request at a time. This one batches as llama-server does: a slot for each
request, every running token and then prompt tokens in each batch, and a slot's old prefix reused.

usage: llama_server.py MODEL_FOLDER GGUF PORT
"""

import json
import os
import queue
import sys
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import jinja2.sandbox
import llama_cpp as llama  # type: ignore[import-not-found]
import numpy as np
from tokenizers import Tokenizer

SLOTS = 16
SLOT_TOKENS = 2048
BATCH_TOKENS = 2048  # llama-server's default


@dataclass
class Completion:
    tokens: list[int]  # the prompt, then the output
    prompt_length: int
    max_tokens: int
    stream: Any
    sent_until: int  # tokens before this index have gone out as text
    finished: threading.Event = field(default_factory=threading.Event)

    def send(self, *events: Any) -> None:
        lines = (event if isinstance(event, str) else json.dumps(event) for event in events)
        self.stream.write("".join(f"data: {line}\n\n" for line in lines).encode())


class Batcher:
    def __init__(self, gguf: str, tokenizer: Tokenizer, vocabulary: int) -> None:
        self.waiting: queue.SimpleQueue[Completion] = queue.SimpleQueue()
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._running: dict[int, Completion] = {}
        self._cached: list[list[int]] = [[] for _ in range(SLOTS)]
        llama.llama_backend_init()
        model = llama.llama_model_load_from_file(gguf.encode(), llama.llama_model_default_params())
        if not model:
            raise SystemExit(f"llama.cpp cannot load {gguf}")
        params = llama.llama_context_default_params()
        params.n_ctx, params.n_seq_max, params.n_batch = SLOTS * SLOT_TOKENS, SLOTS, BATCH_TOKENS
        params.n_threads = params.n_threads_batch = len(os.sched_getaffinity(0))
        self._context = llama.llama_init_from_model(model, params)
        self._batch = llama.llama_batch_init(BATCH_TOKENS, 0, 1)

    def run(self) -> None:
        while True:
            while not self._running or (len(self._running) < SLOTS and not self.waiting.empty()):
                self._admit(self.waiting.get())
            sampled = self._fill_batch()
            if status := llama.llama_decode(self._context, self._batch):
                raise SystemExit(f"llama_decode returned {status}")
            for slot, row in sampled.items():
                logits = np.ctypeslib.as_array(llama.llama_get_logits_ith(self._context, row), (self._vocabulary,))
                self._emit(slot, int(logits.argmax()))

    def _admit(self, request: Completion) -> None:
        # The lowest free slot: llama.cpp splits a batch wherever its sequence ids have a gap.
        slot = min(set(range(SLOTS)) - self._running.keys())
        cached, shared = self._cached[slot], 0
        while shared < min(len(cached), len(request.tokens) - 1) and cached[shared] == request.tokens[shared]:
            shared += 1
        llama.llama_memory_seq_rm(llama.llama_get_memory(self._context), slot, shared, -1)
        del cached[shared:]
        self._running[slot] = request

    def _fill_batch(self) -> dict[int, int]:
        """Returns the row of logits of each slot whose next token this batch decides."""
        batch, size, sampled = self._batch, 0, {}
        in_prompt = {slot: len(self._cached[slot]) < each.prompt_length for slot, each in self._running.items()}
        for slot in sorted(self._running, key=lambda slot: (in_prompt[slot], slot)):
            cached, tokens = self._cached[slot], self._running[slot].tokens
            for token in tokens[len(cached) : len(cached) + BATCH_TOKENS - size]:
                batch.token[size], batch.pos[size] = token, len(cached)
                batch.seq_id[size][0], batch.n_seq_id[size] = slot, 1
                cached.append(token)
                batch.logits[size] = len(cached) == len(tokens)
                size += 1
            if len(cached) == len(tokens):
                sampled[slot] = size - 1
        batch.n_tokens = size
        return sampled

    def _emit(self, slot: int, token: int) -> None:
        request = self._running[slot]
        request.tokens.append(token)
        produced = len(request.tokens) - request.prompt_length
        done = produced >= request.max_tokens
        text = self._tokenizer.decode(request.tokens[request.sent_until :])
        if text.endswith("\ufffd") and not done:
            return
        request.sent_until = len(request.tokens)
        try:
            request.send({"choices": [{"delta": {"content": text}, "finish_reason": "length" if done else None}]})
            if done:
                usage = {"prompt_tokens": request.prompt_length, "completion_tokens": produced}
                request.send({"choices": [], "usage": usage}, "[DONE]")
        except OSError:
            done = True
        if done:
            self._running.pop(slot).finished.set()


def chat_template(folder: Path) -> Any:
    config = json.loads((folder / "tokenizer_config.json").read_text())
    separate = folder / "chat_template.jinja"
    source = separate.read_text() if separate.is_file() else config["chat_template"]
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(source, {name: config.get(name) for name in ("bos_token", "eos_token")})


def serve(folder: Path, gguf: str, port: int) -> None:
    tokenizer, template = Tokenizer.from_file(str(folder / "tokenizer.json")), chat_template(folder)
    batcher = Batcher(gguf, tokenizer, json.loads((folder / "config.json").read_text())["vocab_size"])

    class Handler(BaseHTTPRequestHandler):
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            self._begin(200 if self.path in ("/health", "/v1/models") else 404, "application/json")
            self.wfile.write(b'{"data": [{"id": "llama.cpp"}]}')

        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            prompt = template.render(messages=body["messages"], add_generation_prompt=True)
            tokens = tokenizer.encode(prompt, add_special_tokens=False).ids
            if len(tokens) + body["max_tokens"] > SLOT_TOKENS or body.get("temperature") or not body.get("ignore_eos"):
                self.send_error(400, f"only greedy requests with ignore_eos, of at most {SLOT_TOKENS} tokens")
                return
            self._begin(200, "text/event-stream")
            request = Completion(tokens, len(tokens), body["max_tokens"], self.wfile, sent_until=len(tokens))
            batcher.waiting.put(request)
            request.finished.wait()

        def _begin(self, status: int, content_type: str) -> None:
            self.send_response_only(status)
            self.send_header("Content-Type", content_type)
            self.end_headers()

    class Listener(ThreadingHTTPServer):
        request_queue_size = 128

    threading.Thread(target=Listener(("127.0.0.1", port), Handler).serve_forever, daemon=True).start()
    batcher.run()


if __name__ == "__main__":
    serve(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
