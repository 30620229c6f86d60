"""The `openai` client against a real cluster: a prefill and a decode worker, drafts on."""

import json
import math
import tomllib
from functools import partial

import openai
import pytest

from tests.support.checkout import REPOSITORY
from tests.support.clients import wait_until_idle
from tests.support.clusters import wait_for
from tests.support.plain_http import connect, send
from tests.support.scripted import scripted_router
from twostroke.router.api.chat.protocol import ChatRequest
from twostroke.text.tokenizer import load_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

HI = [{"role": "user", "content": "Hi"}]
PROMPT = "Once upon a time, 天気🦜"
STANDARD = {
    *("prompt", "messages", "max_tokens", "max_completion_tokens", "temperature", "top_p", "seed", "stop", "n"),
    *("stream", "stream_options", "logprobs", "logit_bias", "presence_penalty", "frequency_penalty", "user"),
}


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return load_tokenizer(tiny_model)


@pytest.fixture(scope="module")
def ascii_only(tokenizer):
    """A logit_bias that makes each token one character."""
    return {str(token): -100 for token in range(259) if token < 3 or not tokenizer.decode([token]).isascii()}


def call(resource, fields):
    fields = {"temperature": 0, "ignore_eos": True, "return_token_ids": True} | fields
    extra = {name: fields.pop(name) for name in list(fields) if name not in STANDARD}
    return resource.create(model="tiny", extra_body=extra, **fields)


@pytest.fixture
def complete(client):
    return lambda **fields: call(client.completions, {"prompt": PROMPT, "max_tokens": 24} | fields)


@pytest.fixture
def chat(client):
    return lambda **fields: call(client.chat.completions, {"messages": HI, "max_tokens": 24} | fields)


@pytest.fixture(scope="module")
def reference_logprobs(tiny_model):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    return lambda ids: model(torch.tensor([ids])).logits[0].detach().log_softmax(-1)


def test_models_and_health(cluster, client):
    [model] = client.models.list().data
    assert (model.id, model.max_model_len) == ("tiny", 8192)
    assert client.models.retrieve("tiny") == model
    health = send(cluster.url, "/health")
    assert (health.status, health.headers["x-twostroke-acceptance"]) == (200, "real")
    with pytest.raises(openai.NotFoundError, match="the model is 'tiny'"):
        client.completions.create(model="other", prompt="a")


@pytest.mark.parametrize("seed", range(3))
def test_streamed_text_is_unstreamed_text_and_what_decode_adds(complete, chat, tokenizer, seed):
    fields = {"temperature": 1.0, "seed": seed, "max_tokens": 100}
    [whole] = complete(**fields).choices
    chunks = [chunk.choices[0] for chunk in complete(stream=True, return_token_ids=None, **fields)]
    assert "".join(chunk.text for chunk in chunks) == whole.text
    assert PROMPT + whole.text == tokenizer.decode(whole.prompt_token_ids + whole.token_ids)
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]

    [whole] = chat(**fields).choices
    deltas = [chunk.choices[0].delta for chunk in chat(stream=True, return_token_ids=None, **fields)]
    assert deltas[0].role == "assistant"
    assert (
        "".join(delta.content or "" for delta in deltas) == whole.message.content == tokenizer.decode(whole.token_ids)
    )


@pytest.fixture
def inside_a_run(complete, ascii_only):
    """A text, and a position in it whose token was an accepted draft with more tokens behind it in its run."""
    for seed in range(100):
        fields = {"logit_bias": ascii_only, "temperature": 0.7, "seed": seed, "max_tokens": 40}
        runs = [chunk.choices[0].text for chunk in complete(stream=True, **fields)]
        text = "".join(runs)
        for second in (len("".join(runs[:index])) + 1 for index, run in enumerate(runs) if len(run) >= 3):
            if text.index(text[second]) == second:
                return fields, text, second
    pytest.fail("no run of three tokens")


@pytest.mark.parametrize("stream", [False, True])
def test_every_ending_cuts_an_accepted_run_exactly(complete, inside_a_run, tokenizer, stream):
    fields, text, position = inside_a_run

    def ending(**more):
        if not stream:
            response = complete(logprobs=0, **fields | more)
            choices, usage = response.choices, response.usage
        else:
            *chunks, last = complete(logprobs=0, stream=True, stream_options={"include_usage": True}, **fields | more)
            choices, usage = [chunk.choices[0] for chunk in chunks], last.usage
        assert sum(len(choice.logprobs.tokens) for choice in choices) == usage.completion_tokens
        return "".join(choice.text for choice in choices), choices[-1].finish_reason, usage.completion_tokens

    stop_token = tokenizer.encode(text[position]).ids
    assert ending(max_tokens=position + 1) == (text[: position + 1], "length", position + 1)
    assert ending(stop_token_ids=stop_token) == (text[:position], "stop", position + 1)
    stop = text[position - 1 : position + 1]
    assert ending(stop=stop, max_tokens=position + 2) == (text[: position - 1], "stop", position + 1)
    assert ending(stop=stop, max_tokens=position) == (text[:position], "length", position)
    assert ending(stop=[stop], include_stop_str_in_output=True)[0] == text[: position + 1]


def test_eos_ignore_eos_and_min_tokens(complete):
    def ending(**fields):
        response = complete(logit_bias={"2": 100}, **fields)
        return response.choices[0].token_ids, response.choices[0].finish_reason

    assert complete(logit_bias={"2": 100}, ignore_eos=False).choices[0].text == ""
    assert ending(ignore_eos=False) == ([2], "stop")
    assert ending(max_tokens=3) == ([2, 2, 2], "length")
    tokens, reason = ending(ignore_eos=False, min_tokens=5)
    assert (tokens.index(2), len(tokens), reason) == (5, 6, "stop")


def test_special_token_as_stop_string(complete):
    [choice] = complete(logit_bias={"1": 100}, stop="<|im_start|>").choices
    assert (choice.text, choice.token_ids, choice.finish_reason, choice.stop_reason) == (
        "",
        [1],
        "stop",
        "<|im_start|>",
    )
    assert complete(logit_bias={"1": 100}, max_tokens=1, skip_special_tokens=False).choices[0].text == "<|im_start|>"


def test_null_fields(cluster):
    body = {"messages": HI, "seed": 1, "stop_token_ids": list(range(3, 60)), "return_token_ids": True}
    nulls = dict.fromkeys([*ChatRequest.model_fields, "audio", "functions", "user"])
    nulls["messages"] = [HI[0] | {"name": None, "tool_calls": None}]
    plain = cluster.post("/v1/chat/completions", body)
    assert (
        cluster.post("/v1/chat/completions", nulls | body | {"messages": nulls["messages"]})["choices"]
        == (plain["choices"])
    )


def test_max_completion_tokens(chat):
    response = chat(max_completion_tokens=5)
    assert (response.usage.completion_tokens, response.choices[0].finish_reason) == (5, "length")


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions"])
def test_usage_chunk(cluster, path):
    body = {"max_tokens": 9, "ignore_eos": True, "stream": True} | (
        {"messages": HI} if "chat" in path else {"prompt": "a"}
    )
    reply = send(cluster.url, path, body | {"stream_options": {"include_usage": True}})
    *chunks, usage, done = reply.events
    assert (done, json.loads(usage)["choices"], json.loads(usage)["usage"]["completion_tokens"]) == ("[DONE]", [], 9)
    assert all(json.loads(chunk)["choices"] and json.loads(chunk)["usage"] is None for chunk in chunks)
    assert json.loads(usage)["id"] == reply.headers["x-request-id"]
    assert all(json.loads(chunk)["choices"] for chunk in send(cluster.url, path, body).events[:-1])


def test_usage_counts_cached_tokens_and_drafts(complete):
    prompt = "A prompt that only this test sends, and that fills several pages of the cache."
    cold, warm = complete(prompt=prompt, max_tokens=64).usage, complete(prompt=prompt, draft_length=0).usage
    assert (cold.prompt_tokens, cold.total_tokens) == (len(prompt), len(prompt) + 64)
    assert cold.prompt_tokens_details.cached_tokens == 0
    assert len(prompt) - 32 < warm.prompt_tokens_details.cached_tokens < len(prompt)
    assert 0 < cold.completion_tokens_details.accepted_prediction_tokens < 64
    assert cold.completion_tokens_details.rejected_prediction_tokens > 0
    assert warm.completion_tokens_details.accepted_prediction_tokens == 0


def test_errors_before_streaming(cluster):
    body = {"prompt": "a" * 8193}
    plain, streamed = (send(cluster.url, "/v1/completions", body | {"stream": stream}) for stream in (False, True))
    assert (plain.status, plain.json) == (streamed.status, streamed.json)
    error = plain.json["error"]
    assert (plain.status, sorted(error)) == (400, ["code", "message", "param", "type"])
    assert (error["param"], error["code"]) == ("prompt", "context_length_exceeded")


def test_ids_outside_the_vocabulary_harm_no_other_request(complete):
    expected = complete(max_tokens=200).choices[0].text
    running = complete(max_tokens=200, stream=True)
    for fields in ({"logit_bias": {"-1": 1}}, {"logit_bias": {"259": 1}}, {"prompt": [259]}, {"stop_token_ids": [-1]}):
        with pytest.raises(openai.BadRequestError, match="outside the vocabulary") as refusal:
            complete(**fields)
        assert refusal.value.param in fields
    assert "".join(chunk.choices[0].text for chunk in running) == expected


def test_choices_and_batched_prompts(complete, tokenizer):
    fields, prompts = {"temperature": 1.0, "seed": 5, "n": 2}, ["One", "Another"]
    batch = complete(prompt=prompts, **fields)
    texts = [choice.text for choice in batch.choices]
    assert texts == [choice.text for prompt in prompts for choice in complete(prompt=prompt, **fields).choices]
    assert ([choice.index for choice in batch.choices], len(set(texts))) == ([0, 1, 2, 3], 4)
    assert (batch.usage.prompt_tokens, batch.usage.completion_tokens) == (10, 96)
    assert complete(prompt="One", **fields | {"n": 1}).choices[0].text == texts[0]
    streamed = [""] * 4
    for chunk in complete(prompt=[tokenizer.encode(prompt).ids for prompt in prompts], stream=True, **fields):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == texts


def test_best_of(complete):
    every = complete(temperature=1.0, seed=6, n=4, logprobs=0).choices
    ranked = sorted(every, key=lambda choice: -sum(choice.logprobs.token_logprobs))
    best = complete(temperature=1.0, seed=6, n=2, best_of=4)
    assert [(choice.text, choice.logprobs) for choice in best.choices] == [(choice.text, None) for choice in ranked[:2]]
    assert best.usage.completion_tokens == 96


def test_chat_logprobs_are_the_targets(chat, reference_logprobs):
    fields = {"logprobs": True, "top_logprobs": 3, "temperature": 0.8, "seed": 7}
    [choice] = chat(**fields).choices
    expected = reference_logprobs(choice.prompt_token_ids + choice.token_ids)[len(choice.prompt_token_ids) - 1 :]
    for token, entry, row in zip(choice.token_ids, choice.logprobs.content, expected):
        assert entry.logprob == pytest.approx(row[token].item(), abs=1e-3)
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)
    spelled = b"".join(
        bytes(entry.bytes) for token, entry in zip(choice.token_ids, choice.logprobs.content) if token > 2
    )
    assert (len(choice.logprobs.content), spelled.decode(errors="replace")) == (24, choice.message.content)
    chunks = [chunk.choices[0] for chunk in chat(stream=True, **fields)]
    assert [entry for chunk in chunks[1:] for entry in chunk.logprobs.content] == choice.logprobs.content


@pytest.mark.parametrize("max_tokens", [0, 6])
def test_echo_with_prompt_logprobs(complete, reference_logprobs, ascii_only, max_tokens):
    prompt = "A prompt of more than two pages, scored twice."
    fields = {"prompt": prompt, "echo": True, "logprobs": 2, "max_tokens": max_tokens, "logit_bias": ascii_only}
    [choice] = complete(**fields).choices
    ids, logprobs = choice.prompt_token_ids + choice.token_ids, choice.logprobs
    expected = [row[token].item() for row, token in zip(reference_logprobs(ids), ids[1:])]
    assert choice.text.startswith(prompt) and "".join(logprobs.tokens) == choice.text
    assert logprobs.text_offset == list(range(len(prompt) + max_tokens))
    assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
    assert logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-3)
    assert all(len(top) in (2, 3) and sum(map(math.exp, top.values())) <= 1 for top in logprobs.top_logprobs[1:])
    chunks = [chunk.choices[0] for chunk in complete(stream=True, **fields)]  # the cache is warm now
    assert "".join(chunk.text for chunk in chunks) == choice.text
    assert [value for chunk in chunks for value in chunk.logprobs.token_logprobs] == logprobs.token_logprobs


def test_a_large_response(complete):
    [choice] = complete(prompt="ab" * 500, echo=True, logprobs=20, max_tokens=1).choices
    assert len(choice.logprobs.top_logprobs) == 1001 and len(choice.logprobs.top_logprobs[-1]) == 20


def test_a_prompt_of_one_token_can_be_scored(complete):
    [choice] = complete(prompt="a", echo=True, logprobs=1, max_tokens=0).choices
    assert (choice.text, choice.logprobs.token_logprobs, choice.finish_reason) == ("a", [None], "length")


@pytest.mark.parametrize("penalty", [{"frequency_penalty": 1.5}, {"presence_penalty": 2}, {"repetition_penalty": 1.8}])
def test_penalised_text_and_logprobs_are_the_same_without_drafts(complete, penalty):
    fields = {"prompt": "ab " * 20, "max_tokens": 80, "logprobs": 2}
    drafted, undrafted = complete(**fields, **penalty), complete(draft_length=0, **fields, **penalty)
    assert drafted.usage.completion_tokens_details.accepted_prediction_tokens > 0
    assert drafted.choices == undrafted.choices
    assert drafted.choices[0].token_ids != complete(**fields).choices[0].token_ids


def test_tokenize_and_detokenize(cluster, chat, tokenizer):
    tokenized = cluster.post("/tokenize", {"prompt": PROMPT})
    assert (tokenized["tokens"], tokenized["max_model_len"]) == (tokenizer.encode(PROMPT).ids, 8192)
    assert cluster.post("/detokenize", {"tokens": tokenized["tokens"]}) == {"prompt": PROMPT}
    assert cluster.post("/tokenize", {"messages": HI})["tokens"] == chat().choices[0].prompt_token_ids


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_its_pages(cluster, stream):
    body = {"prompt": "Left " * 20, "max_tokens": 8000, "ignore_eos": True, "stream": stream, "n": 4, "draft_length": 0}
    before = cluster.get("/cluster")["generation_tokens"]
    aborted = partial(cluster.metric, "vllm:request_success_total", finished_reason="abort")
    aborted_before = aborted()
    connection = connect(cluster.url, "/v1/completions", body)
    wait_for(lambda: cluster.get("/cluster")["generation_tokens"] > before + 4)
    connection.close()
    wait_for(lambda: all(worker["requests"] == worker["kv_pages_used"] == 0 for worker in cluster.workers()))
    # Choices that ran to their end, or were paused for want of a reader, would hold no pages either.
    assert (cluster.get("/cluster")["requests"], aborted()) == (0, aborted_before + 4)


def test_logs_name_the_request_and_not_its_text(cluster, complete):
    response = complete(prompt="a private matter")
    wait_for(lambda: f"{response.id} finished: 16 prompt and 24 output tokens" in cluster.log())
    assert "private matter" not in cluster.log()


def test_a_model_answers_to_each_of_its_names_with_the_first(byte_level):
    with scripted_router(byte_level, served_model_name=("main", "org/alias")) as named:
        client = named.openai
        assert [card.id for card in client.models.list()] == ["main", "org/alias"]
        assert client.models.retrieve("org/alias").id == "org/alias"
        fields = {"model": "org/alias", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9}
        assert client.chat.completions.create(**fields).model == named.anthropic.messages.create(**fields).model
        assert client.responses.create(model="org/alias", input="Hi").model == "main"
        with pytest.raises(openai.NotFoundError, match="'main' or 'org/alias'"):
            client.responses.create(model=str(byte_level), input="Hi")


def test_the_version_is_the_projects(cluster):
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    assert cluster.get("/version") == {"version": project["version"]}


def test_resetting_the_prefix_cache(cluster):
    def cached():
        usage = cluster.post("/v1/completions", {"prompt": "To be forgotten. " * 8, "max_tokens": 2})["usage"]
        wait_until_idle(cluster)
        return usage["prompt_tokens_details"]["cached_tokens"]

    cached()
    for query in ("reset_external=perhaps", "reset_externa=true"):
        refused = send(cluster.url, f"/reset_prefix_cache?{query}", method="POST")
        assert (refused.status, refused.json["error"]["param"]) == (400, query.partition("=")[0])
    form = {"Origin": "http://other.test", "Content-Type": "text/plain"}
    assert send(cluster.url, "/reset_prefix_cache", headers=form, method="POST").status == 415
    for query in ("", "?reset_running_requests=True&reset_external=1"):
        assert cached() > 0
        assert send(cluster.url, f"/reset_prefix_cache{query}", method="POST").json == {"success": True}
        assert cached() == 0
