"""Converted tokenizers give the ids of their own libraries."""

import argparse
import base64
import difflib
import json
import unicodedata

import pytest
import sentencepiece
import tiktoken

from rayllm.config import EngineConfig
from rayllm.engine.inputs.tokenizer import load_tokenizer
from rayllm.engine.inputs.tokenizer_conversion import QWEN_PATTERN
from tests.checkpoints import CHAT_TEMPLATE, make_tokenizer

CORPUS = (argparse.__doc__ + difflib.SequenceMatcher.__doc__ + difflib.Differ.__doc__).splitlines()
TEXTS = [*CORPUS[:60], "  philosophy,\n\n1. 日本語 😊 e\u0301 12345 it's", "x"]


def load(folder, **config):
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return load_tokenizer(str(folder), EngineConfig())


def train(folder, **options):
    options |= {"model_type": "bpe", "vocab_size": 600, "byte_fallback": True, "minloglevel": 2}
    options |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    prefix = str(folder / "tokenizer")
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(CORPUS), model_prefix=prefix, **options)
    return sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))


@pytest.mark.parametrize("options", [{}, {"add_dummy_prefix": False, "split_digits": True}], ids=str)
def test_sentencepiece(tmp_path, options):
    theirs = train(tmp_path, **options)
    ours = load(tmp_path, tokenizer_class="InternLM2Tokenizer", eos_token="</s>")
    for text in TEXTS:
        assert ours.encode(text) == [theirs.bos_id(), *theirs.encode(text)]
        assert ours.decode(ours.encode(text), skip_special_tokens=True) == text
    assert load(tmp_path, add_bos_token=False).encode("a") == theirs.encode("a")


def test_pieces_that_the_config_renames_work_in_a_chat_template(tmp_path):
    train(tmp_path)
    ours = load(
        tmp_path,
        added_tokens_decoder={"599": {"content": "<|im_start|>", "special": True}},
        chat_template="<|im_start|>",
    )
    assert ours.templater.apply_chat_template([{"role": "user", "content": ""}], return_dict=False) == [599]


def test_chatglm_has_tokens_of_its_own(tmp_path):
    theirs = train(tmp_path)
    ours = load(tmp_path, tokenizer_class="ChatGLMTokenizer")
    assert ours.encode("philosophy") == [601, 603, *theirs.encode("philosophy")]
    assert ours.encode("[gMASK]sop<|user|>", add_special_tokens=False) == [601, 603, 606]


def test_tiktoken(tmp_path):
    words = {(" " + word).encode()[:length] for word in " ".join(CORPUS).split() for length in range(2, 7)}
    ranks = {
        token: rank
        for rank, token in enumerate([bytes([n]) for n in range(256)] + sorted(words, key=lambda w: (len(w), w)))
    }
    (tmp_path / "qwen.tiktoken").write_bytes(b"".join(b"%b %d\n" % (base64.b64encode(t), r) for t, r in ranks.items()))
    theirs = tiktoken.Encoding("", pat_str=QWEN_PATTERN, mergeable_ranks=ranks, special_tokens={})
    ours = load(tmp_path)
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(unicodedata.normalize("NFC", text))
    assert ours.encode("<|im_end|>") == [len(ranks) + 2]


def chat_after_saving(folder, name, encoding):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = {"default": CHAT_TEMPLATE, "tool_use": CHAT_TEMPLATE} if "/" in name else CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
    (folder / name).write_text((folder / name).read_text("utf-8"), encoding)
    templater = load_tokenizer(str(folder), EngineConfig()).templater
    return templater.apply_chat_template([{"role": "user", "content": "a"}], tools=[], tokenize=False)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "name",
    ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "additional_chat_templates/tool_use.jinja"],
)
def test_a_byte_order_mark_changes_no_prompt(tmp_path, name, encoding):
    assert chat_after_saving(tmp_path, name, encoding) == "<|user|>a</s>"
