"""Where the host meets the worker.

The host decides who runs and for how many positions. The device knows which tokens, and where.
"""

from typing import Any, Protocol

from msgspec import Struct

from rayllm.engine.cache_spec import GroupLayout
from rayllm.engine.params import SamplingParams

NO_ADAPTER = -1
LATE_MASK = "late mask"  # in `StepResult.errors`, yet no failure: the sequence goes on once its matcher is prepared


class Capacity(Struct, frozen=True):
    """What a worker has room for."""

    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    device_pages: int
    host_pages: int = 0
    groups: tuple[GroupLayout, ...] = (GroupLayout(),)  # a recurrent one comes last, since it uses what room is left
    cache_tokens: int = 0  # that the device's pages hold, in sequences of max_model_len
    stages: int = 1
    max_loras: int = 0
    max_drafts: int = 0  # for one row
    max_draft_position: int = 0
    draft_cost: float = 0.0  # of making and checking one, as a share of a step; only with a draft head
    hash_lookahead: int = (
        0  # what the cache holds at a position depends on so many tokens after it: 1 with a draft head
    )
    memory_bound_tokens: int = 0  # a step of up to this many takes little longer than a step of one
    gpu_weight_bytes: int = 0
    rope_switch: int = 0  # a sequence that grows past this many tokens is computed anew, with long rope's factors
    whole_prompts: bool = False  # a prompt is never chunked, and takes no prefix from the cache
    bidirectional_images: bool = False  # an image's tokens see one another, so one step computes them all


class Adapter(Struct, frozen=True):
    name: str
    path: str
    digest: str  # of its files


class MediaItem(Struct, frozen=True):
    """An image in a prompt."""

    digest: bytes  # of its file
    start: int  # the positions from its first token to past its last, between which some families put others
    end: int
    num_tokens: int
    grid: tuple[int, int] | None  # the rows and columns of its tokens, where rope has three axes
    data: bytes  # its file, until the worker has read it

    @property
    def rope_delta(self) -> int:
        """With three axes, an image advances rope only by its longer side."""
        return max(self.grid) - self.num_tokens if self.grid else 0


class Admission(Struct):
    """Starts a sequence in a slot. All that the worker knows of it is rebuilt from this."""

    slot: int
    tokens: list[int]
    prompt_length: int
    num_computed_tokens: int  # positions that the cache already holds; fewer than len(tokens)
    params: SamplingParams
    end_token_ids: list[int]
    matcher: Any = None  # a `Matcher`; only the rank that samples gets it
    adapter_slot: int = NO_ADAPTER
    media: list[MediaItem] = []


class PageCopy(Struct, array_like=True):
    sources: list[int]
    targets: list[int]
    from_host: bool = False
    to_host: bool = False


class Step(Struct):
    """One forward pass. Row i computes the next `num_scheduled_tokens[i]` positions of slot `slots[i]`.

    A row that reaches its slot's last token samples: the device appends the drafts that it accepts,
    and one more token. The worker applies the fields in the order in which they stand here.
    """

    copies: list[PageCopy] = []  # one after another
    adapters: list[tuple[int, str]] = []  # (adapter slot, digest of the adapter that moves in)
    dropped_images: list[bytes] = []  # a digest for each `load_image` whose sequence has ended
    admissions: list[Admission] = []
    new_pages: list[tuple[int, int, int]] = []  # (slot, column, device page); see `GroupLayout`
    commits: list[tuple[int, int]] = []  # (slot, the position at which this step leaves its recurrent state)
    slots: list[int] = []
    num_computed_tokens: list[int] = []  # exact within the admitted tokens; past them, as if every draft were accepted
    num_scheduled_tokens: list[int] = []
    drafts: list[int] = []  # how many of each row's last positions hold drafts
    proposals: list[int] = []  # how many drafts each row makes, after sampling, for its next step


class TokenLogprobs(Struct, array_like=True, gc=False):
    """How likely a token was at its position, and the likeliest tokens there, best first."""

    token_id: int
    logprob: float
    rank: int  # 1 for the likeliest
    top_ids: list[int]
    top_logprobs: list[float]


class StepResult(Struct):
    """All but `tokens` is keyed by slot, and holds only the slots that have any."""

    tokens: list[list[int]]  # for each row that sampled, in the step's order
    logprobs: dict[int, list[TokenLogprobs]] = {}  # of those tokens
    prompt_logprobs: dict[int, list[TokenLogprobs]] = {}  # of the prompt token after each position of the row
    errors: dict[int, str] = {}  # why the sequence cannot go on after its tokens
    pooled: dict[int, bytes] = {}  # in place of tokens, from a model that pools


class Matcher(Protocol):
    """One sequence's place in its grammar."""

    def prepare(self, generated: list[int]) -> None:
        """Computes the mask after these tokens, before an admission. It may be slow, or raise `RequestError`."""

    def close(self) -> None:
        """Frees its memory."""


class Executor(Protocol):
    """Runs steps in the order of their submission."""

    capacity: Capacity

    def submit(self, step: Step) -> None:
        """Starts a step, without waiting for the device."""

    def collect(self) -> StepResult:
        """Waits for the oldest step that has not been collected."""

    def drain(self) -> None:
        """Forgets the steps that have not been collected, a half-submitted one included."""

    def collective_rpc(self, method: str, *arguments: Any) -> list[Any]:
        """Calls a method of `WorkerControl` on every rank, with no step in flight. If one raises, all have ended."""

    # These are slow, so another thread calls them while steps go on. They may raise `RequestError`.

    def compile_grammar(self, grammar: str) -> Matcher: ...

    def load_adapter(self, adapter: Adapter) -> None:
        """Brings an adapter to host memory."""

    def load_image(self, item: MediaItem) -> None:
        """Decodes an image, unless the worker has it, and keeps it until a step drops it."""

    def drop_adapter(self, digest: str) -> None: ...
