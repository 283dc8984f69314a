"""Adapters give PEFT's logprobs."""

import shutil
import threading

import pytest

from rayllm import LLM, LoRARequest, RequestError, SamplingParams
from tests.checkpoints import edit_config, make_checkpoint
from tests.models.test_quantized import quantize
from tests.references import logprobs_of, make_adapter, model_of

PROMPT = list(range(30, 80))
VARIANTS = [
    {},
    {"r": 20, "use_rslora": True, "rank_pattern": {"v_proj": 3}, "alpha_pattern": {r"1\.mlp\..*": 50}},
    {"r": 4, "target_modules": ["k_proj", "embed_tokens", "lm_head"]},
]
SETTINGS = {"enable_lora": True, "max_lora_rank": 20, "num_gpu_blocks_override": 100}


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    """Requests, each with PEFT's model. The last is the base."""
    folders = [tmp_path_factory.mktemp("adapter") for _ in VARIANTS]
    made = [
        (LoRARequest(str(n), n, folder), make_adapter(folder, tiny, n, **VARIANTS[n]))
        for n, folder in enumerate(folders)
    ]
    return [*made, (None, model_of(tiny))]


def check(llm, adapters):
    params = SamplingParams(max_tokens=8, prompt_logprobs=0, logprobs=0, ignore_eos=True)
    outputs = llm.generate([PROMPT] * len(adapters), params, lora_request=[request for request, _ in adapters])
    for output, (_, model) in zip(outputs, adapters, strict=True):
        tokens = PROMPT + output.outputs[0].token_ids
        found = output.prompt_logprobs[1:] + output.outputs[0].logprobs
        expected = logprobs_of(model, tokens)[range(len(found)), tokens[1:]].tolist()
        assert [one[token].logprob for one, token in zip(found, tokens[1:], strict=True)] == pytest.approx(
            expected, abs=1e-3
        )


@pytest.mark.parametrize(
    "settings", [{}, {"max_loras": 1}, {"max_num_batched_tokens": 7, "speculative_model": "ngram"}], ids=str
)
def test_three_adapters_and_the_base(tiny, adapters, settings):
    check(LLM(tiny, device="cpu", **SETTINGS, **settings), adapters * 2)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("gpt2", {}), ("gpt_neox", {"intermediate_size": 192}), ("phi3", {"intermediate_size": 192})],
)
def test_modules_that_the_checkpoint_has_fused(tmp_path, model_type, settings):
    base = make_checkpoint(tmp_path / "base", model_type, **settings)
    model = make_adapter(tmp_path / "adapter", base, fan_in_fan_out=model_type == "gpt2")
    check(LLM(base, device="cpu", **SETTINGS), [(LoRARequest("a", 1, tmp_path / "adapter"), model)])


def test_a_quantized_base(tmp_path):
    base, _ = quantize(tmp_path, "gptq-act-order")
    model = make_adapter(tmp_path / "adapter", tmp_path / "plain")
    check(LLM(base, device="cpu", **SETTINGS), [(LoRARequest("a", 1, tmp_path / "adapter"), model)])


def test_the_cache_tells_adapters_apart_by_their_files(tiny, adapters, tmp_path):
    (a, _), (b, _) = adapters[:2]
    params = SamplingParams(temperature=0, ignore_eos=True)
    warm = LLM(tiny, device="cpu", **SETTINGS)

    def tokens(llm, request):
        return llm.generate([PROMPT], params, lora_request=request)[0].outputs[0].token_ids

    named_a = LoRARequest("a", 1, shutil.copytree(a.lora_path, tmp_path / "a"))
    found = [tokens(warm, request) for request in (named_a, b, None)]
    shutil.copytree(b.lora_path, tmp_path / "a", dirs_exist_ok=True)
    found.append(tokens(warm, named_a))
    assert found == [tokens(LLM(tiny, device="cpu", **SETTINGS), request) for request in (a, b, None, b)]
    assert found[0] != found[1] != found[2]


def test_host_memory_keeps_the_most_recently_used(tiny, adapters):
    llm = LLM(tiny, device="cpu", max_loras=1, max_cpu_loras=1, **SETTINGS)
    for adapter in adapters * 2:
        check(llm, [adapter])
        assert len(llm.llm_engine.core.executor.state.adapters.loaded) <= 2


@pytest.mark.parametrize("error", [RequestError("It is broken."), MemoryError("It is broken.")], ids=repr)
def test_a_slow_or_bad_adapter_holds_up_only_its_own_request(tiny, adapters, monkeypatch, error):
    engine = LLM(tiny, device="cpu", **SETTINGS).llm_engine
    may_go_on = threading.Event()

    def load(adapter):
        may_go_on.wait(60)
        raise error

    monkeypatch.setattr(engine.core.executor, "load_adapter", load)
    engine.add_request("adapted", PROMPT, lora_request=adapters[0][0])
    engine.add_request("plain", PROMPT)
    ended = []
    while engine.has_unfinished_requests():
        ended += [(output.request_id, output.error) for output in engine.step() if output.finished]
        if ended:
            may_go_on.set()
    assert ended[0] == ("plain", None) and ended[1][0] == "adapted" and "It is broken." in ended[1][1]


@pytest.mark.parametrize(
    ("base", "options", "message"),
    [
        (
            {"model_type": "gpt2"},
            {"fan_in_fan_out": True},
            r"modules that this model lacks.*h\.0\.attn\.c_attn",
        ),
        ({"hidden_size": 64}, {}, "another base model"),
        ({"vocab_size": 300}, {"target_modules": ["embed_tokens"]}, "adds to the vocabulary"),
        ({}, {"r": 32}, "rank is 32, and max_lora_rank is 20"),
        ({}, {"use_dora": True}, "use_dora"),
        ({}, {"modules_to_save": ["lm_head"]}, "modules_to_save"),
    ],
)
def test_refusals(tiny, tmp_path, base, options, message):
    make_adapter(tmp_path / "adapter", make_checkpoint(tmp_path / "base", **base), **options)
    with pytest.raises(RequestError, match=message):
        LLM(tiny, device="cpu", **SETTINGS).generate("a", lora_request=LoRARequest("a", 1, tmp_path / "adapter"))


def test_the_base_is_judged_by_tensors_and_not_by_name(tiny, adapters, tmp_path):
    request, model = adapters[0]
    edit_config(
        shutil.copytree(request.lora_path, tmp_path / "a"),
        file="adapter_config.json",
        base_model_name_or_path="other",
    )
    check(LLM(tiny, device="cpu", **SETTINGS), [(LoRARequest("a", 1, tmp_path / "a"), model)])
    with pytest.raises(RequestError, match="enable_lora"):
        LLM(tiny, device="cpu").generate("a", lora_request=request)
