"""Tiny random embedders and classifiers, saved as transformers and sentence-transformers save them."""

import string

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, TokenizersBackend

SPECIAL = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "<|end|>"]
VOCABULARY = [*SPECIAL, *string.printable]
SIZES = {"vocab_size": len(VOCABULARY), "hidden_size": 128, "num_attention_heads": 4, "num_hidden_layers": 2}
SIZES |= {"intermediate_size": 192, "max_position_embeddings": 200, "pad_token_id": 1}
SIZES |= {"bos_token_id": 0, "eos_token_id": 2}
DECODER = {"num_key_value_heads": 2, "head_dim": 32}
FAMILIES = {
    "bert": {},
    "roberta": {"type_vocab_size": 1},
    "xlm-roberta": {"type_vocab_size": 1},
    "mpnet": {},
    "distilbert": {"hidden_dim": 192},
    "modernbert": {"local_attention": 16, "cls_token_id": 0, "sep_token_id": 2, "classifier_pooling": "mean"},
    "qwen3": DECODER,
    "qwen2": DECODER,
    "mistral": DECODER | {"sliding_window": 24},
}
TEXTS = ["A", "The cat sat on the mat.", "to be or not to be " * 9, "Paris is the capital of France. " * 2]


def make_tokenizer(token_types: bool, **settings) -> TokenizersBackend:
    tokenizer = Tokenizer(models.WordLevel({token: index for index, token in enumerate(VOCABULARY)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    pair = "[CLS] $A [SEP] $B:1 [SEP]:1" if token_types else "[CLS] $A [SEP] [SEP] $B [SEP]"
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", pair, [("[CLS]", 0), ("[SEP]", 2)])
    tokenizer.add_special_tokens(SPECIAL)
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * token_types]
    named = {"cls_token": "[CLS]", "sep_token": "[SEP]", "pad_token": "[PAD]", "model_max_length": 190}
    return TokenizersBackend(tokenizer_object=tokenizer, model_input_names=inputs, **named, **settings)


def save_model(folder, model_type, kind=AutoModel, chat_template=None, **settings):
    """Norms and biases are random too, so that losing one shows."""
    config = AutoConfig.for_model(model_type, **SIZES | FAMILIES[model_type] | settings)
    model = kind.from_config(config, dtype=torch.float32).requires_grad_(False).eval()
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.dim() == 1:
            parameter.copy_(noise * 0.2 + name.endswith("weight"))
        else:
            parameter.copy_(noise * parameter.shape[1] ** -0.5)
    model.save_pretrained(folder)
    make_tokenizer(model_type == "bert", chat_template=chat_template).save_pretrained(folder)
    return model


def transformer(folder, **settings):
    """sentence-transformers' module. Left alone, it would rebuild the tokenizer by the model's type."""
    from sentence_transformers.base.modules import Transformer

    module = Transformer(str(folder), **settings)
    module.processor = TokenizersBackend.from_pretrained(folder, padding_side=module.processor.padding_side)
    return module


def embed(llm, texts, **options):
    return np.array([one.outputs.embedding for one in llm.embed(texts, use_tqdm=False, **options)])


def score(llm, queries, documents, **options):
    return np.array([one.outputs.score for one in llm.score(queries, documents, use_tqdm=False, **options)])
