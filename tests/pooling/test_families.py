"""Each family and each way to pool, held to transformers and sentence-transformers."""

import json

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSequenceClassification

from rayllm import LLM, RequestError, SetupError
from rayllm.engine.ops.attention.packed_attention import (
    PackedParams,
    Packing,
    packed_attention_reference,
    padded_attention,
)
from tests.checkpoints import edit_config
from tests.pooling.models import TEXTS, embed, make_tokenizer, save_model, score, transformer
from tests.threaded_ranks import split_into_ranks

ENCODERS = ["bert", "roberta", "xlm-roberta", "mpnet", "distilbert", "modernbert"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TOLERANCE = {"cpu": 1e-4, "cuda": 3e-2}  # float32, and float16
JUDGE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}<|end|>{% endfor %}"
    "{# Takes a query and a document. #}Answer:"
)


def load(folder, device="cpu", **settings):
    """Its steps are smaller than the longest text."""
    dtype = "float32" if device == "cpu" else "float16"
    return LLM(folder, device=device, dtype=dtype, max_num_batched_tokens=100, num_gpu_blocks_override=256, **settings)


def save_embedder(folder, model_type, modes, *later, include_prompt=True, config=None, **settings):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling

    save_model(folder / "plain", model_type, **config or {})
    modules = [transformer(folder / "plain"), Pooling(128, modes, include_prompt), *later]
    reference = SentenceTransformer(modules=modules, device="cpu", **settings)
    reference.save(str(folder), create_model_card=False)
    return reference


def save_judge(folder):
    """A decoder that reranks by the logits of two answers."""
    from sentence_transformers import CrossEncoder
    from sentence_transformers.cross_encoder.modules import LogitScore

    save_model(folder / "plain", "qwen3", AutoModelForCausalLM, JUDGE, tie_word_embeddings=True)
    text = {"method": "forward", "method_output_name": "logits"}
    modalities = {"modality_config": {"text": text, "message": text | {"format": "flat"}}}
    first = transformer(
        folder / "plain", transformer_task="text-generation", module_output_name="causal_logits", **modalities
    )
    prompts = {"prompts": {"web": "Judge this."}, "default_prompt_name": "web"}
    reference = CrossEncoder(modules=[first, LogitScore(20, 30)], device="cpu", **prompts)
    reference.save(str(folder), create_model_card=False)
    return reference


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [*((name, {}) for name in ENCODERS), ("qwen3", {"is_causal": False}), ("mistral", {"is_causal": False})],
)
def test_a_bare_encoder_gives_the_mean_of_transformers_states(tmp_path, model_type, settings, device):
    kind = AutoModelForCausalLM if settings else AutoModelForMaskedLM
    model = save_model(tmp_path, model_type, kind, **settings).base_model
    with load(tmp_path, device) as llm:
        for output in llm.embed(["a[PAD]b[PAD][PAD]c", *TEXTS, "[PAD]d"], use_tqdm=False):
            expected = model(torch.tensor([output.prompt_token_ids]), **settings).last_hidden_state[0].mean(0)
            assert_allclose(output.outputs.embedding, expected, atol=TOLERANCE[device])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model_type", [*ENCODERS, "qwen3"])
def test_a_head_gives_transformers_logits(tmp_path, model_type, device):
    model = save_model(tmp_path, model_type, AutoModelForSequenceClassification, num_labels=1)
    tokenizer = make_tokenizer(model_type == "bert")
    query, texts = "where is the cat? " * 3, [*TEXTS, "ends in [PAD]"] if model_type == "qwen3" else TEXTS
    with load(tmp_path, device) as llm:
        for limit in 190, 61, 20:
            pairs = tokenizer([query] * 4, TEXTS, truncation=True, max_length=limit, padding=True, return_tensors="pt")
            scores = score(llm, query, TEXTS, truncate_prompt_tokens=limit)
            assert_allclose(scores, model(**pairs).logits[:, 0].sigmoid(), atol=TOLERANCE[device])
        singles = tokenizer(texts, add_special_tokens=False, padding=True, return_tensors="pt")
        outputs = llm.classify(texts, use_activation=False, add_special_tokens=False, use_tqdm=False)
        assert_allclose([one.outputs.probs for one in outputs], model(**singles).logits, atol=TOLERANCE[device])
        if device == "cpu" and model_type in ("bert", "mpnet", "modernbert", "qwen3"):
            split_into_ranks(llm)
            assert_allclose(score(llm, query, TEXTS, truncate_prompt_tokens=limit), scores, atol=1e-5)


def test_the_files_choose_pooling_dense_layers_and_prompts(tmp_path):
    from sentence_transformers.base.modules import Dense, Normalize

    torch.manual_seed(0)
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    later = Dense(768, 64), Dense(64, 24, bias=False, activation_function=None), Normalize()
    prompts = {"prompts": {"query": "find: ", "document": "text: "}, "default_prompt_name": "document"}
    reference = save_embedder(tmp_path, "bert", modes, *later, include_prompt=False, **prompts)
    with load(tmp_path) as llm:
        assert_allclose(embed(llm, TEXTS), reference.encode(TEXTS), atol=1e-5)
        assert_allclose(embed(llm, TEXTS, prompt_name="query"), reference.encode_query(TEXTS), atol=1e-5)
        shorter = reference.encode(TEXTS, prompt="own ", truncate_dim=8, normalize_embeddings=True)
        assert_allclose(embed(llm, TEXTS, instruction="own ", dimensions=8), shorter, atol=1e-5)
        cosines = reference.similarity(reference.encode_query(["cat"]), reference.encode_document(TEXTS))[0]
        assert_allclose(score(llm, "cat", TEXTS), cosines, atol=1e-5)
        long = ["word " * 100]
        assert_allclose(embed(llm, long, truncate_prompt_tokens=-1), reference.encode(long), atol=1e-5)


def test_the_files_choose_what_is_cut(tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.base.modules import Normalize

    save_embedder(tmp_path, "bert", "mean", Normalize(), truncate_dim=16)
    for name, settings in (
        ("tokenizer_config.json", {"truncation_side": "left"}),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 12}}}),
    ):
        (tmp_path / name).write_text(json.dumps(json.loads((tmp_path / name).read_text()) | settings))
    reference = SentenceTransformer(str(tmp_path), device="cpu")
    with load(tmp_path) as llm:
        assert_allclose(embed(llm, TEXTS, truncate_prompt_tokens=-1), reference.encode(TEXTS), atol=1e-5)
        own = embed(llm, TEXTS[1], truncate_prompt_tokens=-1, truncation_side="right", dimensions=128)
        assert_allclose(own, reference.encode([TEXTS[1][:10]], truncate_dim=128), atol=1e-5)


def test_queries_and_documents_have_their_own_lengths(tmp_path):
    from sentence_transformers import SentenceTransformer

    save_embedder(tmp_path, "bert", "mean")
    file, cut = tmp_path / "sentence_bert_config.json", {"truncate_prompt_tokens": -1}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"query_length": 6, "document_length": 11}))
    reference = SentenceTransformer(str(tmp_path), device="cpu")
    queries, documents = reference.encode_query(TEXTS), reference.encode_document(TEXTS)
    with load(tmp_path) as llm:
        assert_allclose(embed(llm, TEXTS), reference.encode(TEXTS), atol=1e-5)
        assert_allclose(embed(llm, TEXTS, prompt_name="query", **cut), queries, atol=1e-5)
        assert_allclose(embed(llm, TEXTS, prompt_name="document", **cut), documents, atol=1e-5)
        assert_allclose(score(llm, TEXTS[1], TEXTS, **cut), reference.similarity(queries, documents)[1], atol=1e-5)
        with pytest.raises(RequestError, match="6 tokens"):
            embed(llm, TEXTS, prompt_name="query")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("model_type", "mode", "config", "is_cached"),
    [
        ("qwen3", "lasttoken", {}, True),
        ("mistral", "weightedmean", {}, False),
        ("qwen2", "lasttoken", {"is_causal": False}, False),
    ],
)
def test_a_decoder_embeds(tmp_path, model_type, mode, config, is_cached, device):
    reference = save_embedder(tmp_path, model_type, mode, config=config)
    with load(tmp_path, device) as llm:
        for _ in range(2):
            assert_allclose(embed(llm, TEXTS), reference.encode(TEXTS), atol=TOLERANCE[device])
        assert (llm.stats().cached_tokens > 0) == is_cached
        with pytest.raises(RequestError, match="an embedding model, and cannot generate"):
            llm.generate("a")


def test_a_decoder_reranks_through_its_template(tmp_path):
    reference = save_judge(tmp_path)
    texts = TEXTS[:2] + TEXTS[3:]
    with load(tmp_path) as llm:
        assert_allclose(score(llm, "cat", texts), reference.predict([("cat", text) for text in texts]), atol=1e-5)
        own = reference.predict([("cat", "a")], prompt="Be strict.")
        assert_allclose(score(llm, "cat", "a", instruction="Be strict."), own, atol=1e-5)
        (cut,) = llm.score("cat", "<|end|>" + "long " * 99, truncate_prompt_tokens=-1, use_tqdm=False)
        assert len(cut.prompt_token_ids) == 190
        assert cut.prompt_token_ids.count(4) == 3, "only the template writes <|end|>"
        assert llm.llm_engine.tokenizer.decode(cut.prompt_token_ids).replace(" ", "").endswith("<|end|>Answer:")


def test_a_reranker_with_a_template_cuts_what_is_long(tmp_path, monkeypatch):
    save_judge(tmp_path)
    with load(tmp_path) as llm:
        options, tokenizer = {"truncate_prompt_tokens": -1, "use_tqdm": False}, llm.llm_engine.tokenizer
        (log,) = llm.score("cat", "a chat<|end|>" * 40, **options)
        assert 150 < len(log.prompt_token_ids) <= 190 and log.prompt_token_ids.count(4) == 3
        expected, lengths, encode = score(llm, "q" * 190, TEXTS[:2], truncate_prompt_tokens=-1), [], tokenizer.encode
        monkeypatch.setattr(tokenizer, "encode", lambda text, **own: lengths.append(len(text)) or encode(text, **own))
        assert_allclose(score(llm, "q" * 5000, TEXTS[:2], truncate_prompt_tokens=-1), expected, atol=1e-5)
        assert max(lengths) < 5000, "a long query is not tokenized again for each document"


def test_the_first_berts_names_load(tmp_path):
    save_model(tmp_path, "bert")
    with load(tmp_path) as llm:
        expected = embed(llm, TEXTS[1])
    tensors = load_file(tmp_path / "model.safetensors") | {"embeddings.position_ids": torch.arange(200)[None]}
    old = {n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): t for n, t in tensors.items()}
    save_file({name: tensor.clone() for name, tensor in old.items()}, tmp_path / "model.safetensors")
    with load(tmp_path) as llm:
        assert (embed(llm, TEXTS[1]) == expected).all()


@pytest.mark.parametrize(
    ("modules", "config", "message"),
    [
        ([("Transformer", ""), ("SpladePooling", "1")], {}, "lists Transformer SpladePooling"),
        ([("Transformer", ""), ("Pooling", "../1")], {}, "must name a folder beside it"),
        ([("Transformer", ""), ("Pooling", "1_Pooling")], {}, "no 1_Pooling/config.json"),
        ([], {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ([], {"architectures": ["BertForTokenClassification"]}, "does not know the architecture"),
    ],
)
def test_what_is_not_implemented_is_refused(tmp_path, modules, config, message):
    save_model(tmp_path, "bert")
    edit_config(tmp_path, **config)
    if modules:
        listed = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in modules]
        (tmp_path / "modules.json").write_text(json.dumps(listed))
    with pytest.raises(SetupError, match=message):
        load(tmp_path)


@pytest.mark.parametrize("length", [float("inf"), float("nan"), "256"])
def test_a_length_that_is_no_finite_number_is_named(tmp_path, length):
    save_model(tmp_path, "bert")
    (tmp_path / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": length}))
    with pytest.raises(SetupError, match=f"max_seq_length must be a finite number.*It is {length!r}"):
        load(tmp_path)


def test_padded_attention_is_its_reference():
    starts, generator = np.array([0, 1, 71, 135, 140]), torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 140, 2, 8, generator=generator)
    params = PackedParams(0.3, bias=torch.randn(2, 139, generator=generator))
    results = [
        attend(q, k, v, Packing(starts, torch.tensor(starts)), params)
        for attend in (padded_attention, packed_attention_reference)
    ]
    assert_allclose(*results, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("bert", {"num_attention_heads": 2}),
        ("bert", {"kind": AutoModelForSequenceClassification, "num_labels": 3}),
        ("mpnet", {}),
        ("modernbert", {}),
        ("qwen3", {"is_causal": False}),
        ("qwen3", {"kind": AutoModelForSequenceClassification, "num_labels": 3}),
    ],
)
def test_a_vector_has_the_same_bits_in_any_batch(tmp_path, model_type, settings, dtype):
    save_model(tmp_path, model_type, **settings)
    random = np.random.default_rng(0)
    lengths = [1, 2, 8, 9, 64, 65, 128, 129, 190, *random.integers(1, 190, 200)]
    inputs = [random.integers(5, 100, length).tolist() for length in lengths]
    with LLM(tmp_path, device="cuda", dtype=dtype, num_gpu_blocks_override=4096) as llm:
        run = llm.classify if "kind" in settings else llm.embed
        together = [one.outputs for one in run(inputs, use_tqdm=False)]
        assert [one.outputs for one in run(inputs[::-1], use_tqdm=False)] == together[::-1]
        assert [run([one], use_tqdm=False)[0].outputs for one in inputs[:24]] == together[:24]


def test_a_reward_model_takes_new_weights(tmp_path):
    save_model(tmp_path, "bert", AutoModelForSequenceClassification)
    with load(tmp_path) as expected, load(tmp_path, load_format="dummy") as llm:
        llm.update_weights(load_file(tmp_path / "model.safetensors"), "7")
        outputs = llm.classify(TEXTS)
        assert [one.outputs for one in outputs] == [one.outputs for one in expected.classify(TEXTS)]
        assert outputs[0].weight_version == "7"
