from types import SimpleNamespace

import pytest
import torch

from rayllm import SamplingParams
from rayllm.engine.step import Admission, Step
from rayllm.engine.worker.slots import Slots


@pytest.fixture
def slots():
    limits = SimpleNamespace(max_model_len=4096, max_drafts=0, block_size=16)
    return Slots(8, SimpleNamespace(limits=limits, columns=1), torch.device("cpu"))


def inputs(slots, computed, scheduled=1, admissions=()):
    rows = len(computed)
    step = Step(admissions=list(admissions), slots=list(range(rows)), num_computed_tokens=computed)
    step.num_scheduled_tokens, step.drafts, step.proposals = [scheduled] * rows, [0] * rows, [0] * rows
    slots.update(step)
    return slots.inputs_of(step)


def admission(length, adapter_slot=-1, **params):
    return Admission(0, [1] * length, length, 0, SamplingParams(**params), [], adapter_slot=adapter_slot)


def test_equal_rows_get_new_inputs_until_they_decode_and_after_an_admission(slots):
    steps = [inputs(slots, [0], admissions=[admission(3, prompt_logprobs=1)])]
    steps += [inputs(slots, [computed]) for computed in (1, 2, 3)]
    assert [step.prompt_indices[2].tolist() for step in steps] == [[1], [2], [], []]
    assert [len(step.logits_indices) for step in steps] == [0, 0, 1, 1]
    assert steps[3] is steps[2] and not steps[3].rows.adapted
    assert inputs(slots, [0], admissions=[admission(1, adapter_slot=2)]).rows.adapted


def test_a_step_is_short_up_to_four_tokens_and_four_splits(slots):
    cases = ([2047], 1), ([2048], 1), ([9], 4), ([9], 5), ([9] * 4, 1), ([9, 9, 9, 512], 1)
    assert [inputs(slots, *case).rows.short for case in cases] == [True, False] * 3
