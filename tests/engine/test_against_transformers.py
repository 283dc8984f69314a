"""With real weights, in float32."""

import json
import shutil

import pytest

from rayllm import LLM, BeamSearchParams, SamplingParams
from rayllm.engine.download import fetch
from tests.references import generate, logprobs_of, model_of, tokenizer_of
from tests.servers import GPT2

PROMPTS = ["The capital of France is", "def add(a, b):", "one, two, three, four,"]


def greedy(llm, prompt, max_tokens=16, **params):
    (output,) = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=max_tokens, **params), use_tqdm=False)
    return output


@pytest.mark.parametrize("name", [GPT2, "EleutherAI/pythia-14m"])
def test_greedy_text(name):
    outputs = LLM(name, dtype="float32").generate(PROMPTS, SamplingParams(temperature=0))
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        (expected,) = generate(name, tokenizer_of(name).encode(prompt), 16)
        assert output.outputs[0].token_ids == expected
        assert output.outputs[0].text == tokenizer_of(name).decode(expected)


def test_logprobs_and_ranks(gpt2):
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


def test_a_repetition_penalty(gpt2):
    output = greedy(gpt2, PROMPTS[2], repetition_penalty=1.4)
    assert [output.outputs[0].token_ids] == generate(GPT2, output.prompt_token_ids, 16, repetition_penalty=1.4)


def test_bad_words(gpt2):
    words = ["five", "seven, eight"]
    output = greedy(gpt2, PROMPTS[2], bad_words=words)
    ids = [tokenizer_of(GPT2).encode(space + word) for word in words for space in ("", " ")]
    assert [output.outputs[0].token_ids] == generate(GPT2, output.prompt_token_ids, 16, bad_words_ids=ids)
    assert not any(word in output.outputs[0].text for word in words)


@pytest.mark.parametrize(("length_penalty", "early_stopping"), [(1.0, False), (0.0, True), (2.0, "never")])
def test_beam_search(gpt2, length_penalty, early_stopping):
    options = {"length_penalty": length_penalty, "early_stopping": early_stopping}
    period = 13
    output = greedy(gpt2, "I think that it is", 10, use_beam_search=True, n=3, stop_token_ids=[period], **options)
    options |= {"num_beams": 3, "num_return_sequences": 3, "eos_token_id": [period, 50256], "pad_token_id": 0}
    expected = [[token for token in beam if token] for beam in generate(GPT2, output.prompt_token_ids, 10, **options)]
    assert [choice.token_ids for choice in output.outputs] == expected


def test_beam_search_as_vllm_spells_it(gpt2):
    (output,) = gpt2.beam_search([{"prompt": PROMPTS[0]}], BeamSearchParams(beam_width=2, max_tokens=5))
    prompt = tokenizer_of(GPT2).encode(PROMPTS[0])
    expected = [prompt + beam for beam in generate(GPT2, prompt, 5, num_beams=2, num_return_sequences=2)]
    assert [(beam.tokens, beam.text) for beam in output.sequences] == [
        (ids, tokenizer_of(GPT2).decode(ids)) for ids in expected
    ]


def test_several_eos_ids_and_the_defaults_of_the_model(tmp_path):
    source = fetch(GPT2, ["config.json", "model.safetensors", "tokenizer.json"], None, None)
    shutil.copytree(
        source,
        tmp_path,
        copy_function=lambda old, new: (tmp_path / new).symlink_to(old),
        dirs_exist_ok=True,
        ignore=shutil.ignore_patterns("generation*"),
    )
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [50256, 11], "top_k": 1}))
    llm = LLM(tmp_path, device="cpu")
    (ended,) = llm.generate(PROMPTS[2])[0].outputs
    assert (ended.text, ended.token_ids[-1], ended.finish_reason) == (" five", 11, "stop")
    assert greedy(llm, PROMPTS[2], 4, ignore_eos=True).outputs[0].text == " five, six,"
    assert not {11, 50256} & set(greedy(llm, PROMPTS[2], 6, min_tokens=6).outputs[0].token_ids)
