"""With real weights, in float32."""

import json
import shutil

import pytest

from rayllm import LLM, BeamSearchParams, SamplingParams
from tests.checkpoints import EOS
from tests.engine.conftest import PYTHIA
from tests.references import generate, logprobs_of, model_of, tokenizer_of
from tests.servers import GPT2

PROMPTS = ["The capital of France is", "def add(a, b):", "one, two, three, four,"]


def greedy(llm, prompt, max_tokens=16, **params):
    (output,) = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=max_tokens, **params), use_tqdm=False)
    return output


@pytest.fixture(scope="module")
def gpt2():
    with LLM(GPT2, device="cpu") as llm:
        yield llm


def test_greedy_text(pythia, gpt2):
    for name, llm in (PYTHIA, pythia), (GPT2, gpt2):
        for prompt, output in zip(
            PROMPTS, llm.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=8)), strict=True
        ):
            ids, (choice,) = tokenizer_of(name).encode(prompt), output.outputs
            expected = logprobs_of(model_of(name), ids + choice.token_ids).argmax(1)[len(ids) - 1 : -1].tolist()
            assert choice.token_ids == expected and len(expected) == 8
            assert choice.text == tokenizer_of(name).decode(expected)


def test_logprobs_and_ranks(gpt2):
    """Not Pythia, whose rounding in float32 depends on the CPU, and is as large as the tolerance."""
    output = greedy(gpt2, "The capital of Peru is not", 4, logprobs=3, prompt_logprobs=3, repetition_penalty=1.5)
    (choice,) = output.outputs
    tokens = output.prompt_token_ids + choice.token_ids
    assert output.prompt_logprobs[0] is None
    positions = zip(
        tokens[1:],
        output.prompt_logprobs[1:] + choice.logprobs,
        logprobs_of(model_of(GPT2), tokens),
        strict=False,
    )
    for token, found, exact in positions:
        assert found.keys() == {token, *exact.topk(3).indices.tolist()}
        for other, entry in found.items():
            assert entry.logprob == pytest.approx(exact[other].item(), abs=1e-3)
            assert entry.rank == 1 + (exact > exact[other]).sum()
            assert entry.decoded_token == tokenizer_of(GPT2).decode(other)
    assert choice.cumulative_logprob == pytest.approx(
        sum(one[t].logprob for one, t in zip(choice.logprobs, choice.token_ids, strict=True))
    )


def test_a_repetition_penalty(pythia):
    output = greedy(pythia, PROMPTS[2], repetition_penalty=1.4)
    assert [output.outputs[0].token_ids] == generate(PYTHIA, output.prompt_token_ids, 16, repetition_penalty=1.4)


def test_bad_words(pythia):
    plain = greedy(pythia, PROMPTS[2]).outputs[0].text.split()
    words = [plain[0].strip(","), " ".join(plain[2:4])]
    output = greedy(pythia, PROMPTS[2], bad_words=words)
    ids = [tokenizer_of(PYTHIA).encode(space + word) for word in words for space in ("", " ")]
    assert [output.outputs[0].token_ids] == generate(PYTHIA, output.prompt_token_ids, 16, bad_words_ids=ids)
    assert not any(word in output.outputs[0].text for word in words)


@pytest.mark.parametrize(("length_penalty", "early_stopping"), [(1.0, False), (0.0, True), (2.0, "never")])
def test_beam_search(pythia, length_penalty, early_stopping):
    options = {"length_penalty": length_penalty, "early_stopping": early_stopping}
    (period,) = tokenizer_of(PYTHIA).encode(".")
    output = greedy(pythia, "I think that it is", 10, use_beam_search=True, n=3, stop_token_ids=[period], **options)
    options |= {"num_beams": 3, "num_return_sequences": 3, "eos_token_id": [period, 0], "pad_token_id": 1}
    expected = [
        [token for token in beam if token != 1] for beam in generate(PYTHIA, output.prompt_token_ids, 10, **options)
    ]
    assert [choice.token_ids for choice in output.outputs] == expected


def test_beam_search_as_vllm_spells_it(pythia):
    (output,) = pythia.beam_search([{"prompt": PROMPTS[0]}], BeamSearchParams(beam_width=2, max_tokens=5))
    prompt = tokenizer_of(PYTHIA).encode(PROMPTS[0])
    expected = [prompt + beam for beam in generate(PYTHIA, prompt, 5, num_beams=2, num_return_sequences=2)]
    assert [(beam.tokens, beam.text) for beam in output.sequences] == [
        (ids, tokenizer_of(PYTHIA).decode(ids)) for ids in expected
    ]


def test_several_eos_ids_and_the_defaults_of_the_model(tiny, cpu_llm, tmp_path):
    tokens = greedy(cpu_llm, "a", 4).outputs[0].token_ids
    end = tokens[1]
    model = shutil.copytree(tiny, tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, end], "top_k": 1}))
    llm = LLM(model, device="cpu")
    (ended,) = llm.generate("a")[0].outputs
    assert (ended.token_ids, ended.finish_reason) == (tokens[: tokens.index(end) + 1], "stop")
    assert greedy(llm, "a", 4, ignore_eos=True).outputs[0].token_ids == tokens
    assert not {EOS, end} & set(greedy(llm, "a", 6, min_tokens=6, logit_bias={EOS: 50}).outputs[0].token_ids)
