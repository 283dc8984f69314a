"""The policy for an offline batch, in which only the end counts.

Its longest reply sets the number of steps. Started at once, the shorter replies would leave the last
steps small, which costs more for each token. So the longest go first, and the others are spread.
"""

from collections.abc import Collection

from rayllm.engine.rounding import round_up
from rayllm.engine.scheduling.sequence import RunningSequence
from rayllm.engine.scheduling.waiting import WaitingQueue
from rayllm.engine.step import Capacity

BUDGET_UNIT = 512  # a step of a multiple of this many tokens fills its GEMMs' tiles
# With fewer bytes of weights on a GPU a small step is cheap, and spreading would only burden the host.
MIN_WEIGHT_BYTES = 4 * 2**30


def token_budget(capacity: Capacity, running: Collection[RunningSequence], waiting: WaitingQueue) -> int:
    """While the next sequence can start later and still end in time, an even share of the work that is left."""
    full = capacity.max_num_batched_tokens
    all_fit = len(running) + len(waiting) <= capacity.max_num_seqs
    if capacity.gpu_weight_bytes < MIN_WEIGHT_BYTES or not (running and all_fit and (upcoming := waiting.first())):
        return full
    oldest = next(iter(running))
    steps = oldest.sequence.max_length - oldest.num_tokens
    if not upcoming.request.offline_batch or steps <= upcoming.max_length - len(upcoming.tokens):
        return full
    tokens = sum(seq.sequence.positions - seq.num_computed_tokens for seq in running)
    tokens += sum(sequence.positions for sequence in waiting.values())
    return min(round_up(max(tokens // steps, len(running) + 1), BUDGET_UNIT), full)
