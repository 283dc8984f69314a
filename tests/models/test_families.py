"""Every family that has a class in transformers gives that class's logits."""

import pytest

from tests.checkpoints import VOCAB_SIZE, make_model
from tests.models.drive import assert_same_logits, logits_of, random_sequences, reference_logits

LLAMA = {"intermediate_size": 192, "num_key_value_heads": 2}
CASES = {
    "llama": LLAMA,
    "llama-tied": LLAMA | {"tie_word_embeddings": True},
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 192},
}
SEQUENCES = random_sequences(VOCAB_SIZE)


@pytest.mark.parametrize(("ranks", "stages"), [(1, 1), (2, 2)])
@pytest.mark.parametrize("case", CASES)
def test_logits_equal_transformers(tmp_path, case, ranks, stages):
    model = make_model(case.split("-")[0], **CASES[case])
    model.save_pretrained(tmp_path)
    assert_same_logits(
        logits_of(tmp_path, SEQUENCES, ranks=ranks, stages=stages), reference_logits(model, SEQUENCES)
    )
