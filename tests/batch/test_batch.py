"""`rayllm batch`, in this process. `tests/deployments/test_batch.py` kills a real one, and runs it on Ray Data."""

import json
from pathlib import Path

import pytest
from transformers import AutoModelForSequenceClassification
from typer.testing import CliRunner

from rayllm import LLM, SamplingParams, SetupError
from rayllm.api.item_store import RecentItems
from rayllm.batch import files
from rayllm.batch.runner import BatchRunner
from rayllm.cli import app
from rayllm.llm_engine import LLMEngine
from tests.checkpoints import make_checkpoint
from tests.pooling.models import save_model

HELLO = [{"role": "user", "content": "Hello"}]
FORCED = {"logit_bias": {64: 100}}  # "a"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("model"))


def request(custom_id, url="/v1/completions", **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


def numbered(count):
    return [request(str(n), prompt=[n], seed=n, max_tokens=1 + n % 4) for n in range(count)]


@pytest.fixture
def run(model, tmp_path):
    """Takes the lines of the input, or its bytes. Gives the results, in the order of the input."""

    def run(lines, *flags):
        (tmp_path / "in").write_bytes(lines if isinstance(lines, bytes) else "\n".join(lines).encode())
        arguments = ["batch", model, "-i", tmp_path / "in", "-o", tmp_path / "out", "--device=cpu", *flags]
        run.output = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False).output
        results = map(json.loads, filter(None, (tmp_path / "out").read_bytes().splitlines()))
        return sorted(results, key=lambda result: int(result["id"].split("_")[2]))

    return run


def texts(results):
    return [(result["custom_id"], result["response"]["body"]["choices"][0]["text"]) for result in results]


def test_every_route(run, monkeypatch):
    monkeypatch.delattr(RecentItems, "put")  # or memory would grow with the file
    routes = {
        "/v1/chat/completions": {"messages": HELLO, "max_tokens": 3, "model": "second", "stream": True},
        "/v1/completions": {"prompt": "b", "max_tokens": 3, "model": "first"},
        "/v1/responses": {"input": "Hello", "max_output_tokens": 3},
        "/v1/messages": {"messages": HELLO, "max_tokens": 3},
        "/generate": {"prompt": "a", "max_tokens": 2},
        "/detokenize": {"tokens": [64] * 3},
    }
    results = run(
        [request(url, url, **body | FORCED) for url, body in routes.items()], "--served-model-name", "first", "second"
    )
    for url, result in zip(routes, results, strict=True):
        assert (result["custom_id"], result["error"], result["response"]["status_code"]) == (url, None, 200)
        assert '"aaa"' in json.dumps(result["response"]["body"])
    assert "6/6" in run.output and "6 results, of which 0 are errors" in run.output


def test_the_routes_that_pool(tmp_path):
    ranker = tmp_path / "ranker"
    save_model(ranker, "bert", AutoModelForSequenceClassification, num_labels=1)
    save_model(embedder := tmp_path / "embedder", "bert")
    pair = {"query": "a", "documents": ["b", "c"]}
    for model, url, body, key in [
        (embedder, "/v1/embeddings", {"input": ["b", "c"]}, "data"),
        (ranker, "/v1/rerank", pair, "results"),
        (ranker, "/score", {"queries": "a", "documents": ["b", "c"]}, "data"),
        (ranker, "/classify", {"input": ["b", "c"]}, "data"),
    ]:
        (tmp_path / "in").write_text(request(url, url, **body))
        output = tmp_path / url.replace("/", "-")
        CliRunner().invoke(app, ["batch", str(model), "-i", str(tmp_path / "in"), "-o", str(output), "--device=cpu"])
        assert len(json.loads(output.read_text())["response"]["body"][key]) == 2


def test_a_bad_line_gets_an_error_line(run, monkeypatch):
    monkeypatch.setattr(files, "MAX_LINE_BYTES", 200)
    monkeypatch.setattr("rayllm.batch.runner.MAX_LINE_BYTES", 200)
    cases = [
        ("{not json", None, "Line 1 must be a JSON object"),
        ("[1]", None, "Expected `object`"),
        ('{"custom_id": 7, "url": "/v1/completions"}', 7, "missing required field `body`"),
        (request("long", prompt="a" * 1000), None, "over the limit"),
        (request("route", "/v1/nothing"), "route", "no route /v1/nothing"),
        (request("model", prompt="a", model="gpt-4o"), "model", "'gpt-4o' does not exist"),
        (request("field", prompt="a", temperature=-1), "field", "temperature must be"),
        (request("fine", prompt="a"), "fine", None),
    ]
    for (_, custom_id, message), result in zip(cases, run([line for line, *_ in cases]), strict=True):
        assert result["custom_id"] == custom_id
        assert message in result["error"]["message"] if message else result["error"] is None
    assert "8 results, of which 7 are errors" in run.output and 'The first error: "Line 1 must' in run.output


def test_a_line_whose_result_was_deleted_is_tried_again(run, tmp_path):
    run([request("wrong", prompt="a", model="other"), *numbered(2)])
    kept = [line for line in (tmp_path / "out").read_text().splitlines() if '"wrong"' not in line]
    (tmp_path / "out").write_bytes("".join(f"{line}\r\n" for line in kept).encode())
    assert len(run([request("right", prompt="a"), *numbered(2)])) == 3 and "of which 0 are errors" in run.output


def test_an_output_that_a_script_or_an_editor_has_saved(run, tmp_path):
    results = run(lines := ["no request", *numbered(3)])
    failed, kept, unended = (json.dumps(one, sort_keys=True) for one in results[:3])
    (tmp_path / "out").write_text(f"{failed}\r\n\r\n{kept}\r\n{unended}", "utf-8-sig")
    again = run(lines)
    assert again[:2] == results[:2] and texts(again[1:]) == texts(results[1:])
    assert "4 results, of which 1 are errors" in run.output


def test_a_seed_gives_each_line_its_own_sample_wherever_the_run_began(run, tmp_path):
    lines = [request(str(n), prompt="a", max_tokens=8, ignore_eos=True) for n in range(4)]
    run(lines[:2], "--seed=0")
    resumed = texts(run(lines, "--seed=0"))
    (tmp_path / "out").unlink()
    assert resumed == texts(run(lines, "--seed=0")) and len({text for _, text in resumed}) == 4


def test_weights_that_have_changed_in_their_folder_stop_the_run(run, model, tmp_path):
    run(numbered(1))
    before, results = (path := Path(model, "model.safetensors")).read_bytes(), (tmp_path / "out").read_bytes()
    try:
        path.write_bytes(before[:-4] + bytes(4))
        with pytest.raises(SetupError, match="holds something other than"):
            run(numbered(2))
    finally:
        path.write_bytes(before)
    assert (tmp_path / "out").read_bytes() == results and len(run(numbered(2))) == 2


def test_an_adapter_that_is_missing_or_another_stops_the_run(run, tmp_path):
    with pytest.raises(SetupError, match="The adapter 'sql' cannot be read"):
        run(numbered(1), "--lora-modules", f"sql={tmp_path}")
    run(numbered(1))
    for name in "adapter_config.json", "adapter_model.safetensors":
        (tmp_path / name).write_text("{}")
    with pytest.raises(SetupError, match="holds something other than"):
        run(numbered(2), "--lora-modules", f"sql={tmp_path}")


def test_a_file_as_windows_saves_it(run):
    text = "\r\n\r\n".join(numbered(3)) + "\r\n \r\n"
    with pytest.raises(SetupError, match=r"UTF-16\. Save it as UTF-8"):
        run(text.encode("utf-16"))
    assert [(one["custom_id"], one["error"]) for one in run(text.encode("utf-8-sig"))] == [(n, None) for n in "012"]


def test_it_goes_on_from_wherever_the_output_was_cut(run, model, tmp_path):
    params = [SamplingParams(seed=n, max_tokens=1 + n % 4) for n in range(12)]
    outputs = LLM(model, device="cpu").generate([[n] for n in range(12)], params)
    expected = [(str(n), output.outputs[0].text) for n, output in enumerate(outputs)]
    assert texts(run(numbered(12))) == expected
    whole = (tmp_path / "out").read_bytes()
    first = whole.index(b"\n") + 1
    for size in 5, first, len(whole) // 2, len(whole) - 1, len(whole):
        (tmp_path / "out").write_bytes(whole[:size])
        assert texts(run(numbered(12))) == expected
        assert (tmp_path / "out").read_bytes().startswith(whole[: whole.rfind(b"\n", 0, size) + 1])
    assert texts(run(numbered(13)))[:12] == expected  # the input may grow


def test_an_output_of_something_else_is_left_alone(run, tmp_path):
    run(numbered(3))
    for content, lines in ((tmp_path / "out").read_bytes(), numbered(4)[1:]), (b"my notes", numbered(3)):
        (tmp_path / "out").write_bytes(content)
        with pytest.raises(SetupError, match="holds something other than"):
            run(lines)
        assert (tmp_path / "out").read_bytes() == content
    with (tmp_path / "out").open("w+b") as output:
        files.BatchFiles(tmp_path / "in", output, "")
        with pytest.raises(SetupError, match="Another run is writing"):
            run(numbered(3))


def test_lines_that_a_stopped_engine_left_are_tried_again(run, monkeypatch):
    with monkeypatch.context() as patch:
        step = LLMEngine.next_deltas
        patch.setattr(LLMEngine, "next_deltas", lambda self: 1 / 0 if self.stats().steps == 8 else step(self))
        with pytest.raises(SetupError, match=r"(?s)ZeroDivisionError.*The same command goes on"):
            run(numbered(20), "--max-num-seqs=2")
    assert [(one["custom_id"], one["error"]) for one in run(numbered(20))] == [(str(n), None) for n in range(20)]


def test_only_a_window_of_the_file_is_held_and_a_long_reply_holds_up_no_other(run, tmp_path, monkeypatch):
    ahead, answer = [], BatchRunner.answer

    def count_and_answer(self, line):
        ahead.append(line.number - (tmp_path / "out").read_bytes().count(b"\n"))
        return answer(self, line)

    monkeypatch.setattr(BatchRunner, "answer", count_and_answer)
    run([request("long", prompt="a", max_tokens=120, ignore_eos=True), *numbered(20)], "--max-num-seqs=3")
    assert len(ahead) == 21 and max(ahead) == 6
    assert json.loads((tmp_path / "out").read_bytes().splitlines()[-1])["custom_id"] == "long"
