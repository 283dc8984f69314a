"""Where the host meets the worker.

The host decides who runs and for how many positions. The device knows which tokens, and where.
"""

from typing import Protocol

from msgspec import Struct

from rayllm.engine.params import SamplingParams


class Capacity(Struct, frozen=True):
    """What a worker has room for."""

    slots: int
    step_tokens: int
    block_size: int
    device_blocks: int
    host_blocks: int


class Admission(Struct):
    """Begins a sequence's stay in a slot. All that the worker knows of it is rebuilt from this."""

    slot: int
    tokens: list[int]
    prompt_length: int
    computed: int  # positions that the cache already holds; fewer than len(tokens)
    params: SamplingParams
    end_token_ids: list[int]
    grammar: str | None = None


class Step(Struct):
    """One forward pass. Row i computes the next `widths[i]` positions of slot `slots[i]`.

    A row that reaches its slot's last token samples one more, and the device appends it.
    The worker applies the fields in the order in which they stand here.
    """

    swap_out: list[tuple[int, int]] = []  # (device block, host block)
    swap_in: list[tuple[int, int]] = []  # (host block, device block)
    admissions: list[Admission] = []
    new_blocks: list[tuple[int, int, int]] = []  # (slot, index in its table, device block)
    slots: list[int] = []
    widths: list[int] = []


class Score(Struct, array_like=True, gc=False):
    """How likely a token was at its position, and the likeliest tokens there, best first."""

    token_id: int
    logprob: float
    rank: int  # 1 for the likeliest
    top_ids: list[int]
    top_logprobs: list[float]


class StepResult(Struct):
    """All but `tokens` is keyed by slot, and holds only the slots that have any."""

    tokens: list[int]  # one for each row that sampled, in the step's order
    logprobs: dict[int, Score] = {}  # of the sampled token
    prompt_logprobs: dict[int, list[Score]] = {}  # of the prompt token after each position of the row
    errors: dict[int, str] = {}  # why the sampled token is void


class Executor(Protocol):
    """Runs steps in the order of their submission."""

    capacity: Capacity

    def submit(self, step: Step) -> None:
        """Starts a step, without waiting for the device."""

    def collect(self) -> StepResult:
        """Waits for the oldest step that has not been collected."""

    def drain(self) -> None:
        """Forgets the steps that have not been collected, a half-submitted one included."""
