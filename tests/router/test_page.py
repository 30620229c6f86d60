"""The page, in headless Chromium."""

import asyncio
import re

import pytest
from aiohttp import web
from playwright.sync_api import expect, sync_playwright

from tests.bench.mock_server import chunk, ending, event, mock_server
from tests.support.clusters import wait_for
from tests.support.programs import require
from tests.support.scripted import scripted_router
from twostroke.router.core.sequence import DispatchError
from twostroke.router.page import page_response

HTML = '<img src=x onerror="window.ran = 1"><script>window.ran = 1</script><b>&amp;</b>'
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    chromium = require("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        loopback_only = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=chromium, args=[loopback_only, "--no-proxy-server"])


@pytest.fixture
def page(browser):
    """After the test, the page must have thrown nothing and asked no other host for anything."""
    with browser.new_context(http_credentials={"username": "", "password": "sesame"}) as context:
        page, errors, urls = context.new_page(), [], []
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        yield page
        assert not errors
        assert urls and all(url.startswith(page.url) for url in urls)


def ask(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def decoder(index, **changes):
    pages = {"kv_pages_used": 120_000, "kv_pages_total": 1_250_000, "kv_pages_cached": 800_000}
    load = {"state": "ready", "requests": 0, "waiting": 0, "busy_seconds": 0, "draft_length": 0.0}
    return {"id": f"decode-{index}", "role": "decode", "host": "vm", "pid": 4000 + index} | pages | load | changes


def tier(name, **changes):
    moved = {"bytes": 34_359_738_368, "read_bytes": 999_000, "written_bytes": 123_456_789_012_345}
    return {"tier": name, "hit_tokens": 987_654_321, "evictions": 12_345_678, "faults": 0} | moved | changes


def overview(*workers, **changes):
    totals = {"requests": 7, "waiting": 2, "generation_tokens": 0, "acceptance_length": 2.5, "draft": {"kind": "mtp"}}
    lists = {"workers": list(workers), "kv_tiers": [tier("pool"), tier("folder")]}
    return {"model": "Org/Model", "acceptance": "real"} | lists | totals | changes


@pytest.fixture
def server(page):
    """The page on a server that can fail as no router does, and as a proxy or a network can.

    `answers` has the steps of each answer in turn: bytes to send, None to cut the connection, or a coroutine function.
    `cluster` is the body of /cluster, None to cut the connection, or a coroutine function.
    """

    async def script(server, body, send):
        for step in server.answers.pop(0):
            await (step() if callable(step) else send(step))

    async def document(_):
        response = page_response()
        policy = {"content-security-policy": response.headers["content-security-policy"]}
        return web.Response(body=response.body, content_type="text/html", headers=policy)

    async def cluster(request):
        if server.cluster is None:
            request.transport.abort()
        return await server.cluster() if callable(server.cluster) else web.json_response(server.cluster)

    async def health(_):
        return web.Response()

    routes = [web.get("/", document), web.get("/cluster", cluster), web.get("/health", health)]
    with mock_server(script, routes=routes) as server:
        server.cluster, server.answers = overview(decoder(0)), []
        page.goto(server.url)
        expect(page.get_by_role("status")).to_have_text("serving")
        yield server


async def silence():
    await asyncio.Event().wait()


async def bad_gateway():
    raise web.HTTPBadGateway(text="<html>nginx</html>", content_type="text/html")


async def wrong_key():
    raise web.HTTPUnauthorized(text='{"error": {"message": "wrong key"}}')


def answer(text):
    return [chunk(content=text), ending(1, "stop")]


def assert_the_next_question_sends_what_is_on_screen(page, server, expected):
    """Sends whatever the box holds."""
    server.answers = [answer("Done")]
    page.get_by_label("Message").press("Enter")
    expect(page.locator(".user, .content")).to_have_text([*expected, "Done"])
    assert [message["content"] for message in server.bodies[-1]["messages"]] == expected


def test_chat_and_cluster_of_a_real_deployment(page, cluster):
    page.goto(cluster.url)
    expect(page.get_by_role("status")).to_have_text("serving")
    expect(page.locator("#workers tr")).to_have_text(
        [re.compile("prefill-0"), re.compile("decode-0"), re.compile("det")]
    )
    page.get_by_label("Max tokens").fill("60")
    ask(page, "Hi")
    expect(page.locator(".note")).to_contain_text("from drafts")
    body = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": 60}
    assert (
        page.locator(".content").text_content()
        == (cluster.post("/v1/chat/completions", body)["choices"][0]["message"]["content"])
    )
    assert page.locator(".draft").count() > 0
    expect(page.locator("#acceptance")).to_have_text(re.compile(r"\d\.\d\d"))
    expect(page.locator("#peak")).to_have_text(re.compile("peak [1-9]"))
    expect(page.locator("#synthetic")).to_be_hidden()
    expect(page.locator("#tiers tr")).to_have_text([re.compile(r"pool\s*[1-9][\d.]* [kM]B")])


def test_html_stays_text(page, scripted):
    worker = {"id": HTML, "role": "decode", "pid": 1, "host": HTML, "state": "ready", "requests": 0}
    scripted.overview = {"model": HTML, "acceptance": "synthetic", "generation_tokens": 0, "workers": [worker]}
    scripted.script = [f"<think>{HTML}</think>", HTML, DispatchError(503, "no_worker", HTML)]
    page.goto(scripted.url)
    ask(page, HTML)
    for selector in (".user", ".reasoning", ".content", ".note", "#model"):
        expect(page.locator(selector)).to_have_text(HTML)
    expect(page.locator("#workers")).to_contain_text(HTML)
    expect(page.locator("#synthetic")).to_be_visible()
    assert page.locator("img, b, main script").count() == 0 and page.evaluate("window.ran") is None


def test_drafts_are_coloured_and_the_conversation_goes_on_behind_a_key(page, byte_level):
    with scripted_router(byte_level, api_key="sesame") as scripted:
        scripted.script = ["1", "🦜23", "4", "56"]  # all of a step but its last token count as drafts
        scripted.overview = overview()
        page.goto(scripted.url)
        expect(page.get_by_role("status")).to_have_text("serving")
        ask(page, "First")
        expect(page.locator(".note")).to_contain_text("tokens/s")
        expect(page.locator(".draft")).to_have_text(["🦜2", "5"])
        expect(page.locator(".draft").first).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")
        page.get_by_label("Colour accepted drafts").uncheck()
        expect(page.locator(".draft").first).to_have_css("background-color", "rgba(0, 0, 0, 0)")

        ask(page, "Second")
        expect(page.locator(".note").nth(1)).to_contain_text("tokens/s")
        assert re.search("First.*1🦜23456.*Second", scripted.prompt, re.DOTALL)
        page.get_by_role("button", name="New chat").click()
        ask(page, "Third")
        expect(page.locator(".note")).to_contain_text("tokens/s")
        assert "First" not in scripted.prompt
    expect(page.get_by_role("status")).to_have_text("unreachable")


@pytest.mark.parametrize(
    ("fault", "status"),
    [(None, "unreachable"), (silence, "unreachable"), (bad_gateway, "unreachable"), (wrong_key, "key refused")],
)
def test_no_figure_outlives_the_servers_last_answer(page, server, fault, status):
    expect(page.locator("#rate")).to_have_text("0")
    before, server.cluster = server.cluster, fault
    expect(page.get_by_role("status")).to_have_text(status)
    shown = page.locator("#cluster").inner_text()
    assert not re.search(r"\d|ready", shown) and "The server" in shown
    assert not page.locator("#history").get_attribute("points")
    server.cluster = before
    expect(page.locator("#workers tr")).to_have_text([re.compile("decode-0.*ready", re.DOTALL)])
    assert "The server" not in page.locator("#cluster").inner_text()


def test_the_figures_leave_out_what_does_not_belong_in_them(page, server):
    def compared(length, golden, **more):
        return {"acceptance_length": length, "golden_acceptance_length": golden} | more

    busy = [decoder(1, requests=3, draft_length=4.0), decoder(2, requests=1, draft_length=2.0)]
    server.cluster = overview(decoder(0), *busy, decoder(3, draft_length=1.0))
    expect(page.locator("#draft-length")).to_have_text("3.5")
    expect(page.locator("#golden")).to_be_empty()

    # The cluster's 2.5 is of all draft lengths, and the golden 1.5 of the first draft alone.
    idle = decoder(1, draft_length=2.0, **compared(1.2, 1.5, acceptance_drift=True))
    server.cluster = overview(decoder(0, busy_seconds=40, **compared(None, None)), idle, golden_acceptance_length=1.5)
    expect(page.locator("#draft-length")).to_have_text("2.0")
    expect(page.locator("#acceptance")).to_have_text("2.50")
    expect(page.locator("#golden")).to_have_text("40% of the golden rate")
    expect(page.locator("#drift")).to_have_text("too low on decode-1")
    expect(page.locator("#workers tr").first).to_contain_text("in one step for 40 s")


def test_each_tier_has_its_hits_bytes_and_evictions(page, server):
    server.cluster = overview(kv_tiers=[tier("pool", bytes=0, hit_tokens=48, evictions=0), tier("redis", faults=1200)])
    rows = page.locator("#tiers tr")
    expect(rows.last.locator("span")).to_have_text(["redis", "34.4 GB", "988M", "12.3M", "1.2K"])
    expect(rows.last.locator("small")).to_have_text(["", "123 TB written", "999 kB read", "", ""])
    expect(rows.first.locator("td")).to_have_text(["pool", "0 B", "48", "0", "0"])
    expect(page.locator("#tiers .bad")).to_have_text(["1.2K"])


def test_the_last_minute_is_one_by_the_clock(page, server):
    server.cluster = overview(generation_tokens=5000)
    expect(page.locator("#peak")).to_have_text(re.compile("peak [1-9]"))
    page.evaluate("() => { const now = performance.now.bind(performance); performance.now = () => now() + 61000; }")
    expect(page.locator("#peak")).to_have_text("last minute, peak 0", timeout=30_000)


def test_several_routers_are_listed_with_the_workers(page, server):
    router = {"id": "router", "host": "vm", "pid": 7, "state": "ready", "requests": 4, "waiting": 1}
    server.cluster = overview(decoder(0), routers=[router, router | {"id": "router-1", "state": "leaving"}])
    rows = [re.compile(pattern, re.DOTALL) for pattern in (r"router.*ready\s*4\s*1", "router-1.*leaving", "decode-0")]
    expect(page.locator("#workers tr")).to_have_text(rows)


@pytest.mark.parametrize(("selector", "text"), [("#workers small", "vm, pid 4001"), ("#model", "Org/Model")])
def test_a_selection_outlives_updates(page, server, selector, text):
    server.cluster = overview(decoder(0), decoder(1))
    page.locator(selector, has_text=text).select_text()
    server.cluster = overview(decoder(2), decoder(1, requests=5), decoder(3))
    rows = [re.compile(pattern, re.DOTALL) for pattern in ("decode-2", r"decode-1.*ready\s*5", "decode-3")]
    expect(page.locator("#workers tr")).to_have_text(rows)
    assert page.evaluate("getSelection().toString()") == text


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ([chunk(content="Half"), None], "The connection closed before the answer was complete."),
        ([chunk(content="Half")], "The connection closed before the answer was complete."),
        ([chunk(content="Half"), event({"error": {"message": "no worker"}})], "no worker"),
        ([chunk(content="Half"), b"data: <html>\n\n", silence], "The answer arrived damaged."),
        ([bad_gateway], "The server answered with status 502."),
        ([wrong_key], "wrong key"),
        ([chunk(reasoning="Hm"), ending(1)], "cut at the token limit"),
    ],
)
def test_a_question_without_an_answer_is_explained_and_then_sent_once(page, server, steps, words):
    server.answers = [answer("One"), steps]
    ask(page, "First")
    expect(page.locator(".note")).to_contain_text("tokens/s")
    ask(page, "Second")
    expect(page.locator(".withdrawn")).to_contain_text(words)
    wait_for(lambda: not server.open, "the page to hang up")
    assert_the_next_question_sends_what_is_on_screen(page, server, ["First", "One", "Second"])
    expect(page.locator(".withdrawn")).to_have_count(0)


def test_a_question_to_a_server_that_is_gone(page, byte_level):
    with scripted_router(byte_level) as scripted:
        page.goto(scripted.url)
    ask(page, "Hi")
    expect(page.locator(".note.bad")).to_have_text("The server can't be reached.")
    expect(page.get_by_label("Message")).to_have_value("Hi")


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([silence], ["First\n\nSecond"]),
        ([chunk(reasoning="Hm"), silence], ["First\n\nSecond"]),
        ([chunk(content="Half"), silence], ["First", "Half", "Second"]),
    ],
)
def test_stop_works_whatever_the_fields_hold_and_loses_nothing(page, server, steps, expected):
    server.answers = [steps]
    ask(page, "First")
    if len(steps) > 1:
        expect(page.locator(".turn")).to_contain_text(re.compile("Hm|Half"))
    page.get_by_label("Message").fill("Second")
    page.get_by_label("Max tokens").press("Enter")  # which is no click on Stop
    page.get_by_label("Temperature").fill("9")
    wait_for(lambda: server.open)
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".note")).to_have_text("Stopped.")
    expect(page.locator(".user")).to_have_count(len(steps) - 1)
    wait_for(lambda: not server.open, "the page to hang up")
    page.get_by_label("Temperature").fill("1")
    assert_the_next_question_sends_what_is_on_screen(page, server, expected)
    assert len(server.bodies) == 2


def test_a_new_chat_leaves_nothing_of_an_answer_under_way(page, server):
    server.answers = [[chunk(content="Half"), silence]]
    ask(page, "First")
    expect(page.locator(".content")).to_have_text("Half")
    page.get_by_role("button", name="New chat").click()
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    page.get_by_label("Message").press_sequentially("Second")
    assert_the_next_question_sends_what_is_on_screen(page, server, ["Second"])


@pytest.mark.parametrize("width", [320, 390, 1280])
def test_nothing_is_cut_off(page, server, width):
    page.set_viewport_size({"width": width, "height": 700})
    worker = decoder(0, host="twostroke-decode-7d9f8b6c5d-x2x9z.internal", requests=256, waiting=1024, busy_seconds=9)
    server.cluster = overview(worker, model="Organisation/Long-Model-Name-235B-A22B-Instruct-2507-FP8")
    server.answers = [[chunk(content="word " * 900 + "w" * 200), ending(900)]]
    ask(page, "Hi")
    expect(page.locator("#workers")).to_contain_text("x2x9z")
    expect(page.locator(".note")).to_contain_text("cut at the token limit")
    expect(page.locator(".note")).to_be_in_viewport(ratio=0.99)
    wider_than_their_box = "(all) => all.filter((e) => e.scrollWidth > e.clientWidth + 1).map((e) => e.outerHTML)"
    assert page.locator("html, header, section, div, dt, dd, td").evaluate_all(wider_than_their_box) == []
