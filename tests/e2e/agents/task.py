"""What the agents' tests share: the model's turns, the documented settings, and a clean way to run a client."""

import contextlib
import json
import os
import re
import subprocess

from tests.support.checkout import REPOSITORY
from tests.support.replies import grammar_allows

INSTALLED = REPOSITORY / "build/agents"
KEY = "sesame"
MODELS = ("scripted", "gpt-5.5", "gpt-6-sol")  # Codex offers other tools to the models that it knows


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


@contextlib.contextmanager
def playing(model, *replies):
    """One reply for each request, in steps of a few tokens. The list that it yields gets their prompts at the end."""
    for reply in replies:
        tokens = model.model.encode(reply, "reply", False)
        model.turns.append([tokens[at : at + 7] for at in range(0, len(tokens), 7)])
    prompts = []
    yield prompts
    for request, reply in zip(model.history, replies, strict=True):
        model.requests = [request]
        prompts.append(model.prompt)
        assert not request.params.grammar or grammar_allows(model, reply), f"no real model could say {reply!r}"


def documented(model, heading, language):
    """The first such block of that section of docs/agents.md, for this server."""
    section = (REPOSITORY / "docs/agents.md").read_text().partition(f"\n## {heading}\n")[2]
    block = re.search(f"```{language}\n(.*?)```", section, re.DOTALL)[1]
    return block.replace("http://127.0.0.1:8000", model.url).replace("my-model", "scripted").replace("my-key", KEY)


def run(folder, exports, *command):
    """Its output. It gets nothing of this user's environment or home."""
    for name in ("home", "work"):
        (folder / name).mkdir(exist_ok=True)
    environment = {"PATH": f"{INSTALLED}/node_modules/.bin:{os.environ['PATH']}", "HOME": str(folder / "home")}
    result = subprocess.run(
        ["bash", "-c", f'{exports}\nexec "$@"', "-", *map(str, command)],
        cwd=folder / "work",
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert result.returncode == 0, f"{result.stdout[-4000:]}\n{result.stderr[-4000:]}"
    return result.stdout
