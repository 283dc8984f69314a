"""Stand-ins for a model under a grammar: one writes a given text, and one writes noise."""

import random
from functools import cache

import numpy as np
from llguidance import LLMatcher, LLTokenizer


@cache
def vocabulary(tokenizer):
    return LLTokenizer(tokenizer.to_str(), eos_token=tokenizer.token_to_id("</s>"))


def start(tokenizer, grammar):
    matcher = LLMatcher(vocabulary(tokenizer), grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def allowed(matcher):
    mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
    assert not matcher.is_error(), matcher.get_error()
    return np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()


def accepts(tokenizer, grammar, text):
    """Whether a model may write the text, and stop."""
    matcher = start(tokenizer, grammar)
    tokens = tokenizer.encode(text, add_special_tokens=False).ids
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def noise(tokenizer, grammar, seed, beginning=""):
    """Goes on from the beginning at random, with a liking for whatever ends a value."""
    matcher, rng, end = start(tokenizer, grammar), random.Random(seed), tokenizer.token_to_id("</s>")
    tokens = tokenizer.encode(beginning, add_special_tokens=False).ids
    assert matcher.consume_tokens(tokens), matcher.get_error()
    closing = {*tokenizer.encode("\"'}])").ids, *tokenizer.get_added_tokens_decoder()}
    while len(tokens) < 5000:
        choices = allowed(matcher)
        liked = [token for token in choices if token in closing]
        token = rng.choice(liked if liked and rng.random() < 0.3 else choices)
        if token == end:
            return tokenizer.decode(tokens, skip_special_tokens=False)
        matcher.consume_token(token)
        tokens.append(token)
    raise AssertionError(f"no end to {tokenizer.decode(tokens[:300], skip_special_tokens=False)!r}")
