"""Anthropic's route as its client and its agents use it."""

import re

import anthropic
import pydantic
import pytest

from tests.support.clients import wait_until_idle

HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "search", "input": {}}]}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "iVBORw0KGgo="}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0="}}


def text(words):
    return {"type": "text", "text": words}


def after_tool(*content, **fields):
    result = {"type": "tool_result", "tool_use_id": "1", "content": list(content)} | fields
    return [*HI, USE, {"role": "user", "content": [result]}]


def both_ways(client, **fields):
    """A message, after checking that its stream assembles to the same."""
    fields = {"model": "scripted", "max_tokens": 500, "messages": HI} | fields
    whole = client.beta.messages.create(**fields)
    with client.beta.messages.stream(**fields) as stream:
        streamed = stream.get_final_message()
    names = {"type", "text", "thinking", "signature"}
    described = [
        ([block.model_dump(include=names) for block in message.content], message.stop_reason, message.usage)
        for message in (whole, streamed)
    ]
    assert described[0] == described[1]
    return whole


@pytest.fixture
def prompt_of(scripted):
    def prompt_of(**fields):
        scripted.script = ["Hello"]
        both_ways(scripted.anthropic, **fields)
        return scripted.prompt

    return prompt_of


@pytest.fixture(scope="module")
def claude(cluster):
    with anthropic.Anthropic(base_url=cluster.url, api_key="none", max_retries=0, timeout=170) as client:
        yield client


def test_the_billing_header_is_dropped(prompt_of):
    header = "x-anthropic-billing-header: cc_version=2.1; cc_entrypoint=cli; cch=9f3a1;"
    expected = prompt_of(system="Be brief.")
    assert prompt_of(system=[text(header), text("Be brief.")]) == prompt_of(system=f"{header}\nBe brief.") == expected
    assert prompt_of(system=[text(header)]) == prompt_of()
    assert header in prompt_of(system=f"Explain this: {header}")


def test_what_a_tool_returns_reaches_the_prompt(prompt_of):
    prompt = prompt_of(messages=after_tool(text("Before"), IMAGE, PDF | {"title": "Plan"}, text("After")))
    assert (
        "Before\n[An image, which this model can't see]\nPlan\n[A file, which this model can't read]\nAfter" in prompt
    )
    assert "Error: No" in prompt_of(messages=after_tool(text("No"), status="failed"))
    with pytest.raises(anthropic.BadRequestError, match=r"content\[0\]\.status: .*not \\?'running"):
        prompt_of(messages=after_tool(text("Wait"), status="running"))


def test_documents_and_search_results_of_text_are_read(prompt_of):
    document = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Body"}}
    found = {"type": "search_result", "title": "Hit", "source": "there", "content": [text("One"), text("Two")]}
    content = [document | {"title": "Title", "context": "About"}, found, text("Well?")]
    assert "Title\nAbout\nBody\nHit\nthere\nOne\nTwo\nWell?" in prompt_of(
        messages=[{"role": "user", "content": content}]
    )


def test_a_deferred_tool_is_offered_once_it_is_referred_to(prompt_of):
    search = {"name": "search", "input_schema": SCHEMA}
    deferred = [
        {"name": name, "description": f"About {name}", "input_schema": SCHEMA, "defer_loading": True}
        for name in ("weather", "stocks")
    ]
    assert "About" not in prompt_of(tools=[search, *deferred])
    reference = {"type": "tool_reference", "tool_name": "weather"}
    prompt = prompt_of(tools=[search, *deferred], messages=after_tool(reference))
    assert "About weather" in prompt and "stocks" not in prompt and "[The tool weather is available]" in prompt
    assert "About stocks" in prompt_of(tools=[search, *deferred], tool_choice={"type": "tool", "name": "stocks"})
    assert "About stocks" in prompt_of(tools=deferred)


def test_thinking_between_tools(prompt_of):
    between, on, off = {"type": "between_tools"}, {"type": "adaptive"}, {"type": "disabled"}
    assert prompt_of(thinking=between) == prompt_of(thinking=off) != prompt_of(thinking=on)
    messages = after_tool(text("7"))
    assert prompt_of(thinking=between, messages=messages) == prompt_of(thinking=on, messages=messages)


def test_omitted_thinking_is_not_shown_but_comes_back(scripted, prompt_of):
    scripted.script = list("Count 天.</think>Yes")
    message = both_ways(scripted.anthropic, thinking={"type": "adaptive", "display": "omitted"})
    assert (message.content[0].thinking, message.content[1].text) == ("", "Yes")
    history = [*HI, {"role": "assistant", "content": message.content}, *HI]
    assert "<think>Count 天.</think>Yes" in prompt_of(messages=history)
    message.content[0].signature = message.content[0].signature[:-1]
    with pytest.raises(anthropic.BadRequestError, match="signature"):
        prompt_of(messages=history)


def test_a_system_turn_is_cleared_by_the_next_user_turn(prompt_of):
    reminder = {"role": "system", "content": "Remember", "clear_at": "next_user_message"}
    assert "Remember" in prompt_of(messages=[*HI, reminder])
    rest = [{"role": "assistant", "content": "Yes"}, *HI]
    effort = {"role": "system", "output_config": {"effort": "low"}}
    assert prompt_of(messages=[*HI, reminder, *rest, effort]) == prompt_of(messages=[*HI, *rest])


def test_the_end_of_the_context_has_its_own_stop_reason(scripted):
    def ending(max_tokens):
        message = both_ways(scripted.anthropic, messages=messages, max_tokens=max_tokens)
        return message.stop_reason, message.usage.output_tokens

    scripted.script = ["0" * 300]
    messages = [{"role": "user", "content": "1" * 3900}]
    room = 4096 - scripted.anthropic.messages.count_tokens(model="scripted", messages=messages).input_tokens
    assert ending(room) == ("max_tokens", room)
    assert ending(room + 1) == ending(20_000) == ("model_context_window_exceeded", room)


def test_a_prompt_that_is_too_long_is_refused_in_anthropics_words(scripted):
    def refusal(length):
        with pytest.raises(anthropic.BadRequestError) as refused:
            both_ways(scripted.anthropic, messages=[{"role": "user", "content": "1" * length}])
        return refused.value.body["error"]["message"]

    frame = scripted.anthropic.messages.count_tokens(model="scripted", messages=[HI[0] | {"content": "1"}])
    frame = frame.input_tokens - 1
    assert refusal(5000) == f"prompt is too long: {5000 + frame} tokens > 4096 maximum"
    assert refusal(4096 - frame) == "prompt is too long: 4096 tokens > 4095 maximum"
    estimate = re.fullmatch(r"prompt is too long: (\d+) tokens > 4096 maximum", refusal(1_000_000))
    assert int(estimate[1]) > 4096  # only its start is tokenized


def test_refusals_use_this_routes_names(scripted):
    output_format = {"type": "json_schema", "schema": SCHEMA}
    for fields, param in [
        ({"output_config": {"format": output_format | {"schema": {"type": "nonsense"}}}}, "output_config.format"),
        (
            {"output_config": {"format": output_format}, "output_format": output_format | {"schema": {}}},
            "output_format",
        ),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "system"}]}, "messages"),
    ]:
        with pytest.raises(anthropic.BadRequestError) as refused:
            both_ways(scripted.anthropic, extra_body=fields)
        error = refused.value.body["error"]
        assert error["param"] == param and error["message"].startswith(f"{param}: ")


def test_output_format_is_enforced(claude):
    class Answer(pydantic.BaseModel):
        yes: bool

    fields = {"model": "tiny", "max_tokens": 99, "messages": HI}
    assert isinstance(claude.beta.messages.parse(output_format=Answer, **fields).parsed_output, Answer)
    older = {"output_format": {"type": "json_schema", "schema": {"const": "one two"}}}
    assert claude.messages.create(extra_body=older, **fields).content[0].text == '"one two"'


def test_no_tokens_warm_the_cache_which_usage_reports_by_salt(cluster, claude):
    fields = {"model": "tiny", "messages": [{"role": "user", "content": "A prompt to warm the cache with. " * 8}]}
    length = claude.messages.count_tokens(**fields).input_tokens
    cached = (length - 1) // 16 * 16

    def counts(usage):
        return usage.input_tokens, usage.cache_read_input_tokens, usage.cache_creation_input_tokens

    def ask(salt, max_tokens=2, **more):
        wait_until_idle(cluster)
        return claude.messages.create(max_tokens=max_tokens, extra_body={"cache_salt": salt}, **fields, **more)

    warming = ask("warm", max_tokens=0)
    assert (warming.content, warming.stop_reason, warming.usage.output_tokens) == ([], "max_tokens", 0)
    assert counts(warming.usage) == counts(ask("another").usage) == (length, 0, 0)
    assert counts(ask("warm").usage) == (length - cached, cached, 0)
    first, *_, last, _ = ask("warm", stream=True)
    assert counts(first.message.usage) == counts(last.usage) == (length - cached, cached, 0)
    constrained = {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}
    events = [event.type for event in ask("warm", max_tokens=0, stream=True, **constrained)]
    assert events == ["message_start", "message_delta", "message_stop"]
