"""The real OpenAI Agents SDK, with the settings of docs/agents.md."""

import json
from pathlib import Path

import pytest

from tests.e2e.agents.task import INSTALLED, call, documented, playing, run
from tests.support.replies import grammar_allows

pytestmark = pytest.mark.hosts

ADVICE = '{"city": "東京", "umbrella": false}'


@pytest.mark.parametrize("way", ["whole", "streamed", "stored"])
def test_calls_a_handoff_and_a_typed_answer(model, tmp_path, way):
    program = [INSTALLED / "venv/bin/python", Path(__file__).with_name("sdk_agent.py"), way]
    with playing(
        model,
        f"<think>Two cities.</think>Looking.{call('get_weather', city='Paris')}{call('get_weather', city='東京')}",
        call("transfer_to_booker"),
        '{"name": "book", "arguments": {"city": "東京", "nights": 2}}',  # beside a format, a call is plain JSON
        ADVICE,
    ) as prompts:
        outcome = json.loads(run(tmp_path, documented(model, "OpenAI Agents SDK", "sh"), *program))

    assert (outcome["agent"], outcome["advice"]) == ("Booker", json.loads(ADVICE))
    assert set(outcome["calls"][:2]) == {"Paris", "東京"} and outcome["calls"][2:] == [["東京", 2]]
    assert outcome["streamed"] == (f"Looking.{ADVICE}" if way == "streamed" else "")
    assert outcome["tokens"] == sum(len(request.prompt) for request in model.history)
    first, second, _, last = prompts
    assert second.startswith(first) and "Plan trips." in first and "Plan trips." not in last
    for text in ("Where is it dry?", "<think>Two cities.</think>Looking.", "rain, 11", "sun, 17", "room 42"):
        assert last.count(text) == 1
    assert not grammar_allows(model, '{"city": 1}')
