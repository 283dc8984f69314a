"""EAGLE-3 and MTP. A wrong head changes no token, so every draft's logits are held to the format's definition."""

import random

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.shapes import LLAMA_8B, LLAMA_8B_EAGLE3, write_config
from rayllm import LLM, LoRARequest, SamplingParams, SetupError
from rayllm.config import EngineConfig
from rayllm.engine.checkpoint import open_checkpoint
from rayllm.engine.sampling import grammars
from rayllm.engine.worker.estimate import estimate_memory
from rayllm.engine.worker.head_runner import HeadRunner, Pass
from rayllm.engine.worker.worker import Worker
from tests.checkpoints import VOCAB_SIZE, edit_config, make_checkpoint
from tests.engine.heads import AUX_LAYERS, SIZE, Eagle3, Mtp
from tests.images.models import Reference, noise
from tests.models.cases import CASES
from tests.references import make_adapter, model_of
from tests.threaded_ranks import split_into_ranks

SETTINGS = {"device": "cpu", "max_model_len": 96, "num_gpu_blocks_override": 64, "max_num_batched_tokens": 23}
STEM = random.Random(0).choices(range(VOCAB_SIZE), k=50)
REDUCED = {"draft_vocab_size": 200}
MTP = {"method": "mtp", "num_speculative_tokens": 3}
# So hot that the noise, which the head shares, makes a random head right about every other time.
HOT = {"temperature": 2, "max_tokens": 14, "ignore_eos": True}
EAGLE3 = {
    "authors": {"layers": [2, 4, 5], "options": REDUCED},
    "SpecForge": {"layers": [1, 4, 8], "options": {"eagle_config": {AUX_LAYERS: [0, 3, 7]}}, "size": 192},
    "speculators": {
        "layers": [0, 3, 6, 7],
        "options": REDUCED | {AUX_LAYERS: [0, 3, 6, 7], "norm_before_residual": True, "norm_before_fc": True},
        "window": 9,
    },
    "speculators-qwen3": {
        "layers": [2, 4, 5],
        "options": REDUCED | {"fc_norm": True, "norm_output": True},
        "model_type": "qwen3",
        "depth": 2,
    },
}
EAGLE3["SpecForge"]["options"] |= {"target_hidden_size": SIZE}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("deep"), num_hidden_layers=8)


@pytest.fixture
def drafts(monkeypatch):
    """Of each draft: the tokens before it, how many of them the target had computed, and its logits."""
    seen, draw = [], HeadRunner.draw

    def recording(self, hidden, slots, positions):
        for logits, slot, position in zip(self.head.logits(hidden), slots, positions, strict=True):
            tokens = self.target.tokens[slot, :position].tolist()
            seen.append((tuple(tokens), int(self.target.num_computed_tokens[slot]), logits))
        draw(self, hidden, slots, positions)

    monkeypatch.setattr(HeadRunner, "draw", recording)
    return seen


def make_eagle3(name, target, folder):
    reference = Eagle3(model_of(target), **EAGLE3[name])
    return reference, reference.save(folder, speculators=name.startswith("speculators"))


def replies(llm, prompts, adapter=None, **settings):
    params = [SamplingParams(**HOT | {"seed": seed} | settings) for seed in range(len(prompts))]
    outputs = llm.generate(prompts, params, lora_request=adapter, use_tqdm=False)
    return [reply.token_ids for output in outputs for reply in output.outputs]


def two_turns(llm):
    """The second has a prefix hit that ends a block before another token, and one that goes on in the reply."""
    first = replies(llm, [STEM[:40]], n=2)
    return first + replies(llm, [STEM[:32] + [7] * 9, STEM[:40] + first[0] + [5] * 9, [3]])


def check(drafts, reference, llm):
    stats = llm.stats()
    assert 0 < stats.accepted_tokens < stats.draft_tokens <= len(drafts)
    check_logits(drafts, reference)


def check_logits(drafts, reference):
    assert {len(tokens) - computed for tokens, computed, _ in drafts} == {1, 2, 3}
    expected = {}
    for tokens, computed, logits in drafts:
        if (tokens, computed) not in expected:
            expected[tokens, computed] = reference.logits(tokens, computed)
        torch.testing.assert_close(logits, expected[tokens, computed], atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def plain(deep):
    return two_turns(LLM(deep, **SETTINGS))


@pytest.mark.parametrize("name", EAGLE3)
def test_eagle3(deep, plain, tmp_path, drafts, name):
    reference, config = make_eagle3(name, deep, tmp_path)
    llm = LLM(deep, speculative_config=config, **SETTINGS)
    assert two_turns(llm) == plain and llm.stats().cached_tokens
    check(drafts, reference, llm)


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next", "deepseek_v3", "glm4_moe", "glm_moe_dsa"])
def test_mtp(tmp_path, drafts, family):
    reference = Mtp(tmp_path, family)
    llm = LLM(tmp_path, speculative_config=MTP, **SETTINGS)
    assert two_turns(llm) == two_turns(LLM(tmp_path, **SETTINGS)) and llm.stats().cached_tokens
    check(drafts, reference, llm)


def test_preemption_to_host_memory_of_a_model_with_windows(tmp_path, drafts):
    model = make_checkpoint(tmp_path / "model", "gpt_oss", **CASES["gpt_oss"])
    reference = Eagle3(model_of(model), [0, 1], {AUX_LAYERS: [0, 1]})
    starved = SETTINGS | {"max_model_len": 48, "block_size": 4, "num_gpu_blocks_override": 12, "swap_space": 0.01}
    llm, prompts = LLM(model, speculative_config=reference.save(tmp_path), **starved), [STEM[:14], STEM[20:33], [9]]
    assert replies(llm, prompts, max_tokens=25) == replies(LLM(model, **SETTINGS), prompts, max_tokens=25)
    assert llm.stats().preemptions
    check(drafts, reference, llm)


@pytest.mark.parametrize("method", ["eagle3", "mtp"])
def test_two_stages_of_two_ranks(deep, tmp_path, drafts, method):
    if method == "mtp":
        model, reference, config = tmp_path, Mtp(tmp_path, "qwen3_next"), MTP
    else:
        model, (reference, config) = deep, make_eagle3("authors", deep, tmp_path)
    llm = LLM(model, speculative_config=config, **SETTINGS)
    split_into_ranks(llm)
    assert replies(llm, [STEM[:30], [3]]) == replies(LLM(model, **SETTINGS), [STEM[:30], [3]])
    check(drafts, reference, llm)


def test_with_an_adapter_a_grammar_and_prompt_logprobs(deep, tmp_path, drafts, monkeypatch):
    for limit in "MASK_WAIT_S", "SLOW_MASK_S":  # a late mask changes which drafts are made
        monkeypatch.setattr(grammars, limit, 60)
    adapted = make_adapter(tmp_path / "adapter", deep).base_model.model
    reference = Eagle3(adapted, **EAGLE3["authors"] | {"options": {}})
    settings, adapter = SETTINGS | {"enable_lora": True}, LoRARequest("a", 1, tmp_path / "adapter")
    llm = LLM(deep, speculative_config=reference.save(tmp_path), **settings)
    controls = {"guided_regex": "[ -~]{40}", "prompt_logprobs": 0, "max_tokens": 30, "ignore_eos": False}
    expected = replies(LLM(deep, **settings), [STEM], adapter, **controls)
    assert replies(llm, [STEM], adapter, **controls) == expected
    check(drafts, reference, llm)
    drafts.clear()
    monkeypatch.setattr(grammars, "MASK_WAIT_S", -1)
    llm = LLM(deep, speculative_config=reference.save(tmp_path), **settings)
    assert replies(llm, [STEM], adapter, **controls) == expected
    assert max(computed for _, computed, _ in drafts) > len(STEM) + 2, "it drafts after it has waited for a mask"
    check_logits(drafts, reference)


def test_a_head_goes_on_after_sleep_and_new_weights_that_lack_it(tmp_path, drafts):
    reference = Mtp(tmp_path / "old", "glm4_moe")
    new = make_checkpoint(tmp_path / "new", "glm4_moe", seed=1, **CASES["glm4_moe"])
    edit_config(new, drop=["num_nextn_predict_layers"])
    llm = LLM(tmp_path / "old", speculative_config=MTP, **SETTINGS)
    replies(llm, [STEM])
    llm.sleep(level=2)
    llm.wake_up()
    llm.update_weights(str(new))
    drafts.clear()
    assert replies(llm, [STEM, [3]]) == replies(LLM(new, **SETTINGS), [STEM, [3]])
    reference.target = model_of(new)  # with its embedding and its lm_head
    check_logits(drafts, reference)


def test_made_up_weights(deep, tmp_path):
    (tmp_path / "head").mkdir()
    _, eagle3 = make_eagle3("speculators", deep, tmp_path / "head")
    (tmp_path / "head" / "model.safetensors").unlink()
    hybrid = make_checkpoint(tmp_path / "hybrid", "qwen3_next", **CASES["qwen3_next"])
    for model, config in (deep, eagle3), (hybrid, {"method": "qwen3_next_mtp"}):
        llm = LLM(model, speculative_config=config, load_format="dummy", quantization="fp8", **SETTINGS)
        replies(llm, [STEM])
        assert llm.stats().accepted_tokens


def test_images_and_an_fp8_cache(tmp_path):
    reference = Reference(tmp_path, "qwen3_5")
    prompt = {"prompt": f"Look: {reference.case.marker} and say.", "multi_modal_data": {"image": noise(40, 40, 0)}}
    settings = SETTINGS | {"load_format": "dummy", "kv_cache_dtype": "fp8"}
    llm = LLM(tmp_path, speculative_config=MTP, **settings)
    assert replies(llm, [prompt]) == replies(LLM(tmp_path, **settings), [prompt]) and llm.stats().accepted_tokens


def test_the_estimate_counts_a_head_and_its_cache(tmp_path):
    def estimate(**settings):
        engine = EngineConfig.parse(settings | {"max_model_len": 1024})
        return estimate_memory(
            open_checkpoint(str(write_config(tmp_path / "model", LLAMA_8B)), engine), engine, 80 << 30
        )

    head = {"method": "eagle3", "model": str(write_config(tmp_path / "head", LLAMA_8B_EAGLE3))}
    without, within = estimate(), estimate(speculative_config=head)
    matrices = 4096 * (3 * 4096 + 2 * (4096 + 2 * 1024) + 4096 + 3 * 14336 + 32000)  # and no embedding
    assert within.weight_bytes - without.weight_bytes == pytest.approx(2 * matrices, rel=0.002)
    assert 0.94 < within.cache_tokens / without.cache_tokens < 32 / 33


@pytest.mark.parametrize("name", ["authors", "speculators"])
def test_a_head_is_no_model(deep, tmp_path, name):
    make_eagle3(name, deep, tmp_path)
    for settings in {"model": tmp_path}, {"model": deep, "speculative_model": str(tmp_path)}:
        with pytest.raises(SetupError, match=r"is a draft head \(eagle3\).*method: eagle3"):
            LLM(**settings, **SETTINGS)


def test_what_is_refused(deep, tiny, tmp_path):
    def refusal(config, model=deep):
        with pytest.raises(SetupError) as caught:
            LLM(model, speculative_config=config, **SETTINGS)
        return str(caught.value)

    hybrid = make_checkpoint(tmp_path / "hybrid", "qwen3_next", **CASES["qwen3_next"])
    assert "lacks mtp.pre_fc_norm_hidden" in refusal(MTP, hybrid)
    assert "no MTP layer that rayllm knows" in refusal(MTP)
    assert "takes no `model`" in refusal(MTP | {"model": "other"})
    assert "give the EAGLE-3 head" in refusal({"method": "eagle3"})
    assert "needs an EAGLE-3 head" in refusal({"method": "eagle3", "model": str(tiny)})
    _, config = make_eagle3("authors", deep, tmp_path)
    assert "layers [2, 1, -1], and this model has 2" in refusal(config, tiny)
    tensors = {name: one.clone() for name, one in load_file(tmp_path / "model.safetensors").items()}
    save_file(tensors | {"d2t": tensors["d2t"] + 70}, tmp_path / "model.safetensors")
    assert "d2t give token ids outside" in refusal(config)
    save_file(tensors | {"input_norm.weight": torch.ones(3 * SIZE)}, tmp_path / "model.safetensors")
    assert f"{tmp_path}: The checkpoint has tensors that its config.json gives no use for" in refusal(config)
    edit_config(tmp_path, vocab_size=300)
    assert "trained for a model with a hidden size of 128 and 300 tokens" in refusal(config)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*EAGLE3, "qwen3_next", "deepseek_v3", "glm_moe_dsa"])
def test_on_a_gpu_graphs_draft_as_eager_steps_do_and_change_no_token(deep, tmp_path, drafts, name):
    def run(**settings):
        with LLM(
            model, **SETTINGS | {"device": "cuda", "dtype": "float16", "num_gpu_blocks_override": 512}, **settings
        ) as llm:
            runner = llm.llm_engine.core.executor.state.head_runner
            tokens = two_turns(llm) + replies(llm, [STEM[n : 2 * n + 1] for n in range(9)], max_tokens=30)
            made = drafts.copy()
            drafts.clear()
            return tokens, made, runner and set(runner.graphs), llm.stats()

    if name in EAGLE3:
        model, (reference, config) = deep, make_eagle3(name, deep, tmp_path)
    else:
        model, reference, config = tmp_path, Mtp(tmp_path, name), MTP
    tokens, made, graphs, stats = run(speculative_config=config)
    eager_tokens, eager_made, *_ = run(speculative_config=config, enforce_eager=True)
    assert tokens == eager_tokens == run()[0]
    assert graphs == set(Pass) and 0 < stats.accepted_tokens < stats.draft_tokens
    assert all(torch.equal(one[2], two[2]) for one, two in zip(made, eager_made, strict=True))
    # In half precision a router or an indexer now and then chooses otherwise, so this is the median.
    errors = [(logits.cpu() - reference.logits(*given)).nan_to_num().abs().max() for *given, logits in made[:40]]
    assert torch.stack(errors).median() < 0.05


@pytest.mark.gpu
def test_on_a_gpu_a_step_never_waits_for_the_device(deep, tmp_path, monkeypatch):
    def submit(self, step, submit=Worker.submit):
        torch.cuda.set_sync_debug_mode("error")
        try:
            submit(self, step)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Worker, "submit", submit)
    with LLM(deep, speculative_config=make_eagle3("authors", deep, tmp_path)[1], num_gpu_blocks_override=512) as llm:
        replies(llm, [STEM[n:] * 3 for n in range(9)])  # the first step is too large for a graph
        assert llm.stats().accepted_tokens
