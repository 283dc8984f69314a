"""How many drafts a sequence is worth, judged by how its last ones fared."""

from dataclasses import dataclass

LONGEST_REST = 64


@dataclass(slots=True)
class AdaptiveDraftLength:
    most: int
    drafts: int
    resting: int = 0  # steps until it tries a draft again
    next_rest: int = 1

    def take(self) -> int:
        if not self.resting:
            return self.drafts
        self.resting -= 1
        return 0

    def learn(self, checked: int, accepted: int) -> None:
        if accepted == checked:
            self.drafts = min(2 * self.drafts, self.most)
            self.resting = 0
            self.next_rest = 1
        elif accepted:
            self.drafts = max(accepted + 1, self.drafts - 1)
        elif self.drafts > 1:
            self.drafts //= 2
        elif not self.resting:
            self.resting = self.next_rest
            self.next_rest = min(2 * self.next_rest, LONGEST_REST)
