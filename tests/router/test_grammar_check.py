"""The router compiles a grammar for real before it answers: once, within limits, and only while somebody waits."""

import asyncio
import json
import shutil
import socket

import msgpack
import openai
import pytest

from tests.support.clusters import is_running, wait_for
from tests.support.grammars import grammar_processes, multiples, record
from tests.support.scripted import scripted_router
from twostroke.cluster.errors import UserError
from twostroke.router.api import grammar
from twostroke.router.api.errors import ApiError
from twostroke.router.api.grammar import Constraint, GrammarCheck
from twostroke.text.grammar.launcher import Launcher, Say
from twostroke.text.tokenizer import load_spec

SET = record(tags={"type": "array", "uniqueItems": True})
HEAVY = [f"start: %json {json.dumps(multiples(64, first))}" for first in (86400, 90000)]  # unmarked, so as they are


class CountingLauncher(Launcher):
    launches = 0

    def launch(self):
        self.launches += 1
        return super().launch()


@pytest.fixture
def launcher(tiny_model):
    made = CountingLauncher(str(tiny_model))
    made.start()
    yield made
    made.stop()


@pytest.fixture(scope="module")
def router(tiny_model):
    with scripted_router(tiny_model) as running:
        yield running


async def until(condition):
    return await asyncio.to_thread(wait_for, condition)


def test_a_grammar_is_compiled_once_for_all_who_ask(launcher):
    async def scenario():
        check, good = GrammarCheck(launcher), Constraint("guided_regex", "start: /a+/")
        leaving, *staying = (asyncio.create_task(check.check(good)) for _ in range(3))
        await asyncio.sleep(0)
        leaving.cancel()
        await asyncio.gather(*staying)
        await check.check(good)

    asyncio.run(scenario())
    assert launcher.launches == 1


def test_slow_compiles_make_no_quick_one_wait_and_end_when_their_clients_leave(launcher, monkeypatch):
    monkeypatch.setattr(grammar, "_QUICK_COMPILES", 1)
    monkeypatch.setattr(grammar, "_SLOW_COMPILES", 1)
    monkeypatch.setattr(grammar, "COMPILE_SECONDS", 10**6)
    before = grammar_processes()

    async def scenario():
        check = GrammarCheck(launcher)
        slow = [asyncio.create_task(check.check(Constraint("tools", heavy))) for heavy in HEAVY]
        await asyncio.sleep(0)
        await check.check(Constraint("guided_regex", "start: /a+/"))
        assert not any(task.done() for task in slow)
        busy = await until(lambda: grammar_processes() - before)
        for task in slow:
            task.cancel()
        await until(lambda: not any(map(is_running, busy)))

    asyncio.run(scenario())


def test_the_limit_binds_the_real_compile_and_names_the_tool(launcher, monkeypatch):
    monkeypatch.setattr(grammar, "COMPILE_SECONDS", 0.4)
    rule = grammar.json_rule(multiples(4), where="tool 'days'")
    with pytest.raises(ApiError, match="tools: tool 'days': the grammar is too complex"):
        asyncio.run(GrammarCheck(launcher).check(Constraint("tools", f"start: {rule}")))


def test_a_compile_that_is_killed_early_is_no_verdict_on_the_grammar(launcher, monkeypatch):
    def dying():
        monkeypatch.undo()
        ours, theirs = socket.socketpair()
        theirs.sendall(msgpack.packb([Say.AT, ""]))
        theirs.shutdown(socket.SHUT_WR)
        held.append(theirs)
        return ours

    held = []
    monkeypatch.setattr(launcher, "launch", dying)
    asyncio.run(GrammarCheck(launcher).check(Constraint("guided_regex", "start: /a+/")))
    held.pop().close()
    assert launcher.launches == 1


def tools(strict):
    plain = {"type": "function", "function": {"name": "ping", "strict": True}}
    return [plain, {"type": "function", "function": {"name": "tag", "parameters": SET, "strict": strict}}]


def test_a_refusal_names_the_tool_and_the_keyword(router):
    router.chat(tools=tools(False), tool_choice="required")
    with pytest.raises(openai.BadRequestError, match=r"tag.*`uniqueItems` at #/properties/tags can.*t be enforced"):
        router.chat(tools=tools(True), tool_choice="required", stream=True)


def test_only_a_response_format_that_can_be_strict_and_is_not_skips_a_keyword(router):
    router.chat(response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": SET}})
    for fields in (
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SET, "strict": True}}},
        {"response_format": {"type": "json_object", "schema": SET}},
        {"guided_json": SET},
    ):
        with pytest.raises(openai.BadRequestError, match="uniqueItems"):
            router.chat(extra_body=fields)


def test_a_tokenizer_that_a_launcher_fails_to_convert_is_not_cached(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("TWOSTROKE_CACHE", str(tmp_path / "cache"))
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "tokenizer.json").write_text("{}")
    launcher = Launcher(str(model))
    launcher.wait_until_loaded()
    launcher.stop()
    with pytest.raises(UserError, match="cannot load the tokenizer"):
        load_spec(model)
