"""A program that uses every name in the manual and the examples of 0.1.0, and only those.

It passes on 0.1.0 as well. Change it only together with an upgrade step in CHANGELOG.md.
`tests/serve/test_released_routes.py` does the same for HTTP.
"""

import asyncio
import json
import re
from dataclasses import replace
from pathlib import Path
from string import Template

import pytest
import yaml
from typer.main import get_command
from typer.testing import CliRunner

import rayllm
import rayllm.families
from rayllm import (
    LLM,
    AsyncLLM,
    BeamSearchParams,
    CompletionOutput,
    EngineError,
    LLMEngine,
    Logprob,
    LoRARequest,
    RequestError,
    RequestOutput,
    SamplingParams,
    SetupError,
    StructuredOutputsParams,
)
from rayllm.cli import app
from rayllm.families import Architecture, Config, llama, read_rope
from tests.checkpoints import make_checkpoint
from tests.references import generate, make_adapter

GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = make_checkpoint(tmp_path_factory.mktemp("model"))
    make_adapter(folder / "adapter", folder)
    return folder


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model, device="cpu", enable_lora=True, speculative_model="ngram", num_gpu_blocks_override=64) as llm:
        yield llm


@pytest.fixture(scope="module")
def expected(model, llm):
    """What transformers makes of "Hello"."""
    return generate(model, llm.get_tokenizer().encode("Hello"), 4, min_new_tokens=4)[0]


@pytest.fixture
def config(model, tmp_path):
    scales = {"dtype": "float8_e4m3fn", "scaling_factor": {rank: {"0": 1.0, "1": 1.0} for rank in "01"}}
    (tmp_path / "kv_cache_scales.json").write_text(json.dumps({"model_type": "llama", "kv_cache": scales}))
    text = Template(Path(__file__).with_name("every_key.yaml").read_text())
    (tmp_path / "serve.yaml").write_text(text.substitute(model=model, adapter=model / "adapter", scratch=tmp_path))
    return tmp_path / "serve.yaml"


def test_the_exports():
    own = """LLM AsyncLLM BeamSearchParams CompletionOutput EngineError LLMEngine LoRARequest Logprob RequestError
        RequestOutput SamplingParams SetupError StructuredOutputsParams"""
    families = "Architecture Config ExpertStyle Names NormStyle Quirks Wiring llama read_rope"
    for module, names in (rayllm, own), (rayllm.families, families):
        assert all(name in module.__all__ and getattr(module, name) for name in names.split())


def test_prompts_and_outputs(llm, expected):
    ids = llm.get_tokenizer().encode("Hello")
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=1, prompt_logprobs=1)
    outputs = llm.generate(["Hello", ids, {"prompt": "Hello"}, {"prompt_token_ids": ids}], params, use_tqdm=False)
    assert [output.outputs[0].token_ids for output in outputs] == [expected] * 4
    output, choice = outputs[0], outputs[0].outputs[0]
    assert isinstance(output, RequestOutput) and isinstance(choice, CompletionOutput) and output.request_id
    assert (output.prompt, output.prompt_token_ids, output.finished, output.error) == ("Hello", ids, True, None)
    assert (len(output.prompt_logprobs), output.num_cached_tokens) == (5, 0)
    assert (choice.index, choice.finish_reason, choice.stop_reason, choice.finished()) == (0, "length", None, True)
    assert choice.text == llm.get_tokenizer().decode(expected, skip_special_tokens=True)
    first = choice.logprobs[0][expected[0]]
    assert isinstance(first, Logprob) and first.rank == 1 and choice.cumulative_logprob < first.logprob < 0
    assert isinstance(first.decoded_token, str)
    stats = llm.stats()
    assert stats.prompt_tokens >= 20 and stats.generated_tokens >= 16 and stats.steps and stats.cached_tokens >= 0
    assert stats.preemptions == stats.cache_usage == 0
    assert 0 <= stats.cache_hit_rate <= 1 and 0 <= stats.draft_acceptance_rate <= 1


def test_every_sampling_parameter(llm):
    a, b, c, d = llm.get_tokenizer().encode("abcd")
    params = SamplingParams(
        max_tokens=6, min_tokens=2, temperature=0.5, top_k=3, min_p=0.01, top_p=0.9, seed=1, n=2, best_of=3,
        repetition_penalty=1.1, presence_penalty=0.1, frequency_penalty=0.1, logit_bias={a: 50},
        allowed_token_ids=[a, b, c, d], bad_words=["b"], bad_words_token_ids=[[c]],
        logits_processors=[lambda generated, logits: logits, lambda prompt, generated, logits: logits],
        stop=["aaa"], stop_token_ids=[d], ignore_eos=True, include_stop_str_in_output=True, logprobs=1,
        prompt_logprobs=1, detokenize=True, skip_special_tokens=False, truncate_prompt_tokens=2, cache_salt="mine",
    )  # fmt: skip
    assert [choice.text for choice in llm.generate("Hello", params)[0].outputs] == ["aaa", "aaa"]


def test_structured_outputs_and_chat(llm):
    for constraint in (
        {"guided_json": {"const": 7}},
        {"guided_regex": "7"},
        {"guided_choice": ["7"]},
        {"guided_grammar": 'start: "7"'},
        {"structured_outputs": StructuredOutputsParams(regex="7")},
    ):
        (reply,) = llm.chat([{"role": "user", "content": "Pick."}], SamplingParams(**constraint))
        assert reply.outputs[0].text == "7"


def test_beam_search(llm):
    params = SamplingParams(n=2, max_tokens=3, use_beam_search=True, length_penalty=1.0, early_stopping=False)
    (output,) = llm.beam_search([{"prompt": "a"}], BeamSearchParams(beam_width=2, max_tokens=3))
    choices = llm.generate("a", params)[0].outputs
    assert [(beam.tokens[1:], beam.text) for beam in output.sequences] == [(c.token_ids, "a" + c.text) for c in choices]


def test_an_adapter(llm, model, expected):
    adapters = [None, LoRARequest("pirate", 1, str(model / "adapter"))]
    base, adapted = (one.outputs[0].token_ids for one in llm.generate(["Hello"] * 2, GREEDY, lora_request=adapters))
    assert base == expected != adapted


def test_the_engine_and_the_errors(model, expected):
    engine = LLMEngine(model, device="cpu", num_gpu_blocks_override=16)
    for name in "kept", "dropped":
        engine.add_request(name, "Hello", GREEDY)
    engine.abort_request("dropped")
    assert engine.get_num_unfinished_requests() == 1
    outputs = []
    while engine.has_unfinished_requests():
        outputs += engine.step()
    assert outputs[-1].outputs[0].token_ids == expected and engine.stats().generated_tokens == 4
    with pytest.raises(RequestError):
        engine.add_request("empty", "")
    engine.close()
    with pytest.raises(EngineError):
        engine.add_request("late", "Hello")
    with pytest.raises(SetupError):
        LLM(model, no_such_setting=1)


def test_asyncio(model, expected):
    async def main():
        async with AsyncLLM(model, device="cpu", num_gpu_blocks_override=16) as llm:
            await llm.abort("unknown")
            outputs = [output async for output in llm.generate("Hello", GREEDY, "mine")]
            assert llm.stats().generated_tokens == 4
            return outputs[-1]

    output = asyncio.run(main())
    assert (output.request_id, output.outputs[0].token_ids) == ("mine", expected)


def ernie(config: Config) -> Architecture:
    """`examples/family.py`, as it was released, and the `require` that it mentions."""
    config = config.with_defaults(rope_theta=500_000, rms_norm_eps=1e-5, tie_word_embeddings=True, head_dim=128)
    config.require(hidden_act="silu")
    model, bias = llama(config), config.get("use_bias", False)
    return replace(
        model,
        qkv_bias=bias,
        attention_out_bias=bias,
        mlp_bias=bias,
        rope=read_rope(config, model.head_size, interleaved=True),
    )


def test_a_family_from_another_package(tmp_path, monkeypatch):
    (tmp_path / "plugin-1.dist-info").mkdir()
    (tmp_path / "plugin-1.dist-info/METADATA").write_text("Name: plugin\nVersion: 1\n")
    entry_point = f"[rayllm.families]\nErnie4_5ForCausalLM = {__name__}:ernie\n"
    (tmp_path / "plugin-1.dist-info/entry_points.txt").write_text(entry_point)
    monkeypatch.syspath_prepend(tmp_path)
    sizes = {"intermediate_size": 192, "num_key_value_heads": 2, "head_dim": 32}
    model = make_checkpoint(tmp_path / "model", "ernie4_5", use_bias=True, tie_word_embeddings=False, **sizes)
    (output,) = LLM(model, device="cpu", num_gpu_blocks_override=16).generate([[5, 6, 7]], GREEDY)
    assert [output.outputs[0].token_ids] == generate(model, [5, 6, 7], 4, min_new_tokens=4)


def test_every_key_of_a_config(config):
    from ray.serve import Application

    from rayllm.deployments import build_app

    checked = CliRunner().invoke(app, ["check", str(config)], catch_exceptions=False)
    assert checked.exit_code == 0 and re.search(r"first.*second.*valid", checked.output, re.DOTALL)
    assert isinstance(build_app(yaml.safe_load(config.read_text())["applications"][0]["args"]), Application)


def test_the_commands_and_their_flags(config):
    models = yaml.safe_load(config.read_text())["applications"][0]["args"]["models"]
    settings = " ".join(f"--{key.replace('_', '-')}" for model in models for key in model["engine"])
    flags = {
        "serve": f"--port --ssl-certfile --ssl-keyfile {settings}",
        "check": "",
        "bench": "--concurrency --input-tokens --output-tokens",
        "doctor": "",
        "tensorize": "--encryption-keyfile",
    }
    for name, released in flags.items():
        taken = {flag for parameter in get_command(app).commands[name].params for flag in parameter.opts}
        assert set(released.split()) <= taken
