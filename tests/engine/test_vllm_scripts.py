"""What scripts written for vLLM use, with only the import changed."""

import argparse
import asyncio
import shutil
import time
from dataclasses import asdict

import pytest
import torch

from rayllm import (
    LLM,
    AsyncEngineArgs,
    AsyncLLMEngine,
    EngineArgs,
    LLMEngine,
    RequestError,
    RequestOutputKind,
    SamplingParams,
    SetupError,
    TextPrompt,
    TokensPrompt,
)
from rayllm.config import EngineConfig
from rayllm.engine.overrides import apply_overrides
from tests.checkpoints import CHAT_TEMPLATE, EOS, VOCAB_SIZE, edit_config, make_checkpoint
from tests.references import logprobs_of, model_of

SMALL = {"device": "cpu", "num_gpu_blocks_override": 64}
SEEDED = {"seed": 1, "max_tokens": 8, "ignore_eos": True}


def test_needless_keywords_get_one_line_each(tiny, caplog):
    needless = {
        "distributed_executor_backend": "ray",
        "compilation_config": {"level": 3},
        "enable_chunked_prefill": True,
    }
    others = {"dtype": torch.bfloat16, "max_model_len": -1, "hf_token": True, "served_model_name": "mine"}
    llm = LLM(**asdict(EngineArgs(model=tiny, max_cpu_loras=2, **needless, **others, **SMALL)))
    assert sorted(record.getMessage().split()[0] for record in caplog.records) == sorted(needless)
    assert llm.llm_engine.settings.dtype == "bfloat16"
    assert len(llm.generate("a" * 250, SamplingParams(max_tokens=None, ignore_eos=True))[0].outputs[0].token_ids) == 6


def test_engine_args_from_a_command_line(tiny):
    flags = ["--model", str(tiny), "--device=cpu", "--max-model-len", "0.1k", "--no-enable-prefix-caching"]
    flags += ["--trust-remote-code", "--speculative-config", '{"method": "ngram"}', "--chat-template", "{{ 1 }}"]
    args = EngineArgs.from_cli_args(EngineArgs.add_cli_args(argparse.ArgumentParser()).parse_args(flags))
    settings = LLMEngine.from_engine_args(args).settings
    assert (settings.max_model_len, settings.enable_prefix_caching) == (100, False)
    assert (settings.speculative_model, settings.chat_template) == ("ngram", "{{ 1 }}")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"lora_modules": "a=b"}, "In rayllm that is `adapters`"),
        ({"enable_flux_mode": True}, "The keys there are"),  # and no hint at enable_lora
        ({"rope_scaling": {}}, "hf_overrides"),
        ({"override_generation_config": {"temprature": 1}}, "Did you mean temperature"),
        ({"speculative_config": {"method": "medusa"}}, "speculative_config.method: .*'ngram'"),
        ({"speculative_config": {"num_speculative_tokens": 2}}, "give a draft `model`"),
        ({"speculative_config": {"model": "a"}, "speculative_model": "b"}, "speculative_model contradicts"),
    ],
)
def test_a_refusal_points_the_right_way(given, message):
    with pytest.raises(SetupError, match=message):
        EngineConfig.parse(given)


def test_speculative_config(tiny, cpu_llm):
    params = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)
    expected = cpu_llm.generate("abc" * 5, params)[0].outputs[0].token_ids
    ngram = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3, "num_speculative_tokens": 2}
    for config in ngram, {"method": "draft_model", "model": str(tiny), "num_speculative_tokens": 2}:
        llm = LLM(tiny, speculative_config=config, **SMALL)
        assert llm.generate("abc" * 5, params)[0].outputs[0].token_ids == expected
        assert 0 < llm.stats().draft_tokens <= 2 * llm.stats().steps
    assert llm.stats().draft_acceptance_rate == 1


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


@pytest.mark.parametrize("key", ["rope_parameters", "rope_scaling"])
def test_hf_overrides_turn_on_yarn(tmp_path, key):
    model = make_checkpoint(tmp_path / "plain", rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    edit_config(shutil.copytree(model, tmp_path / "yarn"), rope_parameters=YARN | {"rope_theta": 500.0})
    prompt = list(range(150)) * 2
    llm = LLM(model, hf_overrides={key: YARN}, max_model_len=1024, **SMALL)
    (output,) = llm.generate([prompt], SamplingParams(max_tokens=0, prompt_logprobs=0))
    found = [position[token].logprob for position, token in zip(output.prompt_logprobs[1:], prompt[1:], strict=True)]
    expected = logprobs_of(model_of(tmp_path / "yarn"), prompt)[range(299), prompt[1:]]
    assert found == pytest.approx(expected.tolist(), abs=1e-3)


def test_an_override_wins_however_the_file_spells_it():
    old = {"rope_scaling": {"rope_type": "llama3"}, "rope_theta": 5.0}
    assert apply_overrides(old, {"rope_parameters": YARN}) == old | {"rope_scaling": None, "rope_parameters": YARN}
    new = {"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}}
    assert apply_overrides(new, {"rope_theta": 7.0})["rope_parameters"] == {"rope_type": "default", "rope_theta": 7.0}
    nested = {"model_type": "a", "text_config": {"model_type": "b", "sliding_window": 8, "vocab_size": 9}}
    for overrides in {"sliding_window": 4, "model_type": "c"}, {"text_config": {"sliding_window": 4}}:
        assert apply_overrides(nested, overrides)["text_config"] == nested["text_config"] | {"sliding_window": 4}


def test_whose_sampling_defaults_hold(tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    edit_config(model, file="generation_config.json", temperature=0.3, top_k=7, eos_token_id=[EOS, 64])
    (tmp_path / "generation_config.json").write_text('{"top_k": 2}')

    def defaults(**settings):
        llm = LLM(model, **SMALL, **settings)
        params = llm.get_default_sampling_params()
        assert llm.generate("a", SamplingParams(logit_bias={64: 100}))[0].outputs[0].token_ids == [64]
        longest = llm.generate("a", SamplingParams(max_tokens=5, ignore_eos=True))[0].outputs[0].token_ids
        return params.temperature, params.top_k, len(longest)

    assert defaults() == (0.3, 7, 5)
    assert defaults(generation_config="vllm") == (1, 0, 5)
    assert defaults(generation_config=tmp_path) == (1, 2, 5)
    assert defaults(override_generation_config={"temperature": 0.6, "max_new_tokens": 3}) == (0.6, 7, 3)


def test_default_chat_template_kwargs(tiny):
    llm = LLM(tiny, chat_template="{{ mood }} " + CHAT_TEMPLATE, default_chat_template_kwargs={"mood": "calm"}, **SMALL)
    for given, mood in (None, "calm"), ({"mood": "loud"}, "loud"):
        assert llm.chat([{"role": "user", "content": "a"}], chat_template_kwargs=given)[0].prompt.startswith(mood)


def test_typed_prompts_a_clone_and_a_dict_as_the_constraint(cpu_llm):
    params = SamplingParams(structured_outputs={"choice": ["yes"]}, stop=["x"])
    clone = params.clone()
    clone.stop.append("y")
    assert params.stop == ["x"] and clone.structured_outputs == params.structured_outputs
    outputs = cpu_llm.generate([TextPrompt(prompt="a"), TokensPrompt(prompt_token_ids=[64])], params)
    assert [(output.prompt_token_ids, output.outputs[0].text) for output in outputs] == [([64], "yes")] * 2
    with pytest.raises(RequestError, match=r"structured_outputs must be .* one of json, regex"):
        SamplingParams(structured_outputs={"schema": {}})


def test_all_logprobs(tiny, cpu_llm):
    params = SamplingParams(max_tokens=1, logprobs=-1, prompt_logprobs=-1)
    (output,) = LLM(tiny, max_logprobs=-1, **SMALL).generate([[1, 2]], params)
    positions = output.prompt_logprobs[1], output.outputs[0].logprobs[0]
    found = [position[token].logprob for position in positions for token in range(VOCAB_SIZE)]
    assert found == pytest.approx(logprobs_of(model_of(tiny), [1, 2]).flatten().tolist(), abs=1e-4)
    with pytest.raises(RequestError, match="max_logprobs"):
        cpu_llm.generate("a", params)


def test_metrics_and_priorities(cpu_llm, monkeypatch):
    core, added = cpu_llm.llm_engine.core, []
    monkeypatch.setattr(core, "add", lambda request, add=core.add: added.append(request.priority) or add(request))
    wall, began = time.time(), time.monotonic()
    metrics = cpu_llm.generate(["a", "b"], SamplingParams(n=2, **SEEDED), priority=[5, -1])[0].metrics
    assert added == [5, 5, -1, -1] and metrics.num_generation_tokens == 16 and metrics.arrival_time >= wall
    assert began <= metrics.queued_ts <= metrics.scheduled_ts < metrics.first_token_ts < metrics.last_token_ts
    assert metrics.first_token_latency == metrics.first_token_ts - metrics.queued_ts


def test_each_output_kind(tiny, cpu_llm):
    def params(kind):
        return SamplingParams(n=2, logprobs=0, prompt_logprobs=0, output_kind=kind, **SEEDED)

    async def read(engine, kind):
        outputs = []
        async for output in engine.generate("Hello", params(kind), request_id=kind.name):
            outputs.append(output)
            while kind == RequestOutputKind.DELTA and engine.engine.has_unfinished_requests():
                await asyncio.sleep(0.01)  # a reader that lags must lose nothing
        return outputs

    async def main():
        engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model=tiny, **SMALL))
        streams = await asyncio.gather(*(read(engine, kind) for kind in RequestOutputKind))
        engine.shutdown()
        return streams

    cumulative, deltas, final = asyncio.run(main())
    (whole,) = cpu_llm.generate("Hello", params(RequestOutputKind.DELTA))  # which `generate` overrides
    assert len(final) == 1 and len(cumulative) > 1 and [one.finished for one in deltas] == [False] * 7 + [True]
    assert [one.prompt_logprobs is not None for one in deltas] == [True] + [False] * 7
    for choice in whole.outputs:
        parts = [part for output in deltas for part in output.outputs if part.index == choice.index]
        assert [token for part in parts for token in part.token_ids] == choice.token_ids
        assert "".join(part.text for part in parts) == choice.text and [len(part.logprobs) for part in parts] == [1] * 8
        assert parts[-1].cumulative_logprob == pytest.approx(choice.cumulative_logprob, abs=1e-3)
        assert final[0].outputs[choice.index].text == cumulative[-1].outputs[choice.index].text == choice.text


def test_chat_takes_a_content_format_and_needs_none(cpu_llm):
    messages = [{"role": "user", "content": [{"type": "text", "text": "a"}]}]
    (given,), (plain,) = cpu_llm.chat(messages, chat_template_content_format="string"), cpu_llm.chat(messages)
    assert given.prompt == plain.prompt
