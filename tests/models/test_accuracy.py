"""In a half type, the logits are at most twice as far from float32's as transformers' are."""

import argparse
import difflib

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from rayllm.engine.download import fetch
from tests.checkpoints import VOCAB_SIZE, make_checkpoint
from tests.models.drive import DEVICES, logits_of, random_sequences, reference_logits

LENGTHS = (600, 131)
PYTHIA_FILES = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json"]


@pytest.fixture(scope="module")
def pythia():
    folder = fetch("EleutherAI/pythia-14m", PYTHIA_FILES, None, None)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = difflib.SequenceMatcher.__doc__, argparse.__doc__
    return folder, [tokenizer.encode(text).ids[:length] for text, length in zip(texts, LENGTHS, strict=True)]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    sizes = {"hidden_size": 512, "intermediate_size": 768, "head_dim": 128, "num_hidden_layers": 3}
    folder = make_checkpoint(tmp_path_factory.mktemp("llama"), max_position_embeddings=1024, **sizes)
    return folder, random_sequences(VOCAB_SIZE, LENGTHS)


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.slow), DEVICES[1]])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["pythia", "llama"])
def test_error_is_at_most_twice_that_of_transformers(request, name, dtype, device):
    folder, sequences = request.getfixturevalue(name)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
    theirs = reference_logits(model, sequences)
    exact = reference_logits(model.float(), sequences)  # of the rounded weights, so only arithmetic counts
    ours = logits_of(folder, sequences, device, dtype, chunk=150, graphs=device == "cuda")
    our_error = (ours - exact).square().mean().sqrt()
    their_error = (theirs - exact).square().mean().sqrt()
    print(f"root mean square error: ours {our_error:.4g}, transformers' {their_error:.4g}")
    assert our_error <= 2 * their_error
