"""The joined stream equals the whole reply, for any stop strings and any cut into chunks."""

import random

import pytest

from rayllm import SamplingParams
from rayllm.config import EngineConfig
from rayllm.engine.inputs.tokenizer import load_tokenizer
from rayllm.engine.outputs.choice import Choice
from rayllm.engine.outputs.detokenizer import MAX_PENDING, Detokenizer
from rayllm.engine.request import Progress, Request, SequenceUpdate
from tests.servers import GPT2

PIECES = ["a", "ab", " b", "ba", "😊", "é", "\n", "日本", " aab"]


@pytest.fixture(scope="module")
def tokenizer():
    return load_tokenizer(GPT2, EngineConfig())


def cut_at_first_stop(text, stops, include_stop):
    found = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
    return text[: min(found)[not include_stop]] if found else text


@pytest.mark.parametrize("name", ["<|endoftext|>", "ÿ"], ids=["skipped", "stray byte"])
def test_tokens_that_give_no_text_do_not_pile_up(tokenizer, name):
    tokens = [tokenizer.backend.token_to_id(name)] * 2000 + tokenizer.encode("😊 a")
    detokenizer, text = Detokenizer(tokenizer, [11], skip_special_tokens=True), ""
    for token in tokens:
        text += detokenizer.step(token)
        assert len(detokenizer.pending) < MAX_PENDING
    assert text == tokenizer.decode(tokens, skip_special_tokens=True)


def test_any_stops_any_chunks_and_any_resumption(tokenizer):
    for seed in range(3000):
        rng = random.Random(seed)
        text = "".join(rng.choices(PIECES, k=rng.randint(1, 12)))
        stops = ["".join(rng.choices(PIECES, k=3))[: rng.randint(1, 4)] for _ in range(rng.randrange(3))]
        params = SamplingParams(stop=stops or None, include_stop_str_in_output=rng.random() < 0.5)
        request = Request("", [11], params)
        tokens = tokenizer.encode(text)
        sent = []
        chunks = []
        choice = Choice(request, 0, tokenizer)
        while not choice.finish_reason:
            new = tokens[len(sent) :][: rng.randint(1, 3)]
            choice.extend(SequenceUpdate(0, new, "length" if len(sent + new) == len(tokens) else None))
            delta = choice.take(0)
            sent += delta.token_ids
            chunks.append(delta.text)
            if not delta.finish_reason and rng.random() < 0.2:  # as on another replica
                choice = Choice(request, 0, tokenizer)
                choice.resume(Progress(sent.copy(), len("".join(chunks))))
        assert "".join(chunks) == cut_at_first_stop(text, stops, params.include_stop_str_in_output), seed
