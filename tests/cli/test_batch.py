"""`twostroke batch`: its files against a server that echoes, and a real cluster that is killed."""

import contextlib
import json
import shutil
import signal
import subprocess
import types
from pathlib import Path

import psutil
import pytest
from aiohttp import web
from openai.types import Completion
from openai.types.chat import ChatCompletion

from tests.bench.mock_server import mock_server
from tests.support.clusters import TWOSTROKE, is_running, run_cli, wait_for
from twostroke.cli import batch_run
from twostroke.cli.batch_input import read_lines
from twostroke.cli.batch_output import open_output
from twostroke.cli.main import app
from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings


def request(name, text="Hi", url="/v1/chat/completions", **fields):
    prompt = {"/v1/completions": {"prompt": text}, "/v1/responses": {"input": text}}
    body = prompt.get(url, {"messages": [{"role": "user", "content": text}]}) | fields
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def read_results(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


class Batch:
    """Its server answers with the request's body. `faults` are what it does first: a status, or None to hang up."""

    def __init__(self, folder, model):
        self.requests, self.out = folder / "in.jsonl", folder / "out.jsonl"
        self.sent, self.faults, self.started, self.failure = [], [], [], None
        self.usual = {"model": model, "load_format": "dummy"}

    async def answer(self, incoming):
        self.sent.append(body := await incoming.json())
        status = self.faults.pop(0) if self.faults else body.get("status", 200)
        if status is None:
            incoming.transport.abort()
        return web.json_response(body, status=status or 200, headers={"x-request-id": "r"})

    def run(self, *lines, **settings):
        if lines:
            self.requests.write_bytes(b"\n".join(line.encode(errors="surrogateescape") for line in lines))
        self.sent.clear()
        self.whole = batch_run.run_batch(Settings(**self.usual | settings), self.requests, self.out)
        return read_results(self.out)

    def tend(self):
        if self.failure:
            raise self.failure


@pytest.fixture
def batch(tmp_path, tiny_model, monkeypatch):
    made = Batch(tmp_path, tiny_model)

    @contextlib.contextmanager
    def make_cluster(settings):
        made.started.append(settings)
        with mock_server(None, routes=[web.post("/echo/{route:.*}", made.answer)]) as server:
            yield types.SimpleNamespace(url=f"{server.url}/echo", tend=made.tend)

    monkeypatch.setattr(batch_run, "make_cluster", make_cluster)
    monkeypatch.setattr(batch_run, "configure_logging", lambda *_: None)
    monkeypatch.setattr(batch_run, "RETRY_SECONDS", 0.001)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield made
    for number, handler in handlers.items():
        signal.signal(number, handler)


def test_a_bad_line_fails_alone(batch):
    bad = [
        (request("cut")[:-9], None, "invalid_json_line"),
        ("[1]", None, "invalid_json_line"),
        ("[" * 100_000, None, "invalid_json_line"),
        (request("latin", "caf\udce9"), None, "invalid_json_line"),
        (request(None), None, "invalid_custom_id"),
        (request(["a"]), None, "invalid_custom_id"),
        (request("first", "Again"), None, "duplicate_custom_id"),
        (request("get").replace("POST", "GET"), "get", "invalid_method"),
        (request("embed", url="/v1/embeddings"), "embed", "invalid_url"),
        (request("reset", url="/v1/../reset_prefix_cache"), "reset", "invalid_url"),
        ('{"custom_id": "empty", "url": "/v1/completions"}', "empty", "invalid_body"),
    ]
    first, *failed, refused, last = batch.run(
        request("first"), "", *(line for line, _, _ in bad), request("refused", status=400), request(7)
    )
    assert [(each["custom_id"], each["error"]["code"]) for each in failed] == [case[1:] for case in bad]
    for number, each in enumerate(failed, start=3):
        assert each["response"] is None and each["error"]["message"].startswith(f"line {number}: ")
    assert [each["response"]["status_code"] for each in (first, refused, last)] == [200, 400, 200]
    assert (first["error"], first["response"]["request_id"], last["custom_id"]) == (None, "r", 7)
    assert len(batch.sent) == 3 and not batch.whole


@pytest.mark.parametrize("text", ["", "\n \n", '[\n{\n"custom_id": "a"\n}\n]', "What is it?"])
def test_a_file_without_any_request_starts_nothing(batch, text):
    with pytest.raises(UserError, match=r"holds no requests|line 1: .*No line is a request"):
        batch.run(text)
    assert not batch.started and not batch.out.exists()


def test_a_file_for_another_model_starts_nothing_until_its_name_is_served(batch):
    with pytest.raises(UserError, match=r"names the model 'gpt-4o'\..*--served-model-name"):
        batch.run("bad", request("a", model="gpt-4o"), request("b", model=["o3"]))
    assert not batch.started and not batch.out.exists()
    assert len(batch.run(served_model_name=["ours", "gpt-4o"])) == 3 and len(batch.sent) == 2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_ordinary_file_reads_like_a_clean_one(tmp_path, encoding):
    lines = [request("é", "a\u2028b\x85"), request("b", url="/v1/completions", stream=True)]
    (tmp_path / "clean").write_text("\n".join(lines))
    loose = [lines[0].replace("custom_id", "Custom-ID").replace("POST", "post"), lines[1].replace("/v1/", "/")]
    (tmp_path / "saved").write_text(" \n".join(loose) + "\n\n", encoding=encoding, newline="\r\n")
    found = read_lines(tmp_path / "saved")
    assert found == read_lines(tmp_path / "clean") and len(found) == 2 and b"stream" not in found[1].body


def test_lines_without_a_seed_get_one_from_their_id(batch):
    def seeds(*lines):
        batch.out.unlink(missing_ok=True)
        return {each["custom_id"]: each["response"]["body"]["seed"] for each in batch.run(*lines)}

    first = seeds(request("a"), request("b", seed=-1), request("c", seed=0))
    assert first["a"] != first["b"] > 0 == first["c"] and batch.whole
    assert seeds(request("b", seed=None), request("a", "Other")) == {"a": first["a"], "b": first["b"]}


def test_a_result_file_cut_anywhere_resumes_to_the_same_bytes(batch):
    half_a_pair = request("b").replace("Hi", "\\ud83d")
    batch.run(request("a", "é\u2028"), half_a_pair, "bad", request("c"))
    whole = batch.out.read_bytes()
    first, second, *_ = whole.splitlines(keepends=True)
    inside = first.index("é".encode()) + 1
    cuts = {0: 3, 5: 3, inside: 3, len(first) - 1: 2, len(first): 2, len(first + second) + 30: 1, len(whole): 0}
    for size, missing in cuts.items():
        for zeros in (0, 9) if size != len(first) - 1 else (0,):
            batch.out.write_bytes(whole[:size] + bytes(zeros))
            batch.run()
            assert (batch.out.read_bytes(), len(batch.sent)) == (whole, missing), size
    assert sorted(path.name for path in batch.out.parent.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_only_changed_and_failed_lines_are_sent_again_and_no_answer_is_lost(batch):
    before = batch.run(request("same"), request("edited"), request("removed"), request("failed", status=500))
    batch.out.chmod(0o600)
    with batch.out.open("a") as file:
        file.write("damaged\n")
    lines = request("new"), request("failed", status=500), request("edited", "Hello"), request("same")
    after = batch.run(*lines, decode=3, draft="none")
    assert [each["custom_id"] for each in after] == ["new", "failed", "edited", "same"] and after[3] == before[0]
    assert len(batch.sent) == 3 and after[2]["response"]["body"]["messages"][0]["content"] == "Hello"
    old = batch.out.with_name("out.jsonl.old")
    assert old.read_text().splitlines() == [json.dumps(before[1]), json.dumps(before[2]), "damaged"]
    assert {path.stat().st_mode & 0o777 for path in (old, batch.out)} == {0o600}


def test_what_is_not_this_batchs_is_left_untouched(batch):
    batch.run(request("a"))
    ours = batch.out.read_text()
    foreign = '{"id": "batch_req_6710", "custom_id": "a", "response": {"status_code": 200}}'
    cases = [(ours, {"load_format": "auto"}), (ours + '{"id', {"quantize": "int4"}), (foreign, {}), (request("a"), {})]
    for text, settings in cases:
        batch.out.write_text(text)
        with pytest.raises(UserError, match="name another --out"):
            batch.run(**settings)
        assert batch.out.read_text() == text
    batch.out.unlink()
    with open_output(batch.out, "0", []), pytest.raises(UserError, match="another batch is writing"):
        batch.run()
    assert len(batch.started) == 1


def test_a_model_counts_by_its_weights_and_not_by_its_place(tmp_path, tiny_model):
    from safetensors.torch import load_file, save_file

    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    tensors, digests = load_file(tiny_model / "model.safetensors"), []
    for factor in (1, 2):
        save_file({name: factor * tensor for name, tensor in tensors.items()}, tmp_path / "model.safetensors")
        digests.append(batch_run.model_digest(Settings(model=str(tmp_path))))
    assert batch_run.model_digest(Settings(model=str(tiny_model))) == digests[0] != digests[1]


@pytest.mark.parametrize("name", ["chat_template.jinja", "generation_config.json", "tokenizer_config.json"])
def test_a_folder_whose_template_or_sampling_defaults_changed_is_another_model(batch, tmp_path, tiny_model, name):
    batch.usual["model"] = folder = shutil.copytree(tiny_model, tmp_path / "model")
    before = batch.run(request("a"))
    (folder / "README.md").write_text("Notes")
    assert batch.run() == before
    (folder / name).write_text('{"temperature": 0.1}')
    with pytest.raises(UserError, match="has answers of another model"):
        batch.run(request("a"), request("b"))


@pytest.mark.parametrize(
    "line", ["m in -o out", "--model m in --out out", "-i in -o out --model m", "in --config c.yaml --output-file out"]
)
def test_the_ways_to_name_the_model_and_the_files(tmp_path, monkeypatch, line):
    taken = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(batch_run, "run_batch", lambda *given: taken.append(given) or True)
    Path("in").touch()
    Path("c.yaml").write_text("model: m")
    app(["batch", *line.split(), "--max-num-seqs", "3"], standalone_mode=False)
    assert taken == [(Settings("m", max_running=3), Path("in"), Path("out"))]


def test_a_busy_or_restarting_router_is_waited_for(batch):
    batch.faults = [429] * 9 + [None, 503]
    assert batch.run(request("a"))[0]["response"]["status_code"] == 200
    batch.faults = [None] * batch_run.TRIES
    assert batch.run(request("a"), request("b"))[1]["error"]["code"] == "connection_failed"
    assert batch.run()[1]["error"] is None and batch.whole


def test_a_cluster_that_cannot_go_on_ends_the_run_and_keeps_the_answers(batch):
    batch.failure = UserError("decode-0 keeps failing")
    with pytest.raises(UserError, match="keeps failing"):
        batch.run(request("a"), request("never", status=429), host="0.0.0.0")
    assert [each["custom_id"] for each in read_results(batch.out)] == ["a"]
    assert batch.started[0].host == "127.0.0.1" and batch.started[0].api_key


def repeatable(value):
    """Without what tells of one run: the server's ids, times, and counts of cached and drafted tokens."""
    if isinstance(value, dict):
        varying = ("id", "request_id", "created", "created_at", "completed_at")
        varying += ("input_tokens", "cache_read_input_tokens")
        kept = (key for key in value if key not in varying and not key.endswith("tokens_details"))
        return {key: repeatable(value[key]) for key in kept}
    return [repeatable(item) for item in value] if isinstance(value, list) else value


def test_1000_lines_killed_halfway_end_as_an_unbroken_run(tmp_path, tiny_model):
    limits = dict.fromkeys(("/v1/chat/completions", "/v1/completions", "/v1/messages"), "max_tokens")
    routes = [*limits.items(), ("/v1/responses", "max_output_tokens")]
    lines = []
    for number in range(1000):
        url, limit = routes[number % len(routes)]
        lines.append(request(f"r{number}", f"Say {number % 10}", url, temperature=1.5, **{limit: 6}))
    lines[100], lines[900] = "{", request("r900", temperature=-1)
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    command = ["batch", tiny_model, tmp_path / "in.jsonl", "--prefill", 0, "--draft", "none", "--threads", 1]
    unbroken, broken = tmp_path / "unbroken.jsonl", tmp_path / "broken.jsonl"

    done = run_cli(*command, "--out", unbroken)
    assert done.returncode == 1 and "998 of 1,000 lines answered, 2 failed" in done.stdout, done.stderr
    with subprocess.Popen([*TWOSTROKE, *map(str, [*command, "--max-running", 8, "--out", broken])]) as process:
        try:
            halfway = lambda: broken.exists() and broken.read_bytes().count(b"\n") >= 500  # noqa: E731
            wait_for(lambda: process.poll() is not None or halfway(), interval=0.01)
            roles = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.kill()
    wait_for(lambda: not any(map(is_running, roles)), "the cluster to end with its launcher")
    kept = broken.read_bytes().split(b"\n")[:-1]
    assert 500 <= len(kept) < 900

    assert "lines are already answered" in run_cli(*command, "--out", broken).stderr
    assert set(kept) <= set(broken.read_bytes().split(b"\n"))
    results, expected = read_results(broken), read_results(unbroken)
    assert repeatable(results) == repeatable(expected) and [r["id"] for r in results] == [r["id"] for r in expected]
    assert [each["custom_id"] for each in results] == [None if n == 100 else f"r{n}" for n in range(1000)]
    Completion.model_validate(results[1]["response"]["body"])
    chats = (ChatCompletion.model_validate(each["response"]["body"]) for each in results[: 200 : 10 * len(routes)])
    assert len({chat.choices[0].message.content for chat in chats}) > 1  # one prompt, sampled
