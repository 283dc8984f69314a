"""Keys, counters, logs, spans and hang-ups, over a scripted model in this process."""

import asyncio
import json
import logging
import re

import httpx
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client.parser import text_string_to_metric_families

from rayllm import EngineError, OverloadedError, SetupError
from rayllm.api import accounting, keys
from rayllm.api.app import create_app
from rayllm.api.keys import Keys, hash_key
from rayllm.api.metrics import Metrics
from rayllm.api.model import ModelChangedError
from rayllm.config import EngineConfig
from rayllm.engine.checkpoint import open_checkpoint
from rayllm.engine.inputs.processor import InputProcessor
from rayllm.engine.inputs.tokenizer import load_tokenizer
from rayllm.engine.request import Delta
from tests.checkpoints import make_checkpoint
from tests.servers import ROOT

HELLO = [{"role": "user", "content": "Hello"}]
ROUTES = {
    "/v1/completions": {"prompt": "a"},
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/responses": {"input": "a"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 9},
    "/generate": {"prompt": "a"},
}
KEY_FILE = "- {name: search, key: first}\n- {name: prometheus, key: scraper, scope: metrics}\n"


class Model:
    """Plays its script: a token for each text, and each exception raised. After None it waits for ever."""

    name, state, script = "m", "ok", ("a", "b", "c")

    def __init__(self, input_processor, metrics):
        self.input_processor, self.metrics, self.adapters = input_processor, metrics, {}
        self.requests, self.running = [], 0

    def health(self):
        return self.state

    async def generate(self, requests):
        self.requests += requests
        self.running += 1
        try:
            for number, step in enumerate(self.script, 1):
                if isinstance(step, Exception):
                    raise step
                if step is None:
                    await asyncio.Event().wait()
                reason = "length" if number == len(self.script) else None
                yield [Delta(requests[0].id, 0, step, [1], reason, decode_s=-7)]
        finally:
            self.running -= 1


class Server:
    def __init__(self, input_processor, keys=None):
        self.metrics = Metrics()
        self.model = Model(input_processor, self.metrics.of("m"))
        self.app = create_app([self.model], self.metrics, keys)

    def call(self, path, body=None, key=None, headers=()):
        async def main():
            transport = httpx.ASGITransport(self.app, raise_app_exceptions=False)
            async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
                given = dict(headers) | ({"Authorization": f"Bearer {key}"} if key else {})
                return await http.request("GET" if body is None else "POST", path, json=body, headers=given)

        return asyncio.run(main())

    def complete(self, key=None, **body):
        return self.call("/v1/completions", {"prompt": "a"} | body, key)

    def samples(self, name):
        families = text_string_to_metric_families(asyncio.run(self.metrics.snapshot()).render().decode())
        found = [sample for family in families for sample in family.samples if sample.name == f"rayllm:{name}"]
        return {tuple(v for k, v in sample.labels.items() if k != "model_name"): sample.value for sample in found}


@pytest.fixture(scope="module")
def processor_of(tmp_path_factory):
    folder = str(make_checkpoint(tmp_path_factory.mktemp("model")))

    def make(**settings):
        engine = EngineConfig(**settings)
        return InputProcessor(open_checkpoint(folder, engine), load_tokenizer(folder, engine), engine)

    return make


@pytest.fixture(scope="module")
def processor(processor_of):
    return processor_of()


@pytest.fixture
def server(processor):
    return Server(processor)


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("ray.serve.rayllm"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("ray.serve.rayllm"), "propagate", False)
    caplog.set_level(logging.INFO, "ray.serve.rayllm")
    return caplog


@pytest.fixture
def key_file(tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "REREAD_S", 0)
    (tmp_path / "keys.yaml").write_text(KEY_FILE)
    return tmp_path / "keys.yaml"


def test_a_key_rotates_with_no_restart_and_usage_is_by_its_name(processor, key_file, log):
    server = Server(processor, Keys([hash_key("inline")], str(key_file)))
    offered = "first", "inline", "second", hash_key("inline")
    assert [server.complete(key).status_code for key in offered] == [200, 200, 401, 401]
    key_file.write_text(f"- {{name: search, key: '{hash_key('second')}'}}")
    assert [server.complete(key).status_code for key in ("first", "second")] == [401, 200]
    for broken in "- {name: search, key: [third", "", "- {name: search, secret: third}":
        key_file.write_text(broken)
        assert server.complete("second").is_success
    key_file.write_text("[]")
    assert server.complete("second").status_code == 401
    assert server.samples("key_generation_tokens_total") == {("search",): 15, ("key-1",): 3}
    assert (
        "key search" in log.text and "stay valid" in log.text and not re.search("first|second|third|inline", log.text)
    )


def test_commenting_out_the_last_key_revokes_it(key_file):
    found = Keys(file=str(key_file))
    key_file.write_text("# - {name: search, key: first}\n")
    assert found.find(b"first") is None


def test_a_hash_in_capitals_as_windows_prints_it(key_file):
    key_file.write_text(
        f"- name: a\r\n  key: sha256:{hash_key('007')[7:].upper()}\r\n- {{name: b, key: 010}}", "utf-16"
    )
    assert [Keys(file=str(key_file)).find(key).name for key in (b"007", b"010")] == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("- name: a\n  key: secret\n  name: b\n  key: secret2", "see line 3"),
        ("- {name: a, key: secret}\n- {name: b, key: secret, scope: admin}", "Entry 2 .* repeats the key of a"),
        ("- {name: a, key: 'sha256:secret'}", "Entry 1 .* 64 hexadecimal digits"),
        ("- {name: a, key: “secret”}", "see the key of entry 1"),
        ("- {name: a, key: k, secret: null}", "see entry 1"),
    ],
)
def test_a_key_that_would_be_lost_or_never_match_is_refused(key_file, text, message):
    key_file.write_text(text)
    with pytest.raises(SetupError, match=f"^(?!.*secret).*{message}"):
        Keys(file=str(key_file))


def test_an_empty_key_is_refused():
    with pytest.raises(SetupError, match="API key is empty"):
        hash_key("")


def test_a_key_file_that_is_not_there_stops_the_start(tmp_path):
    with pytest.raises(SetupError, match="api_keys_file cannot be read"):
        Keys(file=str(tmp_path / "absent"))


def test_a_scraper_cannot_generate(processor, key_file):
    server = Server(processor, Keys(file=str(key_file)))
    assert server.call("/metrics", key="scraper").is_success
    assert {server.call(path, body, "scraper").status_code for path, body in ROUTES.items()} == {403}


@pytest.mark.parametrize("path", ROUTES)
def test_each_key_has_its_own_prefix_cache_and_a_priority_is_passed_on(processor, path):
    def salts(**options):
        server = Server(processor, Keys(["a", "b"], **options))
        for key, salt in ("a", None), ("a", None), ("b", None), ("b", "mine"), ("a", "mine"):
            server.call(path, ROUTES[path] | {"cache_salt": salt, "priority": -3}, key).raise_for_status()
        assert {request.priority for request in server.model.requests} == {-3}
        return [request.params.cache_salt for request in server.model.requests]

    assert (own := salts())[0] == own[1] and len(set(own)) == 4
    assert salts(share_prefix_cache=True) == [None, None, None, "mine", "mine"]


def test_every_failure_is_counted_and_logged(processor, log):
    server = Server(processor, Keys(["key"]))
    server.complete("wrong")
    server.complete("key", prompt="a private matter", top_p=7)
    server.call("/a-path-of-its-own", key="key")
    for script in [OverloadedError()], [KeyError()], ["a", EngineError("It died.")], ["a"]:
        server.model.script = script
        server.complete("key", stream=True)
    statuses = "401", "400", "429", "500", "503", "200"
    assert server.samples("http_requests_total") == {("/v1/completions", one): 1 for one in statuses} | {
        ("other", "404"): 1
    }
    assert server.samples("request_finished_total") == {("error",): 3, ("length",): 1}
    assert re.findall(r"ended with (\d+)", log.text) == ["401", "400", "404", "429", "500", "503"]
    assert "It died." in log.text and "private" not in log.text and "wrong" not in log.text


@pytest.mark.parametrize("stream", [False, True])
def test_the_histograms(server, stream):
    server.complete(prompt="abcde", stream=stream)
    # The engine says that the first token came 7 s after this delta did, and that is what counts.
    assert 7 < server.samples("time_to_first_token_seconds_sum")[()] < 60
    assert server.samples("inter_token_latency_seconds_count") == {(): 2 * stream}
    assert server.samples("request_generation_tokens_sum") == {(): 3}
    buckets = server.samples("request_prompt_tokens_bucket")
    assert (buckets["2.0",], buckets["5.0",], buckets["+Inf",]) == (0, 1, 1)


@pytest.mark.parametrize("loss", [{"type": "http.disconnect"}, ConnectionError("the proxy died")])
def test_a_request_stops_when_its_client_or_proxy_goes(server, loss):
    server.model.script = "a", None

    async def main():
        bodies, has_begun = [json.dumps({"prompt": "a", "stream": True}).encode()], asyncio.Event()

        async def receive():
            if bodies:
                return {"type": "http.request", "body": bodies.pop()}
            await has_begun.wait()
            if isinstance(loss, Exception):
                raise loss
            return loss

        async def send(message):
            has_begun.set()

        scope = {"type": "http", "method": "POST", "path": "/v1/completions", "query_string": b""}
        scope["headers"] = [(b"content-type", b"application/json")]
        (handler,), _ = await asyncio.wait([asyncio.create_task(server.app(scope, receive, send))], timeout=30)
        assert handler.cancelled() and not server.model.running

    asyncio.run(main())
    assert server.samples("http_requests_total") == {("/v1/completions", "499"): 1}
    assert server.samples("request_finished_total") == {("abort",): 1}


def test_a_hang_up_during_the_upload_is_no_failure_of_the_server(server, log):
    messages = [{"type": "http.request", "body": b"{", "more_body": True}]

    async def receive():
        return messages.pop() if messages else {"type": "http.disconnect"}

    scope = {"type": "http", "method": "POST", "path": "/v1/completions", "query_string": b"", "headers": []}
    asyncio.run(server.app(scope, receive, asyncio.Queue().put))
    assert server.samples("http_requests_total") == {("/v1/completions", "499"): 1} and "Traceback" not in log.text


@pytest.mark.parametrize(
    ("path", "hint"),
    [("/chat/completions", "/v1/chat/completions"), ("/v1/v1/messages", "/v1/messages"), ("/v1/pause", None)],
)
def test_a_wrong_base_url_gets_a_hint(server, path, hint):
    expected = f"There is no route {path}." + (f" Did you mean {hint}?" if hint else "")
    assert (response := server.call(path, {})).status_code == 404 and response.json()["error"]["message"] == expected


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_token_ids_include_the_prompts_once(server, path, stream):
    text = server.call(path, ROUTES[path] | {"return_token_ids": True, "stream": stream}).text
    (found,) = re.findall(r'"prompt_token_ids":(\[.*?\])', text)
    assert json.loads(found) == server.model.requests[0].prompt_token_ids


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ROUTES)
def test_a_request_is_made_anew_for_the_model_that_now_runs(server, processor_of, path, stream):
    newer = Model(processor_of(max_model_len=40, chat_template="{{ 'a' }}"), server.model.metrics)
    server.model.script = [ModelChangedError(newer)]
    for _ in range(2):
        assert server.call(path, ROUTES[path] | {"stream": stream, "max_tokens": 99}).status_code == 200
    assert len(server.model.requests) == 1 and [request.params.max_tokens for request in newer.requests] == [39, 39]
    assert server.samples("request_finished_total") == {("length",): 2}


@pytest.mark.parametrize(("state", "status"), [("ok", 200), ("starting", 503), ("failed", 503)])
def test_health_tells_starting_from_broken(server, state, status):
    server.model.state = state
    response = server.call("/health")
    assert (response.status_code, response.json()) == (status, {"status": state})


def test_a_span_follows_traceparent(server, monkeypatch):
    provider, spans = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    monkeypatch.setattr(accounting, "tracer", provider.get_tracer("test"))
    for parent in f"00-{7:032x}-{8:016x}-01", f"00-{7:032x}-{8:016x}-00", "nonsense":  # the second is not sampled
        server.call("/v1/completions", {"prompt": "ab"}, headers={"traceparent": parent}).raise_for_status()
    followed, root = spans.get_finished_spans()
    assert (followed.context.trace_id, followed.parent.span_id, root.parent) == (7, 8, None)
    assert [followed.attributes[f"gen_ai.usage.{kind}_tokens"] for kind in ("prompt", "completion")] == [2, 3]


def test_the_dashboard_asks_only_for_metrics_that_exist(processor):
    server = Server(processor, Keys(["key"]))
    server.complete("key")
    panels = json.loads((ROOT / "deploy/grafana.json").read_text())["panels"]
    asked = {name for panel in panels for one in panel["targets"] for name in re.findall(r"rayllm:\w+", one["expr"])}
    assert len(asked) > 10 and asked <= set(re.findall(r"rayllm:\w+", server.call("/metrics", key="key").text))


def test_only_its_owner_may_refer_to_an_item_and_only_if_it_was_stored(processor, monkeypatch):
    server = Server(processor, Keys(["mine", "theirs"]))

    def refer(key, store=True, times=1):
        (item,) = server.call("/v1/responses", {"input": "a", "store": store}, "mine").json()["output"]
        response = server.call("/v1/responses", {"input": [*HELLO, *[{"id": item["id"]}] * times, *HELLO]}, key)
        return response.status_code, response.text

    assert refer("mine")[0] == 200
    for status, text in refer("theirs"), refer("mine", store=False):
        assert status == 400 and "which is not stored" in text
    for foreign in {"type": "item_reference", "id": "msg_1"}, {"id": "rs_1"}, {"type": "item_reference"}:
        response = server.call("/v1/responses", {"input": [*HELLO, foreign, *HELLO]}, "mine")
        assert response.status_code == 400 and "which is not stored" in response.text
    monkeypatch.setattr("rayllm.api.openai.references.MAX_BODY_BYTES", 1000)
    assert "may refer to at most" in refer("mine", times=10)[1]
