"""The page in Chromium: against the real server, and under a route prefix against one that fails on cue."""

import asyncio
import json
import queue
import shutil
import threading
from contextlib import closing

import pytest
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import PlainTextResponse, StreamingResponse
from playwright.sync_api import expect, sync_playwright

from rayllm.api import operations
from tests.images.models import as_file, as_url, noise
from tests.servers import free_port, wait_until

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
PATIENCE_MS = 120_000
HOSTILE = "<script>window.ran = true</script><img src=x onerror='window.ran = true'>"


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[offline])


@pytest.fixture
def tab(browser):
    errors = []
    with closing(browser.new_page()) as tab:
        tab.set_default_timeout(PATIENCE_MS)
        tab.on("pageerror", lambda error: errors.append(error))
        yield tab
    assert not errors


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_label("API key").press("Tab")


@pytest.fixture
def page(tab, url, key):
    tab.goto(url)
    expect(tab.get_by_role("alert")).to_contain_text("needs an API key")
    enter_key(tab, key)
    tab.get_by_label("Model").select_option("a/tiny")
    return tab


def say(page, text, **more):
    """Sends a message, and adds fields that the page does not offer to its request."""
    page.route(
        "**/completions",
        lambda route: route.continue_(post_data=json.dumps(route.request.post_data_json | more)),
    )
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def test_markup_in_a_reply_stays_text(page):
    say(page, HOSTILE, guided_choice=[HOSTILE])
    expect(page.locator(".assistant")).to_contain_text(HOSTILE)
    expect(page.locator(".user")).to_have_text(HOSTILE)
    assert page.locator("#messages script, #messages img").count() == 0 and not page.evaluate("window.ran")


def test_the_status_view_shows_a_stream_until_it_is_stopped(page, http):
    def generated():
        return sum(model["generated_tokens"] for model in http.get("/status").json()["models"])

    before = generated()
    page.get_by_text("Settings").click()
    page.get_by_label("Max tokens").fill("30000")
    say(page, "Go on.", ignore_eos=True)
    card = page.locator(".card", has_text="a/tiny")
    running = card.locator("figure", has_text="Running").locator("strong")
    page.get_by_role("link", name="Status").click()
    expect(card.locator(".replicas")).to_have_text("Replicas: 1 running")
    expect(running).to_have_text("1")
    page.get_by_role("link", name="Chat").click()
    expect(page.locator(".assistant .text")).not_to_be_empty()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".assistant small")).to_have_text("Stopped")
    expect(running).to_have_text("0")
    assert generated() - before < 30000


class ScriptedServer:
    """Serves the real page under /llm. Each reply is whatever the test puts in `cues`."""

    def __init__(self):
        self.port = free_port()
        self.cues = queue.SimpleQueue()  # text, or {"finish_reason": ...}
        self.requests = []
        self.replicas = {"first": {"RUNNING": 1}, "second": {"RUNNING": 1}}
        self.keys = None
        self.is_deployed = True
        api = FastAPI()
        for path in operations.PAGE_FILES:
            api.add_api_route(path, operations.page)
        for path, route in ("/status", self.status), ("/v1/models", self.models), ("/v1/chat/completions", self.chat):
            api.add_api_route(path, route, methods=["GET", "POST"])
        self.app = FastAPI()
        self.app.mount("/llm", api)

    def refusal(self, request):
        if not self.is_deployed:  # as Ray's proxy answers
            return PlainTextResponse("Path '/llm' not found.", 404)
        if self.keys and request.headers.get("Authorization", "").removeprefix("Bearer ") not in self.keys:
            return PlainTextResponse("", 401)

    async def status(self, request: Request):
        load = {"problem": None, "running": 3, "waiting": 0, "cache_usage": 0, "generated_tokens": 0}
        models = [{"name": name, "replicas": replicas, **load} for name, replicas in self.replicas.items()]
        return self.refusal(request) or {"models": models}

    async def models(self, request: Request):
        def card(name):
            return {"id": name, "parent": None, "max_images": 8 * (name == "second")}

        return self.refusal(request) or {"data": [card(name) for name in self.replicas]}

    async def chat(self, request: Request):
        async def events():
            while self.requests[-1] is body:
                if self.cues.empty():
                    await asyncio.sleep(0.01)
                    continue
                cue = self.cues.get()
                choice = {"delta": {"content": cue}} if isinstance(cue, str) else {"delta": {}, **cue}
                yield f"data: {json.dumps({'choices': [choice]})}\n\n"
                if "finish_reason" in choice:
                    return

        self.requests.append(body := await request.json())
        return self.refusal(request) or StreamingResponse(events())

    def reply(self, text, finish_reason="stop"):
        self.cues.put(text)
        self.cues.put({"finish_reason": finish_reason})

    def history(self):
        return [message["content"] for message in self.requests[-1]["messages"]]

    def start(self):
        config = uvicorn.Config(self.app, port=self.port, log_level="critical", timeout_graceful_shutdown=0)
        self.server = uvicorn.Server(config)
        self.thread = threading.Thread(target=self.server.run)
        self.thread.start()
        wait_until(lambda: self.server.started)

    def stop(self):
        self.server.should_exit = True
        self.thread.join()


@pytest.fixture
def server(tab):
    server = ScriptedServer()
    server.start()
    tab.add_init_script("{ const own = setTimeout; setTimeout = (run, ms) => own(run, ms / 10) }")  # polls sooner
    tab.goto(f"http://127.0.0.1:{server.port}/llm")
    tab.get_by_label("Model").select_option("second")
    yield server
    server.stop()


def finish(tab, server, prompt, text, finish_reason="stop"):
    before = len(server.requests)
    say(tab, prompt)
    expect(tab.get_by_role("button", name="Stop")).to_be_visible()
    while len(server.requests) == before:
        tab.wait_for_timeout(10)
    server.reply(text, finish_reason)
    expect(tab.get_by_role("button", name="Send")).to_be_visible()


def test_an_outage_is_told_and_ends(tab, server):
    say(tab, "Hello")
    server.cues.put("Once upon")
    expect(tab.locator(".text")).to_have_text("Once upon")
    server.stop()
    expect(tab.locator(".assistant small")).to_have_text("Cut off. The connection to the server was lost.")
    expect(tab.get_by_role("alert")).to_have_text("The server cannot be reached.")
    tab.get_by_role("link", name="Status").click()
    expect(tab.locator("#stale")).to_contain_text("Not live")
    expect(tab.locator(".card strong")).to_have_text(["?"] * 8)

    server.is_deployed = False
    server.start()
    expect(tab.get_by_role("alert")).to_have_text("The server is not serving (HTTP 404).")
    del server.replicas["first"]
    server.is_deployed = True
    expect(tab.locator(".card h2")).to_have_text(["second"])
    expect(tab.locator("figure", has_text="Running").locator("strong")).to_have_text("3")
    expect(tab.locator("#stale")).to_be_hidden()
    tab.get_by_role("link", name="Chat").click()
    expect(tab.get_by_role("alert")).to_have_count(0)

    server.reply("Hi")
    tab.get_by_role("button", name="Retry").click()
    expect(tab.locator(".text")).to_have_text(["Hi"])
    assert server.history() == ["Hello"]


def test_the_card_of_a_model_that_is_gone_goes_and_the_choice_stays(tab, server):
    del server.replicas["second"]
    expect(tab.locator(".card h2")).to_have_text(["first"])
    expect(tab.locator("option:checked")).to_have_text("second (not served)")


def test_a_message_without_a_reply_goes_back_into_the_box(tab, server):
    server.is_deployed = False
    expect(tab.locator("#notice")).to_be_visible()
    say(tab, "A long message")
    expect(tab.locator("#failure")).to_contain_text("Not sent. The server is not serving")
    expect(tab.get_by_label("Message")).to_have_value("A long message")

    server.is_deployed = True
    expect(tab.get_by_role("alert")).to_have_count(0)
    tab.get_by_role("button", name="Send").click()
    tab.get_by_label("Message").fill("and more")
    tab.get_by_role("button", name="Stop").press("Enter")
    expect(tab.locator("#failure")).to_contain_text("Stopped before any reply")
    expect(tab.get_by_label("Message")).to_have_value("A long message\n\nand more")
    expect(tab.get_by_label("Message")).to_be_focused()
    expect(tab.locator(".message")).to_have_count(0)


def test_a_double_click_on_send_sends_once_and_stops_nothing(tab, server):
    tab.get_by_label("Message").fill("Hello")
    tab.get_by_role("button", name="Send").dblclick()
    server.reply("Hi")
    expect(tab.locator(".text")).to_have_text("Hi")
    assert len(server.requests) == 1


def test_the_token_limit_and_bad_settings_are_told(tab, server):
    def set_to(label, value):
        tab.get_by_text("Settings").click()
        tab.get_by_label(label).fill(value)
        tab.get_by_text("Settings").click()

    set_to("Temperature", "3")
    finish(tab, server, "Hello", "Once upon", "length")
    expect(tab.locator(".assistant small")).to_contain_text("Cut off at the token limit")
    assert server.requests[0]["temperature"] == 3
    finish(tab, server, "Go on", "a time", "abort")
    expect(tab.locator(".assistant small").last).to_have_text("Cut off. The model was paused.")
    set_to("Top-p", "2")
    say(tab, "Again")
    expect(tab.locator("#failure")).to_contain_text("Top-p: ")
    expect(tab.get_by_label("Top-p")).to_be_focused()
    expect(tab.get_by_label("Message")).to_have_value("Again")


def test_a_wrong_key_is_told_from_none_and_a_new_key_keeps_the_model(tab, server):
    server.keys = ["right"]
    expect(tab.get_by_role("alert")).to_contain_text("needs an API key")
    for key, message in ("wrong", "does not accept this API key"), ("\N{LEFT DOUBLE QUOTATION MARK}a", "character"):
        enter_key(tab, key)
        expect(tab.get_by_role("alert")).to_contain_text(message)
    enter_key(tab, "right")
    expect(tab.get_by_role("alert")).to_have_count(0)
    expect(tab.get_by_label("Model")).to_have_value("second")


def test_a_model_that_is_starting_says_so(tab, server):
    server.replicas["second"] = {"STARTING": 1}
    say(tab, "Hello")
    expect(tab.locator(".assistant small")).to_have_text("second is starting…")


def test_a_reload_keeps_the_chat_the_draft_and_the_model(tab, server):
    finish(tab, server, "One", "Two")
    say(tab, "Three")
    server.cues.put("Fo")
    expect(tab.locator(".text")).to_have_text(["Two", "Fo"])
    tab.get_by_label("Message").fill("Five")
    tab.reload()
    expect(tab.locator(".user, .text")).to_have_text(["One", "Two", "Three", "Fo"])
    expect(tab.locator(".assistant small").last).to_contain_text("Cut off")
    expect(tab.get_by_label("Message")).to_have_value("Five")
    finish(tab, server, "Five", "Six")
    assert (server.history(), server.requests[-1]["model"]) == (["One", "Two", "Three", "Fo", "Five"], "second")
    tab.get_by_role("button", name="New chat").click()
    tab.reload()
    expect(tab.get_by_label("Model")).to_have_value("second")
    expect(tab.locator(".message")).to_have_count(0)


PASTE = """async (box, bytes) => {
  const clipboardData = new DataTransfer();
  clipboardData.items.add(new File([new Uint8Array(bytes)], "pasted.png", { type: "image/png" }));
  box.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
}"""


def test_images_are_uploaded_or_pasted_and_stay_in_the_history(tab, server):
    small, large = as_file(noise(8, 8)), as_file(noise(2100, 200))
    files = {"large.png": large, "small.png": small, "notes.png": b"text"}
    with tab.expect_file_chooser() as chooser:
        tab.get_by_role("button", name="Add image").click()
    chooser.value.set_files([{"name": name, "mimeType": "image/png", "buffer": data} for name, data in files.items()])
    expect(tab.locator("#failure")).to_contain_text("notes.png is not an image")
    tab.get_by_label("Remove image 2").click()
    tab.get_by_role("textbox", name="Message").evaluate(PASTE, list(small))
    expect(tab.locator("#attached img")).to_have_count(2)
    finish(tab, server, "Look.", "Noise.")
    tab.reload()
    expect(tab.locator(".user img")).to_have_count(2)
    finish(tab, server, "Sure?", "Yes.")
    (scaled, pasted, text), *later = server.history()
    assert scaled["image_url"]["url"].startswith("data:image/jpeg") and pasted["image_url"]["url"] == as_url(small)
    assert (text["text"], later) == ("Look.", ["Noise.", "Sure?"])
    tab.get_by_label("Model").select_option("first")
    expect(tab.get_by_role("button", name="Add image")).to_be_hidden()
