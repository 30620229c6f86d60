"""Tokenizes a huge text in a process of its own. A thread couldn't be stopped, and would leave the memory with us."""

import select
import sys
from subprocess import PIPE, Popen

import msgpack

_CHILD = """
import sys, msgpack, tokenizers
pipeline, text, special = msgpack.unpackb(sys.stdin.buffer.read())
tokenizer = tokenizers.Tokenizer.from_str(pipeline)
tokenizer.no_truncation()
tokenizer.no_padding()
sys.stdout.buffer.write(msgpack.packb(tokenizer.encode_batch_fast([text], add_special_tokens=special)[0].ids))
"""
_WAKE_MILLISECONDS = 50  # an exception for this thread can't arrive during a wait


def encode_in_child(pipeline: str, text: str, add_special_tokens: bool) -> list[int]:
    """`pipeline` is in the format of tokenizer.json. An exception in the calling thread kills the child."""
    with Popen([sys.executable, "-P", "-c", _CHILD], stdin=PIPE, stdout=PIPE) as child:
        assert child.stdin and child.stdout
        try:
            with child.stdin:
                child.stdin.write(msgpack.packb((pipeline, text, add_special_tokens)))
            answer = select.poll()
            answer.register(child.stdout, select.POLLIN)
            while not answer.poll(_WAKE_MILLISECONDS):
                pass
            ids = child.stdout.read()
        except BaseException:
            child.kill()
            raise
    if child.returncode:
        raise RuntimeError(f"the tokenizer's process ended with status {child.returncode}")
    return list(msgpack.unpackb(ids))
