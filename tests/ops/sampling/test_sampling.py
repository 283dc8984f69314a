import numpy as np
import pytest
import torch

from rayllm.engine.ops.cache.batch import SlotTables
from rayllm.engine.ops.sampling.accept import accept
from rayllm.engine.ops.sampling.logprobs import gather_logprobs, gather_logprobs_reference
from rayllm.engine.ops.sampling.penalties import mask_tokens, mask_tokens_reference, penalize, penalize_reference
from rayllm.engine.ops.sampling.sample import SamplingTables, gumbel, sample, sample_reference, uniform
from tests.models.drive import DEVICES
from tests.ops.compare import integers, noise

# temperature, top_k, top_p, min_p
SETTINGS = [(1, 0, 1, 0), (0.7, 9, 1, 0), (1.3, 0, 0.8, 0), (1, 0, 1, 0.1), (0.9, 20, 0.7, 0.02)]


def exact_distribution(logits, temperature, top_k, top_p, min_p):
    chances, order = (logits.double() / temperature).softmax(0).sort(descending=True)
    chances[top_k or len(chances) :] = 0
    chances[chances < min_p * chances[0]] = 0
    chances[chances.cumsum(0) - chances >= top_p * chances.sum()] = 0
    return (chances / chances.sum())[order.argsort()]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_draws_pass_a_chi_square_test(settings, device):
    logits, seeds, draws = torch.randn(50), 80, 8000
    tables = SamplingTables(torch.tensor([settings] * seeds).float().to(device), torch.arange(seeds).to(device))
    number = torch.arange(draws, device=device)
    tokens = sample(logits.to(device).expand(draws, -1), number % seeds, (number // seeds).int(), tables)
    counts, expected = tokens.cpu().bincount(minlength=50), exact_distribution(logits, *settings) * draws
    kept = expected > 0
    assert not counts[~kept].any()
    statistic = ((counts - expected)[kept] ** 2 / expected[kept]).sum()
    assert torch.special.gammaincc((kept.sum() - 1) / 2, statistic / 2) > 0.001


@pytest.mark.parametrize(("size", "scale"), [(3, 1), (5000, 0), (5000, 4)])
def test_a_cpu_works_out_the_noise_only_of_tokens_that_could_win(size, scale, monkeypatch):
    logits, rows, counts = torch.randn(200, size) * scale, torch.arange(200), []
    scaled = (logits.double() - logits.amax(1, keepdim=True)).numpy()
    expected = [(row + gumbel(uniform(seed, 7, np.arange(size)))).argmax() for seed, row in enumerate(scaled)]
    monkeypatch.setattr(f"{sample.__module__}.gumbel", lambda values: counts.append(len(values)) or gumbel(values))
    tables = SamplingTables(torch.tensor([SETTINGS[0]] * 200).float(), rows)
    assert sample(logits, rows, torch.full([200], 7).int(), tables).tolist() == expected
    assert np.mean(counts) < 10


@pytest.mark.parametrize("top", [0, 5, 40])
def test_equal_logits_rank_by_id_on_a_cpu(top):
    logits, token_ids = torch.randint(4, (40, 40)).float(), torch.arange(40).int()
    order, logprobs = logits.argsort(descending=True, stable=True), logits.log_softmax(1)
    ranks, best = order.argsort().diagonal() + 1, order[:, :top]
    expected = logprobs.diagonal(), ranks.int(), best.int(), logprobs.gather(1, best)
    torch.testing.assert_close(gather_logprobs(logits, token_ids, top), expected, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("size", [261, 50257])
def test_the_kernel_draws_what_the_reference_does(size, kind):
    settings = torch.tensor([(0, 0, 1, 0), (1, 1, 1, 0), (1, 0, 1e-9, 0), *SETTINGS] * 6, device="cuda")
    rows = len(settings)
    tables = SamplingTables(settings, torch.randint(-(2**62), 2**62, (rows,), device="cuda"))
    logits = noise(rows, size + 3, dtype=kind, scale=3)[:, :size]
    logits[:, ::7] = -torch.inf
    slots, positions = torch.randperm(rows, device="cuda"), integers(range(rows))
    assert sample(logits, slots, positions, tables).equal(sample_reference(logits, slots, positions, tables))


@pytest.mark.gpu
@pytest.mark.parametrize("top", [0, 1, 20])
def test_logprobs_and_ranks(dtype, top):
    logits, token_ids = noise(9, 50257, dtype=dtype, scale=3), integers(range(0, 45000, 5000))
    expected = gather_logprobs_reference(logits, token_ids, top)
    torch.testing.assert_close(gather_logprobs(logits, token_ids, top), expected)


@pytest.mark.gpu
def test_penalties_and_masks():
    logits, tokens = noise(4, 20001), torch.randint(200, (3, 900), dtype=torch.int32, device="cuda") * 100
    penalties = torch.tensor([(1.3, 0.2, 0.5, 100), (1, 0, 0, 5), (0.8, -1, 2, 1)], device="cuda")
    history = torch.tensor([2, 0, 0, 1], device="cuda"), integers([900, 100, 301, 50]), tokens, penalties
    masks = torch.tensor([3, 1], device="cuda"), torch.randint(-(2**31), 2**31, (2, 627), device="cuda").int()
    expected = logits.clone()
    penalize_reference(expected, *history)
    mask_tokens_reference(expected, *masks)
    penalize(logits, *history)
    mask_tokens(logits, *masks)
    torch.testing.assert_close(logits, expected)


@pytest.mark.parametrize("device", DEVICES)
def test_a_row_ends_at_its_first_sample_that_is_not_its_draft(device):
    rng, rows = np.random.default_rng(0), 200
    slots, drafts, firsts = rng.permutation(rows), rng.integers(5, size=rows), rng.integers(1, 9, size=rows)
    before, ends = rng.integers(2, size=(rows, 16)), np.zeros(rows, int)
    after, samples, expected = before.copy(), [], []
    for row, (slot, count, first) in enumerate(zip(slots, drafts, firsts, strict=True)):
        after[slot, first : first + count + 1] ^= rng.random(count + 1) < 0.3
        samples += [(after[slot, first + i], first + i, slot, row, count - i) for i in range(count + 1)]
        last = next((at for at in range(first, first + count) if after[slot, at] != before[slot, at]), first + count)
        ends[slot] = first + count
        expected.append([slot, first, last, *after[slot, first : first + 6]])
    tokens, computed, table = (torch.tensor(x, device=device) for x in (before, ends, np.array(samples).T))
    tables = SlotTables(tokens.int(), computed.int(), *[None] * 6)
    outcome = accept(table[0].int(), table[1].int(), table[2:].contiguous(), rows, 6, tables)
    assert outcome.tolist() == expected
    assert tables.tokens.tolist() == after.tolist()
    assert tables.num_computed_tokens[slots].tolist() == [row[2] for row in expected]
