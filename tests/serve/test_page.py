import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
PATIENCE_MS = 180_000
HOSTILE = "<script>window.ran = true</script><img src=x onerror='window.ran = true'>"


@pytest.fixture
def page(url, key):
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[offline]).new_page()
        page.set_default_timeout(PATIENCE_MS)
        page.goto(url)
        expect(page.get_by_role("alert")).to_contain_text("needs an API key")
        page.get_by_label("API key").fill(key)
        page.get_by_label("API key").press("Tab")
        page.get_by_label("Model").select_option("a/tiny")
        yield page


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
    page.get_by_label("Most tokens").fill("30000")
    say(page, "Go on.", ignore_eos=True)
    card = page.locator(".card", has_text="a/tiny")
    running = card.locator("figure", has_text="Running").locator("strong")
    page.get_by_role("link", name="Status").click()
    expect(card.locator(".replicas")).to_have_text("Replicas: 1 running")
    expect(running).to_have_text("1")
    page.get_by_role("link", name="Chat").click()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".assistant small")).to_have_text("Stopped")
    expect(running).to_have_text("0")
    assert generated() - before < 30000
