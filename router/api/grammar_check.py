"""Compiles a client's grammar once in a child process, before any worker sees it.

The compiler is native code, which a hostile grammar can keep busy or run out of stack. A child takes that harm alone.
"""

import asyncio
import hashlib
import sys
from collections import OrderedDict

from twostroke.router.api import limits
from twostroke.router.api.errors import invalid
from twostroke.router.api.grammar import Constraint

_CHILD = f"""
import resource, sys
from llguidance import LLMatcher
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_CPU, ({limits.GRAMMAR_SECONDS}, {limits.GRAMMAR_SECONDS}))
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
failed, messages = LLMatcher.validate_grammar_with_warnings(sys.stdin.buffer.read().decode())
sys.stdout.buffer.write(messages[0].encode() if failed else b"")
"""
_REMEMBERED = 4096
_CHILDREN = 4


class GrammarCheck:
    def __init__(self) -> None:
        self._problems: OrderedDict[bytes, str] = OrderedDict()  # by the grammar's hash; empty for a good one
        self._children = asyncio.Semaphore(_CHILDREN)

    async def check(self, grammar: Constraint) -> None:
        source = grammar.lark.encode()
        key = hashlib.sha256(source).digest()
        if key not in self._problems:
            async with self._children:
                if key not in self._problems:
                    self._problems[key] = await _compile(source)
        self._problems.move_to_end(key)
        problem = self._problems[key]
        if len(self._problems) > _REMEMBERED:
            self._problems.popitem(last=False)
        if problem:
            raise invalid(grammar.param, problem, "invalid_grammar")


async def _compile(source: bytes) -> str:
    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-c", _CHILD, stdin=pipe, stdout=pipe, stderr=asyncio.subprocess.DEVNULL
    )
    output, _ = await child.communicate(source)
    if child.returncode:
        return f"the grammar compiler failed on it, or needed more than {limits.GRAMMAR_SECONDS} s and 1 GiB"
    return output.decode().strip().partition("\n")[0][:500]
