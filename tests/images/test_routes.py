"""Images in each dialect, and the downloading of URLs. Every URL here is this test's own server on loopback."""

import base64
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import httpx
import openai
import pytest

from rayllm import LLM, RequestError, SamplingParams
from rayllm.api.metrics import Metrics
from rayllm.batch.local_model import LocalModel
from rayllm.deployments.settings import AppSettings
from rayllm.engine.inputs import image_urls
from tests.api.scripted import serving
from tests.images.models import IMAGE, Reference, as_file, as_url, noise

CAT, DOG = as_file(noise(40, 24)), as_file(noise(24, 40, seed=1))
MARKER = "<boi><image><eoi>"
SIGNED = "/a%3Ab%2C%28c%29?signature=d%2Fe%3D+"
LETTERS = {"allowed_token_ids": list(range(64, 90))}


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    folder = Reference(tmp_path_factory.mktemp("model"), "qwen3_vl").folder
    limits = {"limit_mm_per_prompt": {"image": 3}, "allowed_media_domains": ["localhost"]}
    with LLM(folder, device="cpu", num_gpu_blocks_override=256, **limits) as llm:
        yield llm


@pytest.fixture(scope="module")
def url(llm):
    with serving(LocalModel("eyes", llm.llm_engine, Metrics().of("eyes"), {})) as url:
        yield url


@pytest.fixture(scope="module")
def host():
    """Gives its port, and the paths that it was asked for."""
    asked, over = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def handle(self):
            if self.connection.recv(1, socket.MSG_PEEK) == b"\x16":  # a TLS handshake, which gets plain text
                self.connection.recv(1 << 16)
                self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")
            else:
                super().handle()

        def do_GET(self):
            asked.append(self.path)
            moves = {"/moved": "/cat", "/loop": "/loop", "/away": f"http://127.0.0.1:{server.server_port}/private"}
            moves["/signed"] = SIGNED
            self.send_response(302 if self.path in moves else 404 if self.path == "/missing" else 200)
            self.send_header("Location", moves.get(self.path, ""))
            self.end_headers()
            if self.path == "/slow":
                over.wait()
            else:
                self.wfile.write(CAT * (9 if self.path == "/large" else 1))

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server.server_port, asked
        over.set()
        server.shutdown()


def part(source):
    return {"type": "image_url", "image_url": {"url": source if isinstance(source, str) else as_url(source)}}


def post(url, *parts, **fields):
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 8, "temperature": 0, **LETTERS, **fields}
    return httpx.post(f"{url}/v1/chat/completions", json=body, timeout=60)


def refusal(response):
    assert response.status_code == 400
    return response.json()["error"]["message"]


def reply_to(llm, prompt, *images):
    params = SamplingParams(temperature=0, max_tokens=8, **LETTERS)
    (output,) = llm.generate({"prompt": prompt, "multi_modal_data": {"image": [*images]}}, params, use_tqdm=False)
    return output.outputs[0].text, len(output.prompt_token_ids)


def test_every_dialect_shows_the_model_the_same_images_across_turns(llm, url):
    prompt = f"<|user|>{MARKER}What?</s><|assistant|>A cat.</s><|user|>And{MARKER}</s><|assistant|>"
    expected = reply_to(llm, prompt, CAT, DOG)
    assert expected != reply_to(llm, prompt, DOG, CAT)

    def history(image, text="text"):
        first, second = [image(CAT), {"type": text, "text": "What?"}], [{"type": text, "text": "And"}, image(DOG)]
        turns = ("user", first), ("assistant", "A cat."), ("user", second)
        return [{"role": role, "content": content} for role, content in turns]

    client, options = openai.OpenAI(base_url=f"{url}/v1", api_key="-"), {"extra_body": LETTERS | {"temperature": 0}}
    chat = client.chat.completions.create(model="eyes", messages=history(part), max_tokens=8, **options)
    assert (chat.choices[0].message.content, chat.usage.prompt_tokens) == expected
    items = history(lambda data: {"type": "input_image", "image_url": as_url(data)}, "input_text")
    response = client.responses.create(model="eyes", input=items, max_output_tokens=8, **options)
    assert (response.output_text, response.usage.input_tokens) == expected
    messages, turns = anthropic.Anthropic(base_url=url, api_key="-").messages, history(block)
    message = messages.create(model="eyes", messages=turns, max_tokens=8, **options)
    assert (message.content[0].text, messages.count_tokens(model="eyes", messages=turns).input_tokens) == expected
    assert httpx.post(f"{url}/tokenize", json={"messages": history(part)}).json()["count"] == expected[1]
    pictures = {CAT: {"type": "image_pil", "image_pil": noise(40, 24)}, DOG: part(DOG)}
    (output,) = llm.chat(history(pictures.get), SamplingParams(temperature=0, max_tokens=8, **LETTERS), use_tqdm=False)
    assert (output.outputs[0].text, len(output.prompt_token_ids)) == expected


def block(data):
    return {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()},
    }


def test_a_tools_result_may_be_an_image(llm, url, monkeypatch):
    requests, add = [], llm.llm_engine.output_processor.add
    monkeypatch.setattr(
        llm.llm_engine.output_processor, "add", lambda request: requests.append(request) or add(request)
    )
    question, call = {"role": "user", "content": "Look."}, {"name": "look", "arguments": "{}"}
    chat = [{"role": "assistant", "tool_calls": [{"id": "a", "function": call}]}]
    chat += [{"role": "tool", "tool_call_id": "a", "content": [part(CAT)]}]
    items = [{"type": "function_call", "call_id": "a", **call}]
    items += [
        {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_image", "image_url": as_url(CAT)}]}
    ]
    turns = [{"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}]
    turns += [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [block(CAT)]}]}]
    for path, key, history in (
        ("chat/completions", "messages", chat),
        ("responses", "input", items),
        ("messages", "messages", turns),
    ):
        body = {key: [question, *history], "max_tokens": 1, "max_output_tokens": 1}
        assert httpx.post(f"{url}/v1/{path}", json=body).status_code == 200
    assert [[item.data for item in request.media] for request in requests] == [[CAT]] * 3
    assert len({tuple(request.prompt_token_ids) for request in requests}) == 1


def test_a_block_without_its_list_is_refused_and_a_hosted_result_is_left_out(url):
    def count(content):
        return httpx.post(f"{url}/v1/messages/count_tokens", json={"messages": [{"role": "user", "content": content}]})

    text = {"type": "text", "text": "What?"}
    for content in block(CAT), text, [{"type": "tool_result", "tool_use_id": "a", "content": block(CAT)}]:
        assert "content: Input should be a valid list" in refusal(count(content))
    hosted = {"web_fetch_tool_result": {"type": "web_fetch_result"}, "mcp_tool_result": [block(CAT)]}
    for kind, content in hosted.items():
        assert count([{"type": kind, "content": content}, text]).json() == count([text]).json()


def test_a_typed_image_token_stays_text(url):
    plain, typed = (
        httpx.post(f"{url}/tokenize", json={"messages": [{"role": "user", "content": [part(CAT), {"text": text}]}]})
        for text in ("", MARKER)
    )
    assert typed.json()["tokens"].count(IMAGE) == plain.json()["tokens"].count(IMAGE) > 1


def test_a_phones_photo_fits(url):
    photo = as_file(noise(4000, 3000), "JPEG", quality=80)
    assert len(as_url(photo)) > 8 << 20 and post(url, part(photo)).status_code == 200


def test_what_is_no_image_is_refused_and_no_path_is_read(url, tmp_path):
    (path := tmp_path / "cat.png").write_bytes(CAT)
    for source in str(path), path.as_uri(), "":
        assert "must be a base64 data URL or an http(s) URL" in refusal(post(url, part(source)))
    assert "none of these formats" in refusal(post(url, part(b"text")))
    assert "truncated or damaged" in refusal(post(url, part(CAT[:-900]), stream=True))
    assert "over the limit of 20 MiB" in refusal(post(url, part(CAT + bytes(20 << 20))))
    assert "has 4 images, and the limit is 3" in refusal(post(url, *[part(CAT)] * 4))
    assert "only parts of text and images" in refusal(post(url, {"type": "input_audio", "input_audio": {}}))


def test_an_allowed_host_is_downloaded_from(llm, url, host):
    expected = post(url, part(CAT)).json()["choices"]
    assert post(url, part(f"http://LOCALHOST:{host[0]}/moved")).json()["choices"] == expected
    messages = [{"role": "user", "content": [part(f"http://localhost:{host[0]}/cat")]}]
    (output,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=8, **LETTERS), use_tqdm=False)
    assert output.outputs[0].text == expected[0]["message"]["content"]


def test_a_signed_url_is_asked_for_as_it_was_written(url, host):
    port, asked = host
    for path, expected in (SIGNED, SIGNED), ("/signed", SIGNED), ("/é 1%.png?a b#c", "/%C3%A9%201%25.png?a%20b"):
        assert post(url, part(f"http://localhost:{port}{path}")).status_code == 200
        assert asked[-1] == expected


def test_a_failure_of_tls_is_not_blamed_on_the_address(url, host):
    assert "TLS failed" in refusal(post(url, part(f"https://localhost:{host[0]}/cat")))


def test_generate_says_that_only_a_conversation_takes_a_url(llm, host):
    with pytest.raises(RequestError, match="only in a conversation"):
        reply_to(llm, MARKER, f"http://localhost:{host[0]}/cat")


def test_a_private_address_is_never_asked(llm, url, host, monkeypatch):
    port, asked = host
    for source in f"http://127.0.0.1:{port}/private", f"http://localhost:{port}/away":
        assert "neither public nor in allowed_media_domains" in refusal(post(url, part(source)))
    monkeypatch.setattr(llm.llm_engine.input_processor, "allowed_media_domains", [])
    assert "neither public" in refusal(post(url, part(f"http://localhost:{port}/private")))
    assert "/away" in asked and "/private" not in asked


def test_a_download_has_limits(url, host, monkeypatch):
    monkeypatch.setattr(image_urls, "MAX_IMAGE_BYTES", 8 * len(CAT))
    for path, message in ("loop", "redirects more than 3"), ("missing", "HTTP 404"), ("large", "over the limit"):
        assert message in refusal(post(url, part(f"http://localhost:{host[0]}/{path}")))
    monkeypatch.setattr(image_urls, "TIMEOUT_S", 0.2)
    assert "not downloaded within" in refusal(post(url, part(f"http://localhost:{host[0]}/slow")))


def test_the_rule_on_addresses():
    public = ["8.8.8.8", "2606:4700::1111", "::ffff:8.8.8.8", "64:ff9b::808:808"]
    others = ["127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.169.254", "100.100.100.200"]
    others += ["168.63.129.16", "192.0.0.192", "198.18.0.1", "224.0.0.1", "255.255.255.255", "::", "::1", "fe80::1%lo"]
    others += ["fd00:ec2::254", "fec0::1", "ff0e::1", "::10.0.0.1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::"]
    assert [address for address in public + others + ["2001::1"] if image_urls.is_public(address)] == public


def test_the_applications_allowed_hosts_reach_each_model():
    settings = AppSettings.parse({"models": [{"model": "a"}], "allowed_media_domains": ["images.internal"]})
    assert settings.models[0].engine.allowed_media_domains == ["images.internal"]
