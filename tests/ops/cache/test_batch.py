import pytest
import torch

from tests.ops.scene import ROWS, batch_of, random_tables

pytestmark = pytest.mark.gpu


def test_inputs_and_their_padding():
    def fields(batch):
        return torch.stack(
            [batch.token_ids, batch.positions, batch.rope_positions, batch.token_slots, batch.adapters, batch.tails]
        )

    tables = random_tables(1)
    expected, computed = fields(batch_of(tables, ROWS, on_kernels=False)), tables.num_computed_tokens.clone()
    actual = fields(batch_of(tables, ROWS, padding=5))
    assert actual[:, :-5].equal(expected)
    assert actual[:, -5:].T.tolist() == [[0, 0, 0, -1, -1, 0]] * 5
    assert tables.num_computed_tokens.equal(computed)
