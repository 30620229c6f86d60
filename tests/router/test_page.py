"""The page, in headless Chromium."""

import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.scripted import scripted_router
from twostroke.router.core.sequence import DispatchError

HTML = '<img src=x onerror="window.ran = 1"><script>window.ran = 1</script><b>&amp;</b>'
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if chromium is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium on the PATH")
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
        assert all(url.startswith(page.url) for url in urls)


def ask(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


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
        page.goto(scripted.url)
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
