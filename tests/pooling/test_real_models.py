"""Published weights, held to sentence-transformers in float32."""

import pytest
from numpy.testing import assert_allclose

from rayllm import LLM
from tests.pooling.models import embed, score

TEXTS = [
    "",
    "  A man eats food. ",
    "Où est la bibliothèque? 图书馆在哪里 🙂",
    "a [SEP] b </s> c",
    "So long. " * 200,
]
LARGE = ["sentence-transformers/all-mpnet-base-v2", "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"]


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("intfloat/e5-small-v2", *LARGE)),
    ],
)
def test_embeddings(name):
    from sentence_transformers import SentenceTransformer

    expected = SentenceTransformer(name, device="cpu").encode(TEXTS, batch_size=1)
    with LLM(name, device="cpu") as llm:
        assert_allclose(embed(llm, TEXTS, truncate_prompt_tokens=-1), expected, rtol=0, atol=1e-4)


def test_scores():
    from sentence_transformers import CrossEncoder

    name, query, texts = "cross-encoder/ms-marco-MiniLM-L6-v2", "What is he eating?", TEXTS[1:]
    expected = CrossEncoder(name, device="cpu").predict([(query, text) for text in texts], batch_size=1)
    with LLM(name, device="cpu") as llm:
        assert_allclose(score(llm, query, texts, truncate_prompt_tokens=-1), expected, rtol=0, atol=1e-4)
