import json
import re
import sys
import threading
import weakref
from functools import partial
from uuid import uuid4

import jsonschema
import pytest
from llguidance import LLParserLimits

from rayllm import LLM, AsyncLLM, RequestError, SamplingParams, StructuredOutputsParams
from rayllm.engine.inputs import grammar as checks
from rayllm.engine.sampling import grammars
from rayllm.engine.scheduling import grammar_queue
from tests.checkpoints import make_checkpoint


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


WORD = {"type": "string", "maxLength": 20}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = [
    record(name={"type": "string"}, age={"type": "integer"}),
    record(ok={"type": "boolean"}, nothing={"type": "null"}),
    record(price={"type": "number", "minimum": 0.5, "maximum": 99.5}),
    record(even={"type": "integer", "multipleOf": 2, "exclusiveMinimum": 10, "maximum": 500}),
    record(colour={"enum": ["red", "green", None, 3]}, version={"const": "1.0"}),
    record(code={"type": "string", "pattern": "^[A-Z]{3}-[0-9]{2}$"}),
    record(day={"type": "string", "format": "date"}),
    record(id={"type": "string", "format": "uuid"}),
    record(word={"type": "string", "minLength": 3, "maxLength": 6}),
    record(either={"anyOf": [DIGIT, WORD, {"type": "null"}]}),
    record(person=record(home=record(city=WORD, floor=DIGIT))),
    record(ü=WORD, **{'a "quoted" key': DIGIT}),
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 5},
    {"type": "array", "prefixItems": [WORD, DIGIT], "items": False, "minItems": 2},
    {"type": "array", "items": record(x=DIGIT, y=DIGIT), "maxItems": 3},
    {"allOf": [{"type": "integer", "minimum": 100}, {"maximum": 120}]},
    {"oneOf": [record(kind={"const": "cat"}, lives=DIGIT), record(kind={"const": "dog"}, name=WORD)]},
    {
        "$defs": {"link": record(value=DIGIT, next={"anyOf": [{"$ref": "#/$defs/link"}, {"type": "null"}]})},
        "$ref": "#/$defs/link",
    },
    record(a=DIGIT, b=WORD, c={"type": "boolean"}) | {"required": ["b"]},
    {
        "type": "object",
        "patternProperties": {"^k[0-9]$": DIGIT},
        "additionalProperties": False,
        "maxProperties": 3,
    },
]


def choices(llm, n=8, **params):
    return llm.generate("a", SamplingParams(n=n, seed=0, max_tokens=200, **params), use_tqdm=False)[0].outputs


def check_schemas(llm, schemas, n, max_tokens):
    """Gives how many replies to each schema ended. Those are all valid."""
    params = [SamplingParams(n=n, seed=0, max_tokens=max_tokens, guided_json=schema) for schema in schemas]
    ended = []
    for schema, output in zip(schemas, llm.generate(["An example in JSON:"] * len(params), params), strict=True):
        texts = [choice.text for choice in output.outputs if choice.finish_reason == "stop"]
        for text in texts:
            jsonschema.validate(json.loads(text), schema)
        ended.append(len(texts))
    return ended


def test_every_schema_holds_for_a_model_that_writes_noise(llm):
    assert all(check_schemas(llm, SCHEMAS[1:], 3, 200))


def test_every_schema_holds_with_real_weights_and_a_real_tokenizer(pythia):
    assert sum(check_schemas(pythia, SCHEMAS, 1, 50)) >= 15


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"guided_regex": r"[0-9]{2}-(yes|no)"}, r"[0-9]{2}-(yes|no)"),
        ({"guided_choice": ["a|b", "é"]}, r"a\|b|é"),
        ({"guided_grammar": 'start: "(" ("x" | "y")~2 ")"'}, r"\([xy]{2}\)"),
        ({"guided_grammar": 'root ::= "<" [a-c] ">"'}, "<[a-c]>"),
        (
            {
                "structured_outputs": StructuredOutputsParams(choice=["up"]),
                "min_tokens": 9,
                "ignore_eos": True,
            },
            "up",
        ),
        ({"guided_choice": ["left", "right"], "use_beam_search": True}, "left|right"),
    ],
)
def test_the_other_constraints(llm, constraint, pattern):
    found = choices(llm, **constraint)
    assert found and all(re.fullmatch(pattern, choice.text) and choice.finish_reason == "stop" for choice in found)


def test_whitespace_is_bounded(llm):
    pushed = dict.fromkeys(llm.get_tokenizer().encode("\n "), 100)
    for choice in choices(llm, guided_json=record(a=DIGIT), logit_bias=pushed):
        assert choice.finish_reason == "stop" and json.loads(choice.text).keys() == {"a"}


def test_a_client_cannot_switch_enforcement_off(llm):
    with pytest.raises(RequestError, match="uniqueItems"):
        choices(llm, guided_json={"type": "array", "uniqueItems": True, "minItems": 2, "x-guidance": {"lenient": True}})


def rules(name, joint, length):
    chain = (f"{name}{n} {joint} {name}{n + 1}" for n in range(length))
    return "\n".join([*chain, f'{name}{length} {joint} "x"'])


@pytest.mark.parametrize(
    "constraint",
    [
        {"guided_grammar": "start: a0\n" + rules("a", ":", 15000)},
        {"guided_grammar": "start: A0\n" + rules("A", ":", 15000)},
        {"guided_grammar": "root ::= a0\n" + rules("a", "::=", 13000)},
        {"guided_json": {"properties": {str(n): {} for n in range(20000)}}},
        {"guided_regex": "a?" * 100_000 + "b"},
        {"guided_grammar": f"start: /{'a?' * 100_000}b/ <|user|>"},
    ],
    ids=["rules", "terminals", "GBNF", "properties", "regex", "regex and a special token"],
)
def test_a_grammar_that_would_crash_or_hang_llguidance_is_refused(llm, constraint):
    with pytest.raises(RequestError, match="chain too deep, or it takes over 2 s"):
        choices(llm, **constraint)
    unseen = uuid4().hex  # so that it is tried, and not remembered
    assert choices(llm, 1, guided_choice=[unseen])[0].text == unseen


def run(engine, until=lambda outputs: False):
    """Steps until the engine is idle or the condition holds. Gives the last output of each request."""
    outputs = {}
    while engine.has_unfinished_requests() and not until(outputs):
        outputs |= {output.request_id: output for output in engine.step()}
    return outputs


def test_a_result_does_not_depend_on_earlier_requests(cpu_llm, monkeypatch):
    """Lexers are given room for a few replies, where llguidance's own limit takes hundreds to reach."""
    limits = LLParserLimits(max_lexer_states=1500)
    monkeypatch.setattr(grammars, "LLMatcher", partial(grammars.LLMatcher, limits=limits))
    params = SamplingParams(n=16, seed=0, max_tokens=20, guided_regex=".{0,200}e.{0,200}", logit_bias={68: 4})
    first, second = (cpu_llm.generate("a", params)[0].outputs for _ in range(2))
    assert first == second and len(first) == 16


@pytest.mark.parametrize(
    "constraint", [{"guided_regex": "a{300000}"}, {"guided_json": {"const": "a" * 20_000}}], ids=list
)
def test_a_grammar_that_forces_a_long_text(cpu_llm, constraint):
    for _ in range(3):
        (output,) = cpu_llm.generate("a", SamplingParams(max_tokens=8, **constraint))
        assert output.outputs[0].text in ("aaaaaaaa", '"aaaaaaa')


def test_no_matcher_outlives_its_sequence_and_few_are_compiled_ahead(cpu_llm, monkeypatch):
    queue, alive, peaks = cpu_llm.llm_engine.core.pending.grammars, weakref.WeakSet(), []
    lock = threading.Lock()  # several threads compile

    def compile_grammar(text, original=queue.compile_grammar):
        matcher = original(text)
        with lock:
            alive.add(matcher)
            peaks.append(sum(one.base is not None for one in list(alive)))
        return matcher

    monkeypatch.setattr(queue, "compile_grammar", compile_grammar)
    monkeypatch.setattr(grammar_queue, "MAX_BYTES", 3.5 * grammar_queue.estimate_bytes("a" * 100))
    params = [SamplingParams(n=2, max_tokens=2, guided_regex=f"a{{{length}}}") for length in range(10, 16)]
    assert [output.outputs[1].text for output in cpu_llm.generate(["a"] * 6, params)] == ["aa"] * 6
    assert len(peaks) == 12 and max(peaks) <= 3
    assert not any(one.base or one.cursor for one in alive) and queue.total_bytes == 0


def test_nothing_keeps_a_compiled_grammar_after_its_request(cpu_llm, monkeypatch):
    compiled = []

    def compile_grammar(*arguments, original=grammars.LLMatcher, **options):
        compiled.append(matcher := original(*arguments, **options))
        return matcher

    monkeypatch.setattr(grammars, "LLMatcher", compile_grammar)
    cpu_llm.generate("a", SamplingParams(max_tokens=2, guided_regex="kept{9}"))
    compiled.append(object())  # which only the list holds; llguidance's objects take no weak reference
    held, unheld = map(sys.getrefcount, compiled)
    assert held == unheld


def test_few_large_grammars_are_remembered():
    checks.try_large.cache_clear()
    small = checks.try_small.cache_info().currsize
    for number in range(20):
        checks.try_grammar("grammar", f'start: "{number}" //' + "a" * checks.SMALL_GRAMMAR_CHARACTERS)
    assert (checks.try_large.cache_info().currsize, checks.try_small.cache_info().currsize) == (16, small)


@pytest.mark.parametrize("settings", [{}, {"speculative_model": "ngram"}], ids=str)
def test_a_slow_mask_holds_up_only_its_own_sequence_and_changes_no_token(tiny, monkeypatch, settings):
    engine = LLM(tiny, device="cpu", num_gpu_blocks_override=64, **settings).llm_engine
    seeded = {"seed": 1, "max_tokens": 12, "logprobs": 0, "prompt_logprobs": 0, "ignore_eos": True}
    requests = {"slow": {"guided_regex": "[ab]{20}"}, "guided": {"guided_regex": "[cd]{20}"}, "plain": {}}

    def add_all():
        for name, constraint in requests.items():
            engine.add_request(name, "abab", SamplingParams(**seeded, **constraint))

    add_all()
    expected, prompt_tokens = run(engine), engine.stats().prompt_tokens
    others_are_done, threads, next_masks = threading.Event(), set(), grammars.next_masks

    def slow_masks(matcher, drafts):
        threads.add(threading.current_thread())
        if 0 < matcher.validate_tokens([64] * 18) < 18:  # only the first grammar, from its third token
            assert others_are_done.wait(60)
        return next_masks(matcher, drafts)

    monkeypatch.setattr(grammars, "next_masks", slow_masks)
    add_all()
    outputs = run(engine, until=lambda outputs: sum(output.finished for output in outputs.values()) == 2)
    assert not outputs["slow"].finished
    others_are_done.set()
    outputs |= run(engine)
    for name, output in outputs.items():
        assert output.outputs[0].token_ids == expected[name].outputs[0].token_ids and len(output.prompt_logprobs) == 4
    assert threading.current_thread() not in threads and engine.stats().prompt_tokens == 2 * prompt_tokens


def test_replies_are_the_same_if_every_mask_is_late(tiny, cpu_llm, monkeypatch):
    params = SamplingParams(n=3, seed=0, max_tokens=20, guided_json=SCHEMAS[12], min_tokens=4, stop="9")
    expected = cpu_llm.generate("a", params)[0].outputs
    monkeypatch.setattr(grammars, "MASK_WAIT_S", -1)
    starved = {"num_gpu_blocks_override": 8, "block_size": 4, "max_model_len": 32, "speculative_model": "ngram"}
    for llm in cpu_llm, LLM(tiny, device="cpu", **starved):
        assert llm.generate("a", params)[0].outputs == expected and llm.stats().cache_usage == 0


def test_many_sequences_of_a_slow_grammar_hold_up_no_other_grammar(cpu_llm, monkeypatch):
    engine, compiled = cpu_llm.llm_engine, []
    queue, may_go_on = engine.core.pending.grammars, threading.Event()

    def compile_grammar(text, original=queue.compile_grammar):
        assert may_go_on.wait(60)
        compiled.append(text)
        return original(text)

    monkeypatch.setattr(queue, "compile_grammar", compile_grammar)
    engine.add_request("many", "a", SamplingParams(n=32, max_tokens=1, guided_regex="many"))
    engine.step()
    engine.add_request("one", "a", SamplingParams(max_tokens=1, guided_regex="one"))
    engine.step()
    may_go_on.set()
    run(engine)
    assert any("one" in text for text in compiled[: 4 * grammar_queue.THREADS])


def test_an_engine_that_streams_indexes_its_vocabulary_before_the_first_request(tiny):
    llm = AsyncLLM(tiny, device="cpu", num_gpu_blocks_override=16)
    assert llm.engine.vocabulary.built
    llm.close()


def test_a_vocabulary_that_fills_the_last_word_of_a_mask(tmp_path):
    llm = LLM(make_checkpoint(tmp_path, vocab_size=288), device="cpu", num_gpu_blocks_override=16)
    assert choices(llm, 1, guided_choice=["yes"])[0].text == "yes"
