"""Real models over a real folder: a stored page has the bits of a computed one, and no other model finds it."""

import contextlib
import random
import re
import shutil
import time
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support.engines import one, prompt
from tests.support.tiers import TieredPair
from tests.support.tiny_families import edit_tensors, write_family
from twostroke.cluster.messages import Fingerprint
from twostroke.cluster.sampling import SamplingParams
from twostroke.cluster.settings import Settings
from twostroke.decode.engine import make_decode_engine
from twostroke.engine.engine import Engine
from twostroke.engine.executor.payloads import keeper_of
from twostroke.engine.executor.start import load_executor
from twostroke.engine.kv_cache.tiers import loading
from twostroke.engine.loader import kv_namespace
from twostroke.engine.runner.plan import Identity
from twostroke.engine.worker import make_tiers

PARAMS = SamplingParams(40, temperature=0.7, seed=3, logprobs=2)
FIRST = prompt(230)
USUAL = {"kv_tokens": 2048, "max_running": 4, "max_model_len": 512, "device": "cpu", "threads": 1, "draft_length": "2"}
NEWER = ["qwen3_5_text", "deepseek_v4"]
OTHERS = ["mistral", "gpt_oss", "deepseek_v32", "gemma4_text small", "deepseek_v4 dspark"]


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A tiny model computes so fast that, on a busy machine, loading would give way."""
    monkeypatch.setattr(loading, "SLACK_SECONDS", 60)


class Served(TieredPair):
    def __init__(self, model, store, split=False, **flags):
        self.settings = settings = Settings(model=str(model), kv_store=store and str(store), **USUAL | flags)
        engines = (make_decode_engine(settings, load_executor(settings)) if wanted else None for wanted in (1, split))
        decode, prefill = engines
        super().__init__(decode, prefill, lambda engine: make_tiers(settings, engine, lambda: None))

    def step(self):
        super().step()
        if all(worker.engine.idle for worker in self.workers):
            time.sleep(0.001)

    def cold(self, tokens, params=PARAMS):
        """Leaves the pools empty, and their pages spoilt. Gives the text, and the tokens that were not computed."""
        for worker in self.workers:
            for pool in worker.engine.cache.pools:
                pool.reset()
            runner = getattr(worker.engine.executor, "runner", worker.engine.executor)
            for cache in runner._storage.caches.values():
                cache.tensor[1:] = 1
        answer = self.serve(tokens, params)
        return (answer.tokens, answer.logprobs), answer.outputs[0].cached_tokens

    def computed_alone(self, tokens):
        answer = one(Engine(self.decode.engine.executor, cache_pages=0), tokens, PARAMS)
        return answer.tokens, answer.logprobs

    def boundary(self, length):
        return self.decode.engine.cache.boundary(length)


def entries(store):
    return sorted(store.glob("twostroke-kv/*/*"))


def converse(served):
    """Two turns, each on empty pools, and each again."""
    first = served.computed_alone(FIRST)
    second = [*FIRST, *first[0], *prompt(20, 1)]
    expected = served.computed_alone(second)
    assert served.cold(FIRST) == (first, 0)
    alignment = served.decode.engine.cache.layout.alignment
    assert served.cold(second) == (expected, (len(FIRST) + 39) // alignment * alignment)
    assert served.cold(second) == (expected, served.boundary(len(second)))
    assert served.cold(FIRST) == (first, served.boundary(len(FIRST)))
    assert served.total("errors") == served.total("damaged") == 0


@pytest.mark.parametrize("name", [*NEWER, *map(long, OTHERS)])
@pytest.mark.parametrize("flags", [{"split": True}, long({"overlap": "on", "step_tokens": 50})])
def test_a_conversation_from_the_store_has_the_same_bits(family, tmp_path, name, flags):
    converse(Served(family(name)[0], tmp_path, **flags))


def test_a_conversation_from_the_hosts_memory_has_the_same_bits(tiny_model, tiny_head):
    served = Served(tiny_model, None, draft=str(tiny_head), kv_host_bytes=2**24, overlap="on")
    converse(served)
    assert served.total("hit_tokens", "host") > 700


@pytest.mark.long
@pytest.mark.parametrize("name", [*NEWER, "llama", "deepseek_v3"])
@pytest.mark.parametrize("dp_attention", [False, True])
def test_a_page_that_any_rank_cannot_read_is_computed(family, tmp_path, name, dp_attention):
    served = Served(family(name)[0], tmp_path, tp=2, dp_attention=dp_attention)
    with contextlib.closing(served.decode.engine.executor):
        converse(served)
        expected = served.computed_alone(FIRST)
        for rank in range(2):
            for spoil in (lambda path: path.unlink(), lambda path: path.write_bytes(b"x" * path.stat().st_size)):
                for path in entries(tmp_path):
                    if keeper_of((0, bytes.fromhex(path.name.rpartition("-")[2])), 2) == rank:
                        spoil(path)
                text, hit = served.cold(FIRST)
                assert text == expected and hit < served.boundary(len(FIRST))
        assert served.total("damaged") > 0


@pytest.mark.parametrize("name", NEWER)
def test_damaged_entries_change_no_bit(family, tmp_path, name):
    served, rng = Served(family(name)[0], tmp_path), random.Random(0)
    expected = served.computed_alone(FIRST)

    def flipped(content):
        at = rng.randrange(len(content))
        return content[:at] + bytes([content[at] ^ 1 << rng.randrange(8)]) + content[at + 1 :]

    def of_another(content):
        others = (path.read_bytes() for path in entries(tmp_path))
        return next((other for other in others if len(other) == len(content) and other != content), b"")

    for spoil in (flipped, flipped, of_another, lambda content: content[: len(content) // 2]):
        served.cold(FIRST)
        before = served.total("damaged")
        for path in [path for path in entries(tmp_path) if rng.random() < 0.5]:
            path.write_bytes(spoil(path.read_bytes()))
        text, hit = served.cold(FIRST)
        assert text == expected and hit < served.boundary(len(FIRST)) and served.total("damaged") > before


def one_late_value(tensors):
    """The fingerprint samples only the start of each tensor."""
    name = next(name for name in sorted(tensors) if "embed" in name or "eh_proj" in name)
    tensors[name][-1, -1] += 1


def change_rope(folder):
    config = (folder / "config.json").read_text()
    changed = re.sub(r'(rope_theta": )(\d+)', lambda found: f"{found[1]}{2 * int(found[2])}", config)
    assert changed != config
    (folder / "config.json").write_text(changed)


CHANGES = {
    "nothing but its folder": lambda folder: {},
    "weights": lambda folder: edit_tensors(folder, one_late_value) or {},
    "rope": lambda folder: change_rope(folder) or {},
    "precision": lambda folder: {"kv_dtype": "float16"},
    "quantization": lambda folder: {"quantize": "int8"},
    "draft": lambda folder: {"draft": "lookup"},
}


@pytest.mark.parametrize("name", ["deepseek_v3", *map(long, NEWER)])
def test_another_model_gets_no_hit(family, tmp_path, name):
    folder, store, params = family(name)[0], tmp_path / "store", replace(PARAMS, max_tokens=1)
    first = Served(folder, store)
    assert first.cold(FIRST, params)[1] == 0
    hits = {}
    for what, change in CHANGES.items():
        copy = shutil.copytree(folder, tmp_path / what)
        hits[what] = Served(copy, store, **change(copy)).cold(FIRST, params)[1]
    hits["salt"] = first.serve(FIRST, params, cache_salt="another").outputs[0].cached_tokens
    assert {what: hit for what, hit in hits.items() if hit} == {"nothing but its folder": first.boundary(len(FIRST))}


def test_weights_that_change_in_place_and_a_heads_weights_give_no_hit(tiny_model, tiny_head, tmp_path):
    model, head = shutil.copytree(tiny_model, tmp_path / "model"), shutil.copytree(tiny_head, tmp_path / "head")
    hits = []
    for changed in (None, None, head, model, None):
        if changed:
            edit_tensors(changed, one_late_value)
        hits.append(Served(model, tmp_path, draft=str(head)).cold(FIRST, replace(PARAMS, max_tokens=1))[1])
    assert hits == [0, 224, 0, 0, 224]


@pytest.mark.parametrize("file", ["kernels/cpu/attention.py", "kv_cache/storage.py", "kv_cache/layout.py", "runner.py"])
def test_code_that_computes_or_places_kv_is_part_of_an_entrys_name(tiny_model, monkeypatch, file):
    settings, identity = Settings(model=str(tiny_model)), Identity(Fingerprint({}), {})
    before, read = kv_namespace.kv_namespace(settings, identity), Path.read_bytes
    monkeypatch.setattr(kv_namespace, "source_digest", kv_namespace.source_digest.__wrapped__)
    assert kv_namespace.kv_namespace(settings, identity) == before
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + b"#" * path.match(file))
    assert kv_namespace.kv_namespace(settings, identity) != before


def test_an_answer_is_stored_with_the_kv_of_a_smaller_model_that_never_drafted(family, tmp_path):
    small = write_family(tmp_path / "small", "qwen2", hidden_size=32, use_sliding_window=False)
    served, params = Served(family("llama")[0], tmp_path / "decoded", draft=str(small)), replace(PARAMS, max_tokens=170)
    (answer, _), _ = served.cold(FIRST[:20], replace(params, draft_length=0))
    again = Served(family("llama")[0], tmp_path / "prefilled", draft=str(small))
    again.cold(FIRST[:20] + answer, replace(params, max_tokens=1))
    decoded, prefilled = (
        {path.name: path.read_bytes() for path in entries(tmp_path / own)} for own in ("decoded", "prefilled")
    )
    assert len(decoded) >= 11 and decoded == prefilled
