"""How many drafts a sequence is worth, judged by how its last ones fared."""

from dataclasses import dataclass

MAX_BACKOFF = 64


@dataclass(slots=True)
class AdaptiveDraftLength:
    max_drafts: int
    drafts: int
    backoff: int = 0  # steps until it tries a draft again
    next_backoff: int = 1

    def next(self) -> int:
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
