"""Images together with the prefix cache, preemption, drafts, grammars and other streams."""

import pytest
from msgspec.structs import replace
from numpy.testing import assert_allclose
from safetensors.torch import load_file, save_file

from rayllm import LLM, RequestError, SamplingParams, SetupError
from rayllm.engine.request import Progress
from rayllm.engine.scheduling import image_queue
from rayllm.engine.worker import image_store
from tests.checkpoints import make_checkpoint
from tests.images.models import IMAGE, TEXT, Reference, as_file, noise

GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0)
SMALL = {"device": "cpu", "block_size": 4, "num_gpu_blocks_override": 512}


@pytest.fixture(scope="module", params=["qwen3_5", "gemma3"])
def reference(request, tmp_path_factory):
    """Rope on three axes with a recurrent state; and images that are computed whole, with a window."""
    return Reference(tmp_path_factory.mktemp("model"), request.param)


@pytest.fixture(scope="module")
def llm(reference):
    with LLM(reference.folder, **SMALL) as llm:
        yield llm


def ask(reference, *seeds, **more):
    text = "Look: " + f"{reference.case.marker} and " * len(seeds) + "then say what it is, in a few words. " * 2
    return {"prompt": text, "multi_modal_data": {"image": [noise(40, 40, seed) for seed in seeds]}, **more}


def generate(llm, prompts, params=GREEDY):
    return llm.generate(prompts, params, use_tqdm=False)


def assert_same(outputs, expected):
    for one, other in zip(outputs, expected, strict=True):
        assert one.outputs[0].token_ids == other.outputs[0].token_ids
        assert_allclose(one.outputs[0].cumulative_logprob, other.outputs[0].cumulative_logprob, atol=1e-3)


def count_passes(llm, monkeypatch):
    passes, tower = [], llm.llm_engine.core.executor.state.images.store.tower.module
    encode = tower.get_image_features
    monkeypatch.setattr(tower, "get_image_features", lambda **inputs: passes.append(1) or encode(**inputs))
    return passes


def test_the_same_image_hits_and_another_never_does(reference, llm, monkeypatch):
    passes = count_passes(llm, monkeypatch)
    first, again, other, second_differs, salted = (
        generate(llm, prompt)[0]
        for prompt in (
            *(ask(reference, *seeds) for seeds in [(1, 2), (1, 2), (3, 2), (1, 4)]),
            ask(reference, 1, cache_salt="x"),
        )
    )
    images = [position for position, token in enumerate(first.prompt_token_ids) if token == IMAGE]
    assert again.num_cached_tokens > images[-1]
    assert other.num_cached_tokens <= images[0] and second_differs.num_cached_tokens <= images[len(images) // 2]
    assert len(passes) == 5, "each of four images once, and one of them again under another salt"
    assert_same([again], [first])
    with LLM(reference.folder, enable_prefix_caching=False, **SMALL) as fresh:
        prompts = [ask(reference, 3, 2), ask(reference, 1, 4), ask(reference, 1)]
        assert_same([other, second_differs, salted], generate(fresh, prompts))


def test_preemption_drafts_and_small_budgets_keep_the_answer(reference, llm, monkeypatch):
    prompts, params = [ask(reference, seed) for seed in range(3)], replace(GREEDY, max_tokens=40)
    expected = generate(llm, prompts, params)
    monkeypatch.setattr(image_queue, "MAX_TOKENS", 1)
    monkeypatch.setattr(image_store, "MAX_IDLE_BYTES", 0)
    drafter = reference.folder if reference.model_type == "gemma3" else "ngram"
    with LLM(reference.folder, speculative_model=drafter, max_num_batched_tokens=13, **SMALL) as small:
        core, preempted = small.llm_engine.core, set()
        step = core.step

        def preempt_each_once():
            for seq in [*core.scheduler.running.values()]:
                if (
                    len(seq.sequence.tokens) > seq.sequence.request.prompt_length + 9
                    and seq.sequence.id not in preempted
                ):
                    preempted.add(seq.sequence.id)
                    seq.sequence.switch_rope()  # new keys, so that nothing of it is found in the cache
                    core.scheduler.preempt(seq)
            return step()

        monkeypatch.setattr(core, "step", preempt_each_once)
        assert_same(generate(small, prompts, params), expected)
        assert small.stats().draft_tokens and small.stats().preemptions == 3
        generate(small, "The next step tells the worker which images can go.", replace(GREEDY, max_tokens=1))
        assert not core.executor.state.images.store.images


def test_a_step_encodes_one_image_and_a_stream_goes_on(reference, llm, monkeypatch):
    engine, passes = llm.llm_engine, count_passes(llm, monkeypatch)
    engine.add_request("stream", "Go on.", replace(GREEDY, max_tokens=900))
    while not engine.step():
        pass
    for number in range(3):
        params = SamplingParams(n=2, seed=0, max_tokens=4, guided_regex="[a-c]{4}")
        engine.add_request(f"{number}", ask(reference, 20 + number, 30 + number), params)
    finished = []
    while len(finished) < 3:
        before, outputs = len(passes), engine.step()
        assert len(passes) <= before + 1 and "stream" in [output.request_id for output in outputs]
        finished += [output for output in outputs if output.finished]
    engine.abort_request("stream")
    assert len(passes) == 6 and all(len(choice.text) == 4 for output in finished for choice in output.outputs)


def test_another_engine_resumes_a_reply(reference, llm):
    (expected,) = generate(llm, ask(reference, 40))
    tokens = expected.outputs[0].token_ids
    with LLM(reference.folder, **SMALL) as other:
        engine = other.llm_engine
        request, _ = engine.prepare("resumed", ask(reference, 40), GREEDY, None)
        engine.output_processor.add(replace(request, resume=[Progress(tokens[:5], 0)]))
        rest = []
        while engine.output_processor.requests:
            rest += [token for delta in engine.next_deltas() for token in delta.token_ids]
    assert rest == tokens[5:]


def test_a_damaged_image_fails_only_its_own_prompt(reference, llm):
    damaged = ask(reference, 0) | {"multi_modal_data": {"image": as_file(noise(40, 40))[:-2000]}}
    bad, good = generate(llm, [damaged, ask(reference, 0)])
    assert "truncated or damaged" in bad.error and len(good.outputs[0].token_ids) == 12


def test_token_ids_and_truncation(reference, llm):
    prompt = ask(reference, 1, 2)
    (whole,) = generate(llm, prompt)
    short_ids = reference.tokenizer.encode(prompt["prompt"])
    given = [{"prompt_token_ids": ids, **prompt} for ids in (short_ids, whole.prompt_token_ids)]
    assert_same(generate(llm, given), [whole] * 2)
    images = [position for position, token in enumerate(whole.prompt_token_ids) if token == IMAGE]
    second = images[len(images) // 2]
    tail = {"prompt_token_ids": whole.prompt_token_ids[second:], "multi_modal_data": {"image": noise(40, 40, 2)}}
    keep = len(tail["prompt_token_ids"])
    assert_same(generate(llm, prompt, replace(GREEDY, truncate_prompt_tokens=keep)), generate(llm, tail))
    with pytest.raises(RequestError, match="would cut an image in two"):
        generate(llm, prompt, replace(GREEDY, truncate_prompt_tokens=keep - 1))
    with pytest.raises(RequestError, match="once for each of its 2 images, and has 0"):
        generate(llm, prompt | {"prompt": "No place for them."})


def test_a_model_without_a_tower_says_so(tmp_path):
    reference = Reference(tmp_path / "llava", "llava")
    weights = reference.folder / "model.safetensors"
    save_file({name: one.clone() for name, one in load_file(weights).items() if "vision" not in name}, weights)
    with pytest.raises(SetupError, match="part of the vision tower, which language_model_only leaves out"):
        LLM(reference.folder, **SMALL)
    for folder, settings, message in (
        (reference.folder, {"language_model_only": True}, "takes no images: it is served without its vision tower"),
        (reference.folder, {"limit_mm_per_prompt": {"image": 0}}, "takes no images"),
        (make_checkpoint(tmp_path / "text", **TEXT), {}, "takes no images, only text"),
    ):
        with LLM(folder, **settings, **SMALL) as llm, pytest.raises(RequestError, match=message):
            generate(llm, ask(reference, 0))


def test_new_weights_for_the_tower_empty_the_encoder_cache(reference):
    tensors = load_file(reference.folder / "model.safetensors")
    changed = {name: -x if "vis" in name else x for name, x in tensors.items()}
    with LLM(reference.folder, **SMALL) as llm, LLM(reference.folder, **SMALL) as other:
        other.update_weights(changed)
        (before,) = generate(llm, ask(reference, 1))
        llm.update_weights(changed)
        (after,), (expected,) = (generate(one, ask(reference, 1)) for one in (llm, other))
    assert before.outputs != after.outputs == expected.outputs
