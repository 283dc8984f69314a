"""What a layer keeps of a sequence. Layers with equal specs form a cache group, and share block tables."""

from msgspec import Struct

# Templates rewrite the last few tokens of a prompt in the next turn, so its snapshot lies before them.
PROMPT_TAIL = 4


class FullAttention(Struct, frozen=True, tag=True):
    """Keys and values, or their latent, at every position."""


class SlidingWindow(Struct, frozen=True, tag=True):
    window: int  # a query sees this many positions, its own included


class RecurrentState(Struct, frozen=True, tag=True):
    """One state, at its committed position, and the inputs since. A step recomputes from there."""

    interval: int  # a state is committed only at multiples of this


CacheSpec = FullAttention | SlidingWindow | RecurrentState


class GroupLayout(Struct, frozen=True):
    """A group's blocks are made of pages, and all groups draw pages from one pool.

    Each slot has one row of pages on the device. Page j of block i stands in its column
    `first_column + j * max_blocks + i % max_blocks`, so a window's columns are a ring.
    """

    spec: CacheSpec = FullAttention()
    pages_per_block: int = 1
    max_blocks: int = 1 << 30  # that a sequence holds at once
    first_column: int = 0


def max_lookahead(drafts: int) -> int:
    """How far past the confirmed tokens a sequence computes: two steps in flight, and then its drafter."""
    return 2 * (drafts + 1) + drafts
