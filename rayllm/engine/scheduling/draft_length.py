"""How many drafts a sequence is worth, judged by how its last ones fared."""

from dataclasses import dataclass, replace

from rayllm.engine.step import Capacity

MAX_BACKOFF = 64
DECAY = 0.97  # of a sequence's record, with each step that checks drafts
PROBE_INTERVAL = 32


@dataclass(slots=True)
class AdaptiveDraftLength:
    """Follows the last step, since a lookup hits and misses in long runs."""

    max_drafts: int
    drafts: int
    backoff: int = 0  # steps until it tries a draft again
    next_backoff: int = 1

    def for_new_sequence(self) -> "AdaptiveDraftLength":
        return AdaptiveDraftLength(self.max_drafts, self.max_drafts)

    def next(self, step: int) -> int:
        if not self.backoff:
            return self.drafts
        self.backoff -= 1
        return 0

    def update(self, checked: int, accepted: int) -> None:
        if accepted == checked:
            self.drafts = min(2 * self.drafts, self.max_drafts)
            self.backoff = 0
            self.next_backoff = 1
        elif accepted:
            self.drafts = max(accepted + 1, self.drafts - 1)
        elif self.drafts > 1:
            self.drafts //= 2
        elif not self.backoff:
            self.backoff = self.next_backoff
            self.next_backoff = min(2 * self.next_backoff, MAX_BACKOFF)


@dataclass(slots=True)
class SteadyDraftLength:
    """For a draft head, whose last miss says little: the length that is fastest at its recent acceptance rate."""

    max_drafts: int
    drafts: int
    cost: float  # of a draft, as a share of a step
    hits: float = 1.0
    tries: float = 2.0  # a draft after a miss is none
    interval: int = -1  # that its last step was in

    def for_new_sequence(self) -> "SteadyDraftLength":
        """It starts from this rate, and soon follows its own."""
        return replace(self, hits=2 * self.hits / self.tries, tries=2.0, interval=-1)

    def next(self, step: int) -> int:
        """Resting sequences probe in the same steps, since one probe costs the whole batch a pass of the head."""
        before, self.interval = self.interval, step // PROBE_INTERVAL
        return self.drafts or int(0 <= before < self.interval)

    def update(self, checked: int, accepted: int) -> None:
        self.hits = DECAY * self.hits + accepted
        self.tries = DECAY * self.tries + min(accepted + 1, checked)
        rate, drafts, tokens = self.hits / self.tries, 0, 1.0
        # One more draft pays if it adds a greater share to a step's tokens than to its time.
        while drafts < self.max_drafts and rate ** (drafts + 1) / tokens > self.cost / (1 + drafts * self.cost):
            drafts += 1
            tokens += rate**drafts
        self.drafts = drafts


DraftLength = AdaptiveDraftLength | SteadyDraftLength


def start_draft_length(capacity: Capacity) -> DraftLength:
    most, cost = capacity.max_drafts, capacity.draft_cost
    return SteadyDraftLength(most, most, cost) if cost else AdaptiveDraftLength(most, most)
