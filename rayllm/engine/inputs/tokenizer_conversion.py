"""SentencePiece and tiktoken files, whose own tokenizer classes are remote code, as `tokenizers` objects."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers, processors

# What those classes hold in their code, by their names in tokenizer_config.json.
CHATGLM_TOKENS = ["[MASK]", "[gMASK]", "[sMASK]", "sop", "eop"]
CHATGLM_ROLES = ["<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
QWEN_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<|extra_{n}|>" for n in range(205))]
QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CONTROL = 3  # a type of piece


def from_sentencepiece(path: Path, config: dict[str, Any]) -> Tokenizer:
    from transformers.convert_slow_tokenizer import SentencePieceExtractor, SpmConverter

    proto = SentencePieceExtractor(str(path)).proto
    added = {int(number): token for number, token in config.get("added_tokens_decoder", {}).items()}
    names = [added[n]["content"] if n in added else piece.piece for n, piece in enumerate(proto.pieces)]
    is_unigram = proto.trainer_spec.model_type == 1
    scored = [(name, piece.score) for name, piece in zip(names, proto.pieces, strict=True)]
    tokenizer = SpmConverter.build_tokenizer_from_spm_proto(
        proto, scored if is_unigram else {name: n for n, name in enumerate(names)}
    )
    tokenizer.add_special_tokens(
        [name for name, piece in zip(names, proto.pieces, strict=True) if piece.type == CONTROL]
    )

    prefix = [proto.trainer_spec.bos_piece] if config.get("add_bos_token", True) else []
    if config.get("tokenizer_class") == "ChatGLMTokenizer":
        # Two of them are plain letters, which must not be found within a word.
        own = [AddedToken(name, single_word=name.isalpha()) for name in CHATGLM_TOKENS + CHATGLM_ROLES]
        tokenizer.add_special_tokens(own)
        prefix = ["[gMASK]", "sop"]
    for _, token in sorted(added.items()):
        tokenizer.add_tokens([AddedToken(token["content"], special=token.get("special", True), normalized=False)])
    if known := [(name, number) for name in prefix if (number := tokenizer.token_to_id(name)) is not None]:
        tokenizer.post_processor = processors.TemplateProcessing([*dict(known), "$A"], special_tokens=known)
    return tokenizer


def from_qwen_tiktoken(path: Path) -> Tokenizer:
    import tiktoken  # noqa: F401 (transformers would hide that it is missing)
    from transformers.convert_slow_tokenizer import TikTokenConverter

    tokenizer = TikTokenConverter(str(path), QWEN_PATTERN, extra_special_tokens=QWEN_TOKENS).converted()
    tokenizer.normalizer = normalizers.NFC()
    return tokenizer
