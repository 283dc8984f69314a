"""The routes, with their usual clients, around engines in this process."""

import base64
from contextlib import ExitStack
from types import SimpleNamespace

import cohere
import httpx
import numpy as np
import openai
import pytest
from langchain_openai import OpenAIEmbeddings
from numpy.testing import assert_allclose
from transformers import AutoModelForSequenceClassification

from rayllm import LLM, RequestError
from rayllm.api.metrics import Metrics
from rayllm.batch.local_model import LocalModel
from tests.api.scripted import serving
from tests.checkpoints import make_checkpoint
from tests.pooling.models import TEXTS, embed, save_model, score

LABELS = {0: "bad", 1: "so-so", 2: "good"}


@pytest.fixture(scope="module")
def llms(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in ("chat", "embedder", "classifier", "reranker")}
    make_checkpoint(folders["chat"])
    save_model(folders["embedder"], "bert")
    save_model(folders["classifier"], "distilbert", AutoModelForSequenceClassification, id2label=LABELS)
    save_model(folders["reranker"], "bert", AutoModelForSequenceClassification, num_labels=1)
    with ExitStack() as stack:
        settings = {"device": "cpu", "num_gpu_blocks_override": 32}
        yield {name: stack.enter_context(LLM(folder, **settings)) for name, folder in folders.items()}


@pytest.fixture(scope="module")
def url(llms):
    metrics = Metrics()
    with serving(*(LocalModel(name, llm.llm_engine, metrics.of(name), {}) for name, llm in llms.items())) as url:
        yield url


def test_openai_and_langchain_get_embeddings(url, llms):
    expected = embed(llms["embedder"], TEXTS)
    embeddings = openai.OpenAI(base_url=f"{url}/v1", api_key="none").embeddings
    for options in {}, {"encoding_format": "float"}, {"dimensions": 16}:  # the client's default is base64
        reply = embeddings.create(model="embedder", input=TEXTS, **options)
        assert_allclose([one.embedding for one in reply.data], expected[:, : options.get("dimensions")], atol=1e-5)
        assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, TEXTS)) + 2 * len(TEXTS)
    token_ids = llms["embedder"].llm_engine.tokenizer.encode(TEXTS[1])
    for given in token_ids, [token_ids], TEXTS[1]:
        assert_allclose(embeddings.create(model="embedder", input=given).data[0].embedding, expected[1], atol=1e-5)
    langchain = OpenAIEmbeddings(model="embedder", base_url=f"{url}/v1", api_key="-", check_embedding_ctx_length=False)
    assert_allclose(langchain.embed_documents(TEXTS), expected, atol=1e-5)
    body = {"input": TEXTS[1], "encoding_format": "base64", "embed_dtype": "float16", "endianness": "big"}
    halves = base64.b64decode(httpx.post(f"{url}/v1/embeddings", json=body).json()["data"][0]["embedding"])
    assert_allclose(np.frombuffer(halves, ">f2"), expected[1], atol=2e-3)


def test_the_ids_of_another_tokenizer_are_refused(url, llms, monkeypatch):
    first, *bare, last = llms["embedder"].llm_engine.tokenizer.encode(TEXTS[1])
    # The real one is a download. These ids are within the vocabulary, so nothing else would refuse them.
    monkeypatch.setattr("tiktoken.get_encoding", lambda name: SimpleNamespace(encode_ordinary=lambda text: bare))
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        OpenAIEmbeddings(model="embedder", base_url=f"{url}/v1", api_key="-").embed_query(TEXTS[1])
    for given in bare, [first, *bare], [*bare, last], [[first, *bare, last], bare]:
        assert "another tokenizer's" in httpx.post(f"{url}/v1/embeddings", json={"input": given}).text
    reply = httpx.post(f"{url}/v1/embeddings", json={"input": bare, "add_special_tokens": False}).json()
    expected = embed(llms["embedder"], TEXTS[1], add_special_tokens=False)[0]
    assert_allclose(reply["data"][0]["embedding"], expected, atol=1e-5)


def test_truncation_keeps_the_special_tokens(url, llms):
    llm, text = llms["embedder"], "abcd" + "-" * 300 + "wxyz"
    token_ids = llm.llm_engine.tokenizer.encode(text)
    for side, kept in ("right", "abcd"), ("left", "wxyz"):
        body = {"input": [text, token_ids], "truncate_prompt_tokens": 6, "truncation_side": side}
        reply = httpx.post(f"{url}/v1/embeddings", json=body).json()
        assert reply["usage"]["prompt_tokens"] == 12
        assert_allclose([one["embedding"] for one in reply["data"]], embed(llm, [kept] * 2), atol=1e-5)
    bare, unclosed = llm.embed([token_ids[1:-1], token_ids[:-1]], truncate_prompt_tokens=3, truncation_side="left")
    assert bare.prompt_token_ids == token_ids[-4:-1] and unclosed.prompt_token_ids == [token_ids[0], *token_ids[-3:-1]]


def test_cohere_reranks_and_vllm_scores(url, llms):
    expected = score(llms["reranker"], "cat", [*TEXTS, "long " * 99], truncate_prompt_tokens=-1)
    for client in cohere.Client("none", base_url=url), cohere.ClientV2("none", base_url=url):
        results = client.rerank(model="reranker", query="cat", documents=[*TEXTS, "long " * 99], top_n=3).results
        assert [one.index for one in results] == np.argsort(-expected)[:3].tolist()
        assert_allclose([one.relevance_score for one in results], sorted(expected)[:1:-1], atol=1e-5)
    body = {"query": "cat", "documents": [{"text": "A dog"}], "max_tokens_per_doc": 1}
    (result,) = httpx.post(f"{url}/rerank", json=body).json()["results"]
    assert result == {"index": 0, "relevance_score": pytest.approx(expected[0]), "document": {"text": "A dog"}}
    for path, body in (
        ("/score", {"text_1": "cat", "text_2": TEXTS}),
        ("/v1/score", {"queries": ["cat"] * 4, "documents": TEXTS}),
    ):
        assert_allclose([one["score"] for one in httpx.post(url + path, json=body).json()["data"]], expected[:4], 1e-5)


def test_python_drops_no_image_and_reads_no_bytes_as_ids(llms):
    for given, message in ({"prompt": "a", "multi_modal_data": {"image": b""}}, "only for gen"), ([b"ab"], "not bytes"):
        with pytest.raises(RequestError, match=message):
            llms["embedder"].embed(given)


def test_python_takes_no_none_for_a_text_or_for_false(llms):
    with pytest.raises(RequestError, match=r"input\[1\] must be text or a list of token ids, not NoneType"):
        llms["embedder"].embed(["a", None])
    for field in "use_activation", "add_special_tokens":
        with pytest.raises(RequestError, match=f"{field} must be true or false"):
            llms["embedder"].embed("a", **{field: None})


def test_classify_names_the_likeliest_label(url, llms):
    outputs = llms["classifier"].classify(TEXTS, use_tqdm=False)
    for output, item in zip(outputs, httpx.post(f"{url}/classify", json={"input": TEXTS}).json()["data"], strict=True):
        assert_allclose(item["probs"], output.outputs.probs, atol=1e-5)
        assert sum(item["probs"]) == pytest.approx(1)
        assert (item["label"], item["num_classes"]) == (LABELS[np.argmax(item["probs"])], 3)


HELLO = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/chat/completions", {"model": "embedder", "messages": HELLO}, "an embedding model, and cannot generate"),
        ("/v1/messages", {"model": "classifier", "messages": HELLO, "max_tokens": 1}, "a classifier, and cannot"),
        ("/v1/responses", {"model": "embedder", "input": "Hi"}, "an embedding model, and cannot generate"),
        ("/v1/completions", {"model": "reranker", "prompt": "Hi"}, "a reranker, and cannot generate"),
        ("/v1/embeddings", {"model": "chat", "input": "Hi"}, "a generative model, and cannot give embeddings"),
        ("/v1/rerank", {"model": "classifier", "query": "a", "documents": ["b"]}, "a classifier, and cannot score"),
        ("/v1/embeddings", {"input": ["a", "b" * 200]}, "input[1] makes 202 tokens"),
        ("/v1/embeddings", {"input": "abc", "truncate_prompt_tokens": 2}, "leaves no room"),
        ("/v1/embeddings", {"input": [[1, 99999]], "add_special_tokens": False}, "input holds a token id outside"),
        ("/v1/embeddings", {"input": [[]]}, "input must not be empty"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "from 1 to 2048"),
        ("/v1/embeddings", {"input": "a", "dimensions": 129}, "dimensions must be at most 128"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "query"}, "this model has no prompts"),
        ("/v1/embeddings", {"input": "a", "instruction": "b" * 188, "truncate_prompt_tokens": -1}, "leaves no room"),
        ("/rerank", {"query": "a", "documents": ["b"], "instruction": "c" * 187}, "instruction leaves no room"),
        (
            "/rerank",
            {"query": "a", "documents": [{"text": "b", "title": "c"}], "rank_fields": ["title"]},
            "rank_fields",
        ),
        ("/rerank", {"query": "a", "documents": ["b" * 200], "instruction": "c" * 120}, "no room for the query"),
        ("/score", {"queries": ["a", "b"], "documents": ["c"] * 3}, "queries must be one, or as many"),
        ("/score", {"queries": "a" * 200, "documents": "b"}, "documents[0] makes 204 tokens with its query"),
        ("/rerank", {"query": "a", "documents": []}, "documents"),
    ],
)
def test_a_refusal_names_its_cause(url, path, body, message):
    response = httpx.post(url + path, json=body)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]
